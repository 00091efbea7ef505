"""Format a comparison as text for a terminal, as CSV and as JSON values."""

import csv
import io
from typing import Any

from hybridrl.comparisons.ranking import rank_arms
from hybridrl.comparisons.results import Arm, Comparison, RunResult
from hybridrl.comparisons.statistics import compute_median_cost
from hybridrl.reports.metrics import DIFFERENCE, EPISODE_METRICS, INFO_METRICS, RETURN, Estimate, Metric
from hybridrl.reports.number_format import MISSING, format_duration, format_number, format_percent, to_finite

type Table = list[list[str]]  # The first row contains the headings.

_RUN_KEYS = ("return_mean", "online_steps", "evaluation_steps", "seconds", "reached_target")
_METRICS = (*EPISODE_METRICS, DIFFERENCE)
# These follow the columns of earlier releases, so that those keep their positions in the CSV file.
_RESULT_KEYS = (
    "total_steps",
    "verdict",
    "undetected_failure_rate",
    "baseline_return_mean",
    *(key for metric in _METRICS for key in (metric.key, metric.interval_key)),
)


def build_tables(comparison: Comparison) -> list[Table]:
    """Return the table of returns and steps, then those of the baseline and of `info`, if they apply."""
    arms = comparison.arms.values()
    headings = ["Arm", "Learns", "Runs", "Return", "95% interval", *["Reached"] * comparison.has_target]
    overview = [[*headings, "Total steps", "Online steps", "Time"]]
    for arm in arms:
        failed_count = len(arm.runs) - len(arm.finished)
        runs = f"{len(arm.finished)} + {failed_count} failed" if failed_count else str(len(arm.runs))
        score = [RETURN.format_value(arm.score), RETURN.format_interval(arm.score)]
        overview.append([arm.name, arm.kind, runs, *score, *_format_costs(arm, comparison.has_target)])
    tables = [overview]
    if baseline := comparison.estimate_baseline(RETURN):
        row = ["Baseline", MISSING, MISSING, RETURN.format_value(baseline), RETURN.format_interval(baseline)]
        overview.append(row + [MISSING] * (len(overview[0]) - len(row)))
        tables.append([["Arm", DIFFERENCE.label, "Runs better than baseline"]])
        for arm in arms:
            better_count = sum(run.summary.get("verdict") == "better" for run in arm.runs)
            difference = DIFFERENCE.format_estimate(arm.estimate_metric(DIFFERENCE), "")
            tables[-1].append([arm.name, difference, f"{better_count} of {len(arm.runs)}"])
    if metrics := get_reported_metrics(comparison, *INFO_METRICS):
        estimators = [(arm.name, arm.estimate_metric) for arm in arms]
        estimators += [("Baseline", comparison.estimate_baseline)] if baseline else []
        rows = [
            [name, *(metric.format_estimate(estimate(metric), "") for metric in metrics)]
            for name, estimate in estimators
        ]
        tables.append([["Arm", *(metric.label for metric in metrics)], *rows])
    return tables


def get_reported_metrics(comparison: Comparison, *metrics: Metric) -> list[Metric]:
    """Return those of `metrics` that at least one run reports."""
    summaries = [run.summary for arm in comparison.arms.values() for run in arm.runs]
    return [metric for metric in metrics if any(map(metric.get_estimate, summaries))]


def describe_tables(comparison: Comparison) -> list[str]:
    """Return the sentences that explain the tables."""
    sentences = [
        "Results are interquartile means of the finished runs, with 95% intervals over seeds.",
        f"Steps and time{' to the target' * comparison.has_target} are medians.",
        "Total steps include evaluation.",
    ]
    runs = [run for arm in comparison.arms.values() for run in arm.runs]
    if rate := max(run.summary.get("undetected_failure_rate") or 0 for run in runs):
        sentences.append(
            f"A run could have missed a failure that occurs in up to {format_percent(rate)} of episodes."
        )
    return sentences


