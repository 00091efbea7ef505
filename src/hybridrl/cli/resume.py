"""Resume a run that stopped, or extend one that finished."""

import argparse
from typing import Any

import hybridrl
from hybridrl.cli import options
from hybridrl.cli.results import describe_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="the run directory")
    options.add_env(parser)
    options.add_data(parser, "the run's own logs, if they have moved")
    options.add_training(parser)


def run(**arguments: Any) -> None:
    print(describe_run(hybridrl.resume(**arguments, progress=True)))
