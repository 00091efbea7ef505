"""Dispatch of a source to the reader of its format."""

import contextlib
import importlib
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from compression import zstd
from pathlib import Path
from typing import Any

from hybridrl.core.errors import InputError
from hybridrl.core.transitions import Transitions
from hybridrl.data.io.discovery import detect_format, find_candidates, find_minari_directory
from hybridrl.data.io.formats import arrow_tables, rows
from hybridrl.data.io.formats.arrays import copy_array, read_arrays
from hybridrl.data.io.layouts import sb3_replay_buffer
from hybridrl.data.io.shards import merge_shards
from hybridrl.data.schema.column_mapping import ColumnOptions, format_count, format_names
from hybridrl.data.schema.raw_dataset import RawDataset, prefix_errors

# For each format, the module and its function of (path, columns). The libraries are slow to
# import, so only the required module is imported.
_READERS = {
    "text": ("formats.duckdb_tables", "read_text"),
    "json": ("formats.json_files", "read"),
    "parquet": ("formats.arrow_tables", "read_parquet"),
    "arrow": ("formats.arrow_tables", "read_ipc"),
    "spreadsheet": ("formats.spreadsheets", "read"),
    "npz": ("formats.npz", "read"),
    "hdf5": ("formats.hdf5", "read"),
    "matlab": ("formats.matlab", "read"),
    "zarr": ("formats.zarr_stores", "read"),
    "minari": ("layouts.minari", "read"),
    "lerobot": ("layouts.lerobot", "read"),
}
# The exceptions that libraries raise for a malformed file.
_PARSE_ERRORS = (
    OSError,
    EOFError,
    ValueError,
    LookupError,
    TypeError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
    zstd.ZstdError,
)
_MAX_SKIP_PROBLEMS = 3

NamedDatasets = list[tuple[str, RawDataset]]


def read_source(source: Any, columns: ColumnOptions) -> NamedDatasets:
    """Return the raw datasets of `source`, each with a name for messages."""
    if hasattr(source, "iterate_episodes"):  # A MinariDataset.
        if source.total_episodes != source.storage.total_episodes:
            raise InputError(
                "A filtered Minari dataset cannot be read. Save it as a dataset of its own first."
            )
        source = source.storage.data_path
    if isinstance(source, str | os.PathLike):
        return _read_paths(os.fspath(source), columns)
    with _translate_errors(name := f"The {type(source).__name__}", "The arrays are malformed"):
        if isinstance(source, Mapping | Transitions):
            arrays = source if isinstance(source, Mapping) else vars(source)
            return [(name, read_arrays(arrays, columns, copy_array))]
        if isinstance(source, list | tuple) and rows.is_row_list(source, columns):
            return [(name, rows.read(source, columns))]
        if sb3_replay_buffer.is_replay_buffer(source):
            return [(name, sb3_replay_buffer.read(source))]
        if hasattr(source, "columns"):
            return [(name, arrow_tables.read_frame(source, columns))]
        raise InputError(
            "Expected a path, data frame, dict of arrays, list of rows, replay buffer or Dataset."
        )


def _read_paths(text: str, columns: ColumnOptions) -> NamedDatasets:
    """Read everything that `text` names. The first dataset reports the files that were skipped."""
    candidates = find_candidates(text)
    datasets: NamedDatasets = []
    errors: list[InputError] = []
    for candidate in candidates:
        try:
            datasets += [] if candidate.is_note else _read_path(candidate.path, columns)
        except InputError as error:
            if candidate.is_required:
                raise
            errors.append(error)
    if not datasets:
        raise errors[0]
    if (merged := merge_shards(datasets)) is not None:
        datasets = [(text, merged)]
    note_names = dict.fromkeys(candidate.path.name for candidate in candidates if candidate.is_note)
    rules = (
        [f"Not read, as hidden files or notes: {format_names(list(note_names), 12)}."] if note_names else []
    )
    problems = [f"Skipped {error}" for error in errors[:_MAX_SKIP_PROBLEMS]]
    if more_errors := errors[_MAX_SKIP_PROBLEMS:]:
        problems.append(f"Skipped {format_count(len(more_errors), 'more file')} that could not be read.")
    return [(datasets[0][0], datasets[0][1].add_notes(rules, problems)), *datasets[1:]]


def _read_path(path: Path, columns: ColumnOptions) -> NamedDatasets:
    with _translate_errors(str(path), "The file is truncated or damaged"):
        module_name, function_name = _READERS[detect_format(path)]
        read = getattr(importlib.import_module(f"hybridrl.data.io.{module_name}"), function_name)
        result = read(find_minari_directory(path) or path, columns)
    if isinstance(result, RawDataset):
        return [(str(path), result)]
    return [(f"{path}, {name}", raw) for name, raw in result]  # The sheets of a workbook.


@contextlib.contextmanager
def _translate_errors(name: str, summary: str) -> Iterator[None]:
    """Convert a library's parse error to an `InputError` that starts with `name` and `summary`."""
    with prefix_errors(name):
        try:
            yield
        except InputError:
            raise
        except PermissionError as error:
            raise InputError("Permission to read it was denied.") from error
        except _PARSE_ERRORS as error:
            cause = f"missing {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0]
            raise InputError(f"{summary}: {cause.rstrip('.')}.") from error
