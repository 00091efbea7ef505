"""HDF5 files with flat arrays (hybridrl, D4RL, d3rlpy 1) or per-episode arrays (d3rlpy 2, robomimic)."""

import contextlib
import functools
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from hybridrl.core.errors import InputError
from hybridrl.core.transitions import ObservationStore
from hybridrl.data.arrays.allocation import allocate_array, iter_blocks, validate_row_count
from hybridrl.data.io.formats.arrays import expand_to_last_rows, is_image, mark_as_demonstrations, read_arrays
from hybridrl.data.schema.column_mapping import ColumnOptions
from hybridrl.data.schema.raw_dataset import HEADER_KEY, DatasetHeader, RawDataset, make_episode_column

_DEMONSTRATION_NAME = re.compile(r"demo_\d+")
_OTHER_FILE_HINT = ", which may refer to another file and is never followed. Copy its data into this file."


def read(path: Path, columns: ColumnOptions) -> RawDataset:
    if not h5py.is_hdf5(path):
        raise InputError("It is not HDF5, although its suffix indicates that.")
    with open_file(path) as file:
        top_names = set(file)
        if "num_episodes" in top_names:
            return _read_d3rlpy_2(file)
        if "episode_0" in top_names:
            raise InputError(
                "It has a group for each episode. If it is part of a Minari dataset, give the dataset's "
                "directory. Otherwise, save flat arrays with an 'episode' array."
            )
        is_group = "data" in top_names and isinstance(data := open_object(file, "data"), h5py.Group)
        if is_group and (names := list(filter(_DEMONSTRATION_NAME.fullmatch, data))):
            return _read_robomimic(file, sorted(names, key=lambda name: (len(name), name)), columns)
        arrays = {name: name for name in find_arrays(file)}
        return replace(
            read_arrays(arrays, columns, functools.partial(load_array, file)), layout="HDF5 arrays"
        )


def open_file(path: Path) -> h5py.File:
    """Open `path` for reading without a chunk cache, since each array is read once.

    Indexing the result would follow references to other files. Use this module's functions instead.
    """
    return h5py.File(path, "r", rdcc_nbytes=0, rdcc_nslots=1)


def open_object(file: h5py.File, name: str) -> Any:
    """Return the group or the array `name`, which must be stored in `file` itself."""
    _validate_links(file.id.links, name.encode())
    if isinstance(stored := file[name], h5py.Dataset):
        _validate_storage(stored.id, name)
    return stored


def find_arrays(group: h5py.Group) -> list[str]:
    """Return the path of every array below `group`, and of every external link, which is not followed."""
    names = []

    def add_array(name: bytes, info: Any) -> None:
        if info.type == h5py.h5o.TYPE_DATASET:
            names.append(name.decode())

    def add_external_link(name: bytes, info: Any) -> None:
        if info.type == h5py.h5l.TYPE_EXTERNAL:
            names.append(name.decode())

    h5py.h5o.visit(group.id, add_array, info=True)
    group.id.links.visit(add_external_link, info=True)
    return names


