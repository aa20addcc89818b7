"""What the generator reaches, unaided, from a fixed seed and a count of calls."""

import ast
import re
from random import Random

import pytest
from builders import call

from fuzzcrash.campaign.learning.valid_calls import returning
from fuzzcrash.case import render
from fuzzcrash.case.config import Guard, RunConfig
from fuzzcrash.case.model import Case, Seq, Tensor, tensor
from fuzzcrash.case.safe_strings import defuse, is_harmless, strings_are_harmless
from fuzzcrash.case.traits import Aspect, Trait, traits
from fuzzcrash.catalog.skips import skip_reason
from fuzzcrash.generate.explorer import Explorer
from fuzzcrash.generate.formats import file_formats
from fuzzcrash.generate.mutate.context import MutationContext
from fuzzcrash.generate.mutate.mutate_case import Seed, break_many, mutate
from fuzzcrash.generate.mutate.repair import repair, template
from fuzzcrash.generate.valid import doc_examples, seeds
from fuzzcrash.generate.valid.guess import guess
from fuzzcrash.sandbox.child import Child
from fuzzcrash.sandbox.outcome import Ending, Outcome


@pytest.fixture(scope="module")
def shipped(catalog):
    return seeds.load([seeds.shipped_folder()], catalog)


@pytest.fixture
def ran(monkeypatch, tmp_path):
    """Every case that lanes run, with its outcome. Lanes are forks, so they write to a file."""
    import pickle

    path, learn = tmp_path / "ran", Explorer.learn

    def spy(self, proposal, outcome):
        with path.open("ab") as file:
            pickle.dump((proposal.case, outcome), file)
        learn(self, proposal, outcome)

    def read():
        rows = []
        with path.open("rb") as file:
            while file.peek(1):
                rows.append(pickle.load(file))
        path.unlink()
        return rows

    monkeypatch.setattr(Explorer, "learn", spy)
    return read


def test_every_target_gets_cases_that_parse_and_hold_no_dangerous_string(catalog, shipped):
    rng = Random(0)
    for target in catalog.match([]):
        ctx = MutationContext.on_pool(target, rng, "test")
        seed = Seed((shipped.get(target.name) or [guess(target, rng)])[0]) if target.modes else None
        error = "ValueError: `x` must be rank 2 or a scalar of int64, one of 'SAME', got shape [3,4] at dimension 1"
        made = (
            [break_many(seed.case, ctx), mutate(seed, ctx), mutate(seed, ctx), repair(seed, error, ctx)] if seed else []
        )
        for case in made:
            assert strings_are_harmless(case), case
            ast.parse(render.body(case))


@pytest.mark.parametrize(
    "text", ["/etc/x", "gs://b/x", "a/../b", "..", "localhost", "example.com", "10.0.0.1", "host:80", "~/x"]
)
def test_dangerous_strings_are_known_and_defused(text):
    assert not is_harmless(text)
    assert is_harmless(defuse(text.encode()))


def test_mutations_reach_each_kind_of_edge(catalog):
    target = catalog.get("tf.raw_ops.Transpose")
    seed = Seed(Case((call(target.name, x=tensor("float32", [2, 3]), perm=tensor("int32", [2], [1, 0])),)))
    ctx = MutationContext.on_pool(target, Random(0), "test")
    text = "\n".join(render.body(mutate(seed, ctx)) for _ in range(30000))
    edges = [
        r"zeros\(\[2, 0\]",
        r"x=tf.constant\(1.0\)",
        r"\[1\] \* \d\d",
        r"perm=tf.zeros\(\[0\]",
        r"perm=tf.constant\(\[1, 1\]",
    ]
    edges += [
        r"2\*\*31 - 1",
        r"-\(2\*\*63\)",
        '"nan"',
        '"-inf"',
        "tf.quint8",
        r"perm=tf.constant\(\[1.0",
        r"\[0, 2\*\*6\d",
    ]
    assert [edge for edge in edges if not re.search(edge, text)] == []


