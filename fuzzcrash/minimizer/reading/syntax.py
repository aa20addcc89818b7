"""Parse and write the Python of a script, whose interpreter may be older than ours."""

import ast
import copy
import warnings


def parse(source: str | bytes) -> ast.Module:
    """Raises SyntaxError, whatever Python's reason for refusing the source."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(source)
    except (ValueError, RecursionError, MemoryError):
        raise SyntaxError("it is binary, or is nested too deeply") from None


def error_in(source: str | bytes) -> SyntaxError | None:
    try:
        parse(source)
    except SyntaxError as error:
        return error
    return None


def editable(source: str) -> ast.Module:
    """A tree whose `ast.unparse` keeps each f-string as it was typed. Python 3.12 would write what 3.11 refuses."""

    class KeepFStrings(ast.NodeTransformer):
        def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
            typed = ast.get_source_segment(source, node) or ast.unparse(node)
            return ast.Name(f"({typed})" if "\n" in typed else typed, ast.Load())

    try:
        tree: ast.Module = KeepFStrings().visit(parse(source))
        ast.unparse(tree)
    except RecursionError:
        raise SyntaxError("it is nested too deeply") from None
    return tree


def tidy(source: str) -> str:
    """The source without comments and empty lines, or as it is if only the target can parse it."""
    try:
        return ast.unparse(editable(source)) + "\n"
    except SyntaxError:
        return source


def insert_before(source: str, statement: ast.stmt, lines: list[str]) -> str:
    """Put lines before a top-level statement, and before any other that shares its first line."""
    number = min(node.lineno for node in [statement, *getattr(statement, "decorator_list", [])])
    for earlier in reversed(parse(source).body):
        if earlier.lineno < number <= (earlier.end_lineno or 0):
            number = earlier.lineno
    old = source.split("\n")
    return "\n".join([*old[: number - 1], *lines, *old[number - 1 :]])


def _is_future(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.ImportFrom) and statement.module == "__future__"


def with_prologue(source: str, lines: list[str]) -> str:
    """The source with lines at its start, or just after `from __future__`, which must come first."""
    body = [] if error_in(source) else parse(source).body
    after = max((statement.end_lineno or 0 for statement in body if _is_future(statement)), default=0)
    old = source.split("\n")
    return "\n".join([*old[:after], *lines, *old[after:]])


def going_on_after_errors(source: str) -> str:
    """The source as a console runs it: an exception ends only the top-level statement that raised it."""
    tree, (template,) = editable(source), parse("try: pass\nexcept Exception: pass").body
    assert isinstance(template, ast.Try)
    for at, statement in enumerate(tree.body):
        if not _is_future(statement):
            tree.body[at] = guarded = copy.copy(template)
            guarded.body = [statement]
    return ast.unparse(tree) + "\n"
