"""Allocation of large arrays: in memory while they fit, and otherwise in a memory-mapped temporary file."""

import contextlib
import functools
import math
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hybridrl.core.errors import InputError
from hybridrl.core.spaces import take_rows
from hybridrl.core.transitions import ObservationStore

BYTES_PER_ROW = 160  # The memory that loading needs for each row, excluding its observations.
_BLOCK_BYTES = 2**22
_CACHE_LINE = 64
# One array is indexed faster than a view of several, so stores are copied unless they are large and few.
_MAX_COPY_BYTES = 2**27
_MAX_VIEW_STORES = 4

_bytes_in_memory = 0  # The total size of the large arrays that are still referenced.


def get_memory_limit() -> float:
    """Return the bytes of memory that loading may use."""
    if not (gigabytes := os.environ.get("HYBRIDRL_MEMORY_GB")):
        return _read_machine_memory()
    try:
        return float(gigabytes) * 1e9
    except ValueError:
        raise InputError(f"HYBRIDRL_MEMORY_GB must be a number, not '{gigabytes}'.") from None


@functools.cache
def _read_machine_memory() -> float:
    limits = []
    with contextlib.suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))  # The container's limit.
    return min(limits, default=8e9)


def validate_row_count(rows: int, bytes_per_row: float = BYTES_PER_ROW) -> None:
    """Raise an `InputError` if `rows` rows of `bytes_per_row` bytes each exceed the memory limit."""
    if rows * bytes_per_row > get_memory_limit():
        raise InputError(
            f"{rows:,} rows are too many: {get_memory_limit() / 1e9:.3g} GB of memory holds at most "
            f"{int(get_memory_limit() / bytes_per_row):,} of them. Load a subset of the dataset."
        )


def allocate_array(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """Return an uninitialized array, memory-mapped if large arrays would exceed half the memory limit."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < 2**16:
        return np.empty(shape, dtype)
    if size + _bytes_in_memory <= get_memory_limit() / 2:
        array = np.empty(shape, dtype)
        _track_allocation(size)
        weakref.finalize(array, _track_allocation, -size)
        return array
    if size > (free_bytes := shutil.disk_usage(tempfile.gettempdir()).free):
        raise InputError(
            f"An array of {size / 1e9:,.1f} GB fits neither in memory nor in the "
            f"{free_bytes / 1e9:,.1f} GB free "
            f"in {tempfile.gettempdir()}. Set TMPDIR to a larger disk, or load a subset of the dataset."
        )
    with tempfile.TemporaryFile() as file:  # It is unlinked, so unmapping frees it.
        return np.memmap(file, dtype, "w+", shape=tuple(shape))


def allocate_aligned(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """Return an uninitialized array that is aligned to a cache line, which JAX reads without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(size + _CACHE_LINE, np.uint8)
    return buffer[-buffer.ctypes.data % _CACHE_LINE :][:size].view(dtype).reshape(shape)


def _track_allocation(size: int) -> None:
    global _bytes_in_memory
    _bytes_in_memory += size


def iter_blocks(
    store: ObservationStore, count: int | None = None, size: int = _BLOCK_BYTES
) -> Iterator[slice]:
    """Yield consecutive slices of rows, for processing a large array in bounded memory.

    Args:
        store: The array, which determines the size of a row.
        count: The number of rows to cover. By default, all rows of `store`.
        size: The maximum size of a block in bytes. A block has at least one row.
    """
    count = store.shape[0] if count is None else count
    block_rows = max(1, size // max(1, math.prod(store.shape[1:]) * store.dtype.itemsize))
    return (slice(start, min(start + block_rows, count)) for start in range(0, count, block_rows))


def materialize(store: ObservationStore) -> np.ndarray:
    """Copy `store` into one array, which is memory-mapped if it is too large for memory."""
    array = allocate_array(store.shape, store.dtype)
    for block in iter_blocks(array):
        array[block] = store[block]
    return array


def concatenate_arrays(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Return `np.concatenate(arrays)`, memory-mapped if it is too large for memory."""
    shape = (sum(map(len, arrays)), *arrays[0].shape[1:])
    return np.concatenate(arrays, out=allocate_array(shape, np.result_type(*arrays)))


def concatenate_stores(stores: Sequence[ObservationStore]) -> ObservationStore:
    """Concatenate `stores` along the row axis, as a copy or as a lazy view."""
    if len(stores) == 1:
        return stores[0]
    view = _ConcatenatedView(stores)
    is_small = math.prod(view.shape) * view.dtype.itemsize <= _MAX_COPY_BYTES
    if (is_small or len(stores) > _MAX_VIEW_STORES) and all(
        isinstance(store, np.ndarray) for store in stores
    ):
        return concatenate_arrays(stores)  # type: ignore[arg-type]
    return view


class RowView:
    """A lazy view of `store[rows]`."""

    def __init__(self, store: ObservationStore, rows: np.ndarray):
        self._store, self._rows = store, rows
        self.shape, self.dtype = (*rows.shape, *store.shape[1:]), store.dtype

    def __getitem__(self, index: Any, /) -> np.ndarray:
        return take_rows(self._store, self._rows[index])


class _ConcatenatedView:
    def __init__(self, stores: Sequence[ObservationStore]):
        self._stores = stores
        self._offsets = np.cumsum([0, *(store.shape[0] for store in stores)])
        self.shape = (int(self._offsets[-1]), *stores[0].shape[1:])
        self.dtype = np.result_type(*(store.dtype for store in stores))

    def __getitem__(self, indices: Any, /) -> np.ndarray:
        indices = (
            np.arange(*indices.indices(self.shape[0])) if isinstance(indices, slice) else np.asarray(indices)
        )
        store_indices = np.searchsorted(self._offsets, indices, side="right") - 1
        used_stores = np.unique(store_indices)
        if len(used_stores) == 1:
            store_index = used_stores[0]
            local_indices = indices - self._offsets[store_index]
            return np.asarray(self._stores[store_index][local_indices], self.dtype)
        values = np.empty((*indices.shape, *self.shape[1:]), self.dtype)
        for store_index in used_stores:
            values[store_indices == store_index] = self._stores[store_index][
                indices[store_indices == store_index] - self._offsets[store_index]
            ]
        return values
