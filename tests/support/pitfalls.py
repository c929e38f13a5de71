"""The driver lines of cases/pitfalls.txt, by what the heading above each says should happen."""

from pathlib import Path

from graphconv.problem.problem import Problem

PATH = Path(__file__).parents[1] / "cases" / "pitfalls.txt"


def _read():
    runnable, refused, plan_only = [], [], []
    section = runnable
    for line in PATH.read_text().splitlines():
        if line.startswith("# To be refused"):
            section = refused
        elif line.startswith("# To be planned"):
            section = plan_only
        elif line.startswith("#"):
            section = runnable
        else:
            section.append(line)
    return runnable, refused, plan_only


RUNNABLE, REFUSED, PLAN_ONLY = _read()


def problems(lines=RUNNABLE):
    """Every direction of every line."""
    return [problem for line in lines for problem in Problem.from_command(line)]
