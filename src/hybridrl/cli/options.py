"""Flags that several commands share."""

import argparse
import json
from typing import Any


class KeyValues(argparse.Action):
    """Gathers a repeated KEY=VALUE flag into a dict, converting each value with `const` if it is given."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, text: Any, flag: Any = None) -> None:
        key, equals, value = text.partition("=")
        if not key or not equals:
            parser.error(f"{flag} takes {self.metavar}, not '{text}'")
        pairs = getattr(namespace, self.dest) or {}
        setattr(namespace, self.dest, pairs | {key.strip(): self.const(value) if self.const else value})


def parse_literal(text: str) -> Any:
    """A number, truth value, None, list or mapping where the text spells one, and otherwise the text."""
    spelled = {"true": "true", "false": "false", "none": "null"}.get(text.lower(), text)
    try:
        return json.loads(spelled)
    except json.JSONDecodeError:
        return text


def add_env(parser: argparse.ArgumentParser, required: bool = False) -> None:
    parser.add_argument(
        "--env", metavar="ID", required=required, help="a Gymnasium id, module:Id or module:factory"
    )
    parser.add_argument(
        "--env-arg",
        dest="env_args",
        metavar="KEY=VALUE",
        action=KeyValues,
        const=parse_literal,
        help="an argument for the environment (repeatable)",
    )


def add_columns(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--column",
        dest="columns",
        metavar="ROLE=NAME",
        action=KeyValues,
        help="name a log's columns, as in obs=x,y,speed; also reward_shift, time_limit, ends (repeatable)",
    )
    parser.add_argument(
        "--category",
        metavar="COLUMN=A,B,C",
        action=KeyValues,
        help="read a column's text values as 0, 1, 2 (repeatable)",
    )
    parser.add_argument(
        "--drop-invalid-rows",
        action="store_true",
        help="drop and count rows with an unreadable cell, and split the episode there",
    )
    parser.add_argument("--encoding", metavar="NAME", help="the encoding of text files (default UTF-8)")


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        dest="settings",
        metavar="KEY=VALUE",
        action=KeyValues,
        const=parse_literal,
        help="change one setting (repeatable)",
    )


def add_data(parser: argparse.ArgumentParser, help: str, required: bool = False) -> None:
    parser.add_argument("--data", metavar="PATH", action="extend", nargs="+", required=required, help=help)


def add_training(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `train` and `resume` share."""
    parser.add_argument(
        "--steps", type=int, metavar="N", help="the most online steps in all; 0 trains offline only"
    )
    add_limits(parser)
    add_baseline(parser)
    add_workers(parser)
    parser.add_argument("--ray", metavar="ADDRESS", help="host the workers on this Ray cluster")
    add_reward(parser)
    parser.add_argument("--expert", metavar="DIR", help="for dagger: a saved run, or module:function")
    parser.add_argument("--save-experience", metavar="PATH", help="write the online steps as a new log")
    add_settings(parser)


def add_limits(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--target-return",
        type=float,
        metavar="X",
        help="stop once the sequential test confirms this mean return",
    )
    parser.add_argument(
        "--target-success-rate",
        type=float,
        metavar="P",
        help='the same for info["is_success"] or info["success"]',
    )
    parser.add_argument(
        "--total-steps",
        type=int,
        metavar="N",
        help="a hard limit on all simulator steps, evaluation included",
    )
    parser.add_argument(
        "--evaluation-steps",
        type=int,
        metavar="N",
        help="a hard limit on the steps that are not for training",
    )
    add_max_envs(parser)


def add_max_envs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--max-envs", type=int, metavar="N", help="the most simulators that are open at once")


def add_baseline(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--baseline",
        metavar="POLICY",
        help="the incumbent to compare with: a run, a policy file or module:name",
    )


def add_workers(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--workers", type=int, metavar="N", help="processes that step the environment; 0 for none"
    )


def add_reward(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--reward",
        metavar="MODULE:FUNCTION",
        help="the rewards that the learner sees: a function, or a run of irl",
    )


def add_seed(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, metavar="S", default=argparse.SUPPRESS, help="random seed")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
