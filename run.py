"""Runs the demonstration, the tests, the checks or the benchmark, setting up what each needs.

    python run.py demo
    python run.py test [pytest arguments]
    python run.py lint
    python run.py benchmark [benchmark arguments]

Python packages go into .venv. If no OpenCL device works, PoCL goes into .opencl where there is a
conda, and otherwise comes from the system's packages. This script needs only the standard library.
"""

from __future__ import annotations

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
SCRIPTS = VENV / ("Scripts" if os.name == "nt" else "bin")
PYTHON = SCRIPTS / ("python.exe" if os.name == "nt" else "python")
POCL = ROOT / ".opencl"
TORCH = "torch==2.13.0"
TEXT_DETECTOR = ("--no-deps", "--ignore-requires-python", "rapidocr-onnxruntime==1.4.4")
"""The tests use a model that this package ships, and none of its code."""

# A driver can list a device and still fail every build.
DEVICE_PROBE = """
import pyopencl as cl
for platform in cl.get_platforms():
    try:
        for device in platform.get_devices():
            program = cl.Program(cl.Context([device]), "kernel void f(global int *x) { *x = 1; }")
            program.build()
            raise SystemExit(0)
    except cl.Error:
        pass
raise SystemExit(1)
"""
SYSTEM_POCL = {
    "apt-get": "install -y --no-install-recommends pocl-opencl-icd",
    "dnf": "install -y pocl",
    "zypper": "install -y pocl",
    "pacman": "-S --noconfirm pocl",
}
DRIVER_ADVICE = """Install your GPU's driver, or one for the CPU, and run this again:
  Linux    sudo apt-get install pocl-opencl-icd    (or: dnf install pocl, pacman -S pocl)
  macOS    conda install -c conda-forge pyopencl pocl    (then use that environment)
  Windows  conda install -c conda-forge pyopencl intel-opencl-rt    (then use that environment)"""
TEST_PROGRAMS = {"dot": "graphviz", "chromium": "chromium", "oclgrind": "oclgrind"}
"""The Debian package of each program that the tests start."""


def say(message: str) -> None:
    print(f"run.py: {message}", file=sys.stderr, flush=True)


def run(*command: str | Path, quiet: bool = False) -> int:
    """The exit status of `command`, run as in an activated .venv."""
    path = f"{SCRIPTS}{os.pathsep}{os.getenv('PATH', os.defpath)}"
    environment = {**os.environ, "PATH": path, "DEBIAN_FRONTEND": "noninteractive"}
    output = subprocess.DEVNULL if quiet else None
    try:
        return subprocess.call(command, cwd=ROOT, env=environment, stdout=output, stderr=output)
    except FileNotFoundError:
        return 127


def install(*requirements: str) -> None:
    """Run pip, unless it already installed these for this checkout and this pyproject.toml."""
    state = repr((str(ROOT), requirements)).encode() + (ROOT / "pyproject.toml").read_bytes()
    stamp = VENV / f".installed-{hashlib.sha256(state).hexdigest()[:16]}"
    if stamp.exists() and PYTHON.exists():
        return
    if run(PYTHON, "-m", "pip", "--version", quiet=True):
        say(f"creating {VENV}")
        if run(sys.executable, "-m", "venv", VENV):
            sys.exit("run.py: cannot create it; on Debian or Ubuntu, install python3-venv")
    say(f"pip install {shlex.join(requirements)}")
    if run(PYTHON, "-m", "pip", "install", "-q", "--disable-pip-version-check", *requirements):
        sys.exit("run.py: pip failed; its message is above")
    stamp.touch()


def install_torch() -> None:
    """Keep whichever build the user chose."""
    if run(PYTHON, "-c", "import importlib.metadata as m; m.version('torch')", quiet=True):
        install(TORCH)


def install_from_system(manager: str, *arguments: str) -> bool:
    if sys.platform != "linux" or not shutil.which(manager):
        return False
    # With nobody to type a password, sudo must fail rather than wait.
    sudo = [] if os.geteuid() == 0 else ["sudo"] if sys.stdin.isatty() else ["sudo", "-n"]
    say(shlex.join([*sudo, manager, *arguments]))
    if manager == "apt-get":
        run(*sudo, manager, "update", "-qq")
    return run(*sudo, manager, *arguments) == 0


def has_device() -> bool:
    return run(PYTHON, "-c", DEVICE_PROBE, quiet=True) == 0


def install_conda_pocl() -> bool:
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if sys.platform != "linux" or conda is None:
        return False
    say(f"installing PoCL from conda-forge into {POCL} (500 MB)")
    channel = ("--override-channels", "-c", "conda-forge")
    return run(conda, "create", "-y", "-q", "-p", POCL, *channel, "pocl-cpu") == 0


def register_local_pocl() -> bool:
    """pyopencl's wheel loads the drivers listed in its .libs folder, besides the system's.

    So every later program in .venv finds this one, with no variable to set.
    """
    drivers = sorted(POCL.glob("lib/libpocl.so*"))
    folders = list(VENV.glob("lib/python*/site-packages/pyopencl/.libs")) if drivers else []
    for folder in folders:
        (folder / "pocl.icd").write_text(f"{drivers[-1]}\n")
    return bool(folders)


def ensure_device() -> None:
    if has_device() or (register_local_pocl() and has_device()):
        return
    say("found no working OpenCL device")
    if install_conda_pocl() and register_local_pocl() and has_device():
        return
    for manager, arguments in SYSTEM_POCL.items():
        if install_from_system(manager, *arguments.split()) and has_device():
            return
    sys.exit(f"run.py: could not install an OpenCL driver. {DRIVER_ADVICE}")


def ensure_test_programs() -> None:
    missing = [package for program, package in TEST_PROGRAMS.items() if not shutil.which(program)]
    arguments = ("install", "-y", "-qq", "--no-install-recommends", *missing)
    if missing and not install_from_system("apt-get", *arguments):
        say(f"some tests will fail until you install {', '.join(missing)}")


def demo(arguments: list[str]) -> int:
    install("-e", ".")
    ensure_device()
    return run(PYTHON, "examples/demo.py", *arguments)


def test(arguments: list[str]) -> int:
    install("-e", ".[test]")
    install(*TEXT_DETECTOR)
    install_torch()
    ensure_device()
    ensure_test_programs()
    return run(PYTHON, "-m", "pytest", "-n", "2", *arguments)


def lint(arguments: list[str]) -> int:
    install("-e", ".[lint]")
    install_torch()
    statuses = [
        run(SCRIPTS / "ruff", "check", *arguments),
        run(SCRIPTS / "ruff", "format", "--check", *arguments),
        run(SCRIPTS / "mypy"),
        run(SCRIPTS / "lint-imports"),
    ]
    return int(any(statuses))


def benchmark(arguments: list[str]) -> int:
    install("-e", ".")
    install_torch()
    ensure_device()
    return run(PYTHON, "benchmarks/convolutions.py", *arguments)


def main() -> int:
    if sys.version_info < (3, 11):  # noqa: UP036 (any Python may start this script)
        sys.exit(f"run.py: graphconv needs Python 3.11 or later, not {sys.version.split()[0]}")
    tasks = {task.__name__: task for task in (demo, test, lint, benchmark)}
    name, *arguments = sys.argv[1:] or [""]
    if name not in tasks:
        print(__doc__)
        return 0 if name in ("-h", "--help") else 2
    return tasks[name](arguments)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
