"""Deep Q-learning from demonstrations: pretraining, a margin loss, and one prioritized replay buffer.

Hester et al., "Deep Q-learning from Demonstrations", AAAI 2018. With y_m the double Q-learning target after m
steps of a sequence, and θ the parameters, each update minimizes the mean of

    (Q(s₀, a₀) − y₁)² + λ₁ (Q(s₀, a₀) − y_n)² + λ₂ (max_b [Q(s₀, b) + ℓ 1(b ≠ a₀)] − Q(s₀, a₀)) + λ₃ ‖θ‖²

The third term applies to offline transitions only. All transitions are sampled by their one-step error, to
which the offline ones add a bonus.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from hybridrl.acting.policies import masked_argmax
from hybridrl.algorithms.deep_hyq import GreedyConfig, GreedyRule, QValueFunction
from hybridrl.algorithms.learner import TaskSpec
from hybridrl.algorithms.minibatch import LossOutput, Minibatch, MinibatchLearner, Normalizers
from hybridrl.core.settings import NonNegative
from hybridrl.core.spaces import select
from hybridrl.data.buffers.n_step_batches import NStepBatch
from hybridrl.nets.encoder import Weights
from hybridrl.nets.layers import Array
from hybridrl.nets.targets import get_allowed_actions, value_of, window_lengths, window_return


@dataclass(frozen=True)
class DqfdConfig(GreedyConfig):
    n_step_weight: NonNegative = 1.0  # λ₁.
    margin_weight: NonNegative = 0.05  # λ₂, normalized.
    margin: NonNegative = 0.1  # ℓ, normalized.
    l2: NonNegative = 1e-6  # λ₃.


def compute_margin_losses(values: Array, windows: NStepBatch, margin: float) -> Array:
    """Return how far each recorded action's value is from exceeding every other allowed one by `margin`."""
    actions = windows.actions[:, 0]
    allowed = get_allowed_actions(windows.get_masks(np.s_[:, 0]), actions)
    augmented = values + margin * (actions[:, None] != np.arange(values.shape[1]))
    return jnp.max(augmented, -1, where=allowed, initial=-np.inf) - value_of(values, actions)


def compute_double_q_value(
    q: QValueFunction, target_q: QValueFunction, windows: NStepBatch, offset: int
) -> Array:
    """Return the double Q-learning value of each sequence's observation at `offset`."""
    index = np.s_[:, offset]
    observations = select(windows.observations, index)
    return value_of(target_q(observations), masked_argmax(q(observations), windows.get_masks(index)))


@dataclass(frozen=True)
class MarginQLearning(GreedyRule):
    config: DqfdConfig
    observed_offsets: ClassVar[tuple[int, ...]] = (0, -1)

    def loss(self, online: Weights, averaged: Weights, batch: Minibatch, scales: Normalizers) -> LossOutput:
        config, (q, frozen_q, target_q) = self.config, self.networks(online, averaged, scales)
        windows = batch.windows._replace(actions=self.spaces.action.index_of(batch.windows.actions))
        values = q(select(windows.observations, np.s_[:, 0]))

        def compute_errors(lengths: Array, offset: int) -> Array:
            bootstrap = compute_double_q_value(frozen_q, target_q, windows, offset)
            returns = window_return(windows, lengths, bootstrap, config.discount, scales.value)
            return value_of(values, windows.actions[:, 0]) - returns

        full_lengths = window_lengths(windows.continues, followable=True)
        errors = compute_errors(jnp.ones_like(full_lengths), 1)
        losses = errors**2 + config.n_step_weight * compute_errors(full_lengths, -1) ** 2
        losses += (
            config.margin_weight * batch.from_log * compute_margin_losses(values, windows, config.margin)
        )
        squared_norm = sum((array**2).sum() for array in jax.tree.leaves(online))
        return (batch.weights * losses).mean() + config.l2 * squared_norm, errors


class Dqfd(MinibatchLearner):
    Config = DqfdConfig
    rule_type = MarginQLearning

    @classmethod
    def defaults(cls, problem: TaskSpec) -> dict[str, Any]:
        buffer = {"pooled": True, "priority_exponent": 0.4, "importance_exponent": 0.6, "priority_bonus": 0.1}
        return super().defaults(problem) | buffer | {"n_step": 10, "weight_decay": 0}
