"""A program as Python source. `render` gives this text the same surroundings as that of any other case."""

from collections.abc import Iterable, Sequence

from fuzzcrash.case import expressions, programs
from fuzzcrash.case.layout import INDENT, WIDTH, indent, wrap
from fuzzcrash.case.model import (
    GRADIENT_OF,
    NESTED,
    Block,
    Call,
    Case,
    Const,
    Dict,
    DType,
    Local,
    Seq,
    Statement,
    Tensor,
    Value,
)

HELPERS = {
    NESTED: f"""def {NESTED}(function, *arguments):
    return (function if tf.executing_eagerly() else tf.function(function, autograph=False))(*arguments)
""",
    GRADIENT_OF: f"""def {GRADIENT_OF}(function, x):
    x = tf.identity(x)  # In eager mode, a tensor that the function captures may be the same object.
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    return tf.convert_to_tensor(tape.gradient(y, x, unconnected_gradients="zero"))
""",
}
_MOST_TYPES_SHOWN = 3


class _Writer:
    """With `watched`, each call goes through the harness's `step`, which notes its result or its error."""

    def __init__(self, watched: bool, statements: Iterable[Statement] = ()) -> None:
        self._watched = watched
        self._params: set[int] = set()
        self._written = {
            operand.number
            for one in statements
            if programs.writes(one.call) and not programs.blocks_in(one.call)
            for operand in programs.operands(one.call)
        }
        self._functions = 0
        self.outside: list[str] = []

    def _name(self, number: int) -> str:
        return f"{'x' if number in self._params else 'v'}{number}"

    def _value(self, value: Value, keyword: str, before: list[str], depth: int) -> str:
        """The expression for a value. The definition of a block is added to `before`."""
        match value:
            case Local():
                part = "" if value.part is None else f"[{value.part}]" if type(value.part) is int else f".{value.part}"
                return self._name(value.number) + part
            case Tensor(form="variable" | "handle"):
                self.outside.append(f"variable_{len(self.outside)} = {expressions.tensor_expression(value)}")
                return f"variable_{len(self.outside) - 1}" + (".handle" if value.form == "handle" else "")
            case Tensor():
                return expressions.tensor_expression(value)
            case Const():
                return expressions.constant(value.value)
            case DType():
                return f"tf.{value.name}"
            case Seq():
                items = [self._value(item, keyword, before, depth) for item in value.items]
                return (
                    f"({''.join(f'{item}, ' for item in items).rstrip()})"
                    if value.is_tuple
                    else f"[{', '.join(items)}]"
                )
            case Dict():
                items = [self._value(item, keyword, before, depth) for item in value.items]
                return "{" + ", ".join(f"{key!a}: {item}" for key, item in zip(value.keys, items, strict=True)) + "}"
            case Block():
                self._functions += 1
                name = f"{keyword or 'body'}_{self._functions}"
                before += self.function(name, value, depth)
                return name
        raise AssertionError(f"a program cannot hold {value}")

    def _call(self, call: Call, before: list[str], depth: int, room: int) -> str:
        function = call.api
        if (owner := call.get("self")) is not None:
            method = "" if call.api == "call" else f".{call.api.rpartition('.')[2]}"
            function = self._value(owner, "", before, depth) + method
        arguments = [self._value(value, "", before, depth) for key, value in call.args if not key]
        named = [(key, value) for key, value in call.args if key and key != "self"]
        arguments += [f"{key}={self._value(value, key, before, depth)}" for key, value in named]
        return f"{function}({', '.join(arguments)})" if self._watched else wrap(function, arguments, room)

    def statement(self, statement: Statement, depth: int = 0) -> list[str]:
        lines: list[str] = []
        call, name = statement.call, self._name(statement.number)
        types = f"  # {', '.join(map(str, statement.types))}" if 0 < len(statement.types) <= _MOST_TYPES_SHOWN else ""
        text = self._call(call, lines, depth, WIDTH - len(f"{INDENT * depth}{name} = {types}"))
        if depth and programs.is_made_outside(call):
            self.outside += [*lines, f"{name} = {text}"]
            # Each run starts from the same state, so that eager mode and the side may run one after the other.
            if call.api == programs.VARIABLE and statement.number in self._written:
                self.outside.append(f"initial_{statement.number} = {name}.numpy()")
                return [f"{name}.assign(initial_{statement.number})"]
            return []
        if self._watched:
            return [*lines, f"{name} = step({statement.number}, lambda: {text})"]
        return [*lines, text if call.void else f"{name} = {text}{types}"]

    def function(self, name: str, block: Block, depth: int = 0) -> list[str]:
        self._params.update(block.params)
        lines = [f"step({param}, lambda: x{param})" for param in block.params if self._watched]
        for statement in block.statements:
            lines += self.statement(statement, depth + 1)
        result = self._value(block.result, "", lines, depth + 1)
        return [f"def {name}({', '.join(map(self._name, block.params))}):", *indent([*lines, f"return {result}"])]


def _list_of(tensors: Iterable[Tensor]) -> list[str]:
    return [expressions.tensor_expression(one) for one in tensors]


def as_function(case: Case, watched: bool = False) -> list[str]:
    """Statements that define the function `run` and the list `inputs`."""
    statements = programs.statements_of(case)
    writer, apis = _Writer(watched, statements), {one.call.api for one in statements}
    run = writer.function("run", programs.body_of(case))
    # A layer draws its weights, and they must be the same in every process.
    seed = ["tf.keras.utils.set_random_seed(0)"] if any(".layers." in api for api in apis) else []
    helpers = [text for step, text in HELPERS.items() if step in apis]
    inputs = wrap("inputs = ", _list_of(programs.inputs_of(case).values()), WIDTH, "[]")
    return [*helpers, *seed, *writer.outside, *run, "", inputs]


def for_the_harness(case: Case, more_inputs: Iterable[Sequence[Tensor]] = ()) -> str:
    """The source that `harness/tf/programs.py` takes. `feeds` holds the program's inputs, and then some others."""
    more = [f"[{', '.join(_list_of(one))}]" for one in more_inputs]
    return "\n".join([*as_function(case, watched=True), f"feeds = [{', '.join(['inputs', *more])}]"])


def steps_for_the_harness(statements: Sequence[Statement]) -> str:
    """The source of the next statements of a growing program. They use no parameter but those of their own blocks."""
    writer = _Writer(True)
    lines = [line for statement in statements for line in writer.statement(statement)]
    helpers = [text for step, text in HELPERS.items() if any(f"{step}(" in line for line in lines)]
    return "\n".join([*helpers, *writer.outside, *lines])
