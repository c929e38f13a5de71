"""Picks a solver and a configuration by estimate. Nothing here touches a device."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from graphconv.errors import SolverError, WorkspaceError
from graphconv.kernels.common.strided import Strided
from graphconv.kernels.common.target import Target
from graphconv.kernels.epilogue import Chain
from graphconv.problem.problem import Problem
from graphconv.scheduler.plan.tasks import TaskGraph, Tensor
from graphconv.selection.candidates import Choice, build_from_text, default_choice, least_workspace
from graphconv.selection.request import (
    Request,
    make_request,
    solver_named,
)
from graphconv.selection.solution import Allow, Solution, SolverChoice
from graphconv.selection.stored import Stored, measured_first
from graphconv.selection.tables import Explanation, solution_row
from graphconv.solvers.builder import Builder, Tally
from graphconv.solvers.convolution import convolution_of
from graphconv.solvers.registry import SOLVERS
from graphconv.solvers.slicing import emit_sliced
from graphconv.solvers.solver import Solver


def choose(
    problem: Problem,
    target: Target,
    *,
    solver: SolverChoice = None,
    allow: Allow = (),
    workspace_limit: int | None = None,
    constant_filter: bool = False,
) -> Choice:
    """The stored winner, or else the best estimate, among the graphs that the options permit."""
    request = make_request(problem, target, allow, workspace_limit, constant_filter)
    if solver is None:
        solvers = request.solvers()
        if forced := forced_choice(request, solvers):
            return forced
        stored = Stored(request)
        winner = stored.winner()
        return winner.choice if winner else _fastest(request, solvers, stored.wrong_solvers)
    named = solver_named(solver)
    if refusal := request.refusal(named, named=True):
        others = ", ".join(other.name for other in request.solvers()) or "none"
        raise SolverError(f"solver {named.name!r} does not apply: {refusal}; these do: {others}")
    stored = Stored(request, named)
    if named.name in stored.wrong_solvers:
        message = f"{named.name} gave a wrong result for this problem when find checked it"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    if isinstance(solver, Solution):
        exact = build_from_text(request, named, solver.config)
        if not exact.fits(request.room):
            raise _too_large(request, f"this solution of {named.name}", exact.workspace_bytes)
        return exact
    if forced := forced_choice(request, [named]):
        return forced
    winner = stored.winner()
    if choice := winner.choice if winner else default_choice(request, [named]):
        return choice
    raise _too_large(request, f"solver {named.name!r}", least_workspace(request, named))


def ranked_choices(request: Request) -> list[Choice]:
    """Each permitted solver's best default graph, fastest first."""
    solvers = request.solvers()
    best = default_choice(request, solvers)
    if best is None:
        return []
    others = (default_choice(request, [solver]) for solver in solvers if solver is not best.solver)
    # One that was passed over, to save a compile or by a hair, counts as no faster.
    rest = [replace(choice, time_s=max(choice.time_s, best.time_s)) for choice in others if choice]
    return [best, *sorted(rest, key=lambda choice: choice.time_s)]


def rank_solutions(
    problem: Problem, target: Target, *, allow: Allow = (), workspace_limit: int | None = None
) -> list[Solution]:
    request = make_request(problem, target, allow, workspace_limit)
    forced = forced_choice(request, request.solvers())
    return _forced_first(forced, measured_first(request, ranked_choices(request)))


def _forced_first(forced: Choice | None, solutions: list[Solution]) -> list[Solution]:
    if forced is None:
        return solutions
    return [forced.solution, *(found for found in solutions if found.solver != forced.solver.name)]


def explain_problem(
    problem: Problem, target: Target, *, allow: Allow = (), workspace_limit: int | None = None
) -> Explanation:
    """Every solver's rank, or why it is not used."""
    request = make_request(problem, target, allow, workspace_limit)
    estimated = ranked_choices(request)
    forced = forced_choice(request, request.solvers())
    solutions = _forced_first(forced, measured_first(request, estimated))
    ranked = [list(solution_row(found)) for found in solutions]
    if forced:
        ranked[0][-1] += " (forced by GRAPHCONV_CONFIG)"
    families: dict[type[Solver], dict[str, str]] = {}
    for solver in SOLVERS:
        if all(found.solver != solver.name for found in solutions):
            reason = request.refusal(solver)
            if any(choice.solver is solver for choice in estimated):
                reason = "its result was wrong when find checked it"
            reason = reason or (
                f"it needs {least_workspace(request, solver)} bytes of workspace, "
                f"and the limit is {request.room}"
            )
            families.setdefault(type(solver), {})[solver.name] = reason
    title = f"{problem.command}\non {target.device.name}"
    return Explanation._of(title, ranked, [_as_one(reasons) for reasons in families.values()])


