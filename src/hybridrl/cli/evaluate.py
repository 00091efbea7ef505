"""Evaluate a saved policy or a controller on new episodes."""

import argparse
from json import dumps
from typing import Any

import hybridrl
from hybridrl.cli import options
from hybridrl.cli.results import describe_score


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("policy", metavar="POLICY", help="a run directory, a policy file or module:name")
    options.add_env(parser)
    parser.add_argument("--episodes", type=int, metavar="N", default=100, help="how many (default 100)")
    parser.add_argument(
        "--video", metavar="FILE", help="also record one more episode, as .mp4, .webm or .gif"
    )
    options.add_baseline(parser)
    options.add_workers(parser)
    options.add_max_envs(parser)
    options.add_seed(parser)
    options.add_json(parser)


def run(policy: str, json: bool, **arguments: Any) -> None:
    result = hybridrl.evaluate(policy, **arguments)
    print(dumps(result) if json else describe_score(result))
    if arguments["video"] and not json:
        print(f"The video is in {arguments['video']}.")
