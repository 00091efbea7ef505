"""Each layout gives the transitions of the arrays that it was written from."""

import json
import pickle
import shutil

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import zarr
from data.dataset_samples import assert_transitions_equal, make_arrays, make_env
from data.layout_writers import (
    WRITERS,
    make_frame,
    make_table,
    write_matlab,
    write_parquet,
    write_robomimic,
    write_zarr,
)
from gymnasium import spaces

from hybridrl import InputError, load_dataset

# Eleven episodes, so that demo_10 must follow demo_9. The observations need all digits of a float32.
ARRAYS = make_arrays(4, 2, *[3] * 9, include=("episode", "step", "done"))
ARRAYS["obs"] /= 7


def assert_equals_arrays(source, **options):
    expected = load_dataset(ARRAYS, make_env())
    assert_transitions_equal(load_dataset(source, make_env(), **options), expected)


@pytest.mark.parametrize("name", WRITERS)
def test_layout_round_trip(tmp_path, name):
    WRITERS[name](tmp_path / name, ARRAYS)
    assert_equals_arrays(tmp_path / name)
    assert_equals_arrays(tmp_path)


@pytest.mark.parametrize("name", ["log.csv.zst", "log.xlsx", "log.feather", "log.mat", "rllib.json"])
def test_truncated_file_is_rejected(tmp_path, name):
    WRITERS[name](path := tmp_path / name, ARRAYS)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(InputError, match="truncated or damaged"):
        load_dataset(path)


def test_list_of_rows():
    rows = [dict(zip(ARRAYS, row, strict=True)) | {"info": {}} for row in zip(*ARRAYS.values(), strict=True)]
    assert_equals_arrays(rows)
    assert_equals_arrays(
        [row | {"action": ["left", "right"][row["action"]]} for row in rows],
        category={"action": "left,right"},
    )
    final_row = {"obs": [9, 9], "episode": 0, "step": 4, "done": True}
    assert load_dataset([*rows[:4], final_row]).transitions().next_observations[-1].tolist() == [9, 9]


def test_text_part_of_an_observation_is_omitted(caplog):
    env = make_env(spaces.Dict(direction=spaces.Discrete(4), mission=spaces.Text(9)))
    rows = [
        {"obs": {"direction": step, "mission": "go"}, "action": 0, "done": step == 1} for step in range(2)
    ]
    assert load_dataset(rows, env).transitions().observations.keys() == {"direction"}
    assert "'mission' (Text)" in caplog.text


