"""The result of a comparison: each arm's runs, estimates and learning curve."""

import functools
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from hybridrl.comparisons.directory import is_finished, read_json
from hybridrl.comparisons.statistics import compute_median_cost, estimate_interquartile_mean
from hybridrl.reports.metrics import RETURN, Estimate, Metric, get_total_steps
from hybridrl.runs.storage.report_file import read_metrics

_MAX_CURVE_POINTS = 100


@dataclass(frozen=True)
class RunResult:
    """One run of an arm.

    Args:
        seed: The run's seed.
        folder: The run directory.
        summary: The content of summary.json. It is empty if the run failed.
        metrics: The rows of metrics.jsonl.
        failure: The error message, or None if the run finished.
    """

    seed: int
    folder: Path
    summary: dict[str, Any] = field(repr=False)
    metrics: list[dict[str, Any]] = field(repr=False)
    failure: str | None = None

    @classmethod
    def read(cls, seed: int, folder: Path, failure: str | None) -> Self:
        if not is_finished(folder):
            return cls(seed, folder, {}, [], failure or "It wrote no summary.")
        summary, metrics = read_json(folder / "summary.json"), read_metrics(folder / "metrics.jsonl")
        if summary["return_mean"] is None:
            failure = "evaluation_steps or total_steps left no room for an evaluation episode."
            return cls(seed, folder, {}, metrics, failure)
        summary, *metrics = (row | {"total_steps": get_total_steps(row)} for row in (summary, *metrics))
        return cls(seed, folder, summary, metrics)

    @property
    def evaluations(self) -> list[dict[str, Any]]:
        """The rows of `metrics` that have a return, or else the summary alone."""
        return [row for row in self.metrics if row.get("return_mean") is not None] or [self.summary]

    @property
    def problems(self) -> list[str]:
        problems = self.summary["problems"]
        if "verdict" in self.summary:
            return problems
        return [
            *problems,
            "Runs from before 0.5.0 were reused. Their evaluation differs in cost and error rate.",
        ]

    def get_cost_to_target(self, key: str) -> float | None:
        """Return the `total_steps`, `online_steps` or `seconds` to confirm the target, or None on a miss."""
        if not self.summary.get("reached_target"):
            return None
        return (self.evaluations[-1] if key == "seconds" else self.summary)[key]


class Curve(NamedTuple):
    """The interquartile mean return with its 95% interval. `returns` has a row per finished run."""

    x: np.ndarray
    value: np.ndarray
    low: np.ndarray
    high: np.ndarray
    returns: np.ndarray


