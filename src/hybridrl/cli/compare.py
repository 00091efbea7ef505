"""Train algorithms by seeds by settings, and rank the results."""

import argparse
import json
from typing import Any

import hybridrl
from hybridrl.cli import options
from hybridrl.core.errors import RunError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_env(parser)
    parser.add_argument("--data", metavar="PATH", action="extend", nargs="+", help="logs, taken together")
    parser.add_argument(
        "--out", metavar="DIR", required=True, help="a new directory, or a comparison to extend"
    )
    parser.add_argument(
        "--algo",
        metavar="A,B,C",
        help="without this or --vary, compare online-only, hybrid and offline-only training",
    )
    parser.add_argument("--seeds", type=int, metavar="N", default=5, help="runs for each arm (default 5)")
    parser.add_argument("--steps", type=int, metavar="N", help="the maximum online steps of a run")
    parser.add_argument(
        "--vary",
        metavar="KEY=A,B",
        action=options.KeyValues,
        const=_parse_values,
        help="an arm for each value (repeatable); here and in --set, ALGO.KEY is for one algorithm",
    )
    options.add_settings(parser)
    parser.add_argument("--config", metavar="FILE.toml", help="settings, with a [table] for one algorithm's")
    parser.add_argument("--oracle", metavar="NAME", help="for hyq")
    parser.add_argument("--horizon", type=int, metavar="H", help="the length of an episode")
    parser.add_argument("--offline-share", type=float, metavar="F", help="the log's weight in hybrid arms")
    options.add_limits(parser)
    options.add_baseline(parser)
    options.add_columns(parser)
    parser.add_argument("--reward", metavar="MODULE:FUNCTION", help="compute the rewards that learners see")
    parser.add_argument("--expert", metavar="DIR", help="for dagger: a saved run, or module:function")
    parser.add_argument(
        "--jobs", type=int, metavar="N", help="parallel runs (default: one per core, or 1 with --max-envs)"
    )
    parser.add_argument("--ray", metavar="ADDRESS", help="run on this Ray cluster: HOST:PORT, or auto")


def run(**arguments: Any) -> None:
    from hybridrl.comparisons.tables import format_text

    comparison = hybridrl.compare(**arguments, progress=True)
    print(f"{format_text(comparison)}\nThe report is {comparison.folder / 'report.html'}.")
    if comparison.failures:
        run_count = sum(len(arm.runs) for arm in comparison.arms.values())
        raise RunError(f"{len(comparison.failures)} of {run_count} runs failed.")


def _parse_values(text: str) -> list[Any]:
    """Commas inside a list, as in [64,64],[256], do not separate values."""
    try:
        return json.loads(f"[{text}]")
    except json.JSONDecodeError:
        return [options.parse_literal(value.strip()) for value in text.split(",")]
