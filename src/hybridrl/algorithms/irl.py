"""Maximum-causal-entropy inverse RL from samples: a reward and its soft-optimal policy, learned in turn.

Ziebart, Bagnell and Dey, "Modeling Interaction via the Principle of Maximum Causal Entropy", ICML 2010, with
the regulariser ψ of Ho and Ermon, "Generative Adversarial Imitation Learning", NIPS 2016:

    max_r min_π   E_expert[r] − E_π[r] − τ H(π) − ψ(r)

The offline dataset samples the expert, and the replay buffer the average of all policies so far. ψ makes the
reward update a logistic regression of one against the other, so r tends to the log ratio of occupancies.
For discrete actions, that ratio is over states, and r adds the action's log likelihood under a model of the
expert. The policy update uses both buffers, labeled with r. It is the actor-critic of `rlpd.py` or, for
discrete actions, soft Q-learning:

    y = r(s, a) + γ V̄(s′) + α (Q(s, a) − V(s)),    V(s) = τ log mean_a exp(Q(s, a) / τ)

Tabular problems are solved exactly instead, in `irl_tabular.py`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from annotated_types import Interval, MinLen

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
    Rule,
)
from hybridrl.algorithms.rlpd import ActorCritic, RlpdConfig
from hybridrl.core.action_masks import resolve_empty_masks
from hybridrl.core.errors import InputError
from hybridrl.core.protocols import Policy, StorablePolicy
from hybridrl.core.settings import Count, NonNegative, Positive, build_config
from hybridrl.core.spaces import select
from hybridrl.data.buffers.mixed_buffer import MixedBuffer
from hybridrl.data.buffers.n_step_batches import BatchTransform, SampledBatches
from hybridrl.nets.actions import infer_action_bounds
from hybridrl.nets.encoder import Weights
from hybridrl.nets.layers import Array
from hybridrl.nets.reward import LearnedReward, init_reward
from hybridrl.nets.targets import value_of, window_lengths, window_return
from hybridrl.nets.value_normalizer import ValueNormalizer

_REWARD_PREFIX = "reward/"  # Distinguishes the reward model's layers from the policy's.
_MAX_EXACT_STATES = 1024  # For the exact method to be the default.


@dataclass(frozen=True)
class IrlMethodConfig:
    exact: bool | None = None  # By default, if the problem is small and tabular.


@dataclass(frozen=True)
class RewardConfig(MinibatchConfig, IrlMethodConfig):
    discount: Annotated[float, Interval(ge=0, lt=1)] = 0.95
    reward_hidden: Annotated[tuple[Count, ...], MinLen(1)] = (64, 64)
    reward_penalty: NonNegative = 0.01  # Keeps the score finite in states that only one buffer has.


@dataclass(frozen=True)
class SoftQConfig(RewardConfig):
    temperature: Positive = 0.1  # τ
    action_gap: Annotated[float, Interval(ge=0, lt=1)] = 0.8  # α
    likelihood_weight: NonNegative = 3.0


@dataclass(frozen=True)
class ContinuousIrlConfig(RewardConfig, RlpdConfig):
    pass


def compute_reward_loss(scores: Array, log_probabilities: Array, is_offline: Array, penalty: float) -> Array:
    """Each buffer has the same weight, whatever its fraction of the minibatch."""
    weights = jnp.where(is_offline, 1 / is_offline.sum(), 1 / (~is_offline).sum())
    logistic = jax.nn.softplus(jnp.where(is_offline, -scores, scores))
    return weights @ (logistic + penalty * scores**2 - is_offline * log_probabilities)


def compute_soft_values(values: Array, masks: Array | None, temperature: float) -> Array:
    """It is a mean over the allowed actions, since a sum would add a survival bonus."""
    allowed = jnp.ones(values.shape, bool) if masks is None else resolve_empty_masks(masks)
    totals = jax.nn.logsumexp(values / temperature, -1, where=allowed)
    return temperature * (totals - jnp.log(allowed.sum(-1)))


@dataclass(frozen=True)
class SoftQLearning(QNetworkRule):
    config: SoftQConfig

    def loss(self, online: Weights, averaged: Weights, batch: Minibatch, scales: Normalizers) -> LossOutput:
        config, windows = self.config, batch.windows
        q, _, target_q = self.networks(online, averaged, scales)
        temperature = config.temperature / scales.value.scale
        values = q(select(windows.observations, np.s_[:, 0]))
        state_values = compute_soft_values(values, windows.get_masks(np.s_[:, 0]), temperature)
        taken = value_of(values, self.spaces.action.index_of(windows.actions[:, 0]))
        lengths = window_lengths(windows.continues, True)
        last = jnp.arange(len(lengths)), lengths
        bootstrap = compute_soft_values(
            target_q(select(windows.observations, last)), windows.get_masks(last), temperature
        )
        returns = window_return(windows, lengths, bootstrap, config.discount, scales.value)
        errors = taken - jax.lax.stop_gradient(returns + config.action_gap * (taken - state_values))
        return (batch.weights * errors**2).mean(), errors

    def behaviour(self, weights: Weights, scales: Normalizers, steps: int) -> Policy:
        return Boltzmann(self.policy(weights, scales), self.config.temperature)


@dataclass(frozen=True)
class RewardLearning(Rule):
    """Learns a reward, and passes each minibatch, labeled with it, to a rule that learns a policy."""

    config: RewardConfig

    @property
    def policy_rule(self) -> Rule:
        rule_type: Any = SoftQLearning if self.spaces.action.is_enumerable else ActorCritic
        return rule_type(self.spaces, self.config)

    def init(self, rng: np.random.Generator) -> Weights:
        reward = init_reward(rng, self.spaces, self.config.reward_hidden)
        return self.policy_rule.init(rng) | {_REWARD_PREFIX + name: layer for name, layer in reward.items()}

    def extras(self, shape: tuple[int, int], updates: int, rng: np.random.Generator) -> Any:
        return self.policy_rule.extras(shape, updates, rng)

    def loss(self, online: Weights, averaged: Weights, batch: Minibatch, scales: Normalizers) -> LossOutput:
        windows = batch.windows
        steps = select(windows.observations, np.s_[:, :-1]), windows.actions, windows.terminations
        first_steps = jax.tree.map(lambda array: array[:, 0], steps)
        terms = self.create_reward(online, scales).compute_terms(*first_steps)
        all_steps = jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), steps)
        # The labels come from the target network, which changes with every update in a compiled call.
        rewards = self.create_reward(averaged, scales)(*all_steps).reshape(windows.terminations.shape)
        labeled = batch._replace(windows=windows._replace(rewards=rewards))
        policy_loss, errors = self.policy_rule.loss(online, averaged, labeled, scales)[:2]
        return policy_loss + compute_reward_loss(*terms, batch.from_log, self.config.reward_penalty), errors

    def create_optimizer(self, learning_rate: Array) -> optax.GradientTransformation:
        return self.policy_rule.create_optimizer(learning_rate)

    def create_reward(self, weights: Weights, scales: Normalizers) -> LearnedReward:
        horizon = 1 / (1 - self.config.discount)
        reward_weights = {
            name.removeprefix(_REWARD_PREFIX): weights[name]
            for name in weights
            if name.startswith(_REWARD_PREFIX)
        }
        likelihood_weight = self.config.likelihood_weight if isinstance(self.config, SoftQConfig) else 0.0
        return LearnedReward(self.spaces, scales.features, reward_weights, horizon, likelihood_weight)

    def policy(self, weights: Weights, scales: Normalizers) -> StorablePolicy:
        policy_weights = {
            name: layer for name, layer in weights.items() if not name.startswith(_REWARD_PREFIX)
        }
        return self.policy_rule.policy(policy_weights, scales)

    def behaviour(self, weights: Weights, scales: Normalizers, steps: int) -> Policy:
        return self.policy_rule.behaviour(weights, scales, steps)


class _HideRewards(BatchTransform):
    """The loss labels its minibatch, so the engine must not wait for true rewards, or scale by them."""

    def transform_batch(
        self, batches: SampledBatches, sources: MixedBuffer, rng: np.random.Generator
    ) -> SampledBatches:
        return batches.replace_rewards(np.zeros_like(batches.windows.rewards))

    def get_max_reward(self, sources: MixedBuffer) -> float:
        return 1.0


class Irl(MinibatchLearner):
    Config: ClassVar[Any] = SoftQConfig
    rule_type = RewardLearning
    rule: RewardLearning
    batch_transform = _HideRewards()
    default_steps = 30_000
    needs_rewards = False

    @classmethod
    def defaults(cls, problem: TaskSpec) -> dict[str, Any]:
        return super().defaults(problem) | {"n_step": 1, "offline_updates": 0}

    def init(self, sources: MixedBuffer, rng: np.random.Generator) -> OffPolicyState:
        offline_actions = require_demonstrations(sources)
        if sources.replay.capacity <= 1:  # The capacity of a run with steps=0.
            raise InputError(
                "irl compares the demonstrations with its own rollouts, so it needs online steps and "
                "offline_share < 1. To learn from the offline dataset alone, use algo='bc'."
            )
        if sources.schedule.end in (
            0,
            1,
        ):  # With one class of examples, the reward would drift to a constant.
            raise InputError(
                f"irl needs both sources until the end, but final_offline_share={sources.schedule.end}."
            )
        if self.config.reward_power != 1:
            raise InputError(f"irl reads no rewards, so it takes no reward_power={self.config.reward_power}.")
        if not self.rule.spaces.action.is_enumerable:
            self.rule = replace(self.rule, spaces=infer_action_bounds(self.rule.spaces, offline_actions))
        return super().init(sources, rng)

    def learned_reward(self, state: OffPolicyState) -> LearnedReward:
        return self.rule.create_reward(
            jax.tree.map(np.asarray, state.train_state.target_params), state.normalizers
        )

    def _fit_normalizers(self, sources: MixedBuffer, rng: np.random.Generator) -> Normalizers:
        value = ValueNormalizer(np.float32(0), np.float32(0.25 / (1 - self.config.discount)))
        return super()._fit_normalizers(sources, rng)._replace(value=value)


class ContinuousIrl(Irl):
    Config = ContinuousIrlConfig


def should_solve_exactly(problem: TaskSpec, settings: Mapping[str, Any]) -> bool:
    """Return whether `settings` select the tabular method for `problem`."""
    observation, action = problem.spaces.observation, problem.spaces.action
    is_tabular, exact = (
        observation.is_discrete and action.is_enumerable,
        build_config(IrlMethodConfig, settings).exact,
    )
    if exact and not is_tabular:
        raise InputError("exact=True needs Discrete observations and an enumerable action space.")
    return is_tabular and observation.count <= _MAX_EXACT_STATES if exact is None else exact


def require_demonstrations(sources: MixedBuffer) -> np.ndarray:
    """Return the offline dataset's actions, or raise `InputError` if none is in use."""
    if (actions := sources.get_offline_actions()) is None:
        raise InputError("irl needs demonstrations. Give data (--data), with offline_share > 0.")
    return actions
