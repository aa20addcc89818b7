"""One input is one finding. It has the worse class, and a number that was given out keeps working."""

import pickle

import pytest
from builders import finding, planted

from fuzzcrash.case.config import Guard
from fuzzcrash.store import finding_file, findings
from fuzzcrash.store.findings import Store

ONE = {"case": planted("ReadPast", 9)}
READ = ONE | {"signature": "memory f", "category": "out-of-bounds-read", "severity": "medium", "title": "SIGSEGV: read"}
DAMAGE = ONE | {
    "signature": "memory AddV2",
    "category": "heap-corruption",
    "severity": "high",
    "title": "SIGABRT: free()",
}


@pytest.fixture
def store(tmp_path):
    made = Store(tmp_path / "crashes")
    made.create()
    return made


def test_a_read_that_a_write_follows_is_one_finding_of_the_write(examiner, store):
    (found,) = examiner.examine(planted("ReadThenWrite", 40))
    assert (found.identity.category, str(found.identity.signature)) == ("out-of-bounds-write", "memory planted::Spread")
    assert any("read 144 bytes past" in title for title in found.history.other_faults)
    store.add(found, "")
    only_the_read = finding(**READ | {"signature": "memory planted::ReadThenWrite"})
    assert not store.add(only_the_read, "")[1]


def test_an_abort_behind_an_overread_is_one_finding_and_the_same_abort_alone_is_another(examiner, store):
    (both,), (abort,) = (examiner.examine(planted("ReadThenCheck", index)) for index in (5, -7))
    assert both.identity.category == "out-of-bounds-read" and both.history.other_faults == [abort.diagnosis.title]
    assert [store.add(found, "")[1] for found in (both, abort)] == [True, True]


@pytest.mark.parametrize("order", [(READ, DAMAGE), (DAMAGE, READ)])
def test_a_second_failure_of_a_stored_input_gets_no_number(store, order):
    stored, _ = [store.add(finding(**fields), "") for fields in order][-1]
    assert (store.ids(), stored.identity.category, stored.history.other_faults) == (
        ["crash_0001"],
        "heap-corruption",
        ["SIGSEGV: read"],
    )


@pytest.mark.parametrize(
    "apart",
    [{"versions": {"tensorflow": "2.11.0"}}, {"model_hash": "1"}, {"confirmed": False}, {"case": planted("Other", 1)}],
)
def test_what_may_be_another_bug_stays_apart(store, apart):
    store.add(finding(**READ), "")
    store.add(finding(**DAMAGE | apart), "")
    assert (store.join_doubles(), len(store.ids())) == ({}, 2)


def test_an_unconfirmed_crash_is_joined_once_its_confirmed_form_is_as_serious(store):
    write = READ | {"category": "wild-address", "severity": "high"}
    store.add(finding(**READ), "")
    store.add(finding(**write, confirmed=False, status="ignored"), "")
    assert (store.join_doubles(), len(store.ids())) == ({}, 2)
    store.remember(findings.improve(store.path("crash_0001"), finding(**write), ""))
    assert store.join_doubles() == {"crash_0002": "crash_0001"}
    (kept,) = store.findings.values()
    assert (kept.repro.confirmed, kept.history.count, kept.history.status) == (True, 2, "new")


def test_doubles_of_an_earlier_release_are_joined_and_both_numbers_work(cli, store):
    doubles = finding(**READ, count=3, link="https://example.org/1"), finding(**DAMAGE, count=4)
    for number, found in enumerate(doubles, 1):
        found.repro.minimized = found.repro.studied = True
        found.diagnosis.reach = finding(reach={"trigger": "shape"}).diagnosis.reach
        store.path(f"crash_000{number}").write_bytes(pickle.dumps({"format": 2} | finding_file.flatten(found)))
    assert "crash_0001 is the same bug as crash_0002" in cli("triage").stderr
    (listed,) = cli("list", "--json").json
    assert (listed["id"], listed["category"], listed["count"]) == ("crash_0002", "heap-corruption", 7)
    assert (listed["joined"], listed["link"]) == (["crash_0001"], "https://example.org/1")
    assert {cli("show", name, "--json").json["id"] for name in (1, 2, "crashes/crash_0001.pkl")} == {"crash_0002"}
    assert findings.load(store.path("crash_0001")).identity == doubles[0].identity
    assert Store(store.folder).add(finding(**READ | {"case": planted("Other", 1)}), "")[0].id == "crash_0002"
    store.path("crash_0002").unlink()
    assert [one["id"] for one in cli("list", "--json").json] == ["crash_0001"]


@pytest.mark.parametrize("name", ["../elsewhere/crash_0002", "crash_0001", "crash_0009"])
def test_a_join_leads_only_to_another_finding_of_its_folder(store, name):
    store.add(finding(joined_to=name), "")
    assert store.locate("1") == store.path("crash_0001")


def test_a_new_hit_that_is_only_surer_does_not_undo_the_work_on_a_stored_finding(store):
    done = finding(
        **READ | {"case": planted("ReadPast", 1, guard=Guard.EXACT)},
        original=planted("ReadPast", 9),
        hits=0,
        minimized=True,
    )
    store.add(done, "")
    assert store.add(finding(**READ | {"case": planted("ReadPast", 99)}), "")[0].repro.minimized


def test_a_run_follows_a_join_that_another_command_has_made_meanwhile(store):
    for number, fields in enumerate([READ, DAMAGE], 1):
        findings.save(store.path(f"crash_000{number}"), finding(**fields), "")
    assert store.refresh() and Store(store.folder).join_doubles() == {"crash_0001": "crash_0002"}
    write = READ | {"case": planted("Other", 1), "category": "out-of-bounds-write", "severity": "high"}
    assert store.add(finding(**write), "")[0].id == "crash_0002"
    assert [one.identity.category for one in Store(store.folder).refresh().findings.values()] == ["out-of-bounds-write"]
