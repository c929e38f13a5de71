"""Makes plans away from the event loop, and keeps them."""

import itertools
import logging
import os
import re
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias, TypedDict, Unpack, overload

from pyopencl.array import Array

from graphconv.api.current import current_runtime
from graphconv.api.graphs.graph import Graph
from graphconv.api.plans import Plan, PlanData
from graphconv.api.runtime import Runtime
from graphconv.api.spelling import spelling
from graphconv.api.state import RuntimeState
from graphconv.errors import DeviceError, Error, ProblemError
from graphconv.graph.dataflow import Dataflow
from graphconv.graph.operations.product import Product
from graphconv.graph.small_graphs import bias_gradient_flow, convolution_flow
from graphconv.kernels.common.target import Target
from graphconv.problem.keywords import check_keywords, lists_options
from graphconv.problem.options import Allow, LayoutName, Shape, shown
from graphconv.problem.problem import Problem
from graphconv.scheduler.device.limits import RefusedKernelError
from graphconv.scheduler.device.native import environment_reader
from graphconv.scheduler.plan.tasks import DType
from graphconv.scheduler.run.memory.host_copy import HostArray
from graphconv.scheduler.threads.fairness import awaiting_planner
from graphconv.scheduler.threads.waiting import checkpoint, wait
from graphconv.selection.fallbacks import has_fallback, refuse_spills
from graphconv.selection.solution import Solution
from graphconv.tuning.records import generation

logger = logging.getLogger("graphconv")

Lowering: TypeAlias = Callable[[Target], PlanData]

SELECTION_OPTIONS = ("solver", "allow", "workspace_limit")

_dump_numbers = itertools.count()
read_disabled = environment_reader("GRAPHCONV_DISABLE")
read_config = environment_reader("GRAPHCONV_CONFIG")


class RankingOptions(TypedDict, total=False):
    allow: Allow
    workspace_limit: int | None
    runtime: Runtime | None


class PlanOptions(RankingOptions, total=False):
    solver: str | Solution | None


@overload
async def plan(problem: Problem, **options: Unpack[PlanOptions]) -> Plan[HostArray, Array]: ...
@overload
async def plan(
    problem: Graph, **options: Unpack[PlanOptions]
) -> Plan[dict[str, HostArray], dict[str, Array]]: ...
@lists_options()
async def plan(problem: Problem | Graph, **options: Unpack[PlanOptions]) -> Plan:
    """Choose a solver for `problem` and compile it, or do so for every operation of a graph.

    Equal requests for a problem share one plan. A graph is planned as it stands now.
    """
    check_keywords("plan", options, PlanOptions.__optional_keys__)
    if isinstance(problem, Graph):
        return await _graph_plan(problem, options)
    check_problem(problem)
    log_problem(problem)
    state = await current_runtime(options.get("runtime"))._ready()
    await checkpoint()
    return await problem_plan(state, problem, selection_of(options))


async def _graph_plan(graph: Graph, options: PlanOptions) -> Plan:
    flow = graph._flow()
    state = await current_runtime(options.get("runtime"), graph._context)._ready()
    await checkpoint()
    with awaiting_planner():
        return await wait(state.planner.submit(graph_plan, state, flow, selection_of(options)))


def graph_plan(state: RuntimeState, flow: Dataflow, selection: dict[str, Any]) -> Plan:
    """Blocks, so run it on a worker."""
    from graphconv.api.graphs.plans import (  # the passes are slow to import
        GraphPlan,
        graph_plan_data,
    )

    for operation in flow.operations:
        if isinstance(operation, Product):
            log_problem(operation.problem)
    return build_plan(state, partial(graph_plan_data, state, flow, selection), GraphPlan)


def check_problem(problem: object) -> None:
    if not isinstance(problem, Problem):
        raise ProblemError(f"problem is {shown(problem)}; pass a graphconv.Problem")


def log_problem(problem: Problem) -> None:
    if logger.isEnabledFor(logging.DEBUG):
        logger.debug("%s", problem.command)


