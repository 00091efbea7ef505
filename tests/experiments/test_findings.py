"""The result of multi-run experiments."""

import json
import math
import sys
from dataclasses import dataclass

import numpy as np
import pytest

import hybridrl
from hybridrl import InputError
from hybridrl.core.settings import Count
from hybridrl.experiments.findings import Findings, create_figure, fit_log_slope, prepare_experiment


@dataclass(frozen=True)
class Config:
    log_size: Count = 3


def create_findings():
    table = [{"method": "a, b", "loss": np.float64(0.123456)}, {"method": "c", "loss": None}]
    summary = {"gap": math.inf, "runs": np.int64(2)}
    return Findings("trial", Config(), table, summary, lambda: create_figure("Loss")[0])


@pytest.mark.slow
def test_output_directory_has_a_figure_a_table_and_strict_json(tmp_path):
    saved = create_findings().save(tmp_path)
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "table.csv").read_text() == 'method,loss\n"a, b",0.123456\nc,\n'
    assert json.loads((tmp_path / "summary.json").read_text()) == {
        "format_version": 1,
        "experiment": "trial",
        "settings": {"log_size": 3},
        "gap": "inf",
        "runs": 2,
    }
    assert str(saved).splitlines()[:5] == [
        "method    loss",
        "a, b    0.1235",
        "c            -",
        "",
        "gap: inf",
    ]
    with pytest.raises(InputError, match="never overwritten"):
        create_findings().save(tmp_path)


@pytest.mark.slow
def test_without_matplotlib_results_are_saved_and_the_warning_explains_how_to_get_the_figure(
    tmp_path, monkeypatch, caplog
):
    settings = {"horizons": [2, 3]}
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "matplotlib.figure", None)
        findings = hybridrl.reproduce("oracle-cost", tmp_path, settings=settings)
        with pytest.raises(InputError, match="Drawing a figure needs the 'plot' extra"):
            _ = findings.figure
    assert [row["return"] for row in findings.table] == [1] * 8
    assert sorted(path.name for path in tmp_path.iterdir()) == ["summary.json", "table.csv"]
    assert "needs the 'plot' extra" in caplog.text
    assert "move table.csv and summary.json away and repeat the command" in caplog.text

    for path in tmp_path.iterdir():
        path.unlink()
    hybridrl.reproduce("oracle-cost", tmp_path, settings=settings)
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")


def test_validation_precedes_the_computation(tmp_path):
    assert prepare_experiment(Config, {"log_size": "5"}, tmp_path / "new") == Config(5)
    (tmp_path / "file").touch()
    for settings, out, message in [
        ({}, tmp_path, "never overwritten"),
        ({}, tmp_path / "file" / "below", "Cannot create the output directory"),
        ({"log_sizes": 1}, tmp_path / "unmade", "Did you mean 'log_size'"),
        ({"log_size": 0}, tmp_path / "unmade", "Bad setting log_size=0"),
    ]:
        with pytest.raises(InputError, match=message):
            prepare_experiment(Config, settings, out)
    assert not (tmp_path / "unmade").exists()


def test_fit_log_slope_recovers_a_power_law():
    assert fit_log_slope([1, 10, 100], [3, 300, 30_000]) == pytest.approx(2)
    assert fit_log_slope([1, 10], [0, 1]) is None
