"""A stochastic policy and a state-value function: two torsos over one observation encoder."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import erfc

from hybridrl.core.protocols import PolicyInput, StorablePolicy
from hybridrl.core.spaces import EnvSpaces
from hybridrl.nets import layers
from hybridrl.nets.actions import infer_action_bounds, scale_actions, unscale_actions
from hybridrl.nets.actor_critic import ActorPolicy, compute_gaussian, init_actor
from hybridrl.nets.categorical_policy import CategoricalPolicy
from hybridrl.nets.distributions import Softmax
from hybridrl.nets.encoder import Weights
from hybridrl.nets.features import Features
from hybridrl.nets.layers import Array
from hybridrl.nets.network import BUILT_IN, Architecture
from hybridrl.nets.targets import get_allowed_actions, value_of

_MIN_STD, _INITIAL_STD, _MAX_STD = 0.02, 0.7, 2.0  # For actions scaled into [−1, 1].
_MIN_BIN_WIDTH = 1e-3


@dataclass(frozen=True)
class PolicyValue(ABC):
    """The model of `ppo`. Its policy's `outputs` are the parameters of the action distribution."""

    spaces: EnvSpaces
    architecture: Architecture = BUILT_IN

    def init(
        self, rng: np.random.Generator, hidden: tuple[int, ...], head_count: int, is_large: bool = False
    ) -> Weights:
        encoder, embedding_size = self.architecture.init_encoder(rng, self.spaces.observation, is_large)
        critic, size = self.architecture.init_torso(rng, embedding_size, hidden, "critic")
        value_heads = {"values": layers.init(rng, size, head_count, gain=0)}
        return encoder | critic | value_heads | self._init_policy(rng, embedding_size, hidden)

    def embed(self, weights: Weights, features: Features, observations: Mapping[str, Array]) -> Array:
        return self.architecture.apply_encoder(weights, self.spaces.observation, features, observations)

    def apply(
        self, weights: Weights, features: Features, observations: Mapping[str, Array]
    ) -> tuple[Array, Array]:
        """Return the policy's outputs, and normalized values with shape (rows, heads)."""
        embedded = self.embed(weights, features, observations)
        values = layers.dense(weights["values"], self.architecture.apply_torso(weights, embedded, "critic"))
        return self.compute_outputs(weights, embedded), values

    def clip_weights(self, weights: Weights) -> Weights:
        """Project `weights` into their valid range, after an iteration's updates."""
        return weights

    @abstractmethod
    def compute_outputs(self, weights: Weights, embedded: Array) -> Array: ...

    @abstractmethod
    def sample_actions(self, outputs: Array, masks: Array | None, rng: np.random.Generator) -> np.ndarray: ...

    @abstractmethod
    def compute_log_probabilities(self, outputs: Array, masks: Array | None, actions: Array) -> Array: ...

    @abstractmethod
    def compute_entropies(self, outputs: Array, masks: Array | None) -> Array: ...

    @abstractmethod
    def create_deterministic_policy(self, weights: Weights, features: Features) -> StorablePolicy: ...

    @abstractmethod
    def _init_policy(self, rng: np.random.Generator, input_size: int, hidden: tuple[int, ...]) -> Weights: ...


class CategoricalPolicyValue(PolicyValue):
    """A softmax over the allowed actions."""

    def compute_outputs(self, weights: Weights, embedded: Array) -> Array:
        return layers.dense(weights["logits"], self.architecture.apply_torso(weights, embedded))

    def sample_actions(self, outputs: Array, masks: Array | None, rng: np.random.Generator) -> np.ndarray:
        return Softmax.from_outputs(outputs, masks).choose(self.spaces.action, rng)

    def compute_log_probabilities(self, outputs: Array, masks: Array | None, actions: Array) -> Array:
        taken = self.spaces.action.index_of(actions)
        return value_of(
            Softmax.from_outputs(outputs, get_allowed_actions(masks, taken)).log_probabilities, taken
        )

    def compute_entropies(self, outputs: Array, masks: Array | None) -> Array:
        log_probabilities = Softmax.from_outputs(outputs, masks).log_probabilities
        return -(jnp.exp(log_probabilities) * log_probabilities).sum(-1)

    def create_deterministic_policy(self, weights: Weights, features: Features) -> CategoricalPolicy:
        actor = {name: layer for name, layer in weights.items() if not name.startswith(("critic", "values"))}
        actor["head"] = actor.pop("logits")
        return CategoricalPolicy(self.spaces, features, actor, architecture=self.architecture)

    def _init_policy(self, rng: np.random.Generator, input_size: int, hidden: tuple[int, ...]) -> Weights:
        torso, size = self.architecture.init_torso(rng, input_size, hidden)
        return torso | {"logits": layers.init(rng, size, self.spaces.action.count, gain=0.01)}


