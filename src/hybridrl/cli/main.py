"""Parse the command line, run one command, and convert its exceptions to a message and an exit status."""

import argparse
import gc
import importlib
import os
import re
import sys
import traceback
from typing import Any, NoReturn

from hybridrl import __version__
from hybridrl.core.credentials import redact
from hybridrl.core.errors import InputError, RunError

# Each is a module of this package with a one-line docstring, `add_arguments(parser)` and `run(**arguments)`.
COMMANDS = (
    "train",
    "resume",
    "retrain",
    "evaluate",
    "inspect",
    "collect",
    "compare",
    "report",
    "export",
    "reproduce",
)


class _Parser(argparse.ArgumentParser):
    """The top-level parser and each command's parser."""

    def __init__(self, **arguments: Any):
        super().__init__(**arguments)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # Otherwise -1e2 is parsed as a flag.
        self.add_argument(
            "--traceback",
            action="store_true",
            default=argparse.SUPPRESS,  # A command's default would overwrite the top-level value.
            help="on an error, also print the Python traceback and its causes",
        )

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {redact(message)} (see {self.prog} --help)\n")


def main(argv: list[str] | None = None) -> int:
    """Run one command.

    Args:
        argv: The arguments after the program name. The default is `sys.argv[1:]`.

    Returns:
        The exit status: 0 for success, 1 for a failed run, 2 for invalid input, 130 for an interrupt.
    """
    arguments = vars(_build_parser().parse_args(argv))
    print_traceback = arguments.pop("traceback", False)
    try:
        arguments.pop("run")(**arguments)
    except BrokenPipeError:  # The reader, such as `head`, closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (InputError, RunError, OSError, MemoryError, KeyboardInterrupt) as error:
        if print_traceback:
            _print_traceback(error)
        message, exit_status = _describe_failure(error)
        print(f"hybridrl: {redact(message)}", file=sys.stderr)
        return exit_status
    except Exception as error:  # Unexpected. The interpreter would print it without redaction.
        _print_traceback(error)
        return 1
    if argv is None and "ale_py" not in sys.modules:  # ale-py reports frozen objects as leaks.
        gc.freeze()  # The process is about to exit, and collecting JAX's objects would take 0.3 s.
    return 0


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="hybridrl", description="Hybrid RL: logs and a simulator in, a verified policy out."
    )
    parser.add_argument("--version", action="version", version=f"hybridrl {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"hybridrl.cli.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _describe_failure(error: BaseException) -> tuple[str, int]:
    """Return the message and the exit status."""
    if isinstance(error, KeyboardInterrupt):
        return "interrupted.", 130
    if isinstance(error, MemoryError):
        return f"Out of memory. {error}".strip(), 1
    return str(error), 2 if isinstance(error, InputError) else 1


def _print_traceback(error: BaseException) -> None:
    """Print the whole exception chain, including the causes that `raise ... from None` suppressed."""
    link: BaseException | None = error
    visited = set()
    while link is not None and id(link) not in visited:
        visited.add(id(link))
        link.__suppress_context__ = False
        link = link.__cause__ or link.__context__
    print(redact("".join(traceback.format_exception(error))), end="", file=sys.stderr)
