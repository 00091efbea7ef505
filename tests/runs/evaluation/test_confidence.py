import math

import numpy as np
import pytest
import scipy.stats

from hybridrl.core.statistics import compute_t_quantile
from hybridrl.runs.evaluation.confidence import (
    compute_fixed_interval,
    compute_sequential_interval,
    compute_stake,
    compute_student_interval,
    count_required_episodes,
)

BET_FRACTIONS = 0.999 * (1 - ((np.arange(128) + 0.5) / 128) ** 8)


def compute_wealth(values, floor, mean):
    return np.mean([np.prod(1 + bet * ((values - floor) / (mean - floor) - 1)) for bet in BET_FRACTIONS])


@pytest.mark.parametrize("degrees", [1, 2, 9, 99, 100_000])
@pytest.mark.parametrize("probability", [0.8, 0.95, 0.975])
def test_the_t_quantile_matches_scipy(probability, degrees):
    expected = scipy.stats.t.ppf(probability, degrees)
    assert compute_t_quantile(probability, degrees) == pytest.approx(expected, 1e-4)


def test_the_student_interval():
    assert compute_student_interval(np.array([1.0, 2, 6])) == pytest.approx([-3.572, 9.572], abs=1e-3)
    assert compute_student_interval(np.ones(1)) is None


@pytest.mark.parametrize(("success_count", "count"), [(0, 20), (1, 20), (7, 10), (50, 100), (100, 100)])
def test_the_fixed_interval_of_two_values_is_clopper_and_pearsons(success_count, count):
    values = np.where(np.arange(count) < success_count, 7.0, -3.0)
    expected = 10 * np.array(scipy.stats.binomtest(success_count, count).proportion_ci()) - 3
    assert compute_fixed_interval(values, -3, 7) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("test_number", [1, 2, 10])
def test_the_wealth_at_a_sequential_bound_is_the_inverse_of_its_error_rate(test_number):
    values = np.random.default_rng(0).uniform(2, 9, 40)
    lower, upper = compute_sequential_interval(values, -1, 10, test_number)
    expected = pytest.approx(test_number * (test_number + 1) / 0.025, 1e-5)
    assert (compute_wealth(values, -1, lower), compute_wealth(-values, -10, -upper)) == (expected, expected)


@pytest.mark.parametrize(("value", "floor", "target"), [(500, 0, 475), (1, 0, 0.9), (-90, -500, -100)])
def test_a_constant_policy_is_confirmed_once_its_wealth_reaches_the_threshold(value, floor, target):
    count = count_required_episodes(np.array([value]), floor, target, stake=0.875)
    wealths = [0.875 * compute_wealth(np.full(n, value), floor, target) for n in (count - 1, count)]
    assert wealths[0] < 1 / 0.045 <= wealths[1]
    optimal_count = math.log(1 / 0.05) / math.log((value - floor) / (target - floor))
    assert optimal_count < count < 1.2 * optimal_count


def test_no_number_of_episodes_confirms_a_target_at_their_mean():
    assert count_required_episodes(np.ones(5), 0, 1, 1) == math.inf
    assert count_required_episodes(np.array([0, 1.0]), 0, 0.5, 1) == math.inf


def test_lost_stakes_never_exhaust_the_capital():
    capital = 1.0
    for number in range(1, 50):
        assert compute_stake(capital) == pytest.approx(1 / number**3 - 1 / (number + 1) ** 3)
        capital -= compute_stake(capital)


def test_the_error_rate_holds_over_many_tests_that_stop_whenever_they_like():
    """The mean equals the target. Each of 30 tests looks after every episode, and gives up on a loss."""
    rng, error_count = np.random.default_rng(0), 0
    for _ in range(400):
        capital = 1.0
        for outcomes in rng.random((30, 60, 1)) < 0.8:
            wealths = np.cumprod(1 + BET_FRACTIONS[::-4] * (outcomes / 0.8 - 1), axis=0).mean(-1)
            wealths = wealths[: 1 + np.argmax(np.append(wealths[:-1] < 1, True))]
            if (stake := compute_stake(capital)) * wealths.max() >= 1 / 0.045:
                error_count += 1
                break
            capital -= stake * (1 - min(wealths[-1], 1))
    assert error_count <= 0.07 * 400  # 4.5%, and two and a half standard errors.


@pytest.mark.parametrize("count", [5, 30, 200])
@pytest.mark.parametrize("distribution", [(0.05, 3), (0.5, 0.5), (2, 5), (30, 1), (3, 0.02)])
def test_the_fixed_interval_covers_the_mean_of_skewed_returns(distribution, count):
    samples = np.random.default_rng(0).beta(*distribution, (300, count))
    intervals = np.array([compute_fixed_interval(values, 0, 1) for values in samples])
    mean = distribution[0] / sum(distribution)
    assert np.mean((intervals[:, 0] <= mean) & (mean <= intervals[:, 1])) >= 0.93
