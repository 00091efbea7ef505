import json
import subprocess
import sys
from pathlib import Path

import pytest
from instrumented_envs import ReportSuccess

from hybridrl.cli.main import main

TABULAR = "--env instrumented_envs:ReportSuccess --oracle tabular --horizon 2 --out run"


class QuittingController:
    def __call__(self, observation):
        return 0


class CountingController:
    """It succeeds only if no instance serves two episodes."""

    call_count = 0

    def __call__(self, observation):
        self.call_count += 1
        return int(self.call_count <= 2)


def read_summary():
    return json.loads(Path("run/summary.json").read_text())


@pytest.fixture
def run_command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("step_count", "open_count", "peak_open_count"):
        monkeypatch.setattr(ReportSuccess, name, 0)

    def run_command(line):
        try:
            status = main(line.split())
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run_command


@pytest.mark.slow
def test_collect_train_evaluate(run_command):
    env_flags = "--env FrozenLake-v1 --env-arg is_slippery=False"
    assert run_command(f"collect {env_flags} --policy random --steps 5000 --out lake.csv")[0] == 0
    status, out, _ = run_command(
        f"train {env_flags} --data lake.csv --target-return 0.9 --set discount=0.9 --out run"
    )
    assert (status, "The target return of 0.9 was reached" in out) == (0, True)
    result = json.loads(run_command("evaluate run --episodes 7 --json")[1])
    assert (result["return_mean"], result["returns"], result["episodes"]) == (1, [1] * 7, 7)
    assert 0 < result["return_ci"][0] < result["return_ci"][1] == 1  # Seven episodes can miss a rare failure.


def test_a_missed_target_exits_zero_and_is_reported(run_command):
    status, out, _ = run_command(
        "train --env FrozenLake-v1 --horizon 5 --steps 100 --target-return 2 --out run"
    )
    assert (status, "was not reached" in out) == (0, True)


def test_total_steps_and_max_envs_are_hard_limits(run_command):
    status, out, _ = run_command(f"train {TABULAR} --total-steps 900 --max-envs 3")
    assert (status, ReportSuccess.peak_open_count) == (0, 3)
    assert 600 < ReportSuccess.step_count == read_summary()["total_steps"] <= 900
    assert f"{ReportSuccess.step_count} simulator steps in total" in out
    assert (
        run_command("resume run --env instrumented_envs:ReportSuccess --total-steps 1500 --max-envs 4")[0]
        == 0
    )
    assert 900 < ReportSuccess.step_count == read_summary()["total_steps"] <= 1500
    assert ReportSuccess.peak_open_count == 4


def test_a_target_success_rate_stops_training(run_command):
    status, out, _ = run_command(f"train {TABULAR} --steps 50000 --target-success-rate 0.9")
    summary = read_summary()
    assert (status, summary["reached_target"], summary["success_rate"]) == (0, True, 1)
    assert summary["success_ci"][0] >= summary["target_success_rate"] == 0.9
    assert summary["online_steps"] < 50_000
    assert "was reached" in out


def test_a_controller_class_is_the_baseline_of_a_run(run_command):
    status, out, _ = run_command(f"train {TABULAR} --steps 300 --baseline {__name__}:QuittingController")
    expected = {
        "baseline": f"{__name__}:QuittingController",
        "baseline_return_mean": 0.5,
        "baseline_success_rate": 0,
        "baseline_cost_mean": 2,
        "baseline_violation_rate": 1,
        "difference_mean": 0.5,
        "verdict": "better",
    }
    assert {key: read_summary()[key] for key in expected} == expected
    assert (status, "baseline" in out) == (0, True)


def test_evaluate_prints_every_result_as_json(run_command):
    line = (
        f"evaluate {__name__}:CountingController --env instrumented_envs:ReportSuccess --episodes 40 --json"
    )
    result = json.loads(run_command(f"{line} --baseline {__name__}:QuittingController")[1])
    means = {"return_mean": 1, "success_rate": 1, "cost_mean": 0, "violation_rate": 0}
    means |= {f"baseline_{key}": value for key, value in zip(list(means), (0.5, 0, 2, 1), strict=True)}
    means["difference_mean"] = 0.5
    for key, mean in means.items():
        low, high = result.pop(f"{key.rpartition('_')[0]}_ci")
        assert low <= result.pop(key) == mean <= high
    assert result == {
        "returns": [1] * 40,
        "return_std": 0,
        "return_floor": 0,
        "episodes": 40,
        "baseline_episodes": 40,
        "episodes_cut": 0,
        "total_steps": 120,
        "undetected_failure_rate": pytest.approx(1 - 0.05 ** (1 / 40)),
    }
    assert ReportSuccess.step_count == 120
    assert json.loads(run_command(line)[1])["difference_mean"] is None


@pytest.mark.slow
def test_evaluate_on_workers_gives_the_same_result(run_command):
    line = "evaluate random --env instrumented_envs:ReportSuccess --episodes 40 --json"
    status, out, err = run_command(f"{line} --workers 2")
    assert (status, ReportSuccess.step_count) == (0, 0), err
    on_workers = json.loads(out)
    assert on_workers == json.loads(run_command(line)[1])
    assert 0 < on_workers["success_rate"] < 1


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("train --env Nope-v0 --out run", "Nope"),
        ("train --env CartPole-v1 --data missing.csv --out run", "missing.csv"),
        ("train --env CartPole-v1 --env-arg speed=3 --out run", "speed"),
        ("train --env CartPole-v1 --set n_step --out run", "KEY=VALUE"),
        ("train --env CartPole-v1", "--out"),
        ("train --out run", "--env"),
        ("evaluate nowhere", "nowhere"),
        ("evaluate random", "--env"),
        ("evaluate random --env CartPole-v1 --workers -1", "workers=-1"),
        (f"train {TABULAR} --total-steps 0", "total_steps=0"),
        (f"train {TABULAR} --max-envs 0", "max_envs=0"),
        (f"train {TABULAR} --target-success-rate 90", "target_success_rate=90"),
        (f"train {TABULAR} --baseline probes:Missing", "Missing"),
    ],
)
def test_bad_input_is_one_message_and_status_two(run_command, line, cause):
    status, out, err = run_command(line)
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert cause in err


def test_a_failure_during_the_run_is_status_one(run_command, tmp_path):
    (tmp_path / "my_broken_env.py").write_text("import probes\nmake = lambda: probes.Scripted([[()]])\n")
    status, _, err = run_command("train --env my_broken_env:make --out run")
    assert (status, "The environment raised" in err) == (1, True)


@pytest.mark.slow
def test_help_loads_no_heavy_library():
    output = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "hybridrl", "-h"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in output.stderr.splitlines()}
    assert "train" in output.stdout and "argparse" in imported
    assert not imported & {"jax", "duckdb", "h5py", "scipy", "pydantic", "rich"}
