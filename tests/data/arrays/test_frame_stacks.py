"""The deduplication of stacked frames."""

import numpy as np
import pytest
from data.dataset_samples import (
    make_arrays,
    make_env,
)
from gymnasium import spaces

from hybridrl import load_dataset


@pytest.mark.parametrize("axis", [0, -1])
def test_stacked_frames_are_stored_once(axis):
    frames = np.random.default_rng(0).integers(256, size=(2, 24, 8, 8), dtype=np.uint8)
    stacks = np.array([[np.stack(item[t : t + 4], axis) for t in range(21)] for item in frames])
    observations, next_observations = np.concatenate(stacks[:, :-1]), np.concatenate(stacks[:, 1:])
    env = make_env(spaces.Box(0, 255, stacks.shape[2:], np.uint8))
    dataset = load_dataset(
        make_arrays(20, 20) | {"obs": observations.astype(float), "next_obs": next_observations}, env
    )
    store = dataset.table.observations[""]
    np.testing.assert_array_equal(store.frames, np.concatenate(frames), strict=True)
    np.testing.assert_array_equal(dataset.transitions().observations, observations, strict=True)
    np.testing.assert_array_equal(dataset.transitions().next_observations, next_observations)
    np.testing.assert_array_equal(store[np.array([[3, 25]])], observations[None, [3, 25]])
