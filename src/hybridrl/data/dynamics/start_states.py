"""Comparison of a dataset's start states with the simulator's, which needs no overlap between the two."""

import numpy as np

from hybridrl.data.dynamics.samples import Sample, get_leaves, list_feature_names

_MIN_START_COUNT = 8


def compare_start_states(logged: Sample, simulated: Sample) -> str | None:
    """Return a message if an entry of the start states has a range or a spread far from the simulator's."""
    first, second = (
        sample.states[(sample.steps == 0) & (sample.next_observation_indices >= 0)]
        for sample in (logged, simulated)
    )
    if min(len(first), len(second)) < _MIN_START_COUNT:
        return None
    # An entry with repeated values is discrete or constant, and a small sample misestimates its range.
    is_continuous = np.array([2 * len(set(column)) > len(column) for column in second.T], bool)
    gaps = np.maximum(first.min(axis=0) - second.max(axis=0), second.min(axis=0) - first.max(axis=0))
    spans = np.ptp(first, axis=0), np.ptp(second, axis=0)
    tolerances = 0.1 * simulated.states.std(axis=0) + 0.01 * abs(second).max(axis=0) + 1e-3
    differs = (gaps > (spans[0] + spans[1]) / 2 + tolerances) | (
        is_continuous & (spans[0] > 20 * spans[1] + tolerances)
    )
    if not differs.any():
        return None
    entry = differs.argmax()
    return (
        "The dataset's start states differ from the environment's: "
        f"{list_feature_names(logged.spaces)[entry]} "
        f"spans {first[:, entry].min():.4g} to {first[:, entry].max():.4g} in the dataset, and "
        f"{second[:, entry].min():.4g} to {second[:, entry].max():.4g} in the environment."
    )


def compute_outside_fraction(sample: Sample) -> float:
    """Return the fraction of start states that are outside their space by over a tenth of its width."""
    if len(rows := np.flatnonzero(sample.steps == 0)) < _MIN_START_COUNT:
        return 0.0
    sample = sample.take(rows)
    is_outside = np.zeros(len(sample), bool)
    for leaf in get_leaves(sample.spaces):
        values = sample.observations[leaf.name][sample.observation_indices]
        low, high = leaf.bounds[0][: values.shape[1]], leaf.bounds[1][: values.shape[1]]
        margins = 0.1 * (high - low)
        is_outside |= ((values < low - margins) | (values > high + margins)).any(axis=1)
    return float(is_outside.mean())


def starts_one_step_late(logged: Sample, simulated: Sample) -> bool:
    """Whether the dataset's start states are clearly nearer to the simulator's states after one step."""
    starts, own_rows = logged.states[logged.steps == 0], simulated.steps == 0
    if min(len(starts), own_rows.sum()) < _MIN_START_COUNT or not logged.observations:
        return False
    quantiles, *candidates = (
        np.quantile(states, [0.1, 0.3, 0.7, 0.9], axis=0)
        for states in (starts, simulated.states[own_rows], simulated.next_states[own_rows])
    )
    scales = np.ptp([quantiles, *candidates], axis=(0, 1)) + 1e-9
    at_reset, after_step = (np.square((quantiles - candidate) / scales).sum() for candidate in candidates)
    return bool(after_step < at_reset / 2)
