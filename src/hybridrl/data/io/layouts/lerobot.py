"""LeRobot datasets of versions 2 and 3: Parquet tables, with cameras as MP4 videos or as embedded images."""

import functools
import io
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from hybridrl.core.errors import InputError
from hybridrl.data.arrays.allocation import allocate_array
from hybridrl.data.io.formats.arrays import mark_as_demonstrations, read_arrays
from hybridrl.data.io.formats.arrow_columns import convert_any_to_numpy
from hybridrl.data.io.formats.arrow_tables import validate_parquet_size
from hybridrl.data.io.layouts.videos import decode_frames
from hybridrl.data.schema.column_mapping import ColumnOptions, format_names, get_role
from hybridrl.data.schema.part_matching import find_equivalent_part
from hybridrl.data.schema.raw_dataset import RawDataset

Shape = tuple[int, ...]
_ColumnLoader = Callable[[], np.ndarray]


def read(root: Path, columns: ColumnOptions) -> RawDataset:
    info = json.loads((root / "meta/info.json").read_bytes())
    table = _read_tables(root / "data")
    loaders: dict[str, _ColumnLoader] = {
        name: functools.partial(convert_any_to_numpy, table[name]) for name in table.column_names
    }
    features = info.get("features", {})
    stored_shapes = {
        name: _get_image_shape(feature)
        for name, feature in features.items()
        if feature["dtype"] in ("video", "image")
    }
    shapes, rules, problems = _select_cameras(stored_shapes, columns), [], []
    for name in stored_shapes:
        loaders.pop(name, None)
    for name, shape in shapes.items():
        if features[name]["dtype"] == "image":
            loaders[name] = functools.partial(_decode_images, table[name], shape)
            continue
        videos = _locate_videos(root, info, name, table)
        if not (absent := [path for path in videos if not path.is_file()]):
            loaders[name] = functools.partial(_decode_videos, videos, info["fps"], (len(table), *shape))
        elif columns.observation_space is None and not _names_observation(columns):
            problems.append(f"The camera '{name}' is not read, since its video {absent[0]} is absent.")
        else:
            loaders[name] = functools.partial(_raise_absent_video, absent[0])
    raw = read_arrays(loaders, columns, lambda load: load())
    used_names = {name for names in raw.names.values() for name in names}
    rules += [
        f"'{name}' is resized from {stored_shapes[name]} to the environment's {shape}."
        for name, shape in shapes.items()
        if shape != stored_shapes[name] and name in used_names
    ]
    if len(table) != info.get("total_frames", len(table)):
        problems.append(
            f"meta/info.json lists {info['total_frames']:,} frames, but data/ holds {len(table):,}."
        )
    if raw.names.get("done") == ["next.done"] and "next.success" in loaders:
        # `next.done` also marks the last frame of a recording that an operator stopped.
        success = loaders["next.success"]().reshape(raw.arrays["done"].shape)
        raw = replace(raw, arrays=raw.arrays | {"terminal": raw.arrays["done"] * success})
        rules.append("An episode is terminated only where 'next.success' is set.")
    return replace(
        mark_as_demonstrations(raw),
        layout=f"LeRobot {info.get('codebase_version', '')}".strip(),
        unused_columns=tuple(
            dict.fromkeys([*raw.unused_columns, *sorted(stored_shapes.keys() - used_names)])
        ),
    ).add_notes(rules, problems)


def _read_tables(directory: Path, names: list[str] | None = None) -> pa.Table:
    if not (paths := sorted(directory.rglob("*.parquet"))):
        raise InputError(f"{directory} holds no Parquet file.")
    validate_parquet_size([pyarrow.parquet.read_metadata(path) for path in paths])
    tables = [pyarrow.parquet.ParquetFile(path).read(names, use_threads=False) for path in paths]
    return pa.concat_tables(tables, promote_options="permissive")


def _get_image_shape(feature: Mapping[str, Any]) -> Shape:
    """Return (height, width, channels). Some datasets list the channels first."""
    shape = tuple(feature["shape"])
    return (*shape[1:], shape[0]) if shape[-1] > 4 else shape


def _names_observation(columns: ColumnOptions) -> bool:
    return any(get_role(key).startswith("ob") for key in columns.overrides)


