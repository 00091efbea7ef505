"""The run directory: its file names, its lock, and its JSON records."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from hybridrl.core.credentials import redact, remove_credentials
from hybridrl.core.errors import InputError
from hybridrl.core.output_files import TEMPORARY_PREFIX, write_atomically
from hybridrl.runs.storage.format_version import validate_format_version

RUN_FORMAT = 2
_RUN_FILE = "run.json"
_LOCK_FILE = ".lock"


class RunDirectory:
    def __init__(self, path: str | os.PathLike[str]):
        self.path = Path(path).expanduser()
        self.metrics_file = self.path / "metrics.jsonl"
        self.summary_file = self.path / "summary.json"
        self.stop_file = self.path / "stopped.json"
        self.inputs_file = self.path / "inputs.safetensors"

    @classmethod
    def from_run(cls, run: Any) -> RunDirectory:
        """Return the directory of `run`, which is a path or a `Run`."""
        path = run if isinstance(run, str | os.PathLike) else getattr(run, "folder", None)
        if path is None:
            raise InputError("run must be the path of a run directory, or a Run that was given `out`.")
        return cls(path)

    def validate_unused(self) -> None:
        if not self.is_unused():
            is_unfinished = (self.path / _RUN_FILE).exists() and not self.summary_file.exists()
            raise InputError(
                f"'{self.path}' already exists and is never overwritten. Choose another directory"
                + (f", or go on with: hybridrl resume {self.path}" if is_unfinished else ".")
            )

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Lock the directory exclusively. The operating system releases the lock if the process dies."""
        lock = filelock.FileLock(self.path / _LOCK_FILE, thread_local=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"Another process is running in '{self.path}'.") from None
        except OSError as error:
            raise InputError(f"Cannot write a run in '{self.path}': {error.strerror}.") from error
        try:
            yield
        finally:
            lock.release()

    def read_metadata(self) -> dict[str, Any]:
        file = self.path / _RUN_FILE
        try:
            description = json.loads(file.read_bytes())
            validate_format_version(description, RUN_FORMAT, file)
        except (OSError, json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
            raise InputError(f"'{self.path}' is not a run directory: cannot read its {_RUN_FILE}.") from error
        remove_credentials(description.get("env_args"))  # Register any that an earlier release stored.
        return description

    def write_metadata(self, description: dict[str, Any]) -> None:
        self.write_record(self.path / _RUN_FILE, description)

    def write_record(self, file: Path, content: dict[str, Any]) -> None:
        """Write `content` as JSON, without the credentials that its `reason` or `problems` may quote."""
        content = dict(content)
        if "reason" in content:
            content["reason"] = redact(content["reason"])
        if "problems" in content:
            content["problems"] = list(map(redact, content["problems"]))
        text = json.dumps({"format_version": RUN_FORMAT} | content, indent=2, default=_convert_to_json)
        write_atomically(file, f"{text}\n".encode())

    def clear(self) -> None:
        """Remove the files of a run that failed before its first checkpoint."""
        for file in (self.inputs_file, self.metrics_file, self.path / _RUN_FILE):
            file.unlink(missing_ok=True)
        for subdirectory in ("tensorboard", "checkpoint"):
            shutil.rmtree(self.path / subdirectory, ignore_errors=True)

    def is_unused(self) -> bool:
        """Return whether the path is absent, or a directory with only a lock and temporary files."""
        return not self.path.exists() or (
            self.path.is_dir()
            and all(path.name.startswith((_LOCK_FILE, TEMPORARY_PREFIX)) for path in self.path.iterdir())
        )


def _convert_to_json(value: Any) -> Any:
    """A NumPy value must be read back as a number. Any other object is only for display."""
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else redact(repr(value))
