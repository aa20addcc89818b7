"""A further runtime or subject is one record, and needs no branch in the code that reads it."""

import re
from dataclasses import replace

from builders import call, finding

from fuzzcrash.case.model import Case
from fuzzcrash.report import owners
from fuzzcrash.report.security_policy import policy
from fuzzcrash.sandbox import environment, runtime
from fuzzcrash.sandbox.outcome import of_death
from fuzzcrash.triage.diagnose import diagnosis
from fuzzcrash.triage.finding import subjects
from fuzzcrash.triage.script import repro

CASE = Case((call("toy.add"),))
LOG = "fuzzcrash: in toy::Check at libtoy.so+0x1\nfuzzcrash: in toy::Add at libtoy.so+0x2\n"


def test_a_runtime_brings_its_libraries_frames_imports_and_owner(monkeypatch, tmp_path):
    toy = runtime.Runtime(
        runtime.Owner("Toy"),
        package="toy",
        apis=("toy.",),
        imports=("import toy",),
        library_names=re.compile("libtoy"),
        op_of=lambda _: "",
        covered=("*.so",),
        helpers=re.compile("toy::Check"),
    )
    for module in runtime, environment, diagnosis:
        monkeypatch.setattr(module, "RUNTIMES", (toy, *runtime.RUNTIMES))
    (tmp_path / "libtoy.so").touch()
    target = environment.Environment("python", "", {"toy": str(tmp_path / "__init__.py")})
    assert target.wheel_libraries() == {str(tmp_path / "libtoy.so"): toy}
    assert diagnosis.diagnose(of_death(-11, LOG), CASE, {}).identity.signature.place == "toy::Add"
    assert repro.standalone(CASE, target).startswith("import toy\n")
    assert owners.owner(finding(log=LOG)).name == "Toy"


def test_a_subject_brings_its_signature_script_and_way_in(monkeypatch):
    toy = replace(
        subjects.CALLS,
        prelude=lambda *_: ["toy = load()"],
        remarks=lambda _: ["It is a toy."],
        signature_suffix=" in a toy",
        way_in="a child reaches it",
    )
    monkeypatch.setattr(subjects, "_SUBJECTS", (toy,))
    found = finding(case=CASE)
    script = repro.script(found, environment.Environment("python", "", {}))
    assert "# It is a toy.\n" in script and "\ntoy = load()\n" in script
    assert diagnosis.diagnose(of_death(-11, LOG), CASE, {}).identity.signature.place == "toy::Check in a toy"
    assert policy(found).startswith("a child reaches it; ")