def selection_of(options: Any) -> dict[str, Any]:
    """The options that decide which graph a problem gets."""
    return {name: options[name] for name in SELECTION_OPTIONS if name in options}


def selection_key(selection: dict[str, Any]) -> Hashable:
    spelled = spelling(tuple(selection.items())) if selection else None
    return spelled, read_disabled(), read_config(), generation()


async def problem_plan(state: RuntimeState, problem: Problem, selection: dict[str, Any]) -> Plan:
    def lower(target: Target) -> PlanData:
        title = (
            f"{problem.direction} {problem.input_shape} * {problem.weight_shape} {problem.dtype}"
        )
        data = small_plan_data(
            title, convolution_flow(problem), target, selection, problem.result[0]
        )
        solution = data.operations[0].solution
        return replace(data, title=f"{title}, by {solution.solver}", solution=solution)

    return await cached_plan(state, (problem, selection_key(selection)), lower)


async def bias_gradient_plan(
    state: RuntimeState, shape: Shape, dtype: DType, layout: LayoutName
) -> Plan:
    def lower(target: Target) -> PlanData:
        flow = bias_gradient_flow(shape, dtype, layout)
        return small_plan_data(f"backward_bias {shape} {dtype}", flow, target, {}, "db")

    return await cached_plan(state, ("backward_bias", shape, dtype, layout), lower)


def small_plan_data(
    title: str, flow: Dataflow, target: Target, selection: dict[str, Any], result: str | None = None
) -> PlanData:
    """Of a graph with no constants. With `result`, a call returns that output alone."""
    from graphconv.graph.lowering.lower import lower  # loaded with the device

    lowered, limit = lower(flow, target, **selection), selection.get("workspace_limit")
    operands = {value.name: (value.shape, value.dtype) for value in flow.inputs}
    return PlanData(
        title, lowered.tasks, operands, result, workspace_limit=limit, operations=lowered.operations
    )


async def cached_plan(state: RuntimeState, key: Hashable, lower: Lowering) -> Plan:
    """The plan kept under `key`. Callers that ask for a new one together share the work."""
    with awaiting_planner():
        made: Plan = await wait(state.plans.get(key, lambda: build_plan(state, lower)))
    return made


def build_plan(state: RuntimeState, lower: Lowering, kind: type[Plan] = Plan) -> Plan:
    """Blocks, so run it on `state.planner`."""

    def build(target: Target) -> Plan:
        data = lower(target)
        executable = state.engine.compile(data.tasks, data.workspace_limit)
        refuse_spills(target, data.tasks.nodes.values(), state.engine.programs.private_bytes)
        return kind(state, data, executable)

    made = state.with_fallback(build)
    if has_fallback(state.target, made._data.tasks.nodes.values()):
        made._replan = partial(_replanned, state, build)
    logger.debug("planned %s", made._data.title)
    if folder := os.environ.get("GRAPHCONV_DUMP_DIR"):
        _dump(made, Path(os.path.expanduser(folder)))
    return made


def _replanned(
    state: RuntimeState, build: Callable[[Target], Plan], refusal: RefusedKernelError
) -> Plan:
    def build_without(target: Target) -> Plan:
        made, refused = build(target), refusal.node
        launches = {(node.program, node.local_size) for node in made._data.tasks.nodes.values()}
        if (refused.program, refused.local_size) in launches:
            raise DeviceError(str(refusal)) from refusal.__cause__
        return made

    return state.with_fallback(build_without, refusal)


def _dump(made: Plan, folder: Path) -> None:
    words = "-".join(re.findall(r"\w+", made._data.title, re.ASCII))[:120]
    stem = f"{os.getpid()}-{next(_dump_numbers):04}-{words}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for suffix in (".json", ".html"):
            made.dump(folder / f"{stem}{suffix}")
    except (OSError, Error) as error:
        logger.warning("cannot dump a plan into GRAPHCONV_DUMP_DIR: %s", error)
