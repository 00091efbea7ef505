"""Tables that DuckDB reads: delimited text, JSON Lines, and typed tables whose cells need parsing."""

import contextlib
import functools
import glob
import math
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from hybridrl.core.errors import InputError
from hybridrl.data.io.formats.arrays import read_numeric_columns
from hybridrl.data.io.formats.duckdb_cells import (
    BLANK_ID,
    Column,
    Query,
    RowError,
    build_episode_id_sql,
    quote_literal,
    read_cells,
)
from hybridrl.data.io.formats.text_files import (
    collapse_whitespace,
    create_encoding_error,
    open_as_utf8,
    validate_line_count,
)
from hybridrl.data.schema.column_mapping import ColumnOptions, assign_roles
from hybridrl.data.schema.raw_dataset import RawDataset

MAX_HEADER_ROW = 50  # The header must be among this many first rows.
_DIALECT = """header=false, quote='"', escape='"', comment='', null_padding=true, strict_mode=false"""
_LIST_CELL = re.compile(r"\s*(array\(|tensor\()?[\[(]")
_HEAD_BYTES = 2**16
_SMALL_FILE_BYTES = 2**22
_FRAME_CELL_BYTES = 1000  # An estimate that allows for cells that are lists.
# No downloads, no temporary files, and prompt release of memory.
_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "temp_directory": "",
    "enable_external_file_cache": False,
    "allocator_flush_threshold": "1MB",
    "allocator_bulk_deallocation_flush_threshold": "1MB",
    "disabled_optimizers": "common_subexpressions",  # Quadratic in the number of columns.
}


def read_text(path: Path, columns: ColumnOptions) -> RawDataset:
    with open_as_utf8(path, columns.encoding) as text_path:
        with text_path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        if head.count(0) > len(head) / 8:  # UTF-16 or UTF-32, which may be valid UTF-8 too.
            raise create_encoding_error(columns.encoding)
        if not _is_whitespace_separated(head.decode(errors="ignore"), columns):
            # DuckDB detects only commas between quoted cells.
            quoted = re.match(rb'(?:\xef\xbb\xbf)?"[^"\n]*"([;|\t])"', head)
            return _read_delimited(text_path, quoted[1].decode() if quoted else None, columns)
        if (raw := _read_numeric_matrix(text_path, head.decode("utf-8-sig", "ignore"), columns)) is not None:
            return raw
        with collapse_whitespace(text_path) as collapsed_path:
            return _read_delimited(collapsed_path, " ", columns)


def _is_whitespace_separated(head: str, columns: ColumnOptions) -> bool:
    """Return whether most lines have spaces, and the header or most lines have no other delimiter."""
    lines = [line for line in head.removeprefix("\ufeff").splitlines()[:MAX_HEADER_ROW] if line.strip()]
    spaced_lines = [line for line in lines if " " in line.strip()]
    plain_lines = [line for line in spaced_lines if not re.search("[,;|\t]", line)]
    if len(spaced_lines) <= len(lines) / 2:
        return False
    return len(plain_lines) > len(lines) / 2 or any(_is_header(line.split(), columns) for line in plain_lines)


def _read_numeric_matrix(path: Path, head: str, columns: ColumnOptions) -> RawDataset | None:
    """Read whitespace-separated numbers with NumPy, which is faster. Return None if a cell needs parsing."""
    first_line, _, other_lines = head.partition("\n")
    if not other_lines.strip() or not _is_header(names := first_line.removeprefix("#").split(), columns):
        return None
    validate_line_count(path, len(names))
    try:
        matrix = np.loadtxt(path, comments=None, skiprows=1, encoding="utf-8-sig", ndmin=2)
    except ValueError:
        return None

    def get_numbers(name: str, is_id: bool) -> np.ndarray | None:
        cells = matrix[:, names.index(name)]
        is_exact_id = is_id and abs(cells).max() < 2**53 and (cells == cells.round()).all()
        return cells.astype(np.int64 if is_exact_id else np.float64)

    if matrix.shape[1] != len(names):
        return None
    return read_numeric_columns("delimited text", names, get_numbers, columns, first_row_number=2)


