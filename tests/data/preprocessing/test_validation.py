"""The rejection of invalid values and shapes."""

import numpy as np
import pytest
from data.dataset_samples import (
    ALL_COLUMNS,
    make_arrays,
    make_env,
)
from gymnasium import spaces

from hybridrl import InputError, load_dataset


class TestValues:
    @pytest.mark.parametrize("value", [np.nan, np.inf])
    @pytest.mark.parametrize("name", ["obs", "next_obs", "action", "reward", "done", "step"])
    def test_nan_and_infinity_are_rejected(self, tmp_path, name, value):
        arrays = {key: values.astype(float) for key, values in make_arrays(4, 3, include=ALL_COLUMNS).items()}
        arrays[name][2] = value
        np.savez(tmp_path / "log.npz", **arrays)
        with pytest.raises(InputError, match=rf"log.npz: In row 2, column '{name}'"):
            load_dataset(tmp_path / "log.npz")

    def test_single_blank_final_reward_is_rejected(self):
        arrays = make_arrays(3, 3, 3, include=("episode",))
        arrays["reward"][2] = np.nan
        with pytest.raises(InputError, match="row 2, column 'reward'"):
            load_dataset(arrays)

    def test_values_outside_the_space_are_rejected(self):
        with pytest.raises(InputError, match=r"row 2, column 'obs', entry 1: found 2"):
            load_dataset(make_arrays(3), make_env(spaces.MultiDiscrete([2, 2])))
        with pytest.raises(InputError, match="within the range of float32"):
            load_dataset(make_arrays(3) | {"obs": np.full((3, 2), 1e300)}, make_env())

    def test_arrays_of_different_lengths_are_rejected(self):
        with pytest.raises(InputError, match="'reward' has 2 rows, but 'action' has 3"):
            load_dataset(make_arrays(3) | {"reward": [1, 2]})
