"""What a finding is under its owner's policy, and where the report sends it."""

import itertools
from pathlib import Path

import pytest
from builders import call, finding
from conftest import ENVIRONMENTS, FIXTURES

from fuzzcrash.case.config import Mode, RunConfig
from fuzzcrash.case.model import Case, DType, tensor
from fuzzcrash.native import symbols
from fuzzcrash.report import markdown, owners
from fuzzcrash.report.security_policy import policy
from fuzzcrash.report.views import View
from fuzzcrash.sandbox.environment import probe
from fuzzcrash.sandbox.outcome import of_death
from fuzzcrash.triage.diagnose.diagnosis import diagnose
from fuzzcrash.triage.finding.causes import Trigger

WRITE = {"severity": "high", "category": "out-of-bounds-write"}
GOOGLE = "privately, at https://g.co/vulnz"
CORE = "libtensorflow_cc.so.2"


def advice(**fields):
    return markdown.render([View(Path("/nowhere/crash_0001.pkl"), finding(**fields))]).split("\n\n")[1]


def stack(*libraries, function="f"):
    return "".join(f"fuzzcrash: in {function} at {library}+0x1\n" for library in libraries)


def raw(op, **fields):
    api = f"tf.raw_ops.{op}"
    return {"api": api, "op": op, "case": Case((call(api, contents=tensor("string", [], [b"data"])),))} | fields


def side(name):
    return {"case": Case((call("tf.abs", x=tensor("float32", [2])),), side=name)}


def authors(name):
    return f"Report it to the authors of `{name}`.", f"privately, to the authors of `{name}`"


@pytest.mark.parametrize(
    "fields",
    [
        *map(raw, "DecodeWav DecodeImage DecodePaddedRaw DecodeProtoV2 ParseExampleV2 ParseTensor".split()),
        *map(raw, "DecodeCSV CSVDataset CSVDatasetV2 ExperimentalCSVDataset".split()),
        {"api": "tf.data.experimental.CsvDataset", "op": None},
        {"api": "tf.image.decode_png", "op": None},
        raw("DecodeJpeg", also=["tf.raw_ops.DecodePng"]),
        raw("DecodeWav", reach={"trigger": "values"}),
        raw("DecodeWav", reach={"trigger": "unknown"}),
        raw("DecodeWav", reach={"trigger": "attribute"}, case=Case((call("tf.audio.decode_wav", contents=b"RIFF"),))),
    ],
)
def test_a_failed_check_in_a_safe_parser_goes_privately(fields):
    assert policy(finding(**fields)).startswith("likely a vulnerability") and GOOGLE in advice(**fields)


@pytest.mark.parametrize(
    "fields",
    [
        raw("DecodeJpeg"),
        raw("DecodeImage", log=stack(CORE, function="tensorflow::jpeg::Uncompress")),
        raw("DecodeWav", reach={"trigger": "attribute"}),
        raw("DecodeWav", api="mine.DecodeWav", libraries=["/x/mine.so"]),
    ],
)
def test_a_failed_check_that_breaks_no_promise_is_an_ordinary_bug(fields):
    assert policy(finding(**fields)).startswith("an ordinary bug") and "privately" not in advice(**fields)


def test_only_what_the_policy_clears_goes_to_a_public_tracker():
    places = [raw("DecodeWav"), raw("AddV2"), {"api": "mine.Op", "libraries": ["/x/mine.so"]}]
    kinds = {"hang": "hang", "uninitialised": "mismatch", "wrong-values": "mismatch"}
    kinds |= {"failed-check": "crash", "wild-address": "crash"}
    for place, category, trigger in itertools.product(places, kinds, Trigger):
        fields = place | {"kind": kinds[category], "category": category, "reach": {"trigger": trigger.value}}
        cleared = policy(finding(**fields)).startswith(("an ordinary bug", "not a vulnerability"))
        assert cleared == ("privately" not in advice(**fields)), fields


@pytest.mark.parametrize(
    ("fields", "public", "private"),
    [
        ({}, "tensorflow/tensorflow/issues", GOOGLE),
        ({"api": "tf.keras.layers.Dense"}, "tensorflow/tensorflow/issues", GOOGLE),
        ({"api": "tf.keras.layers.Dense", "op": None}, "keras-team/keras/issues", "keras/security/advisories/new"),
        (
            {"api": "tf.keras.layers.Dense", "op": None, "versions": {"keras": "2.11.0"}},
            "tf-keras/issues",
            "keras/security/advisories/new",
        ),
        (side("openvino"), "openvinotoolkit/openvino/issues", "intel.com/security"),
        ({"api": "script", "log": stack("libopenvino.so.2651")}, "openvino/issues", "intel.com/security"),
        (side("tflite"), "google-ai-edge/LiteRT/issues", GOOGLE),
        ({"api": "script", "log": stack(CORE, function="tflite::Subgraph::Invoke")}, "LiteRT/issues", GOOGLE),
        *(
            ({"api": api, "modules": ["mine"], "log": stack(library, CORE)}, f"{project}/issues", GOOGLE)
            for api in ("script", "mine.f", "tf.abs")
            for library, project in [
                ("libpywrap_tflite_common.so", "LiteRT"),
                ("_xla_ops.so", "tensorflow/tensorflow"),
                ("_audio_microfrontend_op.so", "tensorflow/tensorflow"),
            ]
        ),
        ({"api": "tensorflow_text.ngrams", "log": stack("_ngrams.so", CORE)}, "tensorflow/text/issues", GOOGLE),
        ({"api": "tensorflow_io.f", "log": stack("libtensorflow_io.so", CORE)}, "tensorflow/io/issues", GOOGLE),
        ({"api": "tensorflow_addons.image.rotate"}, "tensorflow/addons/issues", GOOGLE),
        ({"api": "_a.Op", "libraries": ["/v/site-packages/tensorflow_text/ops/_a.so"]}, "text/issues", GOOGLE),
        ({"api": "mine.f", "modules": ["mine"], "log": stack(CORE)}, "tensorflow/tensorflow/issues", GOOGLE),
        ({"api": "mine.f", "modules": ["mine"], "log": "fuzzcrash: canary\n" + stack(CORE)}, *authors("mine")),
        ({"api": "my_tf_ops.Op", "libraries": ["/x/my_tf_ops.so"], "log": stack(CORE)}, *authors("my_tf_ops.so")),
        ({"api": "script", "modules": ["tensorflow_text"], "log": stack("_ngrams.so")}, "text/issues", GOOGLE),
        ({"modules": ["tensorflow_text"], "log": stack("_ngrams.so")}, "text/issues", GOOGLE),
        (
            {"api": "script", "modules": ["tensorflow_text"], "statements": "load('./a.so')", "log": stack("a.so")},
            *authors("a.so"),
        ),
        *(
            ({"api": "script", "log": stack(CORE, name)}, *authors(name))
            for name in ["my_tf_ops.so", "libmy_tensorflow_ops.so", "python_ops.so", "openvino_like.so"]
        ),
        (
            {
                "api": "script",
                "modules": ["tensorflow_text"],
                "libraries": ["/x/_pywrap_a.so"],
                "log": stack("_pywrap_a.so"),
            },
            *authors("_pywrap_a.so"),
        ),
    ],
)
def test_each_owner_has_its_own_addresses(fields, public, private):
    assert public in advice(**fields) and private in advice(**fields | WRITE)


