"""The experiments on exact MDPs, at reduced size."""

import csv
import json
import math

import pytest

import hybridrl
from hybridrl.cli.main import main


@pytest.mark.slow
def test_recovery_costs_the_square_of_the_horizon_offline_and_the_horizon_online():
    findings = hybridrl.reproduce("recovery", settings={"horizons": [4, 32], "epsilon": 1 / 64, "seeds": 60})
    slopes = {"offline FQI": 2, "Hy-Q": 1, "cloning": 2, "DAgger": 1}
    assert findings.summary["slope"] == pytest.approx(slopes, abs=0.2)
    assert [len(axes.containers) for axes in findings.figure.axes] == [2, 2]
    for row in findings.table:
        if slopes[row["method"]] == 1:
            assert row["mean_loss"] == pytest.approx(row["horizon"] / 64)
        else:
            assert row["share_forfeiting"] == pytest.approx(0.5, abs=0.2)


@pytest.mark.slow
def test_regret_is_sublinear_only_against_a_covered_policy():
    findings = hybridrl.reproduce(
        "regret", settings={"sizes": [300, 1000, 3000, 10_000, 30_000], "refits": 10}
    )
    slopes = findings.summary["slope"]
    assert 0.3 < slopes["regret_covered"] <= 0.6
    assert slopes["regret_uncovered"] == pytest.approx(1, abs=0.05)
    assert slopes["regret_of_log_policy"] > 0.9  # So the small gaps alone do not explain the slope.
    assert slopes["offline_bellman_error"] == pytest.approx(-1, abs=0.15)
    assert all(
        row["transfer_covered"] < 5 and row["transfer_uncovered"] == math.inf for row in findings.table
    )
    assert [len(axes.lines) for axes in findings.figure.axes] == [4, 2]


@pytest.mark.slow
def test_only_a_fixed_offline_ratio_prevents_forgetting_in_a_small_class():
    settings = {"rounds": 10, "episodes": 300, "seeds": 2}
    findings = hybridrl.reproduce("forgetting", settings=settings)
    assert [len(axes.lines) for axes in findings.figure.axes] == [3, 3]
    summary = findings.summary
    returns, errors = summary["final_return"], summary["final_offline_bellman_error"]
    assert returns["fixed share"] == 1 and max(returns["pooled buffer"], returns["log dropped"]) <= 0.5
    assert 4 * errors["fixed share"] < errors["pooled buffer"] < errors["log dropped"]
    tabular = hybridrl.reproduce("forgetting", settings=settings | {"capacity": "tabular"})
    assert set(tabular.summary["final_return"].values()) == {1}


@pytest.mark.slow
def test_exploration_beats_the_best_covered_policy():
    findings = hybridrl.reproduce("improvement", settings={"epsilons": [0, 0.2], "rounds": 30, "seeds": 2})
    (greedy, exploring), covered = findings.table, findings.summary["best_covered_return"]
    assert covered - 0.02 < greedy["return"] <= covered + 1e-9
    assert exploring["lowest_return"] > covered + 0.3
    assert findings.summary["transfer_optimal"] == exploring["transfer_learned"] == math.inf
    assert greedy["hybrid_transfer_optimal"] == math.inf
    assert max(exploring["hybrid_transfer_learned"], exploring["hybrid_transfer_optimal"]) < 10
    assert [line.get_label() for line in findings.figure.axes[1].lines] == ["ε = 0: ∞", "ε = 0.2"]


@pytest.mark.slow
def test_oracle_cost_from_the_command_line(tmp_path, capsys):
    command = ["reproduce", "oracle-cost", "--set", "horizons=[4,7]", "--out", str(tmp_path)]
    assert main(command) == 0
    assert capsys.readouterr().out.split()[:4] == ["method", "horizon", "functions", "models"]
    rows = list(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))
    assert [float(row["return"]) for row in rows] == [1] * 8
    slopes = json.loads((tmp_path / "summary.json").read_text())["slope_of_calls"]
    assert slopes["Hy-Q"] < 0.4 < slopes["model-based pessimism"] < 1
    assert 1 < slopes["Bilinear-UCB"] < slopes["model-free pessimism"]
    assert main(command) == 2
    assert "never overwritten" in capsys.readouterr().err


@pytest.mark.slow
def test_reward_agnostic_finetuning_succeeds_where_the_log_and_hyq_do_not():
    settings = {"covered_steps": [2], "gap": 0.25, "epsilon": 0.6, "tuples": 2000, "seeds": 1}
    findings = hybridrl.reproduce("reward-agnostic", settings=settings | {"max_episodes": 4000})
    (row,) = findings.table
    assert row["reward-agnostic"] <= 4000 and row["Hy-Q"] is row["offline only"] is None
    assert (row["sigma"], row["partial_concentrability"]) == pytest.approx((4 / 6, 18))
    assert len(findings.figure.axes[0].get_legend().texts) == 4


@pytest.mark.slow
def test_ftpedel_collects_nothing_under_full_coverage():
    settings = {"covered_steps": [6], "epsilon": 2, "tuples": 5000, "seeds": 1, "max_episodes": 4000}
    (row,) = hybridrl.reproduce("ftpedel", settings=settings).table
    assert row["FTPedel"] == 0 < row["online only"]
    assert row["c_o2o_before"] == row["c_o2o_after"] < 0.01


@pytest.mark.slow
def test_ftpedel_stops_at_max_episodes_and_reports_a_failure():
    settings = {"covered_steps": [0], "epsilon": 1e-6, "tuples": 100, "seeds": 1, "max_episodes": 100}
    (row,) = hybridrl.reproduce("ftpedel", settings=settings).table
    assert row["FTPedel"] is row["online only"] is row["c_o2o_after"] is None


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("recovery", {"epsilon": 0.5}, "must be at most 1"),
        ("recovery", {"horizons": [16]}, "two_or_more_ascending"),
        ("regret", {"sizes": [100, 10**9]}, "Bad setting sizes"),
        ("oracle-cost", {"horizons": [2, 30]}, "Bad setting horizons"),
        ("improvement", {"epsilons": []}, "Bad setting epsilons"),
        ("forgetting", {"rounds": 10**9}, "the limit is"),
        ("ftpedel", {"covered_steps": [7]}, "Bad setting covered_steps"),
        ("lock", {"tuples": 10**12}, "rows are too many"),
        ("lock", {"lock-seed": -1}, "Bad setting lock_seed"),
        ("continuous-lock", {"log_episodes": 10**12}, "rows are too many"),
    ],
)
def test_invalid_settings_are_rejected(name, settings, message):
    with pytest.raises(hybridrl.InputError, match=message):
        hybridrl.reproduce(name, settings=settings)