def _select_cameras(stored_shapes: dict[str, Shape], columns: ColumnOptions) -> dict[str, Shape]:
    """Return the cameras that the environment may need, each with the shape at which to decode it."""
    if columns.observation_space is None:
        return stored_shapes
    parts = [part for part in columns.observation_space.leaves if part.kind == "image"]
    names_by_part_name = {name.removeprefix("observation."): name for name in stored_shapes}
    selected = dict(stored_shapes) if _names_observation(columns) else {}
    for part in parts:
        name = columns.overrides.get(f"obs.{part.name}".rstrip("."))
        if not isinstance(name, str):
            name = names_by_part_name.get(find_equivalent_part(part.name, names_by_part_name) or "")
        if name is None and len(parts) == len(stored_shapes) == 1:
            (name,) = stored_shapes
        if name in stored_shapes:
            selected[name] = _fit_shape(stored_shapes[name], _get_image_shape({"shape": part.shape}))
        elif stored_shapes and not _names_observation(columns):
            raise InputError(
                f"The environment's image '{part.name or 'obs'}' is none of the cameras "
                f"{format_names(list(stored_shapes))}. Name each part, as in --column "
                f"{f'obs.{part.name}'.rstrip('.')}={next(iter(stored_shapes))}"
            )
    return selected


def _fit_shape(stored: Shape, expected: Shape) -> Shape:
    """Return `expected` if resizing to it keeps the aspect ratio and the channels, and otherwise `stored`."""
    is_similar = expected[2:] == stored[2:] and abs(expected[0] * stored[1] / stored[0] - expected[1]) <= 1
    return expected if is_similar else stored


def _locate_videos(
    root: Path, info: Mapping[str, Any], name: str, table: pa.Table
) -> dict[Path, tuple[np.ndarray, np.ndarray]]:
    """Return, for each video of the camera `name`, the rows that it holds and their times in it."""
    episodes, times = (convert_any_to_numpy(table[key]).ravel() for key in ("episode_index", "timestamp"))
    if "{episode_index" in info["video_path"]:  # Version 2 has one file for each episode.
        file_keys = {"episode_chunk": episodes // info["chunks_size"], "episode_index": episodes}
    else:
        fields = [
            "episode_index",
            *(f"videos/{name}/{key}" for key in ("chunk_index", "file_index", "from_timestamp")),
        ]
        metadata = _read_tables(root / "meta/episodes", fields)
        ids, chunks, files, start_times = (convert_any_to_numpy(metadata[field]).ravel() for field in fields)
        if len(unlisted := np.setdiff1d(episodes, ids)):
            raise InputError(f"meta/episodes does not list episode {unlisted[0]}.")
        order = np.argsort(ids)
        entries = order[np.searchsorted(ids, episodes, sorter=order)]
        file_keys, times = (
            {"chunk_index": chunks[entries], "file_index": files[entries]},
            start_times[entries] + times,
        )
    keys = np.column_stack(list(file_keys.values())).astype(np.int64)
    order = np.lexsort(keys.T)
    videos = {}
    for rows in np.split(order, 1 + np.flatnonzero(np.diff(keys[order], axis=0).any(axis=1))):
        text = info["video_path"].format(
            video_key=name, **dict(zip(file_keys, keys[rows[0]].tolist(), strict=True))
        )
        if (relative_path := Path(os.path.normpath(text))).is_absolute() or ".." in relative_path.parts:
            raise InputError(f"video_path gives '{text}', which is outside the dataset's directory.")
        videos[root / relative_path] = rows, times[rows]
    return videos


def _decode_videos(
    videos: Mapping[Path, tuple[np.ndarray, np.ndarray]], frame_rate: float, shape: Shape
) -> np.ndarray:
    frames = allocate_array(shape, np.uint8)
    for path, (rows, times) in videos.items():
        decode_frames(path, np.round(times * frame_rate).astype(np.int64), frame_rate, frames, rows)
    return frames


def _raise_absent_video(path: Path) -> np.ndarray:
    raise InputError(f"The video {path} is absent. Download it, or name other columns with --column obs=NAME")


def _decode_images(cells: pa.ChunkedArray, shape: Shape) -> np.ndarray:
    from PIL import Image

    frames = allocate_array((len(cells), *shape), np.uint8)
    for row, cell in enumerate(cells):
        image = Image.open(io.BytesIO(cell["bytes"].as_py()), formats=["PNG", "JPEG"])
        resized = image.convert("RGB" if shape[2] == 3 else "L").resize(
            (shape[1], shape[0]), Image.Resampling.BOX
        )
        frames[row] = np.asarray(resized).reshape(shape)
    return frames
