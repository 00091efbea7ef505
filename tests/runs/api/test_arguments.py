"""Alternative and invalid forms of the arguments of the Python functions."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import hybridrl
from hybridrl import InputError
from hybridrl.cli.main import main

FROZEN_LAKE = "FrozenLake-v1"
SHORT_RUN = {
    "oracle": "tabular",
    "horizon": 10,
    "steps": 100,
    "settings": {"check_episodes": 2, "test_episodes": 2},
}


def test_a_tilde_expands_to_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert hybridrl.train(FROZEN_LAKE, out="~/run", **SHORT_RUN).folder == tmp_path / "run"
    assert hybridrl.evaluate("~/run", episodes=2)["episodes"] == 2
    assert hybridrl.report("~/run", "~/page.html") == tmp_path / "page.html"


def test_a_run_resumes_with_numpy_numbers_among_its_columns(tmp_path):
    hybridrl.collect(FROZEN_LAKE, steps=200, out=(dataset := tmp_path / "dataset.npz"))
    run = hybridrl.train(
        FROZEN_LAKE, dataset, out=tmp_path / "run", columns={"time_limit": np.int64(100)}, **SHORT_RUN
    )
    assert hybridrl.resume(run, steps=200).summary["online_steps"] > 100


def test_editing_the_transitions_does_not_modify_the_dataset():
    dataset = hybridrl.collect("CartPole-v1", steps=20)
    dataset.transitions().rewards[:] = 5
    assert (dataset.transitions().rewards == 1).all()


def test_a_run_serves_as_a_policy():
    assert len(hybridrl.collect(FROZEN_LAKE, hybridrl.train(FROZEN_LAKE, **SHORT_RUN), steps=5)) == 5
    for invalid_policy, cause in [(3, "not a int"), ({"random": "half"}, r"fractions are \['half'\]")]:
        with pytest.raises(InputError, match=cause):
            hybridrl.collect(FROZEN_LAKE, invalid_policy, steps=5)


def test_random_actions_are_rejected_if_the_bounds_are_the_largest_floats():
    space = gym.spaces.Box(np.finfo(np.float32).min, np.finfo(np.float32).max, (1,))
    with pytest.raises(InputError, match="finite bounds"):
        hybridrl.collect(gym.wrappers.TransformAction(gym.make("Pendulum-v1"), np.tanh, space), steps=2)


def test_invalid_arguments_give_no_traceback(tmp_path, capsys):
    env = gym.make(FROZEN_LAKE)
    with pytest.raises(InputError, match="time_limit"):
        hybridrl.Agent(env.observation_space, env.action_space, time_limit=-1)
    hybridrl.train(FROZEN_LAKE, out=tmp_path / "run", on_check=lambda *_: 3, **SHORT_RUN)
    file = Path(tmp_path, "run", "run.json")
    file.write_text(
        json.dumps({key: value for key, value in json.loads(file.read_text()).items() if key != "task"})
    )
    with pytest.raises(InputError, match="lacks 'task'"):
        hybridrl.resume(file.parent, steps=200)
    assert (
        main(["train", "--env", FROZEN_LAKE, "--horizon", str(10**17), "--out", str(tmp_path / "long")]) == 1
    )
    assert "Out of memory" in capsys.readouterr().err


def test_a_run_has_a_report_and_on_check_adds_only_finite_numbers(tmp_path):
    run = hybridrl.train(
        FROZEN_LAKE, out=tmp_path / "run", on_check=lambda *_: {"a": 1, "b": np.nan}, **SHORT_RUN
    )
    assert hybridrl.report(run) == tmp_path / "run/report.html"
    assert run.metrics[0].keys() & {"a", "b"} == {"a"}


def test_save_experience_and_out_need_different_paths(tmp_path):
    with pytest.raises(InputError, match="different paths"):
        hybridrl.train(FROZEN_LAKE, out=tmp_path / "a.npz", save_experience=tmp_path / "a.npz", **SHORT_RUN)
    assert not list(tmp_path.iterdir())


def test_a_negative_target_may_have_an_exponent(tmp_path):
    flags = ["--oracle=tabular", "--horizon=10", "--steps=100", "--target-return", "-1e2"]
    assert main(["train", "--env", FROZEN_LAKE, "--out", str(tmp_path), *flags]) == 0
    assert json.loads((tmp_path / "summary.json").read_text())["target_return"] == -100
