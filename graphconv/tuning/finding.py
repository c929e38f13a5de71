"""Measures the solvers for a problem or a graph, on a thread of its own."""

import threading
from concurrent.futures import CancelledError
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, Protocol, TypeAlias, Unpack, overload

import numpy as np

from graphconv.api.current import current_runtime
from graphconv.api.graphs.graph import Graph
from graphconv.api.planning import RankingOptions, check_problem, log_problem, selection_of
from graphconv.api.state import RuntimeState
from graphconv.errors import ProblemError
from graphconv.graph.planned import PlannedOperation, PlannedOperations
from graphconv.kernels.common.target import Target
from graphconv.problem.keywords import check_keywords, lists_options
from graphconv.problem.options import shown
from graphconv.problem.problem import Problem
from graphconv.scheduler.threads.waiting import checkpoint, wait
from graphconv.scheduler.threads.workers import Workers
from graphconv.selection.solution import Solution
from graphconv.selection.tables import Solutions
from graphconv.tuning.progress import late_progress_bar
from graphconv.tuning.record_format import Depth

if TYPE_CHECKING:
    from graphconv.selection.request import Request

_searchers: dict[int, Workers] = {}
"""One thread for each device: searches that ran side by side would time one another."""

Tune: TypeAlias = bool | Literal["quick", "full"]


class BlockingFind(Protocol):
    """The type of `graphconv.sync.find`."""

    @overload
    def __call__(
        self, problem: Problem, tune: Tune = False, **options: Unpack[RankingOptions]
    ) -> Solutions: ...
    @overload
    def __call__(
        self, problem: Graph, tune: Tune = False, **options: Unpack[RankingOptions]
    ) -> PlannedOperations: ...


@overload
async def find(
    problem: Problem, tune: Tune = False, **options: Unpack[RankingOptions]
) -> Solutions: ...
@overload
async def find(
    problem: Graph, tune: Tune = False, **options: Unpack[RankingOptions]
) -> PlannedOperations: ...
@lists_options()
async def find(
    problem: Problem | Graph, tune: Tune = False, **options: Unpack[RankingOptions]
) -> Solutions | PlannedOperations:
    """Check and time each solver that applies. Returns their solutions, fastest first.

    For a graph, do so for each convolution and product as the graph runs it, and return the
    `operations` of the plan that it will then have.

    `tune` also searches their configurations: briefly if True or "quick", at length if "full".
    The times are kept on disk, those of a cancelled search too, and later calls use the winner.
    """
    check_keywords("find", options, RankingOptions.__optional_keys__)
    if isinstance(problem, Graph):
        return PlannedOperations(await _find_graph(problem, _depth(tune), options))
    check_problem(problem)
    depth = _depth(tune)
    state = await current_runtime(options.get("runtime"))._ready()
    await checkpoint()
    from graphconv.selection.request import make_request  # loaded with the device

    allow, limit = options.get("allow"), options.get("workspace_limit")
    return Solutions(await _find(state, make_request(problem, state.target, allow, limit), depth))


async def _find_graph(
    graph: Graph, depth: Depth, options: RankingOptions
) -> list[PlannedOperation]:
    flow = graph._flow()
    state = await current_runtime(options.get("runtime"), graph._context)._ready(graph._context)
    await checkpoint()

    def planned(trusts_records: bool) -> tuple[list[PlannedOperation], list["Request"]]:
        from graphconv.graph.lowering.lower import Passes, lower  # the passes are slow to import

        target, passes = state.target, Passes(records=trusts_records)
        operations = lower(flow, target, passes=passes, **selection_of(options)).operations
        return list(operations), [r for each in operations if (r := _request_of(each, target))]

    operations, requests = await wait(state.planner.submit(planned, True))
    if not all(operation.measured for operation in operations):
        # The layouts that estimates choose must compete, or the graph could end up slower.
        requests += (await wait(state.planner.submit(planned, False)))[1]
    done: set[Request] = set()
    # New times may change a layout, and so bring in problems that are yet to be measured.
    while new := [request for request in dict.fromkeys(requests) if request not in done]:
        for request in new:
            await _find(state, request, depth)
        done.update(new)
        operations, requests = await wait(state.planner.submit(planned, True))
    return operations


def _request_of(operation: PlannedOperation, target: Target) -> "Request | None":
    """None if there is nothing to choose."""
    from graphconv.selection.request import make_request, solver_named

    if isinstance(operation.named_solver, Solution):
        return None
    problem, limit = operation.problem, operation.workspace_limit
    request = make_request(problem, target, operation.allow, limit, operation.constant_filter)
    if operation.named_solver is None:
        return request
    named = solver_named(operation.named_solver)
    request = replace(request, allow=request.allow | named.needs)
    others = {solver.name for solver in request.solvers() if solver is not named}
    return None if named.named_only else replace(request, disabled=request.disabled | others)


async def _find(state: RuntimeState, request: "Request", depth: Depth) -> list[Solution]:
    from graphconv.tuning.search import Search  # loaded with the device

    log_problem(request.problem)
    known = await wait(state.planner.submit(lambda: Search(request, depth).known_answer()))
    if known is not None:
        return known
    searcher = _searchers.setdefault(state.engine.device.int_ptr, Workers("find"))
    abandoned = threading.Event()
    try:
        return await wait(searcher.submit(_search, state, request, depth, abandoned))
    finally:
        abandoned.set()


def _depth(tune: object) -> Depth:
    if isinstance(tune, bool | np.bool_):
        return Depth.QUICK if tune else Depth.DEFAULT
    if isinstance(tune, str) and tune in ("quick", "full"):
        return Depth[tune.upper()]
    raise ProblemError(f"tune is {shown(tune)}; use False, True, 'quick' or 'full'")


def _search(
    state: RuntimeState, request: "Request", depth: Depth, abandoned: threading.Event
) -> list[Solution]:
    from graphconv.tuning.search import Search
    from graphconv.tuning.trial import Trial  # slow to import, and few programs measure

    problem = request.problem
    title = f"{'Tuning' if depth else 'Timing'} {problem.direction} {problem.input_shape}"

    done = 0.0

    def report(fraction: float) -> None:
        nonlocal done
        done = fraction
        if abandoned.is_set():
            raise CancelledError
        state.check_usable()
        show(fraction)

    def search(target: Target) -> list[Solution]:
        report(0)
        current = replace(request, target=target)
        return Search(current, depth).run(Trial(state, current, lambda: report(done)), report)

    with late_progress_bar(title) as show:
        return state.with_fallback(search)
