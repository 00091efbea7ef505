"""Minari datasets in the HDF5, Arrow and Parquet layouts. Minari itself is not needed."""

import io
import json
import os
from collections.abc import Container, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hybridrl.core.errors import InputError
from hybridrl.core.spaces import EnvSpaces
from hybridrl.core.transitions import TransitionTable
from hybridrl.data.arrays.allocation import RowView, allocate_array, materialize, validate_row_count
from hybridrl.data.io.formats import hdf5
from hybridrl.data.io.layouts import minari_metadata
from hybridrl.data.preprocessing.ordering import are_distinct, compute_step_indices, find_run_ends
from hybridrl.data.schema.column_mapping import ColumnOptions, format_names, get_role
from hybridrl.data.schema.raw_dataset import (
    HEADER_KEY,
    DatasetHeader,
    RawDataset,
    make_episode_column,
    make_part_key,
)

_MAIN_FILE = "main_data.hdf5"
_NUMBERING_KEY = "hybridrl_episodes"  # Minari has no field for episode ids and first steps.
_JPEG_PROBLEM = (
    "Minari stored the images as lossy JPEG, so they differ slightly from the environment's. "
    "To avoid that, record with jpeg_encoding=False."
)
_ROLES = {
    "observations": "obs",
    "actions": "action",
    "rewards": "reward",
    "terminations": "terminated",
    "truncations": "truncated",
    "infos.action_mask": "action_mask",
}


def read(directory: Path, columns: ColumnOptions) -> RawDataset:
    """Read the dataset whose `data` directory is `directory`. Its roles are fixed, so `columns` is unused."""
    if (directory / "metadata.json").exists():
        metadata = json.loads((directory / "metadata.json").read_bytes())
    else:  # The oldest Minari versions store metadata as HDF5 attributes.
        with hdf5.open_file(directory / _MAIN_FILE) as file:
            metadata = dict(file.attrs)
    header, layout = minari_metadata.parse_header(metadata), metadata.get("data_format", "hdf5")
    episode_count, step_count = int(metadata["total_episodes"]), int(metadata["total_steps"])
    if episode_count < 1:
        raise InputError("The dataset is empty: it has no episodes.")
    validate_row_count(step_count + episode_count)
    if layout not in ("hdf5", "arrow", "parquet"):
        raise InputError(f"data_format is '{layout}', but only hdf5, arrow and parquet are known.")
    parts = header.spaces.observation.leaves if header.spaces else ()
    images = {make_part_key("obs", part.name): part.shape for part in parts if part.kind == "image"}
    if layout == "hdf5":
        arrays, lengths = _read_hdf5(directory, episode_count, step_count, images)
    else:
        arrays, lengths = _read_arrow(directory, layout, episode_count, step_count)
    jpeg_keys = [key for key in images if arrays[key].dtype == object]
    arrays |= {key: _decode_jpeg(arrays[key], images[key]) for key in jpeg_keys}
    arrays = {key: array for key, array in arrays.items() if array.dtype != object}  # Text parts.
    # With any other row count, the masks cannot be aligned with the observations.
    if len(arrays.get("action_mask", ())) != step_count + episode_count:
        arrays.pop("action_mask", None)
    arrays["episode"] = make_episode_column(lengths)
    if len(numbering := np.array(metadata.get(_NUMBERING_KEY, []))) == episode_count:
        ids, first_steps = np.repeat(numbering, lengths, axis=0).T
        arrays |= {
            "episode": ids,
            "step": first_steps + compute_step_indices(find_run_ends(arrays["episode"])),
        }
    return RawDataset(f"Minari ({layout})", arrays, header=header).add_notes(
        problems=[_JPEG_PROBLEM] * bool(jpeg_keys)
    )


def _get_key(name: str) -> str | None:
    """Return the `RawDataset` key for a dotted Minari name such as `observations.goal`, if it has one."""
    root, _, part = name.partition(".")
    if root == "actions" and part:
        raise InputError("Dict and Tuple action spaces are not supported.")
    return make_part_key("obs", part) if root == "observations" else _ROLES.get(name)


