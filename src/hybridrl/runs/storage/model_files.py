"""The file of a policy or a learned reward: safetensors, with a JSON description in its metadata."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from hybridrl.core.errors import InputError
from hybridrl.core.output_files import write_atomically
from hybridrl.core.spaces import EnvSpaces
from hybridrl.runs.storage.format_version import validate_format_version
from hybridrl.runs.storage.tensor_files import Arrays, read_tensors, serialize_tensors


def write_model(path: Path, version: int, spaces: EnvSpaces, details: dict[str, Any], arrays: Arrays) -> None:
    """Write `arrays` atomically, with `version`, `spaces` and the JSON values of `details` as metadata."""
    description = json.dumps(
        {"format_version": version, **spaces.to_json(), **details}, default=convert_numpy_value
    )
    write_atomically(path, serialize_tensors(arrays, {"hybridrl": description}))


@contextlib.contextmanager
def open_model(
    path: Path, max_version: int, model_name: str
) -> Iterator[tuple[EnvSpaces, dict[str, Any], Arrays]]:
    """Yield the spaces, description and arrays. An error inside the block is reported as a damaged file."""
    try:
        arrays, metadata = read_tensors(path)
        description = json.loads(metadata["hybridrl"])
        validate_format_version(description, max_version, path)
        yield EnvSpaces.from_json(description), description, arrays
    except InputError:
        raise
    except (safetensors.SafetensorError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"'{path}' is damaged, or is not a hybridrl {model_name} ({error!r}).") from error


def convert_numpy_value(value: Any) -> Any:
    """The `default` of `json.dumps` for a policy's settings."""
    if not isinstance(value, np.generic | np.ndarray):
        raise InputError(f"A policy's settings must be JSON values, but they hold a {type(value).__name__}.")
    return value.tolist()
