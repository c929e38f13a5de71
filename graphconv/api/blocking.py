"""Makes blocking twins of coroutine functions."""

import functools
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar, Unpack

from graphconv.api import planning
from graphconv.api.graphs.graph import Graph
from graphconv.api.plans import Plan, PlanDescription
from graphconv.problem.problem import Problem
from graphconv.scheduler.run.inspection import DebugReport
from graphconv.scheduler.threads.waiting import run_blocking

P = ParamSpec("P")
T = TypeVar("T")


def blocking(function: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    """`function` must wait only through `graphconv.scheduler.threads.waiting`."""

    @functools.wraps(function)
    def twin(*args: P.args, **kwargs: P.kwargs) -> T:
        return run_blocking(function(*args, **kwargs))

    twin.__module__ = "graphconv.sync"  # where pickle looks for it
    return twin


class BlockingPlan(PlanDescription):
    """A plan whose calls return their results."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan._data, plan._executable)
        self._plan = plan

    def __call__(self, /, *operands: Any, out: Any = None, **named: Any) -> Any:
        """Run on the operands, given in order or by name. `out` is filled and returned."""
        return run_blocking(self._plan(*operands, out=out, **named))

    def debug(self, /, *operands: Any, **named: Any) -> DebugReport:
        """Run one node at a time, keeping every tensor, and find where a NaN or infinity arose."""
        return run_blocking(self._plan.debug(*operands, **named))

    def time(self, /, *operands: Any, repeats: int = 10, **named: Any) -> float:
        """The kernels' time in milliseconds, as `Plan.time` gives it."""
        return run_blocking(self._plan.time(*operands, repeats=repeats, **named))


def plan(problem: Problem | Graph, **options: Unpack[planning.PlanOptions]) -> BlockingPlan:
    """Choose a solver for `problem` and compile it, or do so for every operation of a graph."""
    return BlockingPlan(run_blocking(planning.plan(problem, **options)))
