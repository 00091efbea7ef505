"""The episode metrics and step counts in a summary, a row of metrics.jsonl or the result of `evaluate`."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from hybridrl.reports.number_format import (
    MISSING,
    format_interval,
    format_number,
    format_percent,
    to_finite,
    to_interval,
)

Record = Mapping[str, Any]


class Estimate(NamedTuple):
    """A point estimate with its 95% interval, which a single sample lacks."""

    value: float
    low: float | None
    high: float | None

    @property
    def has_width(self) -> bool:
        """Whether there is an interval, and it is wider than the rounding error of float32 rewards."""
        return not (self.low is None or self.high is None or math.isclose(self.low, self.high, rel_tol=1e-6))


class Metric(NamedTuple):
    """A quantity that is measured over episodes, and the keys under which a record stores it."""

    label: str
    key: str
    interval_key: str
    is_rate: bool = False

    def get_estimate(self, record: Record, prefix: str = "") -> Estimate | None:
        """Return None if `record` lacks the metric. `prefix` is "baseline_" for the baseline's value."""
        if (value := to_finite(record.get(prefix + self.key))) is None:
            return None
        return Estimate(value, *(to_interval(record.get(prefix + self.interval_key)) or (None, None)))

    def format_value(self, estimate: Estimate | None) -> str:
        if estimate is None:
            return MISSING
        return format_percent(estimate.value) if self.is_rate else format_number(estimate.value)

    def format_interval(self, estimate: Estimate | None) -> str:
        if estimate is None or estimate.low is None or estimate.high is None:
            return MISSING
        if self.is_rate:
            return f"{format_percent(estimate.low)} to {format_percent(estimate.high)}"
        return format_interval(estimate.low, estimate.high)

    def format_estimate(self, estimate: Estimate | None, interval_label: str = "95% interval ") -> str:
        """Format the value, followed by its interval in parentheses if that has any width."""
        if estimate is None or not estimate.has_width:
            return self.format_value(estimate)
        return f"{self.format_value(estimate)} ({interval_label}{self.format_interval(estimate)})"


RETURN = Metric("Return", "return_mean", "return_ci")
SUCCESS_RATE = Metric("Success rate", "success_rate", "success_ci", is_rate=True)
COST = Metric("Cost", "cost_mean", "cost_ci")
VIOLATION_RATE = Metric("Violation rate", "violation_rate", "violation_ci", is_rate=True)
DIFFERENCE = Metric("Return minus baseline", "difference_mean", "difference_ci")
INFO_METRICS = (SUCCESS_RATE, COST, VIOLATION_RATE)  # Computed from the environment's `info`.
EPISODE_METRICS = (RETURN, *INFO_METRICS)

STEP_KEYS = {"online": "online_steps", "evaluation": "evaluation_steps", "repeated": "repeated_steps"}


def get_total_steps(record: Record) -> int | None:
    """Return the count of all simulator steps. Records from before 0.5.0 store only its parts."""
    if (total := to_finite(record.get("total_steps"))) is not None:
        return int(total)
    parts = [steps for key in STEP_KEYS.values() if (steps := to_finite(record.get(key))) is not None]
    return int(sum(parts)) if parts else None
