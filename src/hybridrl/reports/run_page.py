"""The HTML report of one run. A section is omitted if the run recorded nothing for it."""

import json
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hybridrl.core.credentials import redact
from hybridrl.core.env_arguments import decode_arguments, encode_arguments, find_omitted_arguments
from hybridrl.reports.charts import (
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
    render_definitions,
    render_document,
    render_list,
    render_note,
    render_section,
    render_table,
)
from hybridrl.reports.markup import Html, render_tag
from hybridrl.reports.metrics import (
    EPISODE_METRICS,
    INFO_METRICS,
    RETURN,
    STEP_KEYS,
    SUCCESS_RATE,
    Metric,
    Record,
    get_total_steps,
)
from hybridrl.reports.number_format import (
    MISSING,
    format_count,
    format_duration,
    format_number,
    format_percent,
    to_finite,
)
from hybridrl.reports.significance import compute_verdict, estimate_offline_return

_POLICY_COLOR, _OFFLINE_COLOR, _BASELINE_COLOR = "blue", "orange", "purple"
_OUTCOME_COLORS = {"better": "green", "worse": "red", "inconclusive": "gold"}
_BELLMAN_ERRORS = {
    "bellman_error_offline": ("On the log", _OFFLINE_COLOR),
    "bellman_error_online": ("On online steps", _POLICY_COLOR),
}
_PREDICTIONS = {"predicted_return": ("Predicted", "pink"), "realised_return": ("Realised", _POLICY_COLOR)}
_COUNTER_KEYS = {
    *STEP_KEYS.values(),
    "total_steps",
    "seconds",
    "rounds",
    "updates",
    "episodes",
    "training_episodes",
}
_PLOTTED_KEYS = {
    "training_return_mean",
    *(metric.key for metric in EPISODE_METRICS),
    *_PREDICTIONS,
    *_BELLMAN_ERRORS,
}
_MAX_OTHER_CHARTS = 12
_MAX_TABLE_ROWS = 100


class _MetricsTable:
    """The rows of metrics.jsonl. The x axis is the first of online steps and updates that varies."""

    def __init__(self, rows: Sequence[Record]):
        self.rows = rows
        self.x_label, self.xs = "Evaluation", list[Any](range(1, len(rows) + 1))
        for key, label in (("online_steps", "Online steps"), ("updates", "Updates")):
            if len({*self.get_values(key), 0}) > 1:
                self.x_label, self.xs = label, [row.get(key) for row in rows]
                break

    def get_values(self, *keys: str) -> list[float]:
        return [value for key in keys for row in self.rows if (value := to_finite(row.get(key))) is not None]

    def get_series(self, metric: Metric, label: str, color: str) -> Series:
        """Return a line through the rows that have `metric`."""
        estimates = zip(self.xs, map(metric.get_estimate, self.rows), strict=True)
        points = [(x, *estimate) for x, estimate in estimates if estimate]
        xs, ys, lows, highs = zip(*points, strict=True) if points else [()] * 4
        return Series(label, xs, ys, lows, highs, color)

    def render_chart(
        self,
        styles: Mapping[str, tuple[str, str]],
        y_label: str,
        allow_log: bool = False,
        size: str = "medium",
    ) -> Html | None:
        """Plot the keys of `styles`, which maps each to a label and a color. One row is shown as numbers."""
        if len(self.rows) == 1:
            numbers = {
                styles[key][0]: format_number(self.rows[0][key]) for key in styles if self.get_values(key)
            }
            return render_definitions(numbers, large=True)
        values = self.get_values(*styles)
        is_log = allow_log and 0 < 20 * min(values) < max(values)  # A logarithmic axis cannot show 0.
        series = [self.get_series(Metric(key, key, ""), *style) for key, style in styles.items()]
        return render_line_chart(
            series, self.x_label, y_label + ", log scale" * is_log, is_log=is_log, size=size
        )


