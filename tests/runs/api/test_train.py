import json
import subprocess
import sys

import gymnasium as gym
import numpy as np
import probes
import pytest
import safetensors.numpy

import hybridrl
from hybridrl import InputError

TABULAR = {"oracle": "tabular", "horizon": 3, "steps": 300}


class StepCounter(gym.Wrapper):
    """Counts steps and mid-episode resets over all instances."""

    step_count, resets_mid_episode, is_in_episode, is_closed = 0, 0, False, False

    def reset(self, **arguments):
        StepCounter.resets_mid_episode += self.is_in_episode
        return super().reset(**arguments)

    def step(self, action):
        StepCounter.step_count += 1
        result = super().step(action)
        self.is_in_episode = not (result[2] or result[3])
        return result

    def close(self):
        self.is_closed = True


@pytest.fixture
def step_counter(monkeypatch):
    monkeypatch.setattr(StepCounter, "step_count", 0)
    monkeypatch.setattr(StepCounter, "resets_mid_episode", 0)
    return StepCounter


@pytest.mark.parametrize(
    "settings",
    [TABULAR, TABULAR | {"collection": "roll-in"}, pytest.param({"steps": 300}, marks=pytest.mark.slow)],
)
def test_every_environment_step_is_counted(step_counter, settings):
    dataset = hybridrl.collect(probes.cliff, steps=100)
    summary = hybridrl.train(lambda: step_counter(probes.cliff()), dataset, settings=settings).summary
    assert (
        summary["online_steps"] + summary["evaluation_steps"]
        == summary["total_steps"]
        == step_counter.step_count
    )
    assert summary["online_steps"] <= 300


@pytest.mark.slow
def test_a_single_environment_object_is_neither_copied_nor_interrupted(step_counter):
    env = step_counter(gym.make("MountainCar-v0", max_episode_steps=70))
    run = hybridrl.train(env, steps=700, settings={"test_episodes": 2, "check_episodes": 2})
    assert (run.summary["online_steps"], len(run.metrics) > 2) == (700, True)
    assert (step_counter.resets_mid_episode, env.is_closed) == (
        1,
        False,
    )  # After the three steps that time it.


def test_a_target_stops_training_and_a_missed_one_is_reported():
    reached = hybridrl.train(probes.cliff, target_return=0.9, settings=TABULAR | {"steps": 50_000}).summary
    assert reached["reached_target"] and reached["online_steps"] < 50_000
    assert not hybridrl.train(probes.cliff, target_return=2, settings=TABULAR).summary["reached_target"]


@pytest.mark.parametrize(
    ("env", "arguments", "algo"),
    [
        pytest.param("FrozenLake-v1", {}, "deep-hyq", marks=pytest.mark.slow),
        ("FrozenLake-v1", {"horizon": 5}, "hyq"),
        ("FrozenLake-v1", {"oracle": "linear"}, "hyq"),
        ("hybridrl/CombinationLock-v0", {"env_args": {"horizon": 3}}, "hyq"),
    ],
)
def test_auto_chooses_the_algorithm(env, arguments, algo):
    assert hybridrl.train(env, steps=64, **arguments).summary["algo"] == algo


