"""Numeric tables bypass DuckDB, and must give the same arrays as it does."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from data.dataset_samples import make_arrays

from hybridrl import InputError, load_dataset
from hybridrl.data.io.formats import arrow_tables, duckdb_tables
from hybridrl.data.io.formats.arrow_columns import convert_to_numpy
from hybridrl.data.schema.column_mapping import ColumnOptions


def make_frame(**changes):
    arrays = make_arrays(3, 9, include=("episode", "step", "done"))
    x, y = arrays.pop("obs").T
    return pd.DataFrame({"obs_0": x, "obs_1": y, "note": "text"} | arrays | changes)


def assert_raw_datasets_equal(actual, expected):
    assert (actual.layout, actual.names, actual.unused_columns) == (
        expected.layout,
        expected.names,
        expected.unused_columns,
    )
    assert actual.row_numbers.tolist() == expected.row_numbers.tolist()
    assert actual.arrays.keys() == expected.arrays.keys()
    for role, values in expected.arrays.items():
        np.testing.assert_array_equal(actual.arrays[role], values, strict=True)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"reward": [np.nan, *range(11)]},
        {"reward": pd.array([None, *range(11)], "Int64")},
        {"done": [None, *[False] * 10, True]},
        {"action": [[0.5, None]] * 12},
        {"episode": list("aaabbbbbbbbb")},
        {"episode": ["7.0", "7", " 7", *"b" * 9]},
        {"episode": pd.Categorical(list("aaabbbbbbbbb"))},
        {"episode": np.repeat([1.0, 2.0], [3, 9])},
        {"action": [[0.5, 1.5]] * 12},
        {"action": [[0.5, 1.5]] * 11 + [None]},
        {"next_obs": [{"arm": {"x": 1.5, "y": [2, 3]}, "on": True}] * 12},
        {"next_obs": [{"arm": 1.5}] * 11 + [None]},
        {"step": pd.date_range("2024-03-31", periods=12, freq="250ms")},
        {"step": pd.date_range("2024-03-31", periods=12, freq="30min", tz="Europe/Paris", unit="ms")},
        {"step": [None, *pd.date_range("1969-12-31", periods=11, freq="D")]},
    ],
    ids=[
        "plain",
        "nan",
        "null",
        "null flag",
        "null entry",
        "named",
        "numbers as text",
        "categories",
        "real ids",
        "lists",
        "null list",
        "structs",
        "null struct",
        "times",
        "times in a zone",
        "null time",
    ],
)
def test_direct_read_matches_duckdb(tmp_path, changes):
    frame = make_frame(**changes)
    frame.to_parquet(path := tmp_path / "log.parquet", row_group_size=5)
    assert_raw_datasets_equal(
        arrow_tables.read_parquet(path, ColumnOptions()), duckdb_tables.read_parquet(path, ColumnOptions())
    )
    for item in (frame, pl.from_pandas(frame)):
        assert_raw_datasets_equal(
            arrow_tables.read_frame(item, ColumnOptions()), duckdb_tables.read_frame(item, ColumnOptions())
        )


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        ([index % 3 == 0 for index in range(20)], pa.bool_()),
        (list(range(20)), pa.int16()),
        *(
            ([[index, -index] for index in range(20)], kind)
            for kind in (pa.list_(pa.float32()), pa.list_(pa.float32(), 2), pa.large_list(pa.int8()))
        ),
    ],
)
def test_sliced_arrow_chunks_keep_their_offsets(cells, kind):
    array = pa.array(cells, kind)
    assert (
        convert_to_numpy(pa.chunked_array([array[11:], array[:0], array[3:5]])).tolist()
        == cells[11:] + cells[3:5]
    )


@pytest.mark.parametrize("chunks", [[[[1], [1, 2]]], [[[1]], [[1, 2]]], [[[1], None]], [["1"]]])
def test_ragged_lists_and_text_are_not_converted(chunks):
    assert convert_to_numpy(pa.chunked_array(chunks)) is None


def test_duration_column_orders_rows(tmp_path):
    frame = make_frame(step=pd.to_timedelta(20 * np.arange(12), "ms"))
    expected, reversed_frame = (
        load_dataset(make_frame()).table.rewards,
        frame.sort_values(["episode", "step"], ascending=[True, False]),
    )
    reversed_frame.to_parquet(path := tmp_path / "log.parquet")
    for item in (reversed_frame, pl.from_pandas(reversed_frame), path):
        assert load_dataset(item).table.rewards.tolist() == expected.tolist()


def test_dataset_is_independent_of_later_frame_edits():
    rewards = np.ones(12, np.float32)
    frame = pd.DataFrame({"obs": np.arange(12.0), "action": 0, "reward": rewards, "done": True}, copy=False)
    dataset = load_dataset(frame)
    rewards[:] = 7
    assert (frame["reward"] == 7).all() and (dataset.table.rewards == 1).all()


def test_error_numbers_rows_from_one():
    with pytest.raises(InputError, match="row 2, column 'obs_1'"):
        load_dataset(make_frame(obs_1=[0, np.inf, *range(10)]))


@pytest.mark.parametrize("blank", [None, "n/a"])
def test_blank_episode_name_is_rejected(blank):
    with pytest.raises(InputError, match="row 12, column 'episode': the value is blank"):
        load_dataset(make_frame(episode=["a"] * 11 + [blank]))