def read_concatenated(file: h5py.File, names: Sequence[str], max_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the arrays `names` concatenated, and their lengths. h5py's low-level API is faster here."""
    first = open_object(file, names[0])
    validate_row_count(max_rows)
    result, lengths, start = allocate_array((max_rows, *first.shape[1:]), first.dtype), [], 0
    memory_type = h5py.h5t.py_create(result.dtype)
    for name, stored in zip(names, _open_datasets(file, names), strict=True):
        shape = stored.get_space().get_simple_extent_dims()
        rows = result[start : start + shape[0]]
        if rows.shape != shape:
            raise InputError(f"'{name}' has shape {shape}, which does not fit the rest of the file.")
        stored.read(h5py.h5s.ALL, h5py.h5s.ALL, rows, memory_type)
        lengths.append(len(rows))
        start += len(rows)
    return result[:start], np.array(lengths)


def load_array(file: h5py.File, name: str) -> np.ndarray:
    if (stored := open_object(file, name)).ndim == 0:
        return np.asarray(stored[()])
    if stored.dtype.hasobject:
        validate_row_count(stored.size)
        return stored[()].astype(bytes) if h5py.check_string_dtype(stored.dtype) else stored[:0]
    return read_concatenated(file, [name], len(stored))[0]


def _open_datasets(file: h5py.File, names: Iterable[str]) -> Iterator[h5py.h5d.DatasetID]:
    file_id = file.id
    for name in names:
        _validate_links(file_id.links, path := name.encode())
        _validate_storage(stored := h5py.h5d.open(file_id, path), name)
        yield stored


def _validate_links(links: Any, path: bytes) -> None:
    """Raise an `InputError` unless each link on `path` is hard. A soft link may lead to an external one."""
    for prefix in itertools.accumulate(path.split(b"/"), lambda parent, key: parent + b"/" + key):
        if links.get_info(prefix).type != h5py.h5l.TYPE_HARD:
            raise InputError(f"'{prefix.decode()}' is a link{_OTHER_FILE_HINT}")


def _validate_storage(stored: h5py.h5d.DatasetID, name: str) -> None:
    if stored.get_offset() is not None:  # Only contiguous data within the file has an offset.
        return
    properties = stored.get_create_plist()
    if (is_virtual := properties.get_layout() == h5py.h5d.VIRTUAL) or properties.get_external_count():
        raise InputError(
            f"'{name}' {'is a virtual dataset' if is_virtual else 'has external storage'}{_OTHER_FILE_HINT}"
        )


def _read_robomimic(file: h5py.File, demonstrations: list[str], columns: ColumnOptions) -> RawDataset:
    def get_paths(name: str) -> list[str]:
        return [f"data/{demonstration}/{name}" for demonstration in demonstrations]

    def load_concatenated(name: str) -> np.ndarray:
        values, row_counts = read_concatenated(file, get_paths(name), lengths.sum() + len(lengths))
        if (differs := (row_counts != lengths)).any() and (row_counts != lengths + 1).any():
            index = differs.argmax()
            raise InputError(
                f"'{get_paths(name)[index]}' has {row_counts[index]:,} rows for {lengths[index]:,} actions."
            )
        return values

    def is_needed(name: str) -> bool:
        if name in requested_names or not name.startswith(("obs/", "next_obs/")):
            # `states` is the simulator's own state, which serves only if there are no observations.
            return name != "states" or name in requested_names or not has_observations
        return needs_images or len(open_object(file, get_paths(name)[0]).shape) < 4

    names = find_arrays(open_object(file, f"data/{demonstrations[0]}"))
    has_observations = any(name.partition("/")[0] == "obs" for name in names)
    requested_names = list(columns.overrides.values())
    needs_images = columns.observation_space is None or columns.observation_space.has_images
    lengths = np.array([stored.shape[0] for stored in _open_datasets(file, get_paths("actions"))])
    raw = read_arrays({name: name for name in names if is_needed(name)}, columns, load_concatenated)
    arrays = raw.arrays | {"episode": make_episode_column(lengths)}
    if "done" in arrays:  # `dones` may also mark every step of success, which does not end a demonstration.
        arrays["done"] = arrays["done"].ravel() * expand_to_last_rows(lengths > 0, lengths)
    return mark_as_demonstrations(replace(raw, layout="robomimic", arrays=arrays))


def _read_d3rlpy_2(file: h5py.File) -> RawDataset:
    count = int(load_array(file, "num_episodes"))
    if not 0 < count <= len(file):
        raise InputError(f"num_episodes is {count:,}, but the file holds {len(file):,} arrays.")
    patterns = {"action": "actions_{}", "reward": "rewards_{}"}
    if file.id.links.exists(b"observations_0"):
        patterns["obs"] = "observations_{}"
    else:  # A Tuple observation.
        parts = sum(name.startswith("observations_0_") for name in file)
        patterns |= {f"obs.{part}": f"observations_{{}}_{part}" for part in range(max(parts, 1))}
    arrays, rows = (
        {},
        sum(stored.shape[0] for stored in _open_datasets(file, map("actions_{}".format, range(count)))),
    )
    for key, pattern in patterns.items():
        arrays[key], lengths = read_concatenated(
            file, [pattern.format(index) for index in range(count)], rows
        )
    terminated = np.empty(count, open_object(file, "terminated_0").dtype)
    for episode, flag in enumerate(_open_datasets(file, map("terminated_{}".format, range(count)))):
        if flag.shape != ():
            raise InputError(f"'terminated_{episode}' has shape {flag.shape}, but must be one flag.")
        flag.read(h5py.h5s.ALL, h5py.h5s.ALL, terminated[episode, ...])
    arrays |= {
        "episode": make_episode_column(lengths),
        "terminated": expand_to_last_rows(terminated, lengths),
    }
    return RawDataset("d3rlpy 2", arrays, {key: [pattern.format("*")] for key, pattern in patterns.items()})


class _DeferredErrorFile(io.FileIO):
    """A file that records its first write error instead of raising it, and discards all later writes.

    HDF5 cannot close a file after a failed write, and crashes when its objects are released.
    """

    error: OSError | None = None

    def write(self, data: Any) -> int:
        remaining = memoryview(data).cast("B")
        size = len(remaining)
        with self._record_error():
            while remaining and not self.error:
                remaining = remaining[super().write(remaining) :]
        return size

    def truncate(self, size: int | None = None) -> int:
        with self._record_error():
            super().truncate(size)
        return size or 0

    def raise_error(self) -> None:
        if self.error:
            raise self.error

    @contextlib.contextmanager
    def _record_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.error = self.error or error


@contextlib.contextmanager
def create_file(path: Path, **options: Any) -> Iterator[tuple[h5py.File, Callable[[], None]]]:
    """Yield a new `h5py.File` with `options`, and a function that raises its write error, if it had one.

    Call that function after each large write, so that HDF5 does not read back what was discarded.
    """
    with _DeferredErrorFile(path, "w+") as stream:
        try:
            with h5py.File(stream, "w", **options) as file:
                yield file, stream.raise_error
        finally:
            stream.raise_error()


def write(path: Path, arrays: dict[str, ObservationStore], header: DatasetHeader) -> None:
    with create_file(path) as (file, raise_write_error):
        file[HEADER_KEY] = header.to_json_text()
        for name, store in arrays.items():
            storage_options = {"compression": 1, "chunks": (1, *store.shape[1:])} if is_image(store) else {}
            stored = file.create_dataset(name, store.shape, store.dtype, **storage_options)
            for block in iter_blocks(store):
                stored[block] = store[block]
                raise_write_error()
