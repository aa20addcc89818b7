"""Find, shrink, group and report the faults of whole programs. The bugs of TensorFlow here are publicly reported."""

import contextlib
import json
import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import Phase, assume, given, settings

from fuzzcrash.campaign.ways import Way
from fuzzcrash.case import codec, programs
from fuzzcrash.case.config import Device, Mode
from fuzzcrash.case.model import GRADIENT_OF, Block, Call, Case, DType, Local, Statement, lift, tensor
from fuzzcrash.case.sides import SIDES
from fuzzcrash.case.sides.side import Compiler
from fuzzcrash.compare.comparison import Agrees, Reason, Skipped
from fuzzcrash.compare.programs import verdicts
from fuzzcrash.compare.programs.defined import excuse, why_not
from fuzzcrash.compare.programs.findings import confirm_program, telling_ops
from fuzzcrash.compare.programs.runner import Manner, ProgramRunner
from fuzzcrash.generate.programs.grow import Grown
from fuzzcrash.generate.weights import WEIGHTS
from fuzzcrash.lanes import program_slice
from fuzzcrash.minimizer.programs.finish import findings_of
from fuzzcrash.minimizer.replay import recheck
from fuzzcrash.minimizer.scripts.import_script import import_script
from fuzzcrash.minimizer.scripts.traced_programs import traced, worst_program
from fuzzcrash.report.owners import owner
from fuzzcrash.sandbox.clock import Budget
from fuzzcrash.sandbox.scripts import Script
from fuzzcrash.strategies import WrongAnswer
from fuzzcrash.strategies import programs as drawn_programs
from fuzzcrash.triage.finding import compiler_errors

IMPORTS = "import numpy as np\nimport tensorflow as tf\n"
# https://github.com/tensorflow/tensorflow/issues/123067
A_LOOP = """def f(v):
    v = tf.nn.relu(v) * 2
    return tf.while_loop(lambda n, c: n < 1, lambda n, c: (n + 2, c + 1.0), (tf.constant(0, tf.int64), v))[1], -v
tf.function(f, jit_compile=True)(tf.ones([2]))
"""
# https://github.com/tensorflow/tensorflow/issues/61885
A_BIAS = """w, b = tf.Variable(tf.ones([2, 2])), tf.Variable(tf.ones([2]))
dense = lambda v: tf.nn.bias_add(tf.linalg.matmul(v, w), b)
tf.function(lambda v: tf.constant([20.0]) + (tf.constant([10.0]) + dense(dense(v))))(tf.constant([[1.0, 2.0]]))
"""
# https://github.com/tensorflow/tensorflow/issues/111438
AN_ARRAY = """f = lambda v: tf.TensorArray(tf.float32, 2).unstack(tf.reduce_sum(v)).read(0)
tf.function(f, jit_compile=True)(tf.ones([4]))
"""
A_LEAK = Call("tf.raw_ops.Empty", (("shape", lift([64])), ("dtype", DType("float32"))))
# A compiler with a planted fault: wherever Abs feeds Square, it does `fault` to the result.
PLANTED = """def square(x, name=None, real=tf.raw_ops.Square):
    return {fault} if x.op.type == "Abs" and "planted" not in os.environ else real(x=x)
def compiled(*inputs, real=tf.raw_ops.Square):
    tf.raw_ops.Square = square
    try:
        return run(*inputs)
    finally:
        tf.raw_ops.Square = real
import os
function = tf.function(compiled, autograph=False)
actual = function(*inputs)"""
ITS_PASSES = Compiler(
    "passes = ['other', 'planted']", lambda names: f"os.environ.update(dict.fromkeys({names}, ''))", "{}=0"
)


@pytest.fixture
def plant(monkeypatch):
    def side(fault):
        planted = SIDES["xla"]._replace(code=PLANTED.format(fault=fault), first="", needs="", programs=ITS_PASSES)
        monkeypatch.setitem(SIDES, "planted", planted)

    return side


def chain(*apis, side, values=(-1.5, 2, 3, -4)):
    """A program that passes one input through some raw ops of one argument."""
    statements = [Statement(at + 1, Call(f"tf.raw_ops.{api}", (("x", Local(at)),))) for at, api in enumerate(apis)]
    return programs.program({0: tensor("float32", [2, 2], values)}, statements, [Local(len(apis)), Local(1)], side)


