"""Deep Hy-Q guided by the best offline episodes, for long tasks with sparse rewards: `preset=guided`.

In such tasks the action gap is about 1% of a value, far below a network's error. So the gaps are cloned from
the offline dataset, and least squares corrects them. With π = softmax A, each update minimizes

    (Q(s₀, a₀) − y)² − λ 1(offline) log π(a₀ | s₀),   Q = V + log π,
    y = Σ_{k<n} γᵏ r_k + γⁿ V̄(s_n) + α log π(a₀ | s₀)

The last term of y is that of Munchausen RL (Vieillard, Pietquin and Geist 2020). Each gap converges to
1/(1 − α) times its true size, so a cloned gap persists unless the returns contradict it.
"""

from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

import jax
import numpy as np
from annotated_types import Ge, Interval

from hybridrl.acting.policies import Boltzmann
from hybridrl.algorithms.deep_hyq import QNetworkRule
from hybridrl.algorithms.learner import TaskSpec
from hybridrl.algorithms.minibatch import (
    LossOutput,
    Minibatch,
    MinibatchConfig,
    MinibatchLearner,
    Normalizers,
    OffPolicyState,
)
from hybridrl.core.errors import InputError
from hybridrl.core.protocols import Policy, PolicyInput
from hybridrl.core.settings import NonNegative, Positive
from hybridrl.core.spaces import ObservationDict, select
from hybridrl.core.transitions import TransitionTable
from hybridrl.data.buffers.episode_ranking import compute_ranking_returns
from hybridrl.data.buffers.mixed_buffer import MixedBuffer
from hybridrl.data.buffers.transition_buffers import WeightedOfflineBuffer
from hybridrl.nets.distributions import Softmax
from hybridrl.nets.encoder import Weights
from hybridrl.nets.layers import Array
from hybridrl.nets.q_network import QNetworkPolicy
from hybridrl.nets.targets import get_allowed_actions, value_of, window_lengths, window_return
from hybridrl.nets.value_normalizer import ValueNormalizer


@dataclass(frozen=True)
class GuidedConfig(MinibatchConfig):
    action_gap: Annotated[float, Interval(ge=0, lt=1)] = 0.99  # α.
    cloning: NonNegative = 2.0  # λ.
    turn_weight: Annotated[float, Ge(1)] = (
        3.0  # Of an offline row whose action differs from the previous one.
    )
    temperature: Positive = 0.6  # The behavior policy is softmax(A / temperature).


def compute_sampling_weights(table: TransitionTable, turn_weight: float) -> np.ndarray:
    """Return weights from 0 for the worst episode to 1 for the best, times `turn_weight` at action changes.

    Repeating the previous action is nearly always correct, so an unweighted clone that starts to wait never
    stops (Wen et al., "Keyframe-Focused Visual Imitation Learning", ICML 2021).
    """
    returns = compute_ranking_returns(table, "preset='guided'")
    weights = (returns - returns.min()) / np.ptp(returns) if np.ptp(returns) else np.ones(len(table))
    rows = np.flatnonzero(table.next_row_indices >= 0)
    next_rows = table.next_row_indices[rows]
    is_change = (table.actions[rows] != table.actions[next_rows]).any(tuple(range(1, table.actions.ndim)))
    weights[next_rows[is_change]] *= turn_weight
    return weights


def compute_munchausen_errors(
    values: Array, log_probabilities: Array, returns: Array, action_gap: float
) -> Array:
    return values + log_probabilities - jax.lax.stop_gradient(returns + action_gap * log_probabilities)


@dataclass(frozen=True)
class GuidedQLearning(QNetworkRule):
    config: GuidedConfig
    observed_offsets: ClassVar[tuple[int, ...]] = (-1,)

    def compute_values_and_logits(
        self, weights: Weights, scales: Normalizers, observations: ObservationDict
    ) -> tuple[Array, Array]:
        outputs = self.architecture.apply_model(
            weights, self.spaces.observation, scales.features, observations
        )
        return outputs[:, 0], outputs[:, 1:]

    def loss(self, online: Weights, averaged: Weights, batch: Minibatch, scales: Normalizers) -> LossOutput:
        config, windows = self.config, batch.windows
        actions = self.spaces.action.index_of(windows.actions)[:, 0]
        first, last = (select(windows.observations, np.s_[:, index]) for index in (0, -1))
        values, logits = self.compute_values_and_logits(online, scales, first)
        bootstrap, _ = self.compute_values_and_logits(averaged, scales, last)
        lengths = window_lengths(windows.continues, followable=True)
        returns = window_return(windows, lengths, bootstrap, config.discount, scales.value)
        policy = Softmax.from_outputs(logits, get_allowed_actions(windows.get_masks(np.s_[:, 0]), actions))
        log_probabilities = value_of(policy.log_probabilities, actions)
        errors = compute_munchausen_errors(values, log_probabilities, returns, config.action_gap)
        return (
            batch.weights * (errors**2 - config.cloning * batch.from_log * log_probabilities)
        ).mean(), errors

    def rescale_values(self, weights: Weights, factor: float) -> Weights:
        """Only V is rescaled: the other outputs are the policy's logits."""
        factors = np.float32([factor] + [1] * self.spaces.action.count)
        return weights | {"head": {name: array * factors for name, array in weights["head"].items()}}

    def policy(self, weights: Weights, scales: Normalizers) -> QNetworkPolicy:
        return super().policy(weights, scales._replace(value=ValueNormalizer(0, 1)))

    def behaviour(self, weights: Weights, scales: Normalizers, steps: int) -> Policy:
        return Boltzmann(self.policy(weights, scales), self.config.temperature)

    def values(self, weights: Weights, scales: Normalizers, policy_input: PolicyInput) -> np.ndarray:
        values, _ = self.compute_values_and_logits(weights, scales, policy_input.observations)
        return scales.value.denormalize(values)


class GuidedHyQ(MinibatchLearner):
    Config = GuidedConfig
    rule_type = GuidedQLearning
    presets: ClassVar[dict[str, Any]] = {"guided": {}}

    @classmethod
    def defaults(cls, problem: TaskSpec) -> dict[str, Any]:
        network = {"hidden": (256, 256), "learning_rate": 1.2e-3, "settling_updates": 500}
        updates = {"batch_size": 128, "updates_per_step": 1 / 32, "offline_updates": 5000}
        # Sequences are not truncated at poor actions, so the replay buffer keeps only recent transitions.
        return network | updates | {"n_step": 10, "reward_power": 0.4, "replay_size": 100_000}

    def init(self, sources: MixedBuffer, rng: np.random.Generator) -> OffPolicyState:
        config, offline = self.config, sources.log
        if config.priority_exponent or config.pooled:
            raise InputError(
                "preset='guided' samples the offline dataset by return, so it takes no priorities or "
                f"pooling, but priority_exponent={config.priority_exponent} and pooled={config.pooled}."
            )
        if offline is not None and (sources.schedule.start or sources.schedule.end):
            offline = WeightedOfflineBuffer(
                offline.table, compute_sampling_weights(offline.table, config.turn_weight)
            )
        self._offline_buffer = offline
        return super().init(sources, rng)

    def update(self, state: OffPolicyState, sources: MixedBuffer, rng: np.random.Generator) -> OffPolicyState:
        return super().update(state, replace(sources, log=self._offline_buffer), rng)
