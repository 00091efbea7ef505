"""Parsing of a DuckDB table's cells into numeric arrays, with NaN for a blank."""

import enum
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hybridrl.core.errors import InputError
from hybridrl.data.io.formats.text_cells import MAX_SUGGESTED_CATEGORIES, explain_text
from hybridrl.data.preprocessing.validation import DROP_HINT
from hybridrl.data.schema.column_mapping import (
    FLAG_ROLES,
    ID_ROLES,
    MASK_ROLES,
    OBSERVATION_ROLES,
    ColumnOptions,
    assign_roles,
    get_role,
)
from hybridrl.data.schema.raw_dataset import HEADER_KEY, DatasetHeader, RawDataset

BLANK_ID = 1 - 2**63
_BLANKS = "('', 'na', 'n/a', '#n/a', '<na>', 'null', 'none')"
_DATE_FORMATS = [
    separator.join([*fields, year])
    for year in ("%y", "%Y")
    for fields in (("%d", "%m"), ("%m", "%d"), ("%d", "%b"), ("%d", "%B"), ("%b", "%d,"), ("%B", "%d,"))
    for separator in "/.- "
]
_TIME_FORMATS = (" %H:%M:%S", " %H:%M", " %H:%M:%S.%f", " %I:%M:%S %p", " %I:%M %p", "")


class RowError(enum.IntEnum):
    BLANK = 1
    SHORT = 2
    LONG = 3
    OPEN_QUOTE = 4


_ROW_ERROR_MESSAGES = {
    RowError.SHORT: "fewer cells than the header. The file may be truncated",
    RowError.LONG: "more cells than the header",
    RowError.OPEN_QUOTE: "a quote that is not closed, so it includes the rows below it",
}


@dataclass(frozen=True)
class Column:
    name: str  # From the file. It is never interpolated into SQL.
    sql: str
    is_text: bool
    is_list: bool = False
    shape: tuple[int, ...] = ()  # Of a cell of nested lists.
    has_commas: bool = False  # Its first cells contain commas, so strict parsing would fail.
    role: str = ""
    use_float32: bool = False  # Whether float32 is enough for observations and actions.
    categories: Sequence[str] = ()  # The text values that are read as 0, 1, 2.

    @classmethod
    def from_text_column(cls, name: str, sql: str, is_list: bool) -> Column:
        if is_list:  # In the notation of JSON, Python or NumPy.
            stripped = rf"regexp_replace({sql}, 'array|tensor|dtype=[\w.]+|np\.\w+', '', 'g')"
            sql = rf"regexp_extract_all({stripped}, '[^\[\](),;\s]+')"
        return cls(name, sql, True, is_list)

    def build_number_sql(self, parse: Callable[[str, str], str]) -> str:
        """Return SQL for the cell as a number. Unparsable text becomes infinity, which is invalid data."""
        if self.categories:
            return self._build_category_sql()
        if not self.is_text:
            return self.sql
        use_float32 = self.role in (*FLAG_ROLES, *MASK_ROLES) or (
            self.role in (*OBSERVATION_ROLES, "action") and self.use_float32
        )
        value = f"try_cast({parse(self.sql, self.role)} AS {'FLOAT' if use_float32 else 'DOUBLE'})"
        is_blank = f"coalesce({self.sql}, '') = ''"
        if parse is not _parse_strictly:  # The first pass omits this, which is slow to plan.
            is_blank += f" OR lower(trim({self.sql})) IN {_BLANKS}"
        return f"coalesce({value}, CASE WHEN {is_blank} THEN 'nan'::FLOAT ELSE 'inf'::FLOAT END)"

    def _build_category_sql(self) -> str:
        text, literals = f"trim({self.sql}::VARCHAR)", list(map(quote_literal, self.categories))
        cases = [
            f"WHEN {function}({text}) = {function}({literal}) THEN {index}"
            for function in ("", "lower")
            for index, literal in enumerate(literals)
        ]
        is_blank = f"lower(coalesce({text}, '')) IN {_BLANKS}"
        return f"CASE {' '.join(cases)} WHEN {is_blank} THEN 'nan'::FLOAT ELSE 'inf'::FLOAT END"

    def find_unparsed(self, values: np.ndarray) -> np.ndarray:
        """Return which `values` came from text that is not a finite number. A mask may hold -inf."""
        if not (self.is_text or self.categories):
            return np.zeros(len(values), bool)
        return values == np.inf if self.role in MASK_ROLES else np.isinf(values)


