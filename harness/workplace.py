"""A scratch working folder that mirrors the user's. A script can read the same files there, and can also write."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from typing import Sequence

_MOST_ENTRIES = 5000
_LARGEST_COPY = 8 << 20


def _mirror(folder: str, into: str, source: str) -> None:
    """Link to each entry of a folder.

    The sandbox refuses writes through a link, so small ones that `source` names are copied.
    """
    pending, room = [(folder, into)], _MOST_ENTRIES
    while pending:
        folder, into = pending.pop()
        for name in sorted(os.listdir(folder), key=lambda name: name not in source)[:_MOST_ENTRIES]:
            real, here = os.path.join(folder, name), os.path.join(into, name)
            if os.path.lexists(here):
                continue
            with contextlib.suppress(OSError):
                if name in source and os.path.isfile(real) and os.path.getsize(real) <= _LARGEST_COPY:
                    shutil.copy(real, here)
                elif name in source and os.path.isdir(real) and len(os.listdir(real)) < room:
                    room -= len(os.listdir(real)) + 1
                    os.mkdir(here)
                    pending.append((real, here))
                else:
                    os.symlink(real, here)


def enter(folders: Sequence[str], source: str) -> None:
    """Move to a new folder that mirrors `folders`. Where several have an entry of one name, the first wins."""
    above = os.path.abspath("mirror")
    here = os.path.join(above, os.path.basename(folders[0]) or "root")
    os.makedirs(here)
    for folder in folders:
        with contextlib.suppress(OSError):
            _mirror(folder, here, source)
            if re.search(r"[\"'/]\.\.[\"'/]", source):
                _mirror(os.path.dirname(folder), above, source)
    os.chdir(here)
