"""The sdist, the wheel and an installation from git. All are made with no network, and use this environment's NumPy."""

import json
import os
import re
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# Reads each kernel and its headers as the compiler's caller does.
FIND_SOURCES = """
import json, sys
from ckarray._plan.steps import Kernel
from ckarray._runtime import sources
kernels = [Kernel(name, "") for name in sys.argv[1:]]
print(json.dumps([str(sources.SOURCE_DIR), [[sources.source(each), sources.headers(each)] for each in kernels]]))
"""


def run(*command, cwd, **variables):
    done = subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def files(folder, *patterns):
    return {path.relative_to(ROOT).as_posix() for pattern in patterns for path in (ROOT / folder).rglob(pattern)}


def from_a_wheel(folder):
    """Builds the sdist, and the wheel from that."""
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT, cwd=folder)
    (sdist,), (wheel,) = folder.glob("*.tar.gz"), folder.glob("*.whl")
    python, kernels = files("ckarray", "*.py", "py.typed", "*.toml"), files("cuda_src", "*.cu", "*.cuh")
    assert "ckarray/py.typed" in python

    with zipfile.ZipFile(wheel) as archive:
        carried = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert carried == python | {f"ckarray/{name}" for name in kernels}

    with tarfile.open(sdist) as archive:
        carried = {name.partition("/")[2] for name in archive.getnames()}
    assert carried >= python | kernels | {"LICENSE", "README.md", "Makefile", "docs/conf.py", "tests/conftest.py"}
    assert {name for name in carried if {"_build", "__pycache__"} & {*name.split("/")} or "/." in name} == set()
    assert {name for name in carried if name.startswith(".")} == {".clang-format", ".gitignore"}
    return wheel


def from_git(folder):
    """Commits the working tree to a repository of its own, so that edits count and the checkout needs no history."""
    git = "git", "--git-dir", folder / "origin", "--work-tree", ROOT, "-c", "user.name=test", "-c", "user.email=test"
    settings = {"GIT_CONFIG_GLOBAL": os.devnull}  # which might sign commits, or run hooks
    run("git", "init", "--bare", folder / "origin", cwd=folder, **settings)
    run(*git, "add", "--", ".", ":(exclude).*", cwd=ROOT, **settings)
    run(*git, "commit", "--message", "Add the working tree", cwd=ROOT, **settings)
    return f"ckarray @ git+file://localhost{folder / 'origin'}"  # pip 23 needs the host


@pytest.mark.parametrize("source", [from_a_wheel, from_git])
def test_an_installed_copy_runs_and_finds_its_kernels(source, tmp_path):
    for module in ("build", "hatchling"):
        pytest.importorskip(module)
    site = tmp_path / "site"
    offline = "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--no-compile"
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, source(tmp_path), cwd=tmp_path)

    results = json.loads(run(site / "bin/ckarray", "--json", cwd=tmp_path, PYTHONPATH=str(site)))["results"]
    assert len(results) == 3  # and each agreed with SciPy, or the exit code would not be 0

    names = sorted(path.stem for path in ROOT.glob("cuda_src/kernels/*.cu"))
    installed, in_checkout = (
        json.loads(run(sys.executable, "-c", FIND_SOURCES, *names, cwd=tmp_path, PYTHONPATH=str(place)))
        for place in (site, ROOT)
    )
    assert Path(installed[0]) == site / "ckarray/cuda_src"
    assert installed[1] == in_checkout[1] != []


@pytest.mark.quick
def test_no_test_imports_another():
    """What two files share belongs in tests/support."""
    imports = re.compile(r"^(?:from|import) .*\btest_\w+", re.MULTILINE)
    found = {name for name in files("tests", "*.py") if imports.search((ROOT / name).read_text("utf-8"))}
    assert found <= {"tests/runtime/test_rocm.py"}  # its script for another process imports the file itself
