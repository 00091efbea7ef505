"""Proximal policy optimization, with generalized advantage estimation.

Schulman, Wolski, Dhariwal, Radford and Klimov, "Proximal Policy Optimization Algorithms", 2017. Each
iteration trains for several epochs on a rollout of π₀. With ρ = π(a | s) / π₀(a | s), each update minimizes

    −min(ρ Â, clip(ρ, 1 − ε, 1 + ε) Â)  +  c₁ (V(s) − V₀(s) − A)²  −  c₂ H(π(· | s))
    A = Σ_k (γλ)ᵏ δ_k,    δ = r + γ V₀(s′) − V₀(s)

Â is A standardized over the rollout. V₀(s′) is 0 at a termination, but not at a truncation.
"""

import functools
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from annotated_types import Interval

from hybridrl.acting.collectors import StepCollector
from hybridrl.algorithms.learner import Learner, Metrics, TaskSpec
from hybridrl.core.errors import InputError
from hybridrl.core.protocols import Policy, PolicyInput, StorablePolicy
from hybridrl.core.settings import Count, NonNegative, Positive, Share
from hybridrl.core.spaces import ObservationDict, select
from hybridrl.data.buffers.mixed_buffer import MixedBuffer
from hybridrl.data.buffers.rollout import Rollout, compute_discounted_sums
from hybridrl.nets.decay import compute_decay_divisor
from hybridrl.nets.encoder import Weights
from hybridrl.nets.epochs import Epochs, EpochTrainState, map_in_chunks
from hybridrl.nets.features import Features
from hybridrl.nets.layers import Array
from hybridrl.nets.moments import Moments
from hybridrl.nets.network import NetworkConfig
from hybridrl.nets.policy_value import PolicyValue, SamplingPolicy, create_policy_value

_RETURN_DECAY = 0.9  # Of the return statistics, for each iteration.


@dataclass(frozen=True)
class PpoConfig(NetworkConfig):
    environments: Annotated[int, Interval(ge=1, le=256)] = 16
    round_steps: Count = 1024
    epochs: Count = 8
    batch_size: Count = 128
    learning_rate: Positive = 1e-3
    settling_updates: Count = 1000  # After these, the learning rate decays as 1/√updates, to a tenth.
    discount: Share = 0.99
    trace: Share = 0.9  # GAE's λ
    clip: Positive = 0.2  # ε
    value_weight: NonNegative = 0.5  # c₁
    entropy_weight: NonNegative = 0.01  # c₂


class PpoBatch(NamedTuple):
    observations: ObservationDict
    masks: Array | None
    actions: Array
    old_outputs: Array
    advantages: Array
    returns: Array  # (rows, heads), normalized.


@dataclass(frozen=True)
class ClippedLoss:
    network: PolicyValue
    config: PpoConfig

    def __call__(self, weights: Weights, batch: PpoBatch, features: Features) -> Array:
        network, config = self.network, self.config
        outputs, values = network.apply(weights, features, batch.observations)
        new, old = (
            network.compute_log_probabilities(logits, batch.masks, batch.actions)
            for logits in (outputs, batch.old_outputs)
        )
        ratios = jnp.exp(jnp.minimum(new - old, 10))  # With many action dimensions, it could overflow.
        clipped = ratios.clip(1 - config.clip, 1 + config.clip)
        objectives = jnp.minimum(ratios * batch.advantages, clipped * batch.advantages)
        objectives += config.entropy_weight * network.compute_entropies(outputs, batch.masks)
        return (config.value_weight * ((values - batch.returns) ** 2).sum(-1) - objectives).mean()


class RewardStream(NamedTuple):
    """The rewards of one value head, and the weight of their advantage."""

    rollout: Rollout
    discount: float
    weight: float = 1.0


class PpoState(NamedTuple):
    train_state: EpochTrainState
    features: Features
    returns: Moments  # The value heads output returns standardized by these.
    steps: int = 0
    bellman_error: float | None = None
    curiosity: Any = None  # Of `rnd`.


