"""Run whole programs, as `fuzzcrash/case/program_source.py` writes them: a few statements, one program, or a pack.

A *pack* is several programs in one traced function, which a side compiles at once. A *feed* is one list of inputs.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import json
import re
import signal
from typing import Any, Callable, Iterator

import numpy as np
import tensorflow as tf

from .. import protocol
from . import answers, graphs, rewrites

_SECONDS_OF_EAGER_MODE = 1.0
_LONGEST_ERROR, _MOST_NOTES = 3000, 1500
_TRACEBACK = re.compile(
    r"^( *File \".*(\n {4,}.*)*|Node: '.*|.*(most recent call|in user code|Graph execution error).*)\n?", re.MULTILINE
)
_SCOPE = re.compile(r"\bp(\d+)s(\d+)")
_M_PERTURB, _FILL = -6, 0x64
_mallopt = ctypes.CDLL(None).mallopt


class _TooSlow(BaseException):
    """Eager mode has not ended. A shrunk loop may have lost its bound."""


def _give_up(*_: object) -> None:
    raise _TooSlow


@contextlib.contextmanager
def _for_a_moment() -> Iterator[None]:
    signal.signal(signal.SIGVTALRM, _give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, _SECONDS_OF_EAGER_MODE)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


@contextlib.contextmanager
def _on_a_filled_heap() -> Iterator[None]:
    _mallopt(_M_PERTURB, _FILL ^ 0xFF)
    try:
        yield
    finally:
        _mallopt(_M_PERTURB, 0)


def _holds_the_fill(tensor: Any) -> bool:
    """Whether a tensor looks uninitialised. In one-byte dtypes the fill is an ordinary number."""
    is_wide = (tensor.dtype.is_floating or tensor.dtype.is_integer or tensor.dtype.is_complex) and tensor.dtype.size > 1
    return bool(is_wide and bytes([_FILL]) * 4 in np.asarray(tensor).tobytes())


def _text(error: BaseException) -> str:
    message = _TRACEBACK.sub("", str(getattr(error, "message", None) or error))
    return f"{type(error).__name__}: {message.strip()}"[:_LONGEST_ERROR]


def _parts(result: Any) -> list[tuple[int | None, Any]]:
    """The tensors of a result, each with its index if the result is a list."""
    parts = list(enumerate(result)) if isinstance(result, (list, tuple)) else [(None, result)]
    return [(part, value) for part, value in parts if isinstance(value, tf.Tensor)]


def _is_equal(expected: Any, actual: Any) -> bool:
    if tuple(expected.shape) != tuple(actual.shape):
        return False  # A wrong shape may be far larger than the memory behind it.
    want, got = np.asarray(expected), np.asarray(actual)
    return bool(want.dtype == got.dtype and np.array_equal(want, got))


class _Program:
    def __init__(self, names: dict[str, Any], position: int = 0) -> None:
        self.position = position
        self.scope: dict[str, Any] = dict(names, step=self._step)
        self.failed: int | None = None
        """The innermost statement that has raised."""
        self.notes: list[Any] | None = None
        self.last: Any = None
        """The result of the last statement in eager mode."""
        self.open_shapes: list[Any] = []
        self.expected: list[Any] = []
        self.report: dict[str, Any] = {}

    def _step(self, number: int, make: Callable[[], Any]) -> Any:
        """Run one statement. When it is traced, its nodes are named after it, so that an error tells whose it is."""
        try:
            if tf.executing_eagerly():
                result = self.last = make()
                if self.notes is not None:
                    self.notes += [[number, part, answers.encode(value)] for part, value in _parts(result)]
                    if len(self.notes) > _MOST_NOTES:
                        raise _TooSlow
                return result
            with tf.name_scope(f"p{self.position}s{number}"):
                result = make()
        except Exception:
            self.failed = number if self.failed is None else self.failed
            raise
        for part, value in _parts(result):
            if not value.shape.is_fully_defined():
                self.open_shapes.append([number, part, None if value.shape.rank is None else value.shape.as_list()])
        return result

    def load(self, source: str) -> None:
        exec(compile(source, "<case>", "exec"), self.scope)

    def run(self, feed: Any) -> list[Any]:
        self.failed = None
        return [tf.convert_to_tensor(one) for one in tf.nest.flatten(self.scope["run"](*feed), expand_composites=True)]

    def prepare(self, source: str) -> bool:
        """Get eager mode's answers. A later feed that it refuses gives way to the first."""
        try:
            with _for_a_moment():
                self.load(source)
                feeds = self.scope["feeds"]
                self.expected = [self.run(feeds[0])]
                for at in range(1, len(feeds)):
                    try:
                        self.expected.append(self.run(feeds[at]))
                    except Exception:
                        feeds[at] = feeds[0]
                        self.expected.append(self.expected[0])
        except _TooSlow:
            self.report = {"invalid": protocol.TOO_SLOW}
        except Exception as error:
            self.report = {"invalid": _text(error)}
        return not self.report

    def refuse(self, error: BaseException, feed: int, statement: int | None, is_traced: bool) -> None:
        """What earlier feeds have shown stays in the report."""
        self.report.update(error=_text(error), feed=feed, statement=statement, is_traced=is_traced)

    def compare(self, feed: int, actual: list[Any]) -> None:
        expected = self.expected[feed]
        if not (len(expected) == len(actual) and all(map(_is_equal, expected, actual))):
            self.report.setdefault("unequal", []).append([feed, answers.pack(expected), answers.pack(actual)])


