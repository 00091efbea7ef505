"""Time every command, algorithm, oracle and reader at two sizes, each beside its floor.

    OMP_NUM_THREADS=1 taskset -c 0 python -m benchmarks.sweep             # every row
    OMP_NUM_THREADS=1 taskset -c 0 python -m benchmarks.sweep 'reader *'  # some

Times are CPU seconds, with compiled programs cached. It needs Linux and the 'dev' extra.
"""

import fnmatch
import logging
import os
import tempfile
from pathlib import Path

from ..measuring import create_parser, print_headings, print_row
from .rows import ROWS
from .timing import Peers, measure, measure_flop_rate, measure_startup


def format_duration(seconds):
    return f"{seconds:.2f} s" if seconds >= 0.0995 else f"{1000 * seconds:.2g} ms"


def print_timings(name, size, timings, floors, peer=""):
    cells = [name, size]
    for timing, floor in zip(timings, floors, strict=True):
        cells += [format_duration(timing.seconds), format_duration(floor), f"{timing.seconds / floor:.1f}x"]
    cells += [", ".join(f"{max(timing.peak, 0) / 1e6:.0f}" for timing in timings), peer]
    print_row(*cells)


def measure_row(name, scales, peers):
    call_timings, command_timings, floors, sizes, peer = [], [], [], [], ""
    for scale in scales:
        case, is_first = ROWS[name](scale), scale == scales[0]
        sizes.append(case.size)
        if case.call:
            call_timings.append(measure(case.call, is_first))
        floors.append(case.floor(call_timings[-1].result) if case.call else 0)
        if case.command:
            command_timings.append(case.command())
        if is_first and peers and case.peer and (peer_timing := case.peer(peers, call_timings[-1].result)):
            peer = f"{peer_timing[0]}: {format_duration(peer_timing[1])}"
    if command_timings:
        print_timings(
            name, sizes[0], command_timings, [floor + measure_startup(case.libraries) for floor in floors]
        )
    if call_timings:
        print_timings(name.replace("command", "function"), sizes[0], call_timings, floors, peer)


def main():
    parser = create_parser(__doc__)
    parser.add_argument("rows", nargs="*", default=["*"], help="names, with wildcards; --list shows them")
    parser.add_argument("--list", action="store_true")
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10], help="multiples of the base input")
    parser.add_argument("--peers", action="store_true", help="also time pandas, Minari and scikit-learn")
    parser.add_argument("--sb3", metavar="PYTHON", help="and Stable-Baselines3, in this interpreter")
    parser.add_argument("--d3rlpy", metavar="PYTHON", help="and d3rlpy, in this one")
    arguments = parser.parse_args()
    names = [name for name in ROWS if any(fnmatch.fnmatch(name, pattern) for pattern in arguments.rows)]
    if not names:
        parser.error("No row has that name.")
    if arguments.list:
        print(*names, sep="\n")
        return
    pythons = [python and Path(python).absolute() for python in (arguments.sb3, arguments.d3rlpy)]
    peers = Peers(*pythons) if arguments.peers or any(pythons) else None
    logging.getLogger("hybridrl").setLevel(logging.ERROR)
    print(f"Large matrix products run at {measure_flop_rate() / 1e9:.0f} GFLOP/s.\n")
    columns = [cell for scale in arguments.scales for cell in (f"Time at {scale}x", "Floor", "Ratio")]
    print_headings("Row", "First input", *columns, "Peak MB", "Peer on the first")
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.chdir(temporary_directory)
        for name in names:
            measure_row(name, arguments.scales, peers)


if __name__ == "__main__":
    main()
