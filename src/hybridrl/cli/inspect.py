"""Show a dataset's contents, how it was parsed, and how it differs from the environment."""

import argparse
import json as json_module
from collections.abc import Iterator
from typing import Any

import numpy as np

import hybridrl
from hybridrl.cli import options

_BIN_COUNT = 10
_BAR_WIDTH = 40
_MAX_SOURCES = 5
_MAX_ACTIONS = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", nargs="+", help="a file, directory, glob or Minari id")
    options.add_env(parser)
    options.add_columns(parser)
    options.add_reward(parser)
    options.add_json(parser)


def run(json: bool, **arguments: Any) -> None:
    inspection = hybridrl.inspect(**arguments)
    report = inspection.to_json()
    print(
        json_module.dumps(report)
        if json
        else "\n".join(_format_report(report, inspection.return_statistics.returns))
    )


def _format_report(report: dict[str, Any], returns: np.ndarray) -> Iterator[str]:
    from hybridrl.data.schema.column_mapping import format_count, format_names

    for source in report["sources"][:_MAX_SOURCES]:
        yield f"{source['name']} ({source['layout']})"
        yield from (f"  {role:<12} {format_names(names)}" for role, names in source["columns"].items())
        if source["unused"]:
            yield f"  {'not used':<12} {format_names(source['unused'], 12)}"
        yield from (f"  {rule}" for rule in source["rules"])
    if len(report["sources"]) > _MAX_SOURCES:
        yield f"... and {len(report['sources']) - _MAX_SOURCES:,} more files, which --json lists"
    dropped = "".join(f"; {rows:,} with {reason}" for reason, rows in report["dropped_by_reason"].items())
    yield ""
    yield f"Transitions  {report['transitions']:,}"
    yield f"Episodes     {report['episodes']:,}"
    yield f"Endings      {report['terminated']:,} terminated, {report['truncated']:,} truncated"
    yield f"Dropped rows {report['dropped_rows']:,}{dropped}"
    yield f"Observation  {report['observation']}"
    yield f"Action       {report['action']}"
    if len(returns):
        yield (
            "\nReturns: mean {return_mean:.6g}, from {return_min:.6g} to {return_max:.6g}".format(**report)
            + f", over {format_count(len(returns), 'whole episode')}"
        )
        yield from _format_bars(_compute_histogram(returns))
    if cause := report["not_comparable_cause"]:
        yield f"\nA run cannot compare its returns with this log's. {cause}"
    yield "\nActions"
    yield from _format_actions(report["action_coverage"])
    environment = report["environment"]
    yield (
        f"\nCompared with {environment} in {report['dynamics_steps']:,} steps: {report['dynamics']}."
        if environment
        else "\nAdd --env to compare it with its environment."
    )
    yield from (f"Problem: {problem}" for problem in report["problems"])
    if not report["problems"]:
        yield "No problems found."


def _compute_histogram(returns: np.ndarray) -> list[tuple[str, int]]:
    values, counts = np.unique(returns.astype(np.float32), return_counts=True)
    if len(values) <= _BIN_COUNT:
        return [(f"{value:.6g}", count) for value, count in zip(values, counts.tolist(), strict=True)]
    counts, edges = np.histogram(returns, _BIN_COUNT)
    return [
        (f"{edges[index]:.4g} to {edges[index + 1]:.4g}", int(counts[index])) for index in range(_BIN_COUNT)
    ]


def _format_actions(coverage: dict[str, Any]) -> list[str]:
    if "counts" in coverage:
        lines = _format_bars(list(coverage["counts"].items()))
    else:
        ranges = enumerate(zip(coverage["min"], coverage["max"], strict=True))
        lines = [f"  [{entry}] {low:.4g} to {high:.4g}" for entry, (low, high) in ranges]
    omitted_count = len(lines) - _MAX_ACTIONS
    return lines[:_MAX_ACTIONS] + [f"  ... and {omitted_count:,} more, which --json lists"] * (
        omitted_count > 0
    )


def _format_bars(counts: list[tuple[str, int]]) -> list[str]:
    width, max_count = max(len(label) for label, _ in counts), max(count for _, count in counts)
    return [
        f"  {label:>{width}} {'#' * -(-_BAR_WIDTH * count // max_count):<{_BAR_WIDTH}} {count:,}"
        for label, count in counts
    ]
