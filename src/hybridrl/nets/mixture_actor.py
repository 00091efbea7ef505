"""An actor that proposes several modes of the action and selects one, for one step or for a chunk of steps.

Its outputs are commands (see `position_control.py`) with shape (rows, chunk length · action size).
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from hybridrl.core.protocols import PolicyInput, PolicyState
from hybridrl.core.spaces import EnvSpaces, Space
from hybridrl.nets import layers
from hybridrl.nets.actions import unscale_actions
from hybridrl.nets.encoder import Weights
from hybridrl.nets.features import Features, concatenate_features, encode, get_encoded_size
from hybridrl.nets.layers import Array
from hybridrl.nets.network import Architecture, NetworkPolicy
from hybridrl.nets.position_control import convert_to_scaled_actions
from hybridrl.nets.whitening import WHITENING, apply_whitening

_PROJECTION_SIZE = 64
_LOG_STD_CENTER, _LOG_STD_RADIUS = -2.0, 2.5


class ActorOutput(NamedTuple):
    means: Array  # (rows, modes, size), before tanh.
    logits: Array  # (rows, modes)
    log_std: Array  # (rows, size), before tanh.

    def select_means(self, noise: Array = 0) -> Array:
        """Return the mean of the mode whose logit plus `noise` is the highest."""
        if (mode_count := self.logits.shape[1]) == 1:
            return self.means[:, 0]
        is_selected = (self.logits + noise).argmax(-1)[:, None] == np.arange(mode_count)
        return (self.means * is_selected[:, :, None]).sum(1)


def init_embedding(
    rng: np.random.Generator, space: Space, is_large: bool, architecture: Architecture
) -> tuple[Weights, int]:
    """Return the weights and the output size of `embed_observations`."""
    weights, size = architecture.init_encoder(rng, space, is_large)
    if not space.has_images or architecture.encoder is not None:
        return weights, size
    vector_size = sum(get_encoded_size(part) for part in space.leaves if part.kind != "image")
    return weights | {"projection": layers.init(rng, size, _PROJECTION_SIZE)}, _PROJECTION_SIZE + vector_size


def embed_observations(
    architecture: Architecture,
    weights: Weights,
    space: Space,
    features: Features,
    observations: Mapping[str, Array],
) -> Array:
    """Return the input of the actor and the critics. Vectors bypass the projection of images too."""
    values = architecture.apply_encoder(weights, space, features, observations)
    if "projection" in weights:
        vectors = [
            encode(part, features, observations[part.name]) for part in space.leaves if part.kind != "image"
        ]
        return concatenate_features(
            [layers.layer_norm(layers.dense(weights["projection"], values)), *vectors]
        )
    return apply_whitening(weights[WHITENING], values) if WHITENING in weights else values


def init_mixture_actor(
    rng: np.random.Generator,
    input_size: int,
    hidden: tuple[int, ...],
    command_size: int,
    mode_count: int,
    initial_std: float,
    architecture: Architecture,
) -> Weights:
    torso, width = architecture.init_torso(rng, input_size, hidden, "actor")
    std_layer = layers.init(rng, width, command_size, gain=0.01)
    std_layer["bias"] += np.arctanh((np.log(initial_std) - _LOG_STD_CENTER) / _LOG_STD_RADIUS)
    return torso | {
        "actor_head": layers.init(
            rng, width, mode_count * command_size, gain=0.1 if mode_count > 1 else 0.01
        ),
        "actor_logits": layers.init(rng, width, mode_count, gain=0.01),
        "actor_std": std_layer,
    }


def apply_actor(architecture: Architecture, weights: Weights, embedded: Array) -> ActorOutput:
    hidden = architecture.apply_torso(weights, embedded, "actor")
    means, logits, raw_std = (
        layers.dense(weights[f"actor_{name}"], hidden) for name in ("head", "logits", "std")
    )
    log_std = _LOG_STD_CENTER + _LOG_STD_RADIUS * hidden.__array_namespace__().tanh(raw_std)
    return ActorOutput(means.reshape(-1, logits.shape[1], log_std.shape[1]), logits, log_std)


def get_command_size(weights: Weights) -> int:
    return len(weights["actor_std"]["bias"])


def get_chunk_length(weights: Weights, spaces: EnvSpaces) -> int:
    return get_command_size(weights) // spaces.action.leaves[0].size


@dataclass(frozen=True)
class MixtureActorPolicy(NetworkPolicy):
    """Selects the most likely mode of the action.

    Args:
        spaces: The observation space, and an action space with finite bounds.
        features: The observation normalizer.
        weights: As from `init_embedding` and `init_mixture_actor`.
        architecture: The torso and encoder that `weights` belong to.
    """

    kind: ClassVar[str] = "mixture-actor"
    torso_name: ClassVar[str] = "actor"

    def embed(self, observations: Mapping[str, Array]) -> Array:
        return embed_observations(
            self.architecture, self.weights, self.spaces.observation, self.features, observations
        )

    def apply(self, observations: Mapping[str, Array]) -> ActorOutput:
        return apply_actor(self.architecture, self.weights, self.embed(observations))

    def compute_chunks(self, observations: Mapping[str, Array], means: Array = None) -> Array:
        """Return the scaled actions for commands before tanh, which by default are the most likely."""
        commands = np.tanh(self.apply(observations).select_means() if means is None else means)
        return convert_to_scaled_actions(self.weights, self.spaces.observation, observations, commands)

    def choose(self, policy_input: PolicyInput, rng: np.random.Generator) -> np.ndarray:
        (leaf,) = self.spaces.action.leaves
        return unscale_actions(leaf, self.compute_chunks(policy_input.observations)[:, : leaf.size])


@dataclass(frozen=True)
class ChunkedActorPolicy(MixtureActorPolicy):
    """Selects a chunk of actions at every multiple of the chunk length, and executes all of it."""

    kind: ClassVar[str] = "chunked-actor"

    def create_state(self, row_count: int) -> PolicyState:
        return {"chunk": np.zeros((row_count, get_command_size(self.weights)), np.float32)}

    def choose_with_state(
        self, policy_input: PolicyInput, state: PolicyState, rng: np.random.Generator
    ) -> tuple[np.ndarray, PolicyState]:
        new_chunks = self.compute_chunks(policy_input.observations)
        actions, chunks = _advance_chunks(self, policy_input.steps, state["chunk"], new_chunks)
        return actions, {"chunk": chunks}


@dataclass(frozen=True)
class ExploringActorPolicy:
    """Samples a mode, and adds Gaussian noise that is correlated over time.

    Args:
        policy: The deterministic policy.
        noise_correlation: The correlation between the noise of consecutive steps.
    """

    policy: MixtureActorPolicy
    noise_correlation: float

    def create_state(self, row_count: int) -> PolicyState:
        shape = row_count, get_command_size(self.policy.weights)
        return {name: np.zeros(shape, np.float32) for name in ("chunk", "noise")}

    def choose_with_state(
        self, policy_input: PolicyInput, state: PolicyState, rng: np.random.Generator
    ) -> tuple[np.ndarray, PolicyState]:
        observations, correlation = policy_input.observations, self.noise_correlation
        noise = rng.normal(correlation * state["noise"], (1 - correlation**2) ** 0.5)
        output = self.policy.apply(observations)
        means = output.select_means(rng.gumbel(size=output.logits.shape)) + np.exp(output.log_std) * noise
        new_chunks = self.policy.compute_chunks(observations, means)
        actions, chunks = _advance_chunks(self.policy, policy_input.steps, state["chunk"], new_chunks)
        return actions, {"chunk": chunks, "noise": noise}


def _advance_chunks(
    policy: MixtureActorPolicy, steps: Array, chunks: Array, new_chunks: Array
) -> tuple[Array, Array]:
    """Return each row's next action, and its chunk rotated so that the following action comes first."""
    (leaf,) = policy.spaces.action.leaves
    is_due = steps % get_chunk_length(policy.weights, policy.spaces) == 0
    chunks = np.where(is_due[:, None], new_chunks, chunks)
    first, rest = chunks[:, : leaf.size], chunks[:, leaf.size :]
    return unscale_actions(leaf, first), np.concatenate([rest, first], axis=1)
