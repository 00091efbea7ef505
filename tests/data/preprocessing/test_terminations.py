"""The classification of episode ends as terminations or truncations."""

import numpy as np
import pytest
from data.dataset_samples import (
    find_indices,
    make_arrays,
    make_env,
    select_rows,
)

from hybridrl import load_dataset


def get_rules(dataset):
    return " ".join(dataset.sources[0].resolved.report.rules)


class TestEpisodeEnds:
    @pytest.mark.parametrize("flag", ["done", "terminals", None])
    def test_single_or_missing_flag_uses_the_time_limit(self, flag):
        arrays = make_arrays(5, 3, 2, include=("episode", "next_obs", "done"))
        done = arrays.pop("done")
        done[-1] = False  # The file ends in mid-episode.
        dataset = load_dataset(arrays | ({flag: done} if flag else {}), make_env(limit=5))
        assert (find_indices(dataset.table.terminations), find_indices(dataset.table.truncations)) == (
            [7],
            [4, 9],
        )
        assert "exactly 5 steps are truncated" in get_rules(dataset)

    @pytest.mark.parametrize(
        "names",
        [
            ("terminated", "truncated"),
            ("terminals", "timeouts"),
            ("done", "timeouts"),
            ("terminated", "done"),
        ],
    )
    def test_separate_flags_take_precedence(self, names):
        arrays, rows = make_arrays(5, 3, include=("next_obs",)), np.arange(8)
        flags = {name: (rows == 4) | (rows == 7) & (name == "done") for name in names}
        flags |= {name: rows == 7 for name in names if name in ("truncated", "timeouts")}
        table = load_dataset(arrays | flags, make_env(limit=5)).table
        assert (find_indices(table.terminations), find_indices(table.truncations)) == ([4], [7])

    def test_shorter_dataset_time_limit_is_a_truncation(self):
        arrays = make_arrays(200, 30, 200, include=("done", "next_obs"))
        dataset = load_dataset(arrays, make_env(limit=500))
        assert (dataset.terminated, dataset.truncated) == (1, 2)
        assert "time limit of 200 steps" in dataset.problems[0]
        assert load_dataset(arrays, make_env(limit=500), columns={"time_limit": "500"}).terminated == 3

    def test_constant_length_that_is_not_round_is_a_termination(self):
        assert load_dataset(make_arrays(13, 13, 13), make_env(limit=500)).terminated == 3

    def test_horizon_is_a_termination(self):
        env = make_env()
        env.horizon = 100
        assert load_dataset(make_arrays(100, 100), env).terminated == 2

    def test_unflagged_resets_are_split_at_the_time_limit(self):
        arrays = make_arrays(5, 5, 3)
        arrays["done"][:-1] = False
        for source in (arrays, load_dataset(arrays)):
            dataset = load_dataset(source, make_env(limit=5))
            assert dataset.episode_lengths.tolist() == [5, 5, 3]
            rows = dataset.transitions()
            np.testing.assert_array_equal(rows.observations[:, 0], rows.next_observations[:, 0])

    def test_interleaved_episodes_are_truncated_at_the_end_of_the_file(self):
        arrays = make_arrays(2, 4, 4, include=("episode", "step", "next_obs"))
        dataset = load_dataset(
            select_rows(arrays, np.argsort(arrays["step"], kind="stable")), make_env(limit=9)
        )
        assert (find_indices(dataset.table.terminations), find_indices(dataset.table.truncations)) == (
            [1],
            [5, 9],
        )

    def test_flag_repeated_one_row_early_is_ignored(self):
        arrays = make_arrays(4, 3, include=("episode", "done"))
        arrays["terminated"] = arrays["done"] | np.roll(arrays.pop("done"), -1)
        dataset = load_dataset(arrays, make_env())
        assert (find_indices(dataset.table.terminations), dataset.episode_lengths.tolist()) == (
            [3, 6],
            [4, 3],
        )