class Workbench:
    """What a child keeps from one request to the next. Each method answers in JSON."""

    def __init__(self, names: dict[str, Any], reader: str = "") -> None:
        """`reader` names the function of `rewrites` that gives feedback."""
        self._names, self._growing = names, _Program(names)
        self._read: rewrites.Reader | None = getattr(rewrites, reader)() if reader else None

    def grow(self, source: str, afresh: bool) -> str:
        """Run more statements of a growing program. Give each tensor that they make, and whether the last one leaks."""
        program = self._growing = _Program(self._names) if afresh else self._growing
        program.notes = []
        try:
            with _for_a_moment(), _on_a_filled_heap():
                program.load(source)
        except _TooSlow:
            raise TimeoutError from None
        last = [value for _, value in _parts(program.last)] if program.notes and program.notes[-1][2] else []
        return json.dumps([program.notes, any(map(_holds_the_fill, last))])

    def watch(self, source: str, traced: bool) -> str:
        """Give each tensor that a program makes in eager mode. If `traced`, also the shapes that are left open."""
        program = _Program(self._names)
        program.notes = []
        program.prepare(source)
        if traced:
            with contextlib.suppress(Exception):
                tf.function(program.run, autograph=False).get_concrete_function(program.scope["inputs"])
        return json.dumps([program.report.get("invalid", ""), program.notes, program.open_shapes])

    @functools.lru_cache(maxsize=None)  # noqa: B019 (a child has one workbench, for its whole life)
    def _ops(self) -> dict[str, Any]:
        libraries = {name: value for name, value in self._names.items() if hasattr(value, "_IS_TENSORFLOW_PLUGIN")}
        return graphs.callable_ops(libraries)

    def lower(self, source: str, shapes: list[Any]) -> str:
        """Give the raw ops that a program is traced to if its inputs have these shapes, as a case."""
        program = _Program(self._names)
        program.load(source)
        inputs = program.scope["inputs"]
        specs = [tf.TensorSpec(shape, one.dtype) for shape, one in zip(shapes, inputs)]
        concrete = tf.function(lambda *feed: program.run(feed), autograph=False).get_concrete_function(*specs)
        return json.dumps(graphs.as_a_program(concrete, inputs, self._ops(), hides_shapes=False))

    def check(self, sources: list[str], code: str, again: str) -> str:
        """Give a report on each program of a pack, against the side that `code` and `again` run."""
        programs = [_Program(self._names, position) for position in range(len(sources))]
        valid = [program for program, source in zip(programs, sources) if program.prepare(source)]
        self._check(valid, compile(code, "<case>", "exec"), compile(again, "<case>", "exec"))
        return json.dumps([program.report for program in programs])

    def _check(self, pack: list[_Program], code: Any, again: Any) -> None:
        """An error that names no statement is traced to its program by halving the pack."""
        counts: dict[_Program, int] = {}
        feed = 0

        def run(*inputs: Any) -> list[Any]:
            outputs, left = [], list(inputs)
            counts.clear()
            for program in pack:
                own = [left.pop(0) for _ in program.scope["inputs"]]
                try:
                    results = program.run(own)
                except Exception as error:
                    program.refuse(error, feed, program.failed, is_traced=False)
                    continue
                counts[program] = len(results)
                outputs += results
            return outputs

        scope: dict[str, Any] = dict(self._names, run=run)
        try:
            for feed in range(len(pack[0].expected) if pack else 0):
                scope["inputs"] = [one for program in pack for one in program.scope["feeds"][feed]]
                exec(again if feed else code, scope)
                actual = list(scope["actual"])
                if len(actual) != sum(counts.values()) and len(pack) > 1:
                    raise ValueError("the outputs of the pack are too few or too many")
                for program, count in counts.items():
                    program.compare(feed, actual[:count] if len(pack) > 1 else actual)
                    del actual[:count]
        except Exception as error:
            self._blame([program for program in pack if "error" not in program.report], error, feed, code, again)
        else:
            self._note_rewrites(pack, scope)

    def _blame(self, pack: list[_Program], error: Exception, feed: int, code: Any, again: Any) -> None:
        # LiteRT's converter names its nodes only in `errors`.
        nodes = _SCOPE.findall(f"{error} {getattr(error, 'errors', '')}")
        named = {int(position): int(number) for position, number in nodes}
        guilty = [program for program in pack if program.position in named or len(pack) == 1]
        for program in guilty:
            program.refuse(error, feed, named.get(program.position), is_traced=True)
        others = [program for program in pack if program not in guilty]
        for program in others:
            program.report = {}
        for part in [others] if guilty else [pack[: len(pack) // 2], pack[len(pack) // 2 :]] if pack else []:
            self._check(part, code, again)

    def _note_rewrites(self, pack: list[_Program], scope: dict[str, Any]) -> None:
        reports = {program.position: program.report for program in pack}
        with contextlib.suppress(Exception):  # The readers use private names, and feedback may be done without.
            for node, what in self._read(scope) if self._read and pack else ():
                for position, number in _SCOPE.findall(node)[-1:]:
                    reports.get(int(position), {}).setdefault("rewrites", {})[what] = int(number)
