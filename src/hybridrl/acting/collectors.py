"""Collectors, which gather the transitions of one training iteration."""

import collections
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hybridrl.acting.policies import UniformPolicy
from hybridrl.core.protocols import EnvRunner, Policy
from hybridrl.core.spaces import Space
from hybridrl.core.transitions import Transitions


def generate_transitions(
    runner: EnvRunner, policy: Policy, rng: np.random.Generator, until: float
) -> Iterator[Transitions]:
    """Step until the episodes end, or one more step would take `runner.steps_taken` past `until`."""
    while runner.active_count and runner.steps_taken + runner.step_cost <= until:
        yield runner.step(runner.select_actions(policy, rng))


@dataclass(frozen=True)
class StepCollector:
    """Collects a fixed number of steps in each iteration, from episodes that continue across iterations.

    Args:
        width: The number of environment instances.
        steps: The number of steps in an iteration, over all instances.
    """

    width: int
    steps: int

    def collect(
        self, runner: EnvRunner, policy: Policy, rng: np.random.Generator, budget: int
    ) -> Iterator[Transitions]:
        """Yield one iteration's transitions.

        Args:
            runner: The environment runner.
            policy: The behavior policy.
            rng: The policy's source of randomness.
            budget: The maximum number of steps.
        """
        if not runner.active_count:
            runner.start()
        step_count = min(max(self.steps, self.width), budget)
        return generate_transitions(runner, policy, rng, runner.steps_taken + step_count)


@dataclass(frozen=True)
class EpisodeCollector:
    """Collects whole episodes in each iteration.

    Args:
        width: The number of episodes in an iteration.
        horizon: The length of an episode. If the budget is below one iteration, fewer episodes are started,
            so that they reach their later steps.
    """

    width: int
    horizon: int = 1

    def collect(
        self, runner: EnvRunner, policy: Policy, rng: np.random.Generator, budget: int
    ) -> Iterator[Transitions]:
        max_episodes = self.width if runner.steps_taken else max(1, budget // self.horizon)
        runner.start(min(self.width, max_episodes))
        return generate_transitions(runner, policy, rng, runner.steps_taken + budget)


@dataclass(frozen=True)
class RollInCollector:
    """For each step h, rolls in with the policy up to h, and keeps one uniformly random action there.

    An iteration takes up to width · H(H + 1)/2 steps, and keeps width · H of them.

    Args:
        width: The number of episodes for each h.
        horizon: The episode length H.
        action_space: The space from which the random action is sampled.
    """

    width: int
    horizon: int
    action_space: Space

    def collect(
        self, runner: EnvRunner, policy: Policy, rng: np.random.Generator, budget: int
    ) -> Iterator[Transitions]:
        until, uniform_policy = runner.steps_taken + budget, UniformPolicy(self.action_space)
        runner.start(self.width)
        batch_size = runner.active_count  # With more, an instance would start an episode at another step.
        for step, done_count in itertools.product(range(self.horizon), range(0, self.width, batch_size)):
            runner.start(min(batch_size, self.width - done_count))
            if runner.steps_taken + runner.step_cost > until:
                return
            collections.deque(itertools.islice(generate_transitions(runner, policy, rng, until), step), 0)
            yield from itertools.islice(generate_transitions(runner, uniform_policy, rng, until), 1)
