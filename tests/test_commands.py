"""The manual's benchmarks, examples and other commands run as it writes them, but on tiny work."""

import os
import re
import runpy
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support import scripts, serial
from tests.support.markers import long
from tests.support.samples import MANUAL, ROOT, other_commands

COMMANDS = list(dict.fromkeys(command for page in MANUAL for command in other_commands(page)))
TINY_LAYER = "1 graphconv conv -n 1 -c 8 -H 8 -W 8 -k 8 -p 1 -q 1"
SHRINKING_FLAGS = {
    "awaited": "--batch 2 --rounds 1",
    "chart": "",
    "convolutions": "--batch 2 --turns 1 --directions forward",
    "drivers": "",
    "fine_tune": "--epochs 1 --devices cpu",
    "models": "--models text_detector --batches 1 --rounds 1",
    "network": "--parts resnet18 --batches 1 --rounds 1",
    "operations": "--only '^add$' --megabytes 1",
    "pipeline": "--only warm",
    "planning": "--batches 1 2 --nodes 20",
    "products": "--match 'classifier, batch 1'",
    "solvers": "--batch 1 --directions forward --solvers none",
    "train_digits": "--epochs 1",
    "training": "--models tiny --batch 2",
}
"""For each script. They follow the manual's flags, and so win over them."""
TWO_DRIVERS = "'Intel(R) OpenCL' Portable"
RUN_TOGETHER = [
    "awaited convolutions chart drivers solvers",
    "network operations products planning",
    "models",
    "pipeline",  # alone, since it moves the caches
    "training",
    "train_digits",
]
SET_UP = re.compile(
    r"pip install|sudo apt-get install|\. \.venv/bin/activate"
    r"|python run\.py (self)?test|GRAPHCONV_LONG_TESTS=1 pytest"
)
"""These install, which test_installation.py and .ci/run cover, or start the tests themselves."""


@pytest.fixture
def on_a_cpu():
    if serial.target().device.is_gpu:
        pytest.skip("a GPU's peers compile and tune for minutes")


def script_of(command):
    match = re.match(r"python (?:benchmarks|examples)/(\w+)\.py", command)
    return match and match[1]


def shrunk(command):
    _, script, *words = shlex.split(command.replace(TWO_DRIVERS, "cpu cpu"))
    return f"{shlex.join([str(ROOT / script), *words])} {SHRINKING_FLAGS[script_of(command)]}"


def run(command, folder, **variables):
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "OMP_NUM_THREADS": "1"} | variables
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900
    )


def run_scripts(commands, folder, *flags):
    for layers in (ROOT / "benchmarks/layers").iterdir():
        (folder / layers.stem).write_text(TINY_LAYER)  # a file here wins over a name in layers/
    return run([sys.executable, "-P", scripts.__file__, *flags, *map(shrunk, commands)], folder)


def assert_scripts_run(names, folder, *flags):
    commands = [command for command in COMMANDS if script_of(command) in names]
    assert set(map(script_of, commands)) == set(names)
    done = run_scripts(commands, folder, *flags)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.usefixtures("on_a_cpu")
@pytest.mark.parametrize("names", RUN_TOGETHER)
def test_the_scripts_run(names, tmp_path):
    assert_scripts_run(names.split(), tmp_path)


def test_fine_tuning_takes_the_flags(tmp_path):
    assert_scripts_run(["fine_tune"], tmp_path, "--parse-only")


@long
@pytest.mark.network
@pytest.mark.usefixtures("on_a_cpu")
def test_fine_tuning_runs(tmp_path):
    assert_scripts_run(["fine_tune"], tmp_path)


def test_a_stale_flag_fails(tmp_path):
    done = run_scripts(["python benchmarks/planning.py --gone"], tmp_path, "--parse-only")
    assert done.returncode == 2
    assert "unrecognized arguments: --gone" in done.stderr


def test_the_demo_runs(capfd):
    demo = runpy.run_path(str(ROOT / "run.py"))["demo"]
    installed = {"install": lambda *_: None, "ensure_device": lambda: None}
    demo.__globals__.update(installed, PYTHON=Path(sys.executable))
    assert demo([]) == 0
    assert "RMS error" in capfd.readouterr().out


def test_the_self_test_runs_under_oclgrind(tmp_path):
    (command,) = (command for command in COMMANDS if command.startswith("oclgrind"))
    words = [*shlex.split(command), "--only", "map/pad"]
    done = run(words, tmp_path, GRAPHCONV_DEVICE="", GRAPHCONV_BACKEND="", PYOPENCL_CTX="")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Oclgrind" in done.stdout


def test_no_command_is_left_out():
    scripts_run = [*" ".join(RUN_TOGETHER).split(), "fine_tune"]
    assert not [
        command
        for command in COMMANDS
        if script_of(command) not in scripts_run
        and not command.startswith(("oclgrind", "python3 run.py demo"))
        and not SET_UP.match(command)
    ]
