"""The comparison directory: its datasets, each arm's request, the run directories and the results."""

import contextlib
import hashlib
import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hybridrl.comparisons.fingerprint import find_differences, fingerprint_task
from hybridrl.core.errors import InputError
from hybridrl.core.output_files import write_atomically
from hybridrl.data.dataset import Dataset
from hybridrl.runs.storage.format_version import validate_format_version
from hybridrl.runs.storage.run_directory import RunDirectory

COMPARISON_FORMAT = 1
_RESULT_FILE = "comparison.json"
_ARM_FILE = "arm.json"
# The values that an unset setting resolved to before 0.5.0, whose arm.json has the key "is_slow".
_FORMER_DEFAULTS = {"check_every": 250, "check_episodes": 100, "test_episodes": 100}
_FORMER_SLOW_DEFAULTS = _FORMER_DEFAULTS | {"verification_share": 0.25}


class ArmRequest(NamedTuple):
    """The inputs that determine an arm's runs. All fields but `defaults` are stored in arm.json."""

    task: dict[str, Any]  # The environment, reward and baseline, which all arms share.
    log: str | None  # The dataset's name.
    fingerprint: str | None  # The dataset's content hash.
    settings: dict[str, Any]
    defaults: dict[str, Any]  # The value of a setting that `settings` or a stored arm.json lacks.


def is_finished(run_directory: Path) -> bool:
    return (run_directory / "summary.json").exists()


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
        if file.name in (_RESULT_FILE, _ARM_FILE):
            validate_format_version(content, COMPARISON_FORMAT, file)
    except (OSError, json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise InputError(f"'{file}' is damaged, or hybridrl did not write it.") from error
    return content


class ComparisonDirectory:
    def __init__(self, path: str | os.PathLike[str]):
        self.path = Path(path).expanduser()

    def validate_contents(self) -> None:
        """Raise unless the path is absent, an empty directory, or a comparison in a supported format."""
        if (self.path / _RESULT_FILE).exists():
            read_json(self.path / _RESULT_FILE)
        elif not RunDirectory(self.path).is_unused():
            raise InputError(f"out='{self.path}' exists and holds no comparison. Choose another directory.")

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        with RunDirectory(self.path).acquire_lock():
            if not (self.path / _RESULT_FILE).exists():
                self.write_results({"arms": []}, {})
            yield

    def get_run_path(self, arm_name: str, seed: int) -> Path:
        return self._get_arm_path(arm_name) / f"seed-{seed}"

    def read_finished_arms(self) -> list[dict[str, Any]]:
        """Return the arm.json of each arm that has a finished run."""
        files = sorted(self.path.glob(f"runs/*/{_ARM_FILE}"))
        return [read_json(file) for file in files if any(map(is_finished, file.parent.iterdir()))]

    def register_arms(self, requests: Mapping[str, ArmRequest]) -> None:
        """Write each arm.json, or raise if a request conflicts with a finished run. Nothing is deleted."""
        for stored, (name, request) in itertools.product(self.read_finished_arms(), requests.items()):
            if conflicts := _find_conflicts(stored, request, stored["name"] == name):
                raise InputError(
                    f"'{self.path}' has finished runs of {stored['name']} with other arguments: "
                    f"{'; '.join(conflicts)}. Pass the same arguments, or another directory as out."
                )
        for name, request in requests.items():
            file = self._get_arm_path(name) / _ARM_FILE
            if file.exists() and _find_conflicts(read_json(file), request, is_same_arm=True):
                self._move_to_abandoned(file.parent)
            file.parent.mkdir(parents=True, exist_ok=True)
            record = {"name": name, **request._asdict()}
            del record["defaults"]
            write_atomically(file, _encode_json(record))

    def save_dataset(self, dataset: Dataset) -> Path:
        """Save one copy for all runs, which then neither need nor parse the source files."""
        file = self.path / "logs" / f"{dataset.fingerprint[:16]}.npz"
        if not file.exists():
            dataset.save(file)
        return file.absolute()

    def write_results(self, result: dict[str, Any], text_files: Mapping[str, str]) -> None:
        write_atomically(self.path / _RESULT_FILE, _encode_json(result))
        for name, text in text_files.items():
            write_atomically(self.path / name, text.encode(errors="replace"))

    def _move_to_abandoned(self, arm_path: Path) -> None:
        (self.path / "abandoned").mkdir(exist_ok=True)
        candidates = (self.path / "abandoned" / f"{arm_path.name}.{index}" for index in itertools.count(1))
        arm_path.rename(next(path for path in candidates if not path.exists()))

    def _get_arm_path(self, arm_name: str) -> Path:
        """A digest is appended if sanitizing or a case-insensitive file system could merge two names."""
        unspaced = arm_name.replace(" ", ",")
        name = re.sub(r"[^a-z0-9_=,.+-]", "_", unspaced.lower())[:100].rstrip(".")
        if name != unspaced or "," in arm_name:
            name += f"-{hashlib.sha256(arm_name.encode(errors='backslashreplace')).hexdigest()[:8]}"
        return self.path / "runs" / name


def _find_conflicts(stored: Mapping[str, Any], request: ArmRequest, is_same_arm: bool) -> list[str]:
    """All arms must share the task, and a dataset name must denote one dataset. Settings are per arm."""
    conflicts = list(find_differences(fingerprint_task(stored["task"]), request.task))
    if (is_same_arm or stored["log"] == request.log) and stored["fingerprint"] != request.fingerprint:
        conflicts.append("the log differs")
    if is_same_arm:
        requested, settings = request.defaults | request.settings, request.defaults | stored["settings"]
        if "is_slow" in stored:
            for key, value in (_FORMER_SLOW_DEFAULTS if stored["is_slow"] else _FORMER_DEFAULTS).items():
                if settings.get(key) == value and requested.get(key) is None:
                    settings[key] = None
        conflicts += find_differences(settings, requested)
    return conflicts


def _encode_json(content: Mapping[str, Any]) -> bytes:
    return (json.dumps({"format_version": COMPARISON_FORMAT, **content}, indent=1) + "\n").encode()
