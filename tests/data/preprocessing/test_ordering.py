"""The sorting of rows into time order."""

import numpy as np
import pytest
from data.dataset_samples import (
    ALL_COLUMNS,
    assert_transitions_equal,
    find_indices,
    make_arrays,
    make_env,
    select_rows,
)

from hybridrl import InputError, load_dataset


class TestOrder:
    @pytest.mark.parametrize("include", [ALL_COLUMNS, ("episode", "step", "done")])
    def test_shuffled_rows_are_sorted(self, include):
        arrays = make_arrays(4, 6, 3, include=include)
        shuffled = select_rows(arrays, np.random.default_rng(0).permutation(13))
        assert_transitions_equal(
            load_dataset(shuffled, make_env(limit=6)), load_dataset(arrays, make_env(limit=6))
        )

    def test_interleaved_rows_are_grouped_without_steps(self):
        arrays = make_arrays(3, 3, include=("episode", "done"))
        assert_transitions_equal(
            load_dataset(select_rows(arrays, [0, 3, 1, 4, 2, 5]), make_env()),
            load_dataset(arrays, make_env()),
        )

    @pytest.mark.parametrize("clock", [np.arange(7), np.arange(7) * 0.02, np.array([1, 2, 3, 4, 1, 2, 3])])
    def test_steps_count_from_each_reset(self, clock):
        table = load_dataset(
            make_arrays(4, 3, include=ALL_COLUMNS[::2] + ALL_COLUMNS[3:]) | {"t": clock}, make_env(limit=4)
        ).table
        assert (table.steps.tolist(), find_indices(table.truncations)) == ([0, 1, 2, 3, 0, 1, 2], [3])

    def test_appended_recordings_may_reuse_ids(self):
        arrays = make_arrays(3, 2, 4, 2, include=ALL_COLUMNS)
        dataset = load_dataset(arrays | {"episode": arrays["episode"] % 2}, make_env())
        assert sorted(dataset.episode_lengths) == [2, 2, 3, 4]
        assert len(set(dataset.table.episode_ids)) == 4

    def test_duplicate_row_is_rejected(self):
        with pytest.raises(InputError, match="row 3, column 'step': its episode has step 2 twice"):
            load_dataset(select_rows(make_arrays(4, include=ALL_COLUMNS), [0, 1, 2, 2, 3]))
