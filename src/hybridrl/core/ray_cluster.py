"""Connect to a running Ray cluster, and upload the user's local modules to it."""

import contextlib
import logging
import os
import signal
import site
import socket
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from urllib.parse import urlsplit

from hybridrl.core.errors import InputError, create_missing_extra_error

_CONNECT_TIMEOUT_SECONDS = 10


@contextlib.contextmanager
def connect_to_cluster(address: str) -> Iterator[ModuleType]:
    """Yield the `ray` module, connected to a running cluster. No cluster is ever started.

    The nodes receive the local modules that are already imported, so build the user's environment first.

    Args:
        address: `HOST:PORT`, or `auto`. That uses an existing connection, otherwise `RAY_ADDRESS`
            if it is set, otherwise this machine's cluster.
    """
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    is_connected = (ray_module := sys.modules.get("ray")) is not None and ray_module.is_initialized()
    if address == "auto" and not is_connected and (configured_address := os.environ.get("RAY_ADDRESS")):
        address = configured_address  # Ray would not validate it, and `local` would start a cluster.
    if address != "auto" and _parse_address(address)[0] in ("localhost", "127.0.0.1", "::1"):
        # Otherwise Ray substitutes the external address, which it finds by opening a socket to 8.8.8.8.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    try:
        import ray
    except ImportError as error:
        raise create_missing_extra_error("A Ray cluster", "ray") from error

    if is_connected:
        if address not in ("auto", current := ray.get_runtime_context().gcs_address):
            raise InputError(f"This process is connected to the Ray cluster at {current}, not {address}.")
        yield ray
        return
    try:
        _connect(ray, address)
        yield ray
    finally:
        ray.shutdown()


def find_local_modules() -> list[str]:
    """Return the paths of the top-level modules that were imported from outside the Python installation."""
    installed = [*map(sysconfig.get_path, ("stdlib", "platstdlib")), *site.getsitepackages()]
    roots = [Path(directory).resolve() for directory in (*installed, site.getusersitepackages())]
    paths = set()
    for name, module in list(sys.modules.items()):
        if "." in name or not isinstance(module, ModuleType):
            continue
        for location in vars(module).get("__path__") or filter(None, [vars(module).get("__file__")]):
            path = Path(location).absolute()
            is_source = path.name == name if path.is_dir() else path.name == f"{name}.py" and path.exists()
            if is_source and name != "__main__" and not any(map(path.resolve().is_relative_to, roots)):
                paths.add(str(path))
    return sorted(paths)


def _connect(ray: ModuleType, address: str) -> None:
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    try:
        if address != "auto":  # Ray itself would retry for minutes.
            socket.create_connection(_parse_address(address), _CONNECT_TIMEOUT_SECONDS).close()
        runtime_env = {"py_modules": find_local_modules(), "excludes": ["__pycache__"]}
        ray.init(address, runtime_env=runtime_env, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ray.exceptions.RayError) as error:
        raise InputError(f"Cannot use the Ray cluster at '{address}': {error}") from error
    finally:
        if sigterm_handler not in (None, signal.getsignal(signal.SIGTERM)):  # Ray replaces the handler.
            signal.signal(signal.SIGTERM, sigterm_handler)


def _parse_address(address: str) -> tuple[str, int]:
    with contextlib.suppress(ValueError):
        url = urlsplit(f"//{address}")
        if url.netloc == address and url.hostname and url.port:
            return url.hostname, url.port
    raise InputError(
        f"A Ray address is HOST:PORT, as `ray start --head` prints it, or auto. Not '{address}'."
        + " That is the value of RAY_ADDRESS." * (address == os.environ.get("RAY_ADDRESS"))
    )