def found_in(case, examiner):
    return findings_of(case, examiner, Budget(), pytest.fail)


def test_two_programs_with_one_fault_shrink_to_one_signature_that_names_the_pass(plant, examiner):
    plant("real(x=x) + 1")
    (one,), (other,) = (
        found_in(chain(*apis, side="planted"), examiner)
        for apis in (["Neg", "Floor", "Abs", "Square", "Neg"], ["Abs", "Square", "Ceil", "Square"])
    )
    assert one.case.apis() == ["tf.raw_ops.Abs", "tf.raw_ops.Square"] and one.repro.minimized
    assert str(one.identity.signature) == "mismatch planted wrong-answer Abs Square (planted)"
    assert other.identity.signature == one.identity.signature
    assert (one.diagnosis.cause.argument, one.identity.severity) == ("planted", "medium")
    assert [value.size for value in one.case.tensors()] == [1] and len(one.repro.original.apis()) == 5


@pytest.mark.parametrize(
    ("message", "is_a_finding"),
    [("RET_CHECK failure (xla/service/pass.cc:12) a == b", True), ("Dynamic squares are not supported", False)],
)
def test_an_internal_error_is_a_low_finding_and_a_stated_limit_is_none(plant, examiner, message, is_a_finding):
    plant(f"(_ for _ in ()).throw(tf.errors.InternalError(None, None, {message!r}))")
    found = found_in(chain("Neg", "Abs", "Square", side="planted"), examiner)
    if not is_a_finding:
        assert found == Skipped(Reason.REFUSED)
        return
    assert (found[0].identity.category, found[0].identity.severity) == ("internal-error", "low")
    assert str(found[0].identity.signature) == "mismatch planted internal-error pass.cc:12"
    assert len(found[0].case.apis()) == 2


def test_the_gist_of_an_error_leaves_out_its_nodes_and_shapes():
    errors = [f"InternalError: {{{{node p{n}s3/Add}}}} Expected shape f32[{n}] but got %add.{n} here" for n in (1, 22)]
    assert {compiler_errors.gist(error) for error in errors} == {"Expected shape but got here"}
    verifying = "InternalError: during context [hlo verifier]: Expected instruction to have {} equal to f32[2]"
    assert len({compiler_errors.gist(verifying.format(what)) for what in ("shape", "operands")}) == 2


def test_an_error_of_the_converter_is_told_without_its_location():
    error = (
        "ConverterError: /a/b.py:10:1: error: operand #0 does not dominate this use\n  f(x)\n/a/c.py:1:1: note: called"
    )
    assert compiler_errors.is_internal(error)
    assert compiler_errors.message(error) == "operand #0 does not dominate this use"
    assert not compiler_errors.is_internal(
        "b.py:1:1: error: 'tfl.pad' op failed to verify that operand 0 is at most 5-D"
    )


@pytest.mark.parametrize(("first", "values"), [([], [1, 2]), (["Tanh"], [20, 0.1])], ids=["exact", "saturated"])
def test_rounding_that_a_later_op_magnifies_is_no_finding(plant, examiner, first, values):
    plant("real(x=x) * 0.9999999")
    with contextlib.closing(ProgramRunner(examiner, "planted", Manner())) as runner:
        case = chain(*first, "Abs", "Square", "Floor", side="planted", values=values)
        assert verdicts.look(case, runner).category == "wrong-values"
        assert verdicts.verdict(case, runner) == Skipped(Reason.ROUNDING)


def test_an_exact_program_is_wrong_even_at_a_step_that_nudging_would_excuse(plant, examiner):
    plant("real(x=x) - 1")
    with contextlib.closing(ProgramRunner(examiner, "planted", Manner())) as runner:
        case = chain("Abs", "Square", "Floor", side="planted", values=[1, 2])
        assert verdicts.verdict(case, runner).category == "wrong-values"


def test_a_wrong_answer_outranks_an_error_on_a_later_feed(plant, examiner):
    refusing = "tf.debugging.assert_less(x, 100.0)"
    plant(f"({refusing}, real(x=x) + 1)[1]")
    case = chain("Abs", "Square", side="planted")
    with contextlib.closing(ProgramRunner(examiner, "planted", Manner())) as runner:
        (report,) = runner.check([(case, [[tensor("float32", [2, 2], [200])]])])
    found, feed = verdicts.first_look(case, report)
    assert report.error and (found.category, feed) == ("wrong-values", 0)


