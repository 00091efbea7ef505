"""Discounted Hy-Q: double, dueling Q-learning on minibatches from the offline dataset and the replay buffer.

Song, Zhou, Sekhari, Bagnell, Krishnamurthy and Sun, "Hybrid RL: Using Both Offline and Online Data Can Make
RL Efficient", ICLR 2023. With Q̄ the target network, each update minimizes the mean of (Q(s₀, a₀) − y)²:

    y = Σ_{k<m} γᵏ r_k  +  γᵐ Q̄(s_m, argmax_a Q(s_m, a))  −  α (max_a Q(s₀, a) − Q(s₀, a₀))

A sequence has m ≤ n steps, and is truncated at the first recorded action that is not greedy. The last term is
advantage learning (Bellemare et al. 2016): it widens action gaps and preserves the optimal policy.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from annotated_types import Interval

from hybridrl.acting.policies import EpsilonGreedy, masked_argmax
from hybridrl.algorithms.learner import TaskSpec
from hybridrl.algorithms.minibatch import (
    LossOutput,
    Minibatch,
    MinibatchConfig,
    MinibatchLearner,
    Normalizers,
    Rule,
)
from hybridrl.core.errors import InputError
from hybridrl.core.protocols import Policy, PolicyInput
from hybridrl.core.settings import Count, NonNegative, Share
from hybridrl.core.spaces import MAX_DISCRETE_ACTIONS, ObservationDict, select
from hybridrl.data.buffers.n_step_batches import NStepBatch
from hybridrl.nets.encoder import Weights
from hybridrl.nets.layers import Array
from hybridrl.nets.q_network import QNetworkPolicy, compute_q_values, init_q_network
from hybridrl.nets.targets import value_of, window_lengths, window_return

type QValueFunction = Callable[[ObservationDict], Array]


@dataclass(frozen=True)
class GreedyConfig(MinibatchConfig):
    """The settings of ε-greedy exploration, in addition to those of `MinibatchConfig`.

    Args:
        epsilon: The initial probability of a random action.
        final_epsilon: That probability after `epsilon_steps`.
        epsilon_steps: The number of online steps over which it changes linearly.
    """

    epsilon: Share = 0.05
    final_epsilon: Share = 0.02
    epsilon_steps: Count = 20_000


@dataclass(frozen=True)
class DeepHyQConfig(GreedyConfig):
    action_gap: Annotated[float, Interval(ge=0, lt=1)] = 0.5  # α.
    tolerance: NonNegative = (
        4.0  # An action whose normalized value is this close to the best counts as greedy.
    )
    tolerance_half_life: Count = 1000  # In updates.


def compute_double_q_bootstrap(
    q: QValueFunction, target_q: QValueFunction, windows: NStepBatch, tolerance: float
) -> tuple[Array, Array]:
    """Return the length m of each sequence, and the target network's value of the greedy action at s_m."""
    row_count, n_step = windows.rewards.shape
    next_observations = {
        name: part[:, 1:].reshape(-1, *part.shape[2:]) for name, part in windows.observations.items()
    }
    values = q(next_observations).reshape(row_count, n_step, -1)
    greedy = masked_argmax(values, windows.get_masks(np.s_[:, 1:]))
    gaps = value_of(values, greedy)[:, :-1] - value_of(values[:, :-1], windows.actions[:, 1:])
    lengths = window_lengths(windows.continues, gaps <= tolerance)
    rows = jnp.arange(row_count)
    target_values = target_q(select(windows.observations, (rows, lengths)))
    return lengths, value_of(target_values, greedy[rows, lengths - 1])


def compute_advantage_errors(values: Array, windows: NStepBatch, returns: Array, action_gap: float) -> Array:
    taken = value_of(values, windows.actions[:, 0])
    best = value_of(values, masked_argmax(values, windows.get_masks(np.s_[:, 0])))
    return taken - jax.lax.stop_gradient(returns - action_gap * jnp.maximum(best - taken, 0))


