"""The code in a file as people hand it over. Nothing here runs TensorFlow."""

import ast
import json
import shlex
import sys
import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fuzzcrash.errors import FuzzcrashError
from fuzzcrash.minimizer.reading.read_script import read_script
from fuzzcrash.minimizer.reading.syntax import tidy

STATEMENTS = [
    "if True:\n    x = tf.ones(2)\n",
    "print(7\n    % 2)\n",
    "def f(x):\n    return x != 'it\\'s'\n",
    "print(f\"{dict(a=1)['a']} é\")\n",
    "y = [\n    1 << 2,\n]\n",
    "tf.raw_ops.Abs(x=-1)\n",
]
sources = st.lists(st.sampled_from(STATEMENTS), min_size=1, max_size=4).map(
    lambda statements: "import tensorflow as tf\n" + "".join(statements)
)
OUTPUTS = [
    "Killed\n",
    "Aborted (core dumped)\n",
    "tf.Tensor([1], shape=(1,), dtype=int32)\n",
    "array([1., 2.], dtype=float32)\n",
    "ValueError: bad(1)\n",
    "F0000 a.cc:1] Check failed: 1 == 2\n/lib/libc.so.6(+0x42520)[0x7f]\nlibtensorflow.so.2(+0x1)\n",
    'Traceback (most recent call last):\n  File "a.py", line 1, in <module>\n    x = tf.abs()\nTypeError: no\n',
    "pip install tensorflow==2.11\npython report.py\n",
]


def console(text, prompt):
    return "".join(f"{'... ' if line[0] in ' ]' else prompt}{line}\n" for line in text.splitlines()) + "<tf.Tensor>\n"


def notebook(*sources):
    cells = [{"cell_type": "code", "source": source.splitlines(keepends=True)} for source in sources]
    return json.dumps({"cells": [{"cell_type": "markdown", "source": "import nothing"}, *cells]}, indent=1)


TYPED = {
    "plain": lambda text: text,
    "indented": lambda text: textwrap.indent(text, "    "),
    "console": lambda text: console(text, ">>> "),
    "tight console": lambda text: console(text, ">>>"),
    "magics": lambda text: f"!pip install \\\n  tensorflow\n%matplotlib inline\ntf.abs?\n{text}",
    "with its output": lambda text: f"{text}Aborted (core dumped)\n",
    "here-document": lambda text: f"pip install tensorflow\npython3 - <<'EOF'\n{text}EOF\n",
    "valid here-document": lambda text: f"python <<END\n{text}END\n",
    "cat": lambda text: f"$ cat > a.py << EOF\n{text}EOF\n$ python a.py\n",
    "python -c": lambda text: f"$ python -u -c {shlex.quote(text)} 2>&1 | tail\nKilled\n",
}
FENCED = {
    "python": lambda text: f"```python\n{text}```\n",
    "bare": lambda text: f"```\n{text}```\n",
    "bash": lambda text: f"```bash\n{text}```\n",
    "tildes": lambda text: f"~~~~ Python\n{text}~~~~\n",
    "in a form": lambda text: f"```shell\n```python\n{text}```\n```\n",
    "bare in a form": lambda text: f"```shell\n```\n{text}```\n```\n",
    "amid a form": lambda text: f"```shell\nRun this:\n```python\n{text}```\n```\n",
    "in a list": lambda text: "1. Run:\n" + textwrap.indent(f"```py\n{text}```\n", "   "),
    "closed on its last line": lambda text: f"```python\n{text.rstrip()}```\n",
}
quotes = st.sampled_from(["", "> ", "> > "])
outputs = st.lists(
    st.tuples(st.sampled_from(["", "shell", "python", "cpp"]), st.sampled_from(OUTPUTS)), max_size=2
).map(lambda blocks: "".join(f"It's this:\n```{language}\n{text}```\n" for language, text in blocks))


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pasted")

    def run(text, name="report.py", encoding="utf-8", python=None):
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode(encoding))
        return read_script(folder / name, python)

    return run


def statements(source):
    return [ast.dump(statement) for statement in ast.parse(source).body if not isinstance(statement, ast.Pass)]


@given(
    sources,
    st.sampled_from(sorted(TYPED)),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "latin-1"]),
)
def test_typing_and_saving_leave_the_code_as_it_was(read, source, typed, newline, encoding):
    script = read(TYPED[typed](source).replace("\n", newline), encoding=encoding)
    assert statements(script.source) == statements(source)
    assert bool(script.path) == (typed == "plain" and encoding.startswith("utf-8")) or encoding == "latin-1"


