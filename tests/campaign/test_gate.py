"""A gate passes only if the run tried all that it was asked to, and had time to confirm each crash."""

import signal
from dataclasses import replace

import pytest

from fuzzcrash.campaign import gate
from fuzzcrash.campaign.followups.followups import Followups
from fuzzcrash.campaign.loop import run_campaign
from fuzzcrash.campaign.state import Campaign
from fuzzcrash.triage.finding.history import Baseline, Novelty

_MODULE = """
def refuses(x):
    raise ValueError("never")
"""


@pytest.mark.parametrize(
    ("patterns", "more", "words"),
    [
        (["tf.raw_ops.Abs", "tf.raw_ops.Abort"], {}, "the pattern 'tf.raw_ops.Abort' accepted no call (tf."),
        (["tf.raw_ops.StringLength"], {"sides": ["gradient"]}, "--compare gradient compared nothing"),
        (["tf.raw_ops.StringLength"], {"modes": ["eager", "xla"]}, "--mode xla accepted no call"),
        (["tf.raw_ops.Abs", "tf.raw_ops.Neg"], {"calls": 1}, "accepted no call, as the run ended before its turn"),
        (["tf.raw_ops.Abs"], {"sides": ["graph"]}, None),
        (["tf.raw_ops.Ab*"], {}, None),
    ],
)
def test_what_was_asked_for_and_not_tried_is_named(fuzz, patterns, more, words):
    reasons = gate.untried(fuzz(*patterns, **{"calls": 30} | more), "any")
    assert [words in reason for reason in reasons] == ([True] if words else [])


@pytest.mark.slow
def test_a_module_that_accepts_no_call_exits_3_only_as_a_gate(cli, tmp_path):
    (tmp_path / "stubborn.py").write_text(_MODULE)
    run, env = (
        ["run", "tf.raw_ops.Abs", "*.refuses", "--module", "stubborn", "--calls", 40],
        {"PYTHONPATH": str(tmp_path)},
    )
    cli(*run, "--fail-on", "high", env=env).refused(3, "accepted no call", "stubborn.refuses: ValueError: never")
    ran = cli(*run, "--json", env=env)
    assert ran.returncode == 0 and ran.json["untried"][0] in ran.json["warnings"]


@pytest.fixture
def with_a_crash_put_off(prepare, monkeypatch):
    """A timed campaign that has no time to confirm, and to which `then` is done as soon as it has met a crash."""
    monkeypatch.setattr(Followups, "may_confirm", False)
    monkeypatch.setattr("fuzzcrash.lanes.confirming.in_one_fork", lambda *_: None)

    def run(then):
        def watch(campaign):
            if campaign.followups.unconfirmed():
                then(campaign)

        campaign = prepare("planted.FailedCheck", seconds=3600, is_a_gate=True)
        run_campaign(campaign, watch)
        return campaign

    return run


def test_a_crash_of_the_last_second_is_confirmed_before_a_gate_ends(with_a_crash_put_off, monkeypatch):
    campaign = with_a_crash_put_off(lambda _: monkeypatch.setattr(Campaign, "left", -60))
    assert [one.repro.confirmed for one in gate.failing(campaign, "any")] == [True]
    assert gate.untried(campaign, "any") == []
    # Nor does a gate for regressions pass while the baseline cannot tell.
    (found,) = campaign.findings()
    found.history = replace(found.history, baseline=Baseline("2.11.0", Novelty.UNKNOWN))
    assert gate.untried(campaign, "regression") == [f"the baseline could not tell whether {found.id} is a regression"]


def test_a_gate_that_is_stopped_before_it_has_confirmed_a_crash_does_not_pass(with_a_crash_put_off):
    campaign = with_a_crash_put_off(lambda campaign: setattr(campaign, "stopped_by", signal.SIGTERM))
    assert not gate.failing(campaign, "any")
    assert "before it could confirm crash_0001" in gate.untried(campaign, "any")[-1]
