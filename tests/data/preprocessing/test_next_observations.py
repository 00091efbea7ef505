"""The lookup of next observations, and the detection of independent transitions."""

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
from gymnasium import spaces

from hybridrl import load_dataset


class TestNextObservations:
    def test_missing_next_observation_drops_only_truncated_rows(self):
        dataset = load_dataset(make_arrays(4, 3), make_env(limit=4))
        rows = dataset.transitions()
        assert rows.observations.tolist() == [[0, 0], [0, 1], [0, 2], [1, 0], [1, 1], [1, 2]]
        assert rows.next_observations[:5].tolist() == [[0, 1], [0, 2], [0, 3], [1, 1], [1, 2]]
        assert (find_indices(rows.truncations), find_indices(rows.terminations)) == ([2], [5])
        assert dataset.table.next_row_indices.tolist() == [1, 2, -1, 4, 5, -1]
        assert dataset.dropped == {"no next observation": 1}
        assert dataset.episode_returns.tolist() == [10, 6]

    def test_stored_next_observations_take_precedence(self):
        arrays = make_arrays(4, include=ALL_COLUMNS)
        arrays["next_obs"][1] = 9
        dataset = load_dataset(arrays, make_env())
        np.testing.assert_array_equal(dataset.transitions().next_observations, arrays["next_obs"])
        assert dataset.table.next_row_indices.tolist() == [1, -1, 3, -1]
        assert "1 jump from" in dataset.problems[0]

    def test_rows_are_not_linked_across_a_gap(self):
        dataset = load_dataset(
            select_rows(make_arrays(6, include=("step", "done")), [0, 1, 2, 4, 5]), make_env()
        )
        assert dataset.table.steps.tolist() == [0, 1, 4, 5]
        assert dataset.table.next_row_indices.tolist() == [1, -1, 3, -1]
        assert "rows are missing" in dataset.problems[0]

    def test_independent_transitions_have_no_episodes(self):
        arrays = select_rows(
            make_arrays(5, 5, 3, include=("step", "next_obs", "done")),
            np.random.default_rng(0).permutation(13),
        )
        dataset = load_dataset(arrays, make_env(limit=5))
        assert (dataset.table.next_row_indices == -1).all() and dataset.table.episode_ids is None
        assert (len(dataset), len(dataset.episode_returns), dataset.terminated, dataset.truncated) == (
            13,
            0,
            1,
            2,
        )
        np.testing.assert_array_equal(dataset.table.steps, arrays["step"])

    def test_subsampled_rows_keep_their_steps(self):
        arrays = select_rows(make_arrays(9, 9, include=ALL_COLUMNS), [1, 4, 8, 9, 11, 13])
        table = load_dataset(arrays, make_env()).table
        assert (table.steps.tolist(), table.next_row_indices.max()) == ([1, 4, 8, 0, 2, 4], -1)

    def test_next_masks_come_from_the_next_row(self):
        masks = np.array([[1, 0], [0, 1], [1, 1]])
        rows = load_dataset(make_arrays(3) | {"action_mask": masks}, make_env()).transitions()
        np.testing.assert_array_equal(rows.next_action_masks[:2], masks[1:])

    def test_reset_observation_stored_as_final_is_reported(self):
        arrays = make_arrays(4, 4, 4, include=("done",))
        dataset = load_dataset(arrays | {"next_obs": np.roll(arrays["obs"], -1, axis=0)}, make_env(limit=4))
        assert "automatic reset" in dataset.problems[0]


class TestIndependentTransitions:
    @staticmethod
    def load(obs, next_observations, **more):
        zeros = np.zeros(len(obs), int)
        arrays = {
            "obs": obs,
            "next_obs": next_observations,
            "action": zeros,
            "reward": zeros,
            "terminated": zeros,
        }
        return load_dataset(arrays | more, make_env(spaces.Discrete(4))).transitions()

    @pytest.mark.parametrize("kind", ["one state", "a common state", "sorted"])
    def test_coincidentally_chained_rows_are_not_episodes(self, kind):
        rng = np.random.default_rng(0)
        rare = (rng.random(400) < 0.05).astype(int)
        obs = {"one state": 0 * rare, "a common state": rare, "sorted": np.repeat(np.arange(4), 100)}[kind]
        next_observations = (obs + rare) % 4 if kind == "sorted" else 0 * obs
        rows = self.load(obs, next_observations)
        assert rows.steps is None and rows.episode_ids is None
        np.testing.assert_array_equal(rows.next_observations, next_observations)

    def test_mostly_stationary_episode_is_recognized(self):
        states = np.repeat(np.arange(4), 20)
        assert self.load(states[:-1], states[1:]).steps.tolist() == list(range(79))

    def test_row_number_is_not_a_step(self):
        assert self.load(*np.random.default_rng(0).integers(4, size=(2, 200)), t=np.arange(200)).steps is None

    def test_shuffled_episodes_without_steps_are_independent(self):
        arrays = make_arrays(9, 9, 9, include=("episode", "next_obs", "done"))
        table = load_dataset(select_rows(arrays, np.random.default_rng(0).permutation(27))).table
        assert (len(table), table.steps, table.next_row_indices.max()) == (27, None, -1)

    @pytest.mark.parametrize("names", [("action_mask", "next_action_mask"), ("next_action_mask",)])
    def test_masks_stay_with_their_rows(self, names):
        rng = np.random.default_rng(0)
        masks = {name: rng.random((200, 2)) < 0.5 for name in names}
        rows = self.load(*rng.integers(2, size=(2, 200)), **masks)
        np.testing.assert_array_equal(rows.next_action_masks, masks["next_action_mask"])
        np.testing.assert_array_equal(rows.action_masks, masks.get("action_mask", True))


@pytest.mark.parametrize("include", [ALL_COLUMNS, ("episode", "done")])
def test_stored_next_mask_takes_precedence(include, tmp_path):
    masks_before, masks_after = np.random.default_rng(0).random((2, 9, 2)) < 0.5
    dataset = load_dataset(
        make_arrays(9, include=include) | {"action_mask": masks_before, "next_action_mask": masks_after},
        make_env(),
    )
    rows = dataset.transitions()
    np.testing.assert_array_equal(rows.action_masks, masks_before)
    np.testing.assert_array_equal(rows.next_action_masks[:8], masks_after[:8])
    assert (rows.next_observations[:8, 1].tolist(), len(dataset.episode_lengths)) == (list(range(1, 9)), 1)
    dataset.save(tmp_path / "log.npz")
    assert_transitions_equal(load_dataset(tmp_path / "log.npz"), dataset)


def test_all_truncated_independent_rows_keep_their_steps():
    rng, steps = np.random.default_rng(0), np.tile(np.arange(5), 40)
    arrays = dict(zip(("observations", "next_observations"), rng.random((2, 200, 3)), strict=True))
    arrays |= {
        "actions": steps % 2,
        "rewards": np.ones(200),
        "terminations": steps == 4,
        "truncations": steps < 4,
    }
    assert load_dataset(arrays | {"steps": steps}).transitions().steps.tolist() == steps.tolist()
