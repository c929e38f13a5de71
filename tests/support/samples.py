"""Runs the samples of a page of the manual, in order: `python -P samples.py PAGE`.

The Python samples share their names. Of the shell samples, the lines that call `graphconv` run.
It needs only the standard library, so that it also serves a freshly installed package.
"""

import ast
import asyncio
import inspect
import os
import re
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).parents[2]
MANUAL = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"^( *)```(python|py|sh)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
CALLS_GRAPHCONV = re.compile(r"(?:^|\| )(?:\w+=\S+ )*graphconv ")
SCRIPT_IN_PROSE = r"`(python (?:benchmarks|examples)/[^`]+)`"


def samples(page):
    """Shell commands, and code that is compiled so that a traceback gives the page's own line."""
    text = page.read_text(encoding="utf-8")
    for match in FENCE.finditer(text):
        source = re.sub(f"(?m)^{match[1]}", "", match[3])
        if match[2] == "sh":
            yield from filter(CALLS_GRAPHCONV.search, source.replace("\\\n", "").splitlines())
        else:
            padded = "\n" * text.count("\n", 0, match.start(3)) + source
            yield compile(padded, str(page), "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


def other_commands(page):
    """The shell samples that `samples` leaves out, and the scripts that the prose says to run."""
    text = page.read_text(encoding="utf-8")
    for match in re.finditer(f"{FENCE.pattern}|{SCRIPT_IN_PROSE}", text, FENCE.flags):
        lines = match[3].replace("\\\n", "").splitlines() if match[2] == "sh" else [match[4]]
        for line in filter(None, lines):
            if not CALLS_GRAPHCONV.search(line):
                yield shlex.join(shlex.split(line, comments=True))


def run_samples(page):
    os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    with asyncio.Runner() as runner:
        names = {"__name__": "__main__"}
        for sample in samples(page):
            if isinstance(sample, str):
                subprocess.run(sample, shell=True, check=True)
            elif inspect.iscoroutine(outcome := eval(sample, names)):
                runner.run(outcome)


if __name__ == "__main__":
    run_samples(Path(sys.argv[1]))