def _read_delimited(path: Path, delimiter: str | None, columns: ColumnOptions) -> RawDataset:
    with _connect(path.stat().st_size) as database:
        file = _build_file_sql(path)
        options = _DIALECT + (f", delim={quote_literal(delimiter)}" if delimiter else "")
        sniffed = f"sniff_csv({file}, {options}, all_varchar=true, sample_size=256)"
        ((delimiter, width),) = database.execute(f"SELECT Delimiter, len(Columns) FROM {sniffed}").fetchall()
        assert delimiter is not None
        validate_line_count(path, width)
        # An extra column detects rows that are too long. Only the padding of short rows is NULL.
        cells = [f"c{index}" for index in range(width + 1)]
        types = ", ".join(f"{cell}: 'VARCHAR'" for cell in cells)
        source = (
            f"read_csv({file}, {_DIALECT}, auto_detect=false, "
            f"delim={quote_literal(delimiter)}, nullstr=chr(1), "
            f"columns={{{types}}}, hive_partitioning=false, buffer_size=8000000, parallel=true)"
        )
        serial_source = source.removesuffix("true)") + "false)"
        rows = database.execute(f"FROM {serial_source} LIMIT {MAX_HEADER_ROW}").fetchall()
        head = [[(cell or "").strip() for cell in row] for row in rows]
        header_index = find_header_row(head, columns)
        table_columns = [
            _describe_text_column(name, cell, samples)
            for name, cell, *samples in zip(head[header_index], cells, *head[header_index + 1 :], strict=True)
        ]
        query = Query(
            database,
            source,
            table_columns,
            header_index + 1,
            _build_row_error_sql(rows[header_index], cells, delimiter),
        )
        try:
            return read_cells(query, "delimited text", columns)
        except duckdb.Error as error:
            if "parallel" not in str(error):
                raise
            # Multiline cells.
            return read_cells(replace(query, source=serial_source), "delimited text", columns)


def read_parquet(path: Path, columns: ColumnOptions) -> RawDataset:
    with _connect(path.stat().st_size) as database:
        file = quote_literal(glob.escape(str(path.resolve())))
        return _read_typed(database, f"read_parquet({file})", "Parquet", columns)


def read_json(path: Path, columns: ColumnOptions) -> RawDataset:
    # Infer types from all rows: a sample with only integers would round the other values.
    options = "sample_size=-1, map_inference_threshold=-1, field_appearance_threshold=0"
    with _connect(path.stat().st_size) as database:
        database.execute(f"CREATE TEMP TABLE dataset AS FROM read_json({_build_file_sql(path)}, {options})")
        return _read_typed(database, "dataset", "JSON Lines", columns)


def read_sheet(names: list[str], arrays: list[Any], row_errors: Any, columns: ColumnOptions) -> RawDataset:
    """Read the Arrow columns `arrays`, of numbers or text. `row_errors` holds `RowError` values."""
    import pyarrow as pa

    cells = [f"c{index}" for index in range(len(arrays))]
    table = pa.Table.from_arrays([*arrays, row_errors], [*cells, "row_error"])
    with _connect(table.nbytes) as database:
        database.register("sheet", table)
        table_columns = [
            _describe_text_column(name, cell, array[:MAX_HEADER_ROW].to_pylist())
            if pa.types.is_string(array.type)
            else Column(name, cell, is_text=False)
            for name, cell, array in zip(names, cells, arrays, strict=True)
        ]
        return read_cells(Query(database, "sheet", table_columns, 0, "row_error"), "spreadsheet", columns)


def read_frame(frame: Any, columns: ColumnOptions) -> RawDataset:
    with _connect(_FRAME_CELL_BYTES * math.prod(getattr(frame, "shape", [_SMALL_FILE_BYTES]))) as database:
        database.execute(f"SET pandas_analyze_sample = {2**40}")
        database.register("dataset", frame)
        return _read_typed(database, "dataset", "data frame", columns)


def compute_episode_ids(names: Any) -> np.ndarray | None:
    """Return the ids for an Arrow table with the single column `name`, or None if a name is blank."""
    with _get_shared_database(os.getpid()).cursor() as database:
        query = Query(database.register("names", names), "names", [Column("name", "name", is_text=True)])
        (ids,) = query.fetch([build_episode_id_sql(query.columns)])
    return None if (ids == BLANK_ID).any() else ids


@functools.cache
def _get_shared_database(process_id: int) -> duckdb.DuckDBPyConnection:
    return duckdb.connect(config=_SETTINGS)


@contextlib.contextmanager
def _connect(source_bytes: int) -> Iterator[duckdb.DuckDBPyConnection]:
    # Connecting takes longer than reading a small file, but only closing a database frees all its memory.
    is_small = source_bytes < _SMALL_FILE_BYTES
    try:
        with (
            _get_shared_database(os.getpid()).cursor()
            if is_small
            else duckdb.connect(config=_SETTINGS) as database
        ):
            database.execute("SET enable_progress_bar = false")
            yield database
    except duckdb.Error as error:
        if "unicode" in str(error).lower() or "utf-8" in str(error).lower():
            raise create_encoding_error(None) from error
        if "line size" in str(error).lower():
            raise InputError(
                "A row is longer than 2 MB, the maximum for text. Use .parquet or .npz."
            ) from error
        cause = str(error).splitlines()[0].partition("Error: ")[2]
        raise InputError(f"The file is truncated, damaged or of another format. {cause}") from error


