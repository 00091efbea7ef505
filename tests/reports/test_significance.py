import math

import numpy as np
import pytest
from reports.page_helpers import BASELINE_SUMMARY
from scipy import stats

from hybridrl.reports.significance import compute_verdict
from hybridrl.runs.evaluation.confidence import compute_fixed_interval


def make_summary(policy, offline, **overrides):
    """`policy` is (mean, interval, episodes), and `offline` is (mean, standard deviation, episodes)."""
    keys = ("return_mean", "return_ci", "episodes", "log_return_mean", "log_return_std", "log_episodes")
    return dict(zip(keys, (*policy, *offline), strict=True)) | overrides


def test_the_interval_combines_the_asymmetric_margins_of_both_sides():
    std = 12 * math.sqrt(25) / stats.t.ppf(0.975, 24)  # The offline margin is 12.
    summary = make_summary((100, [65, 105], 50), (70, std, 25), return_std=0.001)
    verdict = compute_verdict(summary)
    assert verdict.difference == pytest.approx((30, 30 - 37, 30 + 13), abs=0.01)
    assert verdict.outcome == "inconclusive"
    assert compute_verdict(summary | {"log_return_mean": 62.9}).outcome == "better"
    assert compute_verdict(summary | {"log_return_mean": 112.9}).outcome == "inconclusive"
    assert compute_verdict(summary | {"log_return_mean": 113.1}).outcome == "worse"


@pytest.mark.slow
@pytest.mark.parametrize(("policy_count", "offline_count"), [(100, 10), (20, 200)])
@pytest.mark.parametrize("failure_rate", [0, 0.05])
def test_equal_policies_rarely_get_a_verdict(policy_count, offline_count, failure_rate):
    rng, trial_count, false_count = np.random.default_rng(0), 400, 0
    for _ in range(trial_count):
        count = policy_count + offline_count
        returns = rng.normal(size=count) - 40 * (rng.random(count) < failure_rate)
        policy, offline = np.split(returns, [policy_count])
        summary = make_summary(
            (policy.mean(), compute_fixed_interval(policy, returns.min(), returns.max()), policy_count),
            (offline.mean(), offline.std(ddof=1), offline_count),
            return_std=policy.std(ddof=1),
        )
        false_count += compute_verdict(summary).outcome != "inconclusive"
    assert false_count <= stats.binom.ppf(0.9999, trial_count, 0.05)


@pytest.mark.parametrize(
    ("policy", "offline", "outcome", "expected_text"),
    [
        ((9, None, 1), (0, 1, 50), "inconclusive", "single episode"),
        ((9, [8, 10], 50), (0, None, 1), "inconclusive", "single episode"),
        ((9, [8, 10], 50), (0, 0, 1), "inconclusive", "single episode"),
        ((9, [8, 10], 50), (0, None, None), "inconclusive", "no recorded standard deviation"),
        ((10, [9.8, 10.2], 100), (8, 1, 25), "better", "a difference of +2 (95% interval 1.541 to 2.459)"),
        ((10, [9.8, 10.2], 100), (8, 10, 25), "inconclusive", "includes 0"),
        ((9, [8, 10], 50), (None, None, 0), "not_comparable", "no log with whole episodes and rewards"),
        ((9, [8, 10], 50), (math.nan, 1, 9), "not_comparable", "no baseline"),
        ((None, None, 0), (0, 1, 50), "not_comparable", "unverified"),
        ((1e300, [9e299, 1e300], 50), (-1e300, 1e299, 50), "better", "1e300"),
    ],
)
def test_outcomes_against_the_offline_dataset(policy, offline, outcome, expected_text):
    verdict = compute_verdict(make_summary(policy, offline))
    assert verdict.outcome == outcome
    assert expected_text in verdict.sentence


@pytest.mark.parametrize(
    ("policy", "offline_mean", "headline"),
    [
        ((500, [485, 500], 100), 500, "The same as the log"),
        ((0.3, [0.3, 0.3], 100), float(np.float32(0.3)), "The same as the log"),
        ((1, [0.97, 1], 100), 0, "Better than the log"),
        ((500, [485, 500], 100), 490, "Cannot tell whether it beats the log"),
    ],
)
def test_constant_returns(policy, offline_mean, headline):
    verdict = compute_verdict(make_summary(policy, (offline_mean, 0, 30), return_std=0))
    assert (verdict.headline, verdict.outcome) == (
        headline,
        "better" if "Better" in headline else "inconclusive",
    )


