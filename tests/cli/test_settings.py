"""`fuzzcrash.toml`, and the Python API."""

import json
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fuzzcrash
from fuzzcrash.cli import config, parser
from fuzzcrash.errors import FuzzcrashError

SETTINGS = """targets = ["tf.nn.*"]
exclude = ["*3d*"]
time = "8h"
memory = "1G"
jobs = 3
compare = ["xla", "graph"]
share-gpus = true
"""


def parsed(folder, text, *words):
    (folder / "fuzzcrash.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return parser.parse([*words, "--config", str(folder / "fuzzcrash.toml")])


@pytest.mark.parametrize("text", [SETTINGS, "\ufeff" + SETTINGS.replace("\n", "\r\n"), SETTINGS.encode("utf-16")])
def test_the_file_gives_defaults(tmp_path, text):
    got = parsed(tmp_path, text, "run")
    assert (got.patterns, got.exclude, got.time, got.memory, got.jobs) == (["tf.nn.*"], ["*3d*"], 28800, 1 << 30, 3)
    assert (list(got.compare), got.share_gpus) == (["xla", "graph"], True)


def test_flags_override_it_even_with_their_default_value(tmp_path):
    got = parsed(tmp_path, SETTINGS, "run", "--memory", "4G", "tf.abs", "--exclude", "x", "--no-share-gpus")
    assert (got.patterns, got.exclude, got.memory, got.share_gpus, got.jobs) == (["tf.abs"], ["x"], 4 << 30, False, 3)


def test_paths_count_from_the_file_and_reach_every_command(tmp_path):
    text = 'out = "found"\npython = "env/bin/python"'
    assert parsed(tmp_path, text, "list").out == tmp_path / "found"
    assert parsed(tmp_path, text, "replay", "1").python == [f"{tmp_path}/env/bin/python"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('timout = "1s"', "Did you mean timeout?"),
        ('until_plateau = "1h"', "Did you mean until-plateau?"),
        ("[limits]\njobs = 1", "in no [table]"),
        ("time = 10m", "not valid TOML"),
        ('time = "soon"', "not a duration"),
        ("jobs = true", "a number or a text"),
        ('device = "tpu"', "one of auto, cpu, gpu"),
        ("targets = [1]", "a list of texts"),
        ("format = 2", "Upgrade fuzzcrash"),
        ("jobs = " + "[" * 5000, "nested too deeply"),
        ("#" * 70_000, "larger than 64 KB"),
        (b"out = '\xff'", "not UTF-8"),
    ],
    ids=lambda value: value[:16],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, words):
    with pytest.raises(FuzzcrashError) as error:
        parsed(tmp_path, text, "run")
    assert words in str(error.value) and "fuzzcrash.toml" in str(error.value)


_VALUES = st.recursive(
    st.booleans() | st.integers() | st.text(max_size=8) | st.sampled_from(["1h", "2G", "xla", "cpu", "python:x"]),
    lambda inner: st.lists(inner, max_size=2),
    max_leaves=3,
)
_KEYS = st.sampled_from("targets time jobs seed memory mode compare device out python share-gpus format help".split())


@given(st.dictionaries(_KEYS, _VALUES, max_size=3))
def test_any_value_is_taken_or_refused_in_one_line(tmp_path_factory, values):
    text = "".join(f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in values.items())
    try:
        got = parsed(tmp_path_factory.getbasetemp(), text, "run")
    except FuzzcrashError as error:
        assert str(config.FILE) in str(error)
    else:
        assert isinstance(got.out, Path) and all(isinstance(one, str) for one in [*got.patterns, *got.mode])


@pytest.mark.slow
def test_the_author_of_an_op_fuzzes_it_from_pytest(tmp_path, planted_library, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("fuzzcrash.toml").write_text('mode = "eager"\njobs = 1\n')
    run = fuzzcrash.fuzz("planted.Correct", "planted.DivideByZero", op_library=planted_library, calls=200, seed=1)
    (bug,) = run.findings
    assert (run.calls, bug.op, bug.signal) == (200, "DivideByZero", "SIGFPE")
    assert fuzzcrash.load(1).file == bug.file == Path(os.fspath(bug))
    assert fuzzcrash.minimize(bug, op_library=planted_library).script.endswith("index=0)\n")
    assert fuzzcrash.replay(bug, op_library=planted_library) == "fails"
    with pytest.raises(fuzzcrash.CannotRun, match="op library"):
        fuzzcrash.replay(bug)


@pytest.mark.parametrize(("options", "words"), [({}, "never return"), ({"calls": 1, "tiem": 2}, "--tiem")])
def test_a_bad_call_of_the_api_names_its_cause(tmp_path, monkeypatch, options, words):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(fuzzcrash.FuzzcrashError, match=words):
        fuzzcrash.fuzz("tf.abs", **options)
