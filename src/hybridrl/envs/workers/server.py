"""The worker process: it builds environment instances, and calls their methods on request."""

import contextlib
import math
import numbers
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from hybridrl.core.errors import describe_error
from hybridrl.envs.seeding import reseed_shared_generators

CLOSING_SECONDS = 5


class Request(NamedTuple):
    env_index: int
    method: str  # Such as "reset", "step" or "close".
    argument: Any = None


class Reply(NamedTuple):
    value: Any
    error: str | None = None


class EnvServer:
    """Builds each instance at its first request, by calling the pickled function `factory`."""

    def __init__(self, factory: bytes):
        self._factory = factory
        self._envs: dict[int, Any] = {}

    def handle_request(self, request: Request) -> Reply:
        try:
            return Reply(_filter_info(self._call_method(*request)))
        except Exception as error:
            return Reply(None, describe_error(error))

    def _call_method(self, env_index: int, method: str, argument: Any) -> Any:
        if method == "close":
            while self._envs:
                self._envs.popitem()[1].close()
            return None
        if env_index not in self._envs:
            build: Callable[[], Any] = pickle.loads(self._factory)  # From the parent process, never a file.
            self._envs[env_index] = build()
            reseed_shared_generators(self._envs[env_index])
        env = self._envs[env_index]
        return env.reset(seed=argument) if method == "reset" else getattr(env, method)(argument)


def _filter_info(result: Any) -> Any:
    """Keep the action mask and the scalars of `info`. Other entries may be large or impossible to pickle."""
    if not (isinstance(result, tuple | list) and result and isinstance(result[-1], dict)):
        return result
    info = {}
    for key, value in result[-1].items():
        if key == "action_mask":
            info[key] = value
        elif isinstance(key, str) and (scalar := _to_scalar(value)) is not None:
            info[key] = scalar
    return *result[:-1], info


def _to_scalar(value: Any) -> bool | int | float | None:
    """Convert a number, or an array with one element of any array library, to a built-in type."""
    if hasattr(value, "item") and math.prod(getattr(value, "shape", (0,))) == 1:
        value = value.item()
    if type(value) in (bool, int, float):
        return value
    return float(value) if isinstance(value, numbers.Real) else None


def serve(connection: Connection) -> None:
    """Handle requests until the parent closes the connection or dies."""
    with contextlib.suppress(EOFError, ConnectionError):
        server = EnvServer(connection.recv_bytes())
        try:
            while True:
                connection.send(tuple(server.handle_request(Request(*connection.recv()))))
        finally:
            server.handle_request(Request(0, "close"))


def exit_with_parent(poll_seconds: float, grace_seconds: float) -> None:
    """Start a thread that ends this process, even during a request, `grace_seconds` after its parent dies."""

    def watch_parent(parent_pid: int) -> None:
        while os.getppid() == parent_pid:
            time.sleep(poll_seconds)
        time.sleep(grace_seconds)
        os._exit(1)

    threading.Thread(target=watch_parent, args=[os.getppid()], daemon=True).start()


if __name__ == "__main__":
    # An idle worker detects the closed connection first, and cleans up.
    exit_with_parent(poll_seconds=1, grace_seconds=CLOSING_SECONDS)
    serve(Connection(int(sys.argv[1])))
