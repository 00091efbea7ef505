"""The buffers that a learner samples: the offline dataset, and the replay buffer of online transitions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hybridrl.core.spaces import EnvSpaces, ObservationDict, select
from hybridrl.core.transitions import Transitions, TransitionTable
from hybridrl.data.buffers.observation_ring import ObservationRing
from hybridrl.data.buffers.priorities import Priorities


class Buffer(ABC):
    """A transition table, and the set of its rows that are valid."""

    table: TransitionTable
    priorities: Priorities | None = None
    _rows_by_step: dict[int, np.ndarray] | None = None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def rows(self) -> np.ndarray:
        """Return the indices of the valid rows."""

    @abstractmethod
    def sample_indices(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return `count` random row indices, with replacement. It ignores `priorities`."""

    def contains(self, rows: np.ndarray) -> np.ndarray:
        """Return whether each index of `table` in `rows` is a valid row."""
        return np.ones(len(rows), bool)

    def enable_priorities(self, exponent: float) -> None:
        self.priorities = Priorities(len(self.table), exponent)
        self.priorities.insert_rows(self.rows())

    def get_rows_at_step(self, step: int) -> np.ndarray:
        assert self.table.steps is not None
        if self._rows_by_step is None:
            rows = self.rows()
            steps = self.table.steps[rows]
            steps = steps.astype(np.min_scalar_type(steps.max(initial=0)))  # Narrow integers use radix sort.
            order = np.argsort(steps, kind="stable")
            rows, steps = rows[order], steps[order]
            group_starts = np.flatnonzero(np.append(True, steps[1:] != steps[:-1])[: len(rows)])
            self._rows_by_step = dict(
                zip(steps[group_starts].tolist(), np.split(rows, group_starts)[1:], strict=True)
            )
        return self._rows_by_step.get(step, np.zeros(0, np.int64))