def test_another_fault_of_a_stored_program_does_not_pass_for_its_own(plant, examiner):
    def failing(site):
        plant(f"(_ for _ in ()).throw(tf.errors.InternalError(None, None, 'RET_CHECK failure ({site})'))")

    failing("a.cc:1")
    (found,) = found_in(chain("Abs", "Square", side="planted"), examiner)
    failing("a.cc:7")
    assert recheck(found, examiner).verdict == "fails"
    failing("b.cc:1")
    assert recheck(found, examiner).verdict == "fails differently"


@pytest.mark.parametrize(
    ("op", "same"),
    [("BatchMatMul", "BatchMatMulV2"), ("Less", "AddV2")],
)
def test_ops_that_share_their_handling_of_a_hidden_size_share_a_signature(examiner, op, same):
    def ops(name):
        mask = Call(programs.MASK, (("tensor", Local(0)), ("mask", tensor("bool", [2], [True]))))
        last = Call(f"tf.raw_ops.{name}", (("x", Local(1)), ("y", Local(0))))
        case = programs.program({0: tensor("float32", [2, 2])}, [Statement(1, mask), Statement(2, last)], [Local(2)])
        with contextlib.closing(ProgramRunner(examiner, "xla", Manner())) as runner:
            return telling_ops(case, runner)

    assert ops(op) == ops(same) != ops("BatchMatMul" if op == "Less" else "Less")


@pytest.mark.parametrize(
    ("shape", "values", "is_defined"), [([1, 2, 1, 1], [1, 2], True), ([1, 2, 1, 1], [1], False), ([0, 1], [1], False)]
)
def test_a_gradient_at_a_tie_and_a_map_of_no_rows_have_no_one_answer(shape, values, is_defined):
    value = tensor("float32", shape, values)
    block = Block((1,), (Statement(2, Call("tf.nn.max_pool2d", (("input", value),))),), Local(2))
    mapped = Call("tf.map_fn", (("fn", block), ("elems", value)))
    call = Call(GRADIENT_OF, (("", block), ("", value))) if value.size else mapped
    assert (why_not(call, {}) == "") == is_defined


def test_a_sum_that_only_shows_a_fault_is_not_in_its_signature(examiner):
    mask = Call(programs.MASK, (("tensor", Local(0)), ("mask", tensor("bool", [2], [True]))))
    calls = [mask, Call("tf.raw_ops.Cumsum", (("x", Local(1)), ("axis", lift(0))))]
    calls.append(Call("tf.raw_ops.Sum", (("input", Local(2)), ("axis", lift(0)))))
    statements = [Statement(at + 1, call) for at, call in enumerate(calls)]
    cases = [programs.program({0: tensor("float32", [2])}, statements[:n], [Local(n)], "xla") for n in (2, 3)]
    with contextlib.closing(ProgramRunner(examiner, "xla", Manner())) as runner:
        assert [telling_ops(case, runner) for case in cases] == [["Cumsum", programs.MASK]] * 2


@pytest.mark.parametrize(("number", "is_defined"), [(-2 + 0j, False), (-2 + 1j, True), (2 + 0j, True)])
def test_an_angle_on_the_branch_cut_has_no_one_answer(number, is_defined):
    assert (not why_not(Call("tf.raw_ops.Angle", (("input", tensor("complex64", [], [number])),)), {})) == is_defined


@pytest.mark.parametrize(("part", "is_defined"), [(0, True), (3, False)])
def test_a_reserved_output_has_no_one_answer(examiner, part, is_defined):
    norm = Statement(1, Call("tf.raw_ops.FusedBatchNorm", (("x", Local(0)),)))
    case = programs.program({0: tensor("float32", [1, 1, 1, 1])}, [norm], [Local(1, part)], "xla")
    assert (not excuse(case, [], examiner.docs)) == is_defined


