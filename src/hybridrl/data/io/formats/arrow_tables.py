"""Typed tables: Parquet and Arrow files, and data frames.

Numeric and time columns are copied directly. A table that needs parsing, of text or of nested lists, is
passed to `duckdb_tables`.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hybridrl.data.arrays.allocation import BYTES_PER_ROW, validate_row_count
from hybridrl.data.io.formats.arrays import read_arrays, read_numeric_columns
from hybridrl.data.schema.column_mapping import ColumnOptions
from hybridrl.data.schema.raw_dataset import HEADER_KEY, DatasetHeader, RawDataset

_EPISODES_PER_BATCH = 64


def read_parquet(path: Path, columns: ColumnOptions) -> RawDataset:
    import pyarrow.parquet

    with path.open("rb") as stream:
        file = pyarrow.parquet.ParquetFile(stream, pre_buffer=False)
        validate_parquet_size([file.metadata])
        if file.schema_arrow.names == ["item"] and pyarrow.types.is_binary(file.schema_arrow.types[0]):
            from hybridrl.data.io.formats import rllib

            batches = file.iter_batches(_EPISODES_PER_BATCH)
            return rllib.read_episodes((item.as_py() for batch in batches for item in batch["item"]), columns)
        header_text = (file.metadata.metadata or {}).get(HEADER_KEY.encode())
        header = DatasetHeader.from_json_text(header_text.decode()) if header_text else None
        raw = _read_arrow(
            "Parquet", file.schema_arrow, lambda name: file.read([name], use_threads=False)[name], columns
        )
    pyarrow.default_memory_pool().release_unused()
    if raw is None:
        from hybridrl.data.io.formats import duckdb_tables

        raw = duckdb_tables.read_parquet(path, columns)
    return replace(raw, header=header) if header else raw


def validate_parquet_size(files: Sequence[Any]) -> None:
    """Raise an `InputError` if the Parquet files with the metadata `files` exceed the memory when decoded."""
    groups = [metadata.row_group(index) for metadata in files for index in range(metadata.num_row_groups)]
    chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
    size = sum(max(4 * chunk.num_values, chunk.total_uncompressed_size) for chunk in chunks)
    row_count = sum(metadata.num_rows for metadata in files)
    validate_row_count(row_count, BYTES_PER_ROW + size / max(row_count, 1))


def read_ipc(path: Path, columns: ColumnOptions) -> RawDataset:
    """Read an Arrow file, which Feather is too, or an Arrow stream."""
    import pyarrow as pa

    with pa.memory_map(str(path)) as file:
        if file.read_at(6, 0) == b"ARROW1":
            validate_row_count((reader := pa.ipc.open_file(file)).count_rows())
            stored_batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            stored_batches = reader = pa.ipc.open_stream(file)
        batches, row_count, size = [], 0, 0
        for batch in stored_batches:  # The file does not state its uncompressed size.
            row_count, size = row_count + len(batch), size + batch.nbytes
            validate_row_count(row_count, BYTES_PER_ROW + size / max(row_count, 1))
            batches.append(batch)
        return replace(read_frame(pa.Table.from_batches(batches, reader.schema), columns), layout="Arrow")


def read_frame(frame: Any, columns: ColumnOptions) -> RawDataset:
    if any(getattr(getattr(frame, "index", None), "names", ())):
        frame = frame.reset_index(drop=set(frame.index.names) <= set(frame.columns))
    raw = None
    if hasattr(frame, "iloc") and len(frame):
        raw = _read_pandas(frame, columns)
    elif hasattr(frame, "to_arrow") or hasattr(frame, "to_batches"):
        table = frame.to_arrow() if hasattr(frame, "to_arrow") else frame
        raw = _read_arrow("data frame", table.schema, table.column, columns)
    if raw is None:
        from hybridrl.data.io.formats import duckdb_tables

        raw = duckdb_tables.read_frame(frame, columns)
    return raw


def _read_pandas(frame: Any, columns: ColumnOptions) -> RawDataset | None:
    def get_numbers(name: str, is_id: bool) -> np.ndarray | None:
        cells = frame[name]
        if is_id and cells.dtype.kind == "O":
            import pyarrow as pa

            with contextlib.suppress(pa.ArrowException):  # Raised for cells of mixed types.
                return encode_episode_ids(pa.table({"name": cells})["name"])
        if cells.dtype.kind in "mM" and hasattr(cells.dtype, "base"):  # The base dtype is in UTC.
            times = cells.to_numpy(cells.dtype.base)
            return (times - np.zeros((), times.dtype)) / np.timedelta64(1, "s")
        is_numeric = isinstance(cells.dtype, np.dtype) and cells.dtype.kind in "biuf"
        return cells.to_numpy(copy=True) if is_numeric else None

    first_cells = [frame.iat[0, index] for index, dtype in enumerate(frame.dtypes) if dtype.kind == "O"]
    if any(map(_is_multidimensional, first_cells)):  # DuckDB cannot read these.
        arrays = {str(name): cells.tolist() for name, cells in frame.items()}
        return replace(read_arrays(arrays, columns, np.asarray), layout="data frame")
    if not all(isinstance(cell, str) for cell in first_cells):  # Other objects may hold observation parts.
        return None
    return read_numeric_columns("data frame", list(frame.columns), get_numbers, columns)


def _is_multidimensional(cell: Any) -> bool:
    """Return whether `cell` contains an array with several axes, such as an image."""
    return (
        any(map(_is_multidimensional, cell.values()))
        if isinstance(cell, dict)
        else getattr(cell, "ndim", 0) > 1
    )


def _read_arrow(
    layout: str, schema: Any, get_column: Callable[[str], Any], columns: ColumnOptions
) -> RawDataset | None:
    from hybridrl.data.io.formats.arrow_columns import convert_to_numpy, iter_struct_leaves

    leaves = [
        (name, field.name, path)
        for field in schema
        for name, path in iter_struct_leaves(field.name, field.type)
    ]
    locations, get_cached_column = (
        {name: location for name, *location in leaves},
        functools.lru_cache(1)(get_column),
    )

    def get_numbers(name: str, is_id: bool) -> np.ndarray | None:
        root, path = locations[name]
        cells = functools.reduce(lambda struct, index: struct.flatten()[index], path, get_cached_column(root))
        values = convert_to_numpy(cells)
        return encode_episode_ids(cells) if values is None and is_id else values

    return read_numeric_columns(layout, [name for name, *_ in leaves], get_numbers, columns)


def encode_episode_ids(names: Any) -> np.ndarray | None:
    """Return the ids that `duckdb_tables` assigns to `names`, parsing each distinct name once."""
    import pyarrow as pa

    from hybridrl.data.io.formats import duckdb_tables
    from hybridrl.data.io.formats.arrow_columns import convert_to_numpy

    if names.type not in (pa.string(), pa.large_string()) or names.null_count or not len(names):
        return None
    encoded = names.combine_chunks().dictionary_encode()
    ids = duckdb_tables.compute_episode_ids(pa.Table.from_arrays([encoded.dictionary], ["name"]))
    return None if ids is None else ids[convert_to_numpy(pa.chunked_array([encoded.indices]))]
