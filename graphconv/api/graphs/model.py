"""A network for inputs of any shape: a function that builds its graph, and the plans of those."""

import inspect
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias, overload

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from graphconv.api.arrays import ArrayLike, HostLike, as_array, common_context, native
from graphconv.api.current import current_runtime
from graphconv.api.graphs.graph import Graph
from graphconv.api.graphs.plan_cache import PlanCache
from graphconv.api.planning import graph_plan, read_config, read_disabled
from graphconv.api.plans import Plan
from graphconv.api.runtime import Runtime
from graphconv.api.state import RuntimeState
from graphconv.errors import ProblemError
from graphconv.graph.building import checks
from graphconv.graph.planned import PlannedOperations
from graphconv.problem.options import Allow, Shape, integer, is_sequence, shown
from graphconv.scheduler.plan.tasks import DType
from graphconv.scheduler.run.memory.host_copy import HostArray
from graphconv.scheduler.run.memory.results import WatchedArray
from graphconv.scheduler.threads.fairness import awaiting_planner
from graphconv.scheduler.threads.waiting import checkpoint, run_blocking, wait
from graphconv.tuning.finding import Tune, find
from graphconv.tuning.records import generation

Kinds: TypeAlias = tuple[tuple[str, Shape, DType], ...]
"""Each input's name, shape and type, in the model's order."""

_PARAMETER = inspect.Parameter
_PLAIN_ARRAYS = (np.ndarray, Array, WatchedArray)


