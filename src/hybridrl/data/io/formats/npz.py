"""NumPy's `.npz` archives. Pickled members are never loaded."""

import functools
import math
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from hybridrl.core.errors import InputError
from hybridrl.core.transitions import ObservationStore
from hybridrl.data.arrays.allocation import allocate_array, iter_blocks, validate_row_count
from hybridrl.data.io.formats.arrays import is_image, read_arrays
from hybridrl.data.schema.column_mapping import ColumnOptions
from hybridrl.data.schema.raw_dataset import HEADER_KEY, DatasetHeader, RawDataset


def read(path: Path, columns: ColumnOptions) -> RawDataset:
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile as error:
        raise InputError("The file is truncated: its zip directory is missing.") from error
    with archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        return replace(
            read_arrays(members, columns, functools.partial(_load_array, archive)), layout="NumPy arrays"
        )


def _load_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(member) as file:
        read_header = (
            npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        )
        shape, is_fortran, dtype = read_header(file)
        name = member.filename.removesuffix(".npy")
        if dtype.hasobject:
            raise InputError(
                f"'{name}' is a pickle, which could run code and is never opened. Save arrays of numbers."
            )
        validate_row_count(shape[0] if shape else 1)
        if math.prod(shape) * dtype.itemsize > member.file_size:
            raise InputError(f"'{name}' is truncated: it has less data than its shape {shape} needs.")
        flat = allocate_array((math.prod(shape),), dtype)
        for block in iter_blocks(flat):
            flat[block] = np.frombuffer(file.read(flat[block].nbytes), dtype)
        return flat.reshape(shape, order="F" if is_fortran else "C")


def write(path: Path, arrays: dict[str, ObservationStore], header: DatasetHeader) -> None:
    """Write `arrays` by name, and `header`, to `path`. The archive is compressed if it contains images."""
    compression = zipfile.ZIP_DEFLATED if any(map(is_image, arrays.values())) else zipfile.ZIP_STORED
    with zipfile.ZipFile(path, "w", compression, compresslevel=1) as archive:
        with archive.open(f"{HEADER_KEY}.npy", "w") as file:
            npy.write_array(file, np.array(header.to_json_text().encode()))
        for name, store in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                layout = {"descr": npy.dtype_to_descr(store.dtype), "fortran_order": False}
                npy.write_array_header_1_0(file, layout | {"shape": store.shape})
                for block in iter_blocks(store):
                    file.write(store[block].tobytes())
