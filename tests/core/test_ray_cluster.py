"""`--ray auto`, with a mock of Ray. The real one would search this machine for a cluster."""

import os
import signal
import socket
import sys
from unittest import mock

import pytest

from hybridrl import InputError
from hybridrl.core.ray_cluster import connect_to_cluster


@pytest.fixture
def ray(monkeypatch):
    ray = mock.Mock(**{"is_initialized.return_value": False})
    ray.exceptions.RayError = type("RayError", (Exception,), {})
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.setattr(
        "os.environ", {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    )
    return ray


def test_auto_connects_to_the_local_cluster_and_disconnects_even_after_a_failure(ray):
    original_handler = signal.getsignal(signal.SIGTERM)
    ray.init.side_effect = lambda *_, **__: signal.signal(signal.SIGTERM, lambda *_: None)
    with pytest.raises(ZeroDivisionError), connect_to_cluster("auto") as cluster:
        assert (cluster, ray.init.call_args.args, ray.shutdown.called) == (ray, ("auto",), False)
        assert (
            signal.getsignal(signal.SIGTERM) == original_handler
        )  # Otherwise SIGTERM would not save a checkpoint.
        raise ZeroDivisionError
    ray.shutdown.assert_called_once()


def test_auto_with_no_cluster_raises_input_error(ray):
    ray.init.side_effect = ConnectionError("Could not find any running Ray instance.")
    with pytest.raises(InputError, match="at 'auto': Could not find"), connect_to_cluster("auto"):
        pass


def test_auto_uses_an_open_connection_and_leaves_it_open(ray, monkeypatch):
    ray.is_initialized.return_value = True
    monkeypatch.setenv("RAY_ADDRESS", "local")
    with connect_to_cluster("auto") as cluster:
        assert cluster is ray
    assert not (ray.init.called or ray.shutdown.called)


def test_auto_uses_ray_address(ray, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setenv("RAY_ADDRESS", address := f"127.0.0.1:{server.getsockname()[1]}")
        with connect_to_cluster("auto"):
            assert ray.init.call_args.args == (address,)


@pytest.mark.parametrize("address", ["local", "ray://head:10001", "nonsense"])
def test_auto_never_starts_a_cluster_or_a_client(ray, monkeypatch, address):
    monkeypatch.setenv("RAY_ADDRESS", address)
    with pytest.raises(InputError, match="the value of RAY_ADDRESS"), connect_to_cluster("auto"):
        pass
    assert not ray.init.called
