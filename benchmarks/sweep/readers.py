"""`load_dataset` on each dataset format, as other tools write it. The floor is the bare library read."""

import functools
import gzip
import json
import types

import duckdb
import gymnasium
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet

import hybridrl
from hybridrl.envs.factory import open_env_factory

from . import datasets
from .tasks import DRIFT
from .timing import Case, create_path, measure_seconds

_SCALAR_COLUMNS = ("actions", "rewards", "terminations", "truncations")
_OBSERVATION_COLUMNS = ("observations", "next_observations")
_FILE_COUNT = 20


def _flatten_columns(dataset):
    flattened = {
        f"{role}_{index}": column
        for role, name in (("obs", "observations"), ("next_obs", "next_observations"))
        for index, column in enumerate(dataset[name].T.copy())
    }
    return {"episode": dataset["episode_ids"]} | flattened | {name: dataset[name] for name in _SCALAR_COLUMNS}


def _split_episodes(dataset):
    """Each with its final observation, as Minari has them."""
    starts = np.flatnonzero(dataset["steps"] == 0)
    for rows in map(slice, starts, [*starts[1:], len(dataset["steps"])], strict=True):
        observations = np.vstack([dataset["observations"][rows], dataset["next_observations"][rows][-1:]])
        yield {"observations": observations} | {name: dataset[name][rows] for name in _SCALAR_COLUMNS}


def _to_arrow_lists(values):
    return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1]) if values.ndim > 1 else values


def _write_table(table, path):
    duckdb.connect().register("log", table).execute(f"COPY log TO '{path}'")
    return path


def _read_with_duckdb(path):
    """On an open database, and with the types taken from a few rows."""
    reader = "read_json" if path.suffix == ".jsonl" else "read_csv"
    return duckdb.sql(f"FROM {reader}('{path}', sample_size=20)").to_arrow_table()


def _create_csv_readers(*files, pattern=None):
    """Each is the faster at some size."""
    import pandas

    return lambda: _read_with_duckdb(pattern or files[0]), lambda: list(map(pandas.read_csv, files))


def _read_hdf5(path, fields):
    """With h5py's low-level calls, and knowing every name, shape and type."""
    with h5py.File(path) as file:
        for name, values in fields.items():
            h5py.h5d.open(file.id, name.encode()).read(h5py.h5s.ALL, h5py.h5s.ALL, np.empty_like(values))


def csv(dataset):
    path = _write_table(_flatten_columns(dataset), create_path(".csv"))
    return path, *_create_csv_readers(path)


def european_csv(dataset):
    """With semicolons and decimal commas."""
    import pandas

    text = csv(dataset)[0].read_bytes().translate(bytes.maketrans(b",.", b";,"))
    (path := create_path(".csv")).write_bytes(text)
    return path, lambda: pandas.read_csv(path, sep=";", decimal=",")


def titled_csv(dataset):
    """As a spreadsheet saves it. Such a file goes through DuckDB at any size."""
    plain = csv(dataset)[0]
    (path := create_path(".csv")).write_bytes(b"Log of the rig\n\n" + plain.read_bytes())
    return path, *_create_csv_readers(plain)


def gzipped_csv(dataset):
    (path := create_path(".csv.gz")).write_bytes(gzip.compress(csv(dataset)[0].read_bytes(), 1))
    return path, *_create_csv_readers(path)


