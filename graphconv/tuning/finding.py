"""Measures the solvers for a problem, on a thread of its own."""

import threading
from concurrent.futures import CancelledError
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, Unpack

import numpy as np

from graphconv.api.current import current_runtime
from graphconv.api.planning import RankingOptions, check_problem, log_problem
from graphconv.api.state import RuntimeState
from graphconv.errors import ProblemError
from graphconv.kernels.common.target import Target
from graphconv.problem.keywords import check_keywords
from graphconv.problem.options import shown
from graphconv.problem.problem import Problem
from graphconv.scheduler.threads.waiting import checkpoint, wait
from graphconv.scheduler.threads.workers import Workers
from graphconv.selection.solution import Solution
from graphconv.tuning.progress import late_progress_bar
from graphconv.tuning.record_format import Depth

if TYPE_CHECKING:
    from graphconv.selection.request import Request

_searchers: dict[int, Workers] = {}
"""One thread for each device: searches that ran side by side would time one another."""


async def find(
    problem: Problem,
    tune: bool | Literal["quick", "full"] = False,
    **options: Unpack[RankingOptions],
) -> list[Solution]:
    """Check and time each solver that applies. Returns their solutions, fastest first.

    `tune` also searches their configurations: briefly if True or "quick", at length if "full".
    The times are kept on disk, those of a cancelled search too, and later calls with the same
    options use the winner.
    """
    check_keywords("find", options, RankingOptions.__optional_keys__)
    check_problem(problem)
    depth = _depth(tune)
    log_problem(problem)
    state = await current_runtime(options.get("runtime"))._ready()
    await checkpoint()
    from graphconv.selection.request import make_request  # both were loaded with the device
    from graphconv.tuning.search import Search

    request = make_request(
        problem, state.target, options.get("allow"), options.get("workspace_limit")
    )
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
