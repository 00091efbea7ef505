"""The types of a benchmark row, and the timers."""

import compileall
import ctypes
import functools
import gc
import itertools
import os
import re
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import hybridrl

from .. import measuring

BENCHMARKS = Path(__file__).parents[1]
_MIN_TOTAL_SECONDS, _MAX_REPEATS = 0.3, 7
_paths = itertools.count()


class Timing(NamedTuple):
    seconds: float
    peak: int  # Bytes: how far a call raised the resident size, or the whole of a process's.
    result: Any = None


class Peers(NamedTuple):
    sb3: Path | None
    d3rlpy: Path | None


class Case(NamedTuple):
    size: str
    call: Callable[[], Any] | None
    floor: Callable[[Any], float] | None  # Seconds, given what the call returned.
    peer: Callable[[Peers, Any], tuple[str, float] | None] | None = None
    command: Callable[[], Timing] | None = None  # The same work as a process of its own.
    libraries: tuple[str, ...] = ()  # The command's required imports.


def create_path(suffix=""):
    return Path(f"item{next(_paths)}{suffix}").absolute()


def get_cpu_seconds():
    """Of this process, and of the children that have ended."""
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def measure_seconds(call):
    """Return the minimum CPU time of a few calls."""
    times = []
    while len(times) < _MAX_REPEATS and sum(times) < _MIN_TOTAL_SECONDS:
        started = get_cpu_seconds()
        call()
        times.append(get_cpu_seconds() - started)
    return min(times)


def measure(call, warm_up):
    """A first call at the smaller size imports and compiles."""
    if warm_up:
        call()
    gc.collect()
    gc.freeze()  # Or a row would pay for collecting what earlier ones imported.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, started = _read_memory_bytes("VmRSS"), get_cpu_seconds()
    result = call()
    first, peak = get_cpu_seconds() - started, _read_memory_bytes("VmHWM") - before
    return Timing(first if first > _MIN_TOTAL_SECONDS else min(first, measure_seconds(call)), peak, result)


def _read_memory_bytes(field, status=None):
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", status or Path("/proc/self/status").read_text())[0])


@functools.cache
def get_child_environment():
    """With the tasks importable, and our bytecode compiled as an installation has it."""
    for directory in (Path(hybridrl.__file__).parent, Path(__file__).parent):
        compileall.compile_dir(directory, quiet=1)
    paths = [str(BENCHMARKS.parent), str(Path(hybridrl.__file__).parents[1])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


def run_python(*arguments, python=sys.executable):
    command, environment = [python, *map(str, arguments)], get_child_environment()
    started = get_cpu_seconds()
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(f"{command} failed: {process.stderr}")
    return Timing(get_cpu_seconds() - started, 0, process.stdout)


# The installed script, and then its own peak: a child's `ru_maxrss` starts from its parent's size.
_SCRIPT = """
import sys
from hybridrl.cli.main import main
try:
    sys.exit(main())
finally:
    print(open("/proc/self/status").read())
"""


def run_command(*arguments):
    timing = run_python("-c", _SCRIPT, *arguments)
    return Timing(timing.seconds, _read_memory_bytes("VmHWM", timing.result))


@functools.cache
def measure_startup(libraries):
    """Python imports them and ends, with no garbage collection and no cleanup at exit."""
    starts_jax = "jax.devices(); " * ("jax" in libraries)
    code = f"import gc, os; gc.disable(); import {', '.join(libraries)}; {starts_jax}os._exit(0)"
    return min(run_python("-c", code).seconds for _ in range(2))


measure_flop_rate = functools.cache(measuring.measure_flop_rate)
