import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from ray_cluster import ray_cluster  # noqa: F401

import hybridrl
from hybridrl.core.ray_cluster import connect_to_cluster, find_local_modules


def get_outcomes(comparison):
    def remove_times(record):
        return {key: value for key, value in record.items() if "seconds" not in key}

    def get_weights(run):
        return {
            name: array.tolist() for name, array in hybridrl.load_policy(run.folder).model.export()[1].items()
        }

    return {
        (arm.name, run.seed): (
            remove_times(run.summary),
            list(map(remove_times, run.metrics)),
            get_weights(run),
        )
        for arm in comparison.arms.values()
        for run in arm.runs
    }


@pytest.mark.slow
def test_a_comparison_survives_the_loss_of_a_node(
    arguments,
    flag_directory,
    ray_cluster,  # noqa: F811
    wait_until,
    in_process,
):
    hybridrl.train(arguments["env"], "log.npz", oracle="tabular", steps=0, out="teacher")
    arguments |= {"algo": "hyq,dagger", "expert": "teacher", "baseline": "teacher", "seeds": 2}
    head, worker_node = ray_cluster.add_node(), ray_cluster.add_node()

    def read_worker_locations():
        return [text.splitlines() for file in flag_directory.glob("*.pid") if (text := file.read_text())]

    def kill_midway():
        try:
            wait_until(
                lambda: (
                    {Path(directory) for directory, _ in read_worker_locations()}
                    == {head.directory, worker_node.directory}
                )
            )
            hosts = ray_cluster.get_listening_hosts()
            worker_node.kill()
            return hosts
        finally:
            (flag_directory / "block").unlink()

    (flag_directory / "block").touch()  # A run blocks on each node until one node is killed.
    with ThreadPoolExecutor() as thread:
        killing = thread.submit(kill_midway)
        remote = hybridrl.compare(**arguments, ray=ray_cluster.address)
        assert killing.result() == {"127.0.0.1"}
    assert remote.failures == {}
    assert all(Path(module).is_relative_to(directory) for directory, module in read_worker_locations())
    assert get_outcomes(remote) == get_outcomes(hybridrl.compare(**arguments | {"out": "local"}, jobs=1))
    returned = remote["dagger"].runs[0].folder  # It finds its log and its expert on this machine.
    assert hybridrl.resume(returned, arguments["env"], steps=120).summary["online_steps"] > 60


@pytest.mark.slow
def test_an_address_with_no_cluster_is_rejected(ray_cluster):  # noqa: F811
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))  # Bound, but not listening.
        address = f"127.0.0.1:{bound_socket.getsockname()[1]}"
        with (
            pytest.raises(hybridrl.InputError, match="Cannot use the Ray cluster"),
            connect_to_cluster(address),
        ):
            pass


def test_only_modules_from_outside_the_installation_are_sent(arguments):
    names = {Path(path).name for path in find_local_modules()}
    assert ("matching_task.py" in names, names & {"numpy", "json", "os.py", "__main__.py"}) == (True, set())
