"""RLPD: soft actor-critic with LayerNorm critics, on minibatches of offline and online transitions.

Ball, Smith, Kostrikov and Levine, "Efficient Online Reinforcement Learning with Offline Data", ICML 2023.
With Q̄ the target critics, Z a random subset of them, and a′ and ã sampled from the actor π:

    critic loss        (Q_i(s₀, a₀) − y)²,   y = Σ_{k<m} γᵏ r_k + γᵐ min_{i∈Z} Q̄_i(s_m, a′)
    actor loss         α log π(ã | s₀) − Q(s₀, ã) / ‖∇Q‖  +  λ w ‖π(s₀) − a₀‖²
    temperature loss   log α · (H(π) − target entropy)

The λ term is not the paper's. It clones recorded actions that did better than the actor's, with
w ∝ exp(advantage) as in AWAC (Nair et al. 2020), and λ decays. `run_updates` in `minibatch.py` takes one
gradient step on the sum of the three losses, and then does the target update.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.lax import stop_gradient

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
from hybridrl.core.protocols import Policy, PolicyInput
from hybridrl.core.settings import Count, CountOrZero, NonNegative, Positive, Share
from hybridrl.core.spaces import ObservationDict, select
from hybridrl.data.buffers.mixed_buffer import MixedBuffer
from hybridrl.nets.actions import infer_action_bounds, scale_actions, validate_continuous_actions
from hybridrl.nets.actor_critic import (
    ActorPolicy,
    compute_critic_values,
    compute_gaussian,
    init_actor_critic,
    squash_gaussian,
)
from hybridrl.nets.encoder import Weights
from hybridrl.nets.layers import Array
from hybridrl.nets.targets import window_lengths, window_return

_CRITIC_WARM_UP_UPDATES = 512
_DETERMINISTIC_ACTOR_RATE_RATIO = 0.25
_SHORT_EPISODE_STEPS = 200  # In a shorter episode, dense rewards need few steps to propagate.


@dataclass(frozen=True)
class RlpdConfig(MinibatchConfig):
    critics: Count = 2
    target_critics: Count = 2  # The size of Z.
    actor_learning_rate: Positive | None = None  # None: `learning_rate`, or ¼ of it with `action_noise`.
    actor_stride: Count = 2  # The actor loss uses one row in this many.
    window_share: Share = 1.0  # The fraction of rows with an n-step target. The others have a 1-step target.
    dense_n_step: Count | None = None  # The maximum m of a sequence whose reward changes at every step.
    log_window_half_life: Count = 2000  # In updates, of the fraction of offline rows with an n-step target.
    temperature: Positive = 0.1  # The initial α.
    target_entropy: float = -0.5  # For each action dimension.
    cloning: NonNegative = 0.3  # The initial λ.
    cloning_half_life: Count = 20_000  # In updates.
    action_noise: Positive | None = None  # Makes the actor deterministic, with this exploration noise.
    random_steps: CountOrZero = 0  # Online steps with uniform actions before the first update.


class Extras(NamedTuple):
    """The random draws and schedules of one minibatch."""

    next_noise: Array  # For a′.
    noise: Array  # For ã.
    dither: Array  # Dequantizes integer actions.
    n_step_draws: Array  # Uniform in [0, 1), for each row.
    offline_n_step_ratio: Array
    target_critic_indices: Array  # Z.
    q_weight: Array  # Of the Q term in the actor loss.
    cloning_weight: Array  # λ.
    subclass_extras: Any = None


@dataclass(frozen=True)
class ActorCritic(Rule):
    """Soft actor-critic.

    Args:
        spaces: The observation space, and an action space with finite bounds.
        config: An `RlpdConfig`.
    """

    config: RlpdConfig

    def __post_init__(self) -> None:
        validate_continuous_actions(self.spaces)

    def compute_targets(
        self, params: Weights, target_params: Weights, batch: Minibatch, scales: Normalizers
    ) -> Array:
        """Return y. `params` gives the actor, and `target_params` the encoder and the critics."""
        config, windows, extras = self.config, batch.windows, batch.extras
        # An n-step return is biased off-policy, so it is used less for offline and for old transitions.
        n_step_ratio = jnp.where(
            batch.from_log, extras.offline_n_step_ratio, jnp.minimum(1, 2 * batch.recency)
        )
        is_n_step = extras.n_step_draws < config.window_share * n_step_ratio
        lengths = window_lengths(windows.continues, is_n_step[:, None])
        if config.dense_n_step is not None:
            is_dense = ((jnp.diff(windows.rewards) != 0) | ~windows.continues[:, :-1]).all(-1)
            lengths = jnp.where(is_dense, jnp.minimum(lengths, config.dense_n_step), lengths)
        last_observations = select(windows.observations, (jnp.arange(len(lengths)), lengths))
        embedded = self.embed(target_params, scales, last_observations)
        actions, _ = squash_gaussian(
            *compute_gaussian(self.architecture, params, embedded), extras.next_noise
        )
        values = compute_critic_values(self.architecture, target_params, embedded, actions)
        bootstrap = values[extras.target_critic_indices].min(0)
        return window_return(windows, lengths, bootstrap, config.discount, scales.value)

    def compute_critic_loss(
        self, params: Weights, embedded: Array, actions: Array, targets: Array, batch: Minibatch
    ) -> tuple[Array, Array, Array]:
        """Return the loss, each row's root mean squared error over the critics, and the mean Q-value."""
        values = compute_critic_values(self.architecture, params, embedded, actions)
        squared_errors = ((values - targets) ** 2).mean(0)
        penalties = batch.from_log * self.compute_offline_penalty(params, embedded, values, batch.extras)
        return (batch.weights * (squared_errors + penalties)).mean(), jnp.sqrt(squared_errors), values.mean()

    def compute_offline_penalty(
        self, online: Weights, embedded: Array, values: Array, extras: Extras
    ) -> Array:
        """Return what a subclass adds to the squared error of each offline row, whose action has `values`."""
        return 0.0

    def compute_actor_loss(
        self, params: Weights, embedded: Array, recorded_actions: Array, targets: Array, batch: Minibatch
    ) -> tuple[Array, Array]:
        """Return the loss and the policy's entropy. Only the actor's parameters get a gradient."""
        config, architecture, extras = self.config, self.architecture, batch.extras
        rows, frozen = np.s_[:: config.actor_stride], stop_gradient(params)
        embedded = stop_gradient(embedded[rows])
        mean, log_std = compute_gaussian(architecture, params, embedded)
        if config.action_noise is not None:
            log_std = np.log(2 * config.action_noise)  # Before tanh, which shrinks it.
        actions, log_densities = squash_gaussian(mean, log_std, extras.noise[rows])
        values, compute_vjp = jax.vjp(
            lambda actions: compute_critic_values(architecture, frozen, embedded, actions).mean(0),
            stop_gradient(actions),
        )
        loss = extras.q_weight * compute_normalized_q_loss(actions, *compute_vjp(jnp.ones_like(values)))
        cloning_loss = compute_cloning_loss(jnp.tanh(mean), recorded_actions[rows], targets[rows] - values)
        loss += extras.cloning_weight * batch.from_log.any() * cloning_loss
        entropy = -log_densities.mean()
        if config.action_noise is None:
            return loss - jnp.exp(frozen["temperature"]["log"]) * entropy, entropy
        return loss + 1e-2 * (mean**2).sum(
            -1
        ).mean(), entropy  # Without entropy, this keeps tanh unsaturated.

    def compute_temperature_loss(self, params: Weights, entropy: Array) -> Array:
        target_entropy = self.config.target_entropy * self.spaces.action.leaves[0].size
        return params["temperature"]["log"] * stop_gradient(entropy - target_entropy)

    def loss(self, online: Weights, averaged: Weights, batch: Minibatch, scales: Normalizers) -> LossOutput:
        embedded = self.embed(online, scales, select(batch.windows.observations, np.s_[:, 0]))
        actions = scale_actions(
            self.spaces.action.leaves[0], batch.windows.actions[:, 0], batch.extras.dither
        )
        targets = self.compute_targets(stop_gradient(online), averaged, batch, scales)
        critic_loss, errors, q_mean = self.compute_critic_loss(online, embedded, actions, targets, batch)
        actor_loss, entropy = self.compute_actor_loss(online, embedded, actions, targets, batch)
        metrics = {
            "critic_loss": critic_loss,
            "actor_loss": actor_loss,
            "q_mean": scales.value.denormalize(q_mean),
        }
        if self.config.action_noise is not None:
            return critic_loss + actor_loss, errors, metrics
        metrics |= {"entropy": entropy, "temperature": jnp.exp(online["temperature"]["log"])}
        return critic_loss + actor_loss + self.compute_temperature_loss(online, entropy), errors, metrics

    def create_optimizer(self, learning_rate: Array) -> optax.GradientTransformation:
        optimizer, config = super().create_optimizer(learning_rate), self.config
        if config.actor_learning_rate is not None:
            ratio = config.actor_learning_rate / config.learning_rate
        elif config.action_noise is not None:
            # With no entropy term to oppose it, the steepest state's Q gradient saturates the actor in every
            # state before the actor has learned to distinguish them.
            ratio = _DETERMINISTIC_ACTOR_RATE_RATIO
        else:
            return optimizer

        def update(gradients: Weights, state: Any, params: Weights) -> tuple[Weights, Any]:
            # An AdamW step is proportional to its learning rate, so one optimizer state serves both rates.
            steps, state = optimizer.update(gradients, state, params)
            actor_steps = {name: step for name, step in steps.items() if name.startswith("actor")}
            return steps | optax.tree.scale(ratio, actor_steps), state

        return optax.GradientTransformation(optimizer.init, update)

    def policy(self, weights: Weights, scales: Normalizers) -> ActorPolicy:
        return ActorPolicy(self.spaces, scales.features, weights, architecture=self.architecture)

    def behaviour(self, weights: Weights, scales: Normalizers, steps: int) -> Policy:
        return replace(self.policy(weights, scales), is_stochastic=True, fixed_std=self.config.action_noise)

    def values(self, weights: Weights, scales: Normalizers, policy_input: PolicyInput) -> np.ndarray:
        embedded = self.embed(weights, scales, policy_input.observations)
        actions = np.tanh(compute_gaussian(self.architecture, weights, embedded)[0])
        values = compute_critic_values(self.architecture, weights, embedded, actions)
        return scales.value.denormalize(np.asarray(values).mean(0))

    def init(self, rng: np.random.Generator) -> Weights:
        config = self.config
        weights = init_actor_critic(
            rng, self.spaces, config.hidden, config.critics, config.large_encoder, self.architecture
        )
        return weights | {"temperature": {"log": np.log(np.float32(config.temperature))}}

    def embed(self, weights: Weights, scales: Normalizers, observations: ObservationDict) -> Array:
        return self.architecture.apply_encoder(
            weights, self.spaces.observation, scales.features, observations
        )

    def extras(self, shape: tuple[int, int], updates: int, rng: np.random.Generator) -> Extras:
        config, action_shape = self.config, (*shape, self.spaces.action.leaves[0].size)
        next_noise, noise = rng.standard_normal((2, *action_shape), np.float32)
        permutations = rng.permuted(np.tile(np.arange(config.critics), (shape[0], 1)), axis=1)
        return Extras(
            next_noise * (config.action_noise is None),
            noise,
            dither=rng.random(action_shape, np.float32) - 0.5,
            n_step_draws=rng.random(shape, np.float32),
            offline_n_step_ratio=np.full(shape[0], 0.5 ** (updates / config.log_window_half_life)),
            target_critic_indices=permutations[:, : config.target_critics],
            # An untrained critic's gradient is noise, and following it would saturate the actor.
            q_weight=np.full(shape[0], updates >= _CRITIC_WARM_UP_UPDATES),
            cloning_weight=np.full(shape[0], config.cloning * 0.5 ** (updates / config.cloning_half_life)),
        )


