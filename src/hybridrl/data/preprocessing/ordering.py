"""Sorting of a raw dataset's rows into time order, and interpretation of its step column."""

import numpy as np

from hybridrl.core.errors import InputError
from hybridrl.data.preprocessing.validation import validate_finite
from hybridrl.data.schema.column_mapping import ID_ROLES, format_column_option
from hybridrl.data.schema.raw_dataset import ParseReport, RawDataset

_MIN_TUPLES_WITH_REPEAT = 100  # Among this many independent transitions, an episode step must repeat.
_MAX_DECREASING_FRACTION = 0.4  # Of the intervals of a clock whose rows are in order.


def order_rows(raw: RawDataset, report: ParseReport) -> tuple[np.ndarray, np.ndarray]:
    """Return the row indices in time order, and a mask of the rows that precede an episode boundary.

    Boundaries come from the env, episode, start and step columns, not from the end flags.
    """
    ids, steps = _compute_group_ids(raw), raw.arrays.get("step")
    rows = np.arange(len(raw.arrays["action"]))
    boundaries = np.zeros(len(rows), bool)
    if ids is not None:
        changes = ids[1:] != ids[:-1]
        step_decreases = steps is not None and ((steps[1:] <= steps[:-1]) & ~changes).any()
        if step_decreases or not are_distinct(ids[np.append(True, changes)]):
            rows = _sort_by_group(raw, ids, steps)
            group_roles = " and ".join(role for role in ID_ROLES if role in raw.arrays)
            report.rules.append(
                f"Rows are grouped by {group_roles}{'' if steps is None else ' and ordered by step'}."
            )
            changes = np.diff(ids[rows]) != 0
        boundaries[:-1] = changes
    elif steps is not None and not raw.get_parts("next_obs") and are_distinct(steps):
        rows = np.argsort(steps, kind="stable")
    if steps is None and _is_unordered(times := raw.arrays.get("time"), rows, boundaries):
        rows = np.lexsort([column for column in (times, ids) if column is not None])
        if ids is not None:
            ordered_ids = ids[rows]
            boundaries[:-1] = ordered_ids[1:] != ordered_ids[:-1]
        report.rules.append("Rows are ordered by time.")
    if steps is not None:
        ordered_steps = steps[rows]
        boundaries[:-1] |= ordered_steps[1:] <= ordered_steps[:-1]
    if "start" in raw.arrays:
        boundaries[:-1] |= raw.arrays["start"][rows[1:]] == 1
    return rows, boundaries


def _is_unordered(times: np.ndarray | None, rows: np.ndarray, boundaries: np.ndarray) -> bool:
    """Return whether `times` decrease too often to be a clock that restarts, as when the newest is first."""
    if times is None or boundaries[:-1].all():
        return False
    intervals = np.diff(times[rows].astype(np.float64))[~boundaries[:-1]]
    return bool((intervals < 0).mean() > _MAX_DECREASING_FRACTION)


def count_environments(raw: RawDataset) -> int:
    return len(np.unique(raw.arrays["env"])) if "env" in raw.arrays else 1


def _compute_group_ids(raw: RawDataset) -> np.ndarray | None:
    """Return an id for each row that is shared by the rows of one environment instance and episode."""
    columns = []
    for role in ID_ROLES if count_environments(raw) > 1 else ("episode",):
        if (ids := raw.arrays.get(role)) is not None:
            validate_finite(raw, role)
            if ids.dtype.kind not in "iuf" or ids.min() < 0:  # Order names by first occurrence.
                _, first_rows, codes = np.unique(ids, return_index=True, return_inverse=True)
                ids = first_rows[codes]
            columns.append(ids)
    if len(columns) < 2:
        return columns[0] if columns else None
    env, episode = (np.unique(ids, return_inverse=True)[1] for ids in columns)
    return env * (episode.max() + 1) + episode