@pytest.mark.parametrize("fence", FENCED)
@settings(max_examples=30)
@given(source=sources, typed=st.sampled_from(sorted(TYPED)), before=outputs, after=outputs, quote=quotes)
def test_a_page_gives_its_code_and_none_of_its_output(read, fence, source, typed, before, after, quote):
    page = before + textwrap.indent(FENCED[fence](TYPED[typed](source)), quote) + after
    assert statements(read(page, "issue.md").source) == statements(source)


@given(sources, st.sampled_from(sorted(FENCED)), outputs, quotes)
def test_a_block_with_a_typo_is_refused_by_its_line_in_the_file(read, source, fence, before, quote):
    page = before + "```\nimport os\n```\n" + textwrap.indent(FENCED[fence](f"{source}z = = 1\nz.abs()\n"), quote)
    number = page[: page.index("z = =")].count("\n") + 1
    with pytest.raises(FuzzcrashError, match=rf"\(line {number}\)"):
        read(page, "issue.md")


PIECES = [
    "```",
    "```python",
    "~~~",
    "\n",
    "\n\n",
    "> ",
    ">>> ",
    "    ",
    "'",
    '"""',
    "!",
    "%time ",
    "\\",
    "\0",
    "tf.f(",
    ")",
]
PIECES += [
    "python -c ",
    "python <<A",
    "A",
    "x = 1",
    "; ",
    "@",
    "Killed",
    "%%bash",
    '{"cells": [',
    "]}",
    "\f",
    "export A=",
]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=25).map("".join))
def test_any_text_is_python_or_is_refused(read, text):
    try:
        script = read(text, "issue.md")
    except FuzzcrashError:
        return
    assert statements(tidy(script.source)) == statements(script.source)


@pytest.mark.parametrize(
    ("text", "code"),
    [
        (notebook("!pip install x", "%%bash\nls -l /", "%%time\nx = 1", "%time f(x)"), "x = 1\nf(x)"),
        (notebook("!python -c 'import os'\nf(1)", "%env A=0"), "f(1)\nimport os\nos.environ['A'] = '0'"),
        (
            'export A=1\nB=\'2 3\' python -c "f(\\"x\\")"',
            "import os; os.environ['A'] = '1'\nimport os; os.environ['B'] = '2 3'\nf('x')",
        ),
        ("It's this:\n\n    import os\n\n    os.abort()\n\nand then\n\n    Killed\n", "import os\nos.abort()"),
        ("> import os\n>\n> os.abort()\n", "import os\nos.abort()"),
        ("```python\nimport os\nos.abort()", "import os\nos.abort()"),
    ],
    ids=["cells", "commands in cells", "variables", "indented", "mail", "unclosed"],
)
def test_other_ways_to_hand_code_over(read, text, code):
    assert statements(read(text, "issue.md").source) == statements(code)


def test_missing_imports_go_after_what_must_come_first(read):
    first = "from __future__ import annotations\nimport os\nos.environ['TF_ENABLE_ONEDNN_OPTS'] = '0'\n"
    script = read(first + "@tf.function\ndef f(): pass")
    assert (script.source, script.path) == (first + "import tensorflow as tf\n@tf.function\ndef f(): pass", "")


def test_valid_source_is_never_rewritten(read):
    source = 'text = """\n>>> 1\n```\n!pip\n"""  # A comment\n'
    assert read(source).source == source


def test_an_f_string_keeps_the_quotes_that_an_older_python_needs():
    assert tidy("print( f\"{d['a']}\" )") == "print(f\"{d['a']}\")\n"


def test_the_target_decides_what_is_valid(read, tmp_path):
    (tmp_path / "newer").write_text("#!/bin/sh\n")
    (tmp_path / "newer").chmod(0o755)
    assert read("syntax of tomorrow", python=str(tmp_path / "newer")).path
    with pytest.raises(FuzzcrashError, match="line 1"):
        read("syntax of tomorrow", python=sys.executable)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "no code"),
        (b"```\nKilled\n```", "no code"),
        (b"x = (", "line 1"),
        (b'"""\n```\nimport os\n```\n"""\nx = = 1', "line 6"),
        ("x = 1\nf(\u201ca\u201d)", r"U\+201C.*line 2"),
        ("x = 1\n\u200b\n", r"U\+200B.*line 2"),
        (notebook("x = 1", "y = 1\nz = = 2"), "cell 3, line 2"),
        (b"\x00\x01", "not Python"),
        (b"#" * (2 << 20), "larger"),
        (b"[" * 9999, "not Python"),
    ],
    ids=["empty", "log", "syntax", "docstring", "quote", "invisible", "cell", "binary", "large", "deep"],
)
def test_a_bad_script_is_refused(read, data, words):
    with pytest.raises(FuzzcrashError, match=words):
        read(data)
