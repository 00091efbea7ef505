"""The casting of actions to the environment's space."""

import numpy as np
import pytest
from data.dataset_samples import (
    make_arrays,
    make_env,
)
from gymnasium import spaces

from hybridrl import InputError, load_dataset


class TestActions:
    def test_integer_actions_in_a_box_are_not_rescaled(self):
        dataset = load_dataset(
            make_arrays(3) | {"action": [0, 50, 100]}, make_env(actions=spaces.Box(0, 100, (1,)))
        )
        np.testing.assert_array_equal(dataset.table.actions, np.float32([[0], [50], [100]]), strict=True)
        assert dataset.problems == []

    def test_space_sets_dtype_and_unused_actions_are_reported(self):
        dataset = load_dataset(
            make_arrays(3) | {"action": [1.0, 4.0, 4.0]}, make_env(actions=spaces.Discrete(5, start=1))
        )
        np.testing.assert_array_equal(dataset.table.actions, np.int64([1, 4, 4]), strict=True)
        assert dataset.problems == ["The dataset never takes these actions: 2, 3, 5."]

    @pytest.mark.parametrize("action", [0, 3, 1.5])
    def test_invalid_action_is_rejected(self, action):
        with pytest.raises(InputError, match=rf"row 1, column 'action': found {action}.* from 1 to 2"):
            load_dataset(
                make_arrays(3) | {"action": [1, action, 2]}, make_env(actions=spaces.Discrete(2, start=1))
            )

    def test_actions_outside_bounds_or_masks_are_reported(self):
        wide = load_dataset(
            make_arrays(3) | {"action": [0, 50, 100]}, make_env(actions=spaces.Box(-1, 1, (1,)))
        )
        assert "spans 0 to 100, but the environment's space is -1 to 1" in wide.problems[0]
        masked = load_dataset(make_arrays(3) | {"action_mask": [[1, 0]] * 3}, make_env())
        assert masked.problems == ["The mask forbids the recorded action in 1 row."]