def render_run(
    metadata: Record,
    metrics: Sequence[Record],
    summary: Record | None,
    directory: str,
    stop_record: Record | None = None,
) -> str:
    """Render the report of a run.

    Args:
        metadata: The content of run.json.
        metrics: The rows of metrics.jsonl.
        summary: The content of summary.json, or None if the run has not finished.
        directory: The run directory, as the resume command should show it.
        stop_record: The content of stopped.json, if it exists.
    """
    # Encoding removes any credential that an earlier release stored, and registers it for `redact`.
    env_args = encode_arguments(_to_record(metadata.get("env_args")))
    metadata = {**metadata, "env_args": env_args}
    table, settings, result = _MetricsTable(metrics), _to_record(metadata.get("settings")), summary or {}
    latest = summary or (metrics[-1] if metrics else {})
    merged = {**settings, **_to_record(metadata.get("data")), **result}
    return render_document(
        f"{merged.get('algo', 'A run')} on {metadata.get('env') or 'logs alone'}",
        f"{directory} · seed {merged.get('seed', MISSING)}",
        _render_verdict(
            settings, summary, latest, _render_resume_hint(metadata, summary, stop_record, directory)
        ),
        _render_problems(result.get("problems")),
        _render_info_metrics(result),
        _render_learning_curve(table, merged),
        render_columns(_render_bellman_errors(table), _render_predictions(table)),
        render_columns(_render_steps(latest), _render_time(result)),
        _render_other_metrics(table),
        render_columns(_render_coverage(_to_record(result.get("coverage"))), _render_data(metadata, result)),
        _render_evaluation_table(table),
        _render_record(
            "Environment arguments", {name: repr(value) for name, value in decode_arguments(env_args).items()}
        ),
        _render_record("Settings", settings),
        _render_record("Versions", metadata.get("versions")),
    )


def _render_verdict(
    settings: Record, summary: Record | None, latest: Record, resume_hint: list[Html]
) -> Html:
    verdict, result = compute_verdict(summary), summary or {}
    notes, rows = list(verdict.notes), _get_result_rows(RETURN, result)
    if rows and (offline := estimate_offline_return(result)):
        rows.append(IntervalRow(_label_sample("Log", result.get("log_episodes")), offline, _OFFLINE_COLOR))
        if settings.get("reward"):
            notes.append(
                "The run replaced its rewards. If the log's own differ from the environment's, "
                "the two returns are not comparable."
            )
    totals = {
        "Total simulator steps": format_number(get_total_steps(latest)),
        "Online steps": format_number(latest.get("online_steps")),
        "Evaluation steps": format_number(latest.get("evaluation_steps")),
        "Time": format_duration(latest.get("seconds")),
    }
    return render_banner(
        verdict.headline,
        verdict.detail,
        render_interval_chart(rows, RETURN) if rows else None,
        render_list(notes),
        resume_hint,
        render_definitions({label: text for label, text in totals.items() if text != MISSING}, large=True),
        color=_OUTCOME_COLORS.get(verdict.outcome, "grey"),
    )


def _get_result_rows(metric: Metric, summary: Record) -> list[IntervalRow]:
    rows = [
        IntervalRow(
            _label_sample("Policy", summary.get("episodes")), metric.get_estimate(summary), _POLICY_COLOR
        ),
        IntervalRow("Baseline", metric.get_estimate(summary, "baseline_"), _BASELINE_COLOR),
    ]
    return [row for row in rows if row.estimate]


def _label_sample(name: str, episode_count: Any) -> str:
    return f"{name}, {format_count(episode_count, 'episode')}" if episode_count else name


def _render_info_metrics(summary: Record) -> Html | None:
    charts = [
        [render_tag("h3", metric.label), render_interval_chart(rows, metric)]
        for metric in INFO_METRICS
        if (rows := _get_result_rows(metric, summary))
    ]
    note = render_note(
        "As the environment's info reports them. Cost is the mean sum over an episode, and the violation "
        "rate is the fraction of steps with a positive cost."
    )
    return render_section("Success and cost", charts, note) if charts else None


def _render_resume_hint(
    metadata: Record, summary: Record | None, stop_record: Record | None, directory: str
) -> list[Html]:
    if stop_record:
        steps = format_count(stop_record.get("online_steps"), "online step")
        reason = render_tag(
            "p", render_tag("b", f"It stopped after {steps}: "), redact(str(stop_record.get("reason")))
        )
        paragraphs = [reason, render_note("To resume:")]
    elif summary is None:
        paragraphs = [render_note("It is still running, or was killed. If it was killed, resume it with:")]
    else:
        return []
    return [*paragraphs, render_tag("pre", _format_resume_command(metadata, directory))]


