"""Resets and episode ends that only the observations reveal."""

import functools

import numpy as np
import pytest
from data.dataset_samples import make_arrays, make_env, omit, record_cartpole, select_rows

from hybridrl import load_dataset
from hybridrl.data.preprocessing.ordering import compute_step_indices


@functools.cache
def record_episodes(env_id, episode_count):
    arrays = record_cartpole(episode_count, env_id)
    return arrays | {
        "episode": np.cumsum(arrays["done"]) - arrays["done"],
        "step": compute_step_indices(arrays["done"]),
    }


class TestUnflaggedEnds:
    @pytest.fixture
    def stopped(self):
        arrays = record_episodes("Pendulum-v1", 10)
        return omit(select_rows(arrays, arrays["step"] < 60 + 10 * arrays["episode"]), "done")

    def test_stops_by_an_operator_are_truncations(self, stopped):
        dataset = load_dataset(stopped, "Pendulum-v1")
        assert (dataset.terminated, dataset.truncated, len(dataset)) == (0, 10, 1040)

    def test_ends_in_terminal_states_are_terminations(self):
        arrays = omit(record_episodes("CartPole-v1", 30), "done")
        assert load_dataset(arrays, "CartPole-v1").terminated == 29  # The last may be the end of the file.
        assert load_dataset(arrays, "CartPole-v1", columns={"ends": "truncated"}).terminated == 0

    def test_option_and_final_reward_override_the_states(self, stopped):
        assert load_dataset(stopped, "Pendulum-v1", columns={"ends": "terminated"}).terminated == 9
        sparse_rewards = 1.0 * (np.diff(stopped["episode"], append=-1) != 0)
        assert load_dataset(stopped | {"reward": sparse_rewards}, "Pendulum-v1").table.rewards.sum() == 9

    @pytest.mark.parametrize(("name", "include"), [("game_over", ()), ("fell", ("episode",))])
    def test_terminal_rows_are_kept_beside_a_lone_truncation_flag(self, name, include):
        arrays, rows = make_arrays(3, 2, 5, include=include), np.arange(10)
        flags = {name: np.isin(rows, (2, 4)), "truncated": rows == 9, "reward": 1.0 * (rows == 2)}
        dataset = load_dataset(arrays | flags, make_env(limit=5))
        assert (dataset.terminated, dataset.truncated, dataset.table.rewards.sum()) == (2, 1, 1)


class TestContinuity:
    @pytest.fixture
    def stream(self):
        angles = np.cumsum(np.random.default_rng(0).uniform(0, 0.1, 1000))
        return {
            "obs": np.column_stack([np.cos(angles), angles]),
            "action": np.arange(1000) % 2,
            "reward": angles,
        }

    def test_timeouts_that_no_reset_follows_are_ignored(self, stream):
        flags = {
            "terminals": np.zeros(1000),
            "timeouts": np.isin(np.arange(1000), [37, 38, 150, 420, 700, 745]),
        }
        dataset = load_dataset(stream | flags, make_env(limit=200))
        assert (dataset.episode_lengths.tolist(), len(dataset)) == ([1000], 999)

    def test_timeouts_before_resets_are_kept(self):
        arrays = omit(record_episodes("Pendulum-v1", 10), "episode", "step")
        flags = {"timeouts": arrays.pop("done"), "terminals": np.zeros(2000)}
        assert load_dataset(arrays | flags).episode_lengths.tolist() == [200] * 10

    def test_stream_is_scored_in_episodes_and_loses_no_transition(self, stream):
        dataset = load_dataset(stream, make_env(limit=100))
        assert (dataset.episode_lengths.tolist(), len(dataset), dataset.problems) == ([100] * 10, 999, [])

    def test_unmarked_resets_at_the_time_limit_are_no_transitions(self):
        arrays = omit(record_episodes("Pendulum-v1", 10), "episode", "step", "done")
        assert len(load_dataset(arrays, "Pendulum-v1")) == 1990
