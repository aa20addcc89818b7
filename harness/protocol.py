"""What crosses the process boundary: messages on sockets, and the board.

The *board* is shared memory on which a child writes one line for each case that it finishes. The controller can still
read it after the child has crashed. Both sides import this module, and their Python versions may differ.
"""

from __future__ import annotations

import array
import json
import marshal
import mmap
import socket
import struct
from typing import Any, Callable, Sequence

# The first byte of a line on the board: a case returned, a case raised, or a running case sends a note.
RETURNED, RAISED, NOTE = b"=", b"!", b"#"
# Starts a line with the number of blocks that the next line's case was the first to reach.
FRESH = b"+"
# Starts the line of a case whose fault the child has survived. The number of the signal follows.
FAULTED = b"*"
# The notes that say how far a script has come. The last two are followed by the exception that ended it, if one did.
IMPORTING, RUNNING, ENDED, NO_TENSORFLOW = "importing", "running", "ended ", "no tensorflow "
# The file name of a script that is given as text, and not as a user's file.
OWN_FILE = "fuzzcrash_script.py"
# Ends the text of an AssertionError that the source did not raise itself.
IN_CALLED_CODE = " (in the code that was called)"
BOARD_SIZE = 64 << 20
# Ends the source of a case that leaves state in the runtime, which the child then drops.
STATEFUL = "\n# stateful"
# The tags of the two arguments that no memo can keep: the handle of a new variable, and an earlier call's result.
HANDLE, RESULT = "handle", "result"
# The error of a program that eager mode has given up.
TOO_SLOW = "too slow"
LARGEST_REMEMBERED = 4096
_LENGTH = struct.Struct("I")


def marshalled(message: Any) -> bytes:
    """Plain data in a form that is quicker than JSON. Only a child reads it, because reading it takes trust.

    Every Python reads version 2, which gives equal bytes for equal data.
    """
    return marshal.dumps(message, 2)


def send(channel: socket.socket, message: object, files: Sequence[int] = ()) -> None:
    """Send one message, with open files if there are any. A message of bytes goes as it is, and any other as JSON."""
    body = message if isinstance(message, bytes) else json.dumps(message).encode()
    data = _LENGTH.pack(len(body)) + body
    if files:
        data = data[channel.sendmsg([data], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", files))]) :]
    if data:
        channel.sendall(data)


def receive_with_files(channel: socket.socket, decode: Callable[[bytes], Any] = json.loads) -> tuple[Any, list[int]]:
    """Receive one message and its files. Raises EOFError when the other side is gone."""
    files = array.array("i")
    try:
        head, extras, _, _ = channel.recvmsg(_LENGTH.size, socket.CMSG_LEN(8 * files.itemsize), socket.MSG_WAITALL)
        if len(head) < _LENGTH.size:
            raise EOFError
        for _, _, data in extras:
            files.frombytes(data)
        body, length = b"", _LENGTH.unpack(head)[0]
        while len(body) < length:
            more = channel.recv(length - len(body))
            if not more:
                raise EOFError
            body += more
    except ConnectionError:
        raise EOFError from None
    return decode(body), list(files)


def receive(channel: socket.socket, decode: Callable[[bytes], Any] = json.loads) -> Any:
    return receive_with_files(channel, decode)[0]


class Board:
    """One line for each finished case. It outlives the child, so the case after the last line is the one that died."""

    def __init__(self, file: int) -> None:
        self._memory = mmap.mmap(file, BOARD_SIZE)

    def used(self) -> int:
        return int(_LENGTH.unpack_from(self._memory)[0])

    def clear(self) -> None:
        _LENGTH.pack_into(self._memory, 0, 0)

    def add(self, line: bytes) -> None:
        start = _LENGTH.size + self.used()
        self._memory[start : start + len(line) + 1] = line + b"\n"
        _LENGTH.pack_into(self._memory, 0, start + len(line) + 1 - _LENGTH.size)

    def lines(self) -> list[bytes]:
        return self._memory[_LENGTH.size : _LENGTH.size + self.used()].split(b"\n")[:-1]

    def close(self) -> None:
        self._memory.close()
