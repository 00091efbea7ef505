"""`jax.jit` with an on-disk cache of executables, because compilation dominates a short run.

JAX's persistent cache is not used by default: it is process-wide, so it would also store the host program's
compilations, and it has no checksum, so it executes a corrupted entry.
"""

import contextlib
import functools
import hashlib
import os
import platform
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jax.stages import Compiled, Lowered

from hybridrl.core.runtime import get_core_count

_MAX_CACHE_BYTES = 512 * 2**20
# On a GPU, XLA's Triton matrix products abort the process for some actor-critic shapes (JAX 0.11).
_REQUIRED_OPTIONS: dict[str, Any] = {"xla_gpu_enable_triton_gemm": False}
_SPEED_OPTIONS: dict[str, Any] = {
    # Reuses buffers. Above 32 MB, malloc would map a call's scratch memory again on every call.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_cpu_copy_insertion_use_region_analysis": True,  # Updates parameters in place.
    "xla_cpu_prefer_vector_width": 512,
}


def get_cache_directory() -> Path:
    """Return the directory of all the files that hybridrl caches."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hybridrl"


class CachedJitFunction:
    """A decorator like `jax.jit(static_argnums=0)` whose executables are reused by later processes.

    Every process traces the function, and the cache key is a digest of the traced program. So an edited or
    monkeypatched function never gets a stale executable. No JAX setting is changed.

    Args:
        function: A pure function of positional arguments. The first is static and must be hashable. The
            others are pytrees of arrays and scalars.
    """

    def __init__(self, function: Callable[..., Any]):
        functools.update_wrapper(self, function)
        # Without `keep_unused`, functions that read different arguments can lower to the same program.
        self._jitted = jax.jit(function, static_argnums=0, keep_unused=True)
        self._executables: dict[Any, Compiled] = {}

    def __call__(self, static_argument: Any, *arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        settings = jax.config.values
        if settings["jax_disable_jit"] or any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            return self._jitted(static_argument, *arguments)
        key = static_argument, structure, _get_array_types(leaves), *settings.values()
        if key not in self._executables:
            array_types = _get_array_types(map(jax.typeof, leaves))
            abstract_leaves = [
                jax.ShapeDtypeStruct(shape, dtype, weak_type=is_weak) for shape, dtype, is_weak in array_types
            ]
            placeholders = jax.tree.unflatten(structure, abstract_leaves)
            self._executables[key] = _load_or_compile(self._jitted.lower(static_argument, *placeholders))
        return self._executables[key](*arguments)


def _load_or_compile(lowered: Lowered) -> Compiled:
    """A missing, corrupted or unwritable cache entry costs a compilation and is never an error."""
    settings = jax.config.values
    # JAX's own cache applies if the user configured it. An executable from it cannot be serialized again.
    if settings["jax_compilation_cache_dir"] or not settings["jax_enable_compilation_cache"]:
        return _compile(lowered)
    (device,) = jax.device_put(0).devices()
    with contextlib.suppress(Exception):
        serialized = _read_entry(_get_entry_path(lowered, device))
        return deserialize_and_load(serialized, lowered.in_tree, lowered.out_tree, device.client, [device])
    compiled = _compile(lowered)
    with contextlib.suppress(Exception):
        _write_entry(_get_entry_path(lowered, device), serialize(compiled)[0])
    return compiled


def _compile(lowered: Lowered) -> Compiled:
    try:
        return lowered.compile(_REQUIRED_OPTIONS | _SPEED_OPTIONS)
    except jax.errors.JaxRuntimeError:  # XLA rejects unknown options, and a release may remove one.
        return lowered.compile(_REQUIRED_OPTIONS)


def _get_array_types(arrays: Any) -> tuple[Any, ...]:
    """Return the (shape, dtype, weak_type) of each of `arrays`, or the type of a Python scalar.

    JAX's own type of a deserialized executable's output equals no other type, so it can be neither a
    dictionary key nor the type of a traced loop's carry (JAX 0.12).
    """
    return tuple(
        (array.shape, array.dtype, getattr(array, "weak_type", False))
        if hasattr(array, "dtype")
        else type(array)
        for array in arrays
    )


def _get_entry_path(lowered: Lowered, device: Any) -> Path:
    """The name is a digest of all that determines the executable. Machines may share a home directory."""
    signature = jax.tree.leaves(lowered.args_info), _get_array_types(jax.tree.leaves(lowered.out_info))
    software = sys.version, jax.__version__, jax.lib.__version__, device.client.platform_version
    options = (
        _REQUIRED_OPTIONS,
        _SPEED_OPTIONS,
        os.environ.get("XLA_FLAGS"),
        sorted(jax.config.values.items()),
    )
    cpu = platform.node(), np.show_config("dicts")["SIMD Extensions"], get_core_count()
    description = signature, software, options, cpu, device.device_kind, device.id
    digest = hashlib.sha256(f"{description}{lowered.as_text()}".encode())
    # Large closed-over arrays are serialized with the executable but are absent from the program's text.
    for constant in lowered._lowering.const_args:
        digest.update(np.asarray(constant).tobytes())
    return get_cache_directory() / "programs" / digest.hexdigest()


def _compute_checksum(path: Path, serialized: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + serialized).hexdigest().encode()


def _read_entry(path: Path) -> bytes:
    checksum, _, serialized = path.read_bytes().partition(b"\n")
    if checksum != _compute_checksum(path, serialized):
        raise ValueError(f"The checksum of {path} does not match its content.")
    with contextlib.suppress(OSError):  # The cache may be read-only.
        path.touch()
    return serialized


def _write_entry(path: Path, serialized: bytes) -> None:
    """Also evicts the least recently used entries. The checksum rejects a partial or interleaved write."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.write_bytes(_compute_checksum(path, serialized) + b"\n" + serialized)
    entries = [(entry.stat(), entry) for entry in path.parent.iterdir() if entry.is_file()]
    total_bytes = 0
    for status, entry in sorted(entries, key=lambda pair: -pair[0].st_mtime_ns):
        total_bytes += status.st_size
        if total_bytes > _MAX_CACHE_BYTES:
            entry.unlink(missing_ok=True)
