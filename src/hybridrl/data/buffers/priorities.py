"""Prioritized experience replay (Schaul et al. 2016), on a sum tree with batched operations."""

from collections.abc import Callable

import numpy as np

_FANOUT = 16
_EPSILON = 1e-3  # Gives every row a nonzero probability.


class Priorities:
    """Each row's priority is (|error| + ε) ** exponent. A new row gets the maximum priority so far."""

    def __init__(self, capacity: int, exponent: float):
        self._exponent = exponent
        self._max_priority = 1.0
        self._undo_log: list[tuple[np.ndarray, np.ndarray]] | None = None  # Since the latest snapshot.
        self._levels: list[np.ndarray] = []  # From the leaves up; each is (nodes, children).
        while not self._levels or capacity > 1:
            capacity = -(-capacity // _FANOUT)
            self._levels.append(np.zeros((capacity, _FANOUT)))

    @property
    def total(self) -> float:
        return float(self._levels[-1].sum())

    def take_snapshot(self) -> Callable[[], tuple[np.ndarray, float]]:
        """Return a function that gives this state for `restore`. It is valid until the next snapshot."""
        undo_log: list[tuple[np.ndarray, np.ndarray]] = []
        self._undo_log, max_priority = undo_log, self._max_priority

        def get_snapshot() -> tuple[np.ndarray, float]:
            priorities = self._levels[0].ravel().copy()
            for rows, previous_priorities in reversed(undo_log):
                priorities[rows] = previous_priorities
            return np.trim_zeros(priorities, "b"), max_priority

        return get_snapshot

    def restore(self, rows: np.ndarray, priorities: np.ndarray, max_priority: float) -> None:
        """Set the priorities of `rows`. Rows beyond the end of `priorities` are unchanged."""
        self._max_priority, rows = max_priority, rows[rows < len(priorities)]
        self._set_priorities(rows, priorities[rows])

    def insert_rows(self, rows: np.ndarray) -> None:
        self._set_priorities(rows, self._max_priority)

    def remove(self, rows: np.ndarray) -> None:
        self._set_priorities(rows, 0.0)

    def update(self, rows: np.ndarray, errors: np.ndarray) -> None:
        priorities = (np.abs(errors) + _EPSILON) ** self._exponent
        self._max_priority = max(self._max_priority, float(priorities.max(initial=0)))
        self._set_priorities(rows, priorities)

    def sample_indices(self, count: int, rng: np.random.Generator) -> np.ndarray:
        nodes = np.zeros(count, np.int64)
        for level in reversed(self._levels):
            # As (children, draws), since NumPy is slow along a short last axis.
            if len(level) < count:
                cumulative = _compute_cumulative_sums(level).take(nodes, axis=1)
            else:
                cumulative = _compute_cumulative_sums(level.take(nodes, axis=0))
            nodes = nodes * _FANOUT + (cumulative <= rng.random(count) * cumulative[-1]).sum(
                axis=0, dtype=np.uint8
            )
        return nodes

    def get_priorities(self, rows: np.ndarray) -> np.ndarray:
        return self._levels[0].ravel()[rows]

    def _set_priorities(self, nodes: np.ndarray, values: np.ndarray | float) -> None:
        if self._undo_log is not None:
            self._undo_log.append((nodes, self.get_priorities(nodes)))
        for level in self._levels:
            level.ravel()[nodes] = values
            # Summing a node twice is faster than deduplicating.
            nodes = nodes // _FANOUT if len(nodes) < len(level) else np.arange(len(level))
            values = level.take(nodes, axis=0).sum(axis=1)


def _compute_cumulative_sums(nodes: np.ndarray) -> np.ndarray:
    cumulative = nodes.T.copy()
    for child in range(1, _FANOUT):
        cumulative[child] += cumulative[child - 1]
    return cumulative
