"""State aggregation for counting: each observation belongs to the cell of the nearest representative point.

Distances are in units of each element's root mean squared change in one step. So they do not depend on the
observation's units, and an element that is only noise spans about one unit.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hybridrl.core.spaces import ObservationDict, Space
from hybridrl.nets.distillation import encode_leaf

MAX_CELLS = 2048
_CELLS_PER_CHECK = 16
_EXACT_RADIUS = 1e-3  # Absorbs rounding errors. It distinguishes integers unless a step exceeds 1,000.


def encode_points(space: Space, observations: ObservationDict) -> np.ndarray:
    """Return `observations` as a (rows, width) array, with categories one-hot encoded."""
    leaves = [encode_leaf(leaf, observations[leaf.name]) for leaf in space.leaves]
    return np.concatenate([values.reshape(len(values), -1) for values in leaves], axis=1, dtype=np.float64)


class StateAggregation(NamedTuple):
    """A cover of the observations seen so far: each is within `radius` of one of `centres`."""

    origin: np.ndarray
    scales: np.ndarray
    centres: np.ndarray  # (cells, width), after subtracting `origin` and dividing by `scales`.
    radius: float

    @classmethod
    def fit(cls, points: np.ndarray, next_points: np.ndarray, min_median_count: float) -> StateAggregation:
        """Return the finest cover whose median cell has enough points. Integer values are not aggregated.

        Finer cells would all be novel, and coarser ones would hide the effect of an action. The median
        ignores how many more points the log has in a few cells.

        Args:
            points: The encoded observations of some transitions.
            next_points: Their encoded next observations.
            min_median_count: The number of `points` that the median cell needs.
        """
        scales = np.sqrt(np.square(next_points - points).mean(0))
        # An element that is constant within episodes spans one unit.
        ranges = np.ptp(points, axis=0)
        scales = np.where(scales > 0, scales, np.where(ranges > 0, ranges, 1))
        # Cells below the length of a step would only divide noise, or be skipped.
        min_radius = max(
            float(np.median(np.linalg.norm((next_points - points) / scales, axis=1))), _EXACT_RADIUS
        )
        if (next_points % 1 == 0).all():
            scales, min_radius, min_median_count = np.maximum(scales, 1), _EXACT_RADIUS, 0
        scaled, indices = (points - points[0]) / scales, []
        for index, cells, radius in _traverse_farthest_points(scaled, np.full(len(scaled), np.inf)):
            indices.append(index)
            is_sparse = (
                len(indices) % _CELLS_PER_CHECK == 0 and np.median(np.bincount(cells)) < min_median_count
            )
            if is_sparse or radius <= min_radius or len(indices) == MAX_CELLS:
                break
        return cls(points[0], scales, scaled[indices], max(radius, min_radius))

    @property
    def is_exact(self) -> bool:
        """Whether every distinct observation has its own cell."""
        return self.radius <= _EXACT_RADIUS

    def extend(self, points: np.ndarray) -> StateAggregation:
        """Return the cover with new cells for the `points` outside it. Existing cells keep their indices."""
        distances = self.find_cells(points)[1]
        is_outside = distances > self.radius
        if not is_outside.any():
            return self
        scaled, indices = (points[is_outside] - self.origin) / self.scales, []
        traversal = _traverse_farthest_points(scaled, distances[is_outside])
        for index, _, radius in itertools.islice(traversal, 2 * MAX_CELLS - len(self.centres)):
            indices.append(index)
            if radius <= self.radius:
                break
        return self._replace(centres=np.concatenate([self.centres, scaled[indices]]))

    def find_cells(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the index of each point's nearest centre, and its distance."""
        scaled = (points - self.origin) / self.scales
        scores = np.square(self.centres).sum(1) - 2 * scaled @ self.centres.T
        cells = scores.argmin(1)
        return cells, np.linalg.norm(scaled - self.centres[cells], axis=1)


def _traverse_farthest_points(
    points: np.ndarray, distances: np.ndarray
) -> Iterator[tuple[int, np.ndarray, float]]:
    """Make the point that is farthest from all centres a centre, repeatedly (Gonzalez 1985).

    `distances` are those to the existing centres. Yield the new centre's index in `points`, the number of
    each point's nearest new centre, and the largest remaining distance.
    """
    squared_distances, squared_norms = distances**2, np.square(points).sum(1)
    cells = np.zeros(len(points), np.int64)
    for cell in range(len(points)):
        index = int(squared_distances.argmax())
        to_centre = np.maximum(squared_norms + squared_norms[index] - 2 * (points @ points[index]), 0)
        cells[to_centre < squared_distances] = cell
        squared_distances = np.minimum(squared_distances, to_centre)
        yield index, cells, math.sqrt(squared_distances.max())
