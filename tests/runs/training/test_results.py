import json

import gymnasium as gym
import pytest

import hybridrl

pytestmark = pytest.mark.slow

SETTINGS = {"algo": "hyq", "oracle": "tabular", "steps": 0}


class BanditEnv(gym.Env):
    """One step, whose reward is the action."""

    observation_space, action_space, horizon = gym.spaces.Discrete(1), gym.spaces.Discrete(2), 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, float(action), True, False, {}


@pytest.fixture(scope="module")
def dataset():
    return hybridrl.collect(BanditEnv, "random", steps=200)


@pytest.mark.parametrize(
    ("baseline", "verdict"), [(None, "better"), (lambda _: 0, "better"), (lambda _: 1, "inconclusive")]
)
def test_the_summary_has_the_verdict(dataset, baseline, verdict):
    summary = hybridrl.train(BanditEnv, dataset, baseline=baseline, **SETTINGS).summary
    assert (summary["verdict"], summary["verdict_cause"]) == (verdict, None)


def test_a_run_with_nothing_to_compare_with_names_the_cause():
    summary = hybridrl.train(BanditEnv, **SETTINGS | {"steps": 20}).summary
    assert summary["verdict"] == "not_comparable"
    assert "no baseline, and no log" in summary["verdict_cause"]


def test_a_run_without_a_simulator_has_the_evaluation_keys_as_null(dataset, tmp_path):
    trained = hybridrl.train(BanditEnv, dataset, out=tmp_path / "trained", **SETTINGS)
    hybridrl.retrain(trained.folder, dataset, out=tmp_path / "retrained")
    summary = json.loads((tmp_path / "retrained" / "summary.json").read_text())
    assert summary["verdict"] == "not_comparable"
    assert "No evaluation episode" in summary["verdict_cause"]
    assert trained.summary.keys() - summary.keys() <= {
        "test_steps",
        "repeated_steps",
        "policy_online_steps",
        "coverage",
    }
    keys = ("success_ci", "baseline", "baseline_cost_mean", "difference_ci", "undetected_failure_rate")
    assert [summary[key] for key in keys] == [None] * len(keys)
