"""Safetensors files with a CRC-32 of their arrays and metadata, which detects accidental corruption."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from hybridrl.core.errors import InputError

Arrays = dict[str, np.ndarray]

_CHECKSUM_KEY = "crc32"


def prepare_tensors(arrays: Mapping[str, Any], metadata: dict[str, str]) -> tuple[Arrays, dict[str, str]]:
    """Return the arguments for safetensors: contiguous little-endian arrays, and metadata with a checksum."""
    prepared = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    for name, array in prepared.items():
        if array.dtype.byteorder == ">":
            prepared[name] = array.astype(array.dtype.newbyteorder("<"))
    return prepared, metadata | {_CHECKSUM_KEY: _compute_checksum(prepared, metadata)}


def serialize_tensors(arrays: Mapping[str, Any], metadata: dict[str, str]) -> bytes:
    """Return a file's bytes, which are reproducible: safetensors alone orders the metadata randomly."""
    content = safetensors.numpy.save(*prepare_tensors(arrays, metadata))
    header_size = int.from_bytes(content[:8], "little")
    header = json.loads(content[8 : 8 + header_size])
    sorted_header = json.dumps(header, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode()
    return content[:8] + sorted_header.ljust(header_size) + content[8 + header_size :]


def read_tensors(path: Path) -> tuple[Arrays, dict[str, str]]:
    """Return the arrays and the metadata, verified unless the file was written without a checksum."""
    with safetensors.safe_open(path, "numpy") as stored:
        metadata = dict(stored.metadata() or {})
        arrays = {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118
    expected = metadata.pop(_CHECKSUM_KEY, None)
    if expected is not None and expected != _compute_checksum(arrays, metadata):
        raise InputError(f"'{path}' is damaged: its contents do not match its checksum.")
    return arrays, metadata


def _compute_checksum(arrays: Arrays, metadata: dict[str, str]) -> str:
    layout = {name: [array.dtype.name, array.shape] for name, array in arrays.items()}
    checksum = zlib.crc32(json.dumps([metadata, layout], sort_keys=True).encode())
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].reshape(-1).view(np.uint8).data, checksum)
    return f"{checksum:08x}"
