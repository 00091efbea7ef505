"""Breaks in a recording: gaps in its clock, and rows that `drop_invalid_rows` drops."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from hybridrl.core.errors import InputError
from hybridrl.data.arrays.allocation import RowView, iter_blocks, materialize
from hybridrl.data.schema.column_mapping import FLAG_ROLES, ID_ROLES, format_column_option, format_count
from hybridrl.data.schema.raw_dataset import ParseReport, RawDataset

_MAX_INTERVAL = 1.6  # In periods. One missing row makes an interval of 2.
_MAX_JITTER = 0.3  # In periods.
_MIN_REGULAR_FRACTION = 0.75
_MIN_INTERVAL_COUNT = 4


def count_missing_rows(
    raw: RawDataset, role: str, rows: np.ndarray, ends: np.ndarray, report: ParseReport
) -> np.ndarray | None:
    """Return how many rows the clock shows to be missing after each of `rows`, or None if it shows none.

    Args:
        raw: The dataset.
        role: The role of the column that holds the clock.
        rows: The row indices in time order.
        ends: A mask of each episode's last row.
        report: Receives a description of the gaps.
    """
    times = raw.arrays[role][rows].astype(np.float64)
    intervals = np.where(ends, np.nan, np.diff(times, append=np.nan))
    known_intervals = intervals[np.isfinite(intervals)]
    name = raw.names.get(role, [role])[0]
    if np.isnan(times).all():
        report.problems.append(
            f"'{name}' holds no readable time, so it is not checked for gaps. Save it as ISO 8601, "
            f"or ignore it with {format_column_option(role, '')}"
        )
    if len(known_intervals) < _MIN_INTERVAL_COUNT:
        return None
    period = np.median(known_intervals)
    if not period > 0 or (abs(known_intervals / period - 1) <= _MAX_JITTER).mean() < _MIN_REGULAR_FRACTION:
        report.rules.append(f"'{name}' has no regular period, so it is not checked for gaps.")
        return None
    # A clock that runs backward, as at the end of daylight saving time, gives no count.
    if not (is_gap := (intervals > _MAX_INTERVAL * period) | (intervals <= 0)).any():
        return None
    first = is_gap.argmax()
    report.rules.append(
        f"The clock advances by {period:g} a row, and no transition crosses its "
        f"{format_count(is_gap.sum(), 'gap')}. The first is {intervals[first]:g} long, after "
        f"{raw.describe_cell(role, rows[first])}."
    )
    return np.where(is_gap, np.clip(np.round(intervals / period) - 1, 1, 2**20), 0).astype(np.int64)


def repair_ordering_columns(raw: RawDataset) -> tuple[RawDataset, np.ndarray]:
    """Return `raw` without unreadable ids and steps, and a mask of its remaining rows that had one.

    With a step column such rows are removed, which leaves a gap in the steps. Without one they take the id
    of the row above, so that they still separate their neighbors.
    """
    row_count = len(raw.arrays["action"])
    invalid = np.zeros(row_count, bool)
    roles = [role for role in (*ID_ROLES, "step") if role in raw.arrays]
    for role in roles:
        invalid |= _find_non_finite_rows(raw.arrays[role])
    if not invalid.any() or any(len(array) != row_count for array in raw.arrays.values()):
        return raw, np.zeros(row_count, bool)
    _validate_some_remain(invalid)
    if "step" not in raw.arrays:
        filled = {role: _fill_from_neighbors(raw.arrays[role], invalid) for role in roles}
        return replace(raw, arrays=raw.arrays | filled), invalid
    kept = np.flatnonzero(~invalid)
    file_ends = np.searchsorted(kept, np.cumsum([count for _, count in raw.files]))
    return replace(
        raw,
        arrays={key: materialize(RowView(array, kept)) for key, array in raw.arrays.items()},
        row_numbers=kept if raw.row_numbers is None else raw.row_numbers[kept],
        files=tuple(zip(dict(raw.files), np.diff(file_ends, prepend=0).tolist(), strict=True)),
    ), invalid[kept]


def repair_invalid_cells(
    raw: RawDataset, exempt_rows: Mapping[str, np.ndarray | None]
) -> tuple[RawDataset, dict[str, np.ndarray]]:
    """Return `raw` with a finite placeholder in each invalid cell, and the invalid rows of each array.

    The rows stay in place until they are dropped, so that steps are still counted correctly.

    Args:
        raw: The dataset.
        exempt_rows: For each array to repair, the rows that may be blank, if any.
    """
    arrays, invalid_rows = dict(raw.arrays), {}
    for key, exempt in exempt_rows.items():
        non_finite = _find_non_finite_rows(arrays[key])
        if (invalid := non_finite if exempt is None else non_finite & ~exempt).any():
            _validate_some_remain(non_finite)
            invalid_rows[key] = invalid
            if key in ("reward", *FLAG_ROLES):
                arrays[key] = np.where(invalid, 0, arrays[key])
            else:
                arrays[key] = _fill_from_neighbors(arrays[key], non_finite, invalid)
    return replace(raw, arrays=arrays), invalid_rows


def _find_non_finite_rows(array: np.ndarray) -> np.ndarray:
    non_finite = np.zeros(len(array), bool)
    if array.dtype.kind == "f":
        for block in iter_blocks(array):
            non_finite[block] = ~np.isfinite(array[block]).all(axis=tuple(range(1, array.ndim)))
    return non_finite


def _fill_from_neighbors(
    array: np.ndarray, non_finite: np.ndarray, targets: np.ndarray | None = None
) -> np.ndarray:
    """Return a copy of `array` in which `targets`, or else all `non_finite` rows, repeat a finite row."""
    rows = np.arange(len(array))
    donors = np.maximum.accumulate(np.where(non_finite, non_finite.argmin(), rows))
    return materialize(RowView(array, donors if targets is None else np.where(targets, donors, rows)))


def _validate_some_remain(invalid: np.ndarray) -> None:
    if invalid.all():
        raise InputError("drop_invalid_rows leaves no transition: every row has an unreadable cell.")
