import contextlib
import csv
import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import hybridrl
from hybridrl import InputError
from hybridrl.cli.main import main
from hybridrl.comparisons.directory import ArmRequest, ComparisonDirectory

RELEASED = Path(__file__).parents[1] / "released" / "comparisons" / "1-hyq"
RELEASED_ARGUMENTS = {"env": "FrozenLake-v1", "algo": "hyq", "oracle": "tabular", "horizon": 8, "steps": 64}


def get_summary_mtimes():
    return {file: file.stat().st_mtime_ns for file in Path("out/runs").glob("*/seed-*/summary.json")}


@pytest.mark.slow
def test_one_command_compares_online_hybrid_and_offline_training(arguments, capsys, in_process):
    line = "compare --env matching_task:MatchingEnv --data log.npz --oracle tabular --steps 300 --seeds 2"
    assert main([*line.split(), "--target-return", "2.5", "--jobs", "1", "--out", "out"]) == 0
    rows = [row.split() for row in capsys.readouterr().out.splitlines()[1:4]]
    assert [row[1:3] for row in rows] == [
        ["offline_share=0", "online"],
        ["offline_share=0.5", "hybrid"],
        ["offline_share=1", "offline"],
    ]
    stored = json.loads(Path("out/comparison.json").read_text())
    assert (stored["format_version"], [arm["reached"] for arm in stored["arms"]]) == (1, [2, 2, 2])
    assert [arm["steps_to_target"] > 0 for arm in stored["arms"]] == [True, False, False]

    standalone = hybridrl.train(
        arguments["env"], "log.npz", oracle="tabular", steps=300, target_return=2.5, seed=1
    )
    run = stored["arms"][1]["runs"][1]
    assert run["return_mean"] == standalone.summary["return_mean"]
    assert hybridrl.load_policy(Path("out", run["folder"])).act(1) == 1


@pytest.mark.slow
def test_a_second_call_adds_only_the_missing_runs_and_rejects_other_arguments(
    arguments, flag_directory, request
):
    first = hybridrl.compare(**arguments, jobs=1)
    assert len(list(flag_directory.glob("*.pid"))) == 1  # One process did both runs.
    before = get_summary_mtimes()
    request.getfixturevalue("in_process")
    extended = hybridrl.compare(**arguments | {"seeds": 3}, jobs=1)
    assert extended["hyq"].returns[:2] == first["hyq"].returns
    assert (len(get_summary_mtimes()), before.items() <= get_summary_mtimes().items()) == (3, True)

    hybridrl.collect(arguments["env"], "random", steps=63, out="other.npz")
    stored = Path("out/comparison.json").read_bytes()
    for change, message in [
        ({"steps": 90}, "steps was 60 and is now 90"),
        ({"data": "other.npz"}, "the log differs"),
        ({"settings": arguments["settings"] | {"bonus": 1}}, "bonus was 0.0 and is now 1.0"),
        ({"data": None}, "the log differs"),
        ({"data": "other.npz", "vary": {"check_every": [10]}}, "the log differs"),
        ({"env_args": {"noise": 1}}, "env_args was"),
        ({"reward": "matching_task:compute_doubled_reward"}, "reward was None"),
        ({"baseline": "random"}, "baseline was None"),
    ]:
        with pytest.raises(InputError, match=message):
            hybridrl.compare(**arguments | change)
    assert Path("out/comparison.json").read_bytes() == stored


@pytest.mark.slow
def test_a_failed_run_is_reported_and_retried_by_the_next_call(arguments, flag_directory, capsys):
    (flag_directory / "raise-once").touch()
    line = (
        "compare --env matching_task:MatchingEnv --oracle tabular --steps 300 --seeds 2 --target-return 2.5"
    )
    command = [*line.split(), "--env-arg", f"flag_directory={flag_directory}", "--jobs", "1", "--out", "out"]
    assert main(command) == 1
    out, err = capsys.readouterr()
    assert ("1 + 1 failed" in out, "1 of 2" in out, "1 of 2 runs failed" in err) == (True, True, True)
    stored = json.loads(Path("out/comparison.json").read_text())
    assert "the gearbox broke" in stored["failures"]["hyq, seed 0"]
    assert stored["arms"][0]["steps_to_target"] is None
    assert "the gearbox broke" in Path("out/report.html").read_text()
    assert main(command) == 0


@pytest.mark.slow
def test_an_unfinished_run_is_resumed_to_the_same_result(arguments, in_process):
    arguments |= {"seeds": 1}
    first = hybridrl.compare(**arguments)["hyq"].runs[0]
    (first.folder / "summary.json").unlink()
    resumed = hybridrl.compare(**arguments)["hyq"].runs[0]
    assert (resumed.summary["return_mean"], resumed.metrics) == (first.summary["return_mean"], first.metrics)


