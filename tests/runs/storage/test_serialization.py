"""What a checkpoint can hold, and how it is verified."""

import dataclasses
import enum
import json
import pkgutil
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import safetensors.numpy

import hybridrl
from hybridrl import InputError
from hybridrl.runs.storage import serialization
from hybridrl.runs.storage.migrations import FORMAT_1_TAGS, RENAMED_FIELDS, UPGRADES
from hybridrl.runs.storage.saved_reward import load_reward, save_reward
from hybridrl.runs.storage.stored_types import LOCATIONS
from hybridrl.runs.storage.tensor_files import read_tensors, serialize_tensors

RELEASED = Path(__file__).parents[2] / "released"


class UnregisteredState(NamedTuple):
    value: int


class Estimator:
    def get_params(self):
        return {}


@pytest.mark.slow
def test_every_tag_resolves_to_a_record_class_at_its_location():
    # The record of a class that was removed is loaded as a `SimpleNamespace`.
    for location in set(LOCATIONS.values()) - {"types:SimpleNamespace"}:
        record_type = pkgutil.resolve_name(location)
        assert dataclasses.is_dataclass(record_type) or hasattr(record_type, "_fields")
        assert f"{record_type.__module__}:{record_type.__qualname__}" == location


def test_every_migration_names_a_tag():
    released_tags = {tag for classes in FORMAT_1_TAGS.values() for tag in classes.values()}
    assert {*released_tags, *RENAMED_FIELDS, *UPGRADES} <= set(LOCATIONS)


def test_arrays_are_restored_in_any_layout(tmp_path):
    grid = np.arange(6.0).reshape(2, 3)
    arrays = [grid, grid.T, grid[:, ::2], grid.astype(">f4"), np.zeros((0, 2)), np.array(True), np.int8(3)]
    serialization.save(tmp_path / "state", arrays)
    for restored, array in zip(serialization.load(tmp_path / "state", None), arrays, strict=True):
        np.testing.assert_array_equal(restored, array)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (UnregisteredState(1), "test_serialization.UnregisteredState"),
        (dataclasses.make_dataclass("Local", [], module="hybridrl.core.spaces")(), "spaces.Local"),
        ({1, 2}, "builtins.set"),
        (enum.Enum("Phase", "WARM_UP").WARM_UP, "Phase"),
        (np.array(["a"]), "ndarray of dtype <U1"),
        pytest.param(Estimator(), "Estimator", marks=pytest.mark.slow),
    ],
)
def test_a_value_that_could_not_be_loaded_is_rejected_on_save(tmp_path, value, message):
    with pytest.raises(InputError, match=message):
        serialization.save(tmp_path / "state", {"state": [value]})
    assert not list(tmp_path.iterdir())


def write_record_file(path, module, name, fields):
    header = {
        "format_version": 1,
        "root": [0],
        "nodes": [{"record": name, "module": module, "fields": fields}],
    }
    safetensors.numpy.save_file({"header": np.frombuffer(json.dumps(header).encode(), np.uint8)}, path)
    return path


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("subprocess", "Popen"),
        ("hybridrl.envs.workers.pool", "subprocess.Popen"),
        (__name__, "UnregisteredState"),
    ],
)
def test_loading_builds_only_records_of_trusted_modules(tmp_path, module, name):
    with pytest.raises(InputError, match=f"{name}, which is not imported"):
        serialization.load(write_record_file(tmp_path / "state", module, name, {}), None)


def test_a_learners_record_is_found_after_its_module_was_renamed(tmp_path, monkeypatch):
    monkeypatch.setattr(serialization, "get_registered_modules", lambda: {__name__})
    path = write_record_file(tmp_path / "state", "__main__", "UnregisteredState", {"value": 1})
    assert serialization.load(path, None) == UnregisteredState(1)


@pytest.mark.slow
def test_no_flipped_bit_changes_a_loaded_value(tmp_path):
    serialization.save(path := tmp_path / "state", {"weights": np.float32([1, 2]), "step": 3})
    content = path.read_bytes()
    for index in range(len(content)):
        path.write_bytes(content[:index] + bytes([content[index] ^ 1 << index % 8]) + content[index + 1 :])
        try:
            assert repr(serialization.load(path, None)) == repr({"weights": np.float32([1, 2]), "step": 3})
        except InputError as error:
            assert "damaged" in str(error)


def flip_last_bit(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    dataset = hybridrl.collect("FrozenLake-v1", steps=40)
    hybridrl.train("FrozenLake-v1", dataset, out=directory, horizon=3, steps=64, evaluation_steps=200)
    return directory


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["inputs.*", "checkpoint/state.*", "checkpoint/replay-*"])
def test_resume_rejects_a_damaged_file(run_directory, tmp_path, pattern):
    directory = shutil.copytree(run_directory, tmp_path / "run")
    flip_last_bit(path := min(directory.glob(pattern)))
    with pytest.raises(InputError, match=f"{path.name}' is damaged.*checksum"):
        hybridrl.resume(directory, steps=128)


def test_a_policy_with_damaged_weights_or_description_is_rejected(tmp_path):
    hybridrl.load_policy(RELEASED / "runs" / "1-deep-hyq").save(path := tmp_path / "policy.safetensors")
    content = path.read_bytes()
    for damaged in (content[:-64] + bytes(64), content.replace(b"float32", b"float64", 1)):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=r"is damaged.*checksum"):
            hybridrl.load_policy(path)


def test_a_model_file_is_reproducible(tmp_path):
    arrays, metadata = {"größe": np.ones(3), "bias": np.int8([1])}, {"hybridrl": json.dumps({"env": "é\n"})}
    (content,) = {serialize_tensors(arrays, metadata) for _ in range(20)}
    (tmp_path / "model").write_bytes(content)
    restored_arrays, restored_metadata = read_tensors(tmp_path / "model")
    np.testing.assert_equal(restored_arrays, arrays)
    assert restored_metadata == metadata


def test_a_damaged_reward_is_rejected(tmp_path):
    save_reward(load_reward(RELEASED / "rewards" / "1-choice"), tmp_path)
    flip_last_bit(tmp_path / "reward.safetensors")
    with pytest.raises(InputError, match=r"is damaged.*checksum"):
        load_reward(tmp_path)


def test_format_1_records_that_a_users_learner_receives_are_migrated(tmp_path):
    fields = {"origin": "offline", "transitions": None, "weight": 0.5}
    path = write_record_file(tmp_path / "state", "hybridrl.data.mixture", "WeightedRows", fields)
    assert serialization.load(path, None)._asdict() == fields
