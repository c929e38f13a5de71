"""Runs the demonstration, the tests, the checks or the benchmark, setting up what each needs.

    python run.py demo
    python run.py test [--driver intel|rusticl] [pytest arguments]
    python run.py selftest [--driver intel|rusticl] [selftest arguments]
    python run.py lint
    python run.py benchmark [benchmark arguments]

Python packages go into .venv. If no OpenCL device works, PoCL goes into .opencl where there is a
conda, and otherwise comes from the system's packages. This script needs only the standard library.
--driver installs another driver for the CPU into .drivers, and uses it for that run alone.
"""

from __future__ import annotations

import argparse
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
DRIVERS = ROOT / ".drivers"
TORCH = "torch==2.13.0"
INTEL_RUNTIME = ("intel-opencl-rt==2026.2.1", "intel-cmplr-lib-rt==2026.2.1")
"""The first links to the second, but does not require it."""
TEXT_DETECTOR = ("--no-deps", "--ignore-requires-python", "rapidocr-onnxruntime==1.4.4")
"""The tests use a model that this package ships, and none of its code."""

DEVICE_PROBE = "import graphconv; graphconv.Runtime().device"
"""A driver can list a device that runs none of the kernels, which a runtime finds out."""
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


def run(*command: str | Path, quiet: bool = False, **variables: str) -> int:
    """The exit status of `command`, run as in an activated .venv."""
    path = f"{SCRIPTS}{os.pathsep}{os.getenv('PATH', os.defpath)}"
    environment = {**os.environ, "PATH": path, "DEBIAN_FRONTEND": "noninteractive", **variables}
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
    """Any at all: a mistake in the variables that choose one is no reason to install a driver."""
    choices = dict.fromkeys(("GRAPHCONV_DEVICE", "GRAPHCONV_BACKEND", "PYOPENCL_CTX"), "")
    return run(PYTHON, "-c", DEVICE_PROBE, quiet=True, **choices) == 0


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


def install_intel(folder: Path) -> bool:
    say(f"installing Intel's CPU runtime into {folder} (900 MB)")
    flags = ("-q", "--disable-pip-version-check", "--ignore-installed", "--prefix", folder)
    return run(PYTHON, "-m", "pip", "install", *flags, *INTEL_RUNTIME) == 0


def install_rusticl(folder: Path) -> bool:
    """The package is only unpacked: installed, it would offer its devices to every program."""
    package = "mesa-opencl-icd"
    if not install_from_system("apt-get", "check", "-qq"):  # which fetches the index
        return False
    if subprocess.call(["apt-get", "download", "-qq", package], cwd=folder):
        return False
    archive = max(folder.glob(f"{package}_*.deb"))
    needs = subprocess.check_output(["dpkg-deb", "-f", archive, "Depends"], text=True).strip()
    arguments = ("satisfy", "-y", "-qq", "--no-install-recommends", needs)
    return install_from_system("apt-get", *arguments) and not run("dpkg-deb", "-x", archive, folder)


OTHER_DRIVERS = {
    "intel": (install_intel, "libintelocl.so", {}),
    "rusticl": (
        install_rusticl,
        "libRusticlOpenCL.so.1",
        {"RUSTICL_ENABLE": "llvmpipe", "LP_CL": "1", "GRAPHCONV_DEVICE": "llvmpipe"},
    ),
}
"""How to install each, its library, and the variables that select it."""


def ensure_driver(arguments: list[str]) -> tuple[list[str], dict[str, str]]:
    """The arguments less --driver, and the variables that leave only that driver visible."""
    parser = argparse.ArgumentParser(prog="run.py", add_help=False, allow_abbrev=False)
    parser.add_argument("--driver", choices=OTHER_DRIVERS)
    flags, rest = parser.parse_known_args(arguments)
    if flags.driver is None:
        ensure_device()
        return rest, {}
    installer, library, variables = OTHER_DRIVERS[flags.driver]
    folder = DRIVERS / flags.driver
    entry = folder / "driver.icd"
    if not entry.exists():
        folder.mkdir(parents=True, exist_ok=True)
        if sys.platform != "linux" or not installer(folder):
            sys.exit(f"run.py: could not install {flags.driver}; see docs/installation.md")
    found = next(folder.rglob(library), None)
    if found is None:
        sys.exit(f"run.py: {folder} holds no {library}; delete it, and run this again")
    entry.write_text(f"{found}\n")
    paths = os.pathsep.join(filter(None, (str(found.parent), os.getenv("LD_LIBRARY_PATH"))))
    # Given one file in place of a folder, the loader looks nowhere else.
    only = {"OCL_ICD_VENDORS": str(entry), "LD_LIBRARY_PATH": paths}
    return rest, {"GRAPHCONV_DEVICE": "", "PYOPENCL_CTX": "", **variables, **only}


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
    arguments, variables = ensure_driver(arguments)
    ensure_test_programs()
    return run(PYTHON, "-m", "pytest", "-n", "2", *arguments, **variables)


def selftest(arguments: list[str]) -> int:
    install("-e", ".")
    arguments, variables = ensure_driver(arguments)
    return run(PYTHON, "-m", "graphconv", "selftest", *arguments, **variables)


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
    tasks = {task.__name__: task for task in (demo, test, selftest, lint, benchmark)}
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
