"""Run a published experiment."""

import argparse
from typing import Any

import hybridrl
from hybridrl.cli import options
from hybridrl.cli.results import describe_run
from hybridrl.experiments.catalogue import EXPERIMENTS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help=f"one of: {', '.join(EXPERIMENTS)}")
    parser.add_argument("--out", metavar="DIR", required=True, help="a new directory for the results")
    options.add_seed(parser)
    options.add_settings(parser)


def run(**arguments: Any) -> None:
    from hybridrl.experiments.findings import Findings

    result = hybridrl.reproduce(**arguments, progress=True)
    print(result if isinstance(result, Findings) else describe_run(result))
