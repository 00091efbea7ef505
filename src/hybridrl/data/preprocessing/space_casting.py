"""Casting of a dataset's arrays to the shapes and dtypes of the environment's spaces."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hybridrl.core.errors import InputError
from hybridrl.core.spaces import EnvSpaces, Space, SpaceLeaf
from hybridrl.core.transitions import ObservationStore
from hybridrl.data.arrays.allocation import allocate_array, iter_blocks
from hybridrl.data.arrays.frame_stacks import deduplicate_frames
from hybridrl.data.preprocessing.episodes import Episodes
from hybridrl.data.preprocessing.validation import find_first_invalid
from hybridrl.data.schema.column_mapping import format_column_option, format_names
from hybridrl.data.schema.part_matching import find_equivalent_part
from hybridrl.data.schema.raw_dataset import make_part_key

CellLocator = Callable[[int, int], str]  # From a row index and an entry index to a location in the file.


class ShapeError(InputError):
    """An array of the dataset does not have the shape of the environment's space."""


def cast_to_spaces(episodes: Episodes, spaces: EnvSpaces) -> Episodes:
    """Return `episodes` cast to `spaces`. Raise an `InputError` for a shape or value that does not fit."""
    observations, matches = {}, _match_parts(episodes, spaces.observation)
    rules = [
        f"The environment's {make_part_key('obs', part.name)} is read from {make_part_key('obs', name)}."
        for part, (_, name, _) in matches.items()
        if name and name.lower() != part.name.lower() and len(episodes.observations) > 1
    ]
    for part, (store, name, offset) in matches.items():

        def locate(index: int, entry: int, name: str = name, offset: int = offset) -> str:
            is_observation = episodes.observation_indices == index
            role = "next_obs" if not is_observation.any() and episodes.raw.get_parts("next_obs") else "obs"
            row = (
                episodes.rows[(episodes.next_observation_indices == index).argmax()]
                if role == "next_obs"
                else index
            )
            return episodes.raw.describe_cell(make_part_key(role, name), row, offset + entry)

        label = f"observation part '{part.name}'" if part.path else "observation"
        observations[part.name] = _cast_store(store, part, label, locate)
        if part.kind == "image":
            observations[part.name] = deduplicate_frames(
                observations[part.name], episodes.observation_indices, episodes.next_observation_indices
            )
    (action,) = spaces.action.leaves
    actions = _cast_store(
        episodes.actions,
        action,
        "action",
        lambda row, entry: episodes.raw.describe_cell("action", episodes.rows[row], entry),
    )
    if (
        episodes.masks is not None
        and spaces.action.is_discrete
        and episodes.masks.shape[1:] != (spaces.action.count,)
    ):
        raise InputError(
            f"The dataset's action masks have shape {episodes.masks.shape[1:]}, "
            f"but the environment has {spaces.action.count} actions."
        )
    if (
        episodes.rewards is not None
        and (overflows := np.abs(episodes.rewards) > np.finfo(np.float32).max).any()
    ):
        location = episodes.raw.describe_cell("reward", episodes.rows[overflows.argmax()])
        raise InputError(f"In {location}: the reward is too large for float32.")
    report = replace(episodes.report, rules=episodes.report.rules + rules)
    return replace(episodes, report=report, observations=observations, actions=np.asarray(actions))


def infer_spaces(sources: Sequence[Episodes]) -> EnvSpaces:
    """Return unbounded spaces with the first source's shapes, and dtypes that hold every source's values."""

    def infer_part(name: str, stores: list[Any]) -> SpaceLeaf:
        path = tuple(int(key) if key.isdecimal() else key for key in name.split(".")) if name else ()
        shape, dtype = stores[0].shape[1:], np.result_type(*(store.dtype for store in stores)).name
        if dtype == "uint8" and len(shape) > 1:
            return SpaceLeaf(path, "image", shape, dtype, (0.0,), (255.0,))
        return SpaceLeaf(
            path, "real", shape, dtype, *((bound,) * math.prod(shape) for bound in (-math.inf, math.inf))
        )

    parts = [
        infer_part(
            name, [episodes.observations[name] for episodes in sources if name in episodes.observations]
        )
        for name in sources[0].observations
    ]
    return EnvSpaces(
        Space(tuple(parts)), Space((infer_part("", [episodes.actions for episodes in sources]),))
    )


