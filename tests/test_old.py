"""Other versions of TensorFlow, in environments that `make test-all` builds."""

import pytest

from fuzzcrash.case.render import lines_of_code

pytestmark = pytest.mark.old
SEEDED = ["--seed", 1, "--json"]
CAST = "tf.image.convert_image_dtype(tf.constant([3.0]), tf.uint32, saturate=True)"
GELU = "import tensorflow as tf\nimport tensorflow_addons as tfa\nprint(tfa.layers.GELU()(tf.ones((4, 6))))\n"


@pytest.mark.slow
def test_the_dtype_mismatch_is_found_minimized_and_gone_in_the_current_version(cli, tmp_path, old_python):
    old = ["--python", old_python("tf211")]
    run = cli("run", "tf.raw_ops.ResourceScatterUpdate", "--calls", 1500, "--mode", "eager", *SEEDED, *old)
    found = next(one for one in run.json["findings"] if "dtype() == expected_dtype" in one["title"])
    assert lines_of_code(cli("minimize", found["id"], "--json", *old).json[0]["script"]) <= 6
    gone = cli("replay", found["id"])
    assert (gone.returncode, "gone" in gone.stdout) == (0, True)
    both = cli("replay", found["id"], "--json", *old, "--python", run.args[0])
    assert [result["verdict"] for result in both.json[0]["results"]] == ["fails", "gone"]
    assert both.json[0]["history"].startswith("fixed after 2.11.0")


@pytest.mark.parametrize("name", ["tf211", "tf22"])
def test_the_shipped_corpus_serves_old_versions_and_keras_2(cli, old_python, name):
    targets = ["tf.raw_ops.Conv2D", "tf.keras.layers.Dense", "tf.nn.relu", "tf.raw_ops.TensorListGetItem"]
    run = cli("run", *targets, "--calls", 300, *SEEDED, "--python", old_python(name))
    assert [target for target in targets if not run.json["targets"][target]["accepted"]] == []


@pytest.mark.slow
def test_a_plugin_whose_every_call_crashes_is_one_finding(cli, tmp_path, old_python):
    old = ["--python", old_python("tf22")]
    (tmp_path / "report.py").write_text(GELU)
    assert (
        "_activation_ops.so was built against a different TensorFlow"
        in cli("import", "report.py", "--json", *old).json["title"]
    )
    doctor = cli("doctor", "--module", "tensorflow_addons", "--json", *old)
    assert (doctor.returncode, [one["id"] for one in doctor.json["findings"]]) == (1, ["crash_0001"])


@pytest.mark.slow
def test_a_plugin_with_an_undefined_symbol_is_one_finding(cli, old_python):
    doctor = cli("doctor", "--module", "tensorflow_addons", "--json", "--python", old_python("tf211"))
    (found,) = doctor.json["findings"]
    assert doctor.returncode == 1 and "built against a different TensorFlow: undefined symbol" in found["title"]


def wrong_answer(cli, old, target, side, calls, seed=1):
    """The minimized finding of wrong values that a counted run gives."""
    run = cli("run", target, "--compare", side, "--calls", calls, "--mode", "eager", "--seed", seed, "--json", *old)
    found = next(one for one in run.json["findings"] if one["api"] == target and one["category"] == "wrong-values")
    return cli("minimize", found["id"], "--json", *old).json[0]


@pytest.mark.slow
def test_the_empty_permutation_is_found_unaided_and_is_gone_in_the_current_version(cli, old_python):
    found = wrong_answer(cli, ["--python", old_python("tf211")], "tf.keras.layers.Permute", "openvino", 800)
    assert "dims=[]" in found["script"]
    assert cli("replay", found["id"], "--json").json[0]["results"][0]["verdict"] == "gone"


@pytest.mark.slow
def test_a_saturating_cast_is_found_unaided(cli, old_python):
    found = wrong_answer(cli, ["--python", old_python("tf211")], "tf.image.convert_image_dtype", "xla", 20_000)
    assert "saturate=" in found["script"]


@pytest.mark.slow
def test_the_reported_saturating_cast_is_gone_in_the_current_version(cli, tmp_path, old_python):
    """The op has a second wrong answer, from float16, which is not fixed. A search may meet either first."""
    (tmp_path / "cast.py").write_text(CAST)
    assert cli("import", "cast.py", "--compare", "xla", "--json", "--python", old_python("tf211")).json["side"] == "xla"
    assert cli("replay", 1, "--json").json[0]["results"][0]["verdict"] == "gone"


@pytest.mark.slow
def test_another_version_is_a_side_only_when_the_command_line_names_it(cli, tmp_path, old_python):
    (tmp_path / "cast.py").write_text(CAST)
    side = ["--compare", f"python:{old_python('tf211')}"]
    found = cli("import", "cast.py", "--json", *side).json
    assert (found["kind"], found["side"]) == ("mismatch", "python")
    assert (cli("replay", 1).returncode, cli("replay", 1, *side).returncode) == (3, 1)
