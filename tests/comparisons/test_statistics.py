import itertools
from pathlib import Path

import numpy as np
import pytest

from hybridrl.comparisons import statistics
from hybridrl.comparisons.ranking import rank_arms
from hybridrl.comparisons.results import Arm, Comparison, RunResult
from hybridrl.comparisons.statistics import (
    compute_median_cost,
    estimate_interquartile_mean,
    is_significantly_lower,
)

SEEDS = itertools.count()


def test_the_interquartile_mean_drops_a_quarter_at_each_end():
    assert estimate_interquartile_mean([1000, 1, 2, 3, 6, -50, 7, 0]).value == 3
    assert estimate_interquartile_mean([1, 2, 6]).value == 3
    assert estimate_interquartile_mean([4]) == (4, None, None)
    assert estimate_interquartile_mean([1, 5, 2, 9]) == estimate_interquartile_mean([1, 5, 2, 9])


def measure_coverage(seeds):
    intervals = map(estimate_interquartile_mean, np.random.default_rng(1).normal(size=(400, seeds)))
    return np.mean([low <= 0 <= high for _, low, high in intervals])


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [3, 5, 10])
def test_the_interval_covers_the_true_value_with_few_seeds(seeds):
    assert 0.9 <= measure_coverage(seeds) < 1


@pytest.mark.slow
def test_a_plain_bootstrap_interval_undercovers(monkeypatch):
    monkeypatch.setattr(statistics, "compute_t_quantile", lambda *_: 1.959964 * (2 / 3) ** 0.5)
    assert measure_coverage(3) < 0.85


def test_a_miss_counts_as_infinite_in_the_median():
    assert compute_median_cost([10, 20, None]) == 20
    assert compute_median_cost([10, 20, None, None]) is None


def test_significance_needs_four_seeds():
    assert not is_significantly_lower([1, 1, 1], [9, 9, 9])  # One permutation in 20.
    assert is_significantly_lower([1, 2, 3, 4], [5, 6, 7, 8])  # One in 70.
    assert not is_significantly_lower([1, 2, 3, 5], [4, 6, 7, 8])  # Two in 70.
    assert not is_significantly_lower([5, 6, 7, 8], [1, 2, 3, 4])
    assert not is_significantly_lower([1] * 9, [1] * 9)


def make_run(evaluations, reached=False, evaluation_steps=0):
    metrics = [{"online_steps": steps, "return_mean": value} for steps, value in evaluations]
    summary = metrics[-1] | {"reached_target": reached, "total_steps": evaluations[-1][0] + evaluation_steps}
    return RunResult(next(SEEDS), Path(), summary, metrics)


def make_arm(name, *runs):
    return Arm(name, "hyq", "", {}, {}, list(runs))


def test_a_run_that_stopped_keeps_its_last_value_in_the_curve():
    curve = make_arm("a", make_run([(0, 0), (10, 8)]), make_run([(5, 2), (20, 4), (30, 6)])).curve()
    assert (curve.x.tolist(), curve.value.tolist()) == ([5, 10, 20, 30], [1, 5, 6, 7])


def get_ranking(*arms):
    return rank_arms(Comparison("", {item.name: item for item in arms}, {}, [], Path()))[0]


def test_the_ranking_uses_total_steps_to_the_target_and_ranks_failures_last():
    quick = make_arm("quick", *(make_run([(steps, 1)], True) for steps in (5, 6, 7, 8)))
    slow = make_arm("slow", *(make_run([(steps, 5)], True, 100) for steps in (1, 2, 3, 4)))
    result = get_ranking(slow, quick)
    assert result == (
        "quick reached the target in the fewest simulator steps",
        "It is clearly ahead of slow.",
        True,
    )
    quick.runs[0] = RunResult(0, Path(), {}, [], "It diverged.")
    assert not get_ranking(slow, quick).is_clear


def test_two_seeds_are_not_significant():
    result = get_ranking(
        make_arm("low", *[make_run([(1, 0)])] * 2), make_arm("high", *[make_run([(1, 500)])] * 2)
    )
    assert (result.headline, "could be chance" in result.sentence) == ("high has the highest return", True)