@pytest.mark.slow
def test_the_same_seed_gives_the_same_cases_on_any_number_of_lanes(fuzz, ran):
    def cases(out, **more):
        run = fuzz("tf.raw_ops.Cumsum", "planted.FailedCheck", "planted.NullRead", calls=700, out=out, **more)
        assert run.calls == 700 and len(run.new) == 2
        return sorted(repr(case) for case, _ in ran())

    assert cases("a") == cases("b", jobs=2) != cases("c", seed=2)


def test_isolate_call_forks_for_every_call(fuzz, monkeypatch, tmp_path):
    send = Child.send

    def spy(self, sources, *more, **keywords):
        with (tmp_path / "pids").open("a") as file:
            file.write(f"{self.pid}\n" * len(sources) * ("tf.raw_ops.Neg" in str(sources[0])))
        return send(self, sources, *more, **keywords)

    monkeypatch.setattr(Child, "send", spy)
    fuzz("tf.raw_ops.Neg", calls=8, isolate=True)
    pids = (tmp_path / "pids").read_text().split()
    assert len(pids) == len(set(pids)) == 8


def test_a_zero_dimension_reaches_the_kernel_of_conv3d_transpose(fuzz, ran):
    fuzz("tf.keras.layers.Conv3DTranspose", calls=500)
    reached = [
        case
        for case, outcome in ran()
        if any(
            isinstance(value, Tensor) and len(value.shape) == 5 and 0 in value.shape[1:4]
            for _, value in case.calls[-1].args
        )
        and (outcome.ending is not Ending.RAISED or "Conv3DBackpropInput" in outcome.text)
    ]
    assert reached


@pytest.mark.slow
def test_permute_gets_no_dims_on_a_rank_1_input(fuzz, ran):
    fuzz("tf.keras.layers.Permute", calls=1500)
    assert any(
        case.calls[0].get("dims") in (Seq(()), Seq((), True))
        and Trait("1", Aspect.RANK, "1") in traits(case)
        and outcome.ending is Ending.RETURNED
        for case, outcome in ran()
    )


@pytest.mark.slow
def test_valid_calls_are_learnt_without_any_corpus(fuzz, catalog, tmp_path):
    names = "Conv2DBackpropInput ResourceApplyAdam TensorListGetItem QueueDequeueV2 LookupTableFindV2 ApplyAdagrad"
    names += " MapDataset SparseMatrixMatMul BarrierTakeMany"
    names += " TensorArrayReadV3 StackPushV2 TFRecordDataset OptionalGetValue TensorMapLookup"
    names = [f"tf.raw_ops.{name}" for name in names.split()]
    campaign = fuzz(*names, calls=4000, shipped=False, modes=["eager", "graph", "session"])
    assert [name for name in names if not campaign.schedule.progress[name].accepted] == []
    assert set(seeds.load([tmp_path / "crashes-corpus"], catalog)) >= set(names[:3])


def test_a_stored_call_that_is_refused_is_repaired(fuzz, tmp_path):
    wrong = Case((call("tf.raw_ops.Cross", a=tensor("float32", [2]), b=tensor("float32", [2])),))
    seeds.add(tmp_path / "crashes-corpus", {"tf.raw_ops.Cross": [wrong]})
    known = fuzz("tf.raw_ops.Cross", calls=400, shipped=False).schedule.progress["tf.raw_ops.Cross"].known
    assert known.proven and wrong not in known.valid


def test_examples_and_gradients_give_valid_calls(sandbox, catalog):
    found = doc_examples.from_documentation(sandbox, catalog.docs["tf.nn.max_pool"])
    assert {"tf.nn.max_pool", "tf.raw_ops.MaxPool"} <= {case.apis()[-1] for case in found}
    found = [Case((call("tf.nn.max_pool", input=tensor("float32", [1, 2, 2, 1]), ksize=2, strides=1, padding="SAME"),))]
    gradients = [
        case for case in doc_examples.from_gradients(sandbox, found) if case.apis() == ["tf.raw_ops.MaxPoolGrad"]
    ]
    assert returning(sandbox, gradients, RunConfig(guard=Guard.OVERFLOW))


