"""A tanh-squashed Gaussian actor and an ensemble of critics, which share one observation encoder.

Both work on actions scaled into [−1, 1].
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from hybridrl.core.protocols import PolicyInput
from hybridrl.core.spaces import EnvSpaces
from hybridrl.nets import layers
from hybridrl.nets.actions import unscale_actions
from hybridrl.nets.encoder import Weights
from hybridrl.nets.layers import Array
from hybridrl.nets.network import BUILT_IN, Architecture, NetworkPolicy

_LOG_STD_RANGE = (-5.0, 1.0)


def init_actor_critic(
    rng: np.random.Generator,
    spaces: EnvSpaces,
    hidden: tuple[int, ...],
    critic_count: int,
    is_large: bool = False,
    architecture: Architecture = BUILT_IN,
) -> Weights:
    """Return the weights of the encoder, the actor and the critics. The critics' last layer is "head".

    Args:
        rng: The source of the initial weights.
        spaces: The observation and action spaces.
        hidden: The layer widths of each built-in torso.
        critic_count: The size of the ensemble, which is the first axis of each of the critics' arrays.
        is_large: Whether the built-in encoder is the large one.
        architecture: The encoder, and the torso of the actor and of each critic.
    """
    encoder, embedding_size = architecture.init_encoder(rng, spaces.observation, is_large)
    action_size = spaces.action.leaves[0].size
    actor = init_actor(rng, embedding_size, action_size, hidden, architecture)
    critics = []
    for _ in range(critic_count):
        torso, size = architecture.init_torso(rng, embedding_size + action_size, hidden, "critic")
        critics.append(torso | {"head": layers.init(rng, size, 1, gain=0.01)})

    def stack(name: str, key: str) -> np.ndarray:
        stacked = np.stack([critic[name][key] for critic in critics])
        return stacked[:, None] if key == "bias" else stacked  # So that it broadcasts over the rows.

    ensemble = {name: {key: stack(name, key) for key in layer} for name, layer in critics[0].items()}
    return encoder | actor | ensemble


def init_actor(
    rng: np.random.Generator,
    embedding_size: int,
    action_size: int,
    hidden: tuple[int, ...],
    architecture: Architecture,
) -> Weights:
    torso, size = architecture.init_torso(rng, embedding_size, hidden, "actor")
    return torso | {"actor_head": layers.init(rng, size, 2 * action_size, gain=0.01)}


def compute_gaussian(architecture: Architecture, weights: Weights, embedded: Array) -> tuple[Array, Array]:
    """Return the actor's mean and log standard deviation before tanh, given the encoder's output."""
    outputs = layers.dense(weights["actor_head"], architecture.apply_torso(weights, embedded, "actor"))
    xp, size, (low, high) = outputs.__array_namespace__(), outputs.shape[-1] // 2, _LOG_STD_RANGE
    return outputs[:, :size], low + (high - low) * (1 + xp.tanh(outputs[:, size:] + 0.5)) / 2


def squash_gaussian(mean: Array, log_std: Array, noise: Array) -> tuple[Array, Array]:
    """Return tanh(mean + std · noise) and its log density, which stays finite where tanh saturates."""
    xp = mean.__array_namespace__()
    raw = mean + xp.exp(log_std) * noise
    log_jacobian = 2 * (np.log(2) - raw - xp.logaddexp(0, -2 * raw))
    return xp.tanh(raw), (-(noise**2 + np.log(2 * np.pi)) / 2 - log_std - log_jacobian).sum(-1)


def compute_critic_values(
    architecture: Architecture, weights: Weights, embedded: Array, actions: Array
) -> Array:
    """Return normalized Q-values with shape (critics, rows), for embeddings and scaled actions."""
    inputs = embedded.__array_namespace__().concatenate([embedded, actions], axis=-1)
    return layers.dense(weights["head"], architecture.apply_ensemble(weights, inputs, "critic"))[..., 0]


@dataclass(frozen=True)
class ActorPolicy(NetworkPolicy):
    """Selects the actor's most likely action, or samples an action.

    Args:
        spaces: The observation space, and an action space with finite bounds.
        features: The observation normalizer.
        weights: The parameters of the encoder and the actor, as from `init_actor_critic`.
        is_stochastic: Whether to sample.
        fixed_std: If given, a sample is the mode plus Gaussian noise of this standard deviation.
        architecture: The torso and encoder that `weights` belong to.
    """

    kind: ClassVar[str] = "actor"
    torso_name: ClassVar[str] = "actor"

    is_stochastic: bool = False
    fixed_std: float | None = None

    def choose(self, policy_input: PolicyInput, rng: np.random.Generator) -> np.ndarray:
        (leaf,), weights, observations = self.spaces.action.leaves, self.weights, policy_input.observations
        if not self.is_stochastic:
            outputs = layers.dense(weights["actor_head"], self.compute_hidden_features(observations))
            return unscale_actions(leaf, np.tanh(outputs[:, : leaf.size]))
        mean, log_std = compute_gaussian(self.architecture, weights, self.embed(observations))
        if self.fixed_std is None:
            return unscale_actions(leaf, np.tanh(rng.normal(mean, np.exp(log_std))))
        return unscale_actions(leaf, rng.normal(np.tanh(mean), self.fixed_std))

    def export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        prefixes = ("conv", "encoder", "actor")
        without_critics = {name: layer for name, layer in self.weights.items() if name.startswith(prefixes)}
        return NetworkPolicy.export(replace(self, weights=without_critics))
