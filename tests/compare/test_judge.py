"""What the judge says of single cases: which agree, which are mismatches, and why others are skipped."""

import contextlib
import math

import pytest
from builders import call

from fuzzcrash.case.model import Case, DType, tensor
from fuzzcrash.case.sides import SIDES
from fuzzcrash.compare import preconditions
from fuzzcrash.compare.comparison import Agrees, Reason, Skipped
from fuzzcrash.compare.confirm_mismatch import confirm_mismatch
from fuzzcrash.compare.judge import Judge


def floats(*values, dtype="float32"):
    return tensor(dtype, [len(values)], values)


def data(*values, dtype="float64"):
    return floats(*values, dtype=dtype)


@pytest.fixture(scope="module")
def judge(examiner):
    with contextlib.closing(Judge(examiner)) as made:
        yield made


@pytest.mark.parametrize(
    "side", [name for name in SIDES if name not in ("python", "gpu", "gradient", "numpy", "elements", "quantized")]
)
def test_every_side_runs_and_agrees_on_an_ordinary_call(judge, side):
    case = Case((call("tf.raw_ops.Sub", x=floats(1.0, 5.0), y=floats(3.0, 0.5)),), side=side)
    assert judge.runner.ask(case, side)[0].values.tolist() == [-2.0, 4.5]
    assert judge.compare(case) == Agrees()


def test_the_quantized_side_runs_a_call_and_gives_no_verdict(judge):
    case = Case((call("tf.raw_ops.Sub", x=floats(1.0, 5.0), y=floats(3.0, 0.5)),), side="quantized")
    assert judge.runner.ask(case, "quantized")[0].values.tolist() == pytest.approx([-2.0, 4.5], abs=0.1)
    assert judge.compare(case) == Skipped(Reason.NOT_COMPARED)


@pytest.mark.parametrize("side", ["openvino", "tflite"])
def test_a_converting_side_takes_a_scalar(judge, side):
    case = Case((call("tf.raw_ops.Sub", x=floats(1.0, 5.0), y=tensor("float32", [], [3.0])),), side=side)
    assert judge.runner.ask(case, side)[0].values.tolist() == [-2.0, 2.0]


@pytest.mark.parametrize(
    ("calls", "category"),
    [
        ([call("tf.math.reduce_max", input_tensor=floats(1.0, math.nan, 3.0, 2.0, 0.0))], "non-finite"),
        ([call("tf.raw_ops.RightShift", x=floats(50, 9, dtype="int8"), y=floats(-3, -70, dtype="int8"))], "undefined"),
        ([call("tf.raw_ops.Cast", x=floats(300.5, dtype="float32"), DstT=DType("int8"))], "wrong-values"),
        (
            [call("tf.raw_ops.GatherV2", params=floats(1.0, 2.0), indices=floats(7, dtype="int32"), axis=0)],
            "one-raises",
        ),
        ([call("tf.raw_ops.ClipByValue", t=floats(0.0), clip_value_min=1.0, clip_value_max=floats(0.0))], "undefined"),
        ([call("tf.raw_ops.Mean", input=tensor("int32", [1, 1, 0]), axis=[0, 1, 2])], "non-finite"),
        ([call("tf.image.convert_image_dtype", image=floats(2.65), dtype=DType("int32"))], "undefined"),
        ([call("tf.raw_ops.Tan", x=floats(math.pi / 2, 1e9))], None),
        ([call("tf.raw_ops.Sum", input=floats(*[1e8, 1.0, -1e8] * 20), axis=0)], None),
        ([call("tf.raw_ops.Cumsum", x=tensor("bfloat16", [900], [1.0]), axis=0)], None),
    ],
    ids=lambda value: value[0].api if isinstance(value, list) else value,
)
def test_classes_under_xla(judge, calls, category):
    verdict = judge.verdict(Case(tuple(calls), side="xla"))
    assert (verdict and verdict.category) == category


def test_a_side_that_cannot_compile_is_counted_and_not_reported(judge):
    case = Case((call("tf.raw_ops.StringLength", input=tensor("string", [1], [b"a"])),), side="xla")
    assert judge.compare(case) == Skipped(Reason.REFUSED)


