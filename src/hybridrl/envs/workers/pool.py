"""Environment instances in worker processes, on this machine or on a Ray cluster."""

import collections
import contextlib
import multiprocessing.connection
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any, Protocol

from hybridrl.core.errors import InputError, SimulatorError
from hybridrl.core.pickling import pickle_with_closures
from hybridrl.envs.workers.server import CLOSING_SECONDS, EnvServer, Reply, Request

_SOCKET_BYTES = 8192  # The smallest socket buffer of any supported system.
_MESSAGE_OVERHEAD_BYTES = 512


class Worker(Protocol):
    """A connection to an `EnvServer`, which replies to requests in order."""

    def send(self, request: Request) -> None: ...

    def receive(self, timeout: float) -> Reply:
        """Raise `TimeoutError` after `timeout` seconds, and `EOFError` if the worker has died."""

    def request_close(self) -> None:
        """Ask the worker to close its environments and exit, without waiting."""

    def end(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for the worker to exit, then kill it."""


class ProcessWorker:
    """A new interpreter: `fork` is unsafe with JAX, and `spawn` would run the user's script again.

    Args:
        factory: A pickled function without parameters, which builds one served object.
        environment: Environment variables that override the inherited ones.
        stdout: The worker's standard output, as for `subprocess.Popen`.
    """

    def __init__(
        self, factory: bytes, environment: Mapping[str, str] | None = None, stdout: int | None = None
    ):
        variables = {"OMP_NUM_THREADS": "1", **os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        self.connection, child_end = multiprocessing.Pipe()
        with child_end:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "hybridrl.envs.workers.server", str(child_end.fileno())],
                pass_fds=[child_end.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                env=variables | dict(environment or {}),
                start_new_session=True,  # Only the parent receives Ctrl-C, so that it can save first.
            )
        self.connection.send_bytes(factory)
        self._unsent: collections.deque[bytes] = collections.deque()
        self._in_flight_sizes: collections.deque[int] = collections.deque()

    def send(self, request: Request) -> None:
        self._unsent.append(pickle.dumps(tuple(request)))
        self._flush_requests()

    def receive(self, timeout: float) -> Reply:
        if not self.connection.poll(timeout):
            raise TimeoutError
        try:
            reply = Reply(*self.connection.recv())
        except EOFError, ConnectionError:
            raise EOFError(f"exit status {self.process.wait()}") from None
        self._in_flight_sizes.popleft()
        self._flush_requests()
        return reply

    def request_close(self) -> None:
        self.connection.close()

    def end(self, timeout: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout)
        self.process.kill()
        self.process.wait()

    def _flush_requests(self) -> None:
        """Send only what the socket buffer holds: with both directions full, the processes deadlock."""
        while self._unsent:
            size = len(self._unsent[0]) + _MESSAGE_OVERHEAD_BYTES
            if self._in_flight_sizes and sum(self._in_flight_sizes) + size > _SOCKET_BYTES:
                return
            self._in_flight_sizes.append(size)
            with contextlib.suppress(ConnectionError):  # `receive` reports it.
                self.connection.send_bytes(self._unsent.popleft())


class RayWorker:
    """An `EnvServer` in a Ray actor."""

    def __init__(self, factory: bytes):
        import ray

        self._ray = ray
        self._actor = ray.remote(EnvServer).options(num_cpus=0, scheduling_strategy="SPREAD").remote(factory)
        self._pending: collections.deque[Any] = collections.deque()

    def send(self, request: Request) -> None:
        self._pending.append(self._actor.handle_request.remote(request))

    def receive(self, timeout: float) -> Reply:
        try:
            return self._ray.get(self._pending.popleft(), timeout=timeout)
        except self._ray.exceptions.GetTimeoutError:
            raise TimeoutError from None
        except self._ray.exceptions.RayError as error:
            raise EOFError(type(error).__name__) from error

    def request_close(self) -> None:
        self.send(Request(0, "close"))

    def end(self, timeout: float) -> None:
        self._ray.wait([self._pending[-1]], timeout=timeout)
        self._ray.kill(self._actor)


class WorkerPool:
    """Distributes environment instances over workers, which start on demand.

    Args:
        env_builder: Builds one instance. It is pickled and sent to each worker.
        size: The maximum number of workers.
        timeout: The seconds to wait for each reply.
        worker_class: `ProcessWorker` or `RayWorker`.
    """

    def __init__(
        self,
        env_builder: Callable[[], Any],
        size: int,
        timeout: float,
        worker_class: Callable[[bytes], Worker],
    ):
        try:
            self._factory = pickle_with_closures(env_builder)
        except Exception as error:
            raise InputError(f"The environment's factory cannot be sent to a worker: {error}") from error
        self._size, self._timeout, self._worker_class = size, timeout, worker_class
        self._workers: list[Worker] = []
        self._env_count = 0

    def build(self) -> RemoteEnv:
        env_index, self._env_count = self._env_count, self._env_count + 1
        if env_index < self._size:
            self._workers.append(self._worker_class(self._factory))
        return RemoteEnv(self._workers[env_index % self._size], env_index, self._timeout)

    def close(self) -> None:
        workers, self._workers = self._workers, []
        close_workers(workers, CLOSING_SECONDS)


class RemoteEnv:
    """A proxy: `begin_reset` and `begin_step` send a request, and `reset` and `step` await the reply."""

    def __init__(self, worker: Worker, env_index: int, timeout: float):
        self._worker, self._env_index, self._timeout = worker, env_index, timeout
        self.unwrapped = self  # The wrappers are in the worker.

    def begin_reset(self, seed: int | None) -> None:
        self._worker.send(Request(self._env_index, "reset", seed))

    def begin_step(self, action: Any) -> None:
        self._worker.send(Request(self._env_index, "step", action))

    def reset(self, seed: int | None) -> Any:
        return self._receive_result("reset")

    def step(self, action: Any) -> Any:
        return self._receive_result("step")

    def _receive_result(self, method: str) -> Any:
        try:
            reply = self._worker.receive(self._timeout)
        except TimeoutError:
            raise SimulatorError(
                f"The environment hung in a worker: its {method} did not return within "
                f"worker_timeout={self._timeout:g} seconds. If it is only slow, increase worker_timeout."
            ) from None
        except EOFError as error:
            raise SimulatorError(f"A worker died in the environment's {method} ({error}).") from error
        if reply.error is not None:
            raise SimulatorError(f"The environment raised {reply.error}")
        return reply.value


def close_workers(workers: Collection[Worker], timeout: float) -> None:
    """Ask all `workers` to exit, and kill those that are still running after `timeout` seconds in all."""
    for worker in workers:
        worker.request_close()
    deadline = time.monotonic() + timeout
    for worker in workers:
        worker.end(max(0, deadline - time.monotonic()))
