"""From a dataflow to the task graph that fits the workspace. Nothing here touches a device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from graphconv.errors import SolverError, WorkspaceError
from graphconv.graph.dataflow import BiasGradient, Convolve, Dataflow
from graphconv.graph.emit import emit_tasks
from graphconv.graph.layouts import move_channels_last
from graphconv.graph.order import live_bytes, order_for_memory
from graphconv.graph.passes import (
    cancel_transposes,
    drop_unused,
    fuse_epilogues,
    share_transposes,
    transpose_constants,
)
from graphconv.graph.task_passes import drop_unused_nodes, hoist_constants, share_transpose_nodes
from graphconv.graph.templates import Templates
from graphconv.kernels.common.target import Target
from graphconv.problem.problem import Problem
from graphconv.scheduler.plan.schedule import minimum_workspace
from graphconv.scheduler.plan.tasks import Role, TaskGraph
from graphconv.selection.candidates import build_from_text
from graphconv.selection.choose import choose
from graphconv.selection.request import (
    check_dtype,
    checked_allow,
    checked_limit,
    make_request,
    solver_named,
    workspace_room,
)
from graphconv.selection.solution import Allow, Solution, SolverChoice


@dataclass(frozen=True)
class Passes:
    drop: bool = True
    fuse: bool = True
    transposes: bool = True
    """Choose layouts, and cancel and share transposes."""
    constants: bool = True
    reorder: bool = True


ALL_PASSES = Passes()
NO_PASSES = Passes(False, False, False, False, False)


class Lowered(NamedTuple):
    setups: list[TaskGraph]
    """To run once. Their outputs are the constants of `tasks` that have no data yet."""
    tasks: TaskGraph


def lower(
    flow: Dataflow,
    target: Target,
    *,
    solver: SolverChoice = None,
    allow: Allow = (),
    workspace_limit: int | None = None,
    passes: Passes = ALL_PASSES,
) -> Lowered:
    """The fastest form of `flow` that fits. Raises WorkspaceError, with a limit that works."""
    limit = checked_limit(workspace_limit)
    room, alignment = workspace_room(limit, target), target.device.alignment
    flow = drop_unused(flow) if passes.drop else flow
    for value in flow.writers():
        check_dtype(value.dtype, target)
    flow = _with_selection(flow, target, solver, checked_allow(allow))
    templates, certain = Templates(target), []
    for form, share in _forms(flow, passes, templates):
        for budgets, depends_on_room in _budgets(form, room):
            tasks = emit_tasks(form, templates, budgets, pack=passes.constants)
            if passes.transposes:
                tasks = share_transpose_nodes(tasks, only_of_constants=not share)
            tasks = drop_unused_nodes(tasks) if passes.drop else tasks
            lowered = Lowered(*hoist_constants(tasks)) if passes.constants else Lowered([], tasks)
            temporaries = (t for t in lowered.tasks.tensors.values() if t.role is Role.TEMPORARY)
            if sum(tensor.nbytes + alignment for tensor in temporaries) <= room:
                return lowered
            required = minimum_workspace(lowered.tasks, alignment)
            if required <= room:
                return lowered
            if not depends_on_room:
                certain.append(required)
    raise _too_large(min(certain), limit, target)


def _with_selection(
    flow: Dataflow, target: Target, solver: SolverChoice, allow: frozenset[str]
) -> Dataflow:
    """`solver` serves the convolutions that it applies to and that name none themselves."""
    named = None if solver is None else solver_named(solver)
    applies = cache(lambda problem: _applies(solver, problem, target, allow))
    operations, served, refused = [], False, []
    for operation in flow.operations:
        if isinstance(operation, Convolve) and (named or allow):
            operation = replace(operation, allow=operation.allow | allow)
            if named and operation.solver is None:
                if applies(operation.problem):
                    operation, served = replace(operation, solver=solver), True
                else:
                    refused.append(operation.problem)
        operations.append(operation)
    if refused and not served:
        choose(refused[0], target, solver=solver, allow=allow)  # raises, with the reason
    return flow.with_operations(operations)


def _applies(solver: SolverChoice, problem: Problem, target: Target, allow: frozenset[str]) -> bool:
    """A `Solution` applies only where its configuration is valid too."""
    request, named = make_request(problem, target, allow, None), solver_named(solver)
    if request.refusal(named, named=True):
        return False
    if isinstance(solver, Solution):
        try:
            build_from_text(request, named, solver.config)
        except SolverError:
            return False
    return True


def _forms(flow: Dataflow, passes: Passes, templates: Templates) -> Iterator[tuple[Dataflow, bool]]:
    """Fastest first, each with whether it may share transposes, which can take more memory."""
    flow = fuse_epilogues(flow) if passes.fuse else flow
    ordered = order_for_memory if passes.reorder else lambda flow: flow
    if passes.transposes and any(isinstance(op, Convolve) for op in flow.operations):
        moved = move_channels_last(flow, templates.time_s, templates.target)
        moved = share_transposes(cancel_transposes(moved))
        moved = drop_unused(moved) if passes.drop else moved
        yield ordered(transpose_constants(moved) if passes.constants else moved), True
    yield ordered(flow), False


def _budgets(flow: Dataflow, room: int) -> Iterator[tuple[Sequence[int | None], bool]]:
    """Shrinking limits for each operation's own temporaries, and whether `room` set them."""
    yield [None] * len(flow.operations), False
    if not any(isinstance(op, Convolve | BiasGradient) for op in flow.operations):
        return  # no other operation has any
    live = live_bytes(flow)
    if max(live, default=0) <= room:
        # Packing leaves gaps, so not all of the spare bytes may be usable.
        for divisor in (1, 2, 8):
            yield [(room - taken) // divisor for taken in live], True
    yield [0] * len(live), False


def _too_large(required: int, limit: int | None, target: Target) -> WorkspaceError:
    largest = target.device.max_allocation_bytes
    if required > largest:
        cause = f"the device's largest allocation is {largest}; use a smaller batch"
    else:
        cause = f"workspace_limit is {limit}; raise it, or use a smaller batch"
    return WorkspaceError(f"the graph needs {required} bytes of workspace, but {cause}", required)