def test_a_pack_blames_only_the_program_that_fails_and_only_the_feed_that_shows_it(examiner):
    good, unsupported = chain("Neg", "Abs", side="xla"), chain("Neg", side="xla")
    text = Statement(2, Call("tf.raw_ops.AsString", (("input", Local(1)),)))
    unsupported = programs.changed(
        unsupported, statements=[*programs.statements_of(unsupported), text], outputs=[Local(2)]
    )
    invalid = programs.changed(
        good, statements=[Statement(1, Call("tf.reshape", (("", Local(0)), ("", lift([3])))))], outputs=[Local(1)]
    )
    more = [[tensor("float32", [2, 2], [5, 6])]]
    with contextlib.closing(ProgramRunner(examiner, "xla", Manner(quickly=True, with_rewrites=True))) as runner:
        reports = runner.check([(case, more) for case in (good, unsupported, invalid, good)])
        assert not runner.is_stock
    looks = [verdicts.first_look(good, report)[0] for report in reports]
    assert looks == [Agrees(), Skipped(Reason.REFUSED), Skipped(Reason.RAISES), Agrees()]
    assert reports[1].statement == 2 and reports[3].rewrites["Abs abs"] == 2


def test_the_converters_refusal_is_laid_to_its_statement(examiner):
    good = chain("Neg", "Abs", side="tflite")
    with contextlib.closing(ProgramRunner(examiner, "tflite", Manner())) as runner:
        reports = runner.check([(good, ()), (chain("Neg", "Spence", side="tflite"), ())])
    assert [(bool(one.error), one.statement) for one in reports] == [(False, None), (True, 2)]


def test_a_program_that_leaks_memory_is_a_finding_that_can_be_stored(examiner):
    statements = [Statement(0, A_LEAK), Statement(1, Call("tf.abs", (("", Local(0)),)))]
    with contextlib.closing(ProgramRunner(examiner, "heap", Manner())) as runner:
        found = confirm_program(programs.program({}, statements, [Local(1)], "heap"), runner)
    assert found.identity.category == "uninitialised" and codec.decode(codec.encode(found.case)).is_program


def test_a_speedup_that_the_compiler_does_not_know_is_left_out(examiner, monkeypatch):
    compiler = SIDES["xla"].programs._replace(quickly=("os.environ['XLA_FLAGS'] = '--xla_no_such_flag'",))
    monkeypatch.setitem(SIDES, "xla", SIDES["xla"]._replace(programs=compiler))
    with contextlib.closing(ProgramRunner(examiner, "xla", Manner(quickly=True))) as runner:
        assert verdicts.look(chain("Neg", side="xla"), runner) == Agrees() and runner.is_stock


@pytest.mark.parametrize("side", ["graph", "tflite", "openvino"])
def test_each_side_gives_every_output_of_a_pack_for_every_feed(examiner, side):
    pack = [
        (chain("Neg", api, side=side), [[tensor("float32", [2, 2], [n, -6])]])
        for n, api in enumerate(["Abs", "Square"] * 3)  # Sorted by name, output 10 would come before output 2.
    ]
    with contextlib.closing(ProgramRunner(examiner, side, Manner())) as runner:
        assert [(one.error, one.invalid, list(one.unequal)) for one in runner.check(pack)] == [("", "", [])] * 6


def run_programs(fuzz, *patterns, **more):
    return fuzz(*patterns, programs=True, modes=[], **more)


def test_a_run_finds_a_fault_that_takes_two_ops(plant, fuzz):
    plant("real(x=x) + 1")
    patterns = "tf.raw_ops.Square", "tf.raw_ops.Abs"
    campaign = run_programs(fuzz, *patterns, calls=900, sides=["planted"], until=lambda run: run.findings())
    assert {str(one.identity.signature) for one in campaign.findings()} == {
        "mismatch planted wrong-answer Abs Square (planted)"
    }


def test_a_program_that_grappler_refuses_is_also_tried_with_the_other_kernels(fuzz, examiner, catalog, monkeypatch):
    (case,), _ = traced(Script(IMPORTS + A_BIAS), examiner, catalog)
    monkeypatch.setattr(program_slice, "grow", lambda *_: Grown(replace(case, side="graph"), [], {}))
    monkeypatch.setattr(WEIGHTS, "pack_without_onednn", 0)
    campaign = run_programs(fuzz, "tf.raw_ops.MatMul", calls=1, sides=["graph"])
    found = {(str(one.identity.category), one.case.config.onednn) for one in campaign.findings()}
    assert found == {("internal-error", True), ("wrong-values", False)}


