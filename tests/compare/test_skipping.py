"""Cases that give no verdict: which are never run, how the others are counted, and when a side gives a target up."""

import contextlib
import math

import pytest
from builders import call, step

from fuzzcrash.campaign import gate
from fuzzcrash.campaign.plan import Plan
from fuzzcrash.campaign.schedule import Schedule
from fuzzcrash.case import codec
from fuzzcrash.case.config import Mode
from fuzzcrash.case.model import Case, DType, tensor
from fuzzcrash.cli import side_summary
from fuzzcrash.compare.comparison import Agrees, Reason
from fuzzcrash.compare.judge import Judge
from fuzzcrash.compare.side_cases import for_the_side
from fuzzcrash.generate.target_state import Packed
from fuzzcrash.lanes.slice import SliceResult
from fuzzcrash.store.campaign_state import Progress, Standing, Tally


def data(*values, dtype="float64"):
    return tensor(dtype, [len(values)], values)


@pytest.mark.parametrize(
    ("side", "one", "is_taken"),
    [
        ("gradient", call("tf.math.sin", x=data(0, -700)), True),
        ("gradient", call("tf.concat", values=[data(), data(1)], axis=0), True),
        ("gradient", call("tf.math.sin", x=data()), False),
        ("gradient", call("tf.math.sin", x=data(1, math.nan)), False),
        ("gradient", call("tf.math.sin", x=data(3e16)), False),
        ("gradient", call("tf.math.sin", x=2), False),
        ("numpy", call("tf.math.sin", x=data(math.nan, 3e16)), True),
        ("numpy", call("tf.math.cumprod", x=data(1), axis=0), True),
        ("numpy", call("tf.math.cumprod", x=data(1), exclusive=True), False),
        ("numpy", call("tf.keras.ops.flip", x=data(b"a", dtype="string")), False),
        ("numpy", call("tf.experimental.numpy.sum", a=data(1), dtype=DType("float32")), False),
        ("elements", call("tf.math.sin", x=data(1)), True),
        ("elements", call("tf.math.sin", x=tensor("float32", [])), False),
        ("xla", call("tf.math.sin", x=data()), True),
    ],
)
def test_only_a_case_that_cannot_get_a_verdict_is_left_out_beforehand(examiner, side, one, is_taken):
    assert Judge(examiner).takes(Case((one,), side=side)) == is_taken


def test_an_excused_difference_is_skipped_and_every_call_is_counted_once(fuzz):
    campaign = fuzz("tf.raw_ops.RightShift", calls=120, sides=["xla"])
    tally, standing = campaign.standing.tallies["xla"], campaign.standing
    assert tally.agreed and tally.skipped[Reason.EXCUSED]
    reached = tally.agreed + tally.differed + sum(tally.skipped.values()) - tally.skipped.get(Reason.NO_TENSORS, 0)
    assert reached == standing.compared["xla"] + standing.unanswered["xla"]


def test_a_hopeless_pair_is_given_up_and_stays_so_when_the_run_is_resumed(fuzz, prepare):
    targets = "tf.raw_ops.LinSpace", "tf.math.is_nan"
    options = {"calls": 10**6, "sides": ["gradient"]}

    def hopeless(campaign):
        return {name: one.hopeless.get("gradient") for name, one in campaign.schedule.progress.items()}

    stopped = fuzz(*targets, until=lambda run: all(hopeless(run).values()), **options)
    assert hopeless(stopped) == {"tf.raw_ops.LinSpace": "no-gradient", "tf.math.is_nan": "not-differentiable"}
    # The registry speaks for the op, so only the function has cost any case: about one in each slice.
    skipped = stopped.standing.tallies["gradient"].skipped
    assert list(skipped) == ["not-differentiable"] and 6 <= skipped["not-differentiable"] <= 14
    with contextlib.closing(prepare(*targets, **options)) as resumed:
        assert resumed.resumed and hopeless(resumed) == hopeless(stopped)
        assert resumed.standing.tallies["gradient"] == stopped.standing.tallies["gradient"]
        assert "gradient" not in {resumed.schedule.next(100).side for _ in range(20)}


def test_a_side_starts_afresh_once_the_search_has_a_call_that_is_accepted(catalog):
    name, plan = "tf.math.sin", Plan(1, (Mode.EAGER,), 8, None, 10**6, False, False, ("gradient",), 6.0)
    schedule = Schedule([catalog.get(name)], {name: [Case((call(name, x=data(1)),))]}, catalog, plan)
    # Lanes that get the pair at the same time each have a turn of their own.
    at_once = [schedule.next(100) for _ in range(6)]
    assert [(work.side, work.in_vain) for work in at_once] == [("gradient", turn) for turn in range(6)]
    schedule.record(at_once[-1], SliceResult(at_once[-1].known, calls=1, hopeless=Reason.RAISES), 0)
    search = schedule.next(100)
    assert not search.side
    schedule.record(search, SliceResult(search.known._replace(proven=True)), 0)
    assert 0 in [work.in_vain for work in (schedule.next(100) for _ in range(20)) if work.side]


def test_a_gate_says_why_a_side_has_given_its_only_target_up(fuzz):
    campaign = fuzz("tf.raw_ops.ApproximateEqual", calls=40, sides=["gradient"])
    assert f"--compare gradient compared nothing: {Reason.NOT_DIFFERENTIABLE.words}" in gate.untried(campaign, "any")


def test_a_keras_loss_is_differentiated_in_double_precision(examiner):
    loss = call("tf.keras.losses.LogCosh"), step("call", 0, y_true=data(0.3, 1.2), y_pred=data(0.8, 0.1))
    with contextlib.closing(Judge(examiner)) as judge:
        assert judge.compare(for_the_side(Case(loss), "gradient")) == Agrees()


def test_a_pair_that_has_had_a_verdict_is_kept(fuzz):
    campaign = fuzz("tf.math.abs", calls=40, sides=["gradient"])
    progress, tally = campaign.schedule.progress["tf.math.abs"], campaign.standing.tallies["gradient"]
    assert tally.agreed and tally.skipped[Reason.NOT_SMOOTH]
    assert "gradient" in progress.judged and "gradient" not in progress.hopeless
    assert progress.points["gradient"].items() >= {"zero": False, "negative": True}.items()


def test_the_summary_gives_each_reason_and_opens_a_state_that_has_none():
    standing = codec.record(Standing, {"compared": {"xla": 5}, "refused": {"xla": 1}})
    progress = {
        "tf.floor": codec.record(Progress, {"calls": 3}, known=Packed()),
        "tf.ceil": Progress(hopeless={"gradient": "raises"}),
    }
    standing.tallies["gradient"] = Tally(6, 1, {"unsteady": 1, "not-smooth": 2}, 4)
    assert side_summary.document(standing, progress)["xla"].items() >= {"cases": 5, "refused": 1}.items()
    assert list(side_summary.lines(standing, progress))[1:] == [
        "Under gradient: 6 agreed, 1 differed, 3 skipped (30%)",
        f"  2 not-smooth: {Reason.NOT_SMOOTH.words}",
        f"  1 unsteady: {Reason.UNSTEADY.words}",
        "  Not counted: 4 generated calls that eager mode refused",
        "  Targets given up: 1 raises",
    ]
    assert all(reason.words for reason in Reason)