def csv_directory(dataset):
    (directory := create_path()).mkdir()
    table, size = pa.table(_flatten_columns(dataset)), -(-len(dataset["steps"]) // _FILE_COUNT)
    for index in range(_FILE_COUNT):
        _write_table(table.slice(index * size, size), directory / f"{index}.csv")
    return directory, *_create_csv_readers(*directory.iterdir(), pattern=directory / "*.csv")


def json_lines(dataset):
    path = _write_table(
        pa.table({name: _to_arrow_lists(values) for name, values in dataset.items()}), create_path(".jsonl")
    )
    return path, lambda: _read_with_duckdb(path)


def json_object(dataset):
    fields = {
        name: values.astype(float).round(4) if values.ndim > 1 else values for name, values in dataset.items()
    }
    (path := create_path(".json")).write_text(
        json.dumps({name: values.tolist() for name, values in fields.items()})
    )
    return path, lambda: json.loads(path.read_bytes())


def _with_text_ids(dataset):
    return dataset | {"episode_ids": np.strings.add("run-", dataset["episode_ids"].astype(str))}


def _with_nested_observations(dataset):
    """With each observation as a `Dict` of one list."""
    return pa.table(
        dataset
        | {
            name: pa.StructArray.from_arrays([_to_arrow_lists(dataset[name])], ["body"])
            for name in _OBSERVATION_COLUMNS
        }
    )


def _with_nulls(dataset):
    """No flag on an episode's first row."""
    return pa.table(
        _flatten_columns(dataset)
        | {"truncations": pa.array(dataset["truncations"], mask=dataset["steps"] == 0)}
    )


def _create_timestamps(dataset):
    return np.arange(len(dataset["steps"])).astype("datetime64[s]")


def _with_times(dataset):
    return pa.table(_flatten_columns(dataset) | {"step": _create_timestamps(dataset)})


def _with_decimals(dataset):
    """Such a table goes through DuckDB."""
    return pa.table(
        _flatten_columns(dataset) | {"rewards": pa.array(dataset["rewards"]).cast(pa.decimal128(12, 6))}
    )


def parquet(dataset, table=None):
    pa.parquet.write_table(table or pa.table(_flatten_columns(dataset)), path := create_path(".parquet"))
    return path, lambda: pa.parquet.ParquetFile(path).read(use_threads=False)


def pandas_frame(dataset, **extra):
    import pandas

    frame = pandas.DataFrame(extra | _flatten_columns(dataset))
    return frame, lambda: np.array(frame.iloc[:, 1 + len(extra) :].to_numpy(np.float32), order="C")


def polars_frame(dataset, table=None):
    import polars

    frame = polars.from_arrow(table or pa.table(_flatten_columns(dataset)))
    return frame, lambda: frame.cast(polars.Float32).to_numpy(order="c")


def arrays(dataset):
    return dataset, lambda: [values.copy() for values in dataset.values()]


def row_list(dataset):
    rows = [dict(zip(dataset, row, strict=True)) for row in zip(*dataset.values(), strict=True)]
    return rows, lambda: [np.array([row[name] for row in rows]) for name in dataset]


def npz(dataset):
    np.savez(path := create_path(".npz"), **dataset)
    return path, lambda: datasets.read_npz(path)


def hdf5(dataset):
    with h5py.File(path := create_path(".h5"), "w") as file:
        file.update(dataset)
    return path, lambda: _read_hdf5(path, dataset)


def d3rlpy_2(dataset):
    fields = {}
    for index, episode in enumerate(_split_episodes(dataset)):
        episode_fields = {
            "observations": episode["observations"][:-1],
            "terminated": episode["terminations"][-1],
        }
        episode_fields |= {name: episode[name][:, None] for name in ("actions", "rewards")}
        fields |= {f"{name}_{index}": values for name, values in episode_fields.items()}
    with h5py.File(path := create_path(".h5"), "w") as file:
        file.update(fields | {"num_episodes": index + 1})
    return path, lambda: _read_hdf5(path, fields)


def _create_minari_directory(dataset, layout):
    (directory := create_path() / "data").mkdir(parents=True)
    counts = {"total_episodes": int(dataset["episode_ids"][-1]) + 1, "total_steps": len(dataset["steps"])}
    from minari.serialization import serialize_space

    env = gymnasium.make(DRIFT)
    spaces = {name: serialize_space(getattr(env, name)) for name in ("observation_space", "action_space")}
    fields = {"data_format": layout, "dataset_id": "sweep-v0", "minari_version": "0.5.0"}
    (directory / "metadata.json").write_text(json.dumps(counts | spaces | fields))
    return directory


def minari_hdf5(dataset):
    directory = _create_minari_directory(dataset, "hdf5")
    fields = {
        f"episode_{index}/{name}": values
        for index, episode in enumerate(_split_episodes(dataset))
        for name, values in episode.items()
    }
    with h5py.File(directory / "main_data.hdf5", "w") as file:
        file.update(fields)
    return directory, lambda: _read_hdf5(directory / "main_data.hdf5", fields)


def _minari_tables(layout, write, read, dataset):
    directory, files = _create_minari_directory(dataset, layout), []
    for index, episode in enumerate(_split_episodes(dataset)):
        padded = {name: np.resize(episode[name], len(episode[name]) + 1) for name in _SCALAR_COLUMNS}
        (directory / str(index)).mkdir()
        files.append(str(directory / str(index) / f"part-0.{layout}"))
        write(pa.table({"observations": _to_arrow_lists(episode["observations"])} | padded), files[-1])
    return directory, lambda: list(map(read, files))


def _write_arrow(table, path):
    with pa.ipc.new_file(path, table.schema) as file:
        file.write(table)


def replay_buffer(dataset):
    """With the fields of Stable-Baselines3's, which needs PyTorch."""
    rings = {name: dataset[name][:, None] for name in ("observations", "next_observations", "rewards")}
    rings |= {
        "actions": dataset["actions"][:, None, None],
        "timeouts": np.float32(dataset["truncations"][:, None]),
    }
    rings["dones"] = np.float32(dataset["terminations"] | dataset["truncations"])[:, None]
    env = gymnasium.make(DRIFT)
    fields = {"observation_space": env.observation_space, "action_space": env.action_space, "n_envs": 1}
    fields |= {"pos": 0, "full": True, "buffer_size": len(dataset["steps"])}
    fields |= {"optimize_memory_usage": False, "handle_timeout_termination": True}
    return types.SimpleNamespace(**rings, **fields), lambda: [ring.copy() for ring in rings.values()]


SOURCES = {
    "csv": csv,
    "csv, decimal commas": european_csv,
    "csv, titled": titled_csv,
    "csv.gz": gzipped_csv,
    f"{_FILE_COUNT} csv files": csv_directory,
    "jsonl": json_lines,
    "json": json_object,
    "parquet": parquet,
    "parquet, text ids": lambda dataset: parquet(_with_text_ids(dataset)),
    "parquet, nested": lambda dataset: parquet(dataset, _with_nested_observations(dataset)),
    "parquet, nulls": lambda dataset: parquet(dataset, _with_nulls(dataset)),
    "parquet, times": lambda dataset: parquet(dataset, _with_times(dataset)),
    "parquet, decimals": lambda dataset: parquet(dataset, _with_decimals(dataset)),
    "pandas": pandas_frame,
    "pandas, text ids": lambda dataset: pandas_frame(_with_text_ids(dataset)),
    "polars": polars_frame,
    "polars, nulls": lambda dataset: polars_frame(dataset, _with_nulls(dataset)),
    "polars, decimals": lambda dataset: polars_frame(dataset, _with_decimals(dataset)),
    "pandas, times": lambda dataset: pandas_frame(dataset, step=_create_timestamps(dataset)),
    "arrays": arrays,
    "list of rows": row_list,
    "npz": npz,
    "hdf5": hdf5,
    "d3rlpy 2": d3rlpy_2,
    "minari hdf5": minari_hdf5,
    "minari arrow": functools.partial(
        _minari_tables, "arrow", _write_arrow, lambda path: pa.ipc.open_file(path).read_all()
    ),
    "minari parquet": functools.partial(
        _minari_tables,
        "parquet",
        pa.parquet.write_table,
        lambda path: pa.parquet.ParquetFile(path).read(use_threads=False),
    ),
    "replay buffer": replay_buffer,
}


def _measure_peer(name, source):
    """These only read: they find no episodes and check nothing."""
    import minari
    import pandas

    if name.startswith("minari"):
        return "Minari", measure_seconds(lambda: list(minari.MinariDataset(source).iterate_episodes()))
    readers = {"parquet": pandas.read_parquet, "jsonl": functools.partial(pandas.read_json, lines=True)}
    read = (readers | dict.fromkeys(("csv", "csv.gz"), pandas.read_csv)).get(name)
    return read and ("pandas", measure_seconds(lambda: read(source)))


def _create_case(name, scale):
    count, env_factory = datasets.BASE_ROWS * scale, open_env_factory(DRIFT)
    source, *reads = SOURCES[name](datasets.generate_arrays(DRIFT, count))
    return Case(
        f"{count:,} rows",
        lambda: hybridrl.load_dataset(source, env_factory),
        lambda _: min(map(measure_seconds, reads)),
        lambda *_: _measure_peer(name, source),
    )


READERS = {name: functools.partial(_create_case, name) for name in SOURCES}
