"""Hybrid natural policy gradient, which without an offline dataset is TRPO.

Zhou, Sekhari, Song and Sun, "Offline Data Enhanced On-Policy Policy Gradient with Provable Guarantees", 2023.
Each iteration rolls out π. With β the offline ratio, y the rollout's returns and f̄ the previous fit:

    f = argmin_f  β · E_offline[(f(s, a) − r − γ f̄(s′, π))²] + (1 − β) · E_rollout[(f(s, a) − y)²]
    θ ← θ + η F⁻¹ ∇ E[f(s, π_θ)],    with the largest η for which E[KL] ≤ max_kl

The second line and its Fisher matrix F average over the states of both buffers, but over π's own actions: the
actor never uses an offline action. With a horizon, each time step has its own f and π, updated last to first.
With `gae`, an online row's term is instead its likelihood ratio times y − f(s, π), as in the authors' code.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from annotated_types import Interval, MinLen

from hybridrl.acting.collectors import EpisodeCollector, StepCollector
from hybridrl.acting.stepwise import apply_by_step
from hybridrl.algorithms.learner import Learner, Metrics, TaskSpec, average_bellman_errors, build_fit_metrics
from hybridrl.core.errors import DivergenceError
from hybridrl.core.protocols import Collector, PolicyInput
from hybridrl.core.settings import Count, NonNegative, Positive, Share
from hybridrl.core.spaces import EnvSpaces
from hybridrl.core.transitions import Transitions
from hybridrl.data.buffers.mixed_buffer import MixedBuffer
from hybridrl.data.buffers.rollout import OnPolicyMixedBuffer, StateValueFunction, apply_bellman_backup
from hybridrl.nets.actions import infer_action_bounds
from hybridrl.nets.compilation import CachedJitFunction
from hybridrl.nets.distributions import get_distribution_type
from hybridrl.nets.encoder import Weights
from hybridrl.nets.epochs import map_in_chunks
from hybridrl.nets.features import Features, concatenate_features, flatten, get_encoded_size
from hybridrl.nets.layers import Array
from hybridrl.nets.optimization import minimize_loss
from hybridrl.nets.policy_value import create_policy_value
from hybridrl.nets.stepwise_actor import StepwiseActorPolicy, apply_network, init_network
from hybridrl.nets.trust_region import take_natural_gradient_step

_WARM_UP_STEPS = 8  # Adam is reset for each fit, and its first steps are too large.
_BOUND_VIOLATION_PENALTY = 0.05  # In standard deviations of the critic's targets.


@dataclass(frozen=True)
class HnpgConfig:
    stepwise: bool | None = None  # An actor and critic for each time step. Default: if there is a horizon.
    round_steps: Count = 2048
    environments: Annotated[int, Interval(ge=1, le=256)] = 8  # If stepwise, all episodes run at once.
    discount: Share | None = None  # By default 1 if stepwise, otherwise 0.99.
    trace: Share = 0.9  # λ of the λ-return. 1 makes y the Monte Carlo return.
    critic_hidden: Annotated[tuple[Count, ...], MinLen(1)] = (64, 64)
    critic_fits: Count = 1  # Per iteration. Each bootstraps from the previous fit.
    critic_steps: Count = 128  # Adam steps per fit.
    batch_size: Count = 128
    learning_rate: Positive = 3e-3
    weight_decay: NonNegative = 0.1
    actor_hidden: Annotated[tuple[Count, ...], MinLen(1)] = (32,)
    actor_steps: Count = 1  # Natural-gradient steps per iteration.
    actor_rows: Count = 1024
    max_kl: Positive = 0.02
    damping: Positive = 0.1
    gae: bool = False  # Whether the actor uses generalized advantage estimates on the online rows.


def compute_expected_values(critic: Weights, distribution: Any, inputs: Array, noise: Array) -> Array:
    """Return f(s, π) for each row: exact for discrete actions, and sampled with `noise` otherwise."""
    actions, weights = distribution.get_quadrature(noise)
    pairs = concatenate_features(
        [inputs.__array_namespace__().broadcast_to(inputs, (len(actions), *inputs.shape)), actions]
    )
    values = apply_network(critic, pairs.reshape(-1, pairs.shape[-1]))
    return (weights * values.reshape(len(actions), -1)).sum(0)


def compute_critic_loss(critic: Weights, minibatch: tuple[Array, Array]) -> tuple[Array, Array]:
    """Return the mean squared error on (state-action pairs, targets), and the error of each row."""
    pairs, targets = minibatch
    errors = apply_network(critic, pairs)[:, 0] - targets
    return (errors**2).mean(), errors


class OnlineAdvantages(NamedTuple):
    """For each row of an actor's batch. Only the online rows' entries are used."""

    is_online: Array
    actions: Array
    advantages: Array  # In the critic's standardized units.
    behavior_actor: Weights  # It sampled `actions`.


@CachedJitFunction
def improve_actor(
    spaces: EnvSpaces,
    actor: Weights,
    critic: Weights,
    states: tuple[Array, Array],
    noise: Array,
    max_kl: float,
    damping: float,
    online: OnlineAdvantages | None,
) -> Weights:
    """Return `actor` after one natural-gradient step on `states`, which are (inputs, action masks)."""
    (inputs, masks), distribution_type = states, get_distribution_type(spaces.action)

    def get_distribution(params: Weights) -> Any:
        return distribution_type.from_outputs(apply_network(params, inputs), masks)

    def compute_log_probabilities(params: Weights, actions: Array) -> Array:
        distribution = get_distribution(params)
        outputs = (
            distribution.log_probabilities if spaces.action.is_enumerable else jnp.stack(distribution, 1)
        )
        return create_policy_value(spaces).compute_log_probabilities(outputs, masks, actions)

    def compute_objective(params: Weights) -> Array:
        distribution = get_distribution(params)
        values = compute_expected_values(critic, distribution, inputs, noise)
        if online is not None:
            new, old = (
                compute_log_probabilities(weights, online.actions)
                for weights in (params, online.behavior_actor)
            )
            ratios = jnp.exp(jnp.where(online.is_online, new - old, 0))
            values = jnp.where(online.is_online, ratios * online.advantages, values)
        return (values - _BOUND_VIOLATION_PENALTY * distribution.compute_bound_violation()).mean()

    def compute_kl(params: Weights) -> Array:
        return old_distribution.compute_kl(get_distribution(params)).mean()

    old_distribution = get_distribution(actor)
    return take_natural_gradient_step(compute_objective, compute_kl, actor, max_kl, damping)


class TargetStatistics(NamedTuple):
    """Of the targets of a critic's latest fit. The critic predicts standardized targets."""

    mean: float = 0.0
    std: float = 0.0
    low: float = 0.0
    high: float = 0.0