def compute_normalized_q_loss(actions: Array, q_gradients: Array) -> Array:
    """Return a loss with the gradient of −Q, scaled to unit mean norm so that α and λ suit every task."""
    return -(q_gradients * actions).sum(-1).mean() / (jnp.sqrt((q_gradients**2).sum(-1).mean()) + 1e-12)


def compute_cloning_loss(actions: Array, recorded_actions: Array, advantages: Array) -> Array:
    standardized = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    return jax.nn.softmax(jnp.minimum(standardized, 3)) @ ((actions - recorded_actions) ** 2).sum(-1)


_PAPER_PRESET = {
    "hidden": (256, 256),
    "batch_size": 256,
    "critics": 10,
    "updates_per_step": 20,
    "actor_stride": 20,
    "learning_rate": 3e-4,
    "averaging": 0.005,
    "settling_updates": 10**12,
    "weight_decay": 0,
    "n_step": 1,
    "offline_updates": 0,
    "cloning": 0,
    "environments": 1,
    "temperature": 1,
    "random_steps": 5000,
}


class Rlpd(MinibatchLearner):
    Config = RlpdConfig
    rule_type: ClassVar[type[Rule]] = ActorCritic
    presets: ClassVar[Mapping[str, Any]] = {"paper": _PAPER_PRESET}

    @classmethod
    def defaults(cls, problem: TaskSpec) -> dict[str, Any]:
        defaults = super().defaults(problem) | {"n_step": 5}
        if not problem.spaces.observation.has_images:
            defaults["opening_rounds"] = 4  # An actor needs more updates than a greedy policy.
        if problem.time_limit is not None and problem.time_limit < _SHORT_EPISODE_STEPS:
            defaults["dense_n_step"] = max(1, 5 * problem.time_limit // _SHORT_EPISODE_STEPS)
        return defaults

    def init(self, sources: MixedBuffer, rng: np.random.Generator) -> OffPolicyState:
        self.rule = replace(
            self.rule, spaces=infer_action_bounds(self.rule.spaces, sources.get_offline_actions())
        )
        return super().init(sources, rng)

    def _schedule_updates(
        self, state: OffPolicyState, sources: MixedBuffer, rng: np.random.Generator
    ) -> tuple[OffPolicyState, float]:
        """The behavior policy is uniform until the first update, and `random_steps` earn no updates."""
        if state.updates or not self.config.random_steps:
            return super()._schedule_updates(state, sources, rng)
        if (steps := sources.replay.insert_count - self.config.random_steps) <= 0:
            return state, 0
        state, due_count = super()._schedule_updates(state, sources, rng)
        return state, min(due_count, steps * self.config.updates_per_step)


class Sac(Rlpd):
    """Soft actor-critic (Haarnoja et al. 2018): the same learner with an offline ratio of 0."""

    @classmethod
    def defaults(cls, problem: TaskSpec) -> dict[str, Any]:
        return super().defaults(problem) | {"offline_share": 0}


class Ddpgfd(Rlpd):
    """DDPG from demonstrations (Vecerik et al. 2017): one critic, 1-step and n-step targets, priorities."""

    presets: ClassVar[Mapping[str, Any]] = {}

    @classmethod
    def defaults(cls, problem: TaskSpec) -> dict[str, Any]:
        deterministic = {"action_noise": 0.5, "critics": 1, "target_critics": 1, "cloning": 0}
        replay = {"window_share": 0.5, "priority_exponent": 0.6, "importance_exponent": 1}
        return super().defaults(problem) | deterministic | replay | {"dense_n_step": None}
