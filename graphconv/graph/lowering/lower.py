"""The one way from operations to nodes, for a single convolution as for a network."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from graphconv.errors import WorkspaceError
from graphconv.graph.dataflow import Dataflow
from graphconv.graph.lowering.choices import Choices, with_selection
from graphconv.graph.lowering.constants import Setup, hoist_constants
from graphconv.graph.lowering.emitter import Emitter
from graphconv.graph.lowering.sharing import graph_of, share_scratch
from graphconv.graph.operations.operation import Computation
from graphconv.graph.operations.product import Product
from graphconv.graph.passes.blocks import join_blocks
from graphconv.graph.passes.fusion import fold_scales, fuse
from graphconv.graph.passes.layouts import arrange
from graphconv.graph.passes.order import live_bytes, order_for_memory
from graphconv.graph.passes.rewriter import simplify
from graphconv.graph.passes.siblings import join_siblings
from graphconv.graph.planned import PlannedOperation
from graphconv.graph.tensor import GraphTensor
from graphconv.kernels.common.strided import Strided
from graphconv.kernels.common.target import Target
from graphconv.scheduler.plan.schedule import minimum_workspace
from graphconv.scheduler.plan.tasks import Role, TaskGraph
from graphconv.selection.request import check_dtype, checked_allow, checked_limit, workspace_room
from graphconv.selection.solution import Allow, SolverChoice

_MANY_OPERATIONS = 8
_BUSY_SHARE = 0.3
"""Of the host's time for a launch. A short kernel's start and end take about the rest."""


@dataclass(frozen=True)
class Passes:
    simplify: bool = True
    fuse: bool = True
    layouts: bool = True
    """Choose layouts, share solvers' copies, and write pieces into their concatenations."""
    constants: bool = True
    reorder: bool = True
    records: bool = True
    """Prefer the layouts that were measured."""


ALL_PASSES = Passes()
NO_PASSES = Passes(False, False, False, False, False)


class Lowered(NamedTuple):
    tasks: TaskGraph
    setup: Setup
    operations: tuple[PlannedOperation, ...]
    views: Mapping[GraphTensor, Strided]
    """Where the values lie that the passes have left."""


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
    flow = flow.without_unused()
    for dtype in {value.dtype for op in flow.operations for value in op.inputs + op.outputs}:
        check_dtype(dtype, target)
    flow = with_selection(flow, target, solver, checked_allow(allow))
    is_alone = [isinstance(op, Product) for op in flow.operations] == [True] and not flow.constants
    flow = flow if is_alone else optimised(flow, passes)
    flow = join_blocks(flow, target) if passes.fuse and not is_alone else flow
    target = replace(target, waits_for_host=True) if _waits_for_host(flow, target) else target
    flow = join_siblings(flow, target) if passes.fuse and target.waits_for_host else flow
    hoists = passes.constants and bool(flow.constants)
    choices, certain = Choices(target, is_alone, flow.fixed if hoists else ()), []
    # The second form is slower, but its values may be live for less long.
    for is_free in (True, False) if passes.layouts and not is_alone else (False,):
        arrangements = arrange(flow, choices, may_move=is_free, trusts_records=passes.records)
        for limits, depends_on_room in [([limit], False)] if is_alone else _limits(flow, room):
            emitter = Emitter(flow, arrangements, choices, joins_early=is_free, hoists=hoists)
            emitter.emit(limits)
            setup, tasks = _finished(emitter, shares=is_free, hoists=hoists)
            temporaries = (t for t in tasks.tensors.values() if t.role is Role.TEMPORARY)
            required = sum(tensor.nbytes + alignment for tensor in temporaries)
            if required <= room or (required := minimum_workspace(tasks, alignment)) <= room:
                operations = tuple(
                    choices.planned(each.operation, own)
                    for each, own in zip(arrangements, limits, strict=True)
                    if isinstance(each.operation, Product)
                    and each.operation.result not in flow.fixed
                )
                return Lowered(tasks, setup, operations, emitter.views)
            if not depends_on_room:
                certain.append(required)
            if not emitter.scratch:
                break
    raise _too_large(min(certain), limit, target)


def optimised(flow: Dataflow, passes: Passes = ALL_PASSES) -> Dataflow:
    """After the passes that do not depend on the device."""
    flow = simplify(flow) if passes.simplify else flow
    flow = fuse(fold_scales(flow)) if passes.fuse else flow
    return order_for_memory(flow) if passes.reorder else flow


def _waits_for_host(flow: Dataflow, target: Target) -> bool:
    """Then a split sum or a copy costs the host's launch, however little it adds on the device."""
    computations = (op for op in flow.operations if isinstance(op, Computation))
    sizes = [op.moved_bytes for op in computations if op.outputs[0] not in flow.fixed]
    host_s = len(sizes) * target.device.defaults.enqueue_s
    return len(sizes) >= _MANY_OPERATIONS and sum(sizes) / target.bandwidth < _BUSY_SHARE * host_s


def _finished(emitter: Emitter, *, shares: bool, hoists: bool) -> tuple[Setup, TaskGraph]:
    tasks = emitter.tasks
    if shares and emitter.scratch:
        tasks = share_scratch(tasks, emitter.scratch)
    if hoists:
        return hoist_constants(tasks, emitter.sources, emitter.impure)
    return Setup(), graph_of(tasks.nodes.values(), tasks.tensors.values())


def _limits(flow: Dataflow, room: int) -> Iterator[tuple[Sequence[int | None], bool]]:
    """Shrinking limits for each operation's own temporaries, and whether `room` set them."""
    yield [None] * len(flow.operations), False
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
