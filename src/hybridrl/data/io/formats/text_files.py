"""Decompression and decoding of text files, within the memory limit."""

import contextlib
import gzip
import io
import tempfile
from collections.abc import Iterable, Iterator
from compression import zstd
from pathlib import Path
from typing import IO, Any

from hybridrl.core.errors import InputError
from hybridrl.data.arrays.allocation import BYTES_PER_ROW, get_memory_limit, validate_row_count

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".zst": zstd.open}
COMPRESSION_SUFFIXES = tuple(_OPENERS)
_BLOCK_BYTES = 2**22
_SEPARATORS = bytes.maketrans(b"\t\r", b" \n")


def open_decompressed(path: Path) -> IO[bytes]:
    return _OPENERS.get(path.suffix.lower(), open)(path, "rb")


@contextlib.contextmanager
def open_as_utf8(path: Path, encoding: str | None, memory_per_byte: float = 1) -> Iterator[Path]:
    """Yield `path`, or a temporary copy that is decompressed and in UTF-8.

    Args:
        path: A text file.
        encoding: Its encoding, or None for UTF-8.
        memory_per_byte: The memory that parsing needs for each byte of text.
    """
    max_bytes = get_memory_limit() / memory_per_byte
    try:
        if encoding is None and path.suffix.lower() not in _OPENERS:
            validate_text_size(path.stat().st_size, max_bytes)
            yield path
            return
        with open_decompressed(path) as file:
            blocks: Iterable[bytes] = iter(lambda: file.read(_BLOCK_BYTES), b"")
            if encoding is not None:
                text = io.TextIOWrapper(file, encoding, newline="")
                blocks = map(str.encode, iter(lambda: text.read(_BLOCK_BYTES), ""))
            with _write_temporary_file(blocks, max_bytes) as copy:
                yield copy
    except UnicodeError as error:
        raise create_encoding_error(encoding) from error


def collapse_whitespace(path: Path) -> contextlib.AbstractContextManager[Path]:
    """Return a context with a temporary copy of `path` that has single spaces between cells, and no `# `."""

    def iter_collapsed_blocks() -> Iterator[bytes]:
        with path.open("rb") as file:
            while block := file.read(_BLOCK_BYTES) + file.readline(_BLOCK_BYTES):
                block = b"\n" + block.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n").translate(
                    _SEPARATORS
                )
                while b"  " in block:
                    block = block.replace(b"  ", b" ")
                yield block.replace(b"\n ", b"\n").replace(b"\n# ", b"\n")[1:]

    return _write_temporary_file(iter_collapsed_blocks(), get_memory_limit())


def validate_line_count(path: Path, column_count: int = 0) -> None:
    """Raise an `InputError` if the lines of `path`, as rows of `column_count` numbers, exceed the memory."""
    if path.stat().st_size * BYTES_PER_ROW > get_memory_limit():  # Otherwise they cannot, so skip the count.
        with path.open("rb") as file:
            line_count = sum(block.count(b"\n") for block in iter(lambda: file.read(_BLOCK_BYTES), b""))
        validate_row_count(line_count, BYTES_PER_ROW + 8 * column_count)


def validate_text_size(size: int, max_bytes: float) -> None:
    if size > max_bytes:
        raise InputError(
            "A table is read in memory, and its uncompressed text exceeds the limit of "
            f"{max_bytes / 1e9:.3g} GB. Split it into files, or save it as .npz or HDF5."
        )


def create_encoding_error(encoding: str | None) -> InputError:
    return InputError(
        f"It is not {encoding or 'UTF-8'} text. Name its encoding, as in encoding='cp1252' or "
        "--encoding utf-16."
    )


@contextlib.contextmanager
def _write_temporary_file(blocks: Iterable[bytes], max_bytes: float) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as directory:
        with (path := Path(directory, "table")).open("wb") as file:
            for block in blocks:
                validate_text_size(file.tell() + len(block), max_bytes)
                file.write(block)
        yield path
