import math
import re

import pytest
from reports.page_helpers import (
    BASELINE_SUMMARY,
    INJECTION,
    METADATA,
    METRICS,
    SUMMARY,
    ParsedPage,
    render_page,
    render_with_text,
)


def test_the_verdict_comes_first_and_the_evidence_follows():
    page = ParsedPage(render_page())
    assert page.get_texts("h2") == [
        "Better than the log",
        "Learning curve",
        "Bellman errors",
        "Predicted and realised return",
        "Simulator steps by use",
        "Time by phase",
        "Other metrics",
        "Coverage (an estimate)",
        "Data",
    ]
    shown = [
        "Log's mean -300",
        "Log's best episode -71",
        "Target -100",
        "1.0 s · 50%",
        "5,400 · 35.4%",
        "87%",
    ]
    assert set(page.text.splitlines()) >= {*shown, "entropy", "Mean square, log scale", "[64, 64]", "0.10.2"}


def test_the_baseline_success_and_cost_are_shown_with_intervals():
    rows = [
        row | {"success_rate": index / 10, "success_ci": [0, 0.9], "cost_mean": 7}
        for index, row in enumerate(METRICS)
    ]
    page = ParsedPage(render_page(metrics=rows, summary=BASELINE_SUMMARY))
    assert page.get_texts("h2")[:3] == ["Worse than the baseline", "Success and cost", "Learning curve"]
    assert (page.get_texts("dt")[0], page.get_texts("dd")[0]) == ("Total simulator steps", "15,250")
    assert {" -84 to -77", " 88.7% to 98.4%", " 2 to 4", " 0.2% to 0.6%"} <= set(page.get_texts("small"))
    assert {"Baseline -80", "Baseline 90%", "Baseline 3"} <= set(page.get_texts("span"))
    assert "50% (0% to 90%)" in page.get_texts("td")
    assert "success_rate" not in page.text


def test_the_learning_curve_includes_training_episodes():
    rows = [
        row | {"training_return_mean": -450 + index, "training_episodes": 4}
        for index, row in enumerate(METRICS)
    ]
    del rows[0]["training_return_mean"], rows[2]["return_mean"]
    page = ParsedPage(render_page(metrics=rows))
    tooltips = [text for text in page.get_texts("title") if text.startswith("Training episodes")]
    assert tooltips == [f"Training episodes {index - 450} at {250 * index:,}" for index in range(1, 6)]
    assert "training_" not in page.text


def test_an_incomparable_log_is_not_plotted():
    page = ParsedPage(render_page(summary=SUMMARY | {"log_not_comparable_cause": "All rewards are 0."}))
    assert (page.get_texts("h2")[0], page.get_texts("p")[1]) == (
        "Not comparable with the log",
        "All rewards are 0.",
    )
    assert "-300" not in page.get_texts("b")
    assert "Log's" not in page.text


def test_the_page_refers_to_nothing_outside_itself():
    html = render_page()
    page = ParsedPage(html)
    assert not {"src", "href", "style"} & {name for _, attributes in page.elements for name in attributes}
    assert not re.search(r"url\(|@import|://", html)
    assert [
        element
        for element in page.find_elements("meta")
        if element.get("content", "").startswith("default-src 'none'; ")
    ]


def test_user_text_is_escaped():
    injected, harmless = ParsedPage(render_with_text(INJECTION)), ParsedPage(render_with_text("harmless"))
    assert [(name, set(element)) for name, element in injected.elements] == [
        (name, set(element)) for name, element in harmless.elements
    ]
    assert f"<script>.csv\n{INJECTION}" in injected.get_texts("dd")
    assert injected.get_texts("h1") == [f"{INJECTION} on {INJECTION}"]
    assert INJECTION in injected.get_texts("li")


def test_unprintable_text_is_replaced():
    assert "a?\ufffd\ufffdb" in render_with_text("a\udcff\0\u202eb").encode().decode()


def test_an_offline_run_is_drawn_against_updates():
    page = ParsedPage(render_page(metrics=[row | {"online_steps": 0} for row in METRICS]))
    assert page.find_elements("svg")[3]["aria-label"] == "Return against updates"
    assert "Saved policy -85" in page.text


def test_one_evaluation_is_shown_as_numbers_with_the_reference_lines():
    page = ParsedPage(render_page(metrics=METRICS[:1]))
    assert "one evaluation, after 1,000 updates" in page.text
    assert "Log's best episode -71" in page.text
    assert {"-50", "-95"} <= set(page.get_texts("dd"))


def test_a_run_without_a_simulator_is_unverified():
    metrics = [{"online_steps": 0, "updates": updates, "loss": 1 / updates} for updates in (1, 2)]
    summary = SUMMARY | {"return_mean": None, "return_ci": None, "episodes": 0}
    headings = ParsedPage(render_page(METADATA | {"env": None}, metrics, summary)).get_texts("h2")
    assert headings[0] == "The policy is unverified"
    assert "Other metrics" in headings
    assert not {"Learning curve", "Bellman errors"} & set(headings)


def test_a_stopped_run_shows_the_reason_and_the_resume_command():
    stop_record = {"reason": "The disk is full.", "online_steps": 1250}
    page = ParsedPage(
        render_page(METADATA | {"env_id": None}, summary=None, name="my run; x", stop_record=stop_record)
    )
    assert page.get_texts("h2")[0] == "This run has not finished"
    assert "1,250 online steps: \nThe disk is full." in page.text
    assert page.get_texts("pre") == ["hybridrl resume 'my run; x' --env YOUR_ENV"]


@pytest.mark.parametrize(
    ("change", "command"),
    [
        ({"settings": {"baseline": "mine:Controller"}}, "hybridrl resume run --baseline YOUR_BASELINE"),
        ({"driver": "agent"}, "hybridrl.Agent.resume('run')"),
        ({"env": "mine:Task-v0", "env_id": "Task-v0"}, "hybridrl resume run --env YOUR_ENV"),
        (
            {"settings": {"reward": "mine:pay", "expert": "/runs/a"}},
            "hybridrl resume run --reward YOUR_REWARD",
        ),
    ],
)
def test_the_resume_command_has_the_required_arguments(change, command):
    assert ParsedPage(render_page(METADATA | change, summary=None, name="run")).get_texts("pre") == [command]


def test_replaced_rewards_come_with_a_warning():
    assert "not comparable" in render_page(METADATA | {"settings": {"reward": "mine:reward"}})
    assert "not comparable" not in render_page()


@pytest.mark.parametrize(
    "invalid_value", [None, math.nan, -math.inf, 1e308, 1e299, -1, 0, "text", [1], {"a": None}], ids=repr
)
@pytest.mark.slow
def test_an_invalid_value_in_any_field_still_gives_a_page(invalid_value):
    pages = [
        render_page(summary=summary | {key: invalid_value}, metrics=METRICS[:2])
        for summary in (SUMMARY, BASELINE_SUMMARY)
        for key in summary
    ]
    pages += [render_page(METADATA | {key: invalid_value}, metrics=[]) for key in METADATA]
    pages += [
        render_page(metrics=[row | {key: invalid_value} for row in METRICS[:n]])
        for key in METRICS[0]
        for n in (1, 2)
    ]
    for html in pages:
        assert "<h2>" in html
        assert not re.search(r"\b(nan|inf)[%,]", html)


def test_an_unfinished_run_takes_the_logs_mean_from_its_metadata():
    metadata = METADATA | {"data": METADATA["data"] | {"log_return_mean": -300}}
    assert "Log's mean -300" in ParsedPage(render_page(metadata, summary=None)).text
