"""Validation of a raw dataset's types, shapes and values. Errors name the row and the column."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from hybridrl.core.action_masks import parse_action_masks
from hybridrl.core.errors import InputError
from hybridrl.core.transitions import ObservationStore
from hybridrl.data.arrays.allocation import iter_blocks, validate_row_count
from hybridrl.data.schema.column_mapping import FLAG_ROLES, ID_ROLES, MASK_ROLES, VECTOR_ROLES, get_role
from hybridrl.data.schema.raw_dataset import RawDataset

DROP_HINT = " To drop such rows, pass drop_invalid_rows=True or --drop-invalid-rows."


def validate_arrays(raw: RawDataset) -> RawDataset:
    """Validate types, lengths and flags. Return `raw` with each (N, 1) scalar column as (N,)."""
    arrays = dict(raw.arrays)
    if "env" in arrays and arrays["env"].size == 1:  # Metadata, such as env_id="CartPole-v1".
        del arrays["env"]
    if "time" in arrays and (times := _convert_times(arrays.pop("time"), arrays["action"])) is not None:
        arrays["time"] = times
    labels = {key: f"'{raw.names.get(key, [key])[0]}'" for key in arrays}
    for key, array in arrays.items():
        if array.dtype.kind not in ("biufUS" if key in ID_ROLES else "biuf") or array.ndim == 0:
            content = f"values of type {array.dtype}" if array.ndim else "a single value"
            raise InputError(f"{labels[key]} must be an array of numbers, but it holds {content}.")
    row_count = len(arrays["action"])
    if row_count == 0:
        raise InputError("The dataset is empty: it has no rows.")
    validate_row_count(row_count)
    observation_count = len(next(iter(raw.get_parts("obs").values())))
    mask_keys = [key for key in MASK_ROLES if key in arrays]
    if any((arrays[key] < 0).any() for key in mask_keys):
        arrays |= _parse_additive_masks({key: arrays[key] for key in mask_keys})
        raw = replace(raw, arrays=dict(arrays))
    for key, array in arrays.items():
        has_final_rows = get_role(key) in ("obs", "action_mask") and observation_count > row_count
        if len(array) != (observation_count if has_final_rows else row_count):
            raise InputError(
                f"{labels[key]} has {len(array):,} rows, but {labels['action']} has {row_count:,}."
            )
        if get_role(key) not in VECTOR_ROLES:
            if key in ID_ROLES and array.ndim == 2 and len(raw.names.get(key, ())) > 1:
                array = np.unique(array, axis=0, return_inverse=True)[1]
            if array.size != row_count:
                raise InputError(
                    f"{labels[key]} must hold one value per row, but has shape {array.shape}. If the arrays "
                    "have an axis of environments or episodes, flatten it and add 'env_id' or 'episode'."
                )
            arrays[key] = array.reshape(row_count)
        if key in (*FLAG_ROLES, *MASK_ROLES) and array.dtype != bool:
            validate_values(raw, key, lambda cells: (cells != 0) & (cells != 1) & (cells == cells), "0 or 1")
    shapes = [
        {name: part.shape[1:] for name, part in raw.get_parts(role).items()} for role in VECTOR_ROLES[:2]
    ]
    if shapes[1] and shapes[0] != shapes[1]:
        observation_shape, next_shape = (shape.get("", shape) for shape in shapes)
        raise InputError(
            f"Observations have shape {observation_shape}, but next observations have {next_shape}."
        )
    return replace(raw, arrays=arrays)


def _convert_times(times: np.ndarray, actions: np.ndarray) -> np.ndarray | None:
    """Return `times` as numbers, or None unless they are one number or date per action."""
    if times.dtype.kind in "mM":
        times = (times - np.zeros((), times.dtype)) / np.timedelta64(1, "s")
    is_clock = (
        times.dtype.kind in "iuf" and times.ndim and times.shape[:1] == actions.shape[:1] == (times.size,)
    )
    return times if is_clock else None


def _parse_additive_masks(masks: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Convert masks of 0 and -inf to 1 and 0. They are parsed together, since one may forbid nothing."""
    values = np.concatenate([array.ravel() for array in masks.values()])
    is_present = ~np.isnan(values)
    values[is_present] = parse_action_masks(values[is_present])
    pieces = np.split(values, np.cumsum([array.size for array in masks.values()]))
    return {key: piece.reshape(masks[key].shape) for key, piece in zip(masks, pieces, strict=False)}


def find_blank_rows(raw: RawDataset, role: str, rows: np.ndarray) -> np.ndarray:
    """Return which of `rows` hold only NaN for `role`."""
    blank = np.full(len(rows), bool(raw.get_parts(role)))
    for array in raw.get_parts(role).values():
        if array.dtype.kind != "f":
            return np.zeros(len(rows), bool)
        entries = array.reshape(len(array), -1) if array.ndim != 2 else array
        first_entries = entries[rows, 0]
        blank &= np.isnan(first_entries)
        candidate_rows = rows[blank]
        candidates = entries[candidate_rows]
        blank[blank] = np.isnan(candidates).all(axis=1)
    return blank


def find_first_invalid(
    store: ObservationStore, is_invalid: Callable, exempt_rows: np.ndarray | None = None
) -> tuple[int, int] | None:
    """Return the row and flat entry index of the first value outside `exempt_rows` that `is_invalid`."""
    for block in iter_blocks(store):
        if (invalid := is_invalid(store[block])).any() and exempt_rows is not None:
            invalid[exempt_rows[block]] = False
        if invalid.any():
            row, entry = divmod(int(invalid.argmax()), invalid[0].size)
            return block.start + row, entry
    return None


def validate_values(raw: RawDataset, key: str, is_invalid: Callable, expected: str) -> None:
    if location := find_first_invalid(raw.arrays[key], is_invalid):
        value = np.ravel(raw.arrays[key][location[0]])[location[1]]
        raise InputError(
            f"In {raw.describe_cell(key, *location)}: found {value:g}, but it must be {expected}."
        )


def validate_finite(raw: RawDataset, key: str, exempt_rows: np.ndarray | None = None, hint: str = "") -> None:
    """Raise an `InputError` for NaN or infinity in `raw.arrays[key]`, except in `exempt_rows`."""
    array = raw.arrays[key]
    if array.dtype.kind == "f" and (
        location := find_first_invalid(array, lambda values: ~np.isfinite(values), exempt_rows)
    ):
        found = "blank or NaN" if np.isnan(np.ravel(array[location[0]])[location[1]]) else "infinite"
        raise InputError(f"In {raw.describe_cell(key, *location)}: the value is {found}.{hint or DROP_HINT}")
