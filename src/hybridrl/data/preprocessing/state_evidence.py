"""Tests on a dataset's observations that show what its flags do not: where resets are, and why episodes end.

Each test reads a bounded sample, so its cost does not grow with the dataset.
"""

import math
from collections.abc import Mapping

import numpy as np

from hybridrl.core.transitions import ObservationStore

_MAX_FEATURES = 256  # For each observation part. Larger parts, such as images, are subsampled.
_MAX_SAMPLE_VALUES = 2**20
_MAX_BOUNDARIES = 48
_CONTROL_ROW_COUNT = 48
_MAX_NEIGHBOR_ROWS = 20_000
_MIN_REMAINING_FRACTION = 0.1  # A row with less of its episode left is close to that episode's end.
_JUMP_RATIO = 3
_SIGNIFICANCE_LEVEL = 1e-3

Observations = Mapping[str, ObservationStore]


def continues_across(observations: Observations, indices: np.ndarray, boundaries: np.ndarray) -> bool:
    """Return whether the trajectory demonstrably continues across `boundaries`, without a reset.

    A reset's state is independent of the state before it. So the null hypothesis is that the two sides of a
    boundary are no closer than the sides of two different boundaries.

    Args:
        observations: The observation stores.
        indices: Each row's observation index, in time order.
        boundaries: The rows to test, each of which is followed by another.
    """
    if len(tested := _subsample(boundaries, _MAX_BOUNDARIES)) < 2:
        return False
    rows = _subsample(np.arange(len(indices) - 1), 20 * _get_sample_size(observations))
    rows = _subsample(rows[~np.isin(rows, [boundaries, boundaries + 1])], _get_sample_size(observations))
    if not len(rows):
        return False
    max_deltas = 1.5 * np.quantile(_compute_deltas(observations, indices, rows), 0.99, axis=0)
    before, after = (_get_features(observations, indices[tested + offset]) for offset in (0, 1))
    is_within_step = (abs(before[:, None] - after) <= max_deltas).all(axis=2)
    # An autoreset or a final observation puts the reset one row later.
    later_deltas = _compute_deltas(observations, indices, np.minimum(tested + 1, len(indices) - 2))
    is_continuous = is_within_step.diagonal() & (later_deltas <= max_deltas).all(axis=1)
    match_count, count = is_continuous.sum(), len(tested)
    null_probability = (is_within_step.sum() - is_within_step.trace() + 1) / (count * (count - 1) + 1)
    p_value = math.comb(count, match_count) * null_probability**match_count
    return bool(match_count >= 0.85 * count and p_value < _SIGNIFICANCE_LEVEL)


def resets_one_row_late(
    observations: Observations, indices: np.ndarray, first_rows: np.ndarray, initial_rows: np.ndarray
) -> bool:
    """Return whether episodes begin one row after `first_rows`, as under next-step autoreset.

    Args:
        observations: The observation stores.
        indices: Each row's observation index, in time order.
        first_rows: Rows that follow an end flag, and that are followed by another row.
        initial_rows: The first row of each environment instance, which holds a true start state.
    """
    first_rows = _subsample(first_rows, _MAX_BOUNDARIES)
    initial_rows = initial_rows[:_MAX_BOUNDARIES]
    starts = _get_features(observations, indices[initial_rows])
    first_is_start, second_is_start = (
        (_get_features(observations, indices[first_rows + offset])[:, None] == starts).all(2).any(1).mean()
        for offset in (0, 1)
    )
    if max(first_is_start, second_is_start) > 0.9:  # The start state is deterministic.
        return bool(first_is_start < 0.5)
    rows = _subsample(np.arange(len(indices) - 1), _get_sample_size(observations))
    typical_deltas = np.quantile(_compute_deltas(observations, indices, rows), 0.8, axis=0)
    if not (is_varying := typical_deltas > 0).any():
        return False
    jump_before, jump_after = (
        np.median(
            (
                _compute_deltas(observations, indices, jump_rows)[:, is_varying] / typical_deltas[is_varying]
            ).max(1)
        )
        for jump_rows in (first_rows - 1, first_rows)
    )
    return bool(jump_after > _JUMP_RATIO * max(jump_before, 1))


def compute_nonterminal_fraction(
    observations: Observations, indices: np.ndarray, ends: np.ndarray, candidates: np.ndarray
) -> float:
    """Return the fraction of `candidates` whose state another episode reaches and continues from.

    Termination is a function of the state, so this is low for terminations and high for arbitrary stops.

    Args:
        observations: The observation stores. Without a real-valued part, the result is 0.
        indices: Each row's observation index, in time order.
        ends: A mask of each episode's last row.
        candidates: A mask of the `ends` that may be terminations.
    """
    observations = {name: store for name, store in observations.items() if store.dtype.kind == "f"}
    if not observations:
        return 0.0
    last_rows = np.flatnonzero(ends)
    episodes = np.cumsum(ends) - ends
    rows = _subsample(np.arange(len(ends)), _get_sample_size(observations, _MAX_NEIGHBOR_ROWS))
    row_episodes = episodes[rows]
    remaining_fractions = (last_rows[row_episodes] - rows) / np.diff(last_rows, prepend=-1)[row_episodes]
    is_far_from_end = (remaining_fractions > _MIN_REMAINING_FRACTION) | ~candidates[last_rows[row_episodes]]
    features = _get_features(observations, indices[rows])
    mean, std = features.mean(axis=0), features.std(axis=0) + 1e-12
    features = (features - mean) / std

    def find_neighbors(query_rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        queries = (_get_features(observations, indices[query_rows]) - mean) / std
        distances = np.square(features).sum(1) - 2 * queries @ features.T + np.square(queries).sum(1)[:, None]
        distances[episodes[query_rows, None] == row_episodes] = np.finfo(np.float32).max
        return distances.argmin(axis=1), distances.min(axis=1)

    neighbors, distances = find_neighbors(_subsample(np.flatnonzero(candidates), _MAX_BOUNDARIES))
    max_distance = np.quantile(find_neighbors(_subsample(rows, _CONTROL_ROW_COUNT))[1], 0.95)
    return float((is_far_from_end[neighbors] & (distances <= max_distance)).mean())


def _get_sample_size(observations: Observations, max_size: int = 2000) -> int:
    value_count = sum(math.prod(store.shape[1:]) for store in observations.values())
    return min(max_size, max(100, _MAX_SAMPLE_VALUES // max(value_count, 1)))


def _subsample(values: np.ndarray, max_count: int) -> np.ndarray:
    """Return up to `max_count` of `values`, chosen at random so that they do not alias a period."""
    if len(values) <= max_count:
        return values
    return values[np.sort(np.random.default_rng(0).choice(len(values), max_count, replace=False))]


def _get_features(observations: Observations, indices: np.ndarray) -> np.ndarray:
    parts = [store[indices].reshape(len(indices), -1) for store in observations.values()]
    return np.concatenate(
        [part[:, :: 1 + part.shape[1] // _MAX_FEATURES] for part in parts], axis=1, dtype=np.float64
    )


def _compute_deltas(observations: Observations, indices: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the absolute change of each feature from each of `rows` to the next row."""
    current_indices, next_indices = indices[rows], indices[rows + 1]
    deltas = _get_features(observations, next_indices) - _get_features(observations, current_indices)
    return abs(deltas)