def _format_resume_command(metadata: Record, directory: str) -> str:
    """A `module:name` from run.json is untrusted, so the command has a placeholder instead."""
    if metadata.get("driver", "simulator") != "simulator":
        return f"hybridrl.Agent.resume({directory!r})"
    settings = _to_record(metadata.get("settings"))
    required = ["env"] if metadata.get("env") not in (None, metadata.get("env_id")) else []
    required += [
        name
        for name in ("reward", "expert", "baseline")
        if settings.get(name) and not Path(str(settings[name])).is_absolute()
    ]
    flags = [word for name in required for word in (f"--{name}", f"YOUR_{name.upper()}")]
    for name in find_omitted_arguments(metadata["env_args"]):
        flags += ["--env-arg", f"{name}=..."]
    return shlex.join(
        ["hybridrl", "resume", f"./{directory}" if directory.startswith("-") else directory, *flags]
    )


def _render_problems(problems: Any) -> Html | None:
    if not problems or not isinstance(problems, list):
        return None
    return render_section(
        format_count(len(problems), "problem"), render_list([redact(str(problem)) for problem in problems])
    )


def _render_learning_curve(table: _MetricsTable, record: Record) -> Html | None:
    """`record` merges the run's settings, the offline dataset's statistics and the summary."""
    if not table.get_values(RETURN.key, "training_return_mean"):
        return None
    charts = [
        _render_curve(table, record, metric)
        for metric in EPISODE_METRICS
        if metric is RETURN or table.get_values(metric.key)
    ]
    if len(table.rows) == 1:
        updates = format_count(table.rows[0].get("updates"), "update")
        note = render_note(f"There is one evaluation, after {updates}, so there is no curve.")
        return render_section("Learning curve", note, charts)
    note = render_note(
        "An evaluation runs the current policy, often for few episodes, and a band is its 95% interval."
        + " Training episodes include exploration. Each point averages those since the previous one."
        * bool(table.get_values("training_return_mean"))
    )
    return render_section("Learning curve", charts[0], render_columns(*charts[1:], narrow=True), note)


def _render_curve(table: _MetricsTable, record: Record, metric: Metric) -> Html:
    references = [ReferenceLine("Baseline", record.get(f"baseline_{metric.key}"), _BASELINE_COLOR)]
    if metric is RETURN and estimate_offline_return(record):
        references.append(ReferenceLine("Log's mean", record["log_return_mean"], _OFFLINE_COLOR))
        references.append(ReferenceLine("Log's best episode", record.get("log_return_best"), _OFFLINE_COLOR))
    if target_key := {RETURN: "target_return", SUCCESS_RATE: "target_success_rate"}.get(metric):
        references.append(ReferenceLine("Target", record.get(target_key)))
    final = metric.get_estimate(record)
    if len(table.rows) == 1:
        evaluation = IntervalRow("Evaluation", metric.get_estimate(table.rows[0]), _POLICY_COLOR)
        return render_interval_chart(
            [evaluation, IntervalRow("Saved policy", final, "green")], metric, references
        )
    series = [table.get_series(metric, "Evaluations", _POLICY_COLOR)]
    if metric is RETURN:
        series.append(table.get_series(Metric("", "training_return_mean", ""), "Training episodes", "pink"))
    if final and table.x_label == "Online steps":
        xs = [record.get("policy_online_steps")]
        series.append(Series("Saved policy", xs, [final.value], [final.low], [final.high], "green"))
    elif final:  # The summary does not record the saved policy's update count.
        references.append(ReferenceLine("Saved policy", final.value, "green"))
    size = "large" if metric is RETURN else "small"
    return render_line_chart(
        series, table.x_label, metric.label, references=references, is_rate=metric.is_rate, size=size
    )


def _render_bellman_errors(table: _MetricsTable) -> Html | None:
    if not table.get_values(*_BELLMAN_ERRORS):
        return None
    return render_section(
        "Bellman errors",
        table.render_chart(_BELLMAN_ERRORS, "Mean square", allow_log=True),
        render_note(
            "The mean squared difference between the learner's values and their targets. Hybrid RL needs "
            "both to be small: on the log, to match its behavior, and online, to evaluate the current policy."
        ),
    )


def _render_predictions(table: _MetricsTable) -> Html | None:
    if not table.get_values("predicted_return"):
        return None
    return render_section(
        "Predicted and realised return",
        table.render_chart(_PREDICTIONS, "Return"),
        render_note(
            "The learner's value of each evaluation's initial states, and the return obtained from them, "
            "both under its discount. A prediction that stays higher indicates overestimation."
        ),
    )


def _render_time(summary: Record) -> Html | None:
    phases = {
        phase.capitalize(): value for phase, value in _to_record(summary.get("seconds_by_phase")).items()
    }
    return _render_breakdown("Time by phase", phases, format_duration)


