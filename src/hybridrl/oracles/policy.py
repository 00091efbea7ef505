"""The greedy policy of one fitted Q-function for each time step."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from hybridrl.acting.policies import GreedyPolicy
from hybridrl.acting.stepwise import apply_by_step
from hybridrl.core.protocols import PolicyInput
from hybridrl.core.spaces import EnvSpaces, nest_leaves
from hybridrl.nets.features import Features
from hybridrl.oracles.catalogue import build_oracle
from hybridrl.oracles.oracle import Arrays, Model, Oracle, OracleConfig


class QFunction(NamedTuple):
    """An oracle's model, with the linear map from its predictions to Q-values.

    Args:
        model: The result of `Oracle.fit`.
        low: The Q-value of a prediction of 0.
        high: The Q-value of a prediction of 1.
    """

    model: Model
    low: float
    high: float

    def values(self, oracle: Oracle, inputs: np.ndarray) -> np.ndarray:
        """Return the (rows, actions) Q-values.

        Args:
            oracle: The oracle that fitted `model`.
            inputs: Observations that `oracle` has encoded.
        """
        return self.low + (self.high - self.low) * oracle.predict(self.model, inputs).astype(np.float64)


@dataclass(frozen=True)
class StepwiseQPolicy(GreedyPolicy):
    """A greedy finite-horizon policy.

    Args:
        spaces: The environment's spaces.
        oracle: The oracle that evaluates the models of `functions`.
        functions: The Q-function of each time step. None gives every action the value 0. Time steps
            beyond the last use the last function.
    """

    kind: ClassVar[str] = "stepwise-q"

    spaces: EnvSpaces
    oracle: Oracle
    functions: tuple[QFunction | None, ...]

    @property
    def horizon(self) -> int:
        return len(self.functions)

    def values(self, policy_input: PolicyInput) -> np.ndarray:
        def compute_step_values(step: int, rows: PolicyInput) -> np.ndarray:
            if function := self.functions[step]:
                return function.values(self.oracle, self.oracle.encode(rows.observations))
            return np.zeros((len(rows.steps), self.spaces.action.count))

        return (
            apply_by_step(policy_input, self.horizon - 1, compute_step_values)
            if len(policy_input.steps)
            else compute_step_values(0, policy_input)
        )

    def export(self) -> tuple[dict[str, Any], Arrays]:
        groups = self.oracle.features._asdict()
        for step, function in enumerate(self.functions):
            if function:
                groups[f"step{step}"] = self.oracle.export(function.model)
        ranges = [function and [function.low, function.high] for function in self.functions]
        arrays = {f"{group}/{name}": array for group in groups for name, array in groups[group].items()}
        return {"oracle": self.oracle.name, "ranges": ranges}, arrays

    @classmethod
    def restore(cls, spaces: EnvSpaces, settings: dict[str, Any], arrays: Arrays) -> Self:
        """Invert `export`.

        Args:
            spaces: The environment's spaces.
            settings: The JSON values that `export` returned.
            arrays: The arrays that `export` returned.
        """
        groups = nest_leaves({tuple(name.split("/", 1)): array for name, array in arrays.items()}) or {}
        features = Features(*(groups.get(name, {}) for name in Features._fields))
        oracle = build_oracle(spaces, features, OracleConfig(str(settings["oracle"])))
        functions = [
            QFunction(oracle.restore(groups[f"step{step}"]), *map(float, value_range))
            if value_range
            else None
            for step, value_range in enumerate(settings["ranges"])
        ]
        policy, steps = cls(spaces, oracle, tuple(functions)), np.arange(max(len(functions), 1))
        observations = spaces.observation.create_zeros(len(steps))
        # Arrays of the wrong shape raise an error here, not during an episode.
        policy.values(PolicyInput(observations, steps, None))
        return policy
