"""The screen of a campaign, and its charts."""

import io
from xml.etree import ElementTree

from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len
from rich.console import Console

from fuzzcrash.cli import screen
from fuzzcrash.report import plot
from fuzzcrash.store.status import LaneStatus, Latest, Status


def drawn(status):
    console = Console(file=io.StringIO(), width=80)
    console.print(screen.draw(status, 80, 23))
    return console.file.getvalue().splitlines()


def night(lanes, text="tf.raw_ops.Conv3DBackpropInputV2", elapsed=7200.0):
    return Status(
        "running",
        message=text,
        tensorflow="2.22.0",
        elapsed=elapsed,
        time_left=28800,
        calls=123_456_789,
        calls_per_second=17_146,
        accepted=74_074_073,
        targets=3310,
        reached=3021,
        blocks=400_000,
        indexed_blocks=1_800_000,
        since_last_finding=61,
        findings={"high": 12, "medium": 30, "low": 400, "none": 77},
        latest=[Latest(f"crash_{number:04d}", "high", text) for number in range(8)],
        lanes=[LaneStatus(str(n + 1), f"gpu{n % 4}" if n < 8 else "cpu", "eager", text) for n in range(lanes)],
    )


def test_the_screen_says_all_that_is_promised():
    text = "\n".join(drawn(night(64)))
    words = "8:00:00 left|17,146/s|60% accepted|3,021 of 3,310|the last 0:01:01 ago|12 high|crash_0000|gpu3|InputV2"
    assert [word for word in words.split("|") if word not in text] == []


@given(st.integers(0, 300), st.text(max_size=200))
def test_it_fits_80_by_24_and_text_stays_text(lanes, text):
    lines = drawn(night(lanes, text))
    assert len(lines) <= 23 and max(map(cell_len, lines)) <= 80 and "\x1b" not in "".join(lines)


def test_every_lane_has_its_turn():
    pages = " ".join(line for second in range(0, 30, 3) for line in drawn(night(64, elapsed=second))).split()
    assert {pages[at - 1] for at, word in enumerate(pages) if word[:3] in ("cpu", "gpu")} == set(map(str, range(1, 65)))


@given(st.lists(st.tuples(st.floats(0, 1e6), st.integers(0, 10**9)), min_size=1, max_size=9))
def test_a_chart_holds_each_point_inside_its_frame(points):
    chart = ElementTree.fromstring(plot.chart("<b>&", {"</svg>": points}))
    width, height = map(float, chart.get("viewBox").split()[2:])
    corners = [tuple(map(float, corner.split(","))) for corner in chart.find("polyline").get("points").split()]
    assert len(corners) == len(points) and all(0 <= x <= width and 0 <= y <= height for x, y in corners)
    assert chart.find("text").text == "<b>&"
