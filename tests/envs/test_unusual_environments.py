"""Environments and datasets with unusual or faulty behaviour."""

import gymnasium as gym
import numpy as np
import probes
import pytest

import hybridrl
from hybridrl import InputError, RunError
from hybridrl.envs.factory import open_env_factory

TABULAR = {"oracle": "tabular", "horizon": 3, "steps": 300}


class DistantObservationEnv(gym.Env):
    """Action 1 leads to an observation, far outside the initial noise, that shows the rewarded action."""

    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.rewarded_action = None
        return np.float32([self.np_random.normal(0, 1e-3)]), {}

    def step(self, action):
        if self.rewarded_action is None and action == 1:
            self.rewarded_action = self.np_random.integers(2)
            return np.float32([1 + 2 * self.rewarded_action]), 0.0, False, False, {}
        reward = 0.1 if self.rewarded_action is None else float(action == self.rewarded_action)
        return np.float32([0]), reward, True, False, {}


class FixedSeedEnv(probes.Scripted):
    """Seeds itself once, so that every instance draws the same numbers."""

    def __init__(self):
        super().__init__([[(0, None)] * 2])
        self.rng = np.random.default_rng(0)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, float(self.rng.random() < 0.3), True, False, {}


class MaskAfterReset(gym.Wrapper):
    def reset(self, **arguments):
        return super().reset(**arguments)[0], {}


class FailingWrapper(gym.Wrapper):
    step_count = 0

    def step(self, action):
        self.step_count += 1
        assert self.step_count <= 30, "step limit exceeded"
        return super().step(action)

    def close(self):
        raise OSError("the socket is closed")


class OldApi(gym.Wrapper):
    def step(self, action):
        return 0, 0.0, True, {}


@pytest.mark.slow
def test_observations_far_outside_the_dataset_stay_distinct():
    dataset = hybridrl.collect(DistantObservationEnv, lambda observation: 0, steps=300)
    assert (
        hybridrl.train(DistantObservationEnv, dataset, target_return=0.6, steps=20_000).summary["return_mean"]
        == 1
    )


def test_instances_that_ignore_their_seeds_do_not_give_a_false_interval():
    run = hybridrl.train(FixedSeedEnv, settings=TABULAR)
    low, high = hybridrl.evaluate(run, FixedSeedEnv, episodes=300)["return_ci"]
    assert 0.15 < low < high < 0.4


@pytest.mark.parametrize("is_fixed", [False, True])
def test_an_unseeded_generator_is_detected(is_fixed):
    def make_env():
        env = FixedSeedEnv()
        env.np_random = np.random.default_rng(0) if is_fixed else env.np_random
        return env

    with open_env_factory(make_env) as env_factory:
        (runner := env_factory.create_evaluation_runner(np.random.default_rng(0), None)).start(20)
        assert runner.active_count == 1


def test_masks_that_start_after_the_reset_apply():
    rows = hybridrl.collect(lambda: MaskAfterReset(probes.masked()), steps=100).transitions()
    assert set(rows.actions[rows.observations == 1]) == {0}
    assert not rows.action_masks[rows.observations == 1, 1].any()


def test_evaluate_restores_the_arguments_of_a_factory(tmp_path):
    arguments = {"scale": np.float32(100)}
    hybridrl.train(probes.delayed_reward, env_args=arguments, out=tmp_path, settings=TABULAR)
    for env in (probes.delayed_reward, "probes:delayed_reward"):
        assert hybridrl.evaluate(tmp_path, env)["return_mean"] == 100


def test_collect_keeps_its_steps_when_the_environment_fails(tmp_path):
    with pytest.raises(RunError, match=r"(?s)step limit exceeded.*test_unusual_environments"):
        hybridrl.collect(lambda: FailingWrapper(probes.cliff()), steps=100, out=tmp_path / "dataset.npz")
    assert len(hybridrl.load_dataset(tmp_path / "dataset.npz")) == 30


def test_a_run_that_never_starts_does_not_block_its_directory(tmp_path):
    with pytest.raises(InputError, match="terminated, truncated"):
        hybridrl.train(lambda: OldApi(probes.cliff()), out=tmp_path, settings=TABULAR)
    assert hybridrl.train(probes.cliff, out=tmp_path, settings=TABULAR).folder == tmp_path


def test_fractions_are_not_cast_into_an_integer_space():
    with pytest.raises(InputError, match="cannot hold"):
        hybridrl.collect(
            lambda: probes.ObservationProbe(gym.spaces.Box(0, 1, (1,), np.int64), [[0.1], [0.9]]), steps=1
        )


@pytest.mark.slow
def test_an_untrained_policy_is_reported():
    assert "untrained" in hybridrl.train(probes.cliff, steps=16).summary["problems"][0]


def test_the_datasets_return_is_truncated_at_the_horizon_too():
    dataset = hybridrl.collect("MountainCar-v0", steps=400)
    summary = hybridrl.train("MountainCar-v0", dataset, horizon=5, oracle="linear", steps=0).summary
    assert summary["log_return_mean"] == summary["return_mean"] == -5


def test_offline_actions_outside_the_bounds_are_reported():
    def make_env():
        return probes.ContinuousActionWrapper(probes.cliff())

    rows = vars(hybridrl.collect(make_env, steps=50).transitions())
    dataset = {name: values for name, values in rows.items() if values is not None}
    (problem, *_) = hybridrl.inspect(dataset | {"actions": rows["actions"] + 100}, make_env).problems
    assert "action" in problem


def test_a_budget_below_one_iteration_still_reaches_the_last_step():
    def make_chain():
        return probes.Scripted([*([(0, step + 1)] * 2 for step in range(9)), [(0, None), (1, None)]])

    assert hybridrl.train(make_chain, horizon=10, steps=100).summary["return_mean"] == 1


def test_a_reward_function_never_gets_an_invented_last_observation():
    dataset = {"observations": [0, 1] * 5, "actions": [1] * 10, "terminals": [False, True] * 5}
    with pytest.raises(InputError, match="lacks this episode's last observation"):
        hybridrl.train(
            probes.delayed_reward,
            dataset,
            reward=lambda _, __, next_observation: next_observation + 1,
            settings=TABULAR,
        )


def test_a_reward_function_cannot_modify_stored_transitions(tmp_path):
    def reward(observation, action, next_observation):
        observation += 50
        next_observation += 50
        return 1

    hybridrl.train(
        DistantObservationEnv, reward=reward, horizon=2, steps=20, save_experience=tmp_path / "seen.npz"
    )
    rows = hybridrl.load_dataset(tmp_path / "seen.npz").transitions()
    assert max(rows.observations.max(), rows.next_observations.max()) <= 3
