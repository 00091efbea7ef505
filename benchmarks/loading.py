"""Time and memory of loading offline datasets, beside the bare table read and beside Minari.

    python benchmarks/loading.py    # needs the 'minari' extra, and Linux for the memory figures
    python benchmarks/loading.py --layouts    # other tools' layouts; needs the 'dev' extra

Each measurement of the first command runs in a fresh process, with its libraries already imported. The time
is the median of the repeats. Peak memory is how far the first load raises the process's resident size. The
second command reports the least CPU time of the repeats, in one process.
"""

import argparse
import json
import os
import re
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import duckdb
import gymnasium
import minari
import numpy as np
from measuring import create_parser, measure_min_seconds, print_headings, print_row, run_child, time_call
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

import hybridrl
import hybridrl.data.io.formats.duckdb_tables
import hybridrl.data.io.layouts.minari
from hybridrl.data.io.reading import read_source
from hybridrl.data.loading import load_dataset
from hybridrl.data.schema.column_mapping import ColumnOptions
from hybridrl.envs.factory import open_env_factory

ENV = "Acrobot-v1"
WIDTH = 6
EPISODE_LENGTH = 100
LAYOUTS = ("hdf5", "arrow", "parquet")


def generate_episodes(count: int) -> dict[str, np.ndarray]:
    rng, shape = np.random.default_rng(0), (count, EPISODE_LENGTH)
    return {
        "observations": rng.uniform(-1, 1, (count, EPISODE_LENGTH + 1, WIDTH)).astype(np.float32),
        "actions": rng.integers(3, size=shape),
        "rewards": rng.normal(size=shape).round(3),
        "terminations": np.broadcast_to(np.arange(EPISODE_LENGTH) == EPISODE_LENGTH - 1, shape),
        "truncations": np.zeros(shape, bool),
    }


