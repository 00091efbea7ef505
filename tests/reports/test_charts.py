import math
import re

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from reports.page_helpers import INJECTION, ParsedPage

from hybridrl.reports.axes import Axis
from hybridrl.reports.charts import (
    Bar,
    IntervalRow,
    ReferenceLine,
    Series,
    render_bar_chart,
    render_interval_chart,
    render_line_chart,
)
from hybridrl.reports.markup import render_tag
from hybridrl.reports.metrics import RETURN, SUCCESS_RATE
from hybridrl.reports.number_format import format_interval, format_number, format_percent


def parse_percentages(elements, attribute):
    return [float(element[attribute].rstrip("%")) for element in elements]


def assert_drawable(chart):
    page = ParsedPage(chart)
    for _, attributes in page.elements:
        assert not re.search("nan|inf", " ".join(attributes.values()))
    for attribute in ("cx", "cy"):
        assert all(
            0 <= position <= 100 for position in parse_percentages(page.find_elements("circle"), attribute)
        )


def test_points_reference_lines_and_ticks_share_a_scale():
    page = ParsedPage(
        render_line_chart(
            [Series("", [0, 1, 4], [0, 50, 100])], "x", "y", references=[ReferenceLine("half", 50)]
        )
    )
    xs, ys = (parse_percentages(page.find_elements("circle"), attribute) for attribute in ("cx", "cy"))
    assert (xs[1] - xs[0]) / (xs[2] - xs[0]) == pytest.approx(0.25, abs=1e-3)
    assert ys[0] > ys[1] == 50 == parse_percentages(page.find_elements("line", "reference"), "y1")[0]
    assert (
        parse_percentages(page.find_elements("text", "end"), "y")[page.get_texts("text").index("100")]
        == ys[2]
    )
    vertices = [vertex.split(",") for vertex in page.find_elements("path", "line")[0]["d"][1:].split()]
    assert np.array(vertices, float) / 10 == pytest.approx(np.transpose([xs, ys]), abs=0.02)


def test_a_log_axis_spaces_powers_evenly_and_omits_zero():
    page = ParsedPage(render_line_chart([Series("", range(4), [1e-4, 1e-2, 1, 0])], "x", "y", is_log=True))
    first, middle, last = parse_percentages(page.find_elements("circle"), "cy")
    assert first - middle == pytest.approx(middle - last)
    assert page.get_texts("text")[:5] == ["0.0001", "0.001", "0.01", "0.1", "1"]


@pytest.mark.parametrize("gap", [None, math.nan, math.inf, "3"])
def test_a_line_breaks_at_a_missing_value(gap):
    page = ParsedPage(render_line_chart([Series("", range(5), [1, 2, gap, 4, 5])], "x", "y"))
    assert len(page.find_elements("path", "line")) == 2
    assert len(page.find_elements("circle")) == 4


def test_a_wide_band_does_not_flatten_its_curve():
    page = ParsedPage(render_line_chart([Series("", [0, 1], [0, 1], [-1e6, 0.9], [1e6, 1.1])], "x", "y"))
    first, last = parse_percentages(page.find_elements("circle"), "cy")
    assert first - last > 50
    assert len(page.find_elements("path", "band")) == 1


def test_a_long_series_is_downsampled_but_keeps_its_spike():
    ys = np.zeros(20_000)
    ys[12_345] = 7
    (path,) = ParsedPage(render_line_chart([Series("", np.arange(len(ys)), ys)], "x", "y")).find_elements(
        "path", "line"
    )
    heights = [vertex.split(",")[1] for vertex in path["d"].split()]
    assert len(heights) <= 602
    assert len(set(heights)) == 2


any_values = st.floats() | st.sampled_from([None, 0, 1, 1 + 1e-6, 1e300, -1e300, 1e-300, 5e-324, 10**400])


@pytest.mark.slow
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(*[any_values] * 4), min_size=1, max_size=4), any_values, st.booleans())
@example([(1.0, 1.0, 0.0, 0.0)], 0.0, True)  # A band that reaches 0 on a logarithmic axis.
def test_any_numbers_can_be_drawn(rows, reference, is_log):
    references = [ReferenceLine("reference", reference)]
    series = [Series("a", *zip(*rows, strict=True))]
    assert_drawable(render_line_chart(series, "x", "y", references=references, is_log=is_log))
    estimates = [RETURN.get_estimate({"return_mean": row[0], "return_ci": row[1:3]}) for row in rows]
    for metric in (RETURN, SUCCESS_RATE):
        assert_drawable(
            render_interval_chart([IntervalRow("a", item) for item in estimates], metric, references)
        )
    assert_drawable(render_bar_chart([Bar("a", row[0]) for row in rows], reference))


@pytest.mark.parametrize(
    ("ends", "labels"),
    [
        ((0, 1), ["0", "0.2", "0.4", "0.6", "0.8", "1"]),
        ((0, 100_000), ["0", "20k", "40k", "60k", "80k", "100k"]),
        ((1000, 1001), ["1,000", "1,000.2", "1,000.4", "1,000.6", "1,000.8", "1,001"]),
        ((-200, -200), ["-200"]),
    ],
)
def test_ticks_are_round_and_distinct(ends, labels):
    assert [label for _, label in Axis(ends).compute_ticks()] == labels


def test_bars_start_at_zero():
    page = ParsedPage(render_bar_chart([Bar("a", 1), Bar("b", 3), Bar("c", math.nan)], total=4))
    assert parse_percentages(page.find_elements("rect", "bar"), "width") == [25, 75, 0]


def test_number_formatting():
    numbers = [-0.0, 0.012341, -82.406, 999.96, 1234567.8, 2.5e-9, 3e15, math.nan, True]
    assert [format_number(value) for value in numbers] == [
        "0",
        "0.01234",
        "-82.41",
        "1,000",
        "1,234,568",
        "2.5e-9",
        "3e15",
        "–",
        "–",
    ]


def test_only_the_result_of_render_tag_is_unescaped():
    page = ParsedPage(
        render_tag("p", INJECTION, [render_tag("b", "bold")], f"{render_tag('i')} joined", title=INJECTION)
    )
    assert page.elements == [("p", {"title": INJECTION}), ("b", {})]
    assert page.get_texts("p") == [INJECTION, "<i></i> joined"]


def test_a_rare_event_is_not_rounded_to_zero_or_one():
    assert list(map(format_percent, [0, 0.00004, 0.0295, 0.99996, 1])) == [
        "0%",
        "0.004%",
        "2.95%",
        ">99.9%",
        "100%",
    ]


def test_a_narrow_interval_gets_more_digits():
    assert format_interval(499.991, 500.012) == "499.99 to 500.01"