def test_arguments_override_settings_and_settings_override_the_file(tmp_path):
    (config := tmp_path / "run.toml").write_text("seed = 1\nsteps = 10\nhorizon = 2\noffline-share = 0.25\n")
    hybridrl.train(
        probes.cliff, config=config, settings={"seed": 2, "steps": 20}, seed=3, out=tmp_path / "run"
    )
    settings = json.loads((tmp_path / "run/run.json").read_text())["settings"]
    assert [settings[name] for name in ("seed", "steps", "horizon", "offline_share")] == [3, 20, 2, 0.25]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"algo": "sarsa"}, "Unknown algorithm 'sarsa'"),
        ({"offline_share": 1.5}, "offline_share=1.5"),
        ({"steps": -1}, "steps=-1"),
        ({"target_return": float("nan")}, "target_return=nan"),
        ({"steps": 0}, "nothing to learn from"),
        ({"settings": {"learning_rat": 1}}, "Did you mean 'learning_rate'"),
        ({"config": "missing.toml"}, "missing.toml"),
    ],
)
def test_invalid_arguments_are_rejected_before_anything_is_written(tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        hybridrl.train("FrozenLake-v1", out=tmp_path / "run", **arguments)
    assert not (tmp_path / "run").exists()


def test_a_dataset_that_the_learner_rejects_leaves_no_directory(tmp_path):
    rows = vars(hybridrl.collect("FrozenLake-v1", steps=200).transitions())
    order = np.random.default_rng(0).permutation(200)
    shuffled_dataset = {name: values[order] for name, values in list(rows.items())[:5]}
    with pytest.raises(InputError, match="steps"):
        hybridrl.train("FrozenLake-v1", shuffled_dataset, horizon=5, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_nonempty_directory_is_never_overwritten(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="never overwritten"):
        hybridrl.train(probes.cliff, out=tmp_path, settings=TABULAR)
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.slow
def test_the_environment_defaults_to_that_of_the_dataset_and_then_of_the_run(tmp_path):
    hybridrl.collect(
        "FrozenLake-v1", steps=5000, env_args={"is_slippery": False}, out=tmp_path / "dataset.npz"
    )
    hybridrl.train(data=tmp_path / "dataset.npz", horizon=8, steps=2000, out=tmp_path / "run")
    assert hybridrl.evaluate(tmp_path / "run")["return_mean"] == 1
    assert hybridrl.evaluate(tmp_path / "run", env_args={"is_slippery": True})["return_mean"] < 0.5
    with pytest.raises(InputError, match="The policy's observations"):
        hybridrl.evaluate(tmp_path / "run", "CartPole-v1")


def test_a_module_named_only_by_a_run_is_not_imported(tmp_path):
    hybridrl.train("probes:cliff", out=tmp_path, settings=TABULAR)
    with pytest.raises(InputError, match="--env"):
        hybridrl.evaluate(tmp_path)
    assert hybridrl.evaluate(tmp_path, "probes:cliff")["episodes"] == 100


@pytest.mark.slow
def test_online_experience_is_saved_as_a_dataset(tmp_path):
    run = hybridrl.train("CartPole-v1", steps=200, save_experience=tmp_path / "online.npz")
    rows = hybridrl.load_dataset(tmp_path / "online.npz").transitions()
    assert len(rows) == run.summary["online_steps"]
    before, after = rows.observations, rows.next_observations
    assert after[:, 0] == pytest.approx(before[:, 0] + 0.02 * before[:, 1], abs=1e-6)


@pytest.fixture(scope="module")
def cartpole_run(tmp_path_factory):
    return hybridrl.train("CartPole-v1", steps=8, out=tmp_path_factory.mktemp("run")).folder


@pytest.mark.slow
def test_a_policy_acts_without_jax(cartpole_run):
    script = "import sys, hybridrl; print(hybridrl.load_policy(sys.argv[1]).act([0, 0, 0, 0]))"
    script += "; print('jax' in sys.modules)"
    output = subprocess.run(
        [sys.executable, "-c", script, cartpole_run], capture_output=True, text=True
    ).stdout
    assert output.split() in (["0", "False"], ["1", "False"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(([0, 0, 0],), "shape"), (([0, 0, 0, np.nan],), "NaN"), (([0, 0, 0, 0], 0, [1, 1, 1]), "mask")],
)
@pytest.mark.slow
def test_a_policy_rejects_invalid_input(cartpole_run, arguments, message):
    with pytest.raises(InputError, match=message):
        hybridrl.load_policy(cartpole_run).act(*arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99}, "Upgrade hybridrl"),
        ({"kind": "os:system"}, "Unknown policy kind 'os:system'"),
    ],
)
@pytest.mark.slow
def test_a_policy_file_is_validated(cartpole_run, tmp_path, change, message):
    with safetensors.safe_open(cartpole_run / "policy.safetensors", "numpy") as stored:
        metadata = json.loads(stored.metadata()["hybridrl"]) | change
    safetensors.numpy.save_file({}, tmp_path / "policy.safetensors", {"hybridrl": json.dumps(metadata)})
    with pytest.raises(InputError, match=message):
        hybridrl.load_policy(tmp_path)


@pytest.mark.parametrize(
    ("env", "dataset", "target"),
    [("CartPole-v1", "d3rlpy/cartpole_v1.1.0.h5", 475), ("Acrobot-v1", "coach/acrobot_dataset.csv", -100)],
)
@pytest.mark.slow
def test_public_datasets_train_to_their_targets(public_datasets, env, dataset, target):
    summary = hybridrl.train(env, public_datasets / dataset, target_return=target).summary
    assert summary["reached_target"]
    assert summary["return_ci"][0] >= target


def reward_first_action(observation, action, next_observation):
    return float(observation == 0 and action == 0)


@pytest.mark.parametrize("offline_share", [0, 0.5, 1])
def test_a_reward_function_applies_to_both_buffers_but_not_to_evaluation(offline_share):
    rows = vars(hybridrl.collect(probes.delayed_reward, steps=100).transitions())
    dataset = {name: values for name, values in rows.items() if values is not None and name != "rewards"}
    with pytest.raises(InputError, match="--reward"):
        hybridrl.train(probes.delayed_reward, dataset, settings=TABULAR)
    # One iteration, so that the final selection has only one policy.
    settings = TABULAR | {"offline_share": offline_share, "steps": 60}
    run = hybridrl.train(probes.delayed_reward, dataset, reward=reward_first_action, settings=settings)
    assert run.summary["return_mean"] == 0.5


@pytest.mark.parametrize("reward", [lambda observation: 1, lambda *_: np.nan, lambda *_: [1, 2]])
def test_an_invalid_reward_function_is_rejected(reward):
    with pytest.raises(InputError, match="reward function"):
        hybridrl.train(probes.cliff, hybridrl.collect(probes.cliff, steps=9), reward=reward, settings=TABULAR)