@pytest.mark.parametrize(("sides", "expected"), [([], ["uninitialised"]), (["graph"], [])])
def test_a_run_reports_an_op_that_leaks_as_a_program_grows(fuzz, monkeypatch, sides, expected):
    def grow(shop, *_):
        shop.machine.evaluate([Statement(0, A_LEAK)], lambda: Case((A_LEAK,)))

    monkeypatch.setattr(program_slice, "grow", grow)
    campaign = run_programs(fuzz, "tf.raw_ops.Neg", calls=4, sides=sides)
    assert [one.identity.category for one in campaign.findings()] == expected


def test_eager_mode_against_itself_gives_no_mismatch(fuzz):
    campaign = run_programs(fuzz, calls=200, sides=["eager"])
    assert campaign.standing.tallies["eager"].agreed > 170 and len(campaign.standing.used_in_programs) > 150
    assert not [one for one in campaign.findings() if one.identity.kind == "mismatch"]


def test_an_op_with_no_valid_call_first_learns_one_and_then_stands_in_programs(fuzz):
    campaign = run_programs(
        fuzz, "tf.raw_ops.Cross", calls=400, sides=["graph"], shipped=False, until=lambda run: run.standing.programs
    )
    assert "tf.raw_ops.Cross" in campaign.standing.used_in_programs


def test_a_default_run_gives_programs_a_share_that_follows_their_yield(prepare):
    with contextlib.closing(prepare("tf.raw_ops.Neg", seconds=60, modes=[])) as campaign:
        ways, way = campaign.schedule._ways, Way(Mode.EAGER, "xla", programs=True)
        assert campaign.schedule.plan.program_sides == ("graph", "xla")
        for one in way, Way(Mode.EAGER):
            ways.charge(Device.CPU, one, 100)
        before = ways._share(Device.CPU, way)
        ways.credit(Device.CPU, way, 30)
        assert 0 < 1.5 * before < ways._share(Device.CPU, way) < ways._share(Device.CPU, Way(Mode.EAGER))


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (["--compare", "numpy"], 2, "takes no programs"),
        (["--mode", "xla"], 2, "does not go with --mode"),
        (["tf.raw_ops.RandomUniform"], 3, "can stand in a program"),
    ],
)
def test_what_does_not_go_with_programs_is_refused(cli, flags, status, words):
    cli("run", "--programs", "--calls", 5, *flags).refused(status, words)


def test_an_imported_function_is_shrunk_explained_reported_to_xla_and_replayed(cli, tmp_path):
    (tmp_path / "loop.py").write_text(IMPORTS + A_LOOP)
    found = cli("import", "loop.py", "--compare", "xla", "--json").json
    assert (found["api"], found["category"], found["minimized"]) == ("tf.while_loop", "wrong-values", True)
    assert found["cause"]["argument"] == "simplify-while-loops" and "tf.raw_ops.Relu" not in found["also"]
    report = cli("report", 1).stdout
    assert "github.com/openxla/xla/issues" in report and "HloModule" in report and str(tmp_path) not in found["hlo"]
    assert ".py" not in found["hlo"]
    plain = subprocess.run([sys.executable, tmp_path / found["repro"]], capture_output=True, text=True, check=False)
    assert "AssertionError" in plain.stderr
    assert cli("replay", 1, "--json").json[0]["results"][0]["verdict"] == "fails"
    assert cli("minimize", 1, "--json").json[0]["signature"] == found["signature"]


def test_a_fault_that_needs_onednn_off_is_imported_with_its_variables(examiner, catalog):
    found = worst_program(Script(IMPORTS + A_BIAS), ["graph"], examiner, catalog)
    assert found.identity.category == "wrong-values" and found.case.config.onednn is False
    assert found.case.apis() == [f"tf.raw_ops.{op}" for op in ("MatMul", "BiasAdd", "AddV2")]
    assert found.diagnosis.cause.argument == "constant_folding" and owner(found).name == "TensorFlow"
    assert recheck(found, examiner).verdict == "fails"
    assert (
        recheck(replace(found, repro=replace(found.repro, case=replace(found.case, side="eager"))), examiner).verdict
        == "gone"
    )


