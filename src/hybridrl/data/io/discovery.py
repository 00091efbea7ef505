"""Resolution of a path, glob pattern or Minari id to datasets, and detection of each one's format."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hybridrl.core.errors import InputError
from hybridrl.data.io.formats.text_files import COMPRESSION_SUFFIXES, open_decompressed

_TEXT_FORMATS = {".csv": "text", ".tsv": "text", ".txt": "text", ".dat": "text"} | dict.fromkeys(
    (".json", ".jsonl", ".ndjson"), "json"
)
_FORMATS_BY_SUFFIX = (
    {
        suffix + compression: file_format
        for suffix, file_format in _TEXT_FORMATS.items()
        for compression in ("", *COMPRESSION_SUFFIXES)
    }
    | dict.fromkeys((".parquet", ".pq"), "parquet")
    | dict.fromkeys((".arrow", ".feather", ".ipc"), "arrow")
    | dict.fromkeys((".h5", ".hdf5"), "hdf5")
    | dict.fromkeys((".xlsx", ".xlsm", ".ods"), "spreadsheet")
    | {".npz": "npz", ".mat": "matlab", ".zip": "zarr"}
)
# In a directory, such files often hold something else. One that cannot be read is reported and skipped.
_GENERAL_SUFFIXES = (".txt", ".dat", ".json", ".xlsx", ".xlsm", ".ods", ".mat", ".zip")
_NOTE_NAME = re.compile(
    r"[._~].*|(readme|licen[cs]e|notes?|changelog|config|params|settings|(namespace_)?metadata|info)(\..*)?"
    r"|.*\.(md|rst|html|pdf|png|jpg|svg|gif|py|ipynb|sh|toml|ya?ml|ini|crc|sha256)",
    re.IGNORECASE,
)
_CONTAINERS_BY_SIGNATURE = {
    b"PK\x03\x04": "a zip archive",
    b"\x89HDF": "HDF5",
    b"PAR1": "Parquet",
    b"ARRO": "Arrow",
}
_CONTAINERS_BY_FORMAT = dict.fromkeys(("npz", "spreadsheet", "zarr"), "a zip archive") | {
    "hdf5": "HDF5",
    "parquet": "Parquet",
    "arrow": "Arrow",
}
_FORMATS_HINT = (
    "Datasets are .csv, .tsv, .txt, .json, .jsonl (each also as .gz or .zst), .parquet, .arrow, .feather, "
    ".xlsx, .npz, .h5, .mat, or a Zarr, Minari or LeRobot directory."
)


class Candidate(NamedTuple):
    """A file, or a directory that is one dataset."""

    path: Path
    is_required: bool = True  # Otherwise a failure to read it is a problem, not an error.
    is_note: bool = False  # A hidden file or documentation, which is not read.


def get_minari_root() -> Path:
    return Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser()


def find_candidates(text: str) -> list[Candidate]:
    """Return everything that the path, glob pattern or Minari id `text` names, in natural order."""
    if not text.strip():
        raise InputError("The dataset's path is empty.")
    path = Path(text).expanduser()
    if os.path.exists(path):  # noqa: PTH110  (Path.exists raises for a name that is too long.)
        matches = [path]
    elif find_minari_directory(get_minari_root() / path):
        matches = [get_minari_root() / path]
    elif not (matches := list(map(Path, glob.glob(str(path), recursive=True)))):  # noqa: PTH207
        if re.fullmatch(r"[\w/-]+-v\d+", text):
            raise InputError(
                f"{text}: No such directory, here or in {get_minari_root()}. Try: minari download {text}"
            )
        raise InputError(f"{text}: No such file or directory.")
    found = {
        candidate.path: candidate
        for match in sorted(matches, key=Path.is_file)  # A file's own match overrides its directory's.
        for candidate in (_walk_directory(match) if match.is_dir() else [Candidate(match)])
    }
    if all(candidate.is_note for candidate in found.values()):
        raise InputError(f"{text}: The directory contains no dataset. {_FORMATS_HINT}")
    return sorted(found.values(), key=lambda candidate: get_natural_sort_key(candidate.path))


def detect_format(path: Path) -> str:
    """Return the format that a directory's marker or a file's suffix indicates, and check the signature."""
    if directory_format := _detect_directory_format(path):
        return directory_format
    if path.is_dir():
        raise InputError(
            "It is a symbolic link to a directory, which is followed only if it is named itself."
        )
    if not path.is_file():
        raise InputError("It is not a regular file. Save the dataset as one first.")
    with open_decompressed(path) as file:
        signature = file.read(4)
    if not signature:
        raise InputError("The file is empty.")
    if signature[0] == 0x80 or path.suffix.lower() in (".pkl", ".pickle", ".pt", ".pth"):
        raise InputError(
            "It is a pickle, which could run code and is never opened. If you trust it, load it yourself "
            "and pass the arrays or the replay buffer to hybridrl.load_dataset."
        )
    suffix, container = get_suffix(path), _CONTAINERS_BY_SIGNATURE.get(signature)
    implied_formats = [name for name, value in _CONTAINERS_BY_FORMAT.items() if value == container]
    if suffix not in _FORMATS_BY_SUFFIX and len(implied_formats) != 1:
        raise InputError(f"'{suffix or path.name}' is not a known dataset format. {_FORMATS_HINT}")
    file_format = _FORMATS_BY_SUFFIX.get(suffix) or implied_formats[0]
    if container is not None and file_format not in implied_formats:
        raise InputError(
            f"It is {container}, not the {suffix} file that its suffix indicates. {_FORMATS_HINT}"
        )
    # HDF5's signature may follow a user block, and an Arrow stream has none.
    if container is None and file_format in _CONTAINERS_BY_FORMAT.keys() - {"hdf5", "arrow"}:
        raise InputError(
            f"It is not {_CONTAINERS_BY_FORMAT[file_format]}, as a {suffix} file must be. {_FORMATS_HINT}"
        )
    return file_format


def find_minari_directory(path: Path) -> Path | None:
    """Return the directory that holds the files of the Minari dataset at `path`, if there is one."""
    for directory in (path / "data", path, *[path.parent] * (path.name == "main_data.hdf5")):
        exists = [os.path.exists(directory / name) for name in ("main_data.hdf5", "metadata.json", "0")]  # noqa: PTH110
        if exists[0] or all(exists[1:]):
            return directory
    return None


def get_suffix(path: Path) -> str:
    """Return the suffix in lower case, as in `.csv`, or `.csv.gz` for a compressed file."""
    return "".join(path.suffixes[-2 if path.suffix.lower() in COMPRESSION_SUFFIXES else -1 :]).lower()


def get_natural_sort_key(path: Path | str) -> list[int | str]:
    return [int(token) if index % 2 else token for index, token in enumerate(re.split(r"(\d+)", str(path)))]


def _detect_directory_format(path: Path) -> str | None:
    if find_minari_directory(path):
        return "minari"
    if (path / ".zgroup").exists() or (path / "zarr.json").exists():
        return "zarr"
    return "lerobot" if (path / "meta/info.json").exists() and (path / "data").is_dir() else None


def _walk_directory(directory: Path) -> Iterator[Candidate]:
    if _detect_directory_format(directory):
        yield Candidate(directory)
        return
    for child in directory.iterdir():
        suffix, is_hidden = get_suffix(child), child.name.startswith((".", "_", "~"))
        is_data = suffix in _FORMATS_BY_SUFFIX and f".{suffix.split('.')[1]}" not in _GENERAL_SUFFIXES
        if is_hidden or (not is_data and not child.is_dir() and _NOTE_NAME.fullmatch(child.name)):
            yield Candidate(child, is_required=False, is_note=True)
        elif child.is_dir() and not child.is_symlink():
            yield from _walk_directory(child)
        else:
            yield Candidate(child, is_required=is_data and child.is_file())
