"""A real Ray cluster that stays on loopback. Import the fixture `ray_cluster` into a test's module.

Even with the dashboard and usage reporting off, `ray start` runs an API server that probes
three cloud-metadata addresses and then reports to Ray's server that reporting is off. So each node is this
file run as a script, which starts only what tasks need: the GCS, a raylet and its runtime-environment agent.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

LOOPBACK = "127.0.0.1"
ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name: take loopback as this machine's address, and aim no socket at 8.8.8.8 to find one.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "disabled",  # So that no token is written to the home directory.
}
_SYSTEM_CONFIG = {
    "enable_metrics_collection": False,
    "enable_worker_prestart": False,
    "memory_monitor_refresh_ms": 0,
    # A killed node refuses each check at once, whereas one that is only busy has 100 s to answer.
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 300,
    "health_check_timeout_ms": 20_000,
    "health_check_failure_threshold": 5,
}

_NO_DASHBOARD_AGENT = (  # The raylet takes the last of each flag.
    "--dashboard_agent_command=sh -c cat",  # The raylet requires a process that outlives it.
    "--dashboard_agent_listen_port=-1",
    "--metrics-agent-port=-1",
    "--metrics_export_port=-1",
)


class Node:
    """A node with its own working and temporary directory. It exits when the test process does."""

    def __init__(self, directory, cpus, address):
        self.directory = directory
        directory.mkdir()
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, str(cpus), address],
            cwd=directory,
            env=inherited | ENVIRONMENT | {"TMPDIR": str(directory)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )

    def wait_until_ready(self):
        self.address, self.id = json.loads(self._process.stdout.readline())

    def get_processes(self):
        from ray._private.utils import psutil  # Ray vendors psutil.

        root = psutil.Process(self._process.pid)
        return [root, *root.children(recursive=True)]

    def kill(self):
        """Kill all of the node's processes at once, without a graceful shutdown."""
        if self._process.poll() is None:
            for process in self.get_processes():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGKILL)
        self._process.communicate()


class Cluster:
    def __init__(self, directory):
        self._directory = directory
        self.nodes = []

    @property
    def address(self):
        return self.nodes[0].address

    def add_node(self, cpus=1):
        """Start a node. The first one is the head."""
        node = Node(self._directory / str(len(self.nodes)), cpus, self.address if self.nodes else "")
        self.nodes.append(node)
        node.wait_until_ready()
        return node

    def get_listening_hosts(self):
        """The hosts at which the cluster's processes accept connections."""
        processes = [process for node in self.nodes for process in node.get_processes()]
        sockets = [connection for process in processes for connection in process.net_connections()]
        return {
            connection.laddr.ip.removeprefix("::ffff:")
            for connection in sockets
            if connection.status == "LISTEN"
        }


@pytest.fixture
def ray_cluster(monkeypatch):
    """A cluster with no node yet. Import Ray only after this, since it reads its environment on import."""
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    from ray._private import ray_constants

    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", False)
    # Not pytest's directory, which is too deep for the paths of Unix sockets.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as directory:
        cluster = Cluster(Path(directory))
        try:
            yield cluster
        finally:
            for node in reversed(cluster.nodes):
                node.kill()


def _serve(cpus, address):
    from ray._private import node, parameter, resource_and_label_spec, services

    output = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    start_process = services.start_ray_process

    def start_without_dashboard_agent(command, *arguments, **options):
        if command[0] == services.RAYLET_EXECUTABLE:
            command = [*command, *_NO_DASHBOARD_AGENT]
        return start_process(command, *arguments, **options)

    # `patch` fails if a release of Ray has renamed one of these, so nothing starts unguarded.
    patch = pytest.MonkeyPatch().setattr
    patch(services, "start_ray_process", start_without_dashboard_agent)
    patch(node.Node, "start_api_server", lambda *_, **__: None)
    # Finding a TPU would lead Ray to ask Google's metadata server about it.
    spec = resource_and_label_spec.ResourceAndLabelSpec
    patch(spec, "_get_current_node_accelerator", staticmethod(lambda *_: (None, 0)))
    parameters = parameter.RayParams(
        gcs_address=address or None,
        node_ip_address=LOOPBACK,
        num_cpus=cpus,
        num_gpus=0,
        object_store_memory=100 * 2**20,
        min_worker_port=0,
        max_worker_port=0,
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        temp_dir=str(Path.cwd()),
        _system_config=None if address else _SYSTEM_CONFIG,
    )
    ray_node = node.Node(parameters, head=not address)
    print(json.dumps([ray_node.gcs_address, ray_node.node_id]), file=output, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _serve(int(sys.argv[1]), sys.argv[2])
