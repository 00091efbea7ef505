"""Named arrays, as saved by hybridrl, D4RL, d3rlpy 1, stable-baselines, imitation and Diffusion Policy."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hybridrl.core.errors import InputError
from hybridrl.core.transitions import ObservationStore, Transitions, TransitionTable
from hybridrl.data.arrays.allocation import RowView, materialize
from hybridrl.data.io.formats.text_cells import explain_text
from hybridrl.data.schema.column_mapping import (
    ID_ROLES,
    TERMINATION_ROLES,
    ColumnOptions,
    assign_roles,
    get_role,
)
from hybridrl.data.schema.raw_dataset import (
    HEADER_KEY,
    DatasetHeader,
    RawDataset,
    make_episode_column,
    make_part_key,
)


def read_arrays(
    arrays: Mapping[str, Any], columns: ColumnOptions, load: Callable[[Any], np.ndarray]
) -> RawDataset:
    """Map `arrays` to roles. `load` converts a value to an array, and is called only if it has a role."""
    arrays = dict(flatten_tree(arrays))
    if "meta/episode_ends" in arrays or "meta.episode_ends" in arrays:
        arrays = {re.sub(r"^(data|meta)[./]", "", name): array for name, array in arrays.items()}
    header = (
        DatasetHeader.from_json_text(_decode_text(load(arrays.pop(HEADER_KEY))))
        if HEADER_KEY in arrays
        else DatasetHeader()
    )
    # `episode_ends` is either a flag for each row, or each episode's end index.
    episode_ends = load(arrays["episode_ends"]) if "episode_ends" in arrays else np.zeros(0)
    is_cumulative = episode_ends.dtype.kind in "iuf" and episode_ends.max(initial=0) > 1
    roles = assign_roles([name for name in arrays if name != "episode_ends" or not is_cumulative], columns)
    values: dict[str, np.ndarray] = {}
    for key, names in list(roles.items()):
        loaded = {name: _load_cells(arrays[name], load, key == "time") for name in names}
        is_text_part = "." in key and all(
            cells.dtype.kind in "US" and not columns.find_categories(name) for name, cells in loaded.items()
        )
        if is_text_part and any(other != key and get_role(other) == get_role(key) for other in roles):
            del roles[key]  # Such as MiniGrid's mission.
        elif key in (*ID_ROLES, "time"):
            values |= loaded
        else:
            values |= {name: _parse_cells(name, cells, columns) for name, cells in loaded.items()}
    if is_cumulative and "episode" not in roles:
        lengths = _convert_cumulative_ends(episode_ends, len(values[roles["action"][0]]))
        roles["episode"], values["episode_ends"] = ["episode_ends"], make_episode_column(lengths)
    if {"acts", "indices"} <= arrays.keys():  # The imitation library stores one flag per episode.
        lengths = np.diff(load(arrays["indices"]), prepend=0, append=len(values["acts"]))
        roles["episode"], values["indices"] = ["indices"], make_episode_column(lengths)
        if "terminal" in values:
            values["terminal"] = expand_to_last_rows(values["terminal"], lengths)
    raw = replace(RawDataset.from_columns("arrays", roles, values, arrays), header=header)
    return mark_as_demonstrations(raw) if is_cumulative else raw


def read_numeric_columns(
    layout: str,
    names: Sequence[Any],
    get_numbers: Callable[[str, bool], np.ndarray | None],
    columns: ColumnOptions,
    first_row_number: int = 1,
) -> RawDataset | None:
    """Return the dataset, or None if `get_numbers(name, is_id)` is None for a column that has a role."""
    are_simple_names = all(isinstance(name, str) and name == name.strip() != HEADER_KEY for name in names)
    if not are_simple_names or len({name.lower() for name in names}) < len(names):
        return None
    roles, values = assign_roles(names, columns), {}
    for role, group in roles.items():
        for name in group:
            if columns.find_categories(name) or (cells := get_numbers(name, role in ID_ROLES)) is None:
                return None
            if role in ID_ROLES and not (len(group) == cells.ndim == 1 and cells.dtype.kind == "i"):
                return None
            values[name] = cells
    stop = first_row_number + len(next(iter(values.values())))
    row_numbers = np.arange(first_row_number, stop, dtype=np.min_scalar_type(stop))
    return replace(RawDataset.from_columns(layout, roles, values, names), row_numbers=row_numbers)


def mark_as_demonstrations(raw: RawDataset) -> RawDataset:
    """Return `raw` with the `end_kind` of a layout in which an operator may have stopped each episode."""
    has_flag = any(role in raw.arrays for role in TERMINATION_ROLES)
    return replace(raw, end_kind="unreliable" if has_flag else "demonstration")


def copy_array(values: Any) -> np.ndarray:
    """Return a copy of `values`, so that later edits have no effect. A memory-mapped array is not copied."""
    if isinstance(values, np.memmap):
        return values
    array = np.asarray(values)
    return materialize(array) if array.ndim and not array.dtype.hasobject else array


def expand_to_last_rows(flags: Any, lengths: np.ndarray) -> np.ndarray:
    """Return one flag per row.

    Args:
        flags: One flag per episode, which is set on its last row.
        lengths: The row count of each episode.
    """
    rows = np.zeros(lengths.sum(), bool)
    rows[np.cumsum(lengths)[lengths > 0] - 1] = np.asarray(flags)[lengths > 0]
    return rows


def flatten_transitions(transitions: Transitions) -> dict[str, Any]:
    return dict(flatten_tree(vars(transitions)))


def flatten_table(table: TransitionTable, has_rewards: bool) -> dict[str, ObservationStore]:
    """Return the arrays of `flatten_transitions` for all of `table`, with observations as lazy views."""
    rows = replace(table, observations={}).take(slice(None))
    observations, next_observations = (
        {name: RowView(store, observation_indices) for name, store in table.observations.items()}
        for observation_indices in (table.observation_indices, table.next_observation_indices)
    )
    arrays = flatten_transitions(
        replace(rows, observations=observations, next_observations=next_observations)
    )
    return {name: values for name, values in arrays.items() if has_rewards or name != "rewards"}


def is_image(store: ObservationStore) -> bool:
    return store.dtype == np.uint8 and len(store.shape) > 2


def flatten_tree(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the leaves of `value` with dotted names."""
    if isinstance(value, tuple) and all(isinstance(part, np.ndarray | dict | tuple) for part in value):
        value = dict(enumerate(value))
    elif isinstance(value, list) and value and isinstance(value[0], dict) and "info" not in name:
        value = {key: [row and row.get(key) for row in value] for key in value[0]}
    if isinstance(value, Mapping):
        for key, child in value.items():
            yield from flatten_tree(child, make_part_key(name, str(key)) if name else str(key))
    elif value is not None:
        yield name, value