@dataclass(frozen=True)
class Query:
    database: Any
    source: str
    columns: list[Column]
    header_rows: int = 0
    row_error_sql: str = "0::TINYINT"  # Evaluates to a `RowError`, or 0.
    columns_per_query: int = sys.maxsize  # Lower it to save memory if the source is cheap to scan.

    def fetch(self, expressions: list[str], source: str | None = None) -> list[np.ndarray]:
        arrays: list[np.ndarray] = []
        for start in range(0, len(expressions), self.columns_per_query):
            batch = expressions[start : start + self.columns_per_query]
            select = ", ".join(f"{sql} AS v{index}" for index, sql in enumerate(batch))
            results = self.database.execute(f"SELECT {select} FROM {source or self.source}").fetchnumpy()
            arrays += map(_fill_nulls, results.values())
        return arrays

    def fetch_text(self, column: Column, row: int) -> str:
        query = f"SELECT {column.sql}::VARCHAR FROM {self.source} LIMIT 1 OFFSET {row}"
        return str(self.database.execute(query).fetchall()[0][0])

    def describe_cell(self, column: Column, row: int) -> str:
        """Return the location and content of a cell, for an error message."""
        return f"In row {row + 1}, column '{column.name}': {self.fetch_text(column, row)[:60]!r}"


def read_cells(query: Query, layout: str, columns: ColumnOptions) -> RawDataset:
    """Parse the columns of `query` that have a role: strictly, and if that fails, leniently."""
    by_name = {column.name: column for column in query.columns}
    roles = assign_roles([column.name for column in query.columns], columns)
    value_columns = [
        replace(
            by_name[name],
            role=get_role(key),
            use_float32=columns.use_float32,
            categories=columns.find_categories(name),
        )
        for key, names in roles.items()
        for name in names
        if key not in (*ID_ROLES, "time")
    ]
    id_names = {role: roles[role] for role in ID_ROLES if role in roles}
    ids = [build_episode_id_sql([by_name[name] for name in names]) for names in id_names.values()]
    scalars = [column for column in value_columns if not column.is_list]
    has_commas = any(column.has_commas for column in scalars)
    strict_expressions = (
        [] if has_commas else [column.build_number_sql(_parse_strictly) for column in scalars]
    )
    clock = by_name[roles.pop("time")[0]] if "time" in roles else None
    clocks = [] if clock is None or clock.is_list else [_build_time_sql(clock)]
    row_errors, *values = query.fetch([query.row_error_sql, *strict_expressions, *ids, *clocks])
    rows = _select_rows(row_errors, query.header_rows, columns.drop_invalid_rows)
    row_indices = np.arange(len(row_errors), dtype=np.min_scalar_type(len(row_errors)))[rows]
    cells, is_malformed = {}, row_errors[rows] != 0
    if clock and clocks:
        cells[clock.name], roles["time"] = (
            _complete_times(query, clock, values.pop()[rows], rows),
            [clock.name],
        )
    for role, (name, *_) in reversed(id_names.items()):
        cells[name], roles[role] = values.pop()[rows], [name]
        if (is_blank := (cells[name] == BLANK_ID) | is_malformed).any():
            if not columns.drop_invalid_rows:
                row = row_indices[is_blank.argmax()] + 1
                raise InputError(f"In row {row}, column '{name}': the value is blank.{DROP_HINT}")
            _, first_rows, codes = np.unique(cells[name], return_index=True, return_inverse=True)
            cells[name] = np.where(is_blank, np.nan, first_rows[codes])
    if is_malformed.any():  # Their cells are in the wrong columns, so they are no evidence of a format.
        rows = row_indices[~is_malformed]
    if has_commas or any(
        column.find_unparsed(parsed[rows]).any() for column, parsed in zip(scalars, values, strict=True)
    ):
        parse = _make_lenient_parser(
            _has_decimal_commas(
                query, [column for column in scalars if column.is_text and not column.categories], rows
            )
        )
        values.clear()
        values = query.fetch([column.build_number_sql(parse) for column in scalars])
        for column, parsed in zip(scalars, values, strict=True):
            _validate_parsed(
                query, column, column.find_unparsed(parsed[rows]), row_indices[~is_malformed], columns
            )
    for column in value_columns:
        parsed = (
            _read_list_column(query, column, row_indices, columns.drop_invalid_rows)
            if column.is_list
            else values.pop(0)[row_indices if is_malformed.any() else rows]
        )
        if columns.drop_invalid_rows and (is_malformed.any() or column.find_unparsed(parsed).any()):
            parsed = np.where(parsed == np.inf, np.nan, parsed)
            parsed[is_malformed] = np.nan
        cells[column.name] = parsed
    header_text = (
        query.fetch_text(by_name[HEADER_KEY], row_indices[0])
        if HEADER_KEY in by_name and len(row_indices)
        else ""
    )
    header = DatasetHeader.from_json_text(header_text) if header_text.strip() else DatasetHeader()
    other_names = [name for name in by_name if not any(name in names for names in id_names.values())]
    raw = RawDataset.from_columns(layout, roles, cells, other_names)
    return replace(raw, names=raw.names | id_names, header=header, row_numbers=row_indices + 1)


