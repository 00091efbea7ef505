from types import SimpleNamespace

from reports.page_helpers import BASELINE_SUMMARY, SUMMARY

from hybridrl.cli.results import describe_run, describe_score

EPISODE_KEYS = ("return_", "episodes", "success_", "cost_", "violation_", "undetected_")
SCORE = {key: value for key, value in BASELINE_SUMMARY.items() if key.startswith(EPISODE_KEYS)}


def describe(summary):
    return describe_run(SimpleNamespace(summary=summary | {"algo": "rlpd"}, folder=None)).splitlines()


def test_a_score_shows_each_metric_with_its_interval_and_no_verdict():
    assert describe_score(SCORE).splitlines() == [
        "Return -85 (95% interval -88.97 to -81.03) over 100 fresh episodes.",
        "Success rate 95% (95% interval 88.7% to 98.4%).",
        "Cost 0.5 (95% interval 0.25 to 0.75).",
        "Violation rate 0.4% (95% interval 0.2% to 0.6%).",
        "100 evaluation episodes could have missed a failure that occurs in up to 2.95% of episodes.",
    ]


def test_a_score_with_a_baseline_has_a_verdict_and_shows_each_metric_once():
    baseline = {
        key: value for key, value in BASELINE_SUMMARY.items() if key.startswith(("baseline_", "difference_"))
    }
    text = describe_score(SCORE | baseline)
    assert text.splitlines()[1].startswith("Worse than the baseline.")
    assert (text.count("Violation rate"), "log" in text) == (1, False)


def test_a_run_reports_total_steps_before_their_split():
    lines = describe(BASELINE_SUMMARY | {"total_steps": 15_280, "repeated_steps": 30})
    assert lines[-1].startswith(
        "rlpd took 15,280 simulator steps in total (1,250 online, 14,000 evaluation, 30 repeated)"
    )


def test_a_released_summary_gets_its_total_from_the_parts():
    assert "15,250 simulator steps in total (1,250 online, 14,000 evaluation)" in describe(SUMMARY)[-1]


def test_a_run_whose_online_steps_added_nothing_says_so():
    assert any("offline start" in line for line in describe(SUMMARY | {"policy_online_steps": 0}))


def test_a_run_without_evaluation_is_unverified():
    assert describe(SUMMARY | {"return_mean": None, "episodes": 0})[0].startswith("The policy is unverified.")
