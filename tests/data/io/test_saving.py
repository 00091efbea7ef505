"""Saved datasets load unchanged, and a failed write leaves no file."""

import dataclasses
import errno
import os
import resource
import tempfile
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import pytest
from data.dataset_samples import (
    OBSERVATIONS,
    assert_transitions_equal,
    make_arrays,
    make_env,
    make_random_dataset,
    make_random_transitions,
)
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from hybridrl import Dataset, InputError, load_dataset


def test_saved_csv_loads_with_a_blank_version_column(tmp_path):
    arrays = {"observations": [[0.0], [1]], "next_observations": [[1.0], [2]], "actions": [0, 1]}
    load_dataset(arrays | {"rewards": [1.0, 2], "terminations": [False, True]}).save(tmp_path / "saved.csv")
    pd.read_csv(tmp_path / "saved.csv").assign(hybridrl_format="").to_csv(
        tmp_path / "cleared.csv", index=False
    )
    assert load_dataset(tmp_path / "cleared.csv").episode_returns.tolist() == [3]


FILE_NAMES = ["log.npz", "log.h5", "log.parquet", "log.csv", "log-v0"]
ACTIONS = [
    spaces.Discrete(3, start=1),
    spaces.Box(-2, 2, (1,)),
    spaces.Box(0, 1, (2, 2)),
    spaces.MultiDiscrete([2, 4]),
]


@pytest.mark.slow
@pytest.mark.parametrize("observations", OBSERVATIONS, ids=range(len(OBSERVATIONS)))
@settings(max_examples=4, derandomize=True, deadline=None, database=None)
@given(
    actions=st.sampled_from(ACTIONS),
    lengths=st.lists(st.integers(1, 6), min_size=1, max_size=4),
    seed=st.integers(0, 1000),
    has_masks=st.booleans(),
)
def test_random_episodes_round_trip_in_every_format(observations, actions, lengths, seed, has_masks):
    env = make_env(observations, actions)
    rows, env_spaces = make_random_transitions(
        env, lengths, seed, has_masks and isinstance(actions, spaces.Discrete)
    )
    dataset = Dataset.from_transitions(rows, env_spaces)
    assert_transitions_equal(dataset, rows)
    for name in FILE_NAMES:
        with tempfile.TemporaryDirectory() as directory:
            dataset.save(path := Path(directory, name))
            loaded = load_dataset(path, env if name.endswith("csv") else None)  # Other formats store spaces.
        assert_transitions_equal(loaded, rows)
        np.testing.assert_array_equal(loaded.table.next_row_indices, dataset.table.next_row_indices)
    assert_transitions_equal(load_dataset(vars(dataset.transitions()) | {"hybridrl_format": 1}, env), rows)


@pytest.mark.parametrize("name", FILE_NAMES[:-1])
def test_independent_transitions_without_rewards_round_trip(tmp_path, name):
    rows, env_spaces = make_random_transitions(make_env(), (3, 4))
    tuples = dataclasses.replace(rows, episode_ids=None, rewards=None)
    Dataset.from_transitions(tuples, env_spaces).save(tmp_path / name)
    loaded = load_dataset(tmp_path / name, make_env())
    assert not loaded.has_rewards
    assert_transitions_equal(loaded, dataclasses.replace(tuples, rewards=np.full(7, np.nan, np.float32)))