def write_csv(path: Path, rows: int) -> None:
    """The plain table, as another tool would write it: nothing marks it as ours."""
    columns = generate_episodes(rows // EPISODE_LENGTH)
    table = {"episode": np.arange(rows) // EPISODE_LENGTH}
    table |= {f"obs_{index}": columns["observations"][:, :-1, index].ravel() for index in range(WIDTH)}
    table |= {"action": columns["actions"].ravel(), "reward": columns["rewards"].ravel()}
    table |= {f"next_obs_{index}": columns["observations"][:, 1:, index].ravel() for index in range(WIDTH)}
    table |= {"terminated": columns["terminations"].ravel(), "truncated": columns["truncations"].ravel()}
    duckdb.connect().register("log", table).table("log").write_csv(str(path))


def write_minari(dataset_id: str, layout: str, count: int) -> None:
    columns = generate_episodes(count)
    buffers = [
        EpisodeBuffer(**{name: values[index] for name, values in columns.items()}) for index in range(count)
    ]
    # Minari measures the whole directory after each episode that it writes, which takes minutes.
    with warnings.catch_warnings(action="ignore"), patch.object(MinariStorage, "get_size", return_value=0.0):
        minari.create_dataset_from_buffers(dataset_id, buffers, gymnasium.make(ENV), data_format=layout)


def read_memory_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def measure_in_process(reader: str, source: str, repeats: int) -> dict[str, float]:
    env_factory = open_env_factory(ENV)
    readers: dict[str, Callable[[], Any]] = {
        "hybridrl": lambda: load_dataset(source, env_factory),
        "duckdb": lambda: duckdb.connect().read_csv(source).fetchnumpy(),
        "minari": lambda: list(minari.load_dataset(source).iterate_episodes()),
    }
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, seconds, results = read_memory_bytes("VmRSS"), [], {}
    for _ in range(repeats):
        duration, loaded = time_call(readers[reader], clock=time.perf_counter)
        seconds.append(duration)
        results.setdefault("peak", read_memory_bytes("VmHWM") - before)
        if isinstance(loaded, hybridrl.Dataset):
            results["arrays"] = sum(
                getattr(array, "nbytes", 0) for array in vars(loaded.transitions()).values()
            )
        del loaded
    return results | {"seconds": statistics.median(seconds)}


def measure_in_child(reader: str, source: object, repeats: int) -> dict[str, float]:
    return run_child(sys.executable, __file__, "--repeats", repeats, "--measure", reader, source).answer


def print_report(directory: Path, rows: int, count: int, repeats: int) -> None:
    def print_ratio(label: str, ours: str, other: str, ratio: float, target: str) -> None:
        print_row(label, ours, other, f"{ratio:.2f}x", target)

    def print_times(
        label: str, ours: dict[str, float], name: str, other: dict[str, float], target: str
    ) -> None:
        times = f"{ours['seconds']:.3f} s", f"{name}: {other['seconds']:.3f} s"
        print_ratio(label, *times, ours["seconds"] / other["seconds"], target)

    def print_memory(label: str, ours: dict[str, float]) -> None:
        sizes = f"{ours['peak'] / 1e6:.0f} MB", f"`transitions()`: {ours['arrays'] / 1e6:.0f} MB"
        print_ratio(f"{label}, peak memory", *sizes, ours["peak"] / ours["arrays"], "under 2.5x")

    print_headings("Dataset", "hybridrl", "Compared with", "Ratio", "Target")
    write_csv(large := directory / "large.csv", rows)
    write_csv(small := directory / "small.csv", rows // 10)
    ours, label = measure_in_child("hybridrl", large, repeats), f"CSV, {rows:,} rows"
    print_times(label, ours, "bare DuckDB read", measure_in_child("duckdb", large, repeats), "at most 1.5x")
    print_times(
        label, ours, "a tenth of the rows", measure_in_child("hybridrl", small, repeats), "at most 12x"
    )
    print_memory(label, ours)
    data = load_dataset(large, ENV)
    for suffix in ("parquet", "npz", "h5"):
        data.save(path := directory / f"large.{suffix}")
        print_memory(f".{suffix}, {rows:,} rows", measure_in_child("hybridrl", path, 1))
    for layout in LAYOUTS:
        write_minari(name := f"{layout}-v0", layout, count)
        ours, theirs = (measure_in_child(reader, name, repeats) for reader in ("hybridrl", "minari"))
        print_times(
            f"Minari {layout}, {count:,} episodes", ours, "iterating with Minari", theirs, "at most 0.5x"
        )


def read_layout_bare(path: Path) -> Any:
    """Read every array of `path` with the library of its format, and nothing else."""
    import av
    import h5py
    import msgpack
    import pyarrow.feather
    import pyarrow.parquet
    import python_calamine
    import scipy.io
    import zarr

    def decode_array(fields: dict[Any, Any]) -> Any:
        return (
            np.frombuffer(fields[b"data"], fields[b"type"]).reshape(fields[b"shape"])
            if b"nd" in fields
            else fields
        )

    match path.name:
        case "log.csv.zst":
            return duckdb.connect().read_csv(str(path)).fetchnumpy()
        case "log.txt":
            return np.loadtxt(path)
        case "log.xlsx":
            return (
                python_calamine.load_workbook(path).get_sheet_by_index(0, load_merged_cells=False).to_python()
            )
        case "log.feather":
            return [column.to_numpy() for column in pyarrow.feather.read_table(path).columns]
        case "log.mat":
            return scipy.io.loadmat(path)
        case "log-7.3.mat":
            with h5py.File(path) as file:
                return [np.ascontiguousarray(stored[()].T) for stored in file.values()]
        case "log.zarr":
            members = zarr.open_group(path, mode="r").members(max_depth=None)
            return [member[...] for _, member in members if isinstance(member, zarr.Array)]
        case "robomimic.hdf5":
            with h5py.File(path) as file:
                return [
                    [group[name][()] for name in ("obs/object", "actions", "rewards", "dones")]
                    for group in file["data"].values()
                ]
        case "rllib.json":
            return [
                {key: np.asarray(values) for key, values in json.loads(line).items()}
                for line in path.read_text().splitlines()
            ]
        case "rllib.parquet":
            return [
                msgpack.unpackb(item.as_py(), object_hook=decode_array)
                for item in pyarrow.parquet.read_table(path)["item"]
            ]
    frames = []
    for video_path in path.rglob("*.mp4"):
        with av.open(video_path) as container:
            frames += [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    return frames, [pyarrow.parquet.ParquetFile(file).read() for file in (path / "data").rglob("*.parquet")]


def print_layouts_report(directory: Path, names: list[str], rows: int, repeats: int) -> None:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from data.layout_writers import WRITERS, write_lerobot

    def generate_arrays(row_count: int) -> dict[str, np.ndarray]:
        episodes = generate_episodes(row_count // EPISODE_LENGTH)
        arrays = {"obs": episodes["observations"][:, :-1].reshape(-1, WIDTH)}
        arrays |= {"action": episodes["actions"].ravel(), "reward": episodes["rewards"].ravel()}
        episode, step = np.divmod(np.arange(row_count), EPISODE_LENGTH)
        return arrays | {"done": episodes["terminations"].ravel(), "episode": episode, "step": step}

    def write_with_videos(path: Path, arrays: dict[str, np.ndarray]) -> None:
        texture = (
            np.random.default_rng(0).integers(256, size=(12, 25, 3), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
        )
        write_lerobot(
            path, arrays, frames=np.stack([texture[:, step : step + 96] for step in arrays["step"]])
        )

    print_headings(
        "Layout",
        "Rows",
        "Reader",
        "Bare library",
        "Ratio",
        "`load_dataset`",
        "Ratio",
        "Against a tenth of the rows",
    )
    for name, write in (WRITERS | {"lerobot-videos": write_with_videos}).items():
        if names and name not in names:
            continue
        row_count, load_seconds = rows // {"log.xlsx": 10, "lerobot-videos": 100}.get(name, 1), []
        for count in (row_count // 10, row_count):
            (path := directory / str(count) / name).parent.mkdir(exist_ok=True)
            write(path, generate_arrays(count))
            load_seconds.append(measure_min_seconds(partial(load_dataset, path), repeats))
        reader = measure_min_seconds(partial(read_source, path, ColumnOptions()), repeats)
        bare, (small, large) = measure_min_seconds(partial(read_layout_bare, path), repeats), load_seconds
        print_row(
            name,
            f"{row_count:,}",
            f"{reader:.3f} s",
            f"{bare:.3f} s",
            f"{reader / bare:.1f}x",
            f"{large:.3f} s",
            f"{large / bare:.1f}x",
            f"{large / small:.1f}x",
        )


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--episodes", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--layouts", nargs="*", metavar="NAME", help="time these layouts, or all")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure_in_process(*arguments.measure, arguments.repeats)))
        return
    with tempfile.TemporaryDirectory() as directory:
        if arguments.layouts is not None:
            print_layouts_report(Path(directory), arguments.layouts, arguments.rows, arguments.repeats)
            return
        os.environ["MINARI_DATASETS_PATH"] = directory
        print_report(Path(directory), arguments.rows, arguments.episodes, arguments.repeats)


if __name__ == "__main__":
    main()
