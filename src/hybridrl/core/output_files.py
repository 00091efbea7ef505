"""Atomic writes: a file or directory appears complete or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from hybridrl.core.errors import InputError

TEMPORARY_PREFIX = ".writing-"


def validate_new_path(path: str | os.PathLike[str]) -> Path:
    """Return `path` expanded, or raise `InputError` if it exists or its directory is not writable."""
    path = Path(path).expanduser()
    if os.path.lexists(path):
        raise InputError(f"{path} already exists. Remove it, or choose another path.")
    parent = next(directory for directory in path.absolute().parents if directory.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"Cannot write {path}: {parent} is not a writable directory.")
    return path


@contextlib.contextmanager
def create_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` on success. An existing `path` is never replaced."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replace_atomically(path) as temporary_path:
        yield temporary_path
        validate_new_path(path)


def write_atomically(path: Path, content: bytes) -> None:
    """Create or replace `path`."""
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def flush_to_disk(path: Path) -> None:
    """Call `fsync` on a file or on a directory's entries, so that they survive a power failure."""
    if os.name != "posix" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block succeeds.

    It has the same name as `path`, because writers select a format by the suffix.
    """
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=TEMPORARY_PREFIX) as directory:
        yield (temporary_path := Path(directory, path.name))
        for written_path in Path(directory).rglob("*"):
            flush_to_disk(written_path)
        temporary_path.replace(path)
