"""Excel and OpenDocument workbooks. Each sheet that has an observation and an action is a table."""

import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import python_calamine

from hybridrl.core.errors import InputError
from hybridrl.data.arrays.allocation import get_memory_limit
from hybridrl.data.io.formats import duckdb_tables
from hybridrl.data.io.formats.arrow_columns import convert_from_numpy
from hybridrl.data.io.formats.duckdb_cells import RowError
from hybridrl.data.io.formats.text_files import validate_text_size
from hybridrl.data.schema.column_mapping import ColumnOptions, MissingColumnError
from hybridrl.data.schema.raw_dataset import RawDataset, prefix_errors

_MEMORY_PER_BYTE = 4  # Of the uncompressed XML.
_BYTES_PER_CELL = 64  # Blank cells up to a sheet's last row and column are allocated too.
_CELL_PATTERN = re.compile(rb'<c r="([A-Z]{1,3})(\d{1,7})"[^>]*(?<!/)>')
_DIMENSION_PATTERN = re.compile(rb'<dimension ref="\w+:([A-Z]{1,3})(\d{1,7})"')


def read(path: Path, columns: ColumnOptions) -> list[tuple[str, RawDataset]]:
    """Return the name and the dataset of each sheet. The first reports the sheets that were skipped."""
    with zipfile.ZipFile(path) as archive:
        validate_text_size(
            sum(member.file_size for member in archive.infolist()), get_memory_limit() / _MEMORY_PER_BYTE
        )
        for name in archive.namelist():
            if name.startswith("xl/worksheets/"):
                _validate_declared_range(archive, name)
    datasets: list[tuple[str, RawDataset]] = []
    errors: dict[str, tuple[int, MissingColumnError]] = {}
    try:
        with python_calamine.load_workbook(path) as workbook:
            for sheet_name in workbook.sheet_names:
                sheet = workbook.get_sheet_by_name(sheet_name, load_merged_cells=False)
                _validate_range(*(index + 1 for index in sheet.end or (0, 0)))
                if rows := sheet.to_python(skip_empty_area=False):
                    try:
                        with prefix_errors(name := f"sheet '{sheet_name}'"):
                            datasets.append((name, _read_sheet(rows, columns)))
                    except MissingColumnError as error:
                        errors[name] = len(rows), error
    except python_calamine.CalamineError as error:
        raise InputError(f"The workbook is truncated or damaged: {error}.") from error
    if not datasets:
        raise (
            max(errors.values(), key=lambda entry: entry[0])[1]
            if errors
            else InputError("The workbook is empty.")
        )
    rules = [f"Not read, since it has no observation or no action: {name}." for name in errors]
    return [(datasets[0][0], datasets[0][1].add_notes(rules)), *datasets[1:]]


def _validate_declared_range(archive: zipfile.ZipFile, name: str) -> None:
    """Reject the sheet `name` before calamine allocates its range, which aborts the process if it fails."""
    with archive.open(name) as file:
        head = file.read(4096)
        # The declared range includes cells that have only a format, so it is an upper bound.
        if _fits_in_memory(*_measure_range(_DIMENSION_PATTERN, head)):
            return
        _validate_range(*_measure_range(_CELL_PATTERN, head + file.read()))


def _measure_range(pattern: re.Pattern[bytes], xml: bytes) -> tuple[int, int]:
    """Return the highest row number and column number among the cell references that `pattern` finds."""
    row_count, columns = 0, set()
    for match in pattern.finditer(xml):
        row_count = max(row_count, int(match[2]))
        columns.add(match[1])
    numbers = (sum((letter - 64) * 26**power for power, letter in enumerate(name[::-1])) for name in columns)
    return row_count, max(numbers, default=0)


def _fits_in_memory(row_count: int, column_count: int) -> bool:
    return row_count * column_count * _BYTES_PER_CELL <= get_memory_limit()


def _validate_range(row_count: int, column_count: int) -> None:
    if not _fits_in_memory(row_count, column_count):
        raise InputError(
            f"A sheet spans {row_count:,} rows and {column_count:,} columns, which exceeds the memory limit. "
            "Delete any value in a cell far outside the table, or save the table as CSV."
        )


def _read_sheet(rows: list[list[Any]], columns: ColumnOptions) -> RawDataset:
    head = [[_format_cell(cell).strip() for cell in row] for row in rows[: duckdb_tables.MAX_HEADER_ROW]]
    header_index = duckdb_tables.find_header_row(head, columns)
    header, blank_row = rows[header_index], [""] * len(rows[0])
    is_skipped = np.array([row in (header, blank_row) for row in rows])
    is_skipped[:header_index] = True
    if is_skipped.all():
        raise MissingColumnError("The dataset is empty: it has no rows.")
    # Skipped rows stay, as copies of a valid one, so that messages give the sheet's row numbers.
    placeholder = rows[is_skipped.argmin()]
    for index in np.flatnonzero(is_skipped):
        rows[index] = placeholder
    arrays = [_convert_cells(cells) for cells in zip(*rows, strict=True)]
    row_errors = convert_from_numpy(np.where(is_skipped, RowError.BLANK, 0).astype(np.int8))
    return duckdb_tables.read_sheet(head[header_index], arrays, row_errors, columns)


def _convert_cells(cells: tuple[Any, ...]) -> pa.Array:
    """Return a column of numbers, or of text if any cell is not a number."""
    if set(map(type, cells)) <= {float, int, bool}:
        return convert_from_numpy(np.array(cells, np.float64))
    return pa.array(list(map(_format_cell, cells)), pa.string())


def _format_cell(cell: Any) -> str:
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)
