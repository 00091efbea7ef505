"""Evaluate a saved policy or a controller on new episodes."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hybridrl.core.errors import InputError
from hybridrl.core.settings import Count, build_config
from hybridrl.envs.factory import EnvSource, open_env_factory
from hybridrl.runs.api.inputs import resolve_stored_environment
from hybridrl.runs.evaluation.policy_resolution import (
    PolicySource,
    get_saved_policy,
    is_controller,
    open_baseline,
    open_policy,
)
from hybridrl.runs.evaluation.rollouts import run_episodes, seed_episodes
from hybridrl.runs.evaluation.summaries import summarize_episodes
from hybridrl.runs.storage.run_directory import RunDirectory
from hybridrl.runs.training.metadata import EnvReference
from hybridrl.runs.training.plan import RunConfig
from hybridrl.runs.training.step_timing import StepTiming, start_workers
from hybridrl.runs.video import open_video_recorder


@dataclass(frozen=True)
class _Request:
    episodes: Count = 100


@dataclass(frozen=True)
class _Origin:
    env: str | None = None
    env_id: str | None = None
    env_args: dict[str, Any] | None = None  # None where an earlier release could not store them.
    episode_limit: Count | None = None
    max_envs: Count | None = None
    return_range: tuple[float, float] | None = None  # Of every episode of the policy's run.


def evaluate(
    run: PolicySource,
    env: EnvSource | None = None,
    *,
    env_args: Mapping[str, Any] | None = None,
    episodes: int = 100,
    seed: int = 0,
    baseline: PolicySource | None = None,
    workers: int | None = None,
    max_envs: int | None = None,
    video: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Run a policy for a fixed number of episodes, and return their results with 95% intervals.

    Args:
        run: A `Run`, its directory, a policy file, a loaded policy, `"random"`, or a controller or its
            `module:name`. A controller is a function of one observation, or a class whose instances are
            callable and may have `reset()`.
        env: The environment. By default, that of the policy's run, or else of the baseline's.
        env_args: Keyword arguments for the environment, which override the run's.
        episodes: The number of episodes.
        seed: The seed of the episodes. They are never those of training.
        baseline: A second policy, in any form of `run`, to compare with on the same seeds.
        workers: The number of processes that step the environment.
        max_envs: A hard limit on the instances that run episodes. By default, that of the policy's run.
        video: A new .mp4, .webm or .gif file for one more episode, which has no part in the result.
    """
    count = build_config(_Request, {"episodes": episodes}).episodes
    config = build_config(RunConfig, {"seed": seed, "workers": workers or 0, "max_envs": max_envs})
    saved = next(
        (source for source in (run, baseline) if not (source is None or is_controller(source))), None
    )
    if saved is None and env is None:
        raise InputError("A controller names no environment, so give env (--env).")
    origin = _Origin() if saved is None else _read_origin(saved)
    env, env_args = resolve_stored_environment(vars(origin), env, env_args)
    assert env is not None
    with contextlib.ExitStack() as stack:
        env_factory = stack.enter_context(open_env_factory(env, env_args))
        env_factory.max_envs = config.max_envs or origin.max_envs
        policy, baseline_policy = open_policy(run, env_factory), open_baseline(baseline, env_factory)
        recorder = None if video is None else stack.enter_context(open_video_recorder(video, env, env_args))
        start_workers(env_factory, config, StepTiming(), None, stack)
        rng = np.random.default_rng([config.seed, 1])
        # Controllers run on fewer instances, so every evaluation seeds each episode if it may be compared.
        is_paired = baseline is not None or is_controller(run)
        runner = env_factory.create_evaluation_runner(
            rng, origin.episode_limit, env_factory.max_envs or count, is_paired
        )
        seed_episodes(runner, config.seed)  # Training draws only from the children of this seed's generator.
        results, baseline_results = run_episodes(policy, runner, count, rng), None
        episodes_cut = runner.episodes_cut
        if baseline_policy is not None:
            seed_episodes(runner, config.seed)
            baseline_results = run_episodes(baseline_policy, runner, count, rng)
        if recorder is not None:
            recorder.record(policy, seed=config.seed, episode_limit=origin.episode_limit)
        trained_on = EnvReference(origin.env, origin.env_id, origin.env_args)
        is_same_task = saved is run and not trained_on.describe_change(EnvReference.from_factory(env_factory))
        ranges = {"return": origin.return_range} if origin.return_range and is_same_task else {}
        return summarize_episodes(results, ranges, baseline=baseline_results) | {
            "episodes_cut": episodes_cut,
            "total_steps": runner.steps_taken,
            "returns": results.returns.tolist(),
        }


def _read_origin(run: Any) -> _Origin:
    origin = get_saved_policy(run).origin or {}
    directory = run if isinstance(run, str | os.PathLike) else getattr(run, "folder", None)
    if not origin and directory is not None and Path(directory).is_dir():  # A policy of run format 1.
        metadata = RunDirectory(directory).read_metadata()
        origin = metadata | {"episode_limit": metadata["settings"]["episode_limit"]}
    return build_config(_Origin, {key: origin.get(key) for key in _Origin.__dataclass_fields__})
