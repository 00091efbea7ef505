"""Atomic writing of a transition table to a new file, in the format that its suffix indicates."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from hybridrl.core.errors import InputError
from hybridrl.core.output_files import create_atomically, validate_new_path
from hybridrl.core.spaces import EnvSpaces
from hybridrl.core.transitions import TransitionTable
from hybridrl.data.io.discovery import get_minari_root
from hybridrl.data.io.formats.arrays import flatten_table
from hybridrl.data.schema.raw_dataset import DatasetHeader

_SUFFIXES = (".npz", ".h5", ".hdf5", ".parquet", ".csv", "")


def validate_output_path(path: str | os.PathLike[str]) -> Path:
    """Return `path` if a dataset can be saved there. Call it before collecting the data."""
    path = Path(path).expanduser()
    if path.suffix.lower() not in _SUFFIXES and not re.search(r"-v\d+$", path.name):
        raise InputError(
            f"Cannot write '{path.suffix}' files. End the path with .npz, .h5, .parquet or .csv, "
            "or give a directory such as mine/cartpole-v0 for a Minari dataset."
        )
    return validate_new_path(path)


def save_table(
    path: str | os.PathLike[str],
    table: TransitionTable,
    spaces: EnvSpaces,
    header: DatasetHeader,
    has_rewards: bool,
) -> None:
    """Write `table`, whose observations are in `spaces`, and `header` to `path`."""
    path = validate_output_path(path)
    arrays = flatten_table(table, has_rewards)
    with _name_path_in_errors(path), create_atomically(path) as temporary_path:
        match path.suffix.lower():
            case ".npz":
                from hybridrl.data.io.formats import npz

                npz.write(temporary_path, arrays, header)
            case ".h5" | ".hdf5":
                from hybridrl.data.io.formats import hdf5

                hdf5.write(temporary_path, arrays, header)
            case ".parquet" | ".csv":
                from hybridrl.data.io.formats import table_writer

                table_writer.write(temporary_path, arrays, header)
            case _:
                from hybridrl.data.io.layouts import minari

                minari.write(temporary_path, _get_minari_id(path), table, spaces, header)


@contextlib.contextmanager
def _name_path_in_errors(path: Path) -> Iterator[None]:
    """Give every library's write error the same message, with `path` in place of the temporary file."""
    try:
        yield
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else str(error)
        raise OSError(error.errno, f"Cannot write {path}: {reason}. Nothing was saved.") from error


def _get_minari_id(path: Path) -> str:
    path, root = path.resolve(), get_minari_root().resolve()
    return path.relative_to(root).as_posix() if path.is_relative_to(root) else path.name
