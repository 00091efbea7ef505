"""A serializable description of observation and action spaces that does not depend on Gymnasium.

Inside the library an observation is always an `ObservationDict`: one array for each leaf of its space, with a
leading batch axis. A plain space has the single leaf "", a `Dict` has its keys, a `Tuple` has "0", "1", ...
and nested names are joined with dots. Values are stored as the environment returned them.
"""

import functools
import math
import operator
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np

from hybridrl.core.errors import InputError

ObservationDict = dict[str, np.ndarray]

MAX_DISCRETE_ACTIONS = 256
UNBOUNDED_THRESHOLD = 1e9  # Many environments declare a very large bound in place of infinity.


@dataclass(frozen=True)
class SpaceLeaf:
    """One array of a possibly nested space. The field names are JSON keys in stored files.

    Args:
        path: The `Dict` keys and `Tuple` indices that lead to the leaf. It is empty for a plain space.
        kind: How networks encode the values.
        shape: The shape of one value.
        dtype: The NumPy name of the element type.
        low: The inclusive lower bound of each element, flattened. An image has a single bound.
        high: The inclusive upper bounds, in the same layout.
    """

    path: tuple[str | int, ...]
    kind: Literal["real", "categorical", "binary", "image"]
    shape: tuple[int, ...]
    dtype: str
    low: tuple[float, ...]
    high: tuple[float, ...]

    @functools.cached_property
    def name(self) -> str:
        return ".".join(map(str, self.path))

    @functools.cached_property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """`low` and `high` as arrays, which are cached and therefore read-only."""
        bounds = np.array([self.low, self.high])
        bounds.flags.writeable = False
        return bounds[0], bounds[1]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bounds_description(self) -> str:
        """The bounds as text, for error messages."""
        return "from " + ", ".join(
            f"{low:g} to {high:g}" for low, high in zip(self.low, self.high, strict=True)
        )

    @property
    def counts(self) -> tuple[int, ...]:
        """The number of possible values of each element of a categorical or binary leaf."""
        return tuple(int(high - low) + 1 for low, high in zip(self.low, self.high, strict=True))


@dataclass(frozen=True)
class Space:
    """An observation or action space, as the tuple of its leaves."""

    leaves: tuple[SpaceLeaf, ...]

    @property
    def is_discrete(self) -> bool:
        """Whether this is a `Discrete` space of `count` values, numbered from `start`."""
        first = self.leaves[0]
        return first.path == () and first.kind == "categorical" and first.shape == ()

    @property
    def is_enumerable(self) -> bool:
        """Whether this is discrete, or has few enough combinations to treat each as one discrete action."""
        first = self.leaves[0]
        is_finite = first.path == () and first.kind in ("categorical", "binary")
        return self.is_discrete or (is_finite and self.count <= MAX_DISCRETE_ACTIONS)

    @functools.cached_property
    def count(self) -> int:
        return math.prod(self.leaves[0].counts)

    def index_of(self, values: Any) -> Any:
        """Return the zero-based index of each of `values` in an enumerable space. Accepts NumPy or JAX."""
        if self.is_discrete:
            return values - self.start
        (leaf,) = self.leaves
        flat = values.reshape(*values.shape[: values.ndim - len(leaf.shape)], leaf.size)
        strides = [math.prod(leaf.counts[index + 1 :]) for index in range(leaf.size)]
        return ((flat - np.array(leaf.low, np.int32)) * np.array(strides, np.int32)).sum(-1)

    def get_values_at(self, indices: np.ndarray) -> np.ndarray:
        """Return the values of an enumerable space at the zero-based `indices`. Inverts `index_of`."""
        if self.is_discrete:
            return indices + self.start
        (leaf,) = self.leaves
        flat = np.stack(np.unravel_index(indices, leaf.counts), axis=-1) + leaf.low
        return flat.astype(leaf.dtype).reshape(-1, *leaf.shape)

    @functools.cached_property
    def start(self) -> int:
        return int(self.leaves[0].low[0])

    @property
    def layout(self) -> str:
        """A description that is equal for two spaces exactly if one network can accept both."""
        return ", ".join(
            f"{leaf.name} {leaf.kind} of shape {leaf.shape}".strip()
            + (f" {leaf.bounds_description}" if leaf.kind == "categorical" else "")
            for leaf in self.leaves
        )

    @property
    def has_images(self) -> bool:
        return any(leaf.kind == "image" for leaf in self.leaves)

    @property
    def nbytes(self) -> int:
        """The size of one value in bytes."""
        return sum(leaf.size * np.dtype(leaf.dtype).itemsize for leaf in self.leaves)

    def create_zeros(self, row_count: int) -> ObservationDict:
        """Return a batch of `row_count` values that are all zero."""
        return {leaf.name: np.zeros((row_count, *leaf.shape), leaf.dtype) for leaf in self.leaves}

    def split(self, batch: Any) -> ObservationDict:
        """Copy `batch` from Gymnasium's vector layout (dicts and tuples of arrays) to one array a leaf."""
        return {leaf.name: np.array(_get_leaf_value(batch, leaf), dtype=leaf.dtype) for leaf in self.leaves}

    def stack(self, values: list[Any]) -> ObservationDict:
        """Copy unbatched `values` to an `ObservationDict`. Raises `InputError` if one does not match."""
        arrays = {}
        for leaf in self.leaves:
            label = f"Observation part '{leaf.name}'" if leaf.path else "The observation"
            try:
                raw_values = [_get_leaf_value(value, leaf) for value in values] if leaf.path else values
                array = np.array(raw_values, dtype=leaf.dtype)
            except (LookupError, TypeError, ValueError) as error:
                raise InputError(f"{label} does not match its space: {error!r}.") from error
            if array.shape[1:] != leaf.shape:
                raise InputError(f"{label} has shape {array.shape[1:]}, but its space has {leaf.shape}.")
            if array.dtype.kind != "f" and leaf.kind != "image" and not np.array_equal(array, raw_values):
                raise InputError(f"{label} has values that its space's dtype, {leaf.dtype}, cannot hold.")
            arrays[leaf.name] = array
        return arrays

    def join(self, arrays: Mapping[str, Any]) -> Any:
        """Nest the `arrays` of each leaf as the environment does: one array, or dicts and tuples."""
        return nest_leaves({leaf.path: arrays[leaf.name] for leaf in self.leaves})

    def to_json(self) -> list[dict[str, Any]]:
        # JSON has no infinity, so bounds are written as strings.
        return [
            asdict(leaf) | {"low": list(map(repr, leaf.low)), "high": list(map(repr, leaf.high))}
            for leaf in self.leaves
        ]

    @classmethod
    def from_json(cls, records: list[dict[str, Any]]) -> Space:
        return cls(
            tuple(
                SpaceLeaf(
                    tuple(record["path"]),
                    record["kind"],
                    tuple(record["shape"]),
                    record["dtype"],
                    tuple(map(float, record["low"])),
                    tuple(map(float, record["high"])),
                )
                for record in records
            )
        )


