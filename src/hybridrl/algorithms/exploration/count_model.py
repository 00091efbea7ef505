"""An empirical tabular model over aggregated states, and value iteration on it."""

from typing import NamedTuple

import numpy as np

from hybridrl.core.action_masks import resolve_empty_masks

TERMINAL = -1  # The next cell of a termination.
_MAX_SWEEPS = 256
_TOLERANCE = 1e-3  # Of the relative change of each value in one sweep.


class CellTransitions(NamedTuple):
    """Transitions whose observations are cell indices, and whose actions are zero-based indices."""

    cells: np.ndarray
    actions: np.ndarray
    next_cells: np.ndarray
    masks: np.ndarray | bool = True  # True if all actions are allowed.
    next_masks: np.ndarray | bool = True


class CountModel(NamedTuple):
    """The counts of all transitions between cells. It has no rewards."""

    edges: np.ndarray  # (3, edges): each distinct cell, action and next cell.
    edge_counts: np.ndarray
    is_allowed: np.ndarray  # (cells, actions): whether any observation in the cell allowed the action.

    @classmethod
    def create(cls, action_count: int) -> CountModel:
        return cls(np.zeros((3, 0), np.int64), np.zeros(0), np.zeros((0, action_count), bool))

    def add_transitions(self, rows: CellTransitions, cell_count: int) -> CountModel:
        """Return the model with `rows` added, grown to `cell_count` cells."""
        is_allowed = np.pad(self.is_allowed, ((0, cell_count - len(self.is_allowed)), (0, 0)))
        np.logical_or.at(is_allowed, rows.cells, rows.masks)
        np.logical_or.at(
            is_allowed, rows.next_cells, rows.next_masks & (rows.next_cells != TERMINAL)[:, None]
        )
        edges = np.concatenate([self.edges, [rows.cells, rows.actions, rows.next_cells]], axis=1)
        keys = np.ravel_multi_index(tuple(edges), (*is_allowed.shape, cell_count + 1), mode="wrap")
        _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
        edge_counts = np.bincount(inverse, np.append(self.edge_counts, np.ones(len(rows.cells))))
        return CountModel(edges[:, first_indices], edge_counts, is_allowed)

    def count_visits(self) -> np.ndarray:
        """Return n(c, a), with shape (cells, actions)."""
        return self._sum_edges(self.edge_counts)

    def compute_novelty_values(self, novelty: np.ndarray, discount: float) -> np.ndarray:
        """Solve Q = u + (1 − u) γ P max Q by value iteration, for u = `novelty` and γ = `discount` < 1.

        An action is repeated until the cell changes, so a sweep propagates values by one cell, however many
        steps a cell takes. An action that the cell never allowed has Q = 0.
        """
        from scipy.sparse import csr_array

        cells, actions, next_cells = self.edges
        cell_count, action_count = novelty.shape
        probabilities = self.edge_counts / self.count_visits()[cells, actions]
        weights = probabilities * discount * (1 - novelty[cells, actions])
        durations = 1 / (1 - self._sum_edges(weights * (next_cells == cells)))
        durations *= resolve_empty_masks(self.is_allowed)
        is_exit = (next_cells != cells) & (next_cells != TERMINAL)
        # The action is the outer axis, since NumPy reduces that one much faster.
        indices = (actions * cell_count + cells)[is_exit], next_cells[is_exit]
        exits = csr_array(
            ((weights * durations[cells, actions])[is_exit], indices), (novelty.size, cell_count)
        )
        rewards, values = (novelty * durations).T.ravel(), np.zeros(cell_count)
        for _ in range(_MAX_SWEEPS):
            action_values = (rewards + exits @ values).reshape(action_count, cell_count)
            previous_values, values = values, action_values.max(0)
            if (values <= (1 + _TOLERANCE) * previous_values).all():
                break
        return action_values.T

    def _sum_edges(self, weights: np.ndarray) -> np.ndarray:
        shape = self.is_allowed.shape
        pairs = self.edges[0] * shape[1] + self.edges[1]
        return np.bincount(pairs, weights, self.is_allowed.size).reshape(shape)
