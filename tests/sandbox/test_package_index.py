"""`--tensorflow`: choosing a release, and building its environment by the user's settings of pip or of uv."""

import base64
import contextlib
import functools
import http.server
import os
import subprocess
import sys
import tarfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.specifiers import SpecifierSet

from fuzzcrash.errors import CannotRun, FuzzcrashError
from fuzzcrash.sandbox.install import installers, package_index, releases, with_pip

VERSIONS = ["2.20.0", "2.20.0.post1", "2.20.1", "2.21.0", "2.22.0rc1"]
PASSWORD = "open-sesame"
WHEEL_FILE = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def wheel(folder, version, name="tensorflow", needs=""):
    folder.mkdir(parents=True, exist_ok=True)
    path, info = folder / f"{name}-{version}-cp3{sys.version_info[1]}-none-any.whl", f"{name}-{version}.dist-info"
    needs = needs and f"Requires-Dist: {needs}\n"
    with zipfile.ZipFile(path, "w") as file:
        file.writestr(f"{name}/__init__.py", f"__version__ = {version!r}")
        file.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}")
        file.writestr(f"{info}/WHEEL", WHEEL_FILE)
        file.writestr(f"{info}/RECORD", "")
    return path


def source_distribution(folder, name):
    """One whose build only copies a wheel, and which an isolated build would first install `builder` for."""
    built = wheel(source := folder.parent.parent / f"{name}-1.0", "1.0", name)
    system = 'requires = ["builder"]\nbuild-backend = "backend"\nbackend-path = ["."]'
    (source / "pyproject.toml").write_text(f"[build-system]\n{system}\n")
    (source / "backend.py").write_text(
        f"import shutil\ndef build_wheel(to, *_, **__):\n    shutil.copy({built.name!r}, to)\n    return {built.name!r}"
    )
    folder.mkdir()
    with tarfile.open(folder / f"{name}-1.0.tar.gz", "w:gz") as file:
        file.add(source, source.name)
    wheel(folder.parent / "builder", "1.0", "builder")


def installed(python):
    return subprocess.check_output([python, "-Ic", "import tensorflow as tf; print(tf.__version__, end='')"], text=True)


@pytest.fixture(autouse=True)
def index(tmp_path, monkeypatch):
    """A folder of wheels below the working one, an empty cache, and no settings."""
    for version in VERSIONS:
        wheel(tmp_path / "index" / "tensorflow", version)
    for name in [name for name in os.environ if name.lower().startswith(("pip_", "uv_")) or "_proxy" in name.lower()]:
        monkeypatch.delenv(name)
    folders = {"XDG_CACHE_HOME": "cache", "XDG_CONFIG_HOME": "user", "XDG_CONFIG_DIRS": "machine"}
    for name, value in (folders | {"PIP_CONFIG_FILE": "pip.conf"}).items():
        monkeypatch.setenv(name, str(tmp_path / value))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(package_index, "_PYTHONS", [f"3.{sys.version_info[1]}"])
    monkeypatch.setattr(releases, "_LATER_PYTHONS", sys.executable)
    yield tmp_path / "index"
    for cache in package_index.releases, package_index._tool, with_pip._listed:
        cache.cache_clear()


def configure(folder, tool, text):
    (folder / {"pip": "pip.conf", "uv": "uv.toml"}[tool]).write_text(text)


@pytest.fixture(params=["pip", "uv"])
def tool(request):
    return request.param


@pytest.fixture
def in_a_folder(tool, tmp_path):
    """No index, and a relative folder of wheels, both in the section for installing."""
    settings = {
        "pip": "[install]\nno-index = true\nfind-links = index/tensorflow",
        "uv": '[pip]\nno-index = true\nfind-links = ["index/tensorflow"]',
    }
    configure(tmp_path, tool, settings[tool])


