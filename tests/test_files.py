"""The files that fuzzcrash keeps for itself."""

import os
import signal
import tempfile

from fuzzcrash.files import scratch_folder


def test_the_scratch_folder_of_a_killed_lane_goes_with_that_of_its_server(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with scratch_folder() as of_the_server:
        if not (lane := os.fork()):
            with scratch_folder():
                os.kill(os.getpid(), signal.SIGKILL)
        os.waitpid(lane, 0)
        assert of_the_server.exists() and len(list(tmp_path.iterdir())) == 2
    assert list(tmp_path.iterdir()) == []
