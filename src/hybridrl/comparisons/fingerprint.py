"""Convert the arguments of a run to JSON values, so that a later call can be compared with them."""

import functools
import hashlib
import inspect
import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hybridrl.core.credentials import REDACTED, Omitted, redact, remove_credentials
from hybridrl.envs.factory import get_env_name
from hybridrl.runs.storage.saved_policy import SavedPolicy


def to_json_value(value: Any) -> Any:
    """Return a JSON value that is the same in every process and contains no detectable credential.

    A function or a class is identified by its name, not by its source.
    """
    match value := remove_credentials(value):
        case Omitted():
            return REDACTED
        case float() if not math.isfinite(value):
            return str(value)
        case np.ndarray() | np.generic():
            return to_json_value(value.tolist())
        case None | int() | float() | str():
            return value
        case Mapping():
            return {str(key): to_json_value(item) for key, item in value.items()}
        case list() | tuple():
            return [to_json_value(item) for item in value]
        case set() | frozenset():
            return sorted(map(to_json_value, value), key=repr)
        case os.PathLike():
            return os.fspath(value)
        case functools.partial():
            return to_json_value([value.func, *value.args, value.keywords])
        case SavedPolicy():
            arrays = sorted(value.model.export()[1].items())
            return f"policy {_compute_digest(b''.join(np.asarray(array).tobytes() for _, array in arrays))}"
    if inspect.isfunction(value) and "<" in value.__qualname__:
        return [get_env_name(value), *_get_function_constants(value)]
    return get_env_name(value) or redact(re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value)))


def fingerprint_source(source: Any) -> Any:
    """Identify a saved reward or policy by its content instead of its path."""
    return (
        f"file {_compute_digest(source.read_bytes())}" if isinstance(source, Path) else to_json_value(source)
    )


def fingerprint_task(task: Any) -> Any:
    """Apply `plain`, and hash the values bound to a lambda or a partial, which may be unnamed credentials.

    It is idempotent, so it also converts a task that an earlier release stored.
    """
    match task := to_json_value(task):
        case dict():
            return {key: fingerprint_task(item) for key, item in task.items()}
        case list():
            items = list(map(fingerprint_task, task))
            if items and isinstance(items[0], str) and re.match(r"[\w.]+:[^\W\d]|[\w.]+:<", items[0]):
                return f"{items[0]} {_compute_digest(json.dumps(items, sort_keys=True).encode())}"
            return items
    return task


def find_differences(stored: Mapping[str, Any], requested: Mapping[str, Any]) -> Iterator[str]:
    """Describe each key whose values differ. A key that one side lacks is None there."""
    for key in {**requested, **stored}:
        if stored.get(key) != requested.get(key):
            yield f"{key} was {stored.get(key)!r} and is now {requested.get(key)!r}"


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _get_function_constants(function: Any) -> list[Any]:
    """Lambdas and nested functions share names, so the names and scalars that they use identify them."""
    closure = inspect.getclosurevars(function)
    variables = [*closure.nonlocals.items(), *sorted(closure.globals.items())]
    values = [("", value) for value in (*function.__code__.co_consts, *(function.__defaults__ or ()))]
    scalars = [
        remove_credentials(value, name)
        for name, value in values + variables
        if isinstance(value, int | float | str)
    ]
    return [*function.__code__.co_names, *map(to_json_value, scalars)]
