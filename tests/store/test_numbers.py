"""A finding's number is its own, also between hosts that see neither each other's lock nor each other's news."""

import errno
import fcntl
import os

import pytest
from builders import finding

from fuzzcrash.store import numbers
from fuzzcrash.store.findings import Store


def test_two_hosts_that_add_at_the_same_moment_both_keep_their_findings(tmp_path, monkeypatch):
    write = numbers.write_atomically

    def other_host_comes_between(*arguments, **options):
        monkeypatch.setattr(numbers, "write_atomically", write)
        Store(tmp_path).add(finding(signature="theirs"), "")
        write(*arguments, **options)

    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    monkeypatch.setattr(numbers, "write_atomically", other_host_comes_between)
    Store(tmp_path).add(finding(signature="ours"), "")
    stored = {id: str(one.identity.signature) for id, one in Store(tmp_path).refresh().findings.items()}
    assert stored == {"crash_0001": "ours", "crash_0002": "theirs"}
    # The slower host has set the counter back, and the higher number must stay taken without its files.
    for path in tmp_path.glob("crash_0002.*"):
        path.unlink()
    assert Store(tmp_path).add(finding(signature="later"), "")[0].id == "crash_0003"


def test_a_folder_that_has_only_a_counter_goes_on_from_it(tmp_path):
    (tmp_path / ".last-number").write_text("41\n")
    assert Store(tmp_path).add(finding(), "")[0].id == "crash_0042"
    assert (tmp_path / ".last-number").read_text() == "42\n"


@pytest.mark.parametrize("files_that_fit", range(5))
def test_a_full_disk_leaves_no_gap_in_the_numbers(tmp_path, monkeypatch, files_that_fit):
    sync, room = os.fsync, iter(range(files_that_fit))

    def sync_until_the_disk_is_full(handle):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(handle)

    store = Store(tmp_path)
    with monkeypatch.context() as full:
        full.setattr(os, "fsync", sync_until_the_disk_is_full)
        try:
            stored, is_new = store.add(finding(), "")
        except OSError:
            full.undo()
            stored, is_new = store.add(finding(), "")
    assert (stored.id, is_new) == ("crash_0001", True)
    assert store.add(finding(signature="later"), "")[0].id == "crash_0002"