@pytest.mark.parametrize("op", ["DecodePng", "DecodeBmp", "DecodeGif", "DecodeJpeg", "DecodeWebP", "DecodeWav"])
def test_tensorflow_can_decode_the_content(sandbox, op):
    data = file_formats.content(op, Random(0))
    assert sandbox.fork([f"tf.raw_ops.{op}(contents={data!r})"])[0] == Outcome(Ending.RETURNED)


def test_errors_that_differ_only_in_values_have_one_template():
    one, other = (f"InvalidArgumentError: x must be 2-D, got {shape} [Op:A]" for shape in ("[1,2,3] float", "[] int64"))
    assert template(one) == template(other) != template(one.replace("x must", "y must"))


@pytest.mark.slow
def test_an_overread_in_avg_pool_grad_is_found_unaided(fuzz):
    found = fuzz("tf.raw_ops.AvgPoolGrad", calls=1500).findings()
    assert "out-of-bounds-read" in [one.identity.category for one in found]


@pytest.mark.slow
def test_the_shipped_corpus_is_wide_and_raises_no_alarm_under_guard_pages(sandbox, catalog, shipped):
    ops = [
        target for target in catalog.targets if target.name.startswith("tf.") and target.op and target.has_cpu_kernel
    ]
    assert sum(target.name in shipped for target in ops) >= 0.85 * len(ops)
    assert all(doc_examples.runs_something(case) for name in shipped if "layers." in name for case in shipped[name])
    assert not any(skip_reason(catalog.get(name), sandbox.layers) for name in shipped)
    # Building the corpus checks every call, so a sample must do here.
    cases = [case for cases in shipped.values() for case in cases][::5]
    assert len(returning(sandbox, cases, RunConfig(guard=Guard.EXACT), may_raise=True)) == len(cases)


def test_a_transformation_is_applied_and_iterated(catalog):
    case = guess(catalog.get("tf.data.experimental.unbatch"), Random(0))
    assert [one.api for one in case.calls[-3:]] == ["tf.data.experimental.unbatch", "call", "iterate"]


def test_a_corpus_that_is_full_of_refused_calls_takes_new_ones(tmp_path, catalog):
    old, new = ([Case((call("tf.raw_ops.Neg", x=n),)) for n in numbers] for numbers in (range(4), range(4, 8)))
    for cases in old, new:
        seeds.add(tmp_path, {"tf.raw_ops.Neg": cases})
    assert seeds.load([tmp_path], catalog) == {"tf.raw_ops.Neg": new[:2] + old[:2]}


def test_aliases_are_one_target(catalog):
    assert [target.name for target in catalog.match(["tf.abs", "tf.math.abs", "tf.compat.v1.abs"])] == ["tf.math.abs"]
    assert catalog.get("keras.ops.abs") is catalog.get("tf.keras.ops.abs") is not None


def test_one_kernel_bug_behind_two_apis_is_one_finding(examiner):
    data, empty = tensor("float32", [2]), tensor("int32", [1], [0])
    wrapped = examiner.observe(Case((call("tf.signal.rfft", input_tensor=data, fft_length=empty),)))
    raw = examiner.observe(Case((call("tf.raw_ops.RFFT", input=data, fft_length=empty),)))
    assert (wrapped.identity.api, wrapped.identity.op, wrapped.identity.signature) == (
        "tf.signal.rfft",
        "RFFT",
        raw.identity.signature,
    )


def test_blocking_ops_are_no_findings(fuzz):
    campaign = fuzz("tf.raw_ops.Unstage", "tf.raw_ops.QueueDequeueManyV2", calls=120)
    assert campaign.calls == 120 and "hang" not in [one.identity.kind for one in campaign.findings()]