class GaussianPolicyValue(PolicyValue):
    """A Gaussian with a state-independent variance, clipped to the bounds and rounded for integers."""

    def clip_weights(self, weights: Weights) -> Weights:
        """Keep the standard deviation strictly inside its bounds, where it still has a gradient."""
        low, high = np.log([_MIN_STD, _MAX_STD], dtype=np.float32)
        return weights | {"deviation": {"log": weights["deviation"]["log"].clip(low + 1e-4, high - 1e-4)}}

    def compute_outputs(self, weights: Weights, embedded: Array) -> Array:
        """Return means and standard deviations, with shape (rows, 2, action size)."""
        means = compute_gaussian(self.architecture, weights, embedded)[0]
        xp = means.__array_namespace__()
        stds = xp.exp(weights["deviation"]["log"]).clip(_MIN_STD, _MAX_STD)
        return xp.stack([xp.tanh(means), xp.broadcast_to(stds, means.shape)], axis=1)

    def sample_actions(self, outputs: Array, masks: Array | None, rng: np.random.Generator) -> np.ndarray:
        means, stds = outputs[:, 0], outputs[:, 1]
        return unscale_actions(self.spaces.action.leaves[0], means + stds * rng.standard_normal(means.shape))

    def compute_log_probabilities(self, outputs: Array, masks: Array | None, actions: Array) -> Array:
        """Return the log mass of the bin of samples that give each action: at a bound, the whole tail."""
        (part,), means, stds = self.spaces.action.leaves, outputs[:, 0], outputs[:, 1]
        low, high = (scale_actions(part, actions, side) + side * _MIN_BIN_WIDTH for side in (-0.5, 0.5))
        low, high = jnp.where(low < -1, -1e3, low), jnp.where(high > 1, 1e3, high)
        # Mirrored into the upper tail, where a difference of two tails keeps its precision.
        factor = jnp.where(low + high > 2 * means, 1, -1) / (stds * np.sqrt(2))
        masses = jnp.abs(erfc((low - means) * factor) - erfc((high - means) * factor)) / 2
        return jnp.log(masses + 1e-30).sum(-1)

    def compute_entropies(self, outputs: Array, masks: Array | None) -> Array:
        """Return the entropies before clipping."""
        return jnp.log(outputs[:, 1] * np.sqrt(2 * np.pi * np.e)).sum(-1)

    def create_deterministic_policy(self, weights: Weights, features: Features) -> ActorPolicy:
        return ActorPolicy(self.spaces, features, weights, architecture=self.architecture)

    def _init_policy(self, rng: np.random.Generator, input_size: int, hidden: tuple[int, ...]) -> Weights:
        action_size = self.spaces.action.leaves[0].size
        log_std = {"deviation": {"log": np.full(action_size, np.log(_INITIAL_STD), np.float32)}}
        return init_actor(rng, input_size, action_size, hidden, self.architecture) | log_std


def create_policy_value(spaces: EnvSpaces, architecture: Architecture = BUILT_IN) -> PolicyValue:
    if spaces.action.is_enumerable:
        return CategoricalPolicyValue(spaces, architecture)
    return GaussianPolicyValue(infer_action_bounds(spaces, None), architecture)


@dataclass(frozen=True)
class SamplingPolicy:
    network: PolicyValue
    weights: Weights
    features: Features

    def choose(self, policy_input: PolicyInput, rng: np.random.Generator) -> np.ndarray:
        embedded = self.network.embed(self.weights, self.features, policy_input.observations)
        outputs = self.network.compute_outputs(self.weights, embedded)
        return self.network.sample_actions(outputs, policy_input.masks, rng)
