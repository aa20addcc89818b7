"""The program in a pasted text: which of its blocks are code, which are output, and which have a typo."""

import ast
import builtins
import re

from fuzzcrash.minimizer.reading import blocks
from fuzzcrash.minimizer.reading.blocks import Block, Line
from fuzzcrash.minimizer.reading.syntax import error_in, parse
from fuzzcrash.minimizer.reading.typed_code import typed_code

# People label Python as a shell's, as text, or not at all.
_MAY_BE_PYTHON = re.compile(r"|i?py\w*|(ba|z)?sh(ell)?[\w-]*|console|terminal|te?xt|plain\w*|code|none")
_CODE = re.compile(
    r"\s*(import [a-zA-Z_][\w.]*( as \w+)?\s*($|[,;#])|from [\w.]+ import |(def|class) \w+.*[(:]"
    r"|[\w, ]+ ?= ?[\w.]+\(|(?!tf\.Tensor\(|\S*\.so[.\d]*\()(\w+\.|print)[\w.]*\()"
)
_LOG = re.compile(
    r"\s*(Traceback \(most|File \"?\S+\"?(, line |:)\d|[IWEF]\d{4} |\d{4}-\d\d-\d\d |WARNING:|Fatal Python error"
    r"|Aborted|Segmentation fault|Floating point exception|Bus error|Killed|[\w.]+(Error|Exception)\b[: ]|#\d+ +0x"
    r"|tf\.Tensor\(|<tf\.\w+|-{20,}|\*\*\* |terminate called|\S+: line \d+:|\[\d+\] +\d+ )"
)


def _bound_names(tree: ast.AST) -> set[str]:
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    return names


def _does_work(statement: ast.stmt, known: set[str]) -> bool:
    """Whether a statement is code, and not output such as `Killed`, `ValueError: x` or `array([1])`."""
    if isinstance(statement, ast.AnnAssign):
        return statement.value is not None
    if not isinstance(statement, ast.Expr):
        return not isinstance(statement, ast.Pass)
    called = [ast.unparse(node.func) for node in ast.walk(statement) if isinstance(node, ast.Call)]
    return any(name != "tf.Tensor" and re.split(r"\W", name)[0] in known for name in called)


def _is_code(line: Line) -> bool:
    """Whether a line looks like top-level code. A traceback shows lines of code too, but indented."""
    return bool(_CODE.match(line.text)) and not line.text[0].isspace()


def _without_trailing_output(lines: list[Line]) -> list[Line]:
    """The lines without the output that is often pasted right below the code."""
    last_code = max((at for at, line in enumerate(lines) if _is_code(line)), default=len(lines))
    logs = (at for at in range(last_code + 1, len(lines)) if _LOG.match(lines[at].text))
    code = lines[: next(logs, None)]
    return lines if error_in(Block("", code).text) and not error_in(Block("", lines).text) else code


def _is_meant_as_code(block: Block) -> bool:
    """Whether a block that Python refuses is code with a typo."""
    if not any(_LOG.match(line.text) for line in block.lines):
        is_labelled = block.language.startswith("py") and re.search(r"\w\(|\w = ", block.text)
        return bool(is_labelled) or any(_CODE.match(line.text) for line in block.lines)
    return any(map(_is_code, block.lines))


def _code_of_page(page: list[Block]) -> list[Line]:
    candidates = []
    for block in (block for block in page if _MAY_BE_PYTHON.fullmatch(block.language)):
        lines = typed_code(block.lines)
        candidates.append(block._replace(lines=_without_trailing_output(lines)))
    trees = [None if error_in(block.text) else parse(block.text) for block in candidates]
    known = {"tf", "np", *dir(builtins)}.union(*(_bound_names(tree) for tree in trees if tree))
    code = []
    for block, tree in zip(candidates, trees, strict=True):
        if any(_does_work(statement, known) for statement in tree.body) if tree else _is_meant_as_code(block):
            code += block.lines
    return code


def program(text: str, is_page: bool = False) -> list[Line]:
    """The lines of Python in a text. Source that is already valid stays as it is, whatever its strings hold.

    A block with a typo is kept, so that the whole is refused. `is_page` says that the text is known to be Markdown.
    """
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if (cells := blocks.cells(text)) is not None:
        return [line for cell in cells for line in typed_code(cell.lines)]
    if not error_in(text):
        is_a_command = re.match(r"\s*python\S* *-? *<<", text)  # To Python, `python <<END` is a shift.
        return typed_code(blocks.numbered(text)) if is_a_command else blocks.numbered(text)
    lines = blocks.unquoted(blocks.numbered(text.replace("\u00a0", " ")))
    if blocks.has_fences(lines):
        return _code_of_page(list(blocks.fenced(lines)))
    code = typed_code(lines)
    if error_in(Block("", code).text):
        code = _without_trailing_output(code)
    if is_page and error_in(Block("", code).text) and not _CODE.match(code[0].text if code else ""):
        return _code_of_page(list(blocks.indented(lines))) or code
    return code
