"""The problems that are reported for a valid dataset."""

import numpy as np
import pytest
from data.dataset_samples import (
    find_indices,
    make_arrays,
    make_env,
    record_cartpole,
    select_rows,
)

from hybridrl import load_dataset


class TestIncorrectFlags:
    def test_missed_resets_are_reported(self):
        arrays = record_cartpole()
        assert load_dataset(arrays, "CartPole-v1").problems == []
        arrays["done"][find_indices(arrays["done"])[::2]] = False
        assert "jumps back to a start state" in load_dataset(arrays, "CartPole-v1").problems[0]

    def test_repeated_flags_are_reported(self):
        arrays = record_cartpole()
        arrays["done"] |= np.roll(arrays["done"], -1) | np.roll(arrays["done"], -2)
        assert "60 one-step episodes" in load_dataset(arrays, "CartPole-v1").problems[0]


@pytest.mark.parametrize(
    ("arrays", "problem"),
    [
        (select_rows(make_arrays(8, 8, include=("step", "done")), slice(1, None, 2)), "moves by 2"),
        (select_rows(make_arrays(9, 9, 9, 9), slice(3, None)), "starts in mid-episode"),
        (
            make_arrays(30) | {"next_obs": make_arrays(30)["obs"], "episode": np.zeros(30)},
            "one array for both",
        ),
        (
            {name: np.concatenate([item, 0 * item]) for name, item in make_arrays(9, 9, 9).items()},
            "only zeros",
        ),
    ],
)
def test_recording_errors_are_reported(arrays, problem):
    assert problem in " ".join(load_dataset(arrays, make_env(limit=9)).problems)
