"""The training loop. Offline, online and hybrid runs differ only in their buffers and their budget."""

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from hybridrl.algorithms.learner import Learner
from hybridrl.core.protocols import EnvRunner
from hybridrl.data.buffers.mixed_buffer import MixedBuffer

Timer = Callable[[str], AbstractContextManager[Any]]


def learn_offline[State](
    learner: Learner[State],
    state: State,
    sources: MixedBuffer,
    rng: np.random.Generator,
    iterations: range,
    time_phase: Timer = nullcontext,
) -> Generator[State, None, State]:
    """Yield the state after each of `iterations`, unless there are online steps or nothing to fit."""
    for index in iterations:
        is_idle = index and not learner.metrics(state)["updates"]
        if sources.replay.insert_count or not sources.get_ratios() or is_idle:
            break
        with time_phase("learning"):
            state = learner.update(state, sources, rng)
        yield state
    return state


def learn[State](
    learner: Learner[State],
    state: State,
    sources: MixedBuffer,
    runner: EnvRunner,
    steps: int,
    rng: np.random.Generator,
    iteration_count: int = 0,
    time_phase: Timer = nullcontext,
    offline_iterations: int = 1,
    get_step_limit: Callable[[], float] = lambda: math.inf,
) -> Iterator[State]:
    """Yield the learner's state after each iteration of collection and updates.

    Args:
        learner: The algorithm.
        state: Its current state.
        sources: The offline buffer and the replay buffer.
        runner: The environment runner for online steps.
        steps: The total of online steps at which to stop. With 0, the learner's offline schedule is run.
        rng: The source of all randomness in exploration and updates.
        iteration_count: The iterations that `state` has had.
        time_phase: Returns a context manager that times the named phase.
        offline_iterations: The iterations before the first online step.
        get_step_limit: Returns a further limit on the total of online steps, which may fall over time.
    """
    iterations = range(iteration_count, offline_iterations if steps else learner.offline_rounds)
    state = yield from learn_offline(learner, state, sources, rng, iterations, time_phase)
    while (budget := int(min(steps, get_step_limit())) - (start_step := runner.steps_taken)) > 0:
        with time_phase("collecting"):
            for transitions in learner.collector.collect(runner, learner.behaviour(state), rng, budget):
                sources.replay.add(transitions)
        if runner.steps_taken == start_step:
            return  # The budget is less than one step of every instance.
        with time_phase("learning"):
            state = learner.update(state, sources, rng)
        yield state
