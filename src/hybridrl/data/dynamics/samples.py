"""Bounded samples of a dataset or of simulator steps, and their encoding as numeric features."""

import functools
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from hybridrl.core.spaces import EnvSpaces, SpaceLeaf
from hybridrl.core.transitions import Transitions, TransitionTable

_MAX_LEAF_ENTRIES = 512  # Further entries of an observation leaf are treated as unobserved.
_MAX_ONE_HOT_SIZE = 32
_MAX_DECIMALS = 5
_SAMPLE_VALUES = 200_000
_MAX_SAMPLE_ROWS = 3072


@dataclass(frozen=True)
class Sample:
    """Segments of consecutive rows. It shares the names of the fields that a `Reading` edits with `Episodes`.

    Images are omitted, so a task with images is compared as a partly observed one.
    """

    spaces: EnvSpaces
    observations: dict[str, np.ndarray]  # Flattened, by observation index.
    observation_indices: np.ndarray
    next_observation_indices: np.ndarray  # -1 where the next observation is unknown.
    actions: np.ndarray
    rewards: np.ndarray  # NaN where the reward is unknown.
    terminated: np.ndarray
    steps: np.ndarray  # -1 where the time step is unknown.
    is_first: np.ndarray  # Whether the row starts a segment.

    @classmethod
    def from_table(
        cls, table: TransitionTable, spaces: EnvSpaces, first_rows: np.ndarray, length: int
    ) -> Self:
        """Return the segments of `table` that start at `first_rows` and have up to `length` rows each."""
        columns = [first_rows]
        while len(columns) < length and (columns[-1] >= 0).any():
            columns.append(np.where(columns[-1] < 0, -1, table.next_row_indices[columns[-1]]))
        grid = np.column_stack(columns)
        rows, is_first = grid[grid >= 0], np.nonzero(grid >= 0)[1] == 0
        indices, next_indices = table.observation_indices[rows], table.next_observation_indices[rows]
        stored_indices, count = np.concatenate([indices, next_indices]), len(rows)
        return cls(
            spaces,
            {
                leaf.name: _flatten(table.observations[leaf.name][stored_indices])
                for leaf in get_leaves(spaces)
            },
            np.arange(count),
            np.where(indices == next_indices, -1, count + np.arange(count)),
            table.actions[rows],
            table.rewards[rows].astype(float),
            table.terminations[rows],
            np.full(count, -1) if table.steps is None else table.steps[rows],
            is_first,
        )

    @classmethod
    def from_transitions(cls, rows: Transitions, spaces: EnvSpaces) -> Self:
        """Return a sample of `rows`, which are consecutive episodes from their first steps."""
        assert rows.steps is not None
        observations = {
            leaf.name: _flatten(
                np.concatenate([rows.observations[leaf.name], rows.next_observations[leaf.name]])
            )
            for leaf in get_leaves(spaces)
        }
        indices, rewards = np.arange(len(rows)), rows.rewards.astype(float)
        return cls(
            spaces,
            observations,
            indices,
            indices + len(rows),
            rows.actions,
            rewards,
            rows.terminations,
            rows.steps,
            rows.steps == 0,
        )

    def __len__(self) -> int:
        return len(self.actions)

    def take(self, rows: np.ndarray) -> Self:
        """Return the rows at the ascending indices `rows`."""
        names = (
            "observation_indices",
            "next_observation_indices",
            "actions",
            "rewards",
            "terminated",
            "steps",
        )
        is_first = self.is_first[rows] | (np.diff(rows, prepend=-2) != 1)
        return replace(self, is_first=is_first, **{name: getattr(self, name)[rows] for name in names})

    def omit_rewards(self) -> Self:
        return replace(self, rewards=np.full(len(self), np.nan))

    @functools.cached_property
    def segment_ids(self) -> np.ndarray:
        return np.cumsum(self.is_first) - 1

    @functools.cached_property
    def states(self) -> np.ndarray:
        """The encoded observation of each row."""
        return encode_observations(self.spaces, self.observations, self.observation_indices)

    @functools.cached_property
    def next_states(self) -> np.ndarray:
        """The encoded next observation of each row, or NaN where it is unknown."""
        states = encode_observations(self.spaces, self.observations, self.next_observation_indices)
        return np.where(self.next_observation_indices[:, None] < 0, np.nan, states)

    @functools.cached_property
    def encoded_actions(self) -> np.ndarray:
        """Clipped to their space: a dataset may hold a command that the simulator clipped."""
        (leaf,) = self.spaces.action.leaves
        return _encode(self.actions.reshape(len(self), -1).clip(*leaf.bounds), leaf)

    @functools.cached_property
    def is_in_bounds(self) -> np.ndarray:
        """Whether each action is within its space. A simulator's response to any other is unspecified."""
        low, high = self.spaces.action.leaves[0].bounds
        actions = self.actions.reshape(len(self), -1)
        tolerance = 1e-3 * (high - low).clip(max=1e3)
        return ((actions >= low - tolerance) & (actions <= high + tolerance)).all(axis=1)

    def round_like(self, other: Sample) -> Self:
        """Return a copy with the decimals to which `other` was rounded, so that both have that error."""
        return replace(
            self,
            observations={
                name: _round_like(values, other.observations[name])
                for name, values in self.observations.items()
            },
            actions=_round_like(self.actions, other.actions),
            rewards=_round_like(self.rewards, other.rewards),
        )


