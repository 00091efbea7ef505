"""MATLAB files: variables or the fields of one struct, with one row for each step."""

import struct
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hybridrl.core.errors import InputError
from hybridrl.data.arrays.allocation import get_memory_limit, materialize
from hybridrl.data.io.formats.arrays import flatten_tree, read_arrays
from hybridrl.data.schema.column_mapping import ColumnOptions
from hybridrl.data.schema.raw_dataset import RawDataset

_HEADER_BYTES = 128
_COMPRESSED_TYPE = 15


def read(path: Path, columns: ColumnOptions) -> RawDataset:
    from scipy.io import matlab

    try:
        if (major_version := matlab.matfile_version(path)[0]) == 2:
            return _read_hdf5(path, columns)
        size = _measure_uncompressed_size(path) if major_version == 1 else path.stat().st_size
        if 2 * size > get_memory_limit():  # Each array is copied to row-major order.
            raise InputError(
                f"Its {size / 1e9:.3g} GB of variables exceed half of the "
                f"{get_memory_limit() / 1e9:.3g} GB of memory. Save it with -v7.3, which is memory-mapped."
            )
        variables = matlab.loadmat(path, simplify_cells=True)
    except matlab.MatReadError as error:
        raise InputError(f"The file is truncated or damaged: {error}.") from error
    variables = {name: value for name, value in variables.items() if not name.startswith("__")}
    if variables and all(isinstance(value, matlab.MatlabOpaque) for value in variables.values()):
        raise InputError("It holds a MATLAB object, such as a table. Save arrays, or use writetable.")
    arrays = _strip_struct_name(dict(flatten_tree(variables)))
    return replace(read_arrays(arrays, columns, _convert_to_row_major), layout="MATLAB arrays")


def _measure_uncompressed_size(path: Path) -> int:
    """Return the bytes of all variables in a version 5 file. SciPy does not report those within a struct."""
    with path.open("rb") as file:
        tag_format, total = "<II" if file.read(_HEADER_BYTES).endswith(b"IM") else ">II", 0
        while len(tag := file.read(8)) == 8:
            element_type, size = struct.unpack(tag_format, tag)
            next_offset = file.tell() + size
            if element_type == _COMPRESSED_TYPE:
                _, size = struct.unpack(
                    tag_format, zlib.decompressobj().decompress(file.read(2**12), 8).ljust(8, b"\0")
                )
            total += size
            file.seek(next_offset)
    return total


def _read_hdf5(path: Path, columns: ColumnOptions) -> RawDataset:
    """Read version 7.3, which is HDF5 with the axes reversed."""
    from hybridrl.data.io.formats import hdf5

    with hdf5.open_file(path) as file:
        names = {name.replace("/", "."): name for name in hdf5.find_arrays(file) if not name.startswith("#")}
        raw = read_arrays(
            _strip_struct_name(names),
            columns,
            lambda name: _convert_to_row_major(hdf5.load_array(file, name).T.squeeze()),
        )
    return replace(raw, layout="MATLAB arrays")


def _strip_struct_name(arrays: dict[str, Any]) -> dict[str, Any]:
    """Return the fields by their own names if `arrays` are those of a single struct."""
    if len({name.partition(".")[0] for name in arrays}) == 1 and all("." in name for name in arrays):
        return {name.partition(".")[2]: array for name, array in arrays.items()}
    return arrays


def _convert_to_row_major(values: Any) -> np.ndarray:
    array = np.asarray(values)
    return array if array.flags.c_contiguous or array.dtype.hasobject else materialize(array)
