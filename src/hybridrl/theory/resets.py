"""Estimates of Q^π for PSDP and CPI, from episodes that start in a reset distribution μ_h."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from hybridrl.acting.policies import UniformPolicy
from hybridrl.algorithms.hyq import fit_step
from hybridrl.core.spaces import Space
from hybridrl.core.transitions import Transitions
from hybridrl.data.buffers.mixed_buffer import MixedBuffer, WeightedRows
from hybridrl.oracles.oracle import Oracle
from hybridrl.theory import validation
from hybridrl.theory.driver import ExactLearner, Iterate, TablePolicy
from hybridrl.theory.mdp import MDP
from hybridrl.theory.regression import LinearOracle


@dataclass(frozen=True)
class ProbePolicy(TablePolicy):
    """A policy π, and the steps h at which to measure Q^π_h."""

    steps: np.ndarray


@dataclass(frozen=True)
class ResetCollector:
    """For each probed step h, `width` episodes that take a uniform action there, and otherwise follow π.

    They start in μ_h or, with `rolls_in`, in μ_k for a uniform k ≤ h. Each becomes one transition: that of
    step h, with the return from that step as its reward.
    """

    width: int
    action_space: Space
    rolls_in: bool

    def collect(
        self, runner: Any, policy: Any, rng: np.random.Generator, budget: int
    ) -> Iterator[Transitions]:
        probes = policy.steps.repeat(self.width)
        runner.start_at(rng.integers(probes + 1) if self.rolls_in else probes)
        (states, actions), returns = np.zeros((2, len(probes)), np.int64), np.zeros(len(probes))
        episode_ids = np.zeros_like(probes)
        while runner.active_count:
            episodes, policy_input = runner.active_indices, runner.get_policy_input()
            is_probe_step = policy_input.steps == probes[episodes]
            uniform = UniformPolicy(self.action_space).choose(policy_input, rng)
            rows = runner.step(np.where(is_probe_step, uniform, policy.choose(policy_input, rng)))
            returns[episodes] += np.where(policy_input.steps >= probes[episodes], rows.rewards, 0)
            for recorded, column in (
                (states, rows.observations[""]),
                (actions, rows.actions),
                (episode_ids, rows.episode_ids),
            ):
                recorded[episodes[is_probe_step]] = column[is_probe_step]
        terminations = np.ones(len(probes), bool)
        yield Transitions(
            {"": states}, actions, returns, {"": states}, terminations, ~terminations, probes, episode_ids
        )


class ResetLearner(ExactLearner):
    rolls_in = False

    def __init__(self, mdp: MDP, oracle: Oracle, episodes: int):
        self._initial_policy, self._oracle = mdp.uniform_policy(), oracle
        self._collector = ResetCollector(
            validation.validate_integer("episodes", episodes), oracle.spaces.action, self.rolls_in
        )

    def init(self, sources: MixedBuffer, rng: np.random.Generator) -> Iterate:
        return Iterate(self._initial_policy, np.zeros_like(self._initial_policy))

    def estimate_q(
        self, state: Iterate, sources: MixedBuffer, h: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return Q̂^π_h (S, A), regressed on the last iteration's returns, and the states of those samples."""
        table, rows = sources.replay.table, sources.replay.get_rows_since(state.replay_cursor)
        transitions = table.take(rows[table.steps[rows] == h])  # type: ignore[index]
        parts = [WeightedRows("online", transitions, 1 / len(transitions))]
        fit: Callable = LinearOracle.fit_step if isinstance(self._oracle, LinearOracle) else fit_step
        function, _ = fit(self._oracle, parts, None, rng)
        return function.values(
            self._oracle, np.arange(self._initial_policy.shape[1])
        ), transitions.observations[""]


def validate_reset_distribution(mdp: MDP, mu: Any) -> np.ndarray:
    """Return μ_h(s), given μ_h(s), μ(s) or a distribution ν_h(s, a)."""
    mu = validation.validate_shape("mu", mu, mdp.shape[:2], mdp.shape, (mdp.states,))
    mu = (
        validation.validate_probabilities("mu", mu, axes=2).sum(-1)
        if mu.ndim == 3
        else validation.validate_probabilities("mu", mu)
    )
    return np.broadcast_to(mu, mdp.shape[:2])
