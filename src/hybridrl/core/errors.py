"""The library's exceptions. The command prints each as one message, with credentials redacted."""

import importlib.util
import re
import shlex
import sys
import traceback

from hybridrl.core.credentials import redact


class _RedactedError(Exception):
    def __str__(self) -> str:
        return redact(super().__str__())


class InputError(_RedactedError, ValueError):
    """A file, environment or setting that the user supplied is invalid (exit status 2)."""


class RunError(_RedactedError, RuntimeError):
    """A run with valid input could not continue (exit status 1)."""


class SimulatorError(RunError):
    """The environment raised an exception, timed out or returned NaN."""


class DivergenceError(RunError):
    """A learner's parameters or losses are no longer finite."""


def describe_error(error: Exception) -> str:
    """Return the type and message of `error`, and the file and line that raised it."""
    description = f"{type(error).__name__}: {error}"
    frames = traceback.extract_tb(error.__traceback__)
    if frames and not frames[-1].filename.startswith("<frozen importlib"):
        description += f" ({frames[-1].filename}, line {frames[-1].lineno})"
    return redact(description)


def create_missing_extra_error(feature: str, extra: str) -> InputError:
    """Return the error for an optional dependency that is not installed.

    The command lists the extra's requirements, because an index may have another project under our name.

    Args:
        feature: The feature that needs the dependency, as the subject of a sentence.
        extra: The name of the extra in pyproject.toml.
    """
    from importlib import metadata

    try:
        requirements = [line.partition(";") for line in metadata.requires("hybrid-rl") or ()]
    except metadata.PackageNotFoundError:
        requirements = []
    packages = [name.strip() for name, _, marker in requirements if re.search(f"extra == .{extra}.$", marker)]
    instruction = "Run" if packages else "In the hybridrl checkout, run"
    command = _format_install_command(packages or [f".[{extra}]"])
    return InputError(f"{feature} needs the '{extra}' extra. {instruction}: {command}")


def _format_install_command(packages: list[str]) -> str:
    """Return the command for `sys.executable`. The `pip` on PATH may belong to another interpreter."""
    if importlib.util.find_spec("pip"):
        arguments = [sys.executable, "-m", "pip", "install", *packages]
    else:  # The environments that uv makes have no pip.
        arguments = ["uv", "pip", "install", "--python", sys.executable, *packages]
    if sys.platform == "win32":
        return " ".join(f'"{argument}"' if {*" <>,"} & {*argument} else argument for argument in arguments)
    return shlex.join(arguments)