class OfflineBuffer(Buffer):
    """The offline dataset, in which every row of `table` is valid."""

    def __init__(self, table: TransitionTable):
        self.table = table

    def __len__(self) -> int:
        return len(self.table)

    def rows(self) -> np.ndarray:
        return np.arange(len(self))

    def sample_indices(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.integers(len(self), size=count)


class WeightedOfflineBuffer(OfflineBuffer):
    """Its rows are sampled in proportion to fixed weights."""

    def __init__(self, table: TransitionTable, weights: np.ndarray):
        super().__init__(table)
        self._cumulative_weights = np.cumsum(weights)

    def sample_indices(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return np.searchsorted(
            self._cumulative_weights[:-1], rng.random(count) * self._cumulative_weights[-1], side="right"
        )


class ReplayCursor(NamedTuple):
    """A replay buffer's write position at a snapshot. A position counts all slots ever written."""

    written: int = 0
    insert_count: int = 0
    settled: int = 0  # No slot before this position changes again.
    last_rows: tuple[tuple[int, int], ...] = ()  # (episode id, latest row) of each unfinished episode.


_ROW_COLUMNS = ("actions", "rewards", "terminations", "truncations", "steps", "episode_ids")


class ReplayBuffer(Buffer):
    """A ring buffer of observation slots. A slot becomes a row once an action has been taken from it.

    The oldest slots are evicted first, and a successor is always newer than its row, so no link dangles.
    Memory is reserved at once, but the operating system commits only the pages that are written.

    Args:
        spaces: The observation and action spaces.
        capacity: The number of observation slots.
        relabel: Applied to transitions before they are stored, for a user's reward function.
        stack_axes: The frame axis of each image that is a frame stack, as from `find_stack_axes`.
    """

    def __init__(
        self,
        spaces: EnvSpaces,
        capacity: int,
        relabel: Callable[[Transitions], Transitions] | None = None,
        stack_axes: Mapping[str, int] | None = None,
    ):
        (action,) = spaces.action.leaves
        self.capacity, self._relabel = capacity, relabel
        self.insert_count = 0  # The number of rows ever added, including evicted ones.
        self._oldest_position = 0  # The position of the oldest slot that may still be a row.
        self._ring = ObservationRing(spaces.observation, capacity, stack_axes or {})
        self._is_row = np.zeros(capacity, bool)
        self._insert_counts = np.zeros(capacity, np.int64)  # `insert_count` when each row was added.
        self._count = 0
        self._last_rows: dict[int, int] = {}  # By episode id.
        self.table = TransitionTable(
            observations=self._ring.stores,
            action_masks=None,
            observation_indices=np.arange(capacity),
            next_observation_indices=np.zeros(capacity, np.int64),
            next_row_indices=np.zeros(capacity, np.int64),
            actions=np.zeros((capacity, *action.shape), action.dtype),
            rewards=np.zeros(capacity, np.float32),
            terminations=np.zeros(capacity, bool),
            truncations=np.zeros(capacity, bool),
            steps=np.zeros(capacity, np.int64),
            episode_ids=np.zeros(capacity, np.int64),
        )

    def __len__(self) -> int:
        return self._count

    def rows(self) -> np.ndarray:
        return np.flatnonzero(self._is_row[: self._ring.written])

    def contains(self, rows: np.ndarray) -> np.ndarray:
        return self._is_row[rows]

    def get_rows_since(self, insert_count: int) -> np.ndarray:
        """Return the indices of the rows added since `self.insert_count` was `insert_count`."""
        written, count = self._ring.written, self.insert_count - insert_count
        filled_count, span = min(written, self.capacity), count + 1
        while True:  # Search backward from the newest slot, to avoid scanning the whole buffer.
            span = min(2 * span, filled_count)
            observation_indices = np.arange(written - span, written) % self.capacity
            rows = observation_indices[
                self._is_row[observation_indices] & (self._insert_counts[observation_indices] >= insert_count)
            ]
            if len(rows) >= count or span == filled_count:
                return np.sort(rows)

    def sample_indices(self, count: int, rng: np.random.Generator) -> np.ndarray:
        filled = min(self._ring.written, self.capacity)
        rows = rng.integers(filled, size=count)
        rejected = np.flatnonzero(~self._is_row[rows])
        while len(rejected):  # Rejection sampling: at least about half of the slots are rows.
            rows[rejected] = rng.integers(filled, size=len(rejected))
            rejected = rejected[~self._is_row[rows[rejected]]]
        return rows

    def compute_recency(self, rows: np.ndarray) -> np.ndarray:
        """Return a value for each of `rows`, from 0 for the oldest stored row to 1 for the newest."""
        filled = max(min(self._ring.written, self.capacity), 1)
        return 1 - (self._ring.written - 1 - rows) % self.capacity / filled

    def add(self, step: Transitions) -> np.ndarray:
        """Add one step of several distinct episodes, and return its row indices."""
        step = step if self._relabel is None else self._relabel(step)
        assert step.episode_ids is not None and step.steps is not None
        if step.action_masks is not None:
            self._allocate_masks(step.action_masks.shape[1])
        table, episodes = self.table, step.episode_ids.tolist()
        # Collectors step all their episodes together, so only those of the previous call can continue.
        previous = np.array([self._last_rows.get(episode, -1) for episode in episodes])
        is_continued = previous >= 0
        rows = np.where(is_continued, table.next_observation_indices[previous], -1)
        if not is_continued.all():
            masks = None if step.action_masks is None else step.action_masks[~is_continued]
            rows[~is_continued] = self._write(select(step.observations, ~is_continued), masks, None)
        table.next_row_indices[previous[is_continued]] = rows[is_continued]
        table.next_observation_indices[rows] = self._write(
            step.next_observations, step.next_action_masks, rows
        )
        table.next_row_indices[rows] = -1
        for name in _ROW_COLUMNS:
            getattr(table, name)[rows] = getattr(step, name)
        self._is_row[rows], self._insert_counts[rows] = True, self.insert_count
        if self.priorities is not None:
            self.priorities.insert_rows(rows)
        self._count += len(rows)
        self.insert_count += len(rows)
        self._last_rows = dict(zip(episodes, rows.tolist(), strict=True))
        self._rows_by_step = None
        return rows

    def take_snapshot(self) -> ReplayCursor:
        written, rows = self._ring.written, self._last_rows.values()
        settled = written - 1 - max(((written - 1 - row) % self.capacity for row in rows), default=-1)
        return ReplayCursor(written, self.insert_count, settled, tuple(self._last_rows.items()))

    @property
    def columns(self) -> dict[str, np.ndarray]:
        """All stored data, as arrays with one entry for each slot."""
        names = (*_ROW_COLUMNS, "next_observation_indices", "next_row_indices", "action_masks")
        columns = {name: values for name in names if (values := getattr(self.table, name)) is not None}
        return columns | {"is_row": self._is_row, "arrivals": self._insert_counts} | self._ring.columns

    @property
    def extent(self) -> tuple[int, int]:
        """The first position not yet overwritten, and the maximum distance from a stack to its frames."""
        return max(0, self._ring.written - self.capacity), self._ring.max_frame_distance

    def restore(
        self,
        cursor: ReplayCursor,
        extent: tuple[int, int],
        segments: Iterable[tuple[int, dict[str, np.ndarray]]],
    ) -> None:
        """Restore the buffer to `cursor`. Data that was added after it is discarded.

        Args:
            cursor: The result of `take_snapshot`.
            extent: The value of `self.extent`, at or after the snapshot.
            segments: Slices of `columns` with their first positions, oldest first.
        """
        for first, columns in segments:
            if "action_masks" in columns:
                self._allocate_masks(columns["action_masks"].shape[1])
            for name, values in columns.items():
                self.columns[name][np.arange(first, first + len(values)) % self.capacity] = values
        self._ring.written, self._ring.max_frame_distance = cursor.written, extent[1]
        self.insert_count, self._last_rows = cursor.insert_count, dict(cursor.last_rows)
        self._oldest_position = extent[0] and sum(extent)
        is_stored = np.zeros(self.capacity, bool)
        is_stored[np.arange(self._oldest_position, cursor.written) % self.capacity] = True
        self._is_row &= is_stored & (self._insert_counts < cursor.insert_count)
        self.table.next_row_indices[list(self._last_rows.values())] = -1
        self._count, self._rows_by_step = int(self._is_row.sum()), None

    def _allocate_masks(self, actions: int) -> None:
        if self.table.action_masks is None:
            self.table = replace(self.table, action_masks=np.ones((self.capacity, actions), bool))

    def _write(
        self, observations: ObservationDict, masks: np.ndarray | None, previous_slots: np.ndarray | None
    ) -> np.ndarray:
        observation_indices = self._ring.write(observations, previous_slots)
        if self._ring.written > self.capacity:
            first_valid = sum(self.extent)
            evicted = np.arange(self._oldest_position, first_valid) % self.capacity
            self._oldest_position = max(self._oldest_position, first_valid)
            self._count -= int(self._is_row[evicted].sum())
            self._is_row[evicted] = False
            if self.priorities is not None:
                self.priorities.remove(evicted)
        if self.table.action_masks is not None:
            self.table.action_masks[observation_indices] = True if masks is None else masks
        return observation_indices