def sample_table(
    table: TransitionTable,
    spaces: EnvSpaces,
    first_rows: np.ndarray | None,
    length: int,
    rng: np.random.Generator,
) -> Sample:
    """Return a bounded sample of segments of up to `length` rows.

    Args:
        table: The rows.
        spaces: Their spaces.
        first_rows: The rows at which a segment may start. If None, segments are spread over `table`.
        length: The maximum number of rows in a segment.
        rng: The source of the choice.
    """
    row_count = min(
        _MAX_SAMPLE_ROWS, max(512, _SAMPLE_VALUES // (1 + sum(leaf.size for leaf in get_leaves(spaces))))
    )
    if table.steps is None:
        length = 1
    candidate_count = -(-len(table) // length) if first_rows is None else len(first_rows)
    count = row_count // min(length, max(1, len(table) // candidate_count))
    chosen = np.sort(rng.choice(candidate_count, min(count, candidate_count), replace=False))
    return Sample.from_table(
        table, spaces, chosen * length if first_rows is None else first_rows[chosen], length
    )


def get_leaves(spaces: EnvSpaces) -> list[SpaceLeaf]:
    """Return the leaves of the observation space that a `Sample` holds."""
    return [leaf for leaf in spaces.observation.leaves if leaf.kind != "image"]


def encode_observations(
    spaces: EnvSpaces, observations: dict[str, np.ndarray], indices: np.ndarray
) -> np.ndarray:
    """Return one row of features for each of the `observations` at `indices`."""
    columns = [_encode(_flatten(observations[leaf.name][indices]), leaf) for leaf in get_leaves(spaces)]
    return np.concatenate([np.zeros((len(indices), 0)), *columns], axis=1)


def list_feature_names(spaces: EnvSpaces) -> list[str]:
    """Return the name of the observation entry behind each column of `encode_observations`."""
    return [
        f"{leaf.name or 'obs'}[{entry}]"
        for leaf in get_leaves(spaces)
        for entry in range(min(leaf.size, _MAX_LEAF_ENTRIES))
        for _ in range(leaf.counts[entry] if _is_one_hot(leaf) else 1)
    ]


def compute_squared_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the squared Euclidean distance from each row of `first` to each row of `second`."""
    distances = first @ (-2 * second.T)
    distances += np.square(first).sum(axis=1)[:, None]
    distances += np.square(second).sum(axis=1)
    return np.maximum(distances, 0, out=distances)


def _flatten(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), -1)[:, :_MAX_LEAF_ENTRIES]


def _is_one_hot(leaf: SpaceLeaf) -> bool:
    return leaf.kind == "categorical" and sum(leaf.counts) <= _MAX_ONE_HOT_SIZE


def _encode(values: np.ndarray, leaf: SpaceLeaf) -> np.ndarray:
    if not _is_one_hot(leaf):
        return values.astype(float)
    categories = [low + np.arange(count) for low, count in zip(leaf.low, leaf.counts, strict=True)]
    return (np.repeat(values, leaf.counts, axis=1) == np.concatenate(categories)).astype(float)


def _round_like(values: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Round each column of `values` to the fewest decimals that hold the same column of `reference`."""
    if values.dtype.kind != "f":
        return values
    result, reference = values, reference[:: len(reference) // 256 + 1].astype(float)
    # A column with few distinct values, such as a clipped reward, is no evidence of rounding.
    is_varied = (np.diff(np.sort(reference, axis=0), axis=0) > 0).sum(axis=0) >= 4
    for decimals in range(_MAX_DECIMALS, -1, -1):
        is_rounded = is_varied & np.isclose(reference.round(decimals), reference, 2e-7, 0).all(axis=0)
        result = np.where(is_rounded, values.round(decimals), result)
    return result