@pytest.fixture
def server(index, monkeypatch):
    """The index behind a password. It notes the command lines of this process's descendants at each request."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    self.server.command_lines.add(" ".join(process.cmdline()))
            if self.headers["Authorization"] == f"Basic {base64.b64encode(f'me:{PASSWORD}'.encode()).decode()}":
                return super().do_GET()
            return self.send_error(401)

        def do_HEAD(self):
            self.send_error(405)

        def log_message(self, *_):
            pass

    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=index)) as made:
        made.command_lines, made.url = set(), f"http://me:{PASSWORD}@127.0.0.1:{made.server_port}/"
        threading.Thread(target=made.serve_forever, args=[0.05]).start()
        yield made
        made.shutdown()


def test_an_environment_comes_from_the_users_folder_once_and_an_unfinished_one_is_built_again(in_a_folder):
    recipe = releases.recipe("2.20", gpu=False)
    (releases.folder() / recipe.name / "bin").mkdir(parents=True)
    with ThreadPoolExecutor(2) as pool:
        (python,) = set(pool.map(releases.interpreter, [recipe] * 2))
    assert installed(python) == "2.20.1"
    assert list(Path(python).parent.parent.glob("lib/*/site-packages/tensorflow/__pycache__/*.pyc"))
    assert releases.built() == ["tensorflow-2.20.1"] and releases.size() > 0
    assert releases.interpreter(recipe, pytest.fail) == python


def test_each_way_to_name_a_release_finds_it_and_one_that_is_missing_is_refused(in_a_folder, index):
    wheel(index / "tensorflow", "2.23.0.dev20260101", "tf_nightly")
    assert package_index.releases("tensorflow") == VERSIONS[:-1]
    meant = {
        "latest": "2.21.0",
        "2.20.0": "2.20.0.post1",
        "2.20.0.post1": "2.20.0.post1",
        "v2.22.0-rc1": "2.22.0rc1",
        "nightly": "2.23.0.dev20260101",
    }
    assert {wanted: releases.recipe(wanted, gpu=True).version for wanted in meant} == meant
    missing = {"2.22": "it has 2.20.0 to 2.21.0", "2.23.0.dev1": "no such nightly", "1.15": "older"}
    for wanted, words in missing.items():
        with pytest.raises(CannotRun, match=words):
            releases.recipe(wanted, gpu=True)


def test_the_build_without_cuda_is_taken_only_where_it_is_as_new(tmp_path, index):
    configure(tmp_path, "pip", "[global]\nno-index = true\nfind-links = index/tensorflow")
    for version in "2.20.0", "2.21.0":
        wheel(index / "tensorflow", version, "tensorflow_cpu")
    names = [releases.recipe(wanted, gpu=False).name for wanted in ("2.21", "2.20")]
    assert names == ["tensorflow-cpu-2.21.0", "tensorflow-2.20.1"]


def test_a_password_is_on_no_command_line_and_in_no_message_or_file(tool, server, index, tmp_path, monkeypatch):
    monkeypatch.setenv({"pip": "PIP_INDEX_URL", "uv": "UV_DEFAULT_INDEX"}[tool], server.url)
    wheel(index / "tensorflow", "2.21.0", needs="unbuilt")
    source_distribution(index / "unbuilt", "unbuilt")
    wheel(index / "tensorflow", "2.20.1", needs="absent")
    said = []
    assert installed(releases.interpreter(releases.recipe("2.21", gpu=True), said.append)) == "2.21.0"
    with pytest.raises(CannotRun, match="absent") as refused:
        releases.interpreter(releases.recipe("2.20.1", gpu=True), said.append)
    assert any("install" in line for line in server.command_lines) and said
    assert [text for text in [*server.command_lines, *said, str(refused.value)] if PASSWORD in text] == []
    files = [path for path in (tmp_path / "cache").rglob("*") if path.is_file() and not path.is_symlink()]
    assert [path for path in files if PASSWORD.encode() in path.read_bytes()] == []


def test_an_index_that_does_not_answer_is_named_as_the_cause_without_its_password(tool, server, monkeypatch):
    server.shutdown()
    server.server_close()
    monkeypatch.setenv({"pip": "PIP_INDEX_URL", "uv": "UV_DEFAULT_INDEX"}[tool], server.url)
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    with pytest.raises(CannotRun, match=f"cannot be read .*refused.* Check .?{tool}") as refused:
        releases.recipe("latest", gpu=True)
    assert PASSWORD not in str(refused.value)


def test_uv_keeps_to_the_first_index_that_has_a_package_and_writes_no_file_of_the_project(index, tmp_path):
    wheel(tmp_path / "public" / "tensorflow", "2.99.0")
    for folder in index / "tensorflow", tmp_path / "public" / "tensorflow":
        (folder / "index.html").write_text("".join(f'<a href="{one.name}">a</a>' for one in folder.glob("*.whl")))
    indexes = (
        f'[[index]]\nurl = "{index.as_uri()}"\n[[index]]\nurl = "{(tmp_path / "public").as_uri()}"\ndefault = true'
    )
    configure(tmp_path, "uv", f'{indexes}\n[pip]\noutput-file = "requirements.txt"')
    assert releases.recipe("latest", gpu=True).version == "2.21.0"
    assert not (tmp_path / "requirements.txt").exists()


def test_the_settings_for_the_users_own_packages_do_not_reach_a_target(tmp_path):
    (tmp_path / "constraints.txt").write_text("tensorflow==2.21.0")
    own = "constraint = constraints.txt\nuser = true\ntarget = mine\nprefix = mine\nroot = mine"
    configure(tmp_path, "pip", f"[install]\nno-index = true\nfind-links = index/tensorflow\n{own}")
    configure(tmp_path, "uv", 'link-mode = "copy"')
    assert installed(releases.interpreter(releases.recipe("2.20.1", gpu=True))) == "2.20.1"
    assert not (tmp_path / "mine").exists()


def test_a_python_that_our_pip_cannot_run_on_installs_with_its_own(tmp_path, index, monkeypatch):
    configure(tmp_path, "pip", "[install]\nno-index = true")
    monkeypatch.setattr(with_pip, "_OWN_PIP", ["false"])
    assert installed(releases.interpreter(releases.recipe(str(wheel(index, "2.30.0")), gpu=True))) == "2.30.0"


def test_an_environment_that_a_setting_has_left_empty_is_not_called_ready(tmp_path):
    configure(tmp_path, "pip", "[install]\nno-index = true\nfind-links = index/tensorflow\ndry-run = true")
    with pytest.raises(CannotRun, match="a setting has kept that version out"):
        releases.interpreter(releases.recipe("2.20.1", gpu=True))
    assert releases.built() == []


def test_2_14_with_cuda_gets_a_python_that_its_tensorrt_has_a_wheel_for(index, tmp_path, monkeypatch):
    configure(tmp_path, "pip", "[global]\nno-index = true\nfind-links = index/tensorflow")
    for name in "tensorflow", "tensorflow_cpu":
        wheel(index / "tensorflow", "2.14.1", name)
    monkeypatch.setenv("PATH", f"{Path(__file__).parent.parent / 'stand_in'}:{os.environ['PATH']}")
    with_cuda, without = (releases.recipe("2.14", gpu) for gpu in (True, False))
    assert with_cuda.requirement == "tensorflow[and-cuda]==2.14.1" and "3.10" in SpecifierSet(with_cuda.pythons())
    assert ["3.11" in SpecifierSet(one.pythons()) for one in (with_cuda, without)] == [False, True]


@given(st.text(min_size=1), st.text("#/:@?%ab", max_size=8), st.sampled_from(["{}@host/a", "host/a?token={}"]))
def test_no_part_of_a_secret_in_a_url_is_quoted(user, unescaped, place):
    secret = f"{quote(user)}:{unescaped.replace('@', '') if 'token' in place else unescaped}"
    said = installers.without_credentials(f"Looking in https://{place.format(secret)} and file:///b")
    assert said == "Looking in https://host/a and file:///b"


def test_a_wheel_that_is_built_again_gets_a_new_environment_and_a_bad_one_is_refused(tmp_path):
    path = wheel(tmp_path, "2.30.0")
    first = releases.recipe(str(path), gpu=False)
    with zipfile.ZipFile(path, "a") as file:
        file.writestr("tensorflow/fix.py", "")
    assert releases.recipe(str(path), gpu=False).name != first.name
    assert (first.version, first.python) == ("2.30.0", f"3.{sys.version_info[1]}")
    path.write_bytes(b"PK")
    for wanted, words in {
        path: "cut short",
        tmp_path / "none.whl": "there is no wheel",
        "--pre": "not a version",
    }.items():
        with pytest.raises(FuzzcrashError, match=words):
            releases.recipe(str(wanted), gpu=False)
