"""Invalid files, memory limits and lazy imports of readers."""

import gzip
import io
import json
import pickle
import shutil
import subprocess
import sys
import zipfile
from compression import zstd

import h5py
import numpy as np
import pytest
from data.dataset_samples import (
    assert_transitions_equal,
    make_arrays,
    make_env,
    make_random_dataset,
)
from gymnasium import spaces

from hybridrl import InputError, load_dataset
from hybridrl.cli.main import main

SUFFIXES = [".npz", ".h5", ".parquet", ".csv"]


@pytest.fixture
def get_inspect_error(capsys):
    def get_inspect_error(path):
        status = main(["inspect", str(path)])
        output, message = capsys.readouterr()
        assert (status, output, message.count("\n")) == (2, "", 1)
        assert str(path) in message
        return message.replace(str(path), "")

    return get_inspect_error


@pytest.fixture
def save_sample(tmp_path):
    def save_sample(suffix):
        make_random_dataset(make_env(), (50, 50)).save(path := tmp_path / f"good{suffix}")
        return path

    return save_sample


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_truncated_files_are_rejected(get_inspect_error, write_file, save_sample, suffix):
    assert "truncated" in get_inspect_error(
        write_file(save_sample(suffix).read_bytes()[:-40], f"cut{suffix}")
    )


def test_truncated_streams_and_directories_are_rejected(get_inspect_error, write_file, save_sample):
    assert "truncated" in get_inspect_error(
        write_file(gzip.compress(save_sample(".csv").read_bytes())[:-900], "cut.csv.gz")
    )
    assert "truncated" in get_inspect_error(
        write_file('{"obs": 1, "action": 0}\n{"obs": 2, "act', "cut.jsonl")
    )
    main_data = save_sample("-v0") / "data/main_data.hdf5"
    main_data.write_bytes(main_data.read_bytes()[:3000])
    assert "truncated" in get_inspect_error(main_data.parents[1])


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".jsonl", ".csv.gz"])
def test_empty_files_are_rejected(get_inspect_error, write_file, suffix):
    assert "empty" in get_inspect_error(write_file("", f"log{suffix}"))


@pytest.mark.parametrize("text", ["\n\n", "obs_0,action,reward\n"])
def test_tables_without_rows_are_rejected(get_inspect_error, write_file, text):
    assert "no rows" in get_inspect_error(write_file(text))


@pytest.mark.parametrize("actual_suffix", SUFFIXES)
def test_suffix_that_contradicts_the_content_is_rejected(get_inspect_error, save_sample, actual_suffix):
    path = save_sample(actual_suffix)
    for suffix in set(SUFFIXES) - {actual_suffix}:
        message = get_inspect_error(shutil.copy(path, path.with_name(f"renamed{suffix}")))
        assert "It is not" in message or f"not the {suffix} file" in message


def test_non_dataset_paths_are_rejected(get_inspect_error, write_file, tmp_path, minari_root):
    assert "No such file" in get_inspect_error(tmp_path / "absent.csv")
    assert "contains no dataset" in get_inspect_error(write_file("", "notes/a.md").parent)
    assert "minari download" in get_inspect_error("D4RL/absent-v0")
    assert "'.docx' is not a known dataset format" in get_inspect_error(write_file(b"PK\x03\x04", "log.docx"))


class FileCreatingPickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_nothing_is_unpickled(get_inspect_error, write_file, tmp_path):
    payload = FileCreatingPickle(tmp_path / "created")
    for name in ("buffer.pkl", "log.npz", "log.csv"):
        assert "pickle" in get_inspect_error(write_file(pickle.dumps(payload), name))
    payloads = np.array([payload] * 3)
    np.savez(tmp_path / "needed.npz", **make_arrays(3) | {"obs": payloads})
    assert "'obs' is a pickle" in get_inspect_error(tmp_path / "needed.npz")
    np.savez(tmp_path / "beside.npz", **make_arrays(3), infos=payloads)
    assert len(load_dataset(tmp_path / "beside.npz")) == 3
    assert not payload.path.exists()


def test_module_named_by_a_file_is_not_imported(save_sample, write_file, tmp_path, monkeypatch):
    write_file("", "named_by_a_file.py")
    monkeypatch.syspath_prepend(tmp_path)
    path = save_sample("-v0") / "data/metadata.json"
    metadata = {key: value for key, value in json.loads(path.read_text()).items() if key.startswith("total")}
    spec = {"id": "named_by_a_file:Task-v0", "entry_point": "named_by_a_file:Task"}
    path.write_text(json.dumps(metadata | {"env_spec": json.dumps(spec)}))
    assert main(["inspect", str(path.parent)]) == 0
    assert "named_by_a_file" not in sys.modules


