"""A death for want of memory is harmless only if an argument asked for the memory, and no safe parser was running."""

import math
from dataclasses import replace

import pytest
from builders import call, cases, finding
from hypothesis import given, settings
from hypothesis import strategies as st

from fuzzcrash.case.model import Case, Ref, tensor
from fuzzcrash.report.security_policy import ruling
from fuzzcrash.sandbox.outcome import Ending, Outcome, of_death
from fuzzcrash.triage.diagnose.diagnosis import diagnose
from fuzzcrash.triage.diagnose.wild_size import most_bits_asked
from fuzzcrash.triage.finding.families import family

BAD_ALLOC = "terminate called after throwing an instance of 'std::bad_alloc'\n"
LIST_WITHOUT_METADATA = """import tensorflow as tf
proto = tf.make_tensor_proto(0)
proto.Clear()
proto.dtype = tf.variant.as_datatype_enum
proto.tensor_shape.dim.add(size=1)
proto.variant_val.add(type_name="tensorflow::TensorList", tensors=[tf.make_tensor_proto([2.0])])
tf.io.parse_tensor(proto.SerializeToString(), tf.variant)
"""


def refusal(size, *more):
    return of_death(-6, "\n".join([f"fuzzcrash: out of memory for {size}", *more, BAD_ALLOC]))


def op(name="Op", **arguments):
    return Case((call(f"tf.raw_ops.{name}", **arguments),))


@pytest.mark.parametrize(
    ("size", "case"),
    [
        (8 << 40, op(n=2**40)),
        (8 << 40, op(n=-(2**40))),
        (8 << 40, op(side=2**20)),
        (8 << 40, op(bits=40)),
        (8 << 40, op(step=2.0**-40)),
        (8 << 40, op(limit=math.nan)),
        (8 << 40, op(shape=tensor("int32", [40], [2]))),
        (8 << 40, op(x=tensor("float32", [0, 2**40]))),
        (8 << 40, op(encoded=b"\xff\xff\xff\xff")),
        (8 << 40, op(text="1099511627776")),
        (8 << 40, Case((call("tf.exp", x=28.0), call("tf.raw_ops.Op", n=Ref(0))))),
        (8 << 40, Case((call("served.main", x=1),))),
        (8 << 40, replace(op(n=1), before=(op(n=2**40),))),
        (8 << 40, None),
        (1 << 28, op(n=1)),
    ],
)
def test_a_size_that_may_have_been_asked_for_stays_out_of_memory(size, case):
    identity = diagnose(refusal(size), case, {}).identity
    assert (identity.kind, identity.severity) == ("oom", "none")


@settings(max_examples=30)
@given(cases(nested=False), st.lists(st.integers(1, 2**20), min_size=1, max_size=3))
def test_the_product_of_a_cases_sizes_always_counts_as_asked_for(case, sizes):
    asking = case.with_calls([*case.calls, call("tf.zeros", shape=sizes)])
    assert most_bits_asked(asking) >= max(math.log2(16 * math.prod(sizes)), most_bits_asked(case))


def test_a_wild_size_that_was_survived_is_not_the_evidence_of_a_later_crash():
    log = f"fuzzcrash: out of memory for {2**50}\nfuzzcrash: that size is 8 times an address\n"
    assert diagnose(of_death(-6, log + "F0000 00:00 a.cc:1] Check failed: x"), op(), {}).evidence == "Check failed: x"


def death_in(case, outcome):
    seen = diagnose(outcome, case, {})
    fields = {name: str(getattr(seen.identity, name)) for name in ("kind", "api", "category", "severity", "signature")}
    return finding(**fields, op=None, case=case, log=seen.log)


@pytest.mark.parametrize(
    ("case", "outcome"),
    [
        (op("DecodeGif", contents=b"GIF89a"), Outcome(Ending.OUT_OF_MEMORY)),
        (op("ParseTensor", serialized=b"\x08\x07"), refusal(2**40)),
        *(
            (Case((call("served.main", x=b"data"),)), refusal(2**40, f"fuzzcrash: in tensorflow::{name} at python+0x1"))
            for name in ("ParseTensorOp::Compute", "DecodeImageV2Op::Compute", "example::FastParseExample")
        ),
    ],
)
def test_a_safe_parser_that_runs_out_of_memory_is_shown_and_goes_privately(case, outcome):
    found, ordinary = death_in(case, outcome), death_in(op(n=2**40), refusal(2**43))
    if case.runs_a_model:
        found.environment.model = "model"
    assert found.identity.severity == "low" and family(found) != family(ordinary)
    assert ruling(found).private and "promised to be safe" in ruling(found).text


def test_a_huge_number_given_to_a_safe_parser_is_shown_and_is_no_vulnerability():
    found = death_in(op("DecodePaddedRaw", input_bytes=b"data", fixed_length=2**31 - 1), refusal(2**34))
    assert found.identity.severity == "low" and ruling(found).text.startswith("an ordinary bug")


def test_a_parser_without_the_promise_may_run_out_of_memory():
    in_the_shared_kernel = refusal(2**40, "fuzzcrash: in tensorflow::DecodeImageV2Op::Compute at python+0x1")
    found = death_in(op("DecodeJpeg", contents=b"\xff\xd8"), in_the_shared_kernel)
    assert found.identity.severity == "none" and ruling(found).text.startswith("not a vulnerability")


@pytest.mark.old
def test_a_tensor_list_without_its_metadata_is_a_crash_in_a_safe_parser(cli, tmp_path, old_python):
    """The size is whatever the stack held, so `std::vector` may also refuse it without asking for memory."""
    (tmp_path / "report.py").write_text(LIST_WITHOUT_METADATA)
    old = ["--python", old_python("tf211")]
    found = cli("import", "report.py", "--json", *old).json
    assert (found["kind"], found["op"], found["severity"]) == ("crash", "ParseTensor", "low")
    assert found["policy"].startswith("likely a vulnerability") and found["api"] == "tf.io.parse_tensor"
    assert cli("replay", 1, "--json", *old).json[0]["results"][0]["verdict"] == "fails"