def _match_parts(episodes: Episodes, space: Space) -> dict[SpaceLeaf, tuple[ObservationStore, str, int]]:
    """Return each part's values, the name of the dataset's part that holds them, and their offset in it."""
    stores = episodes.observations

    def slice_part(name: str, offset: int, size: int) -> tuple[ObservationStore, str, int]:
        return stores[name][:].reshape(stores[name].shape[0], -1)[:, offset : offset + size], name, offset

    is_tuple = all(isinstance(key, int) for part in space.leaves for key in part.path)
    if len(stores) == len(space.leaves) == 1:
        ((name, store),) = stores.items()
        if not name or not space.leaves[0].path:
            return {space.leaves[0]: (store, name, 0)}
    offsets = np.cumsum([0, *(part.size for part in space.leaves)]).tolist()
    if is_tuple and list(stores) == [""] and math.prod(stores[""].shape[1:]) == offsets[-1]:
        return {
            part: slice_part("", offset, part.size)
            for part, offset in zip(space.leaves, offsets, strict=False)
        }
    # A key that ends in a number, such as `obs.joint_1`, was parsed as an entry of the part `joint`.
    entries = {
        column.lower().partition(".")[2]: (name, offset)
        for name in stores
        for offset, column in enumerate(episodes.raw.names.get(make_part_key("obs", name), []))
    }
    names_by_spelling = {name.lower(): name for name in stores} | {name: name for name in stores}
    matched = {}
    for part in space.leaves:
        found = names_by_spelling.get(part.name, names_by_spelling.get(part.name.lower()))
        if found is None and part.name.lower() not in entries:
            found = find_equivalent_part(part.name, stores) or _find_part_by_shape(part, space, stores)
        if found is not None:
            matched[part] = (stores[found], found, 0)
        elif part.size == 1 and part.name.lower() in entries:
            matched[part] = slice_part(*entries[part.name.lower()], 1)
        else:
            actual = format_names(
                [f"{make_part_key('obs', name)} {store.shape[1:]}" for name, store in stores.items()], 20
            )
            expected = format_names(
                [f"{make_part_key('obs', part.name)} {part.shape}" for part in space.leaves], 20
            )
            raise InputError(
                f"The environment's observation is {expected}, but the dataset has {actual}. "
                "Name the columns, as in "
                f"{format_column_option(make_part_key('obs', part.name), 'NAME,NAME')}"
            )
    return matched


def _find_part_by_shape(part: SpaceLeaf, space: Space, stores: Mapping[str, ObservationStore]) -> str | None:
    """Return the only store with the shape of `part`, if `part` is all of `space` or its only image."""
    images = [leaf for leaf in space.leaves if leaf.kind == "image"]
    shapes = [part.shape, (*part.shape[1:], *part.shape[:1])][: 1 + (part.kind == "image")]
    names = [name for name, store in stores.items() if store.shape[1:] in shapes]
    return names[0] if len(names) == 1 and (not part.path or images == [part]) else None


def _cast_store(
    store: ObservationStore, part: SpaceLeaf, label: str, locate: CellLocator
) -> ObservationStore:
    shape, dtype = store.shape[1:], np.dtype(part.dtype)
    dimensions, expected_dimensions = (
        [size for size in full_shape if size != 1] for full_shape in (shape, part.shape)
    )
    is_channels_first = (
        part.kind == "image" and dimensions != expected_dimensions and (*shape[1:], *shape[:1]) == part.shape
    )
    is_channels_last = (
        part.kind == "image"
        and dimensions != expected_dimensions
        and (*shape[-1:], *shape[:-1]) == part.shape
    )
    if not (dimensions in (expected_dimensions, [part.size]) or is_channels_first or is_channels_last):
        if len(dimensions) <= 1 and len(expected_dimensions) <= 1:
            found = f"{math.prod(shape)} wide, but the environment's is {part.size} wide"
        else:
            found = f"of shape {shape}, but the environment's has shape {part.shape}"
        raise ShapeError(f"The dataset's {label} is {found}. Check the environment and the columns.")
    if check := _get_value_check(part, store.dtype):
        is_invalid, allowed = check
        if location := find_first_invalid(store, lambda values: is_invalid(values.reshape(len(values), -1))):
            value = np.ravel(store[np.array(location[0])])[location[1]]
            raise InputError(f"In {locate(*location)}: found {value:g}, but the {label} must be {allowed}.")
    if store.dtype == dtype and shape == part.shape:
        return store
    if store.dtype == dtype and isinstance(store, np.ndarray) and not (is_channels_first or is_channels_last):
        return store.reshape(len(store), *part.shape)
    result = allocate_array((store.shape[0], *part.shape), dtype)
    for block in iter_blocks(store):
        values = np.moveaxis(store[block], 1, -1) if is_channels_first else store[block]
        values = np.moveaxis(values, -1, 1) if is_channels_last and not is_channels_first else values
        result[block] = values.reshape(len(values), *part.shape)
    return result


def _get_value_check(part: SpaceLeaf, source_dtype: np.dtype) -> tuple[Callable, str] | None:
    """Return a predicate for values that `part` cannot hold, and a description of the valid ones.

    A real value may exceed its bounds, as an environment's observations sometimes do.
    """
    dtype = np.dtype(part.dtype)
    if part.kind in ("categorical", "binary"):
        low, high = np.array(part.low), np.array(part.high)
    elif np.can_cast(source_dtype, dtype):
        return None
    elif dtype.kind == "f":
        return (lambda values: np.abs(values) > np.finfo(dtype).max), f"within the range of {dtype}"
    else:
        low, high = np.array((0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max))

    def is_invalid(values: np.ndarray) -> np.ndarray:
        outside = (values < low) | (values > high)
        return outside | (values != np.floor(values)) if source_dtype.kind == "f" else outside

    bounds = (
        f"from {low.min():g} to {high.max():g}" if np.ptp(low) == np.ptp(high) == 0 else "within its bounds"
    )
    return is_invalid, f"an integer {bounds}"
