"""Learn a verified policy from logs and a simulator."""

import argparse
from typing import Any

import hybridrl
from hybridrl.cli import options
from hybridrl.cli.results import describe_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_env(parser)
    options.add_data(parser, "logs; without any, train online only")
    parser.add_argument("--out", metavar="DIR", required=True, help="a new directory for the run")
    parser.add_argument("--algo", metavar="NAME", help="auto (the default), or one of docs/algorithms.md")
    parser.add_argument("--oracle", metavar="NAME", help="for hyq: tabular, linear, latent, mlp or trees")
    parser.add_argument("--horizon", type=int, metavar="H", help="the length of an episode, for hyq")
    parser.add_argument("--offline-share", type=float, metavar="F", help="the log's weight (default 0.5)")
    options.add_seed(parser)
    options.add_columns(parser)
    options.add_training(parser)
    parser.add_argument("--config", metavar="FILE.toml", help="settings, one KEY = VALUE a line")


def run(**arguments: Any) -> None:
    print(describe_run(hybridrl.train(**arguments, progress=True)))