@dataclass(frozen=True)
class QNetworkRule(Rule):
    """A Q-network and its greedy policy. A subclass adds the loss and the behavior policy.

    Args:
        spaces: The observation space, and an enumerable action space.
        config: A `MinibatchConfig`.
    """

    def __post_init__(self) -> None:
        if not self.spaces.action.is_enumerable:
            raise InputError(
                "Q-learning needs a Discrete action space, or a MultiDiscrete or MultiBinary one of at most "
                f"{MAX_DISCRETE_ACTIONS} combinations. Use algo='deep-hyac' (--algo deep-hyac)."
            )

    def init(self, rng: np.random.Generator) -> Weights:
        return init_q_network(
            rng, self.spaces, self.config.hidden, self.config.large_encoder, self.architecture
        )

    def networks(self, online: Weights, averaged: Weights, scales: Normalizers) -> list[QValueFunction]:
        """Return Q, Q without a gradient, and the target network Q̄, as functions of observations.

        Args:
            online: The parameters of Q.
            averaged: The parameters of Q̄.
            scales: The observation and value normalizers.
        """
        apply = functools.partial(compute_q_values, architecture=self.architecture)
        return [
            functools.partial(apply, weights, self.spaces, scales.features)
            for weights in (online, jax.lax.stop_gradient(online), averaged)
        ]

    def policy(self, weights: Weights, scales: Normalizers) -> QNetworkPolicy:
        return QNetworkPolicy(
            self.spaces, scales.features, weights, scales.value, architecture=self.architecture
        )

    def values(self, weights: Weights, scales: Normalizers, policy_input: PolicyInput) -> np.ndarray:
        return self.policy(weights, scales).compute_best_values(policy_input)


@dataclass(frozen=True)
class GreedyRule(QNetworkRule):
    """A Q-network with ε-greedy exploration. A subclass adds the loss.

    Args:
        spaces: The observation space, and an enumerable action space.
        config: A `GreedyConfig`.
    """

    config: GreedyConfig

    def behaviour(self, weights: Weights, scales: Normalizers, steps: int) -> Policy:
        config = self.config
        epsilon = np.interp(steps, [0, config.epsilon_steps], [config.epsilon, config.final_epsilon])
        return EpsilonGreedy(self.policy(weights, scales), self.spaces.action, float(epsilon))


@dataclass(frozen=True)
class QLearning(GreedyRule):
    config: DeepHyQConfig

    def extras(self, shape: tuple[int, int], updates: int, rng: np.random.Generator) -> Array:
        # Early greedy actions are noise, and full-length sequences propagate rewards faster.
        tolerance = self.config.tolerance * 0.5 ** (updates / self.config.tolerance_half_life)
        return np.full(shape[0], tolerance, np.float32)

    def loss(self, online: Weights, averaged: Weights, batch: Minibatch, scales: Normalizers) -> LossOutput:
        q, frozen_q, target_q = self.networks(online, averaged, scales)
        windows = batch.windows._replace(actions=self.spaces.action.index_of(batch.windows.actions))
        lengths, bootstrap = compute_double_q_bootstrap(frozen_q, target_q, windows, tolerance=batch.extras)
        returns = window_return(windows, lengths, bootstrap, self.config.discount, scales.value)
        values = q(select(windows.observations, np.s_[:, 0]))
        errors = compute_advantage_errors(values, windows, returns, self.config.action_gap)
        penalties = batch.from_log * self.compute_offline_penalty(values, windows)
        return (batch.weights * (errors**2 + penalties)).mean(), errors

    def compute_offline_penalty(self, values: Array, windows: NStepBatch) -> Array:
        """Return what a subclass adds to the squared error of each offline row."""
        return 0.0


class DeepHyQ(MinibatchLearner):
    Config = DeepHyQConfig
    rule_type: ClassVar[type[Rule]] = QLearning


class Dqn(DeepHyQ):
    """Deep Q-learning (Mnih et al. 2015): the same learner with an offline ratio of 0."""

    @classmethod
    def defaults(cls, problem: TaskSpec) -> dict[str, Any]:
        return super().defaults(problem) | {"offline_share": 0}