def test_arrow_stream_with_list_columns(tmp_path):
    table = make_table(ARRAYS)
    with pa.ipc.new_stream(tmp_path / "log.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=5)
    assert_equals_arrays(tmp_path / "log.arrow")


def test_rllib_table_with_tensor_columns(tmp_path):
    table = make_table(ARRAYS).rename_columns({"episode": "eps_id", "done": "terminateds"})
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(ARRAYS["obs"])
    write_parquet(tmp_path / "log.parquet", table.set_column(0, "obs", tensors))
    assert_equals_arrays(tmp_path / "log.parquet")


def test_compressed_rllib_observations_are_rejected(write_file):
    for batch in ({"type": "SampleBatch", "actions": [0]}, {"actions": 0}):
        with pytest.raises(InputError, match=r"pickle.*output_compress_columns"):
            load_dataset(write_file(json.dumps(batch | {"obs": "BCJNGGhA"}), "log.jsonl"))


def test_matlab_struct(tmp_path):
    write_matlab(tmp_path / "struct.mat", {"run": ARRAYS})
    assert_equals_arrays(tmp_path / "struct.mat")


def test_matlab_limit_applies_after_decompression(tmp_path, monkeypatch):
    write_matlab(tmp_path / "log.mat", {"run": {"obs": np.zeros((10, 10**5)), "action": np.zeros(10)}})
    monkeypatch.setenv("HYBRIDRL_MEMORY_GB", "0.01")
    with pytest.raises(InputError, match=r"0\.008 GB of variables exceed"):
        load_dataset(tmp_path / "log.mat")


class TestSpreadsheets:
    def test_title_blank_rows_and_several_sheets(self, tmp_path):
        frame = make_frame(ARRAYS)
        with pd.ExcelWriter(path := tmp_path / "log.xlsx") as writer:
            pd.DataFrame({"Notes": ["Run 7"]}).to_excel(writer, sheet_name="About")
            pd.DataFrame({"Title": []}).to_excel(writer, sheet_name="Monday", index=False)
            frame[:3].to_excel(writer, sheet_name="Monday", startrow=2, startcol=1, index=False)
            frame[3:5].to_excel(writer, sheet_name="Monday", startrow=8, startcol=1, index=False)
            frame[5:].astype(str).to_excel(writer, sheet_name="Tuesday", index=False)
        assert_equals_arrays(path)
        assert "sheet 'About'" in load_dataset(path).sources[0].resolved.report.rules[0]

    def test_error_names_the_sheet_and_its_row(self, tmp_path):
        frame = make_frame(ARRAYS).astype(object)
        frame.loc[5, "obs_1"] = "Bad Input"
        frame.to_excel(tmp_path / "log.xlsx", startrow=3)
        with pytest.raises(InputError, match="sheet 'Sheet1': In row 10, column 'obs_1': 'Bad Input'"):
            load_dataset(tmp_path / "log.xlsx")

    def test_distant_cell_is_rejected_only_if_it_has_a_value(self, tmp_path, monkeypatch):
        monkeypatch.setenv("HYBRIDRL_MEMORY_GB", "1")
        for name, value in (("blank.xlsx", ""), ("stray.xlsx", "note")):
            with pd.ExcelWriter(tmp_path / name, engine="xlsxwriter") as writer:
                make_frame(ARRAYS).to_excel(writer, index=False)
                writer.sheets["Sheet1"].write("XFD2000", value, writer.book.add_format({"bold": True}))
        assert_equals_arrays(tmp_path / "blank.xlsx")
        with pytest.raises(InputError, match="2,000 rows and 16,384 columns"):
            load_dataset(tmp_path / "stray.xlsx")


class TestZarr:
    def test_version_3_in_a_zip_archive(self, tmp_path):
        write_zarr(tmp_path / "log.zarr", ARRAYS, zarr_format=3)
        assert_equals_arrays(shutil.make_archive(tmp_path / "log.zarr", "zip", tmp_path, "log.zarr"))

    def test_pickle_codec_is_rejected(self, tmp_path):
        zarr.open_group(tmp_path, mode="w", zarr_format=2)
        for name in ("obs", "action"):
            zarr.save_array(tmp_path / name, np.zeros(2), zarr_format=2)
        metadata = json.loads((tmp_path / "obs/.zarray").read_text())
        (tmp_path / "obs/.zarray").write_text(json.dumps(metadata | {"compressor": {"id": "pickle"}}))
        (tmp_path / "obs/0").write_bytes(pickle.dumps(np.ones(2)))
        with pytest.raises(InputError, match="pickle'"):
            load_dataset(tmp_path)

    def test_episode_ends_must_match_the_rows(self):
        with pytest.raises(InputError, match="rise to 5, the number of actions, but its last is 4"):
            load_dataset(make_arrays(5, include=()) | {"episode_ends": [2, 4]})


class TestHdf5:
    def test_robomimic_success_flags_do_not_split_demonstrations(self, tmp_path):
        write_robomimic(tmp_path / "log.hdf5", ARRAYS | {"done": ARRAYS["step"] > 0})
        assert_equals_arrays(tmp_path / "log.hdf5")

    @pytest.mark.parametrize("name", ["rewards", "data/demo_1/rewards"])
    @pytest.mark.parametrize("cause", ["is a virtual dataset", "has external storage", "is a link"])
    def test_other_files_are_never_read(self, tmp_path, name, cause):
        with h5py.File(other := str(tmp_path / "other.h5"), "w") as file:
            file["values"] = np.ones(2)
        if name != "rewards":
            write_robomimic(tmp_path / "log.h5", ARRAYS)
        with h5py.File(tmp_path / "log.h5", "a") as file:
            file.update(observations=[0, 1], actions=[0, 1])
            file.pop(name, None)
            if cause == "is a link":
                file[name] = h5py.ExternalLink(other, "values")
            elif cause == "has external storage":
                file.create_dataset(name, (2,), "u1", external=[(other, 0, 2)])
            else:
                layout = h5py.VirtualLayout((2,), "f8")
                layout[:] = h5py.VirtualSource(other, "values", (2,))
                file.create_virtual_dataset(name, layout)
        with pytest.raises(InputError, match=f"'{name}' {cause}"):
            load_dataset(tmp_path / "log.h5")