class StepActorCritic(NamedTuple):
    """The actor and critic of one time step, or of all."""

    features: Features
    actor: Weights
    critic: Weights
    target_statistics: TargetStatistics
    fit_count: int


class HnpgState(NamedTuple):
    actor_critics: tuple[StepActorCritic, ...]
    rows_seen: int
    bellman_errors: dict[str, float]  # By buffer: the mean over the iteration's fits.


class Hnpg(Learner[HnpgState]):
    Config = HnpgConfig
    default_steps = 200_000
    offline_rounds = 30
    on_policy = True

    def __init__(self, problem: TaskSpec, config: HnpgConfig):
        stepwise = problem.horizon is not None if config.stepwise is None else config.stepwise
        self._horizon = problem.finite_horizon() if stepwise else None
        self._discount = (1.0 if stepwise else 0.99) if config.discount is None else config.discount
        self.spaces, self._distribution_type = problem.spaces, get_distribution_type(problem.spaces.action)
        self.config = replace(config, stepwise=stepwise, discount=self._discount)

    @property
    def collector(self) -> Collector:
        if self._horizon:
            return EpisodeCollector(math.ceil(self.config.round_steps / self._horizon), self._horizon)
        return StepCollector(self.config.environments, self.config.round_steps)

    def init(self, sources: MixedBuffer, rng: np.random.Generator) -> HnpgState:
        if self._horizon:
            sources.require_steps("the setting stepwise=false")
        self.spaces = infer_action_bounds(self.spaces, sources.get_offline_actions())
        config, space = self.config, self.spaces.observation
        input_size = sum(map(get_encoded_size, space.leaves))
        output_size, action_size = self._distribution_type.get_sizes(self.spaces.action)

        def init_actor_critic() -> StepActorCritic:
            actor = init_network(rng, input_size, config.actor_hidden, output_size)
            critic = init_network(rng, input_size + action_size, config.critic_hidden, 1)
            return StepActorCritic(Features.fit(space, None), actor, critic, TargetStatistics(), 0)

        return HnpgState(tuple(init_actor_critic() for _ in range(self._horizon or 1)), 0, {})

    def update(self, state: HnpgState, sources: MixedBuffer, rng: np.random.Generator) -> HnpgState:
        if not sources.get_max_reward():  # Until then the critic's gradient is noise.
            return state._replace(rows_seen=sources.replay.insert_count)
        config, actor_critics, errors = self.config, list(state.actor_critics), []
        # `actor_critics` is updated in place, so `values` uses each new fit.
        values = functools.partial(self.compute_state_values, actor_critics, rng)
        buffer = OnPolicyMixedBuffer.since(state.rows_seen, sources, values, self._discount, config.trace)
        for index in reversed(range(len(actor_critics))):
            if not buffer.get_ratios_at_step(step := index if self._horizon else None):
                continue
            for _ in range(config.critic_fits):
                batches = buffer.draw(config.critic_steps * config.batch_size, step, rng)
                actor_critics[index], fit_errors = self._fit_critic(
                    actor_critics[index], batches, values, rng
                )
                errors.append(fit_errors)
            for _ in range(config.actor_steps):
                batches = buffer.draw(config.actor_rows, step, rng)
                online = (
                    self._estimate_advantages(
                        state.actor_critics[index].actor, actor_critics[index], batches, values
                    )
                    if config.gae
                    else None
                )
                actor_critics[index] = self._improve_actor(actor_critics[index], batches, online, rng)
        return HnpgState(tuple(actor_critics), sources.replay.insert_count, average_bellman_errors(errors))

    def policy(self, state: HnpgState) -> StepwiseActorPolicy:
        return StepwiseActorPolicy(
            self.spaces,
            tuple((actor_critic.features, actor_critic.actor) for actor_critic in state.actor_critics),
        )

    def behaviour(self, state: HnpgState) -> StepwiseActorPolicy:
        return replace(self.policy(state), is_stochastic=True)

    def metrics(self, state: HnpgState) -> Metrics:
        return build_fit_metrics(
            sum(actor_critic.fit_count for actor_critic in state.actor_critics), state.bellman_errors
        )

    def values(self, state: HnpgState, policy_input: PolicyInput) -> np.ndarray:
        return self.compute_state_values(state.actor_critics, np.random.default_rng(0), policy_input)

    def compute_state_values(
        self, actor_critics: Sequence[StepActorCritic], rng: np.random.Generator, policy_input: PolicyInput
    ) -> np.ndarray:
        """Return f(s, π) in the environment's reward units, which is 0 from the horizon on."""

        def compute_step_values(step: int, rows: PolicyInput) -> np.ndarray:
            if step == len(actor_critics):
                return np.zeros(len(rows.steps))
            features, actor, critic, statistics, _ = actor_critics[step]
            inputs = flatten(self.spaces.observation, features, rows.observations)

            def compute_chunk_values(chunk: Any) -> np.ndarray:
                """Small chunks keep the activations in the CPU cache."""
                inputs, masks, noise = chunk
                return compute_expected_values(
                    critic,
                    self._distribution_type.from_outputs(apply_network(actor, inputs), masks),
                    inputs,
                    noise,
                )

            outputs = map_in_chunks(
                compute_chunk_values, (inputs, rows.masks, self._sample_noise(len(inputs), rng))
            )
            # Without clipping, extrapolation errors compound from one fit to the next.
            return np.clip(statistics.mean + statistics.std * outputs, statistics.low, statistics.high)

        return apply_by_step(policy_input, self._horizon or 0, compute_step_values)

    def _fit_critic(
        self,
        actor_critic: StepActorCritic,
        batches: dict[str, Transitions],
        values: StateValueFunction,
        rng: np.random.Generator,
    ) -> tuple[StepActorCritic, dict[str, float]]:
        """Return `actor_critic` with its critic fitted again, and the mean squared error on each buffer."""
        config, space = self.config, self.spaces.observation
        rows = Transitions.concatenate(
            [apply_bellman_backup(batch, values, self._discount) for batch in batches.values()]
        )
        features = actor_critic.features if actor_critic.fit_count else Features.fit(space, rows.observations)
        actions = self._distribution_type.encode_actions(self.spaces.action, rows.actions, rng)
        pairs = concatenate_features([flatten(space, features, rows.observations), actions])
        statistics = TargetStatistics(
            *(float(statistic(rows.rewards)) for statistic in (np.mean, np.std, np.min, np.max))
        )
        targets = ((rows.rewards - statistics.mean) / (statistics.std or 1)).astype(np.float32)

        order = rng.permutation(len(rows)).reshape(config.critic_steps, config.batch_size)
        steps = np.arange(config.critic_steps, dtype=np.float32)
        schedule = np.minimum((steps + 1) / _WARM_UP_STEPS, 1 - steps / len(steps))
        learning_rates = config.learning_rate * schedule
        minibatches = pairs[order], targets[order]
        fitted = minimize_loss(
            compute_critic_loss, actor_critic.critic, minibatches, learning_rates, config.weight_decay
        )
        critic, errors = jax.device_get(fitted)
        if not np.isfinite(errors).all():
            raise DivergenceError("The critic diverged: its errors are not finite. Lower learning_rate.")
        origins = np.repeat(list(batches), list(map(len, batches.values())))[order]
        squared = (errors.astype(float) * statistics.std) ** 2
        errors_by_buffer = {origin: float(squared[origins == origin].mean()) for origin in batches}
        return StepActorCritic(
            features, actor_critic.actor, critic, statistics, actor_critic.fit_count + 1
        ), errors_by_buffer

    def _estimate_advantages(
        self,
        behavior_actor: Weights,
        actor_critic: StepActorCritic,
        batches: dict[str, Transitions],
        values: StateValueFunction,
    ) -> OnlineAdvantages:
        """The reward of an online row is its λ-return, so subtracting f(s, π) gives GAE(λ)."""
        rows = Transitions.concatenate(list(batches.values()))
        is_online = np.repeat([origin == "online" for origin in batches], list(map(len, batches.values())))
        steps = np.zeros(len(rows), int) if rows.steps is None else rows.steps
        advantages = rows.rewards - values(PolicyInput(rows.observations, steps, rows.action_masks))
        standardized = (advantages / (actor_critic.target_statistics.std or 1)).astype(np.float32)
        return OnlineAdvantages(is_online, rows.actions, standardized, behavior_actor)

    def _improve_actor(
        self,
        actor_critic: StepActorCritic,
        batches: dict[str, Transitions],
        online: OnlineAdvantages | None,
        rng: np.random.Generator,
    ) -> StepActorCritic:
        config, action_space = self.config, self.spaces.action

        rows = Transitions.concatenate(list(batches.values()))
        # One compilation serves masked and unmasked rows.
        if rows.action_masks is None and action_space.is_discrete:
            rows = replace(rows, action_masks=np.ones((len(rows), action_space.count), bool))
        states = flatten(self.spaces.observation, actor_critic.features, rows.observations), rows.action_masks
        noise = self._sample_noise(len(rows), rng)
        actor = improve_actor(
            self.spaces,
            actor_critic.actor,
            actor_critic.critic,
            states,
            noise,
            config.max_kl,
            config.damping,
            online,
        )
        return actor_critic._replace(actor=jax.device_get(actor))

    def _sample_noise(self, row_count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.standard_normal((row_count, self.spaces.action.leaves[0].size), np.float32)


class Trpo(Hnpg):
    """`Hnpg` with an offline ratio of 0."""

    @classmethod
    def defaults(cls, problem: TaskSpec) -> dict[str, Any]:
        return {"offline_share": 0}
