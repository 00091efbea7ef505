"""Reading and writing run.json."""

import json
from pathlib import Path

import pytest

from hybridrl import InputError
from hybridrl.runs.storage.run_directory import RunDirectory
from hybridrl.runs.training.metadata import EnvReference, RunMetadata

RELEASED = RunDirectory(Path(__file__).parents[2] / "released" / "checkpoints" / "2-hyq")


def test_a_released_file_is_rewritten_with_only_the_baseline_added(tmp_path):
    RunMetadata.read(RELEASED).write(RunDirectory(tmp_path))
    expected = json.loads((RELEASED.path / "run.json").read_text())
    expected["settings"]["baseline"] = None
    assert json.loads((tmp_path / "run.json").read_text()) == expected


def test_a_missing_key_is_named(tmp_path):
    stored = json.loads((RELEASED.path / "run.json").read_text())
    del stored["task"]
    (tmp_path / "run.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match="damaged: it lacks 'task'"):
        RunMetadata.read(RunDirectory(tmp_path))


def test_a_baseline_may_be_added_and_is_then_requested_again():
    metadata = RunMetadata.read(RELEASED)
    assert metadata.resolve_role("baseline", None) is None
    assert metadata.resolve_role("baseline", "plant:control") == "plant:control"
    with pytest.raises(InputError, match="Name it again with --baseline"):
        metadata.resolve_role("baseline", None)
    with pytest.raises(InputError, match="started without reward"):
        metadata.resolve_role("reward", "plant:reward")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("plant:make", "hybridrl resume run --env plant:make --env-arg token=..."),
        ("__main__:make", "hybridrl.resume('run', env=..., env_args={'token': ...})"),
    ],
)
def test_the_resume_command_names_what_was_not_stored(name, expected):
    metadata = RunMetadata.read(RELEASED)
    metadata.environment = EnvReference(name, None, {"size": 3, "token": "FAKE-KEY-12345"})
    assert metadata.format_resume_command(Path("run")) == expected
