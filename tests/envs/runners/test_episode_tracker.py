from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from vector_envs import RUNNER_TYPES, register_env

from hybridrl import RunError
from hybridrl.acting.collectors import generate_transitions
from hybridrl.acting.policies import UniformPolicy
from hybridrl.core.transitions import Transitions
from hybridrl.envs.factory import open_env_factory

EPISODE_COUNT = 40


class ScriptedInfo(gym.Env):
    """Each episode observes the index of a random one of `scripts`, and returns its items as `info`."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, scripts):
        self.scripts, self.observation_space = scripts, gym.spaces.Discrete(len(scripts))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.index = int(self.np_random.integers(len(self.scripts)))
        self.pending_infos = list(self.scripts[self.index])
        return self.index, {}

    def step(self, action):
        info = dict(self.pending_infos.pop(0))
        return self.index, 0.5, not self.pending_infos, False, info


@pytest.fixture(params=RUNNER_TYPES)
def run_scripts(request, monkeypatch):
    def run_scripts(*scripts):
        """Return the index of each episode's script, and the episodes' metrics."""
        env_id = register_env(monkeypatch, partial(ScriptedInfo, scripts), request.param)
        with open_env_factory(env_id) as env_factory:
            runner = env_factory.create_runner(4, rng := np.random.default_rng(0))
            runner.start(EPISODE_COUNT)
            policy = UniformPolicy(env_factory.spaces.action)
            rows = Transitions.concatenate(list(generate_transitions(runner, policy, rng, np.inf)))
        script_indices = rows.observations[""][np.unique(rows.episode_ids, return_index=True)[1]]
        assert set(script_indices) == set(range(len(scripts)))
        results = runner.episode_tracker.pop_results()
        assert (len(results), results.step_count) == (EPISODE_COUNT, len(rows))
        assert not runner.episode_tracker.pop_results()
        return script_indices, results.get_metrics()

    return run_scripts


def test_each_episode_has_its_own_totals(run_scripts):
    script_indices, metrics = run_scripts(
        [{"cost": 2.0}, {"cost": 0.0}, {}, {"cost": 0.5, "is_success": True}],
        [{"is_success": True}, {"is_success": False, "cost": -1.0}],
        [{}],
    )
    expected = {"return": [2, 1, 0.5], "success": [1, 0, 0], "cost": [2.5, -1, 0], "violation": [0.5, 0, 0]}
    assert {name: values.tolist() for name, values in metrics.items()} == {
        name: np.take(values, script_indices).tolist() for name, values in expected.items()
    }


@pytest.mark.parametrize("key", ["is_success", "success"])
@pytest.mark.parametrize("value", [True, np.True_, 1, np.float32(1), np.array([1.0])], ids=repr)
def test_a_success_is_kept_while_only_other_instances_report(run_scripts, key, value):
    # A vector `info` has a zero in each row without the key, which only its `_key` mask tells from a failure.
    script_indices, metrics = run_scripts([{key: value}, {}, {}], [{key: value * 0 > 0}] * 2)
    assert metrics.keys() == {"return", "success"}
    assert (metrics["success"] == (script_indices == 0)).all()


@pytest.mark.parametrize("value", ["yes", "1", None, [1, 2], np.ones(3), {"fuel": 1.0}], ids=repr)
def test_a_value_that_is_not_one_number_is_ignored(run_scripts, value):
    _, metrics = run_scripts([{"is_success": value, "success": value, "cost": value}] * 2)
    assert metrics.keys() == {"return"}


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_cost_that_is_not_finite_is_an_error(run_scripts, value):
    with pytest.raises(RunError, match=rf'info\["cost"\]={value}'):
        run_scripts([{"cost": value}])
