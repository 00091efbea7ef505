"""Run whole episodes of a policy for evaluation."""

import math
from collections.abc import Callable

import numpy as np

from hybridrl.acting.collectors import generate_transitions
from hybridrl.core.protocols import Policy, PolicyInput
from hybridrl.core.transitions import Transitions
from hybridrl.envs.runners.base import BaseEnvRunner
from hybridrl.envs.runners.episode_tracker import EpisodeResults
from hybridrl.runs.evaluation.policy_resolution import FunctionPolicy

type Observer = Callable[[Transitions], None]

_MIN_SAMPLED_BATCHES = 32


def run_episodes(
    policy: Policy,
    runner: BaseEnvRunner,
    count: int,
    rng: np.random.Generator,
    step_limit: float = math.inf,
    observe: Observer | None = None,
) -> EpisodeResults:
    """Run new episodes, every one to its end, so that short ones are not favoured.

    Args:
        policy: The policy that acts.
        runner: The runner, whose episodes in progress are discarded.
        count: The number of episodes.
        rng: The policy's source of randomness.
        step_limit: The maximum of `runner.steps_taken`. If that interrupts any episode, none is returned.
        observe: Called with each batch of transitions.
    """
    env_count = runner.env_count
    runner.env_count = 1 if isinstance(policy, FunctionPolicy) else env_count
    try:
        runner.start(count)
        for transitions in generate_transitions(runner, policy, rng, step_limit):
            if observe is not None:
                observe(transitions)
    finally:
        runner.env_count = env_count
    results = runner.episode_tracker.pop_results()
    return EpisodeResults() if runner.active_count else results


def seed_episodes(runner: BaseEnvRunner, seed: int, first_index: int = 0) -> None:
    """Give `runner`'s next episodes the seeds of the sequence `seed`, from position `first_index` on."""
    runner.rng = np.random.default_rng(seed)
    runner.rng.integers(2**31, size=first_index)


class TransitionSample:
    """Up to `size` transitions, spread evenly over a stream of any length, in bounded memory."""

    def __init__(self, size: int):
        self.size = size
        self._batches: list[Transitions] = []
        self._batch_count, self._stride, self._row_count = 0, 1, 0

    def add(self, transitions: Transitions) -> None:
        if self._batch_count % self._stride == 0:
            self._batches.append(transitions)
            self._row_count += len(transitions)
            if self._row_count > 2 * self.size and len(self._batches) > _MIN_SAMPLED_BATCHES:
                self._batches, self._stride = self._batches[::2], 2 * self._stride
                self._row_count = sum(map(len, self._batches))
        self._batch_count += 1

    def get_transitions(self) -> Transitions | None:
        if not self._batches:
            return None
        rows = np.random.default_rng(0).permutation(self._row_count)[: self.size]
        return Transitions.concatenate(self._batches).take(rows)


class DiscountedReturns:
    """The start states of the first batch of episodes that it observes, and their discounted returns."""

    def __init__(self, discount: float):
        self._discount = discount
        self.starts: PolicyInput | None = None

    def add(self, transitions: Transitions) -> None:
        assert transitions.episode_ids is not None and transitions.steps is not None
        if self.starts is None:
            self.starts = PolicyInput(transitions.observations, transitions.steps, transitions.action_masks)
            self._first_id, self.returns = transitions.episode_ids[0], np.zeros(len(transitions))
        indices = transitions.episode_ids - self._first_id
        is_tracked = indices < len(self.returns)
        self.returns[indices[is_tracked]] += (transitions.rewards * self._discount**transitions.steps)[
            is_tracked
        ]
