"""The result keys of an evaluation: each metric's mean and interval, and the comparison with a baseline."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hybridrl.envs.runners.episode_tracker import EpisodeResults
from hybridrl.runs.evaluation.confidence import (
    ERROR_RATE,
    TEST_ERROR_RATE,
    compute_fixed_interval,
    compute_sequential_interval,
    compute_student_interval,
)

type Ranges = Mapping[str, tuple[float, float]]  # The lowest and highest value of each episode metric.

_MEAN_KEYS = {
    "return": "return_mean",
    "success": "success_rate",
    "cost": "cost_mean",
    "violation": "violation_rate",
}


def extend_ranges(ranges: Ranges, metrics: Mapping[str, np.ndarray | Sequence[float]]) -> Ranges:
    """Return `ranges` widened to include the values of `metrics`."""
    extended = dict(ranges)
    for name, values in metrics.items():
        if len(values):
            points = np.concatenate([values, ranges.get(name, ())])
            extended[name] = float(points.min()), float(points.max())
    return extended


def get_bounds(ranges: Ranges, name: str) -> tuple[float, float]:
    """Return the range that episodes are assumed to stay in, which includes the observed one.

    A failed episode may earn nothing. Where returns are negative, it may cost twice what the best one did.
    """
    if name == "success":
        return 0.0, 1.0
    low, high = ranges[name]
    return min(low, high - abs(high)), high


def summarize_episodes(
    episodes: EpisodeResults,
    ranges: Ranges | None = None,
    test_number: int = 0,
    baseline: EpisodeResults | None = None,
    confirmed: Mapping[str, float] | None = None,
) -> dict[str, Any]:
    """Return the result keys of an evaluation. Those that do not apply are None.

    Args:
        episodes: The policy's episodes.
        ranges: The ranges of any other episodes on the same task.
        test_number: The position of the sequential test that ran `episodes`, or 0 if their number was fixed.
        baseline: The baseline's episodes, on the same seeds. There may be fewer.
        confirmed: The targets that the test confirmed, by metric.
    """
    count, baseline = len(episodes), baseline or EpisodeResults()
    ranges = extend_ranges(ranges or {}, episodes.get_metrics())
    differences = episodes.returns[: len(baseline)] - baseline.returns
    max_difference = float(np.abs(differences).max(initial=0))
    return {
        **_summarize_metrics(episodes, ranges, test_number, confirmed or {}),
        "return_std": float(episodes.returns.std(ddof=1)) if count > 1 else None,
        "episodes": count,
        "return_floor": get_bounds(ranges, "return")[0] if count else None,
        "undetected_failure_rate": 1 - ERROR_RATE ** (1 / count) if count else None,
        **{
            f"baseline_{key}": value
            for key, value in _summarize_metrics(baseline, {}, test_number, {}).items()
        },
        "baseline_episodes": len(baseline) or None,
        "difference_mean": float(differences.mean()) if len(differences) else None,
        "difference_ci": _compute_interval(differences, (-max_difference, max_difference), test_number),
    }


def summarize_preliminary(episodes: EpisodeResults) -> dict[str, Any]:
    """Return the keys of a row of metrics. Its Student intervals describe the few episodes, and no more."""
    summary: dict[str, Any] = {"episodes": len(episodes)}
    for name, values in episodes.get_metrics().items():
        interval = compute_student_interval(values)
        if interval and name in ("success", "violation"):
            interval = np.clip(interval, 0, 1).tolist()
        summary |= {_MEAN_KEYS[name]: float(values.mean()), f"{name}_ci": interval}
    return summary


def _summarize_metrics(
    episodes: EpisodeResults, ranges: Ranges, test_number: int, confirmed: Mapping[str, float]
) -> dict[str, Any]:
    metrics = episodes.get_metrics() if episodes else {}
    ranges = extend_ranges(ranges, metrics)
    summary: dict[str, Any] = {}
    for name, mean_key in _MEAN_KEYS.items():
        summary[mean_key] = float(metrics[name].mean()) if name in metrics else None
        summary[f"{name}_ci"] = None
        if name in metrics:
            summary[f"{name}_ci"] = _compute_interval(
                metrics[name], get_bounds(ranges, name), test_number, confirmed.get(name)
            )
    return summary


def _compute_interval(
    values: np.ndarray, bounds: tuple[float, float], test_number: int, confirmed_target: float | None = None
) -> list[float] | None:
    if len(values) < 2:
        return None
    if not test_number:
        return compute_fixed_interval(values, *bounds)
    if confirmed_target is None:
        return compute_sequential_interval(values, *bounds, test_number)
    # The test's conclusion and this interval share the error rate.
    lower, upper = compute_sequential_interval(values, *bounds, test_number, ERROR_RATE - TEST_ERROR_RATE)
    return [max(lower, confirmed_target), upper]
