"""The sweep has a row for everything that it promises to time. Nothing is timed here."""

import importlib
import pkgutil
from pathlib import Path
from unittest import mock

import pytest
from data.dataset_samples import make_arrays
from data.layout_writers import WRITERS

import hybridrl
from hybridrl.algorithms.catalogue import LEARNERS
from hybridrl.cli.main import COMMANDS
from hybridrl.data.io import formats, layouts
from hybridrl.oracles.catalogue import ORACLES


@pytest.fixture
def sweep(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    monkeypatch.chdir(tmp_path)
    importlib.import_module("benchmarks.sweep.rows")
    return importlib.import_module("benchmarks.sweep")


def test_every_command_algorithm_and_oracle_has_a_row(sweep):
    groups = {"command": (*COMMANDS, "--help"), "algorithm": LEARNERS, "oracle": ORACLES}
    assert {f"{group} {name}" for group, names in groups.items() for name in names} <= sweep.rows.ROWS.keys()


@pytest.mark.slow
def test_every_reader_is_reached_by_a_row_that_loads_its_whole_dataset(sweep, monkeypatch):
    readers = {}
    module_infos = [
        module_info
        for package in (formats, layouts)
        for module_info in pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    ]
    for module_info in module_infos:
        module = importlib.import_module(module_info.name)
        for name, function in list(vars(module).items()):
            is_defined_here = getattr(function, "__module__", None) == module.__name__
            if (
                is_defined_here
                and name.lstrip("_").startswith("read")
                and name not in ("read_arrays", "read_cells", "read_numeric_columns")
            ):
                readers[f"{module_info.name}.{name}"] = mock.Mock(wraps=function)
                monkeypatch.setattr(module, name, readers[f"{module_info.name}.{name}"])
    columns = sweep.datasets.generate_arrays(sweep.tasks.DRIFT, 400)
    for name, write in sweep.readers.SOURCES.items():
        assert f"reader {name}" in sweep.rows.ROWS
        loaded = hybridrl.load_dataset(write(columns)[0], sweep.tasks.DRIFT)
        assert loaded.episode_returns.sum() == pytest.approx(columns["rewards"].sum(), rel=1e-4), name
    for name, write in WRITERS.items():  # The rows of `loading.py --layouts`.
        write(Path(name), make_arrays(3, 2, include=("episode", "step", "done")))
        assert len(hybridrl.load_dataset(name)) == 5, name
    assert len(readers) >= 10
    assert [name for name, reader in readers.items() if not reader.called] == []
