"""The HTML report of a comparison."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from hybridrl.comparisons.ranking import rank_arms
from hybridrl.comparisons.results import Arm, Comparison
from hybridrl.comparisons.tables import build_tables, describe_tables, get_reported_metrics
from hybridrl.reports.charts import (
    COLORS,
    Bar,
    IntervalRow,
    ReferenceLine,
    Series,
    render_bar_chart,
    render_interval_chart,
    render_line_chart,
)
from hybridrl.reports.layout import (
    render_banner,
    render_collapsible,
    render_columns,
    render_document,
    render_list,
    render_note,
    render_section,
    render_table,
)
from hybridrl.reports.markup import Html, render_tag
from hybridrl.reports.metrics import DIFFERENCE, EPISODE_METRICS, RETURN, SUCCESS_RATE, Metric
from hybridrl.reports.number_format import format_count, format_duration, format_number

type _ColoredArms = list[tuple[Arm, str]]


def render_comparison(comparison: Comparison) -> str:
    arms = list(comparison.arms.values())
    colored_arms = list(zip(arms, itertools.cycle(COLORS)))
    failures = [f"{name}: {message}" for name, message in comparison.failures.items()]
    tables = [render_table(headings, rows) for headings, *rows in build_tables(comparison)]
    return render_document(
        f"Comparison on {comparison.env}",
        f"{format_count(len(arms), 'arm')}, with {format_count(len(arms[0].runs), 'seed')} each",
        [
            render_banner(ranking.headline, ranking.sentence, color="green" if ranking.is_clear else "grey")
            for ranking in rank_arms(comparison)
        ],
        render_section("Failed runs", render_list(failures)) if failures else None,
        render_section("Results", tables, render_note(" ".join(describe_tables(comparison)))),
        _render_final_metrics(comparison, colored_arms),
        _render_costs_to_target(colored_arms) if comparison.has_target else None,
        _render_curves(colored_arms, _get_references(comparison, RETURN)),
        render_section("Warnings", render_list(comparison.problems)) if comparison.problems else None,
        render_section("Details", _render_runs(comparison), _render_settings(arms)),
    )


def _get_references(comparison: Comparison, metric: Metric) -> list[ReferenceLine]:
    key = {RETURN: "target_return", SUCCESS_RATE: "target_success_rate"}.get(metric, "")
    targets = {target for arm in comparison.arms.values() if (target := arm.settings.get(key)) is not None}
    references = [ReferenceLine("Target", target) for target in sorted(targets)]
    if baseline := comparison.estimate_baseline(metric):
        references.append(ReferenceLine("Baseline", baseline.value))
    if metric is RETURN:
        means = comparison.log_returns.items()
        references += [ReferenceLine(f"Mean of the log {name}".strip(), mean) for name, mean in means]
    return references


def _render_final_metrics(comparison: Comparison, colored_arms: _ColoredArms) -> Html:
    charts = [
        [
            render_tag("h3", metric.label),
            render_interval_chart(
                [IntervalRow(arm.name, arm.estimate_metric(metric), color) for arm, color in colored_arms],
                metric,
                _get_references(comparison, metric),
            ),
        ]
        for metric in get_reported_metrics(comparison, *EPISODE_METRICS)
    ]
    note = render_note(
        "The interquartile mean of the finished runs' results, with a 95% bootstrap interval over seeds. "
        "The interval is widened for few seeds, so it may include impossible values."
    )
    return render_section("Final evaluation", charts, note)


def _render_costs_to_target(colored_arms: _ColoredArms) -> Html:
    def render_chart(heading: str, attribute: str, format_value: Callable[[Any], str]) -> Html:
        bars = [
            Bar(arm.name, value, "not reached" if value is None else format_value(value), color)
            for arm, color in colored_arms
            for value in [getattr(arm, attribute)]
        ]
        return render_section(heading, render_bar_chart(bars))

    return render_section(
        "Reaching the target",
        render_chart("Total simulator steps", "total_steps_to_target", format_number),
        render_columns(
            render_chart("Online steps", "steps_to_target", format_number),
            render_chart("Time", "seconds_to_target", format_duration),
        ),
        render_note(
            "Medians over all runs. A run that failed or missed the target counts as infinite, so an arm in "
            "which half did has no median. Time includes evaluation."
        ),
    )


def _render_curves(colored_arms: _ColoredArms, references: list[ReferenceLine]) -> Html:
    def render_chart(x_key: str, x_label: str, size: str) -> Html:
        max_x = max(
            (run.evaluations[-1][x_key] for arm, _ in colored_arms for run in arm.finished), default=0
        )
        series = [_build_series(arm, color, x_key, max_x) for arm, color in colored_arms if arm.finished]
        return render_line_chart(series, x_label, "Return", references=references, size=size)

    return render_section(
        "Learning curves",
        render_chart("online_steps", "Online steps", "large"),
        render_chart("seconds", "Seconds", "medium"),
        render_note(
            "Interquartile means of the evaluations during training, which are short. A run that has stopped "
            "keeps its last value. A band is the 95% interval, clipped to the range of the runs."
        ),
    )


def _build_series(arm: Arm, color: str, x_key: str, max_x: float) -> Series:
    x, value, low, high, returns = arm.curve(x_key)
    columns = [value, np.maximum(low, returns.min(axis=0)), np.minimum(high, returns.max(axis=0))]
    if x[-1] < max_x:
        x, columns = np.append(x, max_x), [np.append(column, column[-1]) for column in columns]
    ys, lows, highs = (column.tolist() for column in columns)
    return Series(arm.name, x.tolist(), ys, lows, highs, color)


def _render_runs(comparison: Comparison) -> Html:
    metrics = get_reported_metrics(comparison, *EPISODE_METRICS, DIFFERENCE)
    rows = [
        [
            arm.name,
            run.seed,
            "failed" if run.failure else run.summary.get("verdict", "").replace("_", " "),
            *(metric.format_estimate(metric.get_estimate(run.summary), "") for metric in metrics),
            *(format_number(run.summary.get(f"{use}_steps")) for use in ("total", "online", "evaluation")),
            format_duration(run.summary.get("seconds")),
        ]
        for arm in comparison.arms.values()
        for run in arm.runs
    ]
    headings = [
        "Arm",
        "Seed",
        "Verdict",
        *(metric.label for metric in metrics),
        "Total steps",
        "Online steps",
        "Evaluation steps",
        "Time",
    ]
    return render_collapsible("Every run", render_table(headings, rows))


def _render_settings(arms: list[Arm]) -> Html:
    keys = dict.fromkeys(key for arm in arms for key in arm.settings)
    rows = [[key, *(arm.settings.get(key) for arm in arms)] for key in keys]
    rows = [[None if cell is None else str(cell) for cell in row] for row in rows]
    return render_collapsible("Settings", render_table(["Setting", *(arm.name for arm in arms)], rows))
