"""Helpers of the benchmark scripts: flags, timers, child processes and Markdown tables."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple


def create_parser(description, seeds=None, first_seed=100):
    """Create a parser. If `seeds` gives a default count, add `--seeds` and `--first-seed`."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    if seeds:
        parser.add_argument("--seeds", type=int, default=seeds)
        parser.add_argument("--first-seed", type=int, default=first_seed, help="tuning used lower ones")
    return parser


def get_seeds(arguments):
    return range(arguments.first_seed, arguments.first_seed + arguments.seeds)


def time_call(function, *arguments, clock=time.process_time, **keywords):
    """Return the seconds of one call, by default of CPU time, and its result."""
    started = clock()
    result = function(*arguments, **keywords)
    return clock() - started, result


def measure_min_seconds(function, repeats=3):
    return min(time_call(function)[0] for _ in range(repeats))


def measure_flop_rate(size=1024):
    """Return the FLOP/s of a large matrix product, in the faster of NumPy and JAX."""
    import jax
    import numpy as np

    square = np.ones((size, size), np.float32)
    product, on_device = jax.jit(jax.numpy.matmul), jax.device_put(square)
    products = (lambda: square @ square, lambda: product(on_device, on_device).block_until_ready())
    return 2 * size**3 / min(measure_min_seconds(multiply, repeats=10) for multiply in products)


class ChildResult(NamedTuple):
    output: str
    seconds: float
    cpu_seconds: float
    peak_bytes: int

    @property
    def answer(self):
        """The JSON on the last line of standard output. A library may have printed earlier lines."""
        return json.loads(self.output.splitlines()[-1])


def run_child(*command):
    """Run `command` to completion. Its standard error is shown only if it fails."""
    command, started = list(map(str, command)), time.perf_counter()
    with tempfile.TemporaryFile("w+") as stderr_file:
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr_file, text=True)
        output = process.stdout.read()
        _, process.returncode, usage = os.wait4(process.pid, 0)
        if process.returncode:
            stderr_file.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{stderr_file.read()}")
    return ChildResult(
        output, time.perf_counter() - started, usage.ru_utime + usage.ru_stime, get_peak_bytes(usage)
    )


def get_peak_bytes(usage):
    return 1024 * usage.ru_maxrss  # Linux counts in KiB.


def get_script_path(name):
    return Path(__file__).with_name(name)


def load_or_compute(file, compute):
    """Return the JSON cached in `file`, calling `compute` on a miss. With `file=None`, nothing is cached."""
    if file is None:
        return compute()
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(compute(), indent=2))
    return json.loads(file.read_text())


def print_headings(*headings):
    print_row(*headings)
    print("|---" * len(headings) + "|")


def print_row(*cells):
    print("|", *(f"{cell} |" for cell in cells), flush=True)


def format_values(values, format_spec):
    return ", ".join(format(value, format_spec) for value in values)
