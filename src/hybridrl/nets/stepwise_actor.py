"""The policy of `hnpg`: one small actor network for each time step, or a single one for all."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from hybridrl.acting.stepwise import apply_by_step
from hybridrl.core.protocols import PolicyInput
from hybridrl.core.spaces import EnvSpaces, nest_leaves
from hybridrl.nets import layers
from hybridrl.nets.distributions import get_distribution_type
from hybridrl.nets.encoder import Weights, apply_hidden, init_hidden
from hybridrl.nets.features import Features, flatten
from hybridrl.nets.layers import Array
from hybridrl.nets.storage import pack_weights, unpack_weights


def init_network(
    rng: np.random.Generator, input_size: int, hidden: tuple[int, ...], output_size: int
) -> Weights:
    return init_hidden(rng, input_size, hidden) | {
        "head": layers.init(rng, hidden[-1], output_size, gain=0.01)
    }


def apply_network(params: Weights, inputs: Array) -> Array:
    return layers.dense(params["head"], apply_hidden(params, inputs))


@dataclass(frozen=True)
class StepwiseActorPolicy:
    """A finite-horizon policy of MLP actors.

    Args:
        spaces: The environment's spaces.
        actors: The observation statistics and the parameters of each time step's actor. Time steps beyond the
            last use the last actor.
        is_stochastic: Whether to sample actions. Otherwise it takes the mode of the distribution.
    """

    kind: ClassVar[str] = "stepwise-actor"

    spaces: EnvSpaces
    actors: tuple[tuple[Features, Weights], ...]
    is_stochastic: bool = False

    @property
    def horizon(self) -> int:
        return len(self.actors)

    def choose(self, policy_input: PolicyInput, rng: np.random.Generator) -> np.ndarray:
        def choose_at_step(step: int, rows: PolicyInput) -> np.ndarray:
            features, params = self.actors[step]
            outputs = apply_network(params, flatten(self.spaces.observation, features, rows.observations))
            distribution = get_distribution_type(self.spaces.action).from_outputs(outputs, rows.masks)
            return distribution.choose(self.spaces.action, rng if self.is_stochastic else None)

        return apply_by_step(policy_input, self.horizon - 1, choose_at_step)

    def export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        packed = enumerate(pack_weights(*actor) for actor in self.actors)
        arrays = {
            f"{step}/{name}": array for step, actor_arrays in packed for name, array in actor_arrays.items()
        }
        return {"steps": self.horizon}, arrays

    @classmethod
    def restore(cls, spaces: EnvSpaces, settings: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        groups = nest_leaves({tuple(name.split("/", 1)): array for name, array in arrays.items()})
        return cls(spaces, tuple(unpack_weights(groups[str(step)]) for step in range(settings["steps"])))
