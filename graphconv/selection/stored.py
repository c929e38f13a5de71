"""What a tuning record may decide. It is only advice, so each entry is checked like a user's."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from graphconv.errors import SolverError
from graphconv.problem.options import shown
from graphconv.selection.candidates import Choice, build_from_text
from graphconv.selection.request import Request
from graphconv.selection.solution import Solution
from graphconv.solvers.registry import SOLVERS
from graphconv.solvers.solver import Solver
from graphconv.tuning.record_format import Record, key_of
from graphconv.tuning.records import RECORD_STORE, load_record


def stored_record(request: Request) -> Record:
    return load_record(key_of(request))


def stored_choice(request: Request, record: Record, named: Solver | None = None) -> Choice | None:
    """The fastest that was measured, of all solvers or of the one `named`."""
    found = measured_choices(request, record, named)
    return next((choice for choice, _ in found), None)


def measured_choices(
    request: Request, record: Record, named: Solver | None = None
) -> Iterator[tuple[Choice, float]]:
    """Each solver's fastest entry that `request` permits, with its milliseconds, fastest first."""
    passed = set(request.disabled)
    for entry in record.ranking:
        if entry.solver in passed or (named and entry.solver != named.name):
            continue
        try:
            choice = _permitted(request, entry.solver, entry.config)
        except SolverError as error:
            RECORD_STORE.reject(record.key.text, f"part of it cannot be used: {error}")
        else:
            passed.add(entry.solver)
            yield choice, entry.time_ms or 0.0


def measured_solutions(request: Request, record: Record) -> list[Solution]:
    return [as_measured(*pair) for pair in measured_choices(request, record)]


def as_measured(choice: Choice, time_ms: float) -> Solution:
    return replace(choice.solution, time_ms=time_ms, measured=True)


def wrong_solvers(record: Record) -> set[str]:
    """Those that gave wrong results only."""
    return {m.solver for m in record.measurements} - {m.solver for m in record.ranking}


def measured_first(request: Request, estimated: Sequence[Choice]) -> list[Solution]:
    """The stored solutions, and after them the estimates of the solvers that were not measured."""
    record = stored_record(request)
    measured = measured_solutions(request, record)
    known = {solution.solver for solution in measured} | wrong_solvers(record)
    return measured + [choice.solution for choice in estimated if choice.solver.name not in known]


def _permitted(request: Request, name: str, config: str) -> Choice:
    solver = next((solver for solver in SOLVERS if solver.name == name), None)
    if solver is None:
        raise SolverError(f"{shown(name)} is no solver")
    if refusal := request.refusal(solver):
        raise SolverError(f"{name} is not permitted: {refusal}")
    choice = build_from_text(request, solver, config)
    if missing := choice.config.needs - request.allow:
        raise SolverError(f"the configuration of {name} needs allow={min(missing)!r}")
    if not choice.fits(request.room):
        raise SolverError(f"{name} needs {choice.workspace_bytes} bytes of workspace")
    return choice