def _read_hdf5(
    directory: Path, episode_count: int, step_count: int, images: Container[str]
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    arrays, lengths = {}, {}
    with hdf5.open_file(directory / _MAIN_FILE) as file:
        for name in hdf5.find_arrays(hdf5.open_object(file, "episode_0")):
            if key := _get_key(name.replace("/_index_", "/").replace("/", ".")):
                names = [f"episode_{episode}/{name}" for episode in range(episode_count)]
                first = hdf5.open_object(file, names[0])
                if key in images and first.ndim <= 2:  # A row of JPEG bytes for each frame.
                    arrays[key] = np.fromiter(
                        (row for episode_name in names for row in hdf5.open_object(file, episode_name)[()]),
                        object,
                    )
                elif not first.dtype.hasobject:
                    arrays[key], lengths[key] = hdf5.read_concatenated(
                        file, names, step_count + episode_count
                    )
    for key in [key for key in lengths if get_role(key) == "obs"]:
        if len(episodes := np.flatnonzero(lengths[key] != lengths["action"] + 1)):
            names, first = [f"episode_{episode}" for episode in episodes], episodes[0]
            raise InputError(
                f"{format_names(names)} must have one more observation than actions, but {names[0]} has "
                f"{lengths[key][first]:,} observations for {lengths['action'][first]:,} actions."
            )
    return arrays, lengths["action"]


def _read_arrow(
    directory: Path, layout: str, episode_count: int, step_count: int
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    from hybridrl.data.io.formats.arrow_columns import convert_any_to_numpy

    arrays: dict[str, np.ndarray] = {}
    lengths, start = np.zeros(episode_count, int), 0
    for episode in range(episode_count):
        for name, column in _read_arrow_columns(directory / str(episode), layout):
            if key := _get_key(name):
                values = convert_any_to_numpy(column)
                if episode == 0:
                    create_array: Any = np.empty if values.dtype == object else allocate_array
                    arrays[key] = create_array((step_count + episode_count, *values.shape[1:]), values.dtype)
                arrays[key][start : start + len(values)] = values
                lengths[episode] = len(values) - 1
        start += lengths[episode] + 1
    if start != step_count + episode_count:
        raise InputError(f"total_steps is {step_count:,}, but the files hold {start - episode_count:,}.")
    padding = np.cumsum(lengths + 1) - 1  # Each episode's last row has only an observation.
    for key in ("action", "reward", "terminated", "truncated"):
        arrays[key] = np.delete(arrays[key], padding, axis=0)
    return arrays, lengths


def _read_arrow_columns(directory: Path, layout: str) -> Iterator[tuple[str, Any]]:
    import pyarrow as pa

    path = os.path.join(directory, f"part-0.{layout}")  # noqa: PTH118  (Path is slow in this loop.)
    if layout == "arrow":
        table = pa.ipc.open_file(pa.memory_map(path)).read_all()
    else:
        import pyarrow.parquet

        table = pyarrow.parquet.ParquetFile(path, pre_buffer=False).read(use_threads=False)
    while any(pa.types.is_struct(data_type) for data_type in table.schema.types):
        table = table.flatten()
    return zip(table.column_names, table.columns, strict=True)


def _decode_jpeg(encoded: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    from PIL import Image

    frames = allocate_array((len(encoded), *shape), np.uint8)
    for index, data in enumerate(encoded):
        frames[index] = Image.open(io.BytesIO(bytes(data)), formats=["JPEG"])
    return frames


def write(
    directory: Path, dataset_id: str, table: TransitionTable, spaces: EnvSpaces, header: DatasetHeader
) -> None:
    """Write the HDF5 layout without JPEG encoding. A gap within an episode starts a new episode."""
    if table.episode_ids is None or table.steps is None or np.isnan(table.rewards).any():
        raise InputError(
            "A Minari dataset needs episodes with rewards. Save this dataset as .npz, .h5 or .parquet."
        )
    end_rows = np.flatnonzero(table.next_row_indices < 0) + 1
    start_rows = np.append(0, end_rows[:-1])
    (directory / "data").mkdir(parents=True)
    with hdf5.create_file(directory / "data" / _MAIN_FILE, track_order=True) as (file, raise_write_error):
        for episode, rows in enumerate(map(slice, start_rows, end_rows, strict=True)):
            group = file.create_group(f"episode_{episode}")
            group.attrs.update(id=episode, total_steps=rows.stop - rows.start)
            observation_indices = np.append(
                table.observation_indices[rows], table.next_observation_indices[rows.stop - 1]
            )
            for part in spaces.observation.leaves:
                keys = [f"_index_{key}" if isinstance(key, int) else key for key in part.path]
                group["/".join(["observations", *keys])] = materialize(
                    RowView(table.observations[part.name], observation_indices)
                )
            group["actions"], group["rewards"] = table.actions[rows], table.rewards[rows].astype(np.float64)
            group["terminations"] = table.terminations[rows]
            group["truncations"] = (table.next_row_indices[rows] < 0) & ~table.terminations[rows]
            if table.action_masks is not None:
                group["infos/action_mask"] = table.action_masks[observation_indices].astype(np.int8)
            raise_write_error()
    ids = (
        table.episode_ids[start_rows]
        if are_distinct(table.episode_ids[start_rows])
        else np.arange(len(start_rows))
    )
    metadata = minari_metadata.format_header(replace(header, spaces=spaces)) | {
        "dataset_id": dataset_id,
        "total_episodes": len(start_rows),
        "total_steps": len(table),
        "dataset_size": round((directory / "data" / _MAIN_FILE).stat().st_size / 1e6, 1),
        "data_format": "hdf5",
        "jpeg_encoding": False,
        HEADER_KEY: header.to_json_text(),
        _NUMBERING_KEY: np.column_stack([ids, table.steps[start_rows]]).tolist(),
    }
    (directory / "data" / "metadata.json").write_text(json.dumps(metadata))