def _load_cells(cells: Any, load: Callable[[Any], np.ndarray], is_optional: bool) -> np.ndarray:
    """Return `load(cells)`, with NaN for a list's None. If `is_optional`, unreadable cells are omitted."""
    if isinstance(cells, list) and any(cell is None for cell in cells):
        blank = np.full(np.shape(next((cell for cell in cells if cell is not None), 0)), np.nan)
        cells = [blank if cell is None else cell for cell in cells]
    with contextlib.suppress(*[InputError, ValueError] * is_optional):
        array = load(cells)
        return array.astype("datetime64[us]") if is_optional and array.dtype.kind in "OUS" else array
    return np.zeros(0)


def _parse_cells(name: str, cells: np.ndarray, columns: ColumnOptions) -> np.ndarray:
    """Return `cells` as numbers if they are text, or if the column `name` has categories."""
    categories = columns.find_categories(name)
    if not cells.ndim or not cells.size or not (categories or cells.dtype.kind in "USO"):
        return cells
    texts, codes = np.unique(np.strings.strip(cells.astype(str)), return_inverse=True)
    numbers = {"": np.nan, "nan": np.nan} | ({} if categories else {"true": 1, "false": 0})
    numbers |= {text.lower(): index for index, text in enumerate(categories)}
    numbers |= {text: index for index, text in enumerate(categories)}

    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            number = numbers.get(text, numbers.get(text.lower(), np.inf))
            return float(text) if number == np.inf and not categories else number
        return np.inf

    parsed = np.array([parse(text) for text in texts.tolist()], np.float64)
    values = parsed[codes].reshape(cells.shape)
    if (is_unparsed := np.isinf(values)).any() and (is_unparsed.all() or not columns.drop_invalid_rows):
        row, text = np.argwhere(is_unparsed)[0, 0], str(texts[codes.ravel()[is_unparsed.argmax()]])
        unparsed_texts = texts[np.isinf(parsed)].tolist() if is_unparsed.mean() > 0.5 else []
        raise InputError(
            f"In row {row}, column '{name}': {text[:60]!r} {explain_text(name, unparsed_texts, categories)}"
        )
    return np.where(is_unparsed, np.nan, values)


def _convert_cumulative_ends(ends: np.ndarray, row_count: int) -> np.ndarray:
    lengths = np.diff(ends.ravel().astype(np.int64), prepend=0)
    if lengths.sum() != row_count or (lengths < 0).any():
        raise InputError(
            f"'episode_ends' must hold cumulative row counts that rise to {row_count:,}, the number of "
            f"actions, but its last is {lengths.sum():,}"
            + " and some decrease" * bool((lengths < 0).any())
            + "."
        )
    return lengths


def _decode_text(array: np.ndarray) -> str:
    text = array.item()
    return text.decode() if isinstance(text, bytes) else str(text)
