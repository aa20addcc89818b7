"""A program is a case: it is stored, checked and written as any other."""

import ast
import itertools
from dataclasses import replace

import pytest
from builders import finding, tensors
from hypothesis import given
from hypothesis import strategies as st

from fuzzcrash.case import codec, program_source, programs, render
from fuzzcrash.case.model import NESTED, Block, Call, Const, Local, Seq, Statement, Type, tensor
from fuzzcrash.case.slots import fill, slots
from fuzzcrash.errors import FuzzcrashError
from fuzzcrash.store import finding_file

ONES = tensor("float32", [2])


@st.composite
def blocks(draw, visible, numbers, depth=0):
    params = tuple(next(numbers) for _ in range(draw(st.integers(0 if depth else 1, 2))))
    visible, statements = [*visible, *params], []

    def operand():
        name = st.builds(Local, st.sampled_from(visible), st.sampled_from([None, 0, "handle"]))
        return draw(name | tensors(["tensor", "list", "variable"]) | st.builds(Const, st.text(max_size=4)))

    for _ in range(draw(st.integers(0 if depth else 1, 3))):
        call = Call("tf.raw_ops.AddV2", (("x", operand()), ("y", Seq((operand(),)))))
        if depth < 2 and draw(st.booleans()):
            inner = [draw(blocks(visible, numbers, depth + 1)) for _ in range(2)]
            branch = Call("tf.cond", (("true_fn", inner[0]), ("false_fn", inner[1])))
            call = draw(st.sampled_from([branch, Call(NESTED, (("", inner[0]), ("", operand())))]))
        statements.append(Statement(next(numbers), call, (Type("float32", (2,)),)))
        visible = [*visible, statements[-1].number]
    return Block(params, tuple(statements), Seq((Local(visible[-1]), operand())))


@st.composite
def whole_programs(draw):
    body = draw(blocks([], itertools.count(5, 3)))
    inputs = {param: draw(tensors(["tensor"])) for param in body.params}
    return programs.program(inputs, body.statements, body.result.items, draw(st.sampled_from(["", "xla"])))


def stored(case):
    return codec.decode(codec.encode(case))


@given(whole_programs())
def test_a_program_comes_back_from_its_file_as_it_was(case):
    assert repr(finding_file.loads(finding_file.dumps(finding(case=case))).case) == repr(case)


@given(whole_programs())
def test_a_program_is_python_in_which_its_text_stays_text(case):
    for source in render.body(case), program_source.for_the_harness(case):
        calls = [ast.unparse(node.func) for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)]
        assert calls.count("tf.raw_ops.AddV2") == case.apis().count("tf.raw_ops.AddV2")


@given(whole_programs())
def test_pruning_numbering_and_merging_leave_each_name_defined_before_its_use(case):
    pruned, numbered, twice = programs.pruned(case), programs.numbered(case), programs.merged([case, case])
    assert repr(programs.pruned(stored(pruned))) == repr(pruned)
    assert programs.names_in(stored(numbered).calls[0]) == set(range(len(programs.names_in(case.calls[0]))))
    assert sorted(stored(twice).apis()) == sorted(2 * case.apis())


@given(whole_programs())
def test_a_slot_inside_a_block_can_be_filled_with_its_own_value(case):
    assert all(repr(fill(case, slot, slot.value)) == repr(case) for slot in slots(case))


def negation(number, operand):
    return Statement(number, Call("tf.raw_ops.Neg", (("x", operand),)))


def around(block, number):
    return Statement(number, Call(NESTED, (("", block),)))


def nested(depth):
    block = Block((), (), Local(0))
    for number in range(1, depth):
        block = Block((), (around(block, number),), Local(number))
    return [around(block, depth)]


@pytest.mark.parametrize(
    ("statements", "words"),
    [
        ([negation(1, Local(2)), negation(2, Local(0))], "not defined"),
        ([negation(1, Local(1))], "not defined"),
        ([around(Block((), (negation(2, Local(0)),), Local(2)), 3), negation(1, Local(2))], "not defined"),
        ([negation(1, Local(0)), negation(1, Local(0))], "defined twice"),
        ([negation(1, Local(0, "__class__"))], "the attribute"),
        ([Statement(1, Call("tf.TensorArray.read", (("self", ONES),)))], "not called on the result"),
        ([Statement(1, Call(NESTED, (("", Local(0)),)))], "not given a block"),
        ([Statement(1, Call("iterate", (("self", Local(0)),)))], "not an API name"),
        ([Statement(1, Call("tf.raw_ops.Neg"), (Type("x\nimport os", ()),))], "the dtype"),
        (nested(codec.DEEPEST + 1), "nested more than"),
        ([negation(n, Local(0)) for n in range(1, codec.MOST_STATEMENTS + 1)], "more than 2,000 statements"),
    ],
)
def test_a_strangers_program_is_refused_with_the_cause(statements, words):
    with pytest.raises(codec.Malformed, match=words):
        stored(programs.program({0: ONES}, statements, [Local(0)]))


def test_a_program_goes_with_no_mend_and_no_side_of_single_calls():
    whole = programs.program({0: ONES}, [negation(1, Local(0))], [Local(1)])
    with pytest.raises(codec.Malformed, match="numpy takes no programs"):
        stored(replace(whole, side="numpy"))
    for case, mended in itertools.permutations([whole, finding().case]):
        with pytest.raises(codec.Malformed, match="'mended' does not go with a program"):
            finding_file.loads(finding_file.dumps(finding(case=case, mended=mended)))


@pytest.mark.parametrize("api", ["program", "nested", "gradient_of"])
def test_the_steps_of_programs_are_no_methods_of_a_plain_case(api):
    calls = [{"api": "tf.constant", "args": []}, {"api": api, "args": [["self", {"result": [0, None]}]]}]
    with pytest.raises(codec.Malformed):
        codec.decode({"calls": calls})


@pytest.mark.parametrize(
    "call",
    [Call("tf.raw_ops.Abort"), Call("os.system", (("", Const("ls")),)), Call("tf.math.add", (("self", Local(0)),))],
)
def test_the_catalog_checks_the_calls_in_every_block(catalog, call):
    def holding(inner):
        return programs.program({0: ONES}, [around(Block((), (Statement(1, inner),), Local(1)), 2)], [Local(2)])

    catalog.check(harmless := holding(negation(1, Local(0)).call))
    assert catalog.allows(harmless) and not catalog.allows(holding(call))
    assert not catalog.admits(harmless)  # A corpus holds no program.
    with pytest.raises(FuzzcrashError):
        catalog.check(holding(call))
