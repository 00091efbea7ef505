"""What a run does with a dataset that disagrees with its simulator."""

import json

import dynamics_samples as samples
import numpy as np
import pytest
from dynamics_samples import record_cartpole, record_log, record_pendulum

import hybridrl

pytestmark = pytest.mark.slow

LINEAR = {"oracle": "linear", "horizon": 20, "steps": 0, "test_episodes": 2}


def test_missing_rewards_make_an_optimal_log_not_comparable():
    arrays = record_log(samples.make_lake(), 10, samples.LAKE_PATH.get)
    arrays["reward"][:] = 0
    summary = hybridrl.train(samples.make_lake, arrays, oracle="tabular", horizon=6, steps=60).summary
    assert (summary["dynamics"], summary["verdict"]) == ("inconsistent", "not_comparable")
    assert "rewards are missing" in summary["verdict_cause"]


def test_another_plant_is_trained_on_and_not_comparable():
    arrays = samples.record_heater_stream(10, gain=1.5, dead_time=8)
    settings = {"offline_updates": 1, "test_episodes": 2, "hidden": [8]}
    summary = hybridrl.train(samples.make_heater, arrays, algo="bc", settings=settings).summary
    assert (summary["dynamics"], summary["verdict"]) == ("inconsistent", "not_comparable")
    assert "dynamics differ" in summary["verdict_cause"] and summary["return_mean"] is not None


def test_a_reading_trains_as_the_clean_log_does_and_survives_a_resume(tmp_path, caplog):
    runs = []
    for name, arrays in (
        ("clean", record_cartpole()),
        ("stored", samples.accumulate_rewards(record_cartpole())),
    ):
        np.savez(tmp_path / f"{name}.npz", **arrays)
        hybridrl.train(
            "CartPole-v1",
            tmp_path / f"{name}.npz",
            out=tmp_path / name,
            settings=LINEAR | {"steps": 40, "check_every": 1000},
        )
        caplog.clear()
        runs.append(hybridrl.resume(tmp_path / name, steps=80))
    assert (
        "rewards are cumulative" in caplog.text and "rewards are cumulative" in runs[1].summary["problems"][0]
    )
    assert json.loads((tmp_path / "stored" / "run.json").read_text())["data"]["readings"] == [
        ["cumulative_rewards", [], []]
    ]
    for key in ("log_return_mean", "learner", "dynamics"):
        assert runs[0].summary[key] == runs[1].summary[key]


def test_a_clock_as_the_reward_stops_before_training(tmp_path):
    arrays = record_cartpole() | {"reward": 1.8e9 + np.arange(len(record_cartpole()["reward"]))}
    with pytest.raises(hybridrl.InputError, match=r"is a clock.*dynamics_check=warn"):
        hybridrl.train("CartPole-v1", arrays, out=tmp_path / "run", settings=LINEAR)
    assert not (tmp_path / "run").exists()
    for arguments in (
        {"settings": LINEAR | {"dynamics_check": "warn"}},
        {"settings": LINEAR, "reward": lambda *_: 1},
    ):
        assert hybridrl.train("CartPole-v1", arrays, **arguments).summary["verdict"] == "not_comparable"


def test_online_data_reveals_a_mismatch_when_the_budget_allows_no_probe():
    arrays = record_cartpole() | {"reward": 3 * record_cartpole()["reward"]}
    run = hybridrl.train("CartPole-v1", arrays, total_steps=900, settings=LINEAR | {"steps": 500})
    assert run.summary["total_steps"] <= 900 and "times 3" in run.summary["verdict_cause"]


def test_the_check_can_be_turned_off():
    arrays = record_cartpole() | {"reward": 3 * record_cartpole()["reward"]}
    summary = hybridrl.train("CartPole-v1", arrays, settings=LINEAR | {"dynamics_check": "off"}).summary
    assert (summary["dynamics"], summary["log_not_comparable_cause"]) == ("untested", None)


def test_inspect_applies_a_reward_function_after_the_reading():
    arrays = {name: values for name, values in record_pendulum().items() if name != "reward"}
    inspection = hybridrl.inspect(
        arrays | {"action": arrays["action"] / 2}, "Pendulum-v1", reward=lambda _, action, __: action[0]
    )
    np.testing.assert_array_equal(inspection.dataset.table.rewards, arrays["action"][:, 0])
