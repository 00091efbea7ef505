import json
import os
import threading

import faults
import gymnasium as gym
import pytest
from faults import FaultInjector
from ray_cluster import ray_cluster  # noqa: F401

import hybridrl
from hybridrl.envs.workers.pool import ProcessWorker
from hybridrl.runs.api import train
from hybridrl.runs.training import step_timing

pytestmark = pytest.mark.slow

SHORT_RUN = {"steps": 400, "test_episodes": 5, "check_episodes": 5}


def get_metrics(run):
    return [{key: row[key] for key in row if key != "seconds"} for row in run.metrics]


@pytest.fixture
def worker_processes(monkeypatch):
    """The worker processes that the test starts."""
    started, start = [], ProcessWorker.__init__

    def start_and_record(self, factory):
        start(self, factory)
        started.append(self.process)

    monkeypatch.setattr(ProcessWorker, "__init__", start_and_record)
    return started


@pytest.fixture
def slow_step_time(monkeypatch):
    def measure_slow_step_time(env_factory):
        return step_timing.measure_step_time(env_factory)._replace(seconds=0.1, is_blocking=True)

    monkeypatch.setattr(train, "measure_step_time", measure_slow_step_time)
    monkeypatch.setattr(step_timing, "_MAX_WORKERS", 2)


@pytest.mark.parametrize(
    "env", ["faults:SlowEnv", "Taxi-v4", lambda: gym.make("Pendulum-v1", max_episode_steps=9)]
)
def test_workers_change_no_result(env, worker_processes):
    local, remote = (hybridrl.train(env, workers=count, settings=SHORT_RUN) for count in (0, 2))
    assert get_metrics(local) == get_metrics(remote)
    assert [worker.returncode for worker in worker_processes] == [0, 0]


def test_workers_build_an_id_registered_only_in_the_parent():
    gym.register("OnlyHere-v0", lambda seconds: faults.SlowEnv(seconds), kwargs={"seconds": 0})
    assert hybridrl.train("OnlyHere-v0", workers=1, settings=SHORT_RUN).summary["online_steps"] == 400


def test_ray_hosts_workers_with_the_same_result(ray_cluster):  # noqa: F811
    ray_cluster.add_node()
    remote = hybridrl.train("faults:SlowEnv", workers=2, ray=ray_cluster.address, settings=SHORT_RUN)
    assert get_metrics(remote) == get_metrics(hybridrl.train("faults:SlowEnv", settings=SHORT_RUN))


def test_a_slow_simulator_gets_workers_and_a_fast_one_does_not(worker_processes, request):
    fast = hybridrl.train("faults:SlowEnv", settings=SHORT_RUN)
    assert not worker_processes
    request.getfixturevalue("slow_step_time")
    assert get_metrics(hybridrl.train("faults:SlowEnv", settings=SHORT_RUN)) == get_metrics(fast)
    assert len(worker_processes) == 2


def test_a_slow_simulator_that_workers_cannot_build_runs_locally(slow_step_time, caplog):
    lock, parent_pid = threading.Lock(), os.getpid()
    for env in (
        lambda: lock and faults.SlowEnv(),
        lambda: faults.SlowEnv() if os.getpid() == parent_pid else 1 / 0,
    ):
        assert hybridrl.train(env, settings=SHORT_RUN).summary["online_steps"] == 400
    assert caplog.text.count("cannot run in workers") == 2
    with pytest.raises(hybridrl.InputError, match="not one object"):
        hybridrl.train(faults.SlowEnv(), workers=2)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("hang", "hung in a worker: its step"), ("die", "worker died .*-9"), ("raise", "the simulator broke")],
)
def test_a_failure_in_a_worker_leaves_a_checkpoint(fault, cause, tmp_path, worker_processes, monkeypatch):
    monkeypatch.setattr("hybridrl.envs.workers.pool.CLOSING_SECONDS", 0.5)
    receive, call_indices = ProcessWorker.receive, iter(range(10**9))
    # The short timeout applies only after the worker's startup.
    monkeypatch.setattr(
        ProcessWorker, "receive", lambda self, timeout: receive(self, 3 if next(call_indices) else timeout)
    )
    with pytest.raises(hybridrl.RunError, match=cause):
        hybridrl.train(
            "faults:SlowEnv",
            env_args={"fault": fault, "fault_step": 45},
            workers=1,
            out=tmp_path,
            settings=SHORT_RUN,
        )
    assert worker_processes[0].returncode is not None
    assert json.loads((tmp_path / "stopped.json").read_text())["online_steps"] > 0
    assert (
        hybridrl.resume(tmp_path, "faults:SlowEnv", env_args={"fault_step": None}, workers=0).summary[
            "online_steps"
        ]
        == 400
    )


@pytest.mark.parametrize("step_limit", [0, 30, 600, 4000])
@pytest.mark.parametrize("target", [None, 30])
def test_evaluation_steps_is_never_exceeded(step_limit, target):
    dataset = hybridrl.collect(faults.make_faulty_cartpole, steps=300)
    FaultInjector.schedule_fault()
    summary = hybridrl.train(
        faults.make_faulty_cartpole, dataset, steps=600, evaluation_steps=step_limit, target_return=target
    ).summary
    assert FaultInjector.step_count - summary["online_steps"] == summary["evaluation_steps"] <= step_limit
    assert summary["episodes"] >= 0.35 * step_limit // 40
    assert (summary["return_mean"] is None) == any("untested" in problem for problem in summary["problems"])
    assert summary["reached_target"] == bool(target and step_limit == 4000)


def test_evaluation_steps_limits_a_vector_environment_and_evaluations_span_the_run():
    run = hybridrl.train("CartPole-v1", steps=4000, evaluation_steps=8000)
    assert run.summary["evaluation_steps"] <= 8000
    assert run.summary["episodes"] >= 6
    assert any(1500 < row["online_steps"] < 3900 for row in run.metrics)


def test_evaluation_does_not_depend_on_the_step_time(request):
    fast = hybridrl.train(faults.make_faulty_cartpole, steps=600, workers=0)
    request.getfixturevalue("slow_step_time")
    slow = hybridrl.train(faults.make_faulty_cartpole, steps=600, workers=0)
    assert get_metrics(slow) == get_metrics(fast)
    assert slow.summary["total_steps"] == fast.summary["total_steps"]


def test_verification_share_limits_the_evaluation_steps():
    summary = hybridrl.train(
        faults.make_faulty_cartpole, steps=6000, settings={"verification_share": 0.25}
    ).summary
    assert 0.15 < summary["evaluation_steps"] / summary["online_steps"] <= 0.27
    assert summary["episodes"] == 15


def test_a_target_stops_training_early_within_total_steps():
    run = hybridrl.train(
        faults.make_faulty_cartpole, steps=4000, total_steps=12_000, target_return=30, max_envs=4
    )
    assert run.summary["reached_target"] and run.summary["online_steps"] < 4000
    assert run.summary["total_steps"] == run.metrics[-1]["total_steps"] <= 12_000  # No second test follows.
