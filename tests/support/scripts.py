"""Runs scripts in turn as `python` would, in one process, so that they import PyTorch once.

python -P scripts.py [--parse-only] 'SCRIPT ARGUMENT...' ...
"""

import argparse
import runpy
import shlex
import sys
from pathlib import Path
from unittest import mock

PARSE = argparse.ArgumentParser.parse_args


def parse_and_exit(parser, *words):
    PARSE(parser, *words)
    sys.exit()


def run(command):
    print("$", command, flush=True)
    sys.argv = shlex.split(command)
    sys.path.insert(0, str(Path(sys.argv[0]).parent))
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise


if __name__ == "__main__":
    commands = sys.argv[1:]
    if commands[0] == "--parse-only":
        argparse.ArgumentParser.parse_args = parse_and_exit
        del commands[0]
    with mock.patch("graphconv.scheduler.device.programs.generate_code"):  # as in conftest.py
        for command in commands:
            run(command)
