"""The comparison on three offline datasets, at a tiny size."""

import json

import numpy as np
import pytest

import hybridrl
from hybridrl.envs.vault import expert
from hybridrl.experiments import mixtures

TRAINING = {"offline_updates": 1, "check_episodes": 1, "episode_limit": 20, "batch_size": 8, "hidden": [8]}
TINY = {"steps": 64, "log_size": 400, "seeds": 1, "test_episodes": 2, "jobs": 1, "training": TRAINING}


@pytest.mark.slow
def test_datasets_have_equal_size_and_their_random_fraction():
    datasets = mixtures.make_datasets(2000, seed=0)
    for name, random_fraction in {"easy": 0, "medium": 0.2, "hard": 0.5}.items():
        rows = datasets[name].transitions()
        agrees = np.array([expert(frame) for frame in rows.observations]) == rows.actions
        assert len(agrees) == 2000
        assert 1 - agrees.mean() == pytest.approx(random_fraction * 4 / 5, abs=0.02)


def test_evaluations_in_a_bin_are_weighted_by_episode_count():
    rows = [(0, 1.0, 3), (20, 2.0, 3), (100, 6.0, 1), (800, 9.0, 5)]
    evaluations = [dict(zip(("online_steps", "return_mean", "episodes"), row, strict=True)) for row in rows]
    assert mixtures.bin_evaluations(evaluations, steps=800).tolist() == [[0, 40, 800], [1, 3, 9]]


@pytest.mark.slow
def test_interrupted_comparison_resumes_and_is_never_overwritten(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # The runs' time is nearly all compilation.

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(mixtures, "_draw_figure", interrupt)
        hybridrl.reproduce("mixtures", tmp_path, settings=TINY)
    finished = {file: file.read_bytes() for file in tmp_path.glob("comparison/runs/*/*/summary.json")}
    assert len(finished) == 14
    with pytest.raises(hybridrl.InputError, match="steps was 64 and is now 128"):
        hybridrl.reproduce("mixtures", tmp_path, settings=TINY | {"steps": 128})

    findings = hybridrl.reproduce("mixtures", tmp_path, settings=TINY)
    assert all(file.read_bytes() == content for file, content in finished.items())
    budgets = {"deep-hyq": 64, "dqfd": 64, "bc": 0, "cql": 0}
    assert {(row["log"], row["algo"]): row["online_steps"] for row in findings.table} == {
        **{
            (dataset_name, algo): steps
            for dataset_name in ("easy", "medium", "hard")
            for algo, steps in budgets.items()
        },
        **{(None, "dqn"): 64, (None, "rnd"): 64},
    }
    assert all(row["total_steps"] > row["online_steps"] for row in findings.table)
    summary = json.loads((tmp_path / "summary.json").read_text())
    for axes, dataset_return in zip(findings.figure.axes, summary["log_returns"].values(), strict=True):
        lines = {line.get_label(): line.get_ydata() for line in axes.lines}
        assert lines.keys() == {*mixtures.ALGOS, "expert", "log"}
        assert (lines["expert"][0], lines["log"][0]) == (summary["expert_return"], dataset_return)
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")

    with pytest.raises(hybridrl.InputError, match="never overwritten"):
        hybridrl.reproduce("mixtures", tmp_path, settings=TINY)
