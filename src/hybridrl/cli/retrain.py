"""Continue a saved run on new logs, with no simulator."""

import argparse
from typing import Any

import hybridrl
from hybridrl.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_directory", metavar="DIR", help="the run to continue; it is left as it is")
    options.add_data(parser, "the new logs", required=True)
    parser.add_argument("--out", metavar="DIR", required=True, help="a new directory for the result")
    options.add_columns(parser)
    parser.add_argument(
        "--original-data",
        metavar="PATH",
        action="extend",
        nargs="+",
        help="the run's own logs, if they have moved",
    )
    options.add_reward(parser)
    options.add_settings(parser)


def run(run_directory: str, **arguments: Any) -> None:
    path = hybridrl.retrain(run_directory, **arguments).folder
    print(f"The new policy is in {path}. It is unverified: measure it with hybridrl evaluate {path}")
