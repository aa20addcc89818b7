"""The marks of a title follow from the fields of its finding."""

import itertools

import pytest
from builders import finding

from fuzzcrash.triage.confirm import dry_rules

PLAIN = "SIGABRT in AddV2: Check failed: x"


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_marks_stand_in_one_order_whichever_is_set_first(order):
    found = finding()
    marks = found.mark_gpu_only, lambda: found.mark_dry(True), found.mark_unconfirmed
    for position in order * 2:
        marks[position]()
    assert (found.diagnosis.title, found.plain_title) == (f"{PLAIN} (GPU only) (dry) (unconfirmed)", PLAIN)
    found.mark_dry(False)
    found.confirm()
    assert found.diagnosis.title == f"{PLAIN} (GPU only)"


def test_words_that_only_look_like_a_mark_stay_in_the_title():
    found = finding(title=f"{PLAIN} (dry)")
    found.mark_dry(False)
    assert found.diagnosis.title == found.plain_title == f"{PLAIN} (dry)"


@pytest.mark.parametrize(
    "fields, title",
    [
        ({"title": f"{PLAIN} (under python)"}, "SIGSEGV in AddV2: Check failed: x (under python)"),
        ({"title": "Exit in AddV2: x (dry)", "signal": None, "dry": True}, "SIGSEGV in AddV2: x (dry)"),
        ({"title": "CUDA fault in AddV2: SIGABRT", "category": "gpu-fault"}, "CUDA fault in AddV2: SIGABRT"),
    ],
)
def test_a_new_signal_changes_only_the_opening_of_a_title(fields, title):
    found = finding(**fields)
    found.note_signal("SIGSEGV")
    assert (found.diagnosis.title, found.diagnosis.signal) == (title, "SIGSEGV")


@pytest.mark.parametrize("dry, confirmed", list(itertools.product([False, True], repeat=2)))
def test_only_an_unconfirmed_crash_on_the_dry_driver_is_dismissed(dry, confirmed):
    reason = dry_rules.dismissal(finding(dry=dry, confirmed=confirmed, log="fuzzcrash: dry doubt: it guessed\n"))
    assert reason == ("the dry driver may have caused it, as it guessed" if dry and not confirmed else "")
