"""The losses of `deep-hyac`. With Q̄ the target critics, ã and a′ sampled from the actor, and modes μ_k:

    critic loss        the cross-entropy between Q_i(s₀, a₀) and a histogram around
                       y = Σ_{k<n} γᵏ r_k + γⁿ Q̄(s_n, a′)
    actor loss         α log π(ã | s₀) − Q(s₀, ã) / mean ‖∇Q‖  +  λ · trust · w · d(s₀, a₀)
    d(s, a)            −σ² log Σ_k p_k(s) exp(−‖μ_k(s) − a‖² / σ²), which is the squared error for one mode
    temperature loss   log α · (H(π) − target entropy)

The weight w grows with the advantage y − Q(s₀, ã), as in AWAC (Nair et al. 2020). Outside the elite episodes
only clearly advantageous actions count. An action is a chunk, as in Q-chunking (Li et al. 2025).
"""

import re
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.lax import stop_gradient

from hybridrl.algorithms.minibatch import LossOutput, Minibatch, Normalizers, Rule
from hybridrl.core.protocols import PolicyInput
from hybridrl.core.spaces import ObservationDict, select
from hybridrl.nets.actions import scale_actions, validate_continuous_actions
from hybridrl.nets.actor_critic import squash_gaussian
from hybridrl.nets.encoder import Weights
from hybridrl.nets.histogram import decode_histogram, encode_histogram
from hybridrl.nets.histogram_critics import STATISTICS, apply_critics, init_critics
from hybridrl.nets.layers import Array
from hybridrl.nets.mixture_actor import (
    ActorOutput,
    ChunkedActorPolicy,
    ExploringActorPolicy,
    MixtureActorPolicy,
    apply_actor,
    embed_observations,
    get_chunk_length,
    init_embedding,
    init_mixture_actor,
)
from hybridrl.nets.position_control import POSITIONS, convert_to_commands
from hybridrl.nets.targets import window_lengths, window_return
from hybridrl.nets.whitening import WHITENING

_TEMPERATURE_RATE = 5e-3
_MODE_BANDWIDTH = 0.3  # Actions whose standard deviation is below it stay one mode.
_CRITIC_NOISE_RATIO = 0.25
_SATURATION_PENALTY = 1e-3
_PLAIN_DESCENT_LAYERS = (STATISTICS, WHITENING, POSITIONS, "temperature")


class Extras(NamedTuple):
    """The random draws and schedules of one minibatch."""

    action_noise: Array  # For a′, and in reverse order for ã.
    input_noise: Array  # Added to the actor's input, as augmentation of a small dataset.
    dither: Array  # Dequantizes integer actions.
    is_elite: Array
    q_weight: Array  # 0 while the critics are untrained, and then 1.
    trust: Array
    imitation_weight: Array  # λ · trust
    pessimism: Array  # 1 bootstraps from the critics' minimum, and 0 from their mean.


