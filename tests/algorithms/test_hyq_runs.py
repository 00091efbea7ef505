"""Hy-Q's roll-in collection, and complete training runs."""

import json

import gymnasium
import numpy as np
import pytest

import hybridrl
from hybridrl.acting.collectors import RollInCollector
from hybridrl.cli.main import main
from hybridrl.core.transitions import Transitions
from hybridrl.envs.factory import open_env_factory
from hybridrl.experiments.lock import ENV_ID, make_dataset

SMALL_LOCK = {"horizon": 12, "tuples": 2000, "steps": 5000, "test_episodes": 300}


class CounterEnv(gymnasium.Env):
    """Observes how many times action 1 was taken, and terminates after three steps."""

    observation_space, action_space = gymnasium.spaces.Discrete(4), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.count = self.steps = 0
        return 0, {}

    def step(self, action):
        self.count, self.steps = self.count + action, self.steps + 1
        return self.count, 0.0, self.steps == 3, False, {}


class ConstantPolicy:
    def choose(self, policy_input, rng):
        return np.ones(len(policy_input.steps), int)


def collect_roll_ins(env, horizon, budget):
    rng = np.random.default_rng(0)
    with open_env_factory(env) as env_factory:
        runner = env_factory.create_runner(20, rng)
        collector = RollInCollector(20, horizon, env_factory.spaces.action)
        batches = list(collector.collect(runner, ConstantPolicy(), rng, budget))
        return Transitions.concatenate(batches), runner.steps_taken


@pytest.mark.parametrize("env", [CounterEnv, CounterEnv()], ids=["env class", "env instance"])
@pytest.mark.parametrize(("horizon", "expected_steps"), [(3, 1 + 2 + 3), (4, 1 + 2 + 3 + 3)])
def test_roll_in_keeps_one_uniform_action_after_each_length_of_the_policy(env, horizon, expected_steps):
    transitions, step_count = collect_roll_ins(env, horizon, budget=1000)
    assert (np.bincount(transitions.steps).tolist(), step_count) == ([20, 20, 20], 20 * expected_steps)
    assert (transitions.observations[""] == transitions.steps).all()
    assert 0.3 < transitions.actions.mean() < 0.7
    assert len(set(transitions.episode_ids)) == len(transitions)


def test_roll_in_stays_within_its_budget():
    transitions, step_count = collect_roll_ins(CounterEnv, 3, budget=110)
    assert (np.bincount(transitions.steps).tolist(), step_count) == ([20, 20], 100)


@pytest.mark.parametrize("dataset", ["trajectory", "occupancy"])
@pytest.mark.slow
def test_reproduce_solves_the_lock_and_writes_a_run_directory(dataset, tmp_path):
    settings = [f"--set={name}={value}" for name, value in (SMALL_LOCK | {"dataset": dataset}).items()]
    assert main(["reproduce", "lock", "--out", str(tmp_path), "--seed", "7", *settings]) == 0
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["algo"], summary["seed"], summary["reached_target"]) == ("hyq", 7, True)
    assert hybridrl.evaluate(tmp_path, episodes=300)["return_mean"] >= 0.99


@pytest.mark.parametrize("overrides", [{"steps": 0}, {"dataset": None}], ids=["offline", "online"])
@pytest.mark.slow
def test_neither_the_occupancy_dataset_nor_online_data_suffices_alone(overrides):
    run = hybridrl.reproduce("lock", settings=SMALL_LOCK | {"dataset": "occupancy"} | overrides)
    assert run.summary["return_mean"] < 0.2


@pytest.mark.slow
def test_roll_in_also_solves_the_lock():
    settings = SMALL_LOCK | {"dataset": "occupancy", "collection": "roll-in", "steps": 15_000}
    assert hybridrl.reproduce("lock", settings=settings).summary["return_mean"] >= 0.99


@pytest.mark.slow
def test_a_lock_dataset_trains_with_default_settings(tmp_path):
    make_dataset("occupancy", horizon=6, tuples=1000).save(tmp_path / "lock.npz")
    run = hybridrl.train(ENV_ID, tmp_path / "lock.npz", env_args={"horizon": 6}, steps=2000)
    assert (run.summary["algo"], run.summary["return_mean"]) == ("hyq", 1)


@pytest.mark.slow
def test_an_online_only_table_explores_without_epsilon(tmp_path):
    arguments = {"env_args": {"is_slippery": False}, "horizon": 10, "settings": {"epsilon": 0}}
    assert (
        hybridrl.train("FrozenLake-v1", **arguments, steps=10_000, out=tmp_path).summary["return_mean"] == 1
    )
    assert hybridrl.evaluate(tmp_path)["return_mean"] == 1


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [("lok", {}, "Choose from: lock"), ("lock", {"dataset": "expert"}, "trajectory")],
)
def test_reproduce_rejects_an_unknown_experiment_or_setting_value(name, settings, message):
    with pytest.raises(hybridrl.InputError, match=message):
        hybridrl.reproduce(name, settings=settings)
