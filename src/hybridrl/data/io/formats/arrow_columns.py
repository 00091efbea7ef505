"""Conversion of Arrow columns to NumPy. Arrow's `to_numpy` imports pandas, which outlasts most reads."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

_DTYPES = {
    pa.from_numpy_dtype(dtype): np.dtype(dtype)
    for dtype in ("bool", "f4", "f8", *(f"{sign}{size}" for sign in "iu" for size in (1, 2, 4, 8)))
}


def iter_struct_leaves(
    name: str, data_type: Any, path: tuple[int, ...] = ()
) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yield the dotted name of each leaf of a struct column, and the field indices that lead to it."""
    if not pa.types.is_struct(data_type):
        yield name, path
        return
    for index, field in enumerate(data_type):
        yield from iter_struct_leaves(f"{name}.{field.name or index}", field.type, (*path, index))


def convert_to_numpy(column: pa.ChunkedArray) -> np.ndarray | None:
    """Return a copy of a column of numbers or of equal-length lists, with NaN for null. Otherwise None.

    Durations are in seconds, and timestamps in seconds since the Unix epoch.
    """
    chunks = [_convert_chunk(chunk) for chunk in column.chunks if len(chunk)]
    if not chunks or any(chunk is None or chunk.shape[1:] != chunks[0].shape[1:] for chunk in chunks):
        return None
    return np.concatenate(chunks)


def convert_any_to_numpy(column: pa.ChunkedArray) -> np.ndarray:
    """Return `convert_to_numpy(column)`, or else an array of its nested lists, text or objects."""
    if (numbers := convert_to_numpy(column)) is not None:
        return numbers
    values, shape = column.combine_chunks(), [len(column)]
    while hasattr(values.type, "value_field") and len(values):
        shape.append(len(flat := values.flatten()) // len(values))
        values = flat
    return values.to_numpy(zero_copy_only=False).reshape(shape)


def convert_from_numpy(values: np.ndarray) -> pa.Array:
    """Return a view of the contiguous numbers `values`."""
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])


def _convert_chunk(chunk: Any) -> Any:
    if isinstance(chunk.type, pa.BaseExtensionType):  # Such as Ray's tensors.
        chunk = chunk.storage
    if chunk.null_count and pa.types.is_nested(chunk.type):
        return None
    if pa.types.is_fixed_size_list(chunk.type):
        first, width = chunk.offset * chunk.type.list_size, chunk.type.list_size
    elif pa.types.is_list(chunk.type) or pa.types.is_large_list(chunk.type):
        offsets = _convert_primitive(chunk.offsets)
        first, width = int(offsets[0]), int(offsets[1] - offsets[0])
        if (np.diff(offsets) != width).any():
            return None
    elif pa.types.is_timestamp(chunk.type) or pa.types.is_duration(chunk.type):
        return _convert_primitive(chunk.view(pa.int64())) / (
            np.timedelta64(1, "s") / np.timedelta64(1, chunk.type.unit)
        )
    else:
        return _convert_primitive(chunk)
    values = _convert_primitive(chunk.values.slice(first, len(chunk) * width)) if width else None
    return None if values is None else values.reshape(len(chunk), width)


def _convert_primitive(chunk: Any) -> Any:
    if (dtype := _DTYPES.get(chunk.type)) is None:
        return None
    (validity, data), stop = chunk.buffers(), chunk.offset + len(chunk)
    values = _unpack_bits(data, stop) if dtype.kind == "b" else np.frombuffer(data, dtype, stop)
    return (np.where(_unpack_bits(validity, stop), values, np.nan) if chunk.null_count else values)[
        chunk.offset :
    ]


def _unpack_bits(buffer: Any, count: int) -> np.ndarray:
    return np.unpackbits(np.frombuffer(buffer, np.uint8), count=count, bitorder="little").view(bool)
