"""The off-policy training engine: sample minibatches, take gradient steps, and update the target network.

An algorithm is a `Rule`: its parameters, its loss and its policy. The engine schedules the updates, runs many
of them in one compiled call, and fits the observation and value normalizers.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import numpy as np
import optax
from annotated_types import Interval

from hybridrl.acting.collectors import StepCollector
from hybridrl.acting.policies import UniformPolicy
from hybridrl.algorithms.learner import Learner, Metrics, TaskSpec
from hybridrl.core.errors import DivergenceError
from hybridrl.core.protocols import Policy, PolicyInput, StorablePolicy
from hybridrl.core.settings import Count, CountOrZero, NonNegative, Positive, Share
from hybridrl.core.spaces import EnvSpaces, select
from hybridrl.data.buffers.mixed_buffer import MixedBuffer
from hybridrl.data.buffers.n_step_batches import BatchTransform, NStepBatch, SampledBatches, sample_batches
from hybridrl.nets.compilation import CachedJitFunction
from hybridrl.nets.decay import compute_decay_divisor
from hybridrl.nets.encoder import Weights
from hybridrl.nets.features import Features
from hybridrl.nets.layers import Array
from hybridrl.nets.network import Architecture, NetworkConfig
from hybridrl.nets.optimization import apply_gradient_step
from hybridrl.nets.value_normalizer import ValueNormalizer

_MAX_UPDATES_PER_CALL = 32
_MAX_BYTES_PER_CALL = 32 * 2**20
_NORMALIZER_SAMPLE_SIZE = 2048
_WARM_UP_STEPS = 256

# Updates on images cost far more, so there are fewer and smaller ones.
_IMAGE_DEFAULTS = {"hidden": (128, 64), "batch_size": 64, "updates_per_step": 0.25}

# The scalar to minimize, each row's error, and optionally a dict of scalar metrics.
type LossOutput = tuple[Array, Array] | tuple[Array, Array, dict[str, Array]]


@dataclass(frozen=True)
class GradientConfig(NetworkConfig):
    """The settings of gradient descent, in addition to those of `NetworkConfig`.

    Args:
        batch_size: The rows in a minibatch, from the offline dataset and the replay buffer together.
        offline_updates: The gradient updates in each iteration on the offline dataset alone.
        learning_rate: The initial learning rate.
        averaging: The initial Polyak target update rate τ.
        settling_updates: After this many updates, both rates decay as 1/√updates, to a tenth.
        weight_decay: AdamW's weight decay.
    """

    batch_size: Count = 128
    offline_updates: CountOrZero = 1024
    learning_rate: Positive = 2e-3
    averaging: Annotated[float, Interval(gt=0, le=1)] = 0.03
    settling_updates: Count = 2000
    weight_decay: NonNegative = 0.1


@dataclass(frozen=True)
class MinibatchConfig(GradientConfig):
    """The settings of temporal-difference learning, in addition to those of `GradientConfig`.

    Args:
        updates_per_step: The update-to-data ratio: gradient updates for each online step.
        discount: The discount factor γ.
        reward_power: The loss sees each reward's magnitude raised to this power.
        n_step: The maximum number of transitions in a sampled sequence.
        environments: The number of environment instances that collect.
        priority_exponent: Above 0, enables prioritized replay with this exponent α, within each buffer.
        importance_exponent: The exponent β of the importance weights that correct for the priorities.
        pooled: Whether to sample both buffers as one, so that sizes or priorities set the offline ratio.
        priority_bonus: Added to the normalized errors of offline transitions when they become priorities.
    """

    updates_per_step: Positive = 1.0
    discount: Share = 0.99
    reward_power: Annotated[float, Interval(gt=0, le=1)] = 1.0
    n_step: Annotated[int, Interval(ge=1, le=100)] = 3
    environments: Annotated[int, Interval(ge=1, le=256)] = 8
    priority_exponent: NonNegative = 0.0
    importance_exponent: Share = 0.5
    pooled: bool = False
    priority_bonus: NonNegative = 0.0


class Normalizers(NamedTuple):
    features: Features  # Of observations.
    value: ValueNormalizer


class Minibatch(NamedTuple):
    """The input of `Rule.loss`. The first axis of each array is the row."""

    windows: NStepBatch
    weights: Array  # Importance weights.
    from_log: Array  # Whether the row is from the offline dataset.
    recency: Array  # For a row of the replay buffer: 0 for the oldest, 1 for the newest.
    extras: Any  # From `Rule.extras`.


@dataclass(frozen=True)
class Rule(ABC):
    """An algorithm for the engine. It is frozen and hashable, since the update compiles once for equal rules.

    Args:
        spaces: The observation and action spaces.
        config: The learner's settings.
    """

    spaces: EnvSpaces
    config: Any
    # For a loss that needs only some next observations of a sequence: the offsets of their transitions.
    observed_offsets: ClassVar[tuple[int, ...] | None] = None

    @property
    def architecture(self) -> Architecture:
        return self.config.architecture

    @abstractmethod
    def init(self, rng: np.random.Generator) -> Weights:
        """Return the initial parameters. The layer "head" outputs normalized values.

        Args:
            rng: The source of the initial weights.
        """

    def extras(self, shape: tuple[int, int], updates: int, rng: np.random.Generator) -> Any:
        """Return noise and schedules for the loss, as arrays with one entry for each minibatch.

        Args:
            shape: The number of minibatches, and of rows in each.
            updates: The number of gradient updates so far.
            rng: The source of the noise.
        """
        return None

    @abstractmethod
    def loss(self, online: Weights, averaged: Weights, batch: Minibatch, scales: Normalizers) -> LossOutput:
        """Return the scalar to minimize, each row's Bellman error, and optionally a dict of metrics to log.

        Args:
            online: The parameters to differentiate.
            averaged: The target network's parameters.
            batch: One minibatch.
            scales: The observation and value normalizers.
        """

    def create_optimizer(self, learning_rate: Array) -> optax.GradientTransformation:
        """Return the optimizer. By default it is AdamW, with no weight decay on scalars.

        Args:
            learning_rate: The decayed learning rate, as a traced scalar.
        """
        return optax.adamw(learning_rate, weight_decay=self.config.weight_decay, mask=_get_decay_mask)

    def rescale_values(self, weights: Weights, factor: float) -> Weights:
        """Return parameters with rescaled outputs, for when the value normalizer widens.

        Args:
            weights: The online or the target network's parameters.
            factor: What to multiply the normalized values by.
        """
        return weights | {"head": jax.tree.map(lambda array: array * factor, weights["head"])}

    @abstractmethod
    def policy(self, weights: Weights, scales: Normalizers) -> StorablePolicy:
        """Return the policy to evaluate and save.

        Args:
            weights: The target network's parameters.
            scales: The observation and value normalizers.
        """

    @abstractmethod
    def behaviour(self, weights: Weights, scales: Normalizers, steps: int) -> Policy:
        """Return the behavior policy, which collects transitions.

        Args:
            weights: The online network's parameters.
            scales: The observation and value normalizers.
            steps: The number of online steps so far.
        """

    def values(self, weights: Weights, scales: Normalizers, policy_input: PolicyInput) -> np.ndarray | None:
        """Return the policy's predicted return for each row, in reward units, or None.

        Args:
            weights: The target network's parameters.
            scales: The observation and value normalizers.
            policy_input: The observations to predict from.
        """
        return None


class TrainState(NamedTuple):
    params: Weights
    target_params: Weights
    optimizer_state: Any


@CachedJitFunction
def run_updates(
    static: tuple[Rule, Architecture],
    train_state: TrainState,
    batches: Minibatch,
    normalizers: Normalizers,
    decay_divisor: float,
) -> tuple[TrainState, tuple[Array, dict[str, Array]]]:
    """Take one gradient step and one target update for each minibatch. Also return the errors and metrics."""
    rule, _ = static  # The architecture is there so that a replaced network compiles again.
    optimizer = rule.create_optimizer(rule.config.learning_rate / decay_divisor)
    tau = rule.config.averaging / decay_divisor

    def compute_loss(params: Weights, target_params: Weights, batch: Minibatch) -> tuple[Array, Any]:
        loss, errors, *metrics = rule.loss(params, target_params, batch, normalizers)
        return loss, (errors, dict(*metrics))

    def run_update(state: TrainState, batch: Minibatch) -> tuple[TrainState, Any]:
        params, optimizer_state, outputs = apply_gradient_step(
            optimizer, compute_loss, state.params, state.optimizer_state, state.target_params, batch
        )
        target_params = optax.incremental_update(params, state.target_params, tau)  # The target update.
        return TrainState(params, target_params, optimizer_state), outputs

    return jax.lax.scan(run_update, train_state, batches)


class OffPolicyState(NamedTuple):
    train_state: TrainState
    # `params` from before the latest `run_updates` call. Collection uses them so that it does not block on
    # the asynchronous update.
    behavior_params: Weights
    normalizers: Normalizers
    updates: int = 0
    steps: int = 0
    pending_update_count: float = 0
    latest_errors: tuple[Array, dict[str, np.ndarray]] | None = None  # With the rows' source masks.
    latest_metrics: dict[str, Array] | None = None  # From the loss, with one entry for each minibatch.
    learner_state: Any = None  # Whatever else a subclass keeps between updates.


class GradientLearner(Learner[OffPolicyState]):
    """Trains a `Rule` on minibatches. A subclass decides when updates are due, and what a minibatch holds.

    Args:
        problem: The task.
        config: A `GradientConfig`.
        n_step: The maximum number of transitions in a sampled sequence.
    """

    rule_type: ClassVar[type[Rule]]
    offline_rounds = 20

    def __init__(self, problem: TaskSpec, config: GradientConfig, n_step: int = 1):
        super().__init__(problem, config)
        self.rule = self.rule_type(problem.spaces, config)
        offsets = self.rule.observed_offsets
        observation_count = 1 + (n_step if offsets is None else len(offsets))
        minibatch_bytes = config.batch_size * observation_count * problem.spaces.observation.nbytes
        self.updates_per_call = min(max(_MAX_BYTES_PER_CALL // minibatch_bytes, 1), _MAX_UPDATES_PER_CALL)

    @classmethod
    def defaults(cls, problem: TaskSpec) -> dict[str, Any]:
        return _IMAGE_DEFAULTS if problem.spaces.observation.has_images else {}

    def init(self, sources: MixedBuffer, rng: np.random.Generator) -> OffPolicyState:
        params = self.rule.init(rng)
        normalizers = Normalizers(Features.fit(self.rule.spaces.observation, None), ValueNormalizer(0.0, 1.0))
        return OffPolicyState(create_train_state(self.rule, params, params), params, normalizers)

    def update(self, state: OffPolicyState, sources: MixedBuffer, rng: np.random.Generator) -> OffPolicyState:
        state, due_count = self._schedule_updates(state, sources, rng)
        pending_count = state.pending_update_count + due_count
        while pending_count > 0:
            state = self._train_on_batches(state, sources, rng)
            pending_count -= self.updates_per_call
        return state._replace(steps=sources.replay.insert_count, pending_update_count=pending_count)

    @abstractmethod
    def _schedule_updates(
        self, state: OffPolicyState, sources: MixedBuffer, rng: np.random.Generator
    ) -> tuple[OffPolicyState, float]:
        """Return `state` with fitted normalizers, and the number of updates due since `state.steps`."""

    @abstractmethod
    def _train_on_batches(
        self, state: OffPolicyState, sources: MixedBuffer, rng: np.random.Generator
    ) -> OffPolicyState:
        """Sample `updates_per_call` minibatches and pass them to `_apply_updates`."""

    def _apply_updates(
        self,
        state: OffPolicyState,
        sampled: SampledBatches,
        sources: MixedBuffer,
        rng: np.random.Generator,
        extras: Any = None,
    ) -> OffPolicyState:
        """Run one update for each minibatch of `sampled`. `extras` replaces the result of `Rule.extras`."""
        batches = Minibatch(
            sampled.windows,
            sampled.weights,
            sampled.source_masks.get("offline", np.zeros(sampled.weights.shape, bool)),
            sources.replay.compute_recency(sampled.row_indices),
            extras or self.rule.extras(sampled.weights.shape, state.updates, rng),
        )
        behavior_params = _fetch_params(state.train_state.params)
        decay_divisor = compute_decay_divisor(state.updates, self.config.settling_updates)
        train_state, (errors, metrics) = run_updates(
            (self.rule, self.rule.architecture), state.train_state, batches, state.normalizers, decay_divisor
        )
        return state._replace(
            train_state=train_state,
            behavior_params=behavior_params,
            updates=state.updates + self.updates_per_call,
            latest_errors=(errors, sampled.source_masks),
            latest_metrics=metrics,
        )

    @property
    def normalizer_sample_size(self) -> int:
        return min(_NORMALIZER_SAMPLE_SIZE, 1 + _MAX_BYTES_PER_CALL // self.rule.spaces.observation.nbytes)

    def policy(self, state: OffPolicyState) -> StorablePolicy:
        return self.rule.policy(_fetch_params(state.train_state.target_params), state.normalizers)

    def behaviour(self, state: OffPolicyState) -> Policy:
        if not state.updates:
            return UniformPolicy(self.rule.spaces.action)
        return self.rule.behaviour(state.behavior_params, state.normalizers, state.steps)

    def metrics(self, state: OffPolicyState) -> Metrics:
        latest = state.latest_metrics or {}
        return {"updates": state.updates} | {name: float(np.asarray(latest[name]).mean()) for name in latest}


class MinibatchLearner(GradientLearner):
    """Temporal-difference learning on n-step sequences from the offline dataset and the replay buffer.

    A subclass sets `Config` and `rule_type`, and optionally `batch_transform`.

    Args:
        problem: The task.
        config: A `MinibatchConfig`.
    """

    batch_transform = BatchTransform()

    def __init__(self, problem: TaskSpec, config: MinibatchConfig):
        super().__init__(problem, config, config.n_step)

    @property
    def updates_per_step(self) -> float:
        return self.config.updates_per_step

    @property
    def collector(self) -> StepCollector:
        return StepCollector(self.config.environments, round(self.updates_per_call / self.updates_per_step))

    def init(self, sources: MixedBuffer, rng: np.random.Generator) -> OffPolicyState:
        if self.config.priority_exponent:
            for buffer in sources.sources.values():
                buffer.enable_priorities(self.config.priority_exponent)
        return super().init(sources, rng)

    def update(self, state: OffPolicyState, sources: MixedBuffer, rng: np.random.Generator) -> OffPolicyState:
        return super().update(state, sources.as_pooled() if self.config.pooled else sources, rng)

    def _schedule_updates(
        self, state: OffPolicyState, sources: MixedBuffer, rng: np.random.Generator
    ) -> tuple[OffPolicyState, float]:
        steps = sources.replay.insert_count
        new_steps = steps - state.steps
        if not state.updates:
            # Until a nonzero reward exists there is nothing to fit, and uniform actions explore best.
            has_rows = "offline" in sources.get_ratios() or steps >= _WARM_UP_STEPS
            if not (has_rows and self.batch_transform.get_max_reward(sources)):
                return state, 0
            state = state._replace(normalizers=self._fit_normalizers(sources, rng))
            new_steps = min(steps, _WARM_UP_STEPS)
        return state, new_steps * self.updates_per_step if steps else self.config.offline_updates

    def _fit_normalizers(self, sources: MixedBuffer, rng: np.random.Generator) -> Normalizers:
        config = self.config
        sample = self._sample(sources, (1, self.normalizer_sample_size), 1, None, rng).windows
        max_reward = compress_rewards(self.batch_transform.get_max_reward(sources), config.reward_power)
        return Normalizers(
            Features.fit(self.rule.spaces.observation, select(sample.observations, np.s_[0, :, 0])),
            ValueNormalizer.fit(sample.rewards, sample.terminations, max_reward, config.discount),
        )

    def _train_on_batches(
        self, state: OffPolicyState, sources: MixedBuffer, rng: np.random.Generator
    ) -> OffPolicyState:
        state, sampled, extras = self._prepare_batches(state, sources, rng)
        state = self._apply_updates(state, sampled, sources, rng, extras)
        if self.config.priority_exponent and state.latest_errors:
            sampled.update_priorities(sources, np.asarray(state.latest_errors[0]), self.config.priority_bonus)
        return state

    def _prepare_batches(
        self, state: OffPolicyState, sources: MixedBuffer, rng: np.random.Generator
    ) -> tuple[OffPolicyState, SampledBatches, Any]:
        """Return `state` with updated normalizers, the minibatches, and any replacement of `extras`."""
        shape = self.updates_per_call, self.config.batch_size
        sampled = self._sample(sources, shape, self.config.n_step, self.rule.observed_offsets, rng)
        return self._widen_value_scale(state, sampled.windows.rewards), sampled, None

    def metrics(self, state: OffPolicyState) -> Metrics:
        metrics = super().metrics(state)
        if state.latest_errors is not None:
            errors, source_masks = state.latest_errors
            squared_errors = (np.asarray(errors, float) * state.normalizers.value.scale) ** 2
            for origin, mask in source_masks.items():
                metrics[f"bellman_error_{origin}"] = float(squared_errors[mask].mean())
            if self.config.pooled:
                metrics["offline_share"] = float(np.mean(source_masks.get("offline", 0)))
        return metrics

    def values(self, state: OffPolicyState, policy_input: PolicyInput) -> np.ndarray | None:
        if self.config.reward_power != 1:
            return None
        return self.rule.values(
            _fetch_params(state.train_state.target_params), state.normalizers, policy_input
        )

    def _sample(
        self,
        sources: MixedBuffer,
        shape: tuple[int, int],
        n_step: int,
        observed_offsets: tuple[int, ...] | None,
        rng: np.random.Generator,
        view: MixedBuffer | None = None,
    ) -> SampledBatches:
        """Sample from `sources`, or from a `view` of the same rows, and apply the batch transform."""
        sampled = sample_batches(
            view or sources, shape, n_step, rng, self.config.importance_exponent, observed_offsets
        )
        sampled = self.batch_transform.transform_batch(sampled, sources, rng)
        return sampled.replace_rewards(compress_rewards(sampled.windows.rewards, self.config.reward_power))

    def _widen_value_scale(self, state: OffPolicyState, rewards: np.ndarray) -> OffPolicyState:
        """If `rewards` need a larger scale, convert both networks to it and reset the optimizer."""
        normalizer = state.normalizers.value
        if (wider := normalizer.widen_for(rewards)) is normalizer:
            return state
        params, target_params = (
            self.rule.rescale_values(weights, normalizer.scale / wider.scale)
            for weights in state.train_state[:2]
        )
        return state._replace(
            train_state=create_train_state(self.rule, params, target_params),
            normalizers=state.normalizers._replace(value=wider),
        )


def compress_rewards(rewards: Array, power: float) -> Array:
    return rewards if power == 1 else np.sign(rewards) * np.abs(rewards) ** power


def create_train_state(rule: Rule, params: Weights, target_params: Weights) -> TrainState:
    return jax.tree.map(np.asarray, TrainState(params, target_params, _init_optimizer(rule, params)))


@CachedJitFunction
def _init_optimizer(rule: Rule, params: Weights) -> Any:
    """It is compiled as a whole, since eager JAX would compile a program for each array shape."""
    return rule.create_optimizer(rule.config.learning_rate).init(params)


def _get_decay_mask(params: Weights) -> Any:
    return jax.tree.map(lambda array: array.ndim > 0, params)


def _fetch_params(params: Weights) -> Weights:
    """Wait for `params` and copy them to NumPy."""
    params = jax.tree.map(np.asarray, params)
    if not all(np.isfinite(array).all() for array in jax.tree.leaves(params["head"])):
        raise DivergenceError(
            "The network diverged: its output layer is not finite. Try a lower learning_rate or discount."
        )
    return params