def _fill_nulls(values: Any) -> np.ndarray:
    if not hasattr(values, "mask"):  # `isinstance` would import numpy.ma.
        return values
    return np.where(values.mask, np.nan, values.data) if values.mask.any() else values.data


def quote_literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _select_rows(row_errors: np.ndarray, header_rows: int, keep_malformed: bool) -> slice | np.ndarray:
    """Return the rows that are not blank. A quote that is not closed hides rows, so it is always an error."""
    row_errors[:header_rows] = RowError.BLANK
    if (is_invalid := row_errors > (RowError.LONG if keep_malformed else RowError.BLANK)).any():
        raise InputError(
            f"Row {is_invalid.argmax() + 1} has {_ROW_ERROR_MESSAGES[row_errors[is_invalid.argmax()]]}."
        )
    is_blank = row_errors == RowError.BLANK
    return np.flatnonzero(~is_blank) if is_blank[header_rows:].any() else slice(header_rows, None)


def _validate_parsed(
    query: Query, column: Column, is_unparsed: np.ndarray, rows: np.ndarray, columns: ColumnOptions
) -> None:
    """Raise an `InputError` for unparsed cells. `drop_invalid_rows` allows them in up to half of `rows`."""
    is_text_column = is_unparsed.sum() > len(rows) / 2
    if not is_unparsed.any() or (columns.drop_invalid_rows and not is_text_column):
        return
    texts = []
    if is_text_column:
        sample = f"SELECT trim({column.sql}::VARCHAR) AS text FROM {query.source} LIMIT 100000"
        distinct = f"SELECT DISTINCT text FROM ({sample} OFFSET {rows[is_unparsed.argmax()]}) WHERE text > ''"
        results = query.database.execute(f"{distinct} ORDER BY 1 LIMIT {MAX_SUGGESTED_CATEGORIES + 1}")
        texts = [text for (text,) in results.fetchall()]
    location = query.describe_cell(column, rows[is_unparsed.argmax()])
    raise InputError(f"{location} {explain_text(column.name, texts, column.categories)}")