@dataclass(frozen=True)
class Arm:
    """The runs of one algorithm, dataset and combination of settings.

    Args:
        name: The algorithm, followed by the varied settings and the dataset's name.
        algo: The algorithm's name.
        log: The dataset's name: None if the arm read none, and "" for a comparison's only dataset.
        varied: The arm's value of each setting in `vary`.
        settings: Every setting, resolved.
        runs: One result per seed.
    """

    name: str
    algo: str
    log: str | None
    varied: dict[str, Any]
    settings: dict[str, Any] = field(repr=False)
    runs: list[RunResult] = field(repr=False)

    @property
    def kind(self) -> str:
        """The arm's data sources: "online", "offline" or "hybrid"."""
        return "online" if self.log is None else "hybrid" if self.settings["steps"] else "offline"

    @property
    def finished(self) -> list[RunResult]:
        return [run for run in self.runs if run.failure is None]

    @property
    def returns(self) -> list[float]:
        """The mean return of each finished run."""
        return [run.summary["return_mean"] for run in self.finished]

    @functools.cached_property
    def score(self) -> Estimate | None:
        return self.estimate_metric(RETURN)

    @property
    def reached(self) -> int:
        return sum(bool(run.summary.get("reached_target")) for run in self.runs)

    @property
    def total_steps_to_target(self) -> float | None:
        """The median of all simulator steps. A run that failed or missed the target counts as infinite."""
        return self._compute_median_to_target("total_steps")

    @property
    def steps_to_target(self) -> float | None:
        """As `total_steps_to_target`, for online steps."""
        return self._compute_median_to_target("online_steps")

    @property
    def seconds_to_target(self) -> float | None:
        return self._compute_median_to_target("seconds")

    def estimate_metric(self, metric: Metric) -> Estimate | None:
        """Return the interquartile mean over the runs that report `metric`, or None if none does."""
        return _estimate_over_seeds(self.runs, metric)

    def curve(self, against: str = "online_steps", at: Any = None) -> Curve:
        """Return the learning curve. Each run contributes its latest evaluation, also after it has stopped.

        Args:
            against: The x axis: "online_steps", "total_steps" or "seconds".
            at: The x values. The default is the evaluations, from where every run has one. The curve is
                NaN before that.
        """
        run_curves = [
            np.array([[row[against], row["return_mean"]] for row in run.evaluations]).T
            for run in self.finished
        ]
        x = _select_common_points([xs for xs, _ in run_curves]) if at is None else np.asarray(at, float)
        returns = np.array([np.append(np.nan, ys)[np.searchsorted(xs, x, "right")] for xs, ys in run_curves])
        points = np.full((len(x), 3), np.nan)
        for index, column in enumerate(returns.T):
            if not np.isnan(column).any():
                points[index] = np.array(estimate_interquartile_mean(column), float)
        return Curve(x, points[:, 0], points[:, 1], points[:, 2], returns.reshape(len(run_curves), len(x)))

    def _compute_median_to_target(self, key: str) -> float | None:
        return compute_median_cost([run.get_cost_to_target(key) for run in self.runs])


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. Index it by an arm's name.

    Args:
        env: The environment's name.
        arms: The arms by name.
        log_returns: The mean return of each dataset, or None if it is unknown or not comparable.
        problems: The warnings of the datasets and the runs.
        folder: The comparison directory.
    """

    env: str
    arms: dict[str, Arm]
    log_returns: dict[str, float | None]
    problems: list[str]
    folder: Path

    def __getitem__(self, name: str) -> Arm:
        return self.arms[name]

    @property
    def has_target(self) -> bool:
        keys = ("target_return", "target_success_rate")
        return any(arm.settings.get(key) is not None for arm in self.arms.values() for key in keys)

    @property
    def failures(self) -> dict[str, str]:
        """The error message of each failed run, by "ARM, seed N"."""
        runs = [(arm, run) for arm in self.arms.values() for run in arm.runs]
        return {f"{arm.name}, seed {run.seed}": run.failure for arm, run in runs if run.failure is not None}

    def estimate_baseline(self, metric: Metric) -> Estimate | None:
        """Return the baseline's interquartile mean of `metric`, or None if there is no baseline."""
        return _estimate_over_seeds(
            [run for arm in self.arms.values() for run in arm.runs], metric, "baseline_"
        )


def _estimate_over_seeds(runs: list[RunResult], metric: Metric, prefix: str = "") -> Estimate | None:
    """Runs that share a seed are not independent, so they are averaged into one sample."""
    values_by_seed = defaultdict(list)
    for run in runs:
        if run_estimate := metric.get_estimate(run.summary, prefix):
            values_by_seed[run.seed].append(run_estimate.value)
    if not values_by_seed:
        return None
    value, low, high = estimate_interquartile_mean(
        [float(np.mean(values)) for values in values_by_seed.values()]
    )
    if metric.is_rate and low is not None and high is not None:
        low, high = max(low, 0.0), min(high, 1.0)
    return Estimate(value, low, high)


def _select_common_points(run_xs: list[np.ndarray]) -> np.ndarray:
    if not run_xs:
        return np.empty(0)
    points = np.unique(np.concatenate(run_xs))
    points = points[points >= max(xs[0] for xs in run_xs)]
    bins = np.ceil(_MAX_CURVE_POINTS * points / (points[-1] or 1))
    return points[np.append(bins[1:] != bins[:-1], True)]  # The last point of each bin.