def test_uninitialised_output_is_a_leak_and_random_output_is_not(judge, examiner):
    leak = Case((call("planted.Unwritten", data=tensor("float32", [64]), index=0),), side="heap")
    assert confirm_mismatch(leak, examiner).identity.category == "uninitialised"
    drawn = Case((call("tf.raw_ops.RandomUniform", shape=[9], dtype=DType("float32")),), side="graph")
    assert judge.compare(drawn) == Skipped(Reason.RANDOM)


def test_a_python_api_that_draws_numbers_inside_is_not_accused(judge):
    image = tensor("float32", [4, 4], [1, 2, 3])
    assert judge.verdict(Case((call("tf.nn.dropout", x=image, rate=0.5, seed=1),), side="xla")) is None
    assert preconditions.is_random(["StatelessRandomUniformV2"]) and not preconditions.is_random(["Range", "Round"])


@pytest.mark.parametrize(
    ("side", "one", "reason"),
    [
        ("gradient", call("tf.math.cumprod", x=data(4, 0, 5)), None),
        ("gradient", call("tf.math.sqrt", x=data(4 + 1j, -5 - 2j, dtype="complex128")), None),
        ("gradient", call("tf.nn.elu", features=data(0, 1)), None),
        ("gradient", call("tf.math.cosh", x=data(0, 3)), None),
        ("gradient", call("tf.math.reduce_prod", input_tensor=data(0, 0, 0, 2)), None),
        ("gradient", call("tf.math.log", x=data(-1, 2)), "not-finite"),
        ("gradient", call("tf.math.is_nan", x=data(1)), "not-differentiable"),
        ("gradient", call("tf.math.abs", x=data(0, 1)), "not-smooth"),
        ("gradient", call("tf.math.reduce_max", input_tensor=data(2, 2)), "not-smooth"),
        ("gradient", call("tf.math.sqrt", x=data(0, 1)), "not-smooth"),
        ("gradient", call("tf.math.sin", x=data(3e16)), "out-of-range"),
        ("gradient", call("tf.math.floor", x=data(0.5)), "no-gradient"),
        ("numpy", call("tf.math.erf", x=data(0.3, -40, dtype="float16")), None),
        ("numpy", call("tf.math.tan", x=data(math.pi / 2, 1e9, dtype="float32")), None),
        ("numpy", call("tf.math.special.fresnel_cos", x=data(0.3, -2)), None),
        ("numpy", call("tf.raw_ops.FresnelSin", x=data(0.3, -2)), None),
        ("numpy", call("tf.linalg.logdet", matrix=tensor("float64", [2, 2], [2, 1, 1, 3])), None),
        ("numpy", call("tf.math.sqrt", x=data(2, 0)), None),
        ("numpy", call("tf.experimental.numpy.sum", a=data(100, 100, dtype="int8")), None),
        ("numpy", call("tf.math.reduce_sum", input_tensor=data(100, 100, dtype="int8")), "promotion"),
        ("numpy", call("tf.raw_ops.Mod", x=data(-0.21), y=data(8.68)), "other-function"),
        ("numpy", call("tf.math.erf", x=tensor("float32", [1] * 100)), "no-tensors"),
        ("numpy", call("tf.keras.ops.cos", x=data(-145663217, dtype="int32")), "promotion"),
        (
            "numpy",
            call("tf.keras.ops.correlate", x1=data(3, dtype="int32"), x2=data(-872321446, dtype="int32")),
            "promotion",
        ),
        ("numpy", call("tf.linalg.diag", diagonal=tensor("float32", [2, 2], [1, 2, 3])), "other-function"),
        ("elements", call("tf.math.exp", x=data(1.5, dtype="float32")), None),
        ("elements", call("tf.nn.softmax", logits=data(1.5, dtype="float32")), "not-applicable"),
    ],
    ids=lambda value: getattr(value, "api", value),
)
def test_a_right_answer_agrees_and_a_point_or_a_pair_that_says_nothing_is_not_compared(judge, side, one, reason):
    assert judge.compare(Case((one,), side=side)) == (Skipped(Reason(reason)) if reason else Agrees())


def test_an_element_that_is_wrong_only_in_a_long_tensor_needs_no_reference(judge):
    verdict = judge.verdict(Case((call("tf.math.log", x=data(3e25 + 1j, dtype="complex64")),), side="elements"))
    assert verdict.words.startswith("58.66324") and "nan" in verdict.words
