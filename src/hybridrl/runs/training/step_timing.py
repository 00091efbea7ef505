"""Time a few simulator steps, and start workers where they are faster."""

import contextlib
import logging
import os
import time
from typing import NamedTuple

import numpy as np

from hybridrl.core.errors import InputError, RunError
from hybridrl.core.runtime import get_core_count
from hybridrl.core.transitions import Transitions
from hybridrl.data.buffers.observation_ring import find_stack_axes
from hybridrl.envs.factory import EnvFactory
from hybridrl.envs.runners.base import get_neutral_action
from hybridrl.runs.training.plan import RunConfig

_PROBE_STEPS = 3
_MIN_WORKER_STEP_SECONDS = 5e-4  # A round trip to a worker takes about a tenth of this.
_MIN_WORKER_TOTAL_SECONDS = 5.0  # Starting the workers takes a second or two.
_MAX_WORKERS = 16


class StepTiming(NamedTuple):
    seconds: float = 0.0  # Of the fastest step, which other load disturbs least.
    is_blocking: bool = False  # Whether the step mostly waits, rather than using this process's CPU time.
    stack_axes: dict[str, int] | None = None
    steps: int = 0


def measure_step_time(env_factory: EnvFactory) -> StepTiming:
    runner, space = env_factory.create_probe_runner(np.random.default_rng(0)), env_factory.spaces.action
    timings, batches = [], []
    for _ in range(_PROBE_STEPS):
        if not runner.active_count:
            runner.start(1)
        masks = runner.get_policy_input().masks
        action = get_neutral_action(space)[None] if masks is None else masks.argmax(1) + space.start
        start_time, start_cpu_time = time.perf_counter(), time.process_time()
        batches.append(runner.step(action))
        timings.append((time.perf_counter() - start_time, time.process_time() - start_cpu_time))
    seconds, cpu_seconds = min(timings)
    stack_axes = find_stack_axes(env_factory.spaces.observation, Transitions.concatenate(batches))
    return StepTiming(seconds, cpu_seconds < seconds / 2, stack_axes, runner.steps_taken)


def start_workers(
    env_factory: EnvFactory, run: RunConfig, timing: StepTiming, ray: str | None, stack: contextlib.ExitStack
) -> None:
    """Automatic workers never change a result, because the same instances get the same seeds."""
    count = run.workers
    if count is None:
        count = _MAX_WORKERS if ray else _choose_worker_count(env_factory, run, timing)
    if not count:
        return
    if env_factory.is_singleton:
        raise InputError(
            f"workers={count} needs several instances of the environment. Give its id or a factory, not one "
            "object, and no max_envs below 2."
        )
    from hybridrl.envs.workers.pool import ProcessWorker, RayWorker, WorkerPool

    if ray:
        from hybridrl.core.ray_cluster import connect_to_cluster

        stack.enter_context(connect_to_cluster(ray))
    elif os.name != "posix":
        raise InputError("Worker processes need Linux or macOS. Use workers=0, or a Ray cluster.")
    try:
        worker_type = RayWorker if ray else ProcessWorker
        pool = WorkerPool(env_factory.portable_factory, count, run.worker_timeout, worker_type)
        stack.callback(pool.close)
        env_factory.use_workers(pool, count if run.workers else 0)
    except (InputError, RunError) as error:
        if run.workers or ray:
            raise
        logging.getLogger("hybridrl").warning(f"The simulator is slow, but cannot run in workers. {error}")


def _choose_worker_count(env_factory: EnvFactory, run: RunConfig, timing: StepTiming) -> int:
    total_seconds = timing.seconds * (run.steps or 10_000)
    if timing.seconds < _MIN_WORKER_STEP_SECONDS or total_seconds < _MIN_WORKER_TOTAL_SECONDS:
        return 0
    if env_factory.is_singleton or env_factory.steps_in_parallel or os.name != "posix":
        return 0
    core_count = get_core_count()
    return _MAX_WORKERS if timing.is_blocking else min(core_count, _MAX_WORKERS) if core_count > 1 else 0
