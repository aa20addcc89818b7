"""The numbers of findings. Each is given out once, so one that was quoted never means another bug."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from fuzzcrash.files import write_atomically


@contextlib.contextmanager
def claiming_a_number(folder: Path, above: int) -> Iterator[int]:
    """Take a number that nobody has had, even if another host, which the folder's lock does not stop, asks too.

    A block that cannot write its finding gives the number back, because a gap would look like a finding that is lost.
    """
    counter, claims = folder / ".last-number", folder / ".claimed-numbers"
    # Between NFS hosts the counter and a listing may be stale, so they only say where to start.
    with contextlib.suppress(FileNotFoundError, ValueError):
        above = max(above, int(counter.read_text()))
    claims.mkdir(mode=0o700, exist_ok=True)
    number = above + 1
    while True:
        try:
            # The server decides an exclusive creation, and no cache of the client's does.
            (claims / str(number)).touch(mode=0o600, exist_ok=False)
            break
        except FileExistsError:
            number += 1
    try:
        yield number
    except OSError:
        (claims / str(number)).unlink()
        raise
    with contextlib.suppress(OSError):  # The finding is stored, and its claim keeps the number.
        write_atomically(counter, f"{number}\n".encode(), durable=True)