@dataclass(frozen=True)
class HyacRule(Rule):
    """Its `config` is from `derive_settings`. It reads only whether `imitation` is 0: λ is in `Extras`."""

    observed_offsets: ClassVar[tuple[int, ...]] = (-1,)

    def __post_init__(self) -> None:
        validate_continuous_actions(self.spaces)

    def compute_targets(
        self, params: Weights, target_params: Weights, batch: Minibatch, scales: Normalizers
    ) -> Array:
        """Return y in [0, 1]. `params` gives the actor, and `target_params` the encoder and the critics."""
        windows, extras = batch.windows, batch.extras
        embedded = self.embed(target_params, scales, select(windows.observations, np.s_[:, -1]))
        output = apply_actor(self.architecture, params, embedded)
        commands, _ = squash_gaussian(output.select_means(), output.log_std, extras.action_noise)
        values = self.compute_values(target_params, embedded, commands)
        bootstrap = extras.pessimism * values.min(0) + (1 - extras.pessimism) * values.mean(0)
        lengths = window_lengths(windows.continues, True)
        return window_return(windows, lengths, bootstrap, self.config.discount, scales.value).clip(0, 1)

    def compute_actor_loss(
        self,
        params: Weights,
        critics: Weights,
        embedded: Array,
        commands: Array,
        targets: Array,
        batch: Minibatch,
    ) -> tuple[Array, dict[str, Array]]:
        """Return the loss and its metrics. The encoder gets its gradient in proportion to the trust."""
        rows, extras = np.s_[:: self.config.actor_stride], batch.extras
        fixed = stop_gradient(embedded[rows])
        inputs = fixed + extras.trust * (embedded[rows] - fixed) + extras.input_noise[rows]
        output = apply_actor(self.architecture, params, inputs)
        means = output.select_means()
        sampled, log_densities = squash_gaussian(means, output.log_std, extras.action_noise[::-1][rows])
        values, compute_vjp = jax.vjp(
            lambda sampled: self.compute_values(critics, fixed, sampled).mean(0), stop_gradient(sampled)
        )
        (slopes,) = compute_vjp(jnp.ones_like(values))
        q_loss = -(slopes * sampled).sum(-1).mean() / (jnp.sqrt((slopes**2).sum(-1)).mean() + 1e-12)
        entropy = -log_densities.mean()
        loss = extras.q_weight * (q_loss - jnp.exp(critics["temperature"]["log"]) * entropy)
        loss += _SATURATION_PENALTY * (means**2).sum(-1).mean()
        metrics = {"entropy": entropy, "q_mean": values.mean()}
        if self.config.imitation:
            weights = compute_imitation_weights(
                extras.q_weight * (targets[rows] - values), extras.is_elite[rows]
            )
            if batch.windows.is_relabeled is not None:  # Those actions were not aimed at the new goal.
                weights *= ~batch.windows.is_relabeled[rows]
            distances = compute_mode_distances(output, commands[rows], get_chunk_length(params, self.spaces))
            metrics["imitation_loss"] = (
                weights @ distances / (weights.sum() + 1e-6) / commands.shape[1] ** 0.5
            )
            loss += extras.imitation_weight * metrics["imitation_loss"]
        return loss, metrics

    def loss(self, online: Weights, averaged: Weights, batch: Minibatch, scales: Normalizers) -> LossOutput:
        config, extras, frozen = self.config, batch.extras, stop_gradient(online)
        params = online | {name: frozen[name] for name in (WHITENING, POSITIONS) if name in frozen}
        observations = select(batch.windows.observations, np.s_[:, 0])
        embedded = self.embed(params, scales, observations)
        chunks = batch.windows.actions[:, : get_chunk_length(params, self.spaces)]
        scaled = scale_actions(self.spaces.action.leaves[0], chunks, extras.dither).reshape(len(chunks), -1)
        commands = convert_to_commands(params, self.spaces.observation, observations, scaled)

        targets = self.compute_targets(frozen, averaged, batch, scales)
        inputs = _join_inputs(embedded + _CRITIC_NOISE_RATIO * extras.input_noise, commands)
        logits, statistics = apply_critics(self.architecture, params, inputs, use_batch_statistics=True)
        probabilities = encode_histogram(targets, logits.shape[-1])
        critic_loss = -(batch.weights * (probabilities * jax.nn.log_softmax(logits)).sum(-1)).mean()

        statistics = stop_gradient(statistics)
        actor_loss, metrics = self.compute_actor_loss(
            params, frozen | statistics, embedded, commands, targets, batch
        )
        target_entropy = 0.5 * np.log(2 * np.pi * np.e * config.exploration_std**2)
        entropy_error = stop_gradient(metrics["entropy"] / commands.shape[1] - target_entropy).clip(-1, 1)
        temperature_loss = extras.q_weight * _TEMPERATURE_RATE * params["temperature"]["log"] * entropy_error
        # One step of plain gradient descent on this sets the stored statistics to those of the batch.
        stored = {name: params[name] for name in statistics}
        statistics_loss = optax.tree.norm(optax.tree.sub(stored, statistics), squared=True) / 2
        metrics |= {
            "critic_loss": critic_loss,
            "actor_loss": actor_loss,
            "q_mean": scales.value.denormalize(metrics["q_mean"]),
            "temperature": jnp.exp(params["temperature"]["log"]),
        }
        errors = jnp.abs(decode_histogram(logits[0]) - targets)
        return critic_loss + actor_loss + temperature_loss + statistics_loss, errors, metrics

    def create_optimizer(self, learning_rate: Array) -> optax.GradientTransformation:
        """AdamW, after which each hidden unit's incoming weights are rescaled to length 1."""
        config, adam = self.config, super().create_optimizer(learning_rate)

        def select_trained(weights: Weights) -> Weights:
            return {
                name: layer for name, layer in weights.items() if not name.startswith(_PLAIN_DESCENT_LAYERS)
            }

        def update(gradients: Weights, state: Any, params: Weights) -> tuple[Weights, Any]:
            steps, state = adam.update(select_trained(gradients), state, select_trained(params))
            for name, step in steps.items():
                if name.startswith("actor"):
                    step = steps[name] = optax.tree.scale(
                        config.actor_learning_rate / config.learning_rate, step
                    )
                if re.fullmatch(r"(actor|critic)\d+", name):
                    weight = params[name]["weight"] + step["weight"]
                    weight *= jax.lax.rsqrt((weight**2).sum(-2, keepdims=True))
                    step["weight"] = weight - params[name]["weight"]
            others = {name: gradient for name, gradient in gradients.items() if name not in steps}
            return steps | optax.tree.scale(-1, others), state

        return optax.GradientTransformation(lambda params: adam.init(select_trained(params)), update)

    def init(self, rng: np.random.Generator) -> Weights:
        config, architecture = self.config, self.architecture
        weights, size = init_embedding(rng, self.spaces.observation, config.large_encoder, architecture)
        command_size = config.chunk_length * self.spaces.action.leaves[0].size
        weights |= init_mixture_actor(
            rng, size, config.actor_hidden, command_size, config.modes, config.exploration_std, architecture
        )
        weights |= init_critics(
            rng, size + command_size, config.hidden, config.critics, config.bins, architecture
        )
        return weights | {"temperature": {"log": np.log(np.float32(config.exploration_std**2))}}

    def embed(self, weights: Weights, scales: Normalizers, observations: ObservationDict) -> Array:
        return embed_observations(
            self.architecture, weights, self.spaces.observation, scales.features, observations
        )

    def compute_values(self, weights: Weights, embedded: Array, commands: Array) -> Array:
        """Return normalized Q-values with shape (critics, rows)."""
        return decode_histogram(
            apply_critics(self.architecture, weights, _join_inputs(embedded, commands))[0]
        )

    def policy(self, weights: Weights, scales: Normalizers) -> MixtureActorPolicy:
        training_layers = ("critic", "head", STATISTICS, "temperature")
        weights = {name: layer for name, layer in weights.items() if not name.startswith(training_layers)}
        policy_class = (
            ChunkedActorPolicy if get_chunk_length(weights, self.spaces) > 1 else MixtureActorPolicy
        )
        return policy_class(self.spaces, scales.features, weights, architecture=self.architecture)

    def behaviour(self, weights: Weights, scales: Normalizers, steps: int) -> Any:
        return ExploringActorPolicy(self.policy(weights, scales), self.config.noise_correlation)

    def values(self, weights: Weights, scales: Normalizers, policy_input: PolicyInput) -> np.ndarray:
        embedded = self.embed(weights, scales, policy_input.observations)
        commands = np.tanh(apply_actor(self.architecture, weights, embedded).select_means())
        return scales.value.denormalize(np.asarray(self.compute_values(weights, embedded, commands)).mean(0))


def compute_imitation_weights(advantages: Array, is_elite: Array) -> Array:
    advantages /= jnp.abs(advantages).mean() + 1e-8
    return jnp.exp(jnp.minimum(advantages, 2)) * jnp.where(is_elite, 1, 0.2 * (advantages > 0.5))


def compute_mode_distances(output: ActorOutput, commands: Array, chunk_length: int) -> Array:
    """Return d for each row: a soft minimum of the squared errors, so that the modes are not averaged."""
    squared_errors = ((jnp.tanh(output.means) - commands[:, None]) ** 2).sum(-1)
    if squared_errors.shape[1] == 1:
        return squared_errors[:, 0]
    variance = 2 * _MODE_BANDWIDTH**2 * chunk_length
    return -variance * jax.nn.logsumexp(
        jax.nn.log_softmax(output.logits) - squared_errors / variance, axis=-1
    )


def _join_inputs(embedded: Array, commands: Array) -> Array:
    """Commands are doubled, to about the variance of the normalized observation."""
    return embedded.__array_namespace__().concatenate([embedded, 2 * commands], axis=-1)
