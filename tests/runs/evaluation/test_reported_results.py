"""What `train` and `evaluate` report, on environments whose true values are known."""

import random

import gymnasium as gym
import numpy as np
import pytest
from instrumented_envs import GloballySeeded, ModuleSeeded

import hybridrl
from hybridrl.cli.main import main


class KnownMean(gym.Env):
    """Every policy earns `success` + N(0, noise²), or `failure` with a probability of `failure_rate`."""

    observation_space, action_space, horizon = gym.spaces.Discrete(1), gym.spaces.Discrete(2), 1

    def __init__(self, success=1.0, noise=0.0, failure=0.0, failure_rate=0.0):
        self.success, self.noise, self.failure, self.failure_rate = success, noise, failure, failure_rate

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        is_failure = self.np_random.random() < self.failure_rate
        reward = self.failure if is_failure else self.success + self.noise * self.np_random.normal()
        return 0, reward, True, False, {"success": not is_failure}


class Corridor(gym.Env):
    """Five steps. Action 1 pays 1 and costs 0.5. The start adds noise that a paired comparison cancels."""

    observation_space, action_space, horizon = gym.spaces.Discrete(6), gym.spaces.Discrete(2), 5
    open_count = max_open_count = step_count = 0

    def __init__(self):
        Corridor.open_count += 1
        Corridor.max_open_count = max(Corridor.max_open_count, Corridor.open_count)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.total, self.bonus = 0, 0, self.np_random.uniform(0, 4)
        return 0, {}

    def step(self, action):
        Corridor.step_count += 1
        self.position, self.total = self.position + 1, self.total + action
        reward = action + self.bonus * (self.position == 1)
        info = {"cost": np.float32(0.5 * action), "is_success": self.total >= 3}
        return self.position, reward, self.position == 5, False, info

    def close(self):
        Corridor.open_count -= 1


class TwoPushes:
    """Takes action 1 twice in each episode, so it fails unless it is reset."""

    def __init__(self):
        self.reset()

    def reset(self):
        self.count = 0

    def __call__(self, observation):
        self.count += 1
        return int(self.count <= 2)


@pytest.fixture(autouse=True)
def reset_counters():
    Corridor.open_count = Corridor.max_open_count = Corridor.step_count = 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env_args", "mean", "target"),
    [
        ({"failure": -100, "failure_rate": 0.01, "noise": 0.05}, -0.01, 0.9),
        ({"failure_rate": 0.05}, 0.95, 0.96),
        ({"success": 100, "noise": 10}, 100, 100.1),
    ],
)
def test_an_unattainable_target_is_rarely_reached_and_the_interval_covers(env_args, mean, target):
    summaries = [
        hybridrl.train(KnownMean, env_args=env_args, target_return=target, steps=640, seed=seed).summary
        for seed in range(20)
    ]
    assert sum(summary["reached_target"] for summary in summaries) <= 1
    assert sum(summary["return_ci"][0] <= mean <= summary["return_ci"][1] for summary in summaries) >= 18


@pytest.mark.parametrize("seed", range(3))
def test_an_attainable_target_stops_training_and_its_interval_agrees(seed):
    env_args = {"failure_rate": 0.05}
    summary = hybridrl.train(KnownMean, env_args=env_args, target_success_rate=0.8, seed=seed).summary
    assert summary["reached_target"] and summary["online_steps"] < 2000
    assert 0.8 <= summary["success_ci"][0] <= summary["success_rate"] == summary["return_mean"]


def test_both_targets_must_be_confirmed():
    arguments = {"env_args": {"failure_rate": 0.3}, "steps": 200}
    assert not hybridrl.train(KnownMean, target_return=0.5, target_success_rate=0.9, **arguments).summary[
        "reached_target"
    ]


def test_a_success_target_needs_a_success_key():
    with pytest.raises(hybridrl.InputError, match=r'target_success_rate=0.5 needs info\["is_success"\]'):
        hybridrl.train("FrozenLake-v1", target_success_rate=0.5, algo="hyq", steps=100)


def test_a_failure_in_the_offline_dataset_sets_the_floor_of_train_and_evaluate():
    data = hybridrl.collect(KnownMean, steps=50, env_args={"failure": -100, "failure_rate": 0.5})
    run = hybridrl.train(KnownMean, data, steps=0)
    assert (run.summary["return_mean"], run.summary["return_floor"]) == (1, -100)
    result = hybridrl.evaluate(run, KnownMean)
    assert result["return_ci"] == pytest.approx([1 - 101 * (1 - 0.025 ** (1 / 100)), 1], abs=1e-3)
    assert hybridrl.evaluate(run, KnownMean, env_args={"success": 2})["return_floor"] == 0


