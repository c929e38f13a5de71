"""Installs the package as users do, away from the checkout. pip fetches what it depends on."""

import os
import shutil
import subprocess
import sys
import sysconfig
import textwrap
import zipfile
from pathlib import Path

import pyopencl
import pytest

from tests.support import samples

ROOT = Path(__file__).parents[1]
PACKAGES = ("graphconv", "kernels", "scheduler")
CONVOLUTION = """
    import asyncio, sys
    import numpy as np
    import graphconv

    assert graphconv.__file__.startswith(sys.prefix), graphconv.__file__
    x, w = np.arange(5, dtype="f").reshape(1, 1, 5), np.float32([[[1, 10]]])
    print(asyncio.run(graphconv.forward(x, w)).ravel().tolist())
    graphconv.sync.plan(graphconv.Problem("forward", x.shape, w.shape)).dump("graph.html")
"""

pytestmark = pytest.mark.network
long = pytest.mark.skipif(
    os.environ.get("GRAPHCONV_LONG_TESTS") != "1", reason="set GRAPHCONV_LONG_TESTS=1"
)


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=900, check=False
    )
    assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """A copy, since a build leaves files behind, and would pick up those of an earlier one."""
    folder = tmp_path / "source"
    for name in PACKAGES:
        litter = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=litter)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


def build(source, kind):
    run(sys.executable, "-m", "build", f"--{kind}", "--outdir", "../dist", cwd=source)
    (built,) = (source.parent / "dist").iterdir()
    return built


def assert_installs_and_runs(url, source):
    home = source.parent / "home"
    home.mkdir()
    run(sys.executable, "-m", "venv", "--without-pip", "clean", cwd=home)
    paths = sysconfig.get_paths("venv", vars={"base": home / "clean", "platbase": home / "clean"})
    python = Path(paths["scripts"], "python")
    pip = (sys.executable, "-m", "pip", "--python", python)
    run(*pip, "install", "--quiet", "--no-compile", f"graphconv[onnx] @ {url}", cwd=home)
    shutil.rmtree(source)
    # run.py may have registered a driver with this environment's pyopencl alone.
    for driver in Path(pyopencl.__file__).parent.glob(".libs/*.icd"):
        shutil.copy(driver, Path(paths["platlib"], "pyopencl", ".libs"))

    assert "Verifies OK" in run(python, "-P", samples.__file__, ROOT / "README.md", cwd=home)
    assert "conv" in run(python, "-m", "graphconv", "--help", cwd=home)
    output = run(python, "-c", textwrap.dedent(CONVOLUTION), cwd=home)
    assert output == "[10.0, 21.0, 32.0, 43.0]\n"


def test_a_wheel_holds_every_file_and_runs(source):
    wheel = build(source, "wheel")
    expected = {
        Path("graphconv", path.relative_to(source / "graphconv" if name == "graphconv" else source))
        for name in PACKAGES
        for folder, _, files in os.walk(source / name)
        for path in (Path(folder, file) for file in files)
    }
    with zipfile.ZipFile(wheel) as archive:
        packed = {Path(name) for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == expected
    assert Path("graphconv", "py.typed") in packed
    assert_installs_and_runs(wheel.as_uri(), source)


@long
def test_an_sdist_runs(source):
    assert_installs_and_runs(build(source, "sdist").as_uri(), source)


@long
def test_a_git_url_runs(source):
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for step in ("init", "add .", "commit --no-gpg-sign --message test"):
        run(*git, *step.split(), cwd=source)
    # After a name, pip takes no URL without a host.
    assert_installs_and_runs(f"git+{source.as_uri().replace('///', '//localhost/')}", source)
