"""Interoperability with Minari, in both directions."""

import dataclasses

import gymnasium
import h5py
import minari
import numpy as np
import pytest
from data.dataset_samples import (
    BOX_2D,
    IMAGE,
    NESTED,
    OBSERVATIONS,
    assert_transitions_equal,
    make_env,
    make_random_dataset,
    make_random_transitions,
)
from minari.data_collector import EpisodeBuffer

from hybridrl import Dataset, InputError, collect, inspect, load_dataset, train


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")  # Minari warns about missing metadata, such as an author.
class TestMinari:
    @staticmethod
    def create(dataset, env, /, **options):
        buffers = []
        for episode in np.unique(dataset.table.episode_ids):
            rows = dataset.table.take(dataset.table.episode_ids == episode)
            observations = {
                key: np.concatenate([rows.observations[key], rows.next_observations[key][-1:]])
                for key in rows.observations
            }
            fields = {
                name: getattr(rows, name) for name in ("actions", "rewards", "terminations", "truncations")
            }
            infos = {"action_mask": np.concatenate([rows.action_masks, rows.next_action_masks[-1:]])}
            buffers.append(
                EpisodeBuffer(
                    observations=dataset.spaces.observation.join(observations), infos=infos, **fields
                )
            )
        space_arguments = {"observation_space": env.observation_space, "action_space": env.action_space}
        return minari.create_dataset_from_buffers("test/log-v0", buffers, **space_arguments, **options)

    @pytest.mark.parametrize(
        ("args", "shape"), [({}, (4, 84, 84)), ({"stack_num": 2}, (2, 84, 84)), ({"obs_type": "ram"}, (128,))]
    )
    def test_minari_recovers_an_exported_atari_environment(self, minari_root, args, shape):
        collect("ALE/Pong-v5", steps=3, env_args=args, out=minari_root / "pong-v0")
        exported = minari.load_dataset("pong-v0")
        with exported.recover_environment() as env:
            assert (env.observation_space, env.action_space) == (
                exported.observation_space,
                exported.action_space,
            )
            assert env.reset(seed=0)[0].shape == shape

    @pytest.mark.parametrize("layout", ["hdf5", "arrow", "parquet"])
    @pytest.mark.parametrize("observations", [BOX_2D, NESTED, IMAGE], ids=["box", "dict", "image"])
    def test_minari_datasets_load_exactly(self, minari_root, layout, observations):
        dataset = make_random_dataset(env := make_env(observations), (3, 1, *[2] * 10), has_masks=True)
        self.create(dataset, env, data_format=layout, jpeg_encoding=False)
        for source in ("test/log-v0", minari_root / "test/log-v0", minari_root / "test/log-v0/data"):
            actual = load_dataset(source).table.take(slice(None))
            assert actual.episode_ids.tolist() == [0, 0, 0, 1, *np.repeat(range(2, 12), 2)]
            assert_transitions_equal(
                dataclasses.replace(actual, steps=dataset.table.steps, episode_ids=dataset.table.episode_ids),
                dataset,
            )

    @pytest.mark.parametrize("layout", ["hdf5", "arrow", "parquet"])
    def test_jpeg_frames_match_minari(self, minari_root, layout):
        env = make_env(IMAGE)
        reference = self.create(make_random_dataset(env, has_masks=True), env, data_format=layout)
        assert "lossy JPEG" in load_dataset("test/log-v0").problems[0]
        expected = np.concatenate([episode.observations[:-1] for episode in reference])
        np.testing.assert_array_equal(
            load_dataset("test/log-v0").transitions().observations, expected, strict=True
        )

    def test_collected_dataset_names_its_environment_and_arguments(self, minari_root):
        env = minari.DataCollector(gymnasium.make("FrozenLake-v1", map_name="8x8", max_episode_steps=4))
        env.reset(seed=0)
        for _ in range(4):
            env.step(0)
        env.create_dataset("lake-v0")
        inspection = inspect("lake-v0")
        assert inspection.dataset.env_args == {"map_name": "8x8", "max_episode_steps": 4}
        assert (inspection.environment, inspection.dataset.truncated) == ("FrozenLake-v1", 1)

    def test_wrapped_environment_is_not_named(self, minari_root):
        env = gymnasium.wrappers.ClipReward(gymnasium.make("CartPole-v1"), 0, 0.5)
        self.create(make_random_dataset(env, has_masks=True), env, env=env)
        assert load_dataset("test/log-v0").env_id is None
        with pytest.raises(InputError, match="It was CartPole-v1 wrapped in ClipReward"):
            train(data="test/log-v0")

    def test_evaluation_environment_takes_precedence(self, minari_root):
        env, evaluation_env = (gymnasium.make("CartPole-v1", max_episode_steps=limit) for limit in (9000, 50))
        self.create(make_random_dataset(env, has_masks=True), env, env=env, eval_env=evaluation_env)
        assert load_dataset("test/log-v0").env_args == {"max_episode_steps": 50}

    def test_raw_atari_dataset_names_the_raw_game(self, minari_root):
        env = gymnasium.make("ale_py:ALE/Pong-v5")
        self.create(make_random_dataset(env, (2,), has_masks=True), env, env=env)
        dataset = load_dataset("test/log-v0")
        assert len(load_dataset(dataset, dataset.env_id, env_args=dataset.env_args)) == 2
        with pytest.raises(InputError, match="To use the ALE/Pong-v5 that it was recorded in, omit env"):
            load_dataset(dataset, make_env(IMAGE))

    def test_episodes_without_a_final_observation_are_named(self, minari_root):
        make_random_dataset(make_env()).save(path := minari_root / "log-v0")
        with h5py.File(path / "data/main_data.hdf5", "a") as file:
            for name in ("episode_0/observations", "episode_2/observations"):
                file[name] = file.pop(name)[:-1]
        with pytest.raises(InputError, match="episode_0, episode_2 must have one more observation"):
            load_dataset(path)

    @pytest.mark.parametrize("observations", OBSERVATIONS, ids=range(len(OBSERVATIONS)))
    def test_minari_loads_an_exported_dataset(self, minari_root, observations):
        dataset = make_random_dataset(make_env(observations))
        dataset.save(minari_root / "ours/log-v0")
        reference = minari.load_dataset("ours/log-v0")
        assert (reference.observation_space, reference.total_steps, reference.spec.namespace) == (
            observations,
            10,
            "ours",
        )
        for episode, rows in zip(
            reference, map(dataset.table.take, (slice(3), slice(3, 8), slice(8, 10))), strict=True
        ):
            for name, values in dataset.spaces.observation.split(episode.observations).items():
                np.testing.assert_array_equal(values[:-1], rows.observations[name])
                np.testing.assert_array_equal(values[1:], rows.next_observations[name])
            for name in ("actions", "rewards", "terminations", "truncations"):
                np.testing.assert_array_equal(getattr(episode, name), getattr(rows, name))

    def test_minari_recovers_an_exported_environment(self, minari_root):
        rows, env_spaces = make_random_transitions(gymnasium.make("CartPole-v1"), (3,))
        Dataset.from_transitions(rows, env_spaces, "CartPole-v1").save(minari_root / "pole-v0")
        assert minari.load_dataset("pole-v0").recover_environment().spec.id == "CartPole-v1"