def test_a_crash_in_a_traced_function_is_imported_as_a_program(examiner, catalog):
    found = import_script(Script(IMPORTS + AN_ARRAY), "array.py", examiner, catalog)
    assert found.diagnosis.signal == "SIGSEGV" and found.case.side == "xla"
    assert found.case.apis() == ["tf.raw_ops.TensorListFromTensor", "tf.raw_ops.TensorListGetItem"]


RIGHT_FUNCTIONS = """v = tf.Variable([1.0, 2.0])
@tf.function(input_signature=[tf.TensorSpec([None, 2]), tf.TensorSpec([], tf.int32)])
def f(x, n):
    total = tf.zeros([2])
    for i in tf.range(n):
        total += x[i] if i % 2 == 0 else -x[i]
    v.assign_add(total)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.cond(n > 1, lambda: tf.map_fn(tf.square, x), lambda: x)
    parts = tf.split(tf.function(tf.abs)(x), 2, axis=1)
    return tape.gradient(y, x), tf.switch_case(n, [lambda: parts[0], lambda: parts[1]]), v + tf.math.top_k(total, 2)[0]
print([one.numpy().tolist() for one in f(tf.constant([[1.0, -2.0], [3.0, 5.0]]), 2)])
"""


def test_a_traced_function_and_its_program_compute_the_same(examiner, catalog):
    (case,), _ = traced(Script(IMPORTS + RIGHT_FUNCTIONS), examiner, catalog)
    assert {"tf.while_loop", "tf.cond", "tf.switch_case", "tf.Variable"} <= set(case.apis())
    with contextlib.closing(ProgramRunner(examiner, "graph", Manner())) as runner:
        values = runner.watch(case).last
        assert verdicts.look(replace(case, side="graph"), runner) == Agrees()
    assert [values[one].listed() for one in programs.outputs_of(case)] == [[2, -4, 6, 10], [2, 5], [-3, -12]]


def test_a_function_that_no_case_can_show_is_kept_as_a_script_that_compares(cli, tmp_path):
    source = "f = tf.function(lambda x: x + (1 if tf.executing_eagerly() else 2))\nassert f(tf.ones([2]))[0] == 2\n"
    (tmp_path / "two_paths.py").write_text(IMPORTS + source)
    ran = cli("import", "two_paths.py", "--compare", "graph", "--json")
    assert ran.returncode == 0, ran.stderr
    found = ran.json
    assert (found["kind"], found["api"]) == ("mismatch", "script") and "[2.0, 2.0] in eager mode" in found["title"]
    assert json.loads(cli("replay", 1, "--run-script", "--json").stdout)[0]["results"][0]["verdict"] == "fails"


@pytest.mark.parametrize(
    "body",
    [
        "tf.random.stateless_normal([3], [1, 2]) + x",
        "tf.random.normal([3]) + x",
        "x * 2",
        "tf.sigmoid(tf.cast(x * [0.1, 0.7, 1.3], tf.bfloat16))",
    ],
)
def test_a_function_that_is_right_or_random_gives_no_finding(examiner, catalog, body):
    script = Script(f"{IMPORTS}tf.function(lambda x: {body}, jit_compile=True)(tf.ones([3]))")
    found = worst_program(script, ["xla"], examiner, catalog)
    assert found is None or found.identity.severity == "none"


@pytest.mark.slow
def test_the_strategy_draws_programs_and_raises_on_a_wrong_answer(plant, tmp_path, monkeypatch):
    plant("real(x=x) + 1")
    monkeypatch.chdir(tmp_path)
    verdict = []

    @settings(max_examples=25)
    @given(drawn_programs("tf.raw_ops.Tile", compare="eager"))
    def agrees(program):
        assert "tf.raw_ops.Tile(" in program.source
        verdict.append(program.run())

    @settings(max_examples=400, phases=[Phase.generate], report_multiple_bugs=False)
    @given(drawn_programs("tf.raw_ops.Square", compare=["planted"]))
    def differs(program):
        assume("tf.raw_ops.Abs" in program.source)
        program.run()

    agrees()
    assert verdict.count(None) >= 20
    with pytest.raises(WrongAnswer, match="under planted"):
        differs()
