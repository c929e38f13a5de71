"""Makes blocking forms of coroutine functions."""

import functools
from collections.abc import Callable, Coroutine
from typing import Any, Generic, ParamSpec, TypeVar, Unpack, overload

from pyopencl.array import Array

from graphconv.api import planning
from graphconv.api.arrays import ArrayLike, HostLike
from graphconv.api.debugging.report import DebugReport
from graphconv.api.graphs.graph import Graph
from graphconv.api.plans import DeviceResult, HostResult, Plan, PlanDescription
from graphconv.problem.keywords import lists_options
from graphconv.problem.problem import Problem
from graphconv.scheduler.run.memory.host_copy import HostArray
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


class BlockingPlan(PlanDescription, Generic[HostResult, DeviceResult]):
    """A plan whose calls return their results."""

    _public_name = "graphconv.sync.BlockingPlan"

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan._data, plan._executable)
        self._plan = plan

    @overload
    def __call__(
        self, /, *operands: HostLike, out: None = None, **named: HostLike
    ) -> HostResult: ...
    @overload
    def __call__(self, /, *operands: Array, out: None = None, **named: Array) -> DeviceResult: ...
    @overload
    def __call__(self, /, *operands: ArrayLike, out: Any = None, **named: ArrayLike) -> Any: ...
    def __call__(self, /, *operands: Any, out: Any = None, **named: Any) -> Any:
        """Run on the operands, given in order or by name. `out` is filled and returned."""
        return run_blocking(self._plan(*operands, out=out, **named))

    def debug(self, /, *operands: Any, **named: Any) -> DebugReport:
        """Run one node at a time, keeping every tensor, and find where a NaN or infinity arose."""
        return run_blocking(self._plan.debug(*operands, **named))

    def time(self, /, *operands: Any, repeats: int = 10, **named: Any) -> float:
        """The kernels' time in milliseconds, as `Plan.time` gives it."""
        return run_blocking(self._plan.time(*operands, repeats=repeats, **named))


@overload
def plan(
    problem: Problem, **options: Unpack[planning.PlanOptions]
) -> BlockingPlan[HostArray, Array]: ...
@overload
def plan(
    problem: Graph, **options: Unpack[planning.PlanOptions]
) -> BlockingPlan[dict[str, HostArray], dict[str, Array]]: ...
@lists_options()
def plan(problem: Problem | Graph, **options: Unpack[planning.PlanOptions]) -> BlockingPlan:
    """Choose a solver for `problem` and compile it, or do so for every operation of a graph."""
    return BlockingPlan(run_blocking(planning.plan(problem, **options)))