def _build_time_sql(column: Column) -> str:
    """Return SQL for a number or an ISO 8601 timestamp, in seconds."""
    if not column.is_text:
        return f"{column.sql}::DOUBLE"
    # The cast alone would read 11/02/26 as a date in the year 11.
    timestamp = f"epoch(try_cast({column.sql} AS TIMESTAMP))"
    starts_with_year = rf"regexp_matches({column.sql}, '^ *\d{{4}}[-/]')"
    return f"CASE WHEN {starts_with_year} THEN {timestamp} ELSE try_cast({column.sql} AS DOUBLE) END"


def _complete_times(query: Query, column: Column, times: np.ndarray, rows: slice | np.ndarray) -> np.ndarray:
    """Return `times`, or if most are unparsed, the column read as local dates or times of day.

    Only intervals matter, so of day-first and month-first dates the order with fewer jumps is taken.
    """
    if not column.is_text or np.isnan(times).sum() <= len(times) / 2:
        return times
    text = f"trim({column.sql})"
    sample_source = f"(SELECT {text} AS text FROM {query.source} LIMIT 8 OFFSET {query.header_rows})"
    format_lists = [[date + time for time in _TIME_FORMATS] for date in _DATE_FORMATS]
    matches = query.fetch(
        [f"try_strptime(text, {formats}) IS NOT NULL" for formats in format_lists], sample_source
    )
    candidates = query.fetch(
        [f"coalesce(try_cast(replace({text}, ',', '.') AS DOUBLE), epoch(try_cast({text} AS TIME)))"]
        + [
            f"epoch(try_strptime({text}, {formats}))"
            for formats, match in zip(format_lists, matches, strict=True)
            if match.any()
        ]
    )
    return min(
        (candidate[rows] for candidate in candidates),
        key=lambda seconds: (np.isnan(seconds).sum(), np.nansum(abs(np.diff(seconds)))),
    )


def build_episode_id_sql(columns: list[Column]) -> str:
    """Return SQL for an episode id: an integer is kept, and any other value is hashed to a negative one."""
    texts = [rf"regexp_replace(trim({column.sql}::VARCHAR), '^(\d+)[.,]0$', '\1')" for column in columns]
    is_present = " AND ".join(f"lower({text}) NOT IN {_BLANKS} AND lower({text}) <> 'nan'" for text in texts)
    # DuckDB casts both 1_23 and 12_3 to 123, so an integer must round-trip to the same text.
    spellings = [f"{columns[0].sql}::VARCHAR", texts[0]] if len(columns) == 1 else []
    integer_cases = [
        f"WHEN try_cast({text} AS BIGINT)::VARCHAR = {text} THEN try_cast({text} AS BIGINT)"
        for text in spellings
    ]
    hashed = f"-1 - (hash({', '.join(texts)}) >> 2)::BIGINT"
    return f"CASE {' '.join(integer_cases)} WHEN {is_present} THEN {hashed} ELSE {BLANK_ID} END"


def _parse_strictly(sql: str, role: str) -> str:
    return f"try_cast({sql} AS {'BOOLEAN' if role in (*FLAG_ROLES, *MASK_ROLES) else 'DOUBLE'})"


def _make_lenient_parser(has_decimal_commas: bool) -> Callable[[str, str], str]:
    """Return a slower parser that also accepts digit separators, booleans, U+2212 and timestamps as steps."""
    characters, replacements = (",−.\xa0\u202f", ".-") if has_decimal_commas else ("−,\xa0\u202f", "-")

    def parse(sql: str, role: str) -> str:
        number = f"try_cast(trim(translate({sql}, '{characters}', '{replacements}')) AS DOUBLE)"
        time = f", epoch(try_cast({sql} AS TIMESTAMP))" if role == "step" else ""
        if has_decimal_commas:  # `replace` suffices for most cells, and is much faster than `translate`.
            swapped = f"try_cast(replace({sql}, ',', '.') AS DOUBLE)"
            number = f"CASE WHEN NOT contains({sql}, '.') THEN {swapped} END, {number}"
        return f"coalesce({number}, try_cast(trim({sql}) AS BOOLEAN)::DOUBLE{time})"

    return parse


