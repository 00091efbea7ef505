"""Collect an offline dataset by rolling out a mixture of policies."""

import argparse
from typing import Any

import hybridrl
from hybridrl.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_env(parser, required=True)
    parser.add_argument(
        "--policy",
        metavar="NAME[:SHARE]",
        action="extend",
        nargs="+",
        required=True,
        help="random, a run directory or module:function (repeatable)",
    )
    parser.add_argument("--steps", type=int, metavar="N", required=True, help="the number of transitions")
    parser.add_argument(
        "--out", metavar="PATH", required=True, help="a new dataset file; its suffix selects the format"
    )
    parser.add_argument("--episode-limit", type=int, metavar="N", help="truncate episodes at N steps")
    options.add_seed(parser)


def run(**arguments: Any) -> None:
    dataset = hybridrl.collect(**arguments)
    returns = dataset.episode_returns
    print(
        f"Wrote {len(dataset):,} transitions to {arguments['out']}: "
        f"{len(returns):,} episodes with a mean return of {returns.mean():.4g}."
    )