@pytest.mark.slow
def test_a_run_without_a_budget_for_one_episode_has_no_score(arguments, in_process):
    result = hybridrl.compare(**arguments | {"seeds": 1}, vary={"evaluation_steps": [0, 15]}, jobs=1)
    assert [arm.score is None for arm in result.arms.values()] == [True, False]
    assert "no room" in result.failures["hyq evaluation_steps=0, seed 0"]


@pytest.mark.slow
def test_the_run_of_a_crashed_worker_is_attempted_three_times(arguments, flag_directory):
    (flag_directory / "crash-once").touch()
    assert hybridrl.compare(**arguments | {"seeds": 1}).failures == {}
    assert len(list(flag_directory.glob("*.pid"))) == 2
    (flag_directory / "crash").touch()
    assert list(hybridrl.compare(**arguments).failures.items()) == [
        ("hyq, seed 1", f"Its process died 3 times (exit status {-signal.SIGKILL}).")
    ]


@pytest.mark.slow
def test_named_in_memory_datasets_with_a_lambda_factory_and_escaped_names(arguments):
    from matching_task import MatchingEnv

    dataset = hybridrl.load_dataset("log.npz", arguments["env"])
    rows = dataset.transitions()
    names = ("observations", "actions", "rewards", "next_observations", "terminations", "truncations")
    misleading = {name: getattr(rows, name) for name in names} | {"rewards": -rows.rewards}
    datasets = {"../<script>": dataset, "=1+1": misleading}
    request = arguments | {
        "env": lambda: MatchingEnv(noise=0),
        "env_args": None,
        "data": datasets,
        "seeds": [7],
    }
    result = hybridrl.compare(**request, vary={"offline_share": [0, 1]}, jobs=1)

    assert {name: arm.returns for name, arm in result.arms.items() if arm.log} == {
        "hyq offline_share=1 on ../<script>": [3],
        "hyq offline_share=1 on =1+1": [0],
    }
    assert len(result.arms) == len(list(Path("out/runs").iterdir())) == 3  # The online arm runs once.
    assert len(list(Path("out").rglob("*.npz"))) == 2
    curve = result["hyq offline_share=0"].curve(at=[-1, 1000])
    np.testing.assert_equal(
        curve.value, [np.nan, result["hyq offline_share=0"].runs[0].metrics[-1]["return_mean"]]
    )
    page = Path("out/report.html").read_text()
    assert ("&lt;script&gt;" in page, "<script" in page, "http" in page.replace("http-equiv", "")) == (
        True,
        False,
        False,
    )
    assert [row["log"] for row in csv.DictReader(Path("out/comparison.csv").read_text().splitlines())] == [
        "",
        "../<script>",
        "'=1+1",
    ]
    with pytest.raises(InputError, match="env was"):
        hybridrl.compare(**request | {"env": lambda: MatchingEnv(noise=1)})


SCRIPT = """
import sys, gymnasium, hybridrl
sys.path.append("../modules")
from matching_task import MatchingEnv
class Mine(MatchingEnv):
    def reset(self, **kwargs):
        print("output from the simulator")
        return super().reset(**kwargs)
gymnasium.register("Mine-v0", "__main__:Mine")
open("starts", "a").write("x")
result = hybridrl.compare("Mine-v0", "log.npz", env_args={"flag_directory": "../flags"}, algo="hyq",
                          oracle="tabular", steps=60, seeds=2, jobs=2, out="out")
assert not result.failures
"""


