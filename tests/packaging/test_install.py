"""Muster as users get it: installed by pip into an empty environment, far from the checkout."""

import json
import shutil
import subprocess
import sys

import pytest
from support.tools import CHECKOUT


def call(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture
def sources(tmp_path):
    """A copy of what a build reads, so that the test covers edits that are not committed yet."""
    copy = tmp_path / "sources"
    shutil.copytree(CHECKOUT / "src", copy / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / name, copy)
    return copy


def wheel(sources):
    call(sys.executable, "-m", "build", sources)  # builds the sdist, and the wheel from that
    [built] = sources.glob("dist/*.whl")
    return built


def git_url(sources):
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], [*author, "commit", "-m", "Test"]):
        call("git", *step, cwd=sources)
    return f"git+{sources.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_installs_and_runs_with_no_extras(local, sources, tmp_path, package):
    venv = tmp_path / "venv"
    call(sys.executable, "-m", "venv", "--without-pip", venv)
    call(sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", package(sources))
    shutil.rmtree(sources)

    def muster(*args):
        return local.run(venv / "bin/muster", *args, env={"PATH": "/usr/bin:/bin"}).stdout

    assert "report" in muster("--help")  # listing the commands imports each of them
    local.write("job.yaml", """run: ["echo", '{"step": 1, "loss": 2.5}']""")
    [run] = json.loads(muster("run", "job.yaml", "--on", "local", "--json"))
    assert run["state"] == "succeeded"
    assert json.loads(muster("metrics", run["id"], "--json"))[0]["loss"] == 2.5
    assert run["id"] in muster("report", run["id"])
