import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import faults
import gymnasium as gym
import numpy as np
import pytest
import safetensors.numpy
from faults import FaultInjector
from sklearn.linear_model import Ridge
from stopping import compute_run_fingerprint, interrupt_after_snapshots
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import hybridrl

pytestmark = pytest.mark.slow

COMMON_SETTINGS = {"steps": 900, "test_episodes": 5, "check_episodes": 5, "check_every": 200}
SHORT_RUN = COMMON_SETTINGS | {"offline_updates": 256}
SHORT_EPISODES = {"max_episode_steps": 40}


@pytest.fixture(autouse=True)
def clear_fault():
    FaultInjector.schedule_fault()


@pytest.fixture(scope="module")
def dataset():
    return hybridrl.collect("CartPole-v1", steps=400)


@pytest.fixture(scope="module")
def uninterrupted(dataset, tmp_path_factory):
    FaultInjector.schedule_fault()
    return hybridrl.train(
        faults.make_faulty_cartpole, dataset, out=tmp_path_factory.mktemp("uninterrupted"), settings=SHORT_RUN
    )


def train_until_fault(
    out,
    fault_step,
    env=faults.make_faulty_cartpole,
    data=None,
    fault=faults.raise_interrupt,
    error=KeyboardInterrupt,
    **settings,
):
    FaultInjector.schedule_fault(fault_step, fault)
    with pytest.raises(error) as raised:
        hybridrl.train(env, data, out=out, settings=SHORT_RUN | settings)
    FaultInjector.schedule_fault()
    return str(raised.value)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (faults.make_faulty_cartpole, {}),
        (
            faults.make_faulty_cartpole,
            {"priority_exponent": 0.6, "replay_size": 150, "checkpoint_seconds": 0},
        ),
        (faults.make_faulty_cartpole, {"final_offline_share": 0.1, "evaluation_steps": 900}),
        (
            faults.make_stacked_dot_env,
            {"replay_size": 700, "hidden": [8], "offline_updates": 32, "checkpoint_seconds": 0},
        ),
    ],
    ids=["default", "prioritized-ring-buffer", "schedule-and-step-limit", "frame-stacks"],
)
def test_a_run_interrupted_at_any_step_resumes_bit_for_bit(env, settings, tmp_path):
    dataset = hybridrl.collect(env, steps=300)
    FaultInjector.schedule_fault()
    uninterrupted = hybridrl.train(
        env, dataset, out=tmp_path / "uninterrupted", settings=SHORT_RUN | settings
    )
    step_count = FaultInjector.step_count
    assert step_count == uninterrupted.summary["online_steps"] + uninterrupted.summary["evaluation_steps"]
    for fault_step in (
        np.linspace(110, step_count - 1, 4).astype(int).tolist()
    ):  # In training and in both evaluations.
        train_until_fault(tmp_path / str(fault_step), fault_step, env, dataset, **settings)
        assert compute_run_fingerprint(
            hybridrl.resume(tmp_path / str(fault_step), env)
        ) == compute_run_fingerprint(uninterrupted)