def test_tensorflows_rules_are_applied_only_to_code_that_they_cover():
    crafted = WRITE | {"reach": {"trigger": "attribute"}}
    assert "crafted model" in policy(finding(**crafted, api="tensorflow_text.ngrams"))
    assert "does not cover" in policy(finding(**crafted, api="mine.Op", libraries=["/x/mine.so"]))
    assert "not promised" in policy(finding(**WRITE, **raw("DecodeJpeg")))
    assert "not promised" not in policy(
        finding(**WRITE, **raw("EncodeJpeg", log=stack(CORE, function="jpeg::Compress")))
    )


def test_every_real_stack_of_tensorflows_is_known_as_its_own():
    logs = [path.read_text() for path in (FIXTURES / "logs").glob("*.log")]
    assert {owners.owner(finding(api="script", log=log)) for log in logs} == {owners.TENSORFLOW}


def owner_of_a_fault_in(path):
    log = diagnose(of_death(-11, f"fuzzcrash: frame 0x0 {path}\n"), None, {}).log
    return owners.owner(finding(api="script", modules=["mine"], log=log)).name


@pytest.mark.parametrize("name", ["", *(pytest.param(name, marks=pytest.mark.old) for name in ("tf211", "tf22"))])
def test_no_library_of_the_wheel_is_blamed_on_a_module(name, monkeypatch):
    monkeypatch.setattr(symbols, "function_at", lambda *_: "")  # Indexing every library's symbols takes a minute.
    home = Path(probe(str(ENVIRONMENTS / name / "bin" / "python") if name else None).places["tensorflow"]).parent
    assert {owner_of_a_fault_in(path) for path in home.rglob("*.so*")} == {"TensorFlow", "LiteRT"}
    assert owner_of_a_fault_in(home / ".." / "mine" / "_dtypes.so") == "mine"


def test_litert_excuses_neither_eager_mode_nor_exhausted_resources():
    eager, hang = WRITE | {"reach": {"trigger": "values", "graph": "eager"}}, {"kind": "hang", "category": "hang"}
    assert "out of scope" in policy(finding(**eager)) and "out of scope" in policy(finding(**hang))
    assert policy(finding(**eager, api="tf.lite.Interpreter")).startswith("a vulnerability if")
    assert policy(finding(**hang, api="tf.lite.Interpreter")).startswith("an ordinary bug")
    assert "crafted model" in policy(finding(**WRITE, api="tf.lite.Interpreter", reach={"trigger": "attribute"}))


def test_keras_2_is_not_under_tensorflows_policy():
    fields = WRITE | {"api": "tf_keras.layers.Dense", "op": None, "reach": {"trigger": "attribute"}}
    assert "Keras 2 is deprecated" in policy(finding(**fields))


def test_a_hang_in_a_safe_parser_is_not_excused():
    assert policy(finding(**raw("DecodeGif"), kind="hang", category="hang")).startswith("likely a vulnerability")


def test_a_memory_error_as_xla_compiles_breaks_a_promise_and_an_abort_does_not(examiner):
    shape = tensor("int64", [3], [10**9])
    empty = call("tf.raw_ops.EmptyTensorList", element_shape=shape, max_num_elements=9, element_dtype=DType("int32"))
    case = Case((empty,), RunConfig(mode=Mode.XLA))
    aborted = examiner.observe(case)
    crafted = {"case": case, "reach": {"trigger": "attribute", "graph": "xla"}}
    assert policy(finding(**crafted, log=aborted.log)).startswith("an ordinary bug")
    assert policy(finding(**crafted | WRITE, log=aborted.log)).startswith("likely a vulnerability: compiling")
    assert "as XLA compiles" in policy(finding(**crafted | WRITE, log="fuzzcrash: canary\n"))
    running = stack(CORE, function="xla::cpu::CpuExecutable::ExecuteThunks")
    assert "crafted model" in policy(finding(**crafted | WRITE, log=running))