def _build_file_sql(path: Path) -> str:
    """Return the SQL arguments for the uncompressed file at `path`, with globs escaped."""
    return f"{quote_literal(glob.escape(str(path.resolve())))}, compression='none'"


def _describe_text_column(name: str, sql: str, samples: list[str]) -> Column:
    is_list = bool(_LIST_CELL.match(next(filter(None, samples), "")))
    return replace(Column.from_text_column(name, sql, is_list), has_commas="," in "".join(samples))


def _build_row_error_sql(header: tuple[str | None, ...], cells: list[str], delimiter: str) -> str:
    """Return SQL for a row's `RowError`. The second case cheaply accepts nearly every row."""
    last_named_index = max(index for index, name in enumerate(header) if name and name.strip())
    width = min(sum(name is not None for name in header), len(cells) - 1)
    last, extra_cells = cells[last_named_index], cells[width:]
    # Appending to a file may repeat its header. The first cell may differ by a byte-order mark.
    is_header = " AND ".join(
        f"{cells[index]} = {quote_literal(header[index] or '')}"
        for index in range(last_named_index, min(last_named_index, 1) - 1, -1)
    )
    return f"""CASE
        WHEN {is_header} THEN {RowError.BLANK}
        WHEN {last} >= '!' AND {extra_cells[0]} IS NULL AND NOT contains({last}, chr(10)) THEN 0
        WHEN trim(concat({", ".join(cells)})) = '' THEN {RowError.BLANK}
        WHEN {last} IS NULL THEN {RowError.SHORT}
        WHEN trim(concat({", ".join(extra_cells)})) <> '' THEN {RowError.LONG}
        WHEN len(split(split_part({last}, chr(10), 2), {quote_literal(delimiter)})) > {last_named_index}
            THEN {RowError.OPEN_QUOTE}
        ELSE 0 END::TINYINT"""


def find_header_row(head: list[list[str]], columns: ColumnOptions) -> int:
    """Return the first row that names an observation and an action, or else the first full row."""
    filled_counts = [sum(map(bool, row)) for row in head]
    if not any(filled_counts):
        raise InputError("The dataset is empty: it has no rows.")
    for index, row in enumerate(head):
        if _is_header(row, columns):
            return index
    return next(index for index, count in enumerate(filled_counts) if count >= max(1, max(filled_counts) - 1))


def _is_header(names: list[str], columns: ColumnOptions) -> bool:
    with contextlib.suppress(InputError):
        return bool(assign_roles(names, columns))
    return False


def _read_typed(
    database: duckdb.DuckDBPyConnection, source: str, layout: str, columns: ColumnOptions
) -> RawDataset:
    relation = database.sql(f"FROM {source}")
    table_columns = [
        column
        for name, data_type in zip(relation.columns, relation.types, strict=True)
        for column in _iter_typed_columns(database, source, name.strip(), _quote_identifier(name), data_type)
    ]
    return read_cells(
        Query(database, source, table_columns, columns_per_query=max(4, len(table_columns) // 4)),
        layout,
        columns,
    )


def _quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _iter_typed_columns(database: Any, source: str, name: str, sql: str, data_type: Any) -> Iterator[Column]:
    if data_type.id in ("struct", "tuple"):
        for index, (key, child) in enumerate(data_type.children):
            field = f"struct_extract_at({sql}, {index + 1})"
            yield from _iter_typed_columns(database, source, f"{name}.{key or index}", field, child)
        return
    cell = sql
    length_expressions: list[str] = []
    while data_type.id in ("list", "array"):
        sql, data_type = f"flatten({sql})" if length_expressions else sql, data_type.children[0][1]
        length_expressions.append(f"len({cell}{'[1]' * len(length_expressions)})")
    is_list, shape = bool(length_expressions), ()
    if len(length_expressions) > 1:  # The shape distinguishes channels-first from channels-last images.
        query = (
            f"SELECT {', '.join(length_expressions)} FROM {source} WHERE {length_expressions[-1]} > 0 LIMIT 1"
        )
        (shape,) = database.execute(query).fetchall() or [()]
    if data_type.id.startswith(("timestamp", "date")) and not is_list:
        yield Column(name, f"epoch({sql})", is_text=False)
    elif re.fullmatch(r"u?(tiny|small|big|huge)int|u?integer|float|double|decimal|boolean", data_type.id):
        yield Column(name, sql, is_text=False, is_list=is_list, shape=shape)
    elif is_list:
        yield Column.from_text_column(name, f"{sql}::VARCHAR", is_list=True)
    else:
        sql = f"({sql} ->> '$')" if str(data_type) == "JSON" else f"{sql}::VARCHAR"
        first = database.execute(f"SELECT {sql} FROM {source} WHERE {sql} <> '' LIMIT 1").fetchall()
        yield Column.from_text_column(name, sql, is_list=bool(first and _LIST_CELL.match(first[0][0])))