@pytest.mark.parametrize("create_rng", [np.random.default_rng, np.random.RandomState, random.Random])
def test_instances_with_one_constructor_seed_give_independent_episodes(create_rng):
    class ConstructorSeeded(KnownMean):
        def __init__(self):
            self.noise_sources = {"reward": create_rng(7)}

        def step(self, action):
            return 0, self.noise_sources["reward"].random(), True, False, {}

    assert len(set(hybridrl.evaluate("random", ConstructorSeeded)["returns"])) == 100


def test_evaluate_reports_success_cost_and_each_return():
    result = hybridrl.evaluate(lambda _: 1, Corridor, episodes=30, baseline=TwoPushes)
    assert len(result["returns"]) == 30 and np.mean(result["returns"]) == pytest.approx(result["return_mean"])
    assert (result["success_rate"], result["cost_mean"], result["violation_rate"]) == (1, 2.5, 1)
    assert result["success_ci"] == pytest.approx([0.025 ** (1 / 30), 1], abs=1e-5)
    assert (result["baseline_success_rate"], result["baseline_cost_mean"]) == (0, 1)
    assert result["baseline_violation_rate"] == pytest.approx(0.4)
    assert result["difference_ci"] == pytest.approx([6 * 0.025 ** (1 / 30) - 3, 3], abs=1e-3)
    assert result["total_steps"] == Corridor.step_count == 300


def test_keys_that_do_not_apply_are_null():
    result = hybridrl.evaluate("random", "FrozenLake-v1", episodes=5)
    keys = ("success_rate", "success_ci", "cost_mean", "cost_ci", "baseline_return_mean", "difference_ci")
    assert [result[key] for key in keys] == [None] * 6


def test_a_controller_instance_is_reset_like_a_class():
    expected = hybridrl.evaluate(TwoPushes, Corridor, episodes=30)
    assert hybridrl.evaluate(TwoPushes(), Corridor, episodes=30) == expected
    with pytest.raises(hybridrl.InputError, match="give env"):
        hybridrl.evaluate(TwoPushes)


@pytest.mark.slow
def test_workers_give_the_same_evaluation():
    expected = hybridrl.evaluate("random", "Taxi-v4", episodes=4)
    assert hybridrl.evaluate("random", "Taxi-v4", episodes=4, workers=1) == expected


@pytest.mark.parametrize("target", [None, 6])
def test_the_verdict_is_about_the_baseline(target):
    data = hybridrl.collect(Corridor, lambda _: 1, steps=500)
    settings = {"test_episodes": 40}
    summary = hybridrl.train(
        Corridor, data, steps=500, baseline=TwoPushes, target_return=target, settings=settings
    ).summary
    assert (summary["verdict"], summary["baseline"]) == ("better", "TwoPushes")
    assert summary["difference_mean"] == pytest.approx(3) and 2 < summary["difference_ci"][0] < 3
    assert summary["baseline_episodes"] == summary["episodes"]
    assert (summary["cost_mean"], summary["baseline_cost_mean"]) == (2.5, 1)
    assert summary["total_steps"] == Corridor.step_count - 500


def test_a_broken_baseline_fails_before_training(tmp_path):
    with pytest.raises(hybridrl.InputError, match="returned 7"):
        hybridrl.train(Corridor, baseline=lambda _: 7, out=tmp_path / "run")
    assert Corridor.step_count <= 3 and not (tmp_path / "run").exists()