class Ppo(Learner[PpoState]):
    Config: ClassVar[Any] = PpoConfig
    default_steps = 200_000
    needs_rewards = False
    on_policy = True
    value_head_count = 1

    def __init__(self, problem: TaskSpec, config: PpoConfig):
        self.config, self.network = config, create_policy_value(problem.spaces, config.architecture)
        self.epochs = Epochs(config.epochs, config.batch_size, max(config.round_steps, config.environments))

    @classmethod
    def defaults(cls, problem: TaskSpec) -> dict[str, Any]:
        if problem.spaces.observation.has_images:
            return {"offline_share": 0, "replay_size": 2**13, "hidden": (128, 64), "epochs": 4}
        return {"offline_share": 0, "replay_size": 2**16}

    @property
    def collector(self) -> StepCollector:
        return StepCollector(self.config.environments, self.config.round_steps)

    def init(self, sources: MixedBuffer, rng: np.random.Generator) -> PpoState:
        if sources.log is not None and (sources.schedule.start or sources.schedule.end):
            raise InputError(
                f"This learner is on-policy, but offline_share={sources.schedule.start} and "
                f"final_offline_share={sources.schedule.end}. Omit them, or use algo='hnpg'."
            )
        weights = self.network.init(rng, self.config.hidden, self.value_head_count, self.config.large_encoder)
        train_state = EpochTrainState.create(weights)
        return PpoState(train_state, Features.fit(self.network.spaces.observation, None), Moments())

    def update(self, state: PpoState, sources: MixedBuffer, rng: np.random.Generator) -> PpoState:
        rollout, state = (
            self.get_latest_rollout(state, sources),
            state._replace(steps=sources.replay.insert_count),
        )
        if not state.train_state.updates and not rollout.rows.rewards.any():
            return state  # Every advantage is 0.
        return self.train_on_rollout(state, [RewardStream(rollout, self.config.discount)], rng)

    def get_latest_rollout(self, state: PpoState, sources: MixedBuffer) -> Rollout:
        rollout = Rollout.since(state.steps, sources.replay)
        if len(rollout.rows) < min(sources.replay.insert_count - state.steps, self.config.round_steps):
            raise InputError(
                f"A rollout of round_steps={self.config.round_steps} does not fit in a replay buffer of "
                f"{sources.replay.capacity} observations. Raise replay_size, or lower round_steps."
            )
        return rollout

    def train_on_rollout(
        self, state: PpoState, streams: list[RewardStream], rng: np.random.Generator
    ) -> PpoState:
        """Run all epochs on one rollout. The first stream has the environment's rewards."""
        config, rows = self.config, streams[0].rollout.rows
        if (
            not state.train_state.updates
        ):  # The networks still ignore their inputs, so the normalizer may change.
            state = state._replace(features=Features.fit(self.network.spaces.observation, rows.observations))
        outputs, values = self._predict(state, rows.observations)
        is_last, last_values = streams[0].rollout.next_row_indices < 0, np.zeros_like(values)
        last_values[is_last] = self._predict(state, select(rows.next_observations, is_last))[1]

        errors, advantages = np.zeros_like(values), np.zeros_like(values)
        for head, (rollout, discount, _) in enumerate(streams):
            errors[:, head] = rollout.compute_td_errors(values[:, head], last_values[:, head], discount)
            advantages[:, head] = compute_discounted_sums(
                errors[:, head], discount * config.trace, rollout.next_row_indices
            )
        returns, combined = values + advantages, advantages @ [stream.weight for stream in streams]
        state = rescale_value_heads(state, state.returns.add_samples(returns, _RETURN_DECAY))

        batch = PpoBatch(
            rows.observations,
            rows.action_masks,
            rows.actions,
            outputs,
            _standardize(combined, Moments().add_samples(combined)),
            _standardize(returns, state.returns),
        )
        loss, learning_rate = ClippedLoss(self.network, config), self.get_learning_rate(state.train_state)
        train_state = self.epochs.fit(loss, state.train_state, batch, state.features, learning_rate, rng)
        train_state = train_state._replace(weights=self.network.clip_weights(train_state.weights))
        return state._replace(train_state=train_state, bellman_error=float((errors[:, 0] ** 2).mean()))

    def get_learning_rate(self, train_state: EpochTrainState) -> float:
        return self.config.learning_rate / compute_decay_divisor(
            train_state.updates, self.config.settling_updates
        )

    def policy(self, state: PpoState) -> StorablePolicy:
        return self.network.create_deterministic_policy(state.train_state.weights, state.features)

    def behaviour(self, state: PpoState) -> Policy:
        return SamplingPolicy(self.network, state.train_state.weights, state.features)

    def metrics(self, state: PpoState) -> Metrics:
        errors = {} if state.bellman_error is None else {"bellman_error_online": state.bellman_error}
        return {"updates": state.train_state.updates, **errors}

    def values(self, state: PpoState, policy_input: PolicyInput) -> np.ndarray:
        return self._predict(state, policy_input.observations)[1][:, 0]

    def _predict(self, state: PpoState, observations: ObservationDict) -> tuple[np.ndarray, np.ndarray]:
        """Return the policy's outputs, and each head's values in reward units."""
        apply = functools.partial(self.network.apply, state.train_state.weights, state.features)
        outputs, values = map_in_chunks(apply, observations)
        return outputs, state.returns.mean + _compute_scale(state.returns) * values.astype(float)


def rescale_value_heads(state: PpoState, returns: Moments) -> PpoState:
    """Return `state` with the statistics `returns` and unchanged values (PopArt; van Hasselt et al. 2016)."""
    old, head = state.returns, state.train_state.weights["values"]
    head = {
        "weight": _standardize(head["weight"] * _compute_scale(old) + returns.mean, returns),
        "bias": _standardize(head["bias"] * _compute_scale(old) + old.mean, returns),
    }
    train_state = state.train_state._replace(weights=state.train_state.weights | {"values": head})
    return state._replace(train_state=train_state, returns=returns)


def _compute_scale(moments: Moments) -> Array:
    """Return the standard deviation, bounded below by the rounding error of equal numbers."""
    return np.sqrt(moments.variance) + 1e-4 * np.abs(moments.mean) + 1e-30


def _standardize(numbers: np.ndarray, moments: Moments) -> np.ndarray:
    return ((numbers - moments.mean) / _compute_scale(moments)).astype(np.float32)
