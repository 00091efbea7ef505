"""The version check that every stored format shares."""

from pathlib import Path
from typing import Any

from hybridrl.core.errors import InputError


def validate_format_version(header: dict[str, Any], max_version: int, path: Path) -> None:
    """Raise `InputError` if a later release wrote the file at `path`, whose header is `header`."""
    if (version := header["format_version"]) > max_version:
        raise InputError(
            f"'{path}' has format version {version}, and this release reads up to {max_version}. "
            "Upgrade hybridrl."
        )
