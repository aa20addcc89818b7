"""Gives out the numbers of findings. None is used twice, so a number quoted in a report never means another bug."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from fuzzcrash.files import write_atomically


@contextlib.contextmanager
def claiming_a_number(folder: Path, above: int) -> Iterator[int]:
    """Claim an unused number greater than `above`. This is safe between NFS hosts, where the folder's lock is not.

    If the `with` block cannot write its finding, the number is given back: a gap would look like a lost finding.
    """
    counter, claims = folder / ".last-number", folder / ".claimed-numbers"
    # Between NFS hosts the counter and a listing may be stale, so they only say where to start.
    with contextlib.suppress(FileNotFoundError, ValueError):
        above = max(above, int(counter.read_text()))
    claims.mkdir(mode=0o700, exist_ok=True)
    number = above + 1
    while True:
        try:
            # The NFS server itself decides an exclusive creation, so a client's stale cache cannot let two succeed.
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
