"""The Markdown tables of the hard suite's results."""

import json
import statistics

import numpy as np
from hard_tasks import GROUPS, HELD_OUT_GROUP, PUBLISHED_RETURNS, TASKS
from measuring import print_headings, print_row

from hybridrl.runs.evaluation.confidence import compute_fixed_interval
from hybridrl.runs.evaluation.summaries import get_bounds

ARM_TITLES = {"cloning": "Cloning", "offline": "Offline only", "online": "Online only", "hybrid": "Hybrid"}
_FORMATS = {"success": ".2f", "return": ",.0f"}
_PUBLISHED_METAWORLD = "RFCL 0.58 and RLPD 0.42 at 200,000, over the whole suite"


def print_tables(output_directory):
    """Print the scores, the means of the groups, and the cost of the hybrid arm."""
    results = [json.loads(path.read_text()) for path in output_directory.glob("*/*.json")]
    if not results:
        raise SystemExit(f"There are no results in {output_directory}.")
    order = {task.name: index for index, task in enumerate(TASKS)}
    results.sort(
        key=lambda run: (GROUPS.index(run["group"]), order.get(run["task"], 0), run["task"], run["seed"])
    )
    runs_by_task = {}
    for run in results:
        runs_by_task.setdefault(run["task"], []).append(run)

    print_headings("Task", "Steps", "Metric", *ARM_TITLES.values(), "Hybrid by seed", "Published")
    for name, runs in runs_by_task.items():
        for metric in runs[0]["scores"]:
            cells = [_format_score(_filter_arm(runs, arm), metric) for arm in ARM_TITLES]
            by_seed = [_format_mean([run], metric) for run in _filter_arm(runs, "hybrid")]
            published = [
                f"{value:,} at {steps:,}" for steps, value in PUBLISHED_RETURNS.get(name, {}).items()
            ]
            print_row(name, f"{runs[0]['steps']:,}", metric, *cells, "; ".join(by_seed), "; ".join(published))
    _print_group_means(runs_by_task)
    _print_costs(runs_by_task)


def _print_group_means(runs_by_task):
    print()
    print_headings("Group", "Metric", *ARM_TITLES.values(), "Published")
    for group in ("metaworld", HELD_OUT_GROUP, "locomotion"):
        if tasks := [runs for runs in runs_by_task.values() if runs[0]["group"] == group]:
            cells = [
                _format_group_mean(group, [_filter_arm(runs, arm) for runs in tasks]) for arm in ARM_TITLES
            ]
            if group == "locomotion":
                print_row(group, "geometric mean of return / best published at 100,000", *cells, "1.00")
            else:
                print_row(group, "mean success", *cells, _PUBLISHED_METAWORLD)


def _format_group_mean(group, tasks):
    if not (tasks := [runs for runs in tasks if runs]):
        return ""
    if group == "locomotion":
        scores = [
            _compute_mean(runs, "return") / PUBLISHED_RETURNS[runs[0]["task"]][100_000] for runs in tasks
        ]
        mean = statistics.geometric_mean(np.maximum(scores, 0))
    else:
        scores = [_compute_mean(runs, "success") for runs in tasks]
        mean = statistics.fmean(scores)
    return f"{mean:.2f} (n={len(scores)} tasks, lowest {min(scores):.2f})"


def _print_costs(runs_by_task):
    print()
    print_headings("Hybrid arm", "CPU seconds, mean", "Maximum", "Online steps", "Total steps")
    for name, runs in runs_by_task.items():
        if runs := _filter_arm(runs, "hybrid"):
            seconds = [run["cpu_seconds"] for run in runs]
            steps = [
                np.mean([run["summary"][key] for run in runs]) for key in ("online_steps", "total_steps")
            ]
            print_row(name, *(f"{value:,.0f}" for value in (np.mean(seconds), max(seconds), *steps)))


def _filter_arm(runs, arm):
    return [run for run in runs if run["arm"] == arm]


def _compute_mean(runs, metric):
    return statistics.fmean(run["scores"][metric]["mean"] for run in runs)


def _format_mean(runs, metric):
    return format(_compute_mean(runs, metric), _FORMATS[metric])


def _format_score(runs, metric):
    """The interval is that of the pooled episodes, so it excludes the variance between training seeds."""
    if not runs:
        return ""
    values = np.concatenate([run["scores"][metric]["values"] for run in runs])
    bounds = get_bounds({metric: (values.min(), values.max())}, metric)
    lower, upper = (format(bound, _FORMATS[metric]) for bound in compute_fixed_interval(values, *bounds))
    return f"{values.mean():{_FORMATS[metric]}} ({lower} to {upper}, n={len(runs)})"