def test_a_run_can_be_interrupted_repeatedly(dataset, uninterrupted, tmp_path):
    train_until_fault(tmp_path / "interrupted", 300, data=dataset)
    for _ in range(2):
        FaultInjector.schedule_fault(500, faults.raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            hybridrl.resume(tmp_path / "interrupted", faults.make_faulty_cartpole)
    FaultInjector.schedule_fault()
    resumed = hybridrl.resume(tmp_path / "interrupted", faults.make_faulty_cartpole)
    assert compute_run_fingerprint(resumed) == compute_run_fingerprint(uninterrupted)
    assert resumed.summary["repeated_steps"] > 0
    assert not (tmp_path / "interrupted" / "stopped.json").exists()


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("CartPole-v1", {}),  # A native vector environment.
        ("CartPole-v1", {"steps": 0, "offline_updates": 32, "episode_limit": 40}),
        ("Pendulum-v1", {"offline_updates": 64, "episode_limit": 30}),
        (gym.make("Acrobot-v1", max_episode_steps=50), {}),
        ("CartPole-v1", {"horizon": 5, "oracle": Ridge(alpha=3), "episodes": 16, "steps": 500}),
    ],
    ids=["vector", "offline", "continuous", "singleton", "regressor"],
)
def test_every_kind_of_environment_is_restored(env, settings, tmp_path, monkeypatch):
    settings = (COMMON_SETTINGS if "oracle" in settings else SHORT_RUN) | settings
    dataset = hybridrl.collect(env, steps=300)
    uninterrupted = hybridrl.train(env, dataset, out=tmp_path / "uninterrupted", settings=settings)
    interrupt_after_snapshots(monkeypatch, 7)
    with pytest.raises(KeyboardInterrupt):
        hybridrl.train(env, dataset, out=tmp_path / "interrupted", settings=settings)
    resumed = hybridrl.resume(tmp_path / "interrupted", None if isinstance(env, str) else env)
    if "oracle" in settings:  # The policy file holds a zip archive, with times in it.
        assert compute_run_fingerprint(resumed)[:2] == compute_run_fingerprint(uninterrupted)[:2]
    else:
        assert compute_run_fingerprint(resumed) == compute_run_fingerprint(uninterrupted)


def test_only_episodes_that_cannot_be_restored_restart(dataset, tmp_path):
    def make_env():
        return faults.IgnoreSeed(faults.make_faulty_cartpole())

    train_until_fault(tmp_path, 700, make_env, dataset)
    saved_step = json.loads((tmp_path / "stopped.json").read_text())["online_steps"]
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    run = hybridrl.resume(tmp_path, make_env)
    summary = run.summary
    assert f"in progress at step {saved_step:,} could not be restored" in summary["problems"][-1]
    new_steps = (
        summary["online_steps"] - saved_step + summary["evaluation_steps"] - rows[-1]["evaluation_steps"]
    )
    assert FaultInjector.step_count == new_steps + 3  # The timing probe. No action was replayed.
    # The interrupted step is counted for all 8 instances, also those that it did not reach.
    assert 0 <= summary["total_steps"] - (700 + FaultInjector.step_count) < 8
    assert run.metrics[-1]["updates"] == 256 + 896  # Neither the offline updates nor the warm-up is repeated.


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (faults.raise_error, "the simulator broke .*faults.py"),
        (faults.return_nan_reward, "reward that is NaN"),
    ],
)
def test_a_failing_environment_leaves_a_checkpoint_and_its_cause(
    fault, cause, dataset, uninterrupted, tmp_path
):
    FaultInjector.schedule_fault(600, fault)
    with pytest.raises(hybridrl.RunError, match=cause) as raised:
        hybridrl.train(faults.make_faulty_cartpole, dataset, out=tmp_path / "run", settings=SHORT_RUN)
    assert json.loads((tmp_path / "run" / "stopped.json").read_text())["reason"] == str(raised.value)
    assert compute_run_fingerprint(
        hybridrl.resume(tmp_path / "run", faults.make_faulty_cartpole)
    ) == compute_run_fingerprint(uninterrupted)


def test_a_recurring_failure_is_avoided_with_new_seeds(tmp_path):
    class FailOnOneSeed(gym.Wrapper):
        seeds, failing_seed = [], None

        def reset(self, *, seed=None, options=None):
            FailOnOneSeed.seeds.append(seed)
            if FailOnOneSeed.failing_seed is None and len(FailOnOneSeed.seeds) == 30:
                FailOnOneSeed.failing_seed = seed
            if seed == FailOnOneSeed.failing_seed:
                raise ValueError("a bad level")
            return super().reset(seed=seed)

    def make_env():
        return FailOnOneSeed(faults.make_faulty_cartpole())

    with pytest.raises(hybridrl.RunError, match="a bad level"):
        hybridrl.train(make_env, out=tmp_path, settings=SHORT_RUN)
    with pytest.raises(hybridrl.RunError, match="a bad level"):
        hybridrl.resume(tmp_path, make_env)
    assert hybridrl.resume(tmp_path, make_env).summary["online_steps"] > 890