def _has_decimal_commas(query: Query, columns: list[Column], rows: slice | np.ndarray) -> bool:
    """Return whether the decimal mark is a comma. A possible thousands separator is no evidence."""

    def select_first_column(condition: str) -> str:
        cases = " ".join(
            f"WHEN {condition.replace('@', column.sql)} THEN {i}" for i, column in enumerate(columns)
        )
        return f"CASE {cases} ELSE -1 END" if cases else "-1"

    def match_decimal(mark: str, other: str) -> str:
        grouped = rf"\s*[-−+]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+([{other}]\d*)?\s*"
        is_number = r"regexp_full_match(@, '[-−+\d.,eE\s\pZ]+')"
        return f"contains(@, '{mark}') AND {is_number} AND NOT regexp_full_match(@, '{grouped}')"

    def describe_example(results: np.ndarray) -> str:
        row = np.arange(len(results))[rows][(results[rows] >= 0).argmax()]
        return query.describe_cell(columns[results[row]], row)

    conditions = (
        match_decimal(",", "."),
        match_decimal(".", ","),
        r"contains(@, ',') AND regexp_matches(@, '\d,\d')",
    )
    commas, points, any_comma = results = query.fetch(
        [select_first_column(condition) for condition in conditions]
    )
    has_commas, has_points, has_any = ((indices[rows] >= 0).any() for indices in results)
    if has_commas and has_points:
        raise InputError(
            f"{describe_example(commas)} has a decimal comma. "
            f"{describe_example(points)} has a point. Use one mark."
        )
    if has_any and not (has_commas or has_points):
        raise InputError(
            f"{describe_example(any_comma)} could have decimals or thousands. Save it with decimal points."
        )
    return bool(has_commas)


def _read_list_column(query: Query, column: Column, rows: np.ndarray, allow_invalid: bool) -> np.ndarray:
    """Return the cells of `rows`. With `allow_invalid`, a cell of another length is read as a blank."""
    element = replace(column, sql="element").build_number_sql(_make_lenient_parser(False))
    (lengths,) = query.fetch([f"coalesce(len({column.sql}), 0)"])
    (values,) = query.fetch([element], f"(SELECT unnest({column.sql}) AS element FROM {query.source})")
    is_kept = np.zeros(len(lengths), bool)
    is_kept[rows] = True
    if allow_invalid and lengths[rows].any():
        is_kept &= lengths == np.bincount(lengths[rows])[1:].argmax() + 1
    values = values if is_kept.all() else values[np.repeat(is_kept, lengths)]
    lengths = (lengths * is_kept)[rows]
    width = int(lengths[(lengths > 0).argmax()]) if len(rows) else 0
    if (is_ragged := (lengths != width) & (lengths != 0)).any():
        location = query.describe_cell(column, rows[is_ragged.argmax()])
        raise InputError(
            f"{location} has {lengths[is_ragged.argmax()]} values, but the rows above have {width}."
        )
    if (unparsed := column.find_unparsed(values)).any() and not allow_invalid:
        location = query.describe_cell(column, rows[lengths > 0][unparsed.argmax() // width])
        raise InputError(f"{location} is not a list of finite numbers.")
    shape = column.shape if column.shape and math.prod(column.shape) == width else (width,)
    if lengths.all():
        return values.reshape(len(rows), *shape)
    cells = np.full((len(rows), max(width, 1)), np.nan)
    cells[lengths > 0] = values.reshape(-1, max(width, 1))
    return cells.reshape(len(rows), *shape) if width else cells
