"""Reward alignment, and recordings of vector environments."""

import functools

import gymnasium
import numpy as np
import pytest
from data.dataset_samples import (
    ALL_COLUMNS,
    assert_transitions_equal,
    make_arrays,
    make_env,
    omit,
)
from data.layout_writers import make_frame

from hybridrl import InputError, load_dataset


class TestRewards:
    SHIFTED_CSV = (
        "episode,obs_0,obs_1,action,reward,done\n"
        "0,0,0,0,,0\n0,0,1,1,1,0\n0,0,2,,2,1\n"
        "1,1,0,0,,0\n1,1,1,,1,1\n"
    )

    def test_reward_belongs_to_the_action_in_its_row(self):
        assert load_dataset(make_arrays(3), make_env()).table.rewards.tolist() == [1, 2, 3]

    @pytest.mark.parametrize("option", [{"reward_shift": 1}, {"columns": {"reward_shift": "1"}}])
    def test_positive_reward_shift(self, write_file, option):
        dataset = load_dataset(write_file(self.SHIFTED_CSV), make_env(), **option)
        assert_transitions_equal(dataset, load_dataset(make_arrays(2, 1, include=ALL_COLUMNS), make_env()))

    def test_blank_first_rewards_suggest_reward_shift(self, write_file):
        with pytest.raises(InputError, match=r"row 2, column 'reward'.*reward_shift=1"):
            load_dataset(write_file(self.SHIFTED_CSV))

    def test_negative_reward_shift(self):
        dataset = load_dataset(make_arrays(3, include=ALL_COLUMNS), make_env(), reward_shift=-1)
        assert (dataset.table.steps.tolist(), dataset.table.rewards.tolist()) == ([1, 2], [1, 2])
        assert dataset.dropped == {"no reward after the shift": 1}

    def test_reward_column_becomes_flat_float32(self):
        arrays = make_arrays(3)
        rewards = load_dataset(arrays | {"reward": arrays["reward"][:, None]}).table.rewards
        assert (rewards.shape, rewards.dtype) == ((3,), np.float32)

    def test_dataset_without_rewards(self):
        arrays = make_arrays(3, 2)
        del arrays["reward"]
        dataset = load_dataset(arrays, make_env())
        assert (dataset.has_rewards, len(dataset), len(dataset.episode_returns)) == (False, 5, 0)


@functools.cache
def record_vector_env(mode, env_id="CartPole-v1"):
    """Record three instances, with the loop counter as `step`. Also return episode steps (-1 at resets)."""
    env = gymnasium.make_vec(env_id, 3, "sync", vector_kwargs={"autoreset_mode": mode})
    env.action_space.seed(0)
    (obs, _), rows, episode, episode_step = env.reset(seed=0), [], np.zeros(3, int), np.zeros(3, int)
    for step in range(150):
        next_observations, reward, done, _, _ = env.step(action := env.action_space.sample())
        rows.append(
            (
                np.arange(3),
                episode,
                np.full(3, step),
                obs,
                action,
                reward,
                next_observations,
                done,
                episode_step,
            )
        )
        obs, episode, episode_step = (
            next_observations,
            episode + done,
            np.where(done, -(mode == "NextStep"), episode_step + 1),
        )
    *columns, episode_steps = map(np.concatenate, zip(*rows, strict=True))
    names = ("env_id", "episode", "step", "obs", "action", "reward", "next_obs", "terminated")
    return dict(zip(names, columns, strict=True)), episode_steps


class TestVectorEnvironments:
    @pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
    @pytest.mark.parametrize("absent", [(), ("episode",), ("step",), ("episode", "step", "next_obs")])
    @pytest.mark.parametrize("form", [dict, make_frame])
    def test_instances_are_separated_and_autoresets_dropped(self, mode, absent, form):
        arrays, episode_steps = record_vector_env(mode)
        dataset = load_dataset(form(omit(arrays, *absent)), "CartPole-v1")
        is_dropped = ("next_obs" in absent) & (arrays["step"] == 149) & ~arrays["terminated"]
        order = np.argsort(arrays["env_id"], kind="stable")
        order = order[((episode_steps >= 0) & ~is_dropped)[order]]
        rows, continues = dataset.transitions(), ~arrays["terminated"][order]
        np.testing.assert_array_equal(rows.observations, arrays["obs"][order])
        np.testing.assert_array_equal(rows.next_observations[continues], arrays["next_obs"][order][continues])
        np.testing.assert_array_equal(rows.steps, episode_steps[order])
        assert dataset.dropped.get("an automatic reset", 0) == (episode_steps < 0).sum()

    @pytest.mark.parametrize("env_id", ["FrozenLake-v1", "CartPole-v1"])
    @pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
    @pytest.mark.parametrize("absent", [(), ("episode", "step", "next_obs")])
    def test_autoresets_under_sparse_rewards(self, env_id, mode, absent):
        arrays, episode_steps = record_vector_env(mode, env_id)
        dataset = load_dataset(omit(arrays, *absent) | {"reward": 1.0 * arrays["terminated"]}, env_id)
        assert dataset.dropped.get("an automatic reset", 0) == (episode_steps < 0).sum()
        assert dataset.table.rewards.sum() == arrays["terminated"].sum()

    def test_autoreset_after_a_timeout_is_not_a_continuing_trajectory(self):
        arrays, episode_steps = record_vector_env("NextStep")
        flags = {"truncated": arrays["terminated"], "terminated": np.zeros(len(episode_steps))}
        dataset = load_dataset(omit(arrays, "episode", "step", "next_obs") | flags)
        assert dataset.dropped["an automatic reset"] == (episode_steps < 0).sum()

    def test_composite_episode_id_and_loop_counter(self):
        arrays, _ = record_vector_env("SameStep")
        named = load_dataset(arrays, "CartPole-v1", columns={"episode": "env_id,episode"})
        assert_transitions_equal(named, load_dataset(omit(arrays, "step"), "CartPole-v1"))

    def test_interleaving_without_env_column_is_reported(self):
        arrays = omit(record_vector_env("SameStep")[0], "env_id", "episode", "next_obs")
        assert "a few rows below" in " ".join(load_dataset(omit(arrays, "step"), "CartPole-v1").problems)
        assert "Most rows are dropped" in " ".join(load_dataset(arrays, "CartPole-v1").problems)

    def test_zero_first_reward_is_not_an_autoreset(self):
        arrays = make_arrays(*[20] * 5, include=ALL_COLUMNS)
        assert len(load_dataset(arrays | {"reward": arrays["step"]}, make_env())) == 100

    @pytest.mark.parametrize("name", ["CartPole-v1", ["CartPole-v1"] * 5])
    def test_constant_env_id_is_ignored(self, name):
        arrays = make_arrays(3, 2, include=ALL_COLUMNS)
        arrays["episode"] += 7
        assert_transitions_equal(load_dataset(arrays | {"env_id": name}), load_dataset(arrays))

    def test_environment_axis_is_rejected_with_a_hint(self):
        arrays = {name: values.reshape(3, 2, *values.shape[1:]) for name, values in make_arrays(6).items()}
        with pytest.raises(InputError, match="flatten it and add 'env_id'"):
            load_dataset(arrays)