def is_alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_script_without_a_main_guard_leaves_no_process_and_can_be_rerun(
    arguments, flag_directory, wait_until, signal_number
):
    Path("script.py").write_text("import signal; signal.signal(2, signal.default_int_handler)" + SCRIPT)
    (flag_directory / "block").touch()
    with subprocess.Popen([sys.executable, "script.py"], start_new_session=True) as script:
        try:
            wait_until(lambda: len(list(flag_directory.glob("*.pid"))) == 2 or script.poll() is not None)
            with pytest.raises(InputError, match="Another process"):
                hybridrl.compare(**arguments)
        finally:
            os.killpg(script.pid, signal_number)
        if signal_number == signal.SIGINT:  # A run may finish its step before it saves.
            (flag_directory / "block").unlink()
    wait_until(lambda: not any(is_alive(file.stem) for file in flag_directory.glob("*.pid")))
    assert Path("starts").read_text() == "x"
    if signal_number == signal.SIGKILL:
        (flag_directory / "block").unlink()
        subprocess.run([sys.executable, "script.py"], check=True, capture_output=True)
        assert len(get_summary_mtimes()) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"algo": "hyq,hyk"}, "Unknown algorithm 'hyk'"),
        ({"algo": []}, "Unknown algorithm"),
        ({"settings": {"test_episode": 1}}, "Did you mean 'test_episodes'"),
        ({"settings": {"seed": 1}}, "--seeds"),
        ({"settings": {"cql.discount": 1}}, "not in algo"),
        ({"settings": {"hyk.discount": 1}}, "names no algorithm"),
        ({"settings": {"hyq.nonsense": 1}}, "hyq: Unknown setting 'nonsense'"),
        ({"settings": {"preset": "nonsense"}}, "has the preset 'nonsense'"),
        ({"vary": {"offline_share": [0.5, 2]}}, "hyq offline_share=2: Bad setting"),
        ({"vary": {"offline_share": [1, 1.0]}}, "must all differ"),
        ({"vary": {"offline_share": 1}}, "a list of values"),
        ({"vary": {"steps": range(99), "check_every": range(99)}}, "limit of 200"),
        ({"vary": {"steps": range(10**12)}}, "limit of 200"),
        ({"seeds": 0}, "--seeds"),
        ({"seeds": 10**12}, "--seeds"),
        ({"seeds": [1, 1]}, "--seeds"),
        ({"baseline": "matching_task:absent"}, "absent"),
        ({"target_success_rate": 2}, "target_success_rate=2"),
        ({"jobs": 0}, "--jobs"),
        ({"expert": "matching_task:act_correctly"}, "takes an expert"),
        ({"data": "missing.csv"}, "missing.csv"),
        ({"data": {"a": "log.npz", "b": "missing.csv"}}, "missing.csv"),
        ({"env": gym.make("FrozenLake-v1")}, "not an object"),
        ({"reward": functools.partial(lambda *_: 0, threading.Lock())}, "`reward` cannot be sent"),
        ({"ray": "local"}, "HOST:PORT"),
        ({"ray": ""}, "HOST:PORT"),
        ({"out": "."}, "holds no comparison"),
    ],
)
def test_bad_input_is_rejected_before_anything_is_written(arguments, change, message):
    with pytest.raises(InputError, match=message):
        hybridrl.compare(**arguments | change)
    assert [file.name for file in Path().iterdir()] == ["log.npz"]


def test_unfinished_runs_with_other_settings_are_moved_to_abandoned(tmp_path):
    directory = ComparisonDirectory(tmp_path)
    request = ArmRequest({}, None, None, {"steps": 1}, {})
    directory.register_arms({"arm": request})
    directory.get_run_path("arm", 0).mkdir()
    directory.register_arms({"arm": request})
    assert directory.get_run_path("arm", 0).exists()
    directory.register_arms({"arm": request._replace(settings={"steps": 2})})
    assert (directory.get_run_path("arm", 0).exists(), (tmp_path / "abandoned/arm.1/seed-0").exists()) == (
        False,
        True,
    )


@pytest.mark.parametrize(
    ("stored", "requested", "message"),
    [
        ({}, {"history": 1}, None),
        ({"history": 1}, {}, None),
        ({}, {"history": 4}, "history was 1 and is now 4"),
        ({"history": 4}, {}, "history was 4 and is now 1"),
        ({"removed": 0.5}, {}, "removed was 0.5 and is now None"),
    ],
)
def test_a_setting_that_one_side_lacks_matches_only_its_default(tmp_path, stored, requested, message):
    directory, request = ComparisonDirectory(tmp_path), ArmRequest({}, None, None, stored, {"history": 1})
    directory.register_arms({"arm": request})
    directory.get_run_path("arm", 0).mkdir()
    (directory.get_run_path("arm", 0) / "summary.json").touch()
    with pytest.raises(InputError, match=message) if message else contextlib.nullcontext():
        directory.register_arms({"arm": request._replace(settings=requested)})
    assert directory.read_finished_arms()[0]["settings"] == (stored if message else requested)


@pytest.mark.slow
def test_a_released_comparison_is_reused_only_for_the_same_arguments(tmp_path, in_process):
    out = shutil.copytree(RELEASED, tmp_path / "out")
    for change in ({"baseline": "random"}, {"settings": {"test_episodes": 50}}, {"settings": {"bonus": 1}}):
        with pytest.raises(InputError, match="with other arguments"):
            hybridrl.compare(**RELEASED_ARGUMENTS | change, seeds=1, out=out)
    result = hybridrl.compare(**RELEASED_ARGUMENTS, seeds=2, out=out)
    released = json.loads((RELEASED / "runs/hyq/seed-0/summary.json").read_text())
    total_steps = released["online_steps"] + released["evaluation_steps"]
    assert result["hyq"].runs[0].summary == released | {"total_steps": total_steps}
    assert (len(result["hyq"].returns), "before 0.5.0" in result.problems[0]) == (2, True)


