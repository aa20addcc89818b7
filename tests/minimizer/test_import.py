"""Scripts as people paste them."""

import ast

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fuzzcrash.case import render
from fuzzcrash.errors import CannotRun, DoesNotFail, FuzzcrashError
from fuzzcrash.minimizer import read_script
from fuzzcrash.minimizer.import_script import import_script
from fuzzcrash.minimizer.reduce_case import minimize
from fuzzcrash.minimizer.reduce_script import reduce_script

SOURCE = "import tensorflow as tf\nif True:\n    x = tf.ones(2)\nprint(7\n    % 2)\n"
WAYS = {
    "fenced": lambda text: f"It crashes:\n\n```python\n{text}```\n\nLog:\n```\nF0000 a.cc:1] Check failed: 1 2\n```\n",
    "indented": lambda text: "".join(f"    {line}\n" for line in text.splitlines()),
    "console": lambda text: (
        "".join(f"{'...' if line[0] == ' ' else '>>>'} {line}\n" for line in text.splitlines()) + "<tf.Tensor>\n"
    ),
    "notebook": lambda text: f"!pip install \\\n  tensorflow\n%time 1\n{text}",
    "tight console": lambda text: "".join(
        f"{'... ' if line[0] == ' ' else '>>>'}{line}\n" for line in text.splitlines()
    ),
    "log first": lambda text: f"```\nKilled\n```\n```\n{text}```\n",
}


@given(st.sampled_from(sorted(WAYS)), st.sampled_from(["\n", "\r\n"]), st.sampled_from(["", "\ufeff"]))
def test_pasting_leaves_the_code_as_it_was(way, newline, mark):
    tree = ast.parse(read_script.clean(mark + WAYS[way](SOURCE).replace("\n", newline)))
    tree.body = [statement for statement in tree.body if not isinstance(statement, ast.Pass)]
    assert ast.dump(tree) == ast.dump(ast.parse(SOURCE))


def test_missing_imports_go_after_what_must_come_first(tmp_path):
    first = "from __future__ import annotations\nimport os\nos.environ['TF_ENABLE_ONEDNN_OPTS'] = '0'\n"
    (tmp_path / "report.py").write_text(first + "tf.abs(1)")
    assert read_script.read_script(tmp_path / "report.py") == first + "import tensorflow as tf\ntf.abs(1)\n"


def test_valid_source_is_never_rewritten():
    source = 'text = """\n>>> 1\n```\n!pip\n"""\n'
    assert read_script.clean(source) == source


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "no code"),
        (b"x = (", "line 1"),
        (b"\x00\x01", "not Python"),
        (b"#" * (2 << 20), "larger"),
        (b"[" * 9999, "not Python"),
    ],
    ids=["empty", "syntax", "binary", "large", "deep"],
)
def test_a_bad_script_is_refused(tmp_path, data, words):
    (tmp_path / "bad.py").write_bytes(data)
    with pytest.raises(FuzzcrashError, match=words):
        read_script.read_script(tmp_path / "bad.py")


@pytest.fixture
def imported(examiner, catalog):
    return lambda source: import_script(
        f"import numpy as np\nimport tensorflow as tf\n{source}", "report.py", examiner, catalog
    )


def test_a_silent_overread_is_found_in_its_kernel(imported):
    found = imported(
        "tf.raw_ops.AvgPoolGrad(orig_input_shape=[1, 8, 8, 1], grad=tf.ones([1, 1, 1, 1]),"
        " ksize=[1, 2, 2, 1], strides=[1, 1, 1, 1], padding='VALID')"
    )
    assert (found.identity.category, found.identity.op, found.repro.silent) == (
        "out-of-bounds-read",
        "AvgPoolGrad",
        True,
    )
    assert "AvgPool" in found.diagnosis.log and found.case


def test_the_failing_call_comes_with_its_handles_and_real_arguments(imported, examiner):
    found = imported(
        "def main():\n"
        "    tf.matmul(tf.ones([2, 2]), tf.ones([2, 2]))\n"
        "    weights, momentum = tf.Variable(np.random.rand(4), dtype=tf.float32), tf.Variable(np.random.rand(4))\n"
        "    tf.raw_ops.ResourceApplyMomentum(var=weights.handle, accum=momentum.handle,"
        " lr=.5, grad=tf.ones(4), momentum=.5)\n"
        "if __name__ == '__main__':\n"
        "    main()\n"
    )
    assert found.case.apis() == ["tf.Variable", "tf.Variable", "tf.raw_ops.ResourceApplyMomentum"]
    assert "0.0" in render.body(minimize(examiner, found).case)


def test_a_call_inside_a_compiled_function_keeps_its_mode(imported):
    found = imported(
        "f = lambda s: tf.raw_ops.EmptyTensorList(element_shape=s, max_num_elements=1000, element_dtype=tf.int32)\n"
        "tf.function(f, jit_compile=True)(tf.constant([10**9] * 3, tf.int64))"
    )
    assert (found.case.mode, found.identity.op) == ("xla", "EmptyTensorList")


def test_where_no_call_is_at_fault_the_script_is_reduced_by_statements(imported, examiner):
    found = imported(
        "import ctypes\nx = tf.ones(3)\nfor _ in range(2):\n    print(x)\n    ctypes.string_at(8)\nprint('end')"
    )
    assert found.case is None
    assert reduce_script(found, examiner).repro.statements == "import ctypes\nctypes.string_at(8)\n"


def test_a_script_that_only_raises_or_lacks_a_module_is_no_finding(imported):
    with pytest.raises(DoesNotFail, match="raises InvalidArgumentError"):
        imported("tf.reshape([1, 2], [3])")
    with pytest.raises(CannotRun, match="no_such_module"):
        imported("import no_such_module")