def test_the_command_compares_a_controller_with_a_baseline(tmp_path, monkeypatch, capsys):
    (tmp_path / "pole_controllers.py").write_text(
        "def lean(state):\n    return int(state[2] + state[3] > 0)\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    flags = "--env CartPole-v1 --env-arg max_episode_steps=60 --episodes 20 --baseline random"
    assert main(["evaluate", "pole_controllers:lean", *flags.split()]) == 0
    assert "Better than the baseline" in capsys.readouterr().out


@pytest.mark.parametrize("total_steps", [7, 100, 1500, 5000])
@pytest.mark.parametrize("arguments", [{}, {"target_return": 6, "baseline": TwoPushes}, {"steps": 10**6}])
def test_total_steps_is_a_hard_limit(total_steps, arguments):
    data = hybridrl.collect(Corridor, steps=200)
    summary = hybridrl.train(Corridor, data, total_steps=total_steps, **arguments).summary
    assert summary["total_steps"] == Corridor.step_count - 200 <= total_steps
    assert summary["episodes"] >= total_steps // 300
    assert summary["reached_target"] == ("target_return" in arguments and total_steps >= 1500)


def test_total_steps_covers_the_steps_that_a_stop_discards(tmp_path, monkeypatch):
    step = Corridor.step

    def step_or_interrupt(self, action):
        if Corridor.step_count == 700:
            monkeypatch.undo()
            Corridor.step_count += 1
            raise KeyboardInterrupt
        return step(self, action)

    monkeypatch.setattr(Corridor, "step", step_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        hybridrl.train(Corridor, total_steps=1500, out=tmp_path)
    summary = hybridrl.resume(tmp_path, Corridor).summary
    assert summary["repeated_steps"] > 0 and Corridor.step_count <= summary["total_steps"] <= 1500
    extended = hybridrl.resume(tmp_path, Corridor, total_steps=4000).summary
    assert extended["online_steps"] > 2000 and Corridor.step_count <= extended["total_steps"] <= 4000
    with pytest.raises(hybridrl.InputError, match=r"total_steps.* already taken"):
        hybridrl.resume(tmp_path, Corridor, total_steps=2000)


@pytest.mark.parametrize("max_envs", [1, 2, 3, 9])
def test_max_envs_is_a_hard_limit(max_envs):
    summary = hybridrl.train(Corridor, max_envs=max_envs, target_return=6, baseline=TwoPushes).summary
    assert summary["reached_target"]
    assert (Corridor.max_open_count, Corridor.open_count) == (max_envs, 0)


def test_metrics_hold_the_training_episodes():
    run = hybridrl.train(Corridor, steps=1920)
    assert sum(row.get("training_episodes", 0) for row in run.metrics) == run.summary["online_steps"] // 5
    assert 3 < run.metrics[0]["training_return_mean"] < run.metrics[-1]["training_return_mean"] < 8
    assert run.metrics[-1]["success_rate"] == 1


def test_a_target_at_the_maximum_return_is_explained():
    summary = hybridrl.train(KnownMean, target_return=1, steps=200).summary
    assert not summary["reached_target"] and "Give a slightly lower target" in summary["problems"][0]


def test_a_random_baseline_needs_no_repeating_on_resume(tmp_path):
    hybridrl.train(KnownMean, baseline="random", steps=64, out=tmp_path)
    assert hybridrl.resume(tmp_path, KnownMean, steps=200).summary["difference_ci"] == [0, 0]


def test_two_pairs_give_no_verdict():
    low, high = hybridrl.evaluate(lambda _: 1, Corridor, episodes=2, baseline=TwoPushes)["difference_ci"]
    assert low < 0 < high


@pytest.mark.parametrize("changes", [{"steps": 5000}, {"target_return": 0.5}])
def test_an_extension_without_room_keeps_the_result(changes, tmp_path):
    summary = hybridrl.train(Corridor, total_steps=1500, out=tmp_path).summary
    with pytest.raises(hybridrl.InputError, match="total_steps=1500 is too few to extend"):
        hybridrl.resume(tmp_path, Corridor, **changes)
    assert hybridrl.resume(tmp_path).summary["return_mean"] == summary["return_mean"]


def test_a_success_target_that_cannot_apply_keeps_the_result(tmp_path):
    hybridrl.train("FrozenLake-v1", algo="hyq", steps=100, out=tmp_path)
    with pytest.raises(hybridrl.InputError, match="reported neither"):
        hybridrl.resume(tmp_path, target_success_rate=0.5)
    assert (tmp_path / "summary.json").exists()


def test_a_run_without_any_episode_can_be_extended(tmp_path):
    hybridrl.train(Corridor, total_steps=7, out=tmp_path)
    assert hybridrl.resume(tmp_path, Corridor, total_steps=14).summary["total_steps"] <= 14


def test_evaluate_keeps_to_the_runs_max_envs():
    run = hybridrl.train(Corridor, steps=100, max_envs=2)
    hybridrl.evaluate(run, Corridor)
    assert Corridor.max_open_count == 2


def test_check_episodes_limits_a_confirming_test():
    summary = hybridrl.train(KnownMean, target_return=0.5, settings={"check_episodes": 50}).summary
    assert (summary["reached_target"], summary["episodes"]) == (True, 50)


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("env", [GloballySeeded, ModuleSeeded])
def test_a_seeded_global_generator_gives_independent_episodes(env, workers):
    run = hybridrl.train(env, steps=1, target_return=0.1, workers=workers)
    assert len(set(hybridrl.evaluate(run, env, episodes=40, workers=workers)["returns"])) == 40