class Model:
    """Await it with arrays of any shapes. It returns a dict of the outputs, as a graph's plan does.

    `build(graph, x, ...)` gets a new `Graph` and a tensor for each input, and names the outputs. It
    is called on another thread, once for each new set of shapes and types. The plans of the
    `max_plans` sets that were used last are kept.
    """

    def __init__(
        self,
        build: Callable[..., object],
        allow: Allow = (),
        workspace_limit: int | None = None,
        runtime: Runtime | None = None,
        *,
        name: str | None = None,
        max_plans: int = 32,
    ) -> None:
        from graphconv.selection.request import checked_allow, checked_limit  # slow to import

        self._build, self._parameters = build, _parameters(build)
        self.inputs = tuple(p.name for p in self._parameters if not _is_variadic(p))
        """The names that `build` gives its inputs, in order."""
        is_plain = all(p.kind < _PARAMETER.VAR_POSITIONAL for p in self._parameters)
        self._positional = len(self.inputs) if is_plain else None
        self.name = None if name is None else checks.text("name", name)
        self._selection = {
            "allow": tuple(sorted(checked_allow(allow))),
            "workspace_limit": checked_limit(workspace_limit),
        }
        self._runtime = None if runtime is None else current_runtime(runtime)
        self._plans = PlanCache(integer("max_plans", max_plans, 1))
        self._building = threading.Lock()

    def __repr__(self) -> str:
        title = "" if self.name is None else f" {self.name!r}"
        return f"<graphconv.Model{title}: ({', '.join(self.inputs)})>"

    @overload
    async def __call__(
        self, /, *operands: HostLike, out: None = None, **named: HostLike
    ) -> dict[str, HostArray]: ...
    @overload
    async def __call__(
        self, /, *operands: Array, out: None = None, **named: Array
    ) -> dict[str, Array]: ...
    @overload
    async def __call__(
        self, /, *operands: ArrayLike, out: Any = None, **named: ArrayLike
    ) -> dict[str, Any]: ...
    async def __call__(self, /, *operands: Any, out: Any = None, **named: Any) -> Any:
        """Run on the inputs, given in order or by name. `out` has arrays for any of the outputs."""
        arrays, kinds, context = self._named(operands, named), [], None
        for name, array in arrays.items():
            if type(array) not in _PLAIN_ARRAYS:
                array = arrays[name] = as_array(name, array)
            if context is None and type(array) is not np.ndarray:
                context = getattr(array, "context", None)
            dtype = array.dtype
            kinds.append((name, array.shape, dtype if dtype.isnative else native(dtype)))
        if context is None and out is not None and isinstance(out, Mapping):
            context = common_context(out.items())
        plan = await self._plan(tuple(kinds), context)
        return await plan(*arrays.values(), out=out)

    @overload
    def blocking(
        self, /, *operands: HostLike, out: None = None, **named: HostLike
    ) -> dict[str, HostArray]: ...
    @overload
    def blocking(
        self, /, *operands: Array, out: None = None, **named: Array
    ) -> dict[str, Array]: ...
    @overload
    def blocking(
        self, /, *operands: ArrayLike, out: Any = None, **named: ArrayLike
    ) -> dict[str, Any]: ...
    def blocking(self, /, *operands: Any, out: Any = None, **named: Any) -> Any:
        """As a call, with no event loop."""
        return run_blocking(self(*operands, out=out, **named))

    async def plan(
        self, /, *shapes: Any, **named: Any
    ) -> Plan[dict[str, HostArray], dict[str, Array]]:
        """The plan that calls with such inputs use. Give each a shape, or (shape, dtype)."""
        await checkpoint()
        return await self._plan(self._kinds(shapes, named), self._context(shapes, named))

    async def find(self, /, *shapes: Any, tune: Tune = False, **named: Any) -> PlannedOperations:
        """As `graphconv.find`, for the graph of such inputs. Later calls use the winners."""
        kinds, context = self._kinds(shapes, named), self._context(shapes, named)
        runtime = current_runtime(self._runtime, context)
        await runtime._ready(context)
        graph: Graph = await wait(self._plans.workers.submit(self._graph, kinds))
        options: dict[str, Any] = {**self._selection, "runtime": runtime}
        return await find(graph, tune=tune, **options)

    async def _plan(self, kinds: Kinds, context: cl.Context | None, *settings: Hashable) -> Plan:
        """`settings` is what else `_graph` depends on."""
        runtime = self._runtime or current_runtime(None, context)
        state = runtime._state or await runtime._ready(context)
        key = state, generation(), (kinds, settings, read_disabled(), read_config())
        if (plan := self._plans.kept(key)) is None:
            await runtime._ready(context)
            with awaiting_planner():
                plan = await self._plans.made(key, partial(self._make, state, kinds, settings))
        return plan

    def _make(self, state: RuntimeState, kinds: Kinds, settings: Sequence[Hashable]) -> Plan:
        return graph_plan(state, self._graph(kinds, *settings)._flow(), self._selection)

    def _graph(self, kinds: Kinds, *settings: Any) -> Graph:
        graph = Graph(self.name)
        tensors = {name: graph.input(name, shape, dtype) for name, shape, dtype in kinds}
        ordered: list[Any] = []
        for parameter in self._parameters:
            if parameter.kind is _PARAMETER.VAR_POSITIONAL:
                while (name := f"{parameter.name}{len(ordered)}") in tensors:
                    ordered.append(tensors.pop(name))
            elif parameter.kind < _PARAMETER.VAR_POSITIONAL:
                ordered.append(tensors.pop(parameter.name, parameter.default))
        with self._building:
            self._build(graph, *ordered, **tensors)
        return graph

    def _named(self, operands: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
        """In one order however they were given. Those of `*xs` are called by it and their place."""
        if not named and len(operands) == self._positional:
            return dict(zip(self.inputs, operands, strict=False))
        if not operands and tuple(named) == self.inputs:
            return dict(named)
        rest, given = list(operands), dict(named)
        found: dict[str, Any] = {}
        faults = []
        for parameter in self._parameters:
            name, kind = parameter.name, parameter.kind
            if kind is _PARAMETER.VAR_POSITIONAL:
                found.update({f"{name}{i}": value for i, value in enumerate(rest, len(found))})
                rest = []
            elif kind is _PARAMETER.VAR_KEYWORD:
                found.update({key: given.pop(key) for key in sorted(given.keys() - found.keys())})
            elif rest and kind is not _PARAMETER.KEYWORD_ONLY:
                found[name] = rest.pop(0)
            elif name in given:
                found[name] = given.pop(name)
            elif parameter.default is _PARAMETER.empty:
                faults.append(f"{name} is missing")
        if rest or given or faults:
            faults += [
                f"{k} is {'given twice' if k in found else 'not one of them'}" for k in given
            ]
            faults += [f"got {len(operands)} in order"] if rest else []
            raise ProblemError(
                f"this model takes the inputs ({', '.join(self.inputs)}); {'; '.join(faults)}"
            )
        return found

    def _context(self, shapes: Sequence[Any], named: Mapping[str, Any]) -> cl.Context | None:
        return common_context(self._named(shapes, named).items())

    def _kinds(self, shapes: Sequence[Any], named: Mapping[str, Any]) -> Kinds:
        return tuple(
            (name, *kind_of(name, given)) for name, given in self._named(shapes, named).items()
        )


def kind_of(name: str, given: Any, usual: Any = "float32") -> tuple[Shape, DType]:
    """From a shape, a shape and a type, or an array."""
    if hasattr(given, "shape") and hasattr(given, "dtype"):
        array = as_array(name, given)
        given = array.shape, array.dtype
    is_pair = is_sequence(given) and len(given) == 2 and is_sequence(given[0])
    shape, dtype = given if is_pair else (given, usual)
    return checks.any_shape(f"{name}'s shape", shape), checks.any_dtype(f"{name}'s type", dtype)


def _is_variadic(parameter: inspect.Parameter) -> bool:
    return parameter.kind in (_PARAMETER.VAR_POSITIONAL, _PARAMETER.VAR_KEYWORD)


def _parameters(build: Any) -> list[inspect.Parameter]:
    """Those for the inputs."""
    try:
        first, *rest = inspect.signature(build).parameters.values()
    except (TypeError, ValueError):
        first = None
    if (
        first is None
        or first.kind > _PARAMETER.VAR_POSITIONAL
        or inspect.iscoroutinefunction(build)
    ):
        raise ProblemError(
            f"build is {shown(build)}; pass a plain function of a graph and the inputs, "
            "such as build(graph, x)"
        )
    return [first, *rest] if _is_variadic(first) else rest