@pytest.mark.slow
def test_the_baseline_success_cost_and_total_steps_are_in_every_output(arguments, in_process, capsys):
    line = (
        "compare --env matching_task:CostEnv --data log.npz --algo hyq --oracle tabular --steps 60 --seeds 2"
    )
    flags = (
        "--baseline matching_task:act_incorrectly --target-success-rate 0.5 --total-steps 900 --max-envs 2"
    )
    assert main([*line.split(), *flags.split(), "--out", "out"]) == 0
    stored = json.loads(Path("out/comparison.json").read_text())
    (arm,) = stored["arms"]
    assert [arm[f"{name}_iqm"] for name in ("success", "cost", "violation")] == [1, 0, 0]
    assert [stored["baseline"][f"{name}_iqm"] for name in ("success", "cost", "violation")] == [0, 6, 1]
    assert arm["difference_iqm"] == pytest.approx(3)  # Paired seeds cancel the reward noise.
    assert (arm["reached"], arm["settings"]["max_envs"]) == (2, 2)

    rows = list(csv.DictReader(Path("out/comparison.csv").read_text().splitlines()))
    for row in rows:
        assert int(row["online_steps"]) + int(row["evaluation_steps"]) == int(row["total_steps"]) <= 900
        assert (row["verdict"], float(row["success_ci_high"])) == ("better", 1)
        assert 0.5 <= float(row["success_ci_low"]) < 1
    assert arm["total_steps_to_target"] == np.median([int(row["total_steps"]) for row in rows])

    text, page = capsys.readouterr().out, Path("out/report.html").read_text()
    rows = {" ".join(row.split()) for row in text.splitlines()}
    assert {"hyq 3 2 of 2", "hyq 100% 0 0%", "Baseline 0% 6 100%"} <= rows
    for label in ("Total steps", "Success rate", "Cost", "Violation rate", "could have missed a failure"):
        assert (label in text, label in page) == (True, True)


def find_files_containing(text):
    files = [file for file in Path("out").rglob("*") if file.is_file()]
    assert len(files) > 5
    return [file for file in files if text.encode() in file.read_bytes()]


@pytest.mark.slow
def test_a_credential_reaches_the_workers_but_no_file(arguments):
    arguments |= {"env": "matching_task:AuthenticatedEnv", "seeds": 1}
    result = hybridrl.compare(**arguments | {"env_args": {"api_key": "FAKE-KEY-expired"}})
    assert "rejected <redacted>" in result.failures["hyq, seed 0"]
    assert find_files_containing("FAKE-KEY") == []
    assert hybridrl.compare(**arguments | {"env_args": {"api_key": "FAKE-KEY-12345"}}).failures == {}
    assert find_files_containing("FAKE-KEY") == []

    arm_file, mtimes = Path("out/runs/hyq/arm.json"), get_summary_mtimes()  # Releases stored the key here.
    arm_file.write_text(arm_file.read_text().replace("<redacted>", "FAKE-KEY-12345"))
    assert find_files_containing("FAKE-KEY") == [arm_file]
    hybridrl.compare(**arguments | {"env_args": {"api_key": "FAKE-KEY-rotated"}})
    assert (find_files_containing("FAKE-KEY"), get_summary_mtimes()) == ([], mtimes)


@pytest.mark.slow
@pytest.mark.parametrize("factory_kind", ["lambda", "partial"])
def test_a_credential_bound_to_a_factory_reaches_no_file(arguments, in_process, factory_kind):
    from matching_task import AuthenticatedEnv

    factories = {
        "lambda": lambda: AuthenticatedEnv("FAKE-KEY-in-lambda"),
        "partial": functools.partial(AuthenticatedEnv, "FAKE-KEY-in-partial"),
    }
    assert (
        hybridrl.compare(
            **arguments | {"env": factories[factory_kind], "env_args": None, "seeds": 1}
        ).failures
        == {}
    )
    assert find_files_containing("FAKE-KEY") == []


def test_a_tilde_means_the_home_directory(arguments, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd().parent))
    with pytest.raises(InputError, match="holds no comparison"):
        hybridrl.compare(**arguments | {"out": "~/project"})
    with pytest.raises(InputError, match="never overwritten"):
        hybridrl.reproduce("regret", "~/project")


def test_a_directory_of_a_later_release_is_rejected(arguments):
    Path("out").mkdir()
    Path("out/comparison.json").write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="Upgrade"):
        hybridrl.compare(**arguments)
