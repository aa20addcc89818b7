"""The edge cases and the strategy for whole calls, and `fuzzcrash.strategies` as the author of an op uses it."""

import re
import shutil
import subprocess
import sys

import pytest
from builders import call
from conftest import ROOT
from hypothesis import find, given, settings
from hypothesis import strategies as st

from fuzzcrash.case import codec, render
from fuzzcrash.case.model import Case, Tensor, tensor
from fuzzcrash.case.safe_strings import is_harmless, strings_are_harmless
from fuzzcrash.errors import FuzzcrashError
from fuzzcrash.generate.mutate import edges, pool
from fuzzcrash.generate.mutate.strategies import whole_calls
from fuzzcrash.generate.weights import WEIGHTS, Weighted
from fuzzcrash.strategies import calls

VALID = Case((call("tf.raw_ops.Transpose", x=tensor("float32", [2, 3]), perm=tensor("int32", [2], [1, 0])),))
shapes = st.lists(st.integers(0, 5), max_size=5).map(tuple)


def any_of(kinds):
    return st.one_of(kind.strategy for kind in kinds.options)


@given(any_of(edges.SHAPES), shapes)
def test_a_broken_shape_is_one_that_a_tensor_can_have_and_a_huge_one_is_empty(edge, shape):
    broken = edge(shape)
    assert len(broken) <= edges.MOST_DIMENSIONS and all(0 <= size < 2**63 for size in broken)
    assert max(broken, default=0) < 2**30 or 0 in broken


@given(edges.repeated_axis.strategy, st.integers(0, 6).flatmap(lambda rank: st.permutations(range(rank))))
def test_a_repeated_axis_names_one_twice(edge, permutation):
    broken = edge(permutation)
    assert len(set(broken)) == len(broken) - 1


@given(any_of(edges.STRINGS), st.sampled_from([b"a./b", b"x/etc", b"ab:80x", b""]), st.integers(0, 5))
def test_a_broken_string_is_no_path_or_host(edge, text, at):
    assert is_harmless(edge(text, at))


def test_every_choice_has_a_weight_and_every_weight_is_used():
    modules = [module for name, module in sys.modules.items() if name.startswith("fuzzcrash.generate.")]
    tables = [one for module in modules for one in vars(module).values() if isinstance(one, Weighted)]
    chosen = {option.__name__ for table in tables for option in table.options}
    source = "".join(path.read_text() for path in (ROOT / "fuzzcrash").rglob("*.py"))
    assert chosen | set(re.findall(r"WEIGHTS\.(\w+)", source)) == set(vars(WEIGHTS))


@pytest.mark.parametrize(
    "edge",
    [
        lambda x, perm: 0 in x.shape,
        lambda x, perm: perm.dtype not in ("int32", "int64"),
        lambda x, perm: perm.size == 0,
        lambda x, perm: perm.size == 2 and len(perm.values) == 1,
        lambda x, perm: len(x.shape) != 2,
        pytest.param(
            lambda x, perm: perm.dtype == "int32" and bool({2**31 - 1, -(2**31)} & set(perm.values)),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["zero dimension", "dtype", "empty permutation", "repeated axis", "rank", "limit"],
)
def test_hypothesis_finds_each_edge_case_and_shrinks_away_the_rest(catalog, edge):
    def is_wanted(case):
        arguments = [case.calls[-1].get(name) for name in ("x", "perm")]
        return all(isinstance(one, Tensor) for one in arguments) and edge(*arguments)

    strategy = whole_calls(catalog.get("tf.raw_ops.Transpose"), [VALID])
    smallest = find(strategy, is_wanted, settings=settings(max_examples=3000))
    assert len(render.body(smallest)) < len(render.body(VALID)) + 25


def test_drawn_calls_of_any_kind_of_target_are_safe_and_can_be_stored(catalog):
    for target in [target for target in catalog.match([]) if target.modes][::20]:
        for case in pool.draw(whole_calls(target, []), 5, "test"):
            assert strings_are_harmless(case) and repr(codec.decode(codec.encode(case))) == repr(case)


def test_an_unknown_option_is_named():
    with pytest.raises(FuzzcrashError, match=r"no option library.*op_library"):
        calls("my_ops.Foo", library="my_ops.so")


@pytest.mark.slow
def test_the_documented_example_passes_on_a_sound_op_and_shrinks_the_bug_of_another(tmp_path, planted_library):
    (example,) = re.findall(r"```python\n(from hypothesis.*?)```", (ROOT / "docs/settings.md").read_text(), re.DOTALL)
    (tmp_path / "build").mkdir()
    shutil.copy(planted_library, tmp_path / "build/my_ops.so")
    for op in "Correct", "DivideByZero", "ReadPast", "Missing":
        (tmp_path / f"test_{op}.py").write_text(example.replace("my_ops.Foo", f"my_ops.{op}"))
    command = [sys.executable, "-m", "pytest", "-q", "--hypothesis-seed=1", "-p", "no:cacheprovider"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600).stdout
    assert "3 failed, 1 passed" in output and "FAILED test_Correct" not in output, output
    assert "no target matches 'my_ops.Missing'" in output
    assert re.search(r"SIGSEGV in ReadPast: read \d+ bytes (past|before)", output), output
    # The call is as small as a valid one, and only its index is wrong.
    assert "SIGFPE in DivideByZero" in output and re.search(
        r"call=my_ops.DivideByZero\(.*index=tf.constant\(0\)\)", output
    )
