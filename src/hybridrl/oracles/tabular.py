"""f(s, a) is any table, so least squares is the weighted mean of each cell."""

import math
from typing import NamedTuple, Self

import numpy as np

from hybridrl.core.errors import InputError
from hybridrl.core.spaces import ObservationDict, Space
from hybridrl.oracles.oracle import Arrays, Oracle, Regression


def count_states(space: Space) -> float:
    """Return the number of possible values of `space`, which is infinite if it has a `Box`."""
    if any(leaf.kind not in ("categorical", "binary") for leaf in space.leaves):
        return math.inf
    return math.prod(count for leaf in space.leaves for count in leaf.counts)


def find_unique(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As `np.unique(numbers, return_inverse=True)`, but small non-negative integers are not sorted."""
    if not len(numbers) or numbers.min() < 0 or numbers.max() > 8 * len(numbers):
        return np.unique(numbers, return_inverse=True)
    is_present = np.bincount(numbers) > 0
    return np.flatnonzero(is_present), (np.cumsum(is_present) - 1).take(numbers)


class Cells(NamedTuple):
    """The cell of each row in a table of the rows' unique states by actions."""

    states: np.ndarray
    flat_indices: np.ndarray  # Of each row's cell in the flattened table.
    shape: tuple[int, int]

    @classmethod
    def from_rows(cls, inputs: np.ndarray, actions: np.ndarray, action_count: int) -> Self:
        states, indices = find_unique(inputs)
        return cls(states, indices * action_count + actions, (len(states), action_count))

    def sum_by_cell(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.flat_indices, values, math.prod(self.shape)).reshape(self.shape)


def count_visits(states: np.ndarray, actions: np.ndarray, action_count: int) -> Arrays:
    """Return a tabular model of the number of rows with each state index and action index."""
    cells = Cells.from_rows(states, actions, action_count)
    return {"states": cells.states, "table": cells.sum_by_cell(np.ones(len(states)))}


class Tabular(Oracle):
    """A sparse table, which stores only the states that occur in the data."""

    name = "tabular"

    def __post_init__(self) -> None:
        state_count = count_states(self.spaces.observation)
        if state_count == math.inf:
            raise InputError(
                "oracle='tabular' needs Discrete, MultiDiscrete or MultiBinary observations, and these "
                "hold a Box. Use the linear, latent, mlp or trees oracle."
            )
        if state_count > 2**62:
            raise InputError("oracle='tabular' takes at most 2^62 states. Use the latent or mlp oracle.")

    def encode(self, observations: ObservationDict) -> np.ndarray:
        """Return the integer index of each state."""
        states = np.zeros(1, np.int64)
        for leaf in self.spaces.observation.leaves:
            columns = observations[leaf.name].reshape(-1, leaf.size).T.astype(np.int64)
            for column, low, count in zip(columns, leaf.low, leaf.counts, strict=True):
                states = states * count + column - int(low)
        return states

    def fit(self, regression: Regression, initial_model: Arrays | None, rng: np.random.Generator) -> Arrays:
        cells = Cells.from_rows(regression.inputs, regression.actions, self.spaces.action.count)
        sums, weight_sums = (
            cells.sum_by_cell(regression.weights * regression.targets),
            cells.sum_by_cell(regression.weights),
        )
        return {
            "states": cells.states,
            "table": np.divide(sums, weight_sums, out=sums, where=weight_sums > 0),
        }

    def predict(self, model: Arrays, inputs: np.ndarray) -> np.ndarray:
        if isinstance(inputs, np.ndarray) and len(inputs) > 2 * len(model["states"]) + 100:
            states, indices = find_unique(inputs)  # Binary search is slow, so do it once a state.
            return _look_up_values(model, states).take(indices, axis=0)
        return _look_up_values(model, inputs)


def _look_up_values(model: Arrays, inputs: np.ndarray) -> np.ndarray:
    indices = np.searchsorted(model["states"][:-1], inputs)
    take = inputs.__array_namespace__().take
    return take(model["table"], indices, axis=0) * (take(model["states"], indices, axis=0) == inputs)[:, None]