class TestMemoryLimits:
    @pytest.mark.parametrize(
        ("shape", "cause"), [((10**12, 2), "rows are too many"), ((3, 10**15), "fits neither")]
    )
    def test_hdf5_shape_over_the_limit_is_rejected(self, get_inspect_error, tmp_path, shape, cause):
        with h5py.File(tmp_path / "huge.h5", "w") as file:
            file.create_dataset("observations", shape, "f4", chunks=(1, 2))
            file["actions"] = [0, 1, 0]
        assert cause in get_inspect_error(tmp_path / "huge.h5")

    def test_npz_shape_larger_than_its_data_is_rejected(self, get_inspect_error, tmp_path):
        header = io.BytesIO()
        np.lib.format.write_array_header_1_0(
            header, {"descr": "<f4", "fortran_order": False, "shape": (3, 10**12)}
        )
        with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive:
            archive.writestr("obs.npy", header.getvalue())
            archive.writestr("action.npy", header.getvalue())
        assert "less data than its shape" in get_inspect_error(tmp_path / "huge.npz")

    @pytest.mark.parametrize(
        ("suffix", "cause"), [(".csv", "read in memory"), (".parquet", "rows are too many")]
    )
    def test_table_larger_than_memory_is_rejected(
        self, get_inspect_error, save_sample, monkeypatch, suffix, cause
    ):
        path = save_sample(suffix)
        monkeypatch.setenv("HYBRIDRL_MEMORY_GB", "1e-6")
        assert cause in get_inspect_error(path)

    @pytest.mark.parametrize(
        ("name", "text", "cause"),
        [
            ("log.json.gz", b'{"obs":' + b" " * 2_000_000, "uncompressed text exceeds"),
            ("log.csv.zst", b"obs,action\n" + b"0,0\n" * 500_000, "uncompressed text exceeds"),
            ("log.csv.gz", b"obs,action\n" + b"0,0\n" * 50_000, "50,001 rows are too many"),
        ],
        ids=["json", "zstd", "rows"],
    )
    def test_limits_apply_after_decompression(
        self, get_inspect_error, write_file, monkeypatch, name, text, cause
    ):
        monkeypatch.setenv("HYBRIDRL_MEMORY_GB", "1e-3")
        assert cause in get_inspect_error(
            write_file((gzip if name.endswith("gz") else zstd).compress(text), name)
        )

    def test_oversized_text_rows_are_rejected(self, get_inspect_error, write_file, tmp_path):
        assert "longer than 2 MB" in get_inspect_error(write_file(f'obs,action\n"{[1] * 900_000}",0\n'))
        with pytest.raises(InputError, match="too long to be read back"):
            make_random_dataset(make_env(spaces.Box(0, 255, (500, 500), np.uint8)), (1,)).save(
                tmp_path / "a.csv"
            )

    @pytest.mark.parametrize("name", ["log.npz", "log.h5", "log-v0"])
    def test_arrays_larger_than_memory_are_mapped(self, tmp_path, monkeypatch, name):
        dataset = make_random_dataset(make_env(spaces.Box(0, 255, (64, 64), np.uint8)), (40, 40))
        dataset.save(tmp_path / name)
        monkeypatch.setenv("HYBRIDRL_MEMORY_GB", "1e-4")
        loaded = load_dataset(tmp_path / name)
        assert isinstance(loaded.table.observations[""], np.memmap)
        assert_transitions_equal(loaded, dataset)


_IMPORT_SCRIPT = """
import os, sys
from hybridrl import load_dataset

for path in sys.argv[1:]:
    if os.fork() == 0:  # Each child starts with only the base imports.
        load_dataset(path).problems
        print(*sys.modules, flush=True)
        os._exit(0)
    os.wait()
"""


@pytest.mark.slow
def test_loading_imports_only_the_library_of_its_format(save_sample):
    expected = {".npz": set(), ".h5": {"h5py"}, ".csv": {"duckdb"}, ".parquet": {"pyarrow"}, "-v0": {"h5py"}}
    output = subprocess.check_output(
        [sys.executable, "-c", _IMPORT_SCRIPT, *map(save_sample, expected)], text=True
    )
    libraries = {"duckdb", "h5py", "jax", "minari", "pandas", "pyarrow", "rich", "scipy"}
    assert [libraries.intersection(line.split()) for line in output.splitlines()] == list(expected.values())