class TestSaving:
    @pytest.mark.parametrize("name", FILE_NAMES)
    def test_existing_path_is_not_overwritten(self, write_file, name):
        path = write_file("existing", name)
        with pytest.raises(InputError, match="already exists"):
            make_random_dataset(make_env()).save(path)
        assert path.read_text() == "existing"

    @pytest.mark.parametrize("name", FILE_NAMES)
    def test_returns_include_dropped_rows(self, tmp_path, name):
        arrays = make_arrays(3, 1, 4, include=("episode",)) | {"terminated": np.arange(8) == 7}
        dataset = load_dataset(arrays, make_env())
        assert dataset.dropped == {"no next observation": 2}  # One is an entire episode.
        for copy in ("first", "second"):
            dataset.save(tmp_path / copy / name)
            loaded = load_dataset(tmp_path / copy / name, make_env())
            assert (loaded.episode_returns.tolist(), loaded.episode_lengths.tolist()) == (
                [6, 1, 10],
                [3, 1, 4],
            )
            assert loaded.fingerprint == dataset.fingerprint
            dataset = loaded

    def test_edited_rewards_override_saved_returns(self, tmp_path):
        dataset = load_dataset(
            make_arrays(3, 4, include=("episode",)) | {"terminated": np.arange(7) == 6}, make_env()
        )
        dataset.save(tmp_path / "log.npz")
        with np.load(tmp_path / "log.npz") as file:
            edited = dict(file) | {"rewards": 2 * file["rewards"]}
        assert load_dataset(edited).episode_returns.tolist() == [6, 20]

    def test_failed_write_leaves_no_file(self, tmp_path):
        rows, env_spaces = make_random_transitions(make_env(), (3,))
        with pytest.raises(InputError, match="needs episodes"):
            Dataset.from_transitions(dataclasses.replace(rows, episode_ids=None), env_spaces).save(
                tmp_path / "a-v0"
            )
        assert list(tmp_path.iterdir()) == []

    @pytest.mark.parametrize("name", FILE_NAMES)
    @pytest.mark.parametrize("max_bytes", [0, 10_000])
    def test_write_error_gives_one_message_and_no_file(self, tmp_path, capfd, name, max_bytes):
        """A file size limit fails a write as a full disk does."""
        arrays = make_arrays(*[100] * 20, include=("done", "next_obs"))
        dataset = load_dataset(arrays | {"reward": np.random.default_rng(0).random(2000)})
        previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, previous_limits[1]))
        try:
            with pytest.raises(OSError) as raised:
                dataset.save(tmp_path / name)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)
        assert f"Cannot write {tmp_path / name}: {os.strerror(errno.EFBIG)}." in str(raised.value)
        assert (list(tmp_path.iterdir()), capfd.readouterr().err) == ([], "")

    @pytest.mark.parametrize("name", FILE_NAMES)
    def test_credentials_are_omitted_and_argument_types_are_kept(self, tmp_path, name):
        env_args = {"api_key": "sk-dataset-secret", "shape": (2, 3)}
        Dataset.from_transitions(*make_random_transitions(make_env(), (3,)), "CartPole-v1", env_args).save(
            tmp_path / name
        )
        assert not any(b"sk-dataset-secret" in path.read_bytes() for path in tmp_path.rglob("*.*"))
        assert name == "log.csv" or load_dataset(tmp_path / name).env_args["shape"] == (2, 3)

    @pytest.mark.parametrize("name", FILE_NAMES)
    def test_newer_format_version_is_rejected(self, tmp_path, monkeypatch, name):
        make_random_dataset(make_env()).save(tmp_path / name)
        monkeypatch.setattr("hybridrl.data.schema.raw_dataset.FORMAT_VERSION", 0)
        with pytest.raises(InputError, match="format version 1, and this hybridrl reads version 0"):
            load_dataset(tmp_path / name)

    @pytest.mark.parametrize("name", [name for name in FILE_NAMES if name != "log.csv"])
    def test_environment_spec_round_trips(self, tmp_path, name):
        rows, env_spaces = make_random_transitions(gymnasium.make("FrozenLake-v1"), (3,))
        Dataset.from_transitions(rows, env_spaces, "FrozenLake-v1", {"is_slippery": False}).save(
            tmp_path / name
        )
        loaded = load_dataset(tmp_path / name)
        assert (loaded.env_id, loaded.env_args) == ("FrozenLake-v1", {"is_slippery": False})
