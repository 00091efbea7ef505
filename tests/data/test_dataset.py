"""The construction of a `Dataset` from arrays."""

import dataclasses

import numpy as np
from data.dataset_samples import assert_transitions_equal, find_indices, make_arrays, make_env

from hybridrl import Dataset, load_dataset
from hybridrl.core.transitions import Transitions
from hybridrl.envs.factory import open_env_factory


def test_dataset_is_independent_of_later_array_edits():
    dataset = load_dataset(arrays := make_arrays(3))
    for array in arrays.values():
        array[:] = 0
    assert_transitions_equal(dataset, load_dataset(make_arrays(3)))


def test_large_independent_transitions_are_not_copied(monkeypatch):
    monkeypatch.setattr("hybridrl.data.arrays.allocation._MAX_COPY_BYTES", 0)
    observations, next_observations = np.random.default_rng(0).random((2, 50, 2), np.float32)
    all_false = np.zeros(50, bool)
    rows = Transitions(
        {"": observations},
        np.zeros(50, int),
        np.zeros(50, np.float32),
        {"": next_observations},
        all_false,
        all_false,
    )
    dataset = Dataset.from_transitions(rows, open_env_factory(make_env()).spaces)
    next_observations += 1  # Visible only if the dataset references this array.
    assert_transitions_equal(dataset, rows)
    np.testing.assert_array_equal(
        dataset.table.observations[""][np.array([[0, 50]])], [[observations[0], next_observations[0]]]
    )


def test_interleaved_incomplete_episodes_are_truncated():
    dataset = load_dataset(make_arrays(3, 3, include=("episode", "next_obs")), make_env())
    mixed = dataset.table.take(np.array([0, 3, 1, 4, 5]))
    unflagged = dataclasses.replace(mixed, terminations=np.zeros(5, bool), truncations=np.zeros(5, bool))
    table = Dataset.from_transitions(unflagged, dataset.spaces).table
    assert (table.next_row_indices.tolist(), find_indices(table.truncations)) == ([1, -1, 3, 4, -1], [1, 4])
    assert not table.terminations.any()
