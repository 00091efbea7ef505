"""Statistics over a few seeds. Resampling is seeded, so the same runs give the same results."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hybridrl.core.statistics import compute_t_quantile
from hybridrl.reports.metrics import Estimate

_RESAMPLE_COUNT = 2000
_PERMUTATION_COUNT = 10_000
_NORMAL_QUANTILE = 1.959964


def compute_interquartile_mean(values: np.ndarray) -> np.ndarray:
    """Return the mean along the last axis without the top and bottom quarters, rounded down to whole runs."""
    count = values.shape[-1]
    return np.sort(values)[..., count // 4 : count - count // 4].mean(axis=-1)


def estimate_interquartile_mean(values: Sequence[float] | np.ndarray) -> Estimate:
    """Return the interquartile mean, with a percentile bootstrap interval that is widened for few runs.

    The bootstrap treats the variance as known, so with three runs its interval covers only 75% of the time.
    Each side is therefore scaled by the ratio of Student's interval to the normal one.
    """
    values, count = np.asarray(values, float), len(values)
    value = float(compute_interquartile_mean(values))
    if count < 2:
        return Estimate(value, None, None)
    resampled = values[np.random.default_rng(0).integers(count, size=(_RESAMPLE_COUNT, count))]
    bounds = np.quantile(compute_interquartile_mean(resampled), [0.025, 0.975])
    scale = compute_t_quantile(0.975, count - 1) / _NORMAL_QUANTILE * math.sqrt(count / (count - 1))
    return Estimate(value, *(value + scale * (bounds - value)).tolist())


def compute_median_cost(costs: Sequence[float | None]) -> float | None:
    """Return the median, where None counts as infinite. It is None if at least half of `costs` are."""
    median = float(np.median([math.inf if cost is None else cost for cost in costs] or [math.inf]))
    return median if math.isfinite(median) else None


def is_significantly_lower(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether `first` ranks below `second`, by a two-sided permutation test at the 5% level.

    The test is distribution-free. With three values on each side it is never significant.
    """
    order = np.unique([*first, *second], axis=0, return_inverse=True)[1]
    ranks = np.sign(order[:, None] - order).sum(axis=1)
    permuted = np.random.default_rng(0).permuted(np.tile(ranks, (_PERMUTATION_COUNT, 1)), axis=1)
    return bool((permuted[:, : len(first)].sum(axis=1) <= ranks[: len(first)].sum()).mean() <= 0.025)