def _render_steps(latest: Record) -> Html | None:
    evaluation_steps, final_steps = (
        to_finite(latest.get(key)) or 0 for key in ("evaluation_steps", "test_steps")
    )
    steps_by_use = {
        "Training": latest.get("online_steps"),
        "Evaluating the saved policy": latest.get("test_steps"),
        "Other evaluation": evaluation_steps - final_steps,
        "Repeated on resuming": latest.get("repeated_steps") or None,
    }
    return _render_breakdown("Simulator steps by use", steps_by_use, format_number)


def _render_breakdown(heading: str, parts: Record, format_value: Callable[[float], str]) -> Html | None:
    values = {label: value for label, value in parts.items() if to_finite(value) is not None and value >= 0}
    if not (total := sum(values.values())):
        return None
    bars = [
        Bar(label, value, f"{format_value(value)} · {format_percent(value / total)}")
        for label, value in values.items()
    ]
    return render_section(heading, render_bar_chart(bars, total))


def _render_other_metrics(table: _MetricsTable) -> Html | None:
    charts: list[Html | None] = []
    latest_values = {}
    for key in dict.fromkeys(key for row in table.rows for key in row):
        values = table.get_values(key)
        is_setting = key == "offline_share" and len(set(values[1:])) < 2  # It varies only under a schedule.
        if not values or is_setting or key in _COUNTER_KEYS | _PLOTTED_KEYS:
            continue
        if len(set(values)) > 1 and len(charts) < _MAX_OTHER_CHARTS:
            charts.append(table.render_chart({key: ("", "teal")}, key, allow_log=True, size="small"))
        else:
            latest_values[f"{key} (latest)"] = format_number(values[-1])
    if not charts and not latest_values:
        return None
    return render_section(
        "Other metrics", render_columns(*charts, narrow=True), render_definitions(latest_values)
    )


def _render_coverage(coverage: Record) -> Html | None:
    ratio, fraction = to_finite(coverage.get("ratio")), to_finite(coverage.get("covered_share"))
    if ratio is None or fraction is None:
        return None
    numbers = {"Steps covered": format_percent(fraction), "Coverage ratio": f"{format_number(ratio, 3)}×"}
    return render_section(
        "Coverage (an estimate)",
        render_definitions(numbers, large=True),
        render_note(
            "A step of the policy is covered if it is no more unusual than the log's own rows. The ratio is "
            "how many times less informative the log is about the policy's observations and actions than as "
            "many of the policy's own steps: 1 is full coverage. Both use features, and guarantee nothing."
        ),
    )


def _render_data(metadata: Record, summary: Record) -> Html | None:
    if "data" not in metadata:
        return None
    if not (data := _to_record(metadata["data"])):
        return render_section("Data", render_note("No log was given: this run learned online only."))
    sources = data.get("sources")
    fields = {
        "Sources": "\n".join(map(str, sources)) if isinstance(sources, list) else sources,
        "Transitions": format_number(data.get("transitions")),
        "Whole episodes": format_number(summary.get("log_episodes")),
        "Fingerprint": data.get("fingerprint") and render_tag("code", data["fingerprint"]),
    }
    fields = {label: text for label, text in fields.items() if text and text != MISSING}
    return render_section("Data", render_definitions(fields))


def _render_evaluation_table(table: _MetricsTable) -> Html | None:
    if not table.rows:
        return None
    metrics = [metric for metric in EPISODE_METRICS if table.get_values(metric.key)]
    rows = [
        [
            format_number(get_total_steps(row)),
            *(format_number(row.get(key)) for key in ("online_steps", "updates")),
            format_duration(row.get("seconds")),
            format_number(row.get("episodes")),
            *(metric.format_estimate(metric.get_estimate(row), "") for metric in metrics),
        ]
        for row in table.rows[-_MAX_TABLE_ROWS:]
    ]
    headings = ["Total steps", "Online steps", "Updates", "Time", "Episodes"]
    headings += [f"{metric.label} (95% interval)" for metric in metrics]
    title = (
        "Evaluations"
        if len(rows) == len(table.rows)
        else f"The last {len(rows)} of {len(table.rows):,} evaluations"
    )
    return render_collapsible(title, render_table(headings, rows))


def _render_record(heading: str, record: Any) -> Html | None:
    fields = {
        key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=repr)
        for key, value in _to_record(record).items()
    }
    return render_collapsible(heading, render_definitions(fields)) if fields else None


def _to_record(value: Any) -> Record:
    return value if isinstance(value, Mapping) else {}
