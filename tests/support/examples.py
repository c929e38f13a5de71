"""Runs the programs in examples/."""

import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

FOLDER = Path(__file__).parents[2] / "examples"


def load_example(name):
    return SimpleNamespace(**runpy.run_path(str(FOLDER / f"{name}.py")))


def run_example(name, *arguments):
    command = [sys.executable, FOLDER / f"{name}.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