def _as_one(reasons: Mapping[str, str]) -> tuple[str, str]:
    """One name and one reason for a family's solvers, which share a name up to the last "_"."""
    if len(reasons) == 1:
        return next(iter(reasons.items()))
    prefix = min(reasons, key=len).rpartition("_")[0] + "_"
    members: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        shared = "it is for another filter size" if reason.startswith("the filter is") else reason
        members.setdefault(shared, []).append(name.removeprefix(prefix))
    *fewer, most = sorted(members, key=lambda reason: len(members[reason]))
    named = [f"{reason} ({', '.join(members[reason])})" for reason in fewer]
    return f"{prefix}*", "; ".join([*named, most + " (the rest)" * bool(named)])


def emit_choice(
    tasks: TaskGraph,
    prefix: str,
    problem: Problem,
    choice: Choice,
    tensors: Mapping[str, Tensor | Strided],
    target: Target,
    *,
    chain: Chain | None = None,
    builder: Callable[..., Builder] = Builder,
) -> None:
    """Add `choice` to a larger graph, on that graph's `tensors`, with `prefix` on every new name.

    `convolution_of` describes `tensors` and `chain`, which must pass `can_fuse`.
    """
    conv = convolution_of(problem, tensors, chain)
    tally = Tally(counted_nodes=len(tasks.nodes))
    emit_sliced(builder(tasks, target, choice.config, prefix, tally=tally), choice.solver, conv)


def _fastest(request: Request, permitted: Sequence[Solver], wrong: set[str]) -> Choice:
    solvers = [solver for solver in permitted if solver.name not in wrong]
    if best := default_choice(request, solvers):
        return best
    if solvers:
        least = min(least_workspace(request, solver) for solver in solvers)
        remedy = "take implicit_gemm out of GRAPHCONV_DISABLE" if request.disabled else ""
        raise _too_large(request, "every solver", least, remedy)
    if permitted:
        raise SolverError(
            f"{', '.join(solver.name for solver in permitted)} gave a wrong result when find "
            "checked it, and no other solver is left; take one out of GRAPHCONV_DISABLE"
        )
    raise SolverError(
        "GRAPHCONV_DISABLE lists every solver that applies; take implicit_gemm out of it"
    )


def forced_choice(request: Request, solvers: Sequence[Solver]) -> Choice | None:
    """The fastest of `solvers` under GRAPHCONV_CONFIG, if it is set and valid for any."""
    text = os.environ.get("GRAPHCONV_CONFIG", "").strip()
    if not text or not solvers:
        return None
    valid, reasons = [], []  # those of a solver that can run it go first
    for solver in solvers:
        try:
            choice = build_from_text(request, solver, text)
        except SolverError as error:
            reasons.append(str(error))
            continue
        if missing := choice.config.needs - request.allow:
            reasons.insert(0, f"it needs allow={min(missing)!r}")
        elif not choice.fits(request.room):
            reasons.insert(0, f"it needs {choice.workspace_bytes} bytes of workspace")
        else:
            valid.append(choice)
    if not valid:
        warnings.warn(f"ignoring GRAPHCONV_CONFIG: {reasons[0]}", RuntimeWarning, stacklevel=1)
    return min(valid, key=lambda choice: choice.time_s, default=None)


def _too_large(
    request: Request, what: str, required: int, remedy: str = "leave solver out"
) -> WorkspaceError:
    largest = request.target.device.max_allocation_bytes
    if required > largest:
        cause = f"the device's largest allocation is {largest}; use another solver or less data"
    else:
        cause = f"workspace_limit is {request.workspace_limit}; raise it" + (
            remedy and f", or {remedy}"
        )
    return WorkspaceError(f"{what} needs {required} bytes of workspace, but {cause}", required)