@pytest.mark.parametrize(("learning_rate", "priority_exponent"), [(1e30, 0), (1000, 0.6)])
def test_a_diverged_run_resumes_from_its_best_weights_with_another_learning_rate(
    learning_rate, priority_exponent, dataset, tmp_path
):
    hybridrl.train(
        faults.make_faulty_cartpole,
        dataset,
        out=tmp_path,
        settings=SHORT_RUN | {"priority_exponent": priority_exponent},
    )
    with pytest.raises(hybridrl.RunError, match="diverged"):
        hybridrl.resume(
            tmp_path, faults.make_faulty_cartpole, steps=2000, settings={"learning_rate": learning_rate}
        )
    hybridrl.load_policy(tmp_path).act(np.zeros(4))
    run = hybridrl.resume(tmp_path, faults.make_faulty_cartpole, settings={"learning_rate": 1e-3})
    assert (run.summary["online_steps"] > 1990, run.summary["return_mean"]) == (True, 40)


def test_a_full_disk_keeps_the_previous_checkpoint(dataset, tmp_path, monkeypatch):
    settings = SHORT_RUN | {"checkpoint_seconds": 0}
    uninterrupted = hybridrl.train(
        faults.make_faulty_cartpole, dataset, out=tmp_path / "uninterrupted", settings=settings
    )
    write, save_indices = safetensors.numpy.save_file, iter(range(10**9))

    def save_until_disk_full(arrays, path, *arguments):
        if next(save_indices) > 31:
            raise safetensors.SafetensorError("Error while serializing: I/O error: No space left on device")
        write(arrays, path, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(safetensors.numpy, "save_file", save_until_disk_full)
        with pytest.raises(hybridrl.RunError, match="No space left on device"):
            hybridrl.train(faults.make_faulty_cartpole, dataset, out=tmp_path / "run", settings=settings)
    assert not list((tmp_path / "run").rglob("*.partial"))
    FaultInjector.schedule_fault()
    assert compute_run_fingerprint(
        hybridrl.resume(tmp_path / "run", faults.make_faulty_cartpole)
    ) == compute_run_fingerprint(uninterrupted)
    assert (
        FaultInjector.step_count
        < uninterrupted.summary["online_steps"] + uninterrupted.summary["evaluation_steps"] - 100
    )


@pytest.mark.parametrize(
    ("signal_number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_the_command_locks_its_directory_and_resumes_after_a_signal(signal_number, status, tmp_path):
    settings = SHORT_RUN | {"checkpoint_seconds": 0.05, "workers": 0, "steps": 600}
    uninterrupted = hybridrl.train(
        "faults:SlowEnv", env_args={"seconds": 0}, out=tmp_path / "uninterrupted", settings=settings
    )
    command = [
        sys.executable,
        "-m",
        "hybridrl",
        "train",
        "--env",
        "faults:SlowEnv",
        "--env-arg",
        "seconds=0.005",
    ]
    command += ["--out", tmp_path / "run", *(f"--set={name}={value}" for name, value in settings.items())]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A child would inherit a shell's SIG_IGN.
    with subprocess.Popen(
        command,
        cwd=Path(faults.__file__).parent,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        while (
            max((file.name for file in tmp_path.glob("run/checkpoint/replay-*")), default="")
            < "replay-000003"
        ):
            assert process.poll() is None
            time.sleep(0.005)
        with pytest.raises(hybridrl.InputError, match="Another process"):
            hybridrl.resume(tmp_path / "run", "faults:SlowEnv")
        process.send_signal(signal_number)
        stderr = process.stderr.read()
    assert (process.returncode, "--env faults:SlowEnv" in stderr) == (status, signal_number != signal.SIGKILL)
    resumed = hybridrl.resume(tmp_path / "run", "faults:SlowEnv", env_args={"seconds": 0})
    assert "arguments are {'seconds': 0}" in resumed.summary["problems"].pop()
    assert resumed.policy.origin["env_args"] == {"seconds": 0}
    assert compute_run_fingerprint(resumed) == compute_run_fingerprint(uninterrupted)


def test_a_run_killed_before_its_first_checkpoint_restarts(dataset, uninterrupted, tmp_path):
    train_until_fault(tmp_path / "run", 500, data=dataset)
    for file in ("checkpoint/state.safetensors", "stopped.json"):
        (tmp_path / "run" / file).unlink()
    with (tmp_path / "run" / "metrics.jsonl").open("a") as file:
        file.write('{"online_st')
    assert compute_run_fingerprint(
        hybridrl.resume(tmp_path / "run", faults.make_faulty_cartpole)
    ) == compute_run_fingerprint(uninterrupted)


def test_a_finished_run_is_extended_only_on_request(dataset, tmp_path):
    first = hybridrl.train(
        "CartPole-v1",
        dataset,
        env_args=SHORT_EPISODES,
        out=tmp_path,
        settings=SHORT_RUN | {"final_offline_share": 0.1},
    )
    assert hybridrl.resume(tmp_path).summary == hybridrl.resume(first, steps=900).summary == first.summary
    with pytest.raises(hybridrl.InputError, match="already taken"):
        hybridrl.resume(tmp_path, steps=100)
    extended = hybridrl.resume(tmp_path, steps=2000)
    assert extended.metrics[: len(first.metrics)] == first.metrics
    assert 1990 < extended.summary["online_steps"] <= 2000
    assert extended.summary["seconds"] > first.summary["seconds"]
    assert [row["offline_share"] for row in extended.metrics[len(first.metrics) :]] == pytest.approx(
        [0.1] * (len(extended.metrics) - len(first.metrics)), abs=0.005
    )
    assert (
        json.loads((tmp_path / "summary.json").read_text())["online_steps"]
        == extended.summary["online_steps"]
    )
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("return_mean")
    assert [(event.step, event.value) for event in events] == [
        (row["online_steps"], pytest.approx(row["return_mean"])) for row in extended.metrics
    ]


def test_a_run_that_met_its_target_resumes_with_another_target_or_more_steps(dataset, tmp_path):
    first = hybridrl.train(
        faults.make_faulty_cartpole, dataset, out=tmp_path, target_return=5, settings=SHORT_RUN
    )
    assert (first.summary["reached_target"], first.summary["online_steps"]) == (True, 0)
    higher = hybridrl.resume(tmp_path, faults.make_faulty_cartpole, target_return=41)
    assert (higher.summary["reached_target"], higher.summary["online_steps"] > 890) == (False, True)
    assert hybridrl.resume(tmp_path, faults.make_faulty_cartpole, target_return=6).summary["reached_target"]
    assert hybridrl.resume(tmp_path, faults.make_faulty_cartpole, steps=1200).summary["online_steps"] > 1190


def test_a_run_that_timed_out_resumes_with_more_max_seconds(dataset, tmp_path):
    def on_check(metrics, policy):
        return {"first_action": policy.act(np.zeros(4))}

    first = hybridrl.train(
        "CartPole-v1",
        dataset,
        env_args=SHORT_EPISODES,
        out=tmp_path,
        settings=SHORT_RUN | {"max_seconds": 1e-9},
    )
    assert (first.summary["online_steps"], first.summary["episodes"]) == (0, 5)
    extended = hybridrl.resume(tmp_path, settings={"max_seconds": 1e9}, on_check=on_check)
    assert extended.summary["online_steps"] > 890
    assert extended.metrics[-1]["first_action"] in (0, 1)


def test_a_changed_dataset_is_rejected_and_a_moved_one_is_accepted(dataset, tmp_path):
    dataset.save(file := tmp_path / "dataset.csv")
    train_until_fault(tmp_path / "run", 400, data=file)
    assert not (tmp_path / "run" / "inputs.safetensors").exists()
    before = (tmp_path / "run" / "run.json").read_bytes()
    moved_path = file.rename(tmp_path / "moved.csv")
    with pytest.raises(hybridrl.InputError, match=r"dataset\.csv' is gone"):
        hybridrl.resume(tmp_path / "run", faults.make_faulty_cartpole)
    hybridrl.collect("CartPole-v1", steps=400, seed=1, out=file)
    with pytest.raises(hybridrl.InputError, match="log has changed"):
        hybridrl.resume(tmp_path / "run", faults.make_faulty_cartpole)
    assert (tmp_path / "run" / "run.json").read_bytes() == before
    hybridrl.resume(tmp_path / "run", faults.make_faulty_cartpole, data=moved_path)
    assert (
        hybridrl.resume(tmp_path / "run", faults.make_faulty_cartpole, steps=1000).summary["online_steps"]
        > 990
    )


def test_a_dataset_that_was_not_copied_must_be_given_again(dataset, tmp_path):
    train_until_fault(tmp_path, 400, data=dataset, copy_log=False)
    with pytest.raises(hybridrl.InputError, match="Give the log again"):
        hybridrl.resume(tmp_path, faults.make_faulty_cartpole)
    assert hybridrl.resume(tmp_path, faults.make_faulty_cartpole, data=dataset).summary["online_steps"] > 890


def test_resume_rejects_incompatible_arguments(dataset, tmp_path):
    def reward(observation, action, next_observation):
        return 1.0

    FaultInjector.schedule_fault(400, faults.raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        hybridrl.train(faults.make_faulty_cartpole, dataset, out=tmp_path, reward=reward, settings=SHORT_RUN)
    for arguments, cause in [
        ({}, f"name one with --env. It was faults:{faults.make_faulty_cartpole.__name__}"),
        ({"env": "Acrobot-v1"}, "differs in its spaces"),
        ({"env": "CartPole-v1"}, "differs in its time limit"),
        ({"env": faults.make_faulty_cartpole}, "Name it again with --reward"),
        (
            {"env": faults.make_faulty_cartpole, "reward": reward, "settings": {"hidden": [8]}},
            "'hidden' cannot change",
        ),
        (
            {"env": faults.make_faulty_cartpole, "reward": reward, "settings": {"lerning_rate": 1}},
            "Unknown setting",
        ),
    ]:
        with pytest.raises(hybridrl.InputError, match=cause):
            hybridrl.resume(tmp_path, **arguments)
    with pytest.raises(hybridrl.InputError, match="go on with: hybridrl resume"):
        hybridrl.train(faults.make_faulty_cartpole, out=tmp_path)
    with pytest.raises(hybridrl.InputError, match="not a run directory"):
        hybridrl.resume(tmp_path / "nothing")
    assert not (tmp_path / "nothing").exists()


def test_a_run_whose_checkpoint_was_deleted_is_not_modified(dataset, tmp_path):
    run = hybridrl.train("CartPole-v1", dataset, env_args=SHORT_EPISODES, out=tmp_path, settings=SHORT_RUN)
    shutil.rmtree(tmp_path / "checkpoint")
    for continue_run in (lambda: hybridrl.resume(run, steps=2000), lambda: hybridrl.retrain(run, dataset)):
        with pytest.raises(hybridrl.InputError, match="has been deleted"):
            continue_run()
    assert compute_run_fingerprint(hybridrl.resume(run)) == compute_run_fingerprint(run)


def test_a_damaged_checkpoint_is_named(dataset, tmp_path):
    train_until_fault(tmp_path, 500, data=dataset)
    (segment,) = tmp_path.glob("checkpoint/replay-*")
    segment.write_bytes(segment.read_bytes()[:-10])
    with pytest.raises(hybridrl.InputError, match=f"{segment.name}' is missing or damaged"):
        hybridrl.resume(tmp_path, faults.make_faulty_cartpole)