def _sort_by_group(raw: RawDataset, ids: np.ndarray, steps: np.ndarray | None) -> np.ndarray:
    if steps is None:
        return np.argsort(ids, kind="stable")
    rows = np.lexsort((steps, ids))
    later, earlier = rows[1:], rows[:-1]
    repeats = (ids[later] == ids[earlier]) & (steps[later] == steps[earlier])
    if not repeats.any():
        return rows
    # Appended recordings reuse ids. That is unambiguous only if each restarts its step count.
    repeated_row, rows = later[repeats][0], np.argsort(ids, kind="stable")
    later, earlier = rows[1:], rows[:-1]
    step_decreases = (ids[later] == ids[earlier]) & (steps[later] <= steps[earlier])
    restart_steps = steps[later][step_decreases]
    if (restart_steps != np.nanmin(steps)).any():
        raise InputError(
            f"In {raw.describe_cell('step', repeated_row)}: its episode has step {steps[repeated_row]:g} "
            "twice. Remove the duplicate, or name all columns that identify an episode, as in "
            + format_column_option("episode", "NAME,NAME")
        )
    return rows


def resolve_steps(
    raw: RawDataset,
    rows: np.ndarray,
    ends: np.ndarray | None,
    observation_indices: np.ndarray,
    next_observation_indices: np.ndarray,
    report: ParseReport,
) -> np.ndarray | None:
    """Return the step column if it counts steps since each reset, or None for a clock or a running total."""
    if "step" not in raw.arrays:
        return None
    raw_steps = raw.arrays["step"][rows]
    if raw_steps.min() < 0 or raw_steps.max() >= 2**31:
        return None
    if (steps := raw_steps.astype(np.int64, copy=False)) is not raw_steps and (steps != raw_steps).any():
        return None
    are_independent = ends is None or ends.all()  # Some datasets flag every independent row as an end.
    if raw.header.is_native or (
        are_independent and (len(steps) < _MIN_TUPLES_WITH_REPEAT or not are_distinct(steps))
    ):
        return steps
    if ends is None or _is_running_total(steps, ends):
        report.rules.append("The step column does not count steps from a reset, so it only gives order.")
        return None
    first_steps, strides = (
        steps[find_starts(ends)],
        np.diff(steps)[next_observation_indices[:-1] == observation_indices[1:]],
    )
    if 2 * np.count_nonzero(strides == 1) < len(strides):
        report.rules.append("The step column does not count single steps, so it only gives order.")
        if not raw.get_parts("next_obs") and len(first_steps) > 1:
            report.problems.append(
                f"The step column moves by {np.median(strides):g} from row to row. If steps were left out, "
                "the next row does not hold the next observation. If it is a clock, pass "
                + format_column_option("step", "")
            )
        return None
    if first_steps.min() == 1 and 2 * np.count_nonzero(first_steps == 1) > len(first_steps):
        report.rules.append("The step column counts from 1.")
        return steps - 1
    return steps


def _is_running_total(steps: np.ndarray, ends: np.ndarray) -> bool:
    """Return whether `steps` continue across resets, in one or several environment instances."""
    first_steps, last_steps = np.sort(steps[find_starts(ends)]), np.sort(steps[ends])
    later_first_steps = first_steps[first_steps > first_steps[0]]
    # Each later episode continues the count of one that ended. An autoreset may add a step.
    is_continued = np.isin(later_first_steps - last_steps[: len(later_first_steps)], (1, 2)).all()
    return len(later_first_steps) > 0 and bool(is_continued or are_distinct(steps))


def find_run_ends(ids: np.ndarray) -> np.ndarray:
    """Return a mask of the last row of each run of equal `ids`."""
    changes = ids[1:] != ids[:-1]
    return np.append(changes, True)


def find_starts(ends: np.ndarray) -> np.ndarray:
    """Return a mask of each episode's first row. `ends[-1]` is always true, so it rolls to row 0."""
    return np.roll(ends, 1)


def compute_step_indices(ends: np.ndarray) -> np.ndarray:
    """Return each row's index within its episode."""
    index = np.arange(len(ends))
    return index - np.maximum.accumulate(np.where(find_starts(ends), index, 0))


def are_distinct(values: np.ndarray) -> bool:
    values = np.sort(values)
    return bool((values[1:] != values[:-1]).all())


def shift_up(mask: np.ndarray) -> np.ndarray:
    """Return `mask` shifted by one row, so that each row has the value of the next."""
    return np.append(mask[1:], False)