def format_text(comparison: Comparison) -> str:
    lines = []
    for table in build_tables(comparison):
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines += [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:], strict=True)])
            for row in table
        ]
        lines.append("")
    lines += describe_tables(comparison)
    for name, mean in comparison.log_returns.items():
        if mean is not None:
            lines.append(f"The episodes of {f'the log {name}'.strip()} average {format_number(mean)}.")
    lines += [f"{ranking.headline}. {ranking.sentence}" for ranking in rank_arms(comparison)]
    return "\n".join("".join(char if char.isprintable() else "?" for char in line) for line in lines)


def format_csv(comparison: Comparison) -> str:
    """Return one row per run. An interval becomes the two columns KEY_low and KEY_high."""
    varied_keys = sorted({key for arm in comparison.arms.values() for key in arm.varied})
    rows = []
    for arm in comparison.arms.values():
        for run in arm.runs:
            row = {"arm": arm.name, "algo": arm.algo, "log": arm.log}
            row |= {f"varied.{key}": arm.varied.get(key) for key in varied_keys}
            for key, value in _build_run_record(run, comparison).items():
                if key.endswith("_ci"):
                    row[f"{key}_low"], row[f"{key}_high"] = value or (None, None)
                else:
                    row[key] = value
            rows.append(row)
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(
        [list(rows[0]), *(map(_escape_formula, row.values()) for row in rows)]
    )
    return text.getvalue()


def build_json_record(comparison: Comparison) -> dict[str, Any]:
    baseline = {metric: comparison.estimate_baseline(metric) for metric in EPISODE_METRICS}
    return {
        "env": comparison.env,
        "log_returns": comparison.log_returns,
        "baseline": _build_estimate_record(baseline) if baseline[RETURN] else None,
        "verdicts": [ranking._asdict() for ranking in rank_arms(comparison)],
        "failures": comparison.failures,
        "problems": comparison.problems,
        "arms": [_build_arm_record(arm, comparison) for arm in comparison.arms.values()],
    }


def _build_arm_record(arm: Arm, comparison: Comparison) -> dict[str, Any]:
    curve = arm.curve()
    columns = {"online_steps": curve.x, "return_iqm": curve.value, "low": curve.low, "high": curve.high}
    cost_keys = ("reached", "total_steps_to_target", "steps_to_target", "seconds_to_target")
    return {
        **{key: getattr(arm, key) for key in ("name", "algo", "kind", "log", "varied", "settings")},
        **_build_estimate_record({metric: arm.estimate_metric(metric) for metric in _METRICS}),
        **{key: getattr(arm, key) for key in cost_keys},
        "runs": [_build_run_record(run, comparison) for run in arm.runs],
        "curve": {name: list(map(to_finite, values.tolist())) for name, values in columns.items()},
    }


def _build_estimate_record(estimates: dict[Metric, Estimate | None]) -> dict[str, Any]:
    """Return NAME_iqm and NAME_ci for each metric."""
    record: dict[str, Any] = {}
    for metric, estimate in estimates.items():
        value, low, high = estimate or (None, None, None)
        record[metric.interval_key.removesuffix("ci") + "iqm"] = value
        record[metric.interval_key] = None if low is None else [low, high]
    return record


def _build_run_record(run: RunResult, comparison: Comparison) -> dict[str, Any]:
    return {
        "seed": run.seed,
        **{key: run.summary.get(key) for key in _RUN_KEYS},
        "steps_to_target": run.get_cost_to_target("online_steps"),
        "seconds_to_target": run.get_cost_to_target("seconds"),
        "failure": run.failure,
        "folder": run.folder.relative_to(comparison.folder).as_posix(),
        **{key: run.summary.get(key) for key in _RESULT_KEYS},
    }


def _escape_formula(cell: Any) -> Any:
    """A spreadsheet evaluates text that starts like a formula, even if it is quoted."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell


def _format_costs(arm: Arm, has_target: bool) -> list[str]:
    total_steps, online_steps, seconds = (
        compute_median_cost(
            [run.get_cost_to_target(key) for run in arm.runs]
            if has_target
            else [run.summary[key] for run in arm.finished]
        )
        for key in ("total_steps", "online_steps", "seconds")
    )
    reached = [f"{arm.reached} of {len(arm.runs)}"] * has_target
    return [*reached, format_number(total_steps), format_number(online_steps), format_duration(seconds)]
