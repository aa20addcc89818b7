"""A side is one file, and holds all of its own rules."""

import sys

import pytest

from fuzzcrash.campaign import ways
from fuzzcrash.case import sides
from fuzzcrash.case.config import Device
from fuzzcrash.case.model import Case
from fuzzcrash.case.sides import SIDES
from fuzzcrash.cli.parser import parse
from fuzzcrash.compare.judge import suits

A_NEW_SIDE = '''"""A backend with a planted fault: it doubles each answer. It takes only ops of one argument."""

from fuzzcrash.case.sides.preparing import with_data_as_tensors
from fuzzcrash.case.sides.side import Side

SIDE = Side(
    "actual = run(*inputs) + run(*inputs)",
    suits=lambda valid: len(valid.calls[0].args) == 1,
    prepare=with_data_as_tensors,
    by_values=True,
    converts=True,
    where="when doubled",
)
'''


@pytest.fixture
def doubled(tmp_path, monkeypatch):
    """One more file in the package of the sides. Lanes are forks, so they know it too."""
    (tmp_path / "doubled.py").write_text(A_NEW_SIDE)
    monkeypatch.setattr(sides, "__path__", [*sides.__path__, str(tmp_path)])
    monkeypatch.setitem(SIDES, "doubled", sides.discover()["doubled"])
    yield
    del sys.modules[f"{sides.__name__}.doubled"]


def test_a_side_from_one_file_of_its_own_finds_its_planted_wrong_answer(doubled, fuzz):
    named = list(parse(["run", "--compare", "doubled"]).compare)
    campaign = fuzz("tf.raw_ops.Neg", "tf.raw_ops.Sub", calls=60, sides=named)
    found = [one for one in campaign.findings() if one.case.side == "doubled"]
    assert {one.identity.op for one in found} == {"Neg"}
    wrong = next(one for one in found if one.identity.category == "wrong-values")
    assert wrong.repro.confirmed and wrong.diagnosis.title.endswith(" when doubled")
    assert "actual = run(*inputs) + run(*inputs)" in campaign.store.path(wrong.id).with_suffix(".py").read_text()


def test_a_case_on_a_side_asks_for_the_device_of_that_side():
    assert {name: Case((), side=name).process.device for name in SIDES} == {n: s.device for n, s in SIDES.items()}


def test_what_suits_a_target_is_asked_again_only_when_its_valid_calls_change(prepare, monkeypatch):
    asked = []
    monkeypatch.setattr(ways, "suits", lambda *arguments: asked.append(arguments) or suits(*arguments))
    campaign = prepare("tf.raw_ops.Neg", calls=10, sides=["numpy"])
    try:
        campaign.schedule.next(10, Device.CPU)
        once, progress = len(asked), campaign.schedule.progress["tf.raw_ops.Neg"]
        campaign.schedule.next(10, Device.CPU)
        assert len(asked) == once > 0
        progress.known = progress.known._replace(valid=progress.known.valid * 2)
        campaign.schedule.next(10, Device.CPU)
        assert len(asked) > once
    finally:
        campaign.close()
