"""The dueling Q-network and its greedy policy."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from hybridrl.acting.policies import GreedyPolicy
from hybridrl.core.protocols import PolicyInput
from hybridrl.core.spaces import EnvSpaces
from hybridrl.nets.encoder import Weights
from hybridrl.nets.features import Features
from hybridrl.nets.layers import Array
from hybridrl.nets.network import BUILT_IN, Architecture, NetworkPolicy
from hybridrl.nets.value_normalizer import ValueNormalizer


def init_q_network(
    rng: np.random.Generator,
    spaces: EnvSpaces,
    hidden: tuple[int, ...],
    is_large: bool = False,
    architecture: Architecture = BUILT_IN,
) -> Weights:
    """Return a model whose first output is V(s), and whose other outputs are the advantages A(s, ·).

    Args:
        rng: The source of the initial weights.
        spaces: The observation space, and an enumerable action space.
        hidden: The layer widths of the built-in torso.
        is_large: Whether the built-in encoder is the large one.
        architecture: The torso and the encoder.
    """
    return architecture.init_model(rng, spaces.observation, 1 + spaces.action.count, hidden, is_large)


def compute_q_values(
    weights: Weights,
    spaces: EnvSpaces,
    features: Features,
    observations: Mapping[str, Array],
    architecture: Architecture = BUILT_IN,
) -> Array:
    """Return Q(s, a) = V(s) + A(s, a) − mean A(s, ·), normalized, with shape (rows, actions)."""
    outputs = architecture.apply_model(weights, spaces.observation, features, observations)
    value, advantages = outputs[:, :1], outputs[:, 1:]
    return value + advantages - advantages.sum(-1, keepdims=True) / spaces.action.count


@dataclass(frozen=True)
class QNetworkPolicy(NetworkPolicy, GreedyPolicy):
    """Selects the allowed action with the highest Q-value.

    Args:
        spaces: The observation space, and an enumerable action space.
        features: The observation normalizer.
        weights: The parameters of a dueling Q-network, as from `init_q_network`.
        value_normalizer: Converts the network's outputs to reward units.
        architecture: The torso and encoder that `weights` belong to.
    """

    kind: ClassVar[str] = "q-network"

    value_normalizer: ValueNormalizer

    def values(self, policy_input: PolicyInput) -> np.ndarray:
        outputs = compute_q_values(
            self.weights, self.spaces, self.features, policy_input.observations, self.architecture
        )
        return self.value_normalizer.denormalize(outputs.astype(np.float64))

    def export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        (settings, arrays), (offset, scale) = super().export(), self.value_normalizer
        return settings | {"value_offset": float(offset), "value_unit": float(scale)}, arrays

    @classmethod
    def restore(
        cls, spaces: EnvSpaces, settings: dict[str, Any], arrays: dict[str, np.ndarray], **fields: Any
    ) -> Self:
        normalizer = ValueNormalizer(settings["value_offset"], settings["value_unit"])
        return super().restore(spaces, settings, arrays, value_normalizer=normalizer, **fields)
