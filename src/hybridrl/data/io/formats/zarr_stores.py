"""Zarr groups, in a directory or a zip archive, such as Diffusion Policy's replay buffers."""

import contextlib
import json
import posixpath
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from hybridrl.core.errors import InputError
from hybridrl.data.arrays.allocation import allocate_array, iter_blocks, validate_row_count
from hybridrl.data.io.formats.arrays import read_arrays
from hybridrl.data.schema.column_mapping import ColumnOptions
from hybridrl.data.schema.raw_dataset import RawDataset

_BLOCK_BYTES = 2**26


def read(path: Path, columns: ColumnOptions) -> RawDataset:
    root = "" if path.is_dir() else _find_zipped_root(path)
    store = (
        zarr.storage.LocalStore(path, read_only=True)
        if path.is_dir()
        else zarr.storage.ZipStore(path, mode="r")
    )
    with contextlib.closing(store):
        members = zarr.open_group(store, path=root, mode="r").members(max_depth=None)
        arrays = {name: member for name, member in members if isinstance(member, zarr.Array)}
        raw = read_arrays(dict(sorted(arrays.items())), columns, _load_array)
    return replace(raw, layout="Zarr arrays")


def _find_zipped_root(path: Path) -> str:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if posixpath.basename(name) in (".zgroup", "zarr.json")]
    if not names:
        raise InputError("The zip archive holds no Zarr group. Extract it, and name its files or directory.")
    return min(map(posixpath.dirname, names), key=len)


def _load_array(stored: Any) -> np.ndarray:
    metadata = stored.metadata.to_dict()
    codecs = [metadata.get(key) for key in ("compressor", "filters", "codecs")]
    if "pickle" in json.dumps(codecs, default=repr).lower():
        raise InputError(f"'{stored.path}' is a pickle, which could run code and is never opened.")
    validate_row_count(stored.shape[0] if stored.ndim else 1)
    if not stored.ndim or stored.dtype.kind not in "biufmM":
        values = np.asarray(stored[...])
        return np.array(values.tolist()) if values.dtype.kind == "T" else values
    array = allocate_array(stored.shape, stored.dtype)
    for block in iter_blocks(array, size=_BLOCK_BYTES):
        array[block] = stored[block]
    return array
