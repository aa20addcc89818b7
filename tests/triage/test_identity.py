"""What counts as the same bug, and the text under which that is stored."""

from dataclasses import replace

import pytest
from builders import cases, finding
from hypothesis import given
from hypothesis import strategies as st

from fuzzcrash.case.traits import Trait, traits
from fuzzcrash.triage.diagnose.crash_log import parse
from fuzzcrash.triage.finding.comparisons import Differs
from fuzzcrash.triage.finding.identity import Category, Signature


@pytest.mark.parametrize(
    ("text", "signature"),
    [
        ("memory a::B", Signature.of_death(Category.NULL_DEREFERENCE, "a::B")),
        ("memory a::B", Signature.of_death(Category.OUT_OF_BOUNDS_WRITE, "a::B", "a.cc:1", "words")),
        ("failed-check a.cc:1 a::B", Signature.of_death(Category.FAILED_CHECK, "a::B", "a.cc:1", "Check failed")),
        ("gpu-fault an illegal access Neg", Signature.of_death(Category.GPU_FAULT, "Neg", "", "an illegal access")),
        ("abi-mismatch my ops.so", Signature.of_death(Category.ABI_MISMATCH, "my ops.so")),
        ("mismatch xla wrong-values Cast", Signature.of_mismatch("xla", Category.WRONG_VALUES, "Cast")),
    ],
)
def test_a_stored_signature_equals_that_of_a_new_hit(text, signature):
    assert (str(signature), Signature.parse(text)) == (text, signature)


@given(
    st.lists(st.sampled_from(["failed-check", "gpu-fault", "mismatch", "a.cc:1", " ", "\n"]) | st.text()).map(" ".join)
)
def test_any_signature_is_saved_as_it_was_read(text):
    assert str(Signature.parse(text)) == text


@given(cases())
def test_a_stored_trait_is_read_as_it_was(case):
    assert {Trait.parse(str(trait)) for trait in traits(case)} == traits(case)


def test_a_check_that_has_moved_is_alike_and_another_check_or_op_is_not():
    def seen(**fields):
        return finding(signature="failed-check a.cc:9 AddV2", **fields).identity

    stored = finding().identity
    assert stored.is_alike(seen()) and not stored.is_same(seen())
    assert not stored.is_alike(seen(evidence="Check failed: y")) and not stored.is_alike(seen(op="Sub"))


WORDINGS = [
    "Non-OK-status: {} status: INVALID_ARGUMENT: Too many dimensions",
    "Non-OK-status: {}",
    "Check failed: {} is OK (INVALID_ARGUMENT: Encountered overflow)",
    "Check failed: (::tsl::TfCheckOkDeprecationMarker(), {}) is OK (INVALID_ARGUMENT: -1)",
    "Check failed: ::tensorflow::Status::OK() == ({}) (OK vs. Invalid argument: -1)",
    "Check failed: ::tsl::OkStatus() == ({}) (OK vs. INVALID_ARGUMENT: -1)",
    "Check failed: {}.ok() It must not fail",
]


def of_a_check(message, line):
    words = parse(f"F0000 00:00 tensor_shape.cc:{line}] {message}").words
    return finding(signature=f"failed-check tensor_shape.cc:{line} AddV2", evidence=words).identity


@given(
    st.lists(st.from_regex(r"[A-Z][a-z]{1,8}\([a-z_]{1,9}(, n->def\(\))?\)", fullmatch=True), min_size=2, max_size=2),
    st.sampled_from(WORDINGS),
    st.sampled_from(WORDINGS),
)
def test_a_check_of_a_status_is_alike_in_each_wording_and_one_of_another_status_is_not(tested, earlier, later):
    stored, seen = of_a_check(earlier.format(tested[0]), 1), [of_a_check(later.format(one), 2) for one in tested]
    assert [stored.is_alike(one) for one in seen] == [True, tested[0] == tested[1]]


@pytest.mark.parametrize(
    ("earlier", "later", "is_alike"),
    [
        ("0 <= size (0 vs. -1)", "size >= 0 (-1 vs. 0)", True),
        ("1 == NumElements() (1 vs. 2)Must have one", "NumElements() == 1 (2 vs. 1) Must be a scalar", True),
        ("IsAligned() ptr = 0x7f10", "IsAligned() ptr = 0x5504", True),
        ("false Unknown format", "false Unknown padding", False),
        ("d < dims() (1 vs. 1)", "d >= 0 (-1 vs. 0)", False),
        ("d < dims() (1 vs. 1)", "dims() < d (1 vs. 1)", False),
    ],
)
def test_a_check_is_known_by_its_condition_and_not_by_its_message(earlier, later, is_alike):
    assert of_a_check(f"Check failed: {earlier}", 1).is_alike(of_a_check(f"Check failed: {later}", 2)) is is_alike


def test_a_milder_case_of_a_bug_does_not_keep_it_and_a_worse_one_has_a_key_of_its_own():
    read = finding(signature="memory f", category="out-of-bounds-read", severity="medium").identity
    write = finding(signature="memory f", category="out-of-bounds-write", severity="high").identity
    assert replace(finding(), identity=read).is_kept_by(write) and not replace(finding(), identity=write).is_kept_by(
        read
    )
    assert read.crash_key() != write.crash_key()
    assert str(read.crash_key(True, True)) == "memory f, out-of-bounds-read, medium, guarded, on a GPU"


@pytest.mark.parametrize(
    ("category", "evidence", "differs"),
    [
        ("one-raises", "returns in eager mode, and raises ValueError under xla", Differs.ENDING),
        ("wrong-shape", "2 outputs in eager mode, and 1 under xla", Differs.OUTPUTS),
        ("wrong-shape", "int32[2] in eager mode, and int64[2] under xla", Differs.SHAPE),
        ("wrong-values", "1 in eager mode, and 2 under xla", Differs.VALUES),
    ],
)
def test_a_mismatch_of_the_first_release_keeps_what_its_script_asserts(category, evidence, differs):
    assert finding(kind="mismatch", category=category, evidence=evidence).diagnosis.comparison.differs is differs