@dataclass(frozen=True)
class EnvSpaces:
    """The observation space and the action space of an environment."""

    observation: Space
    action: Space  # Always a single leaf.

    def validate_same_layout(self, owner: str, env_spaces: EnvSpaces, env_name: str) -> None:
        """Raise `InputError` unless a network for these spaces can be used in an environment.

        Args:
            owner: What these spaces belong to, such as "policy", for the message.
            env_spaces: The spaces of the environment.
            env_name: The name of the environment, for the message.
        """
        for role in ("observation", "action"):
            expected, actual = (getattr(spaces, role).layout for spaces in (self, env_spaces))
            if expected != actual:
                raise InputError(
                    f"The {owner}'s {role}s are {expected}, but those of {env_name} are {actual}."
                )

    def to_json(self) -> dict[str, Any]:
        return {"observation_space": self.observation.to_json(), "action_space": self.action.to_json()}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> EnvSpaces:
        return cls(Space.from_json(record["observation_space"]), Space.from_json(record["action_space"]))


def nest_leaves(leaves: Mapping[tuple[str | int, ...], Any]) -> Any:
    """Build nested dicts (string keys) and tuples (integer keys) from `leaves`, which is keyed by path."""
    if () in leaves:
        return leaves[()]
    children = {
        key: nest_leaves({path[1:]: leaf for path, leaf in leaves.items() if path[0] == key})
        for key in dict.fromkeys(path[0] for path in leaves)
    }
    if all(isinstance(key, int) for key in children):
        return tuple(children[key] for key in sorted(children))
    return children


def select(leaves: Mapping[str, Any], rows: Any) -> ObservationDict:
    """Index the leading axes of every array of a batch of observations.

    Args:
        leaves: An array for each leaf of the observation space.
        rows: Any NumPy index, such as an integer array, a mask or `np.s_[:, 0]`.
    """
    return {name: take_rows(values, rows) for name, values in leaves.items()}


def take_rows(values: Any, rows: Any) -> Any:
    """Return `values[rows]`. `take` is ten times as fast, but it first copies a non-contiguous array."""
    can_take = (
        isinstance(values, np.ndarray)
        and values.flags.c_contiguous
        and type(rows) is np.ndarray
        and rows.dtype.kind == "i"
    )
    return np.asarray(values).take(rows, axis=0) if can_take else values[rows]


def _get_leaf_value(value: Any, leaf: SpaceLeaf) -> Any:
    return functools.reduce(operator.getitem, leaf.path, value)