def test_a_cause_overrides_any_difference_from_the_offline_dataset():
    cause = "All rewards are 0."
    summary = make_summary((9, [8, 10], 50), (0, 0, 50), log_not_comparable_cause=cause, log_return_best=0)
    verdict = compute_verdict(summary)
    assert (verdict.outcome, verdict.detail, verdict.notes) == ("not_comparable", cause, ())


def test_with_a_baseline_the_verdict_uses_the_paired_interval_and_the_log_is_a_note():
    verdict = compute_verdict(BASELINE_SUMMARY)  # The two unpaired intervals overlap.
    assert verdict.outcome == "worse"
    assert verdict.sentence == (
        "Worse than the baseline. The policy averages -85 and the baseline -80: a difference of -5 "
        "(95% interval -6 to -4.5). "
        "The difference is over the 100 seeds that both ran, and assumes that no seed has a larger gap "
        "than those did. Success rate: policy 95% (88.7% to 98.4%), "
        "baseline 90% (82.4% to 95.1%). "
        "Cost: policy 0.5 (0.25 to 0.75), baseline 3 (2 to 4). "
        "Violation rate: policy 0.4% (0.2% to 0.6%), baseline 2.5% (2% to 3%)."
    )
    assert verdict.notes[0].startswith("Better than the log.")


@pytest.mark.parametrize(
    ("overrides", "outcome", "headline"),
    [
        ({"difference_mean": 5, "difference_ci": [0.1, 6]}, "better", "Better than the baseline"),
        ({"difference_ci": [-6, 0]}, "inconclusive", "Cannot tell whether it beats the baseline"),
        ({"difference_ci": None}, "inconclusive", "Cannot tell whether it beats the baseline"),
        (
            {"return_std": 0, "baseline_return_mean": -85, "difference_mean": 0},
            "inconclusive",
            "The same as the baseline",
        ),
        (
            {"baseline_return_mean": None, "difference_mean": None},
            "not_comparable",
            "Not comparable with the baseline",
        ),
        ({"log_not_comparable_cause": "All rewards are 0."}, "worse", "Worse than the baseline"),
    ],
)
def test_outcomes_against_the_baseline(overrides, outcome, headline):
    assert compute_verdict(BASELINE_SUMMARY | overrides)[:2] == (outcome, headline)


@pytest.mark.parametrize(
    ("overrides", "expected_text"),
    [
        ({"log_return_best": 9}, "exceeds even the log's best"),
        ({"log_return_best": 9.9}, "is not distinguishable from the log's best"),
        ({"log_return_best": 10}, "equals the log's best"),
        ({"log_return_best": 11}, "is below the log's best"),
        ({"log_episodes": 5}, "The log has only 5 episodes"),
        (
            {"target_return": 9, "reached_target": True, "return_floor": -3},
            "9 was reached, at an error rate of 5% over the whole run, assuming that no return is below -3.",
        ),
        (
            {"target_success_rate": 0.9, "success_rate": 1, "reached_target": True, "return_floor": 0},
            "success rate of 90% was reached, at an error rate of 5% over the whole run.",
        ),
        ({"target_return": 9, "reached_target": True}, "9 was reached in training."),
        ({"target_return": 11, "reached_target": True}, "the final evaluation is below it"),
        (
            {"target_return": 9, "reached_target": False},
            "was not confirmed, although the mean is high enough",
        ),
        ({"target_return": 10, "reached_target": False}, "at the maximum can never be confirmed"),
        ({"target_return": 11, "reached_target": False}, "11 was not reached"),
        ({"target_return": 9, "target_success_rate": 0.9, "success_rate": 0.5}, "90% were not reached"),
        ({"episodes_cut": 7}, "truncated 7 of 100 evaluation episodes"),
        ({"undetected_failure_rate": 0.0295}, "could have missed a failure that occurs in up to 2.95%"),
        ({"policy_online_steps": 0, "online_steps": 4000}, "4,000 online steps added nothing"),
    ],
)
def test_notes(overrides, expected_text):
    (note,) = compute_verdict(make_summary((10, [9.8, 10.2], 100), (0, 1, 100), **overrides)).notes
    assert expected_text in note


@pytest.mark.parametrize(("policy_steps", "online_steps"), [(0, 0), (250, 4000)])
def test_only_unused_online_steps_get_the_offline_start_note(policy_steps, online_steps):
    steps = {"policy_online_steps": policy_steps, "online_steps": online_steps}
    assert compute_verdict(make_summary((10, [9.8, 10.2], 100), (0, 1, 100), **steps)).notes == ()
