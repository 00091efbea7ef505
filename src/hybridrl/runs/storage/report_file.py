"""Read the records in a run directory, and write its HTML report."""

import json
import logging
import os
from pathlib import Path
from typing import Any

from hybridrl.core.errors import InputError
from hybridrl.core.output_files import write_atomically
from hybridrl.reports.layout import SIGNATURE
from hybridrl.reports.run_page import render_run
from hybridrl.runs.storage.run_directory import RunDirectory

REPORT_FILE = "report.html"


def report(
    folder: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    summary: dict[str, Any] | None = None,
) -> Path:
    """Write the report of a run, finished or not, and return its path.

    Args:
        folder: The run directory.
        out: The output file, by default report.html in `folder`. Only an earlier report is overwritten.
        summary: The summary to show in place of summary.json.
    """
    directory = RunDirectory.from_run(folder)
    default_path = directory.path / REPORT_FILE
    if (directory.path / "comparison.json").exists():
        raise InputError(f"'{directory.path}' holds a comparison, not a run. Its report is '{default_path}'.")
    page = render_run(
        directory.read_metadata(),
        read_metrics(directory.metrics_file),
        summary or _read_record(directory.summary_file),
        str(directory.path),
        _read_record(directory.stop_file),
    )
    path = default_path if out is None else Path(out).expanduser()
    try:
        if out is not None and path.exists() and not _is_report(path):
            raise InputError(f"'{path}' exists and is not a report, so it is not overwritten.")
        write_atomically(path, page.encode())
    except (PermissionError, FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
        raise InputError(
            f"Cannot write '{path}': {error.strerror}. Pass another file as out (--out)."
        ) from error
    return path


def read_summary(directory: str | os.PathLike[str]) -> dict[str, Any] | None:
    """Return the content of summary.json, or None if the run has not finished."""
    return _read_record(RunDirectory(directory).summary_file)


def _read_record(file: Path) -> dict[str, Any] | None:
    if (content := _read_bytes(file)) is None:
        return None
    if (record := _parse_record(content)) is None:
        raise InputError(f"'{file}' is damaged: it is not a JSON object.")
    return record


def read_metrics(file: Path) -> list[dict[str, Any]]:
    rows = [_parse_record(line) for line in (_read_bytes(file) or b"").splitlines()]
    if None in rows[:-1]:  # A running or killed process may have written only part of the last line.
        logging.getLogger("hybridrl").warning(f"Damaged lines of {file} are omitted from the report.")
    return [row for row in rows if row is not None]


def _read_bytes(file: Path) -> bytes | None:
    try:
        return file.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InputError(f"Cannot read '{file}': {error.strerror}.") from error


def _parse_record(content: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(content)
    except ValueError, RecursionError:
        return None
    return record if isinstance(record, dict) else None


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(SIGNATURE)) == SIGNATURE
