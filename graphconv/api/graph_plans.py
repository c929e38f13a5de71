"""Lowers a graph, and runs the part of it that depends on constants alone."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphconv.api.kernel_signatures import check_signature, signature_of
from graphconv.api.plans import Plan, Recipe
from graphconv.api.state import RuntimeState
from graphconv.errors import ProblemError
from graphconv.graph.dataflow import TWIN_SUFFIX, VALUE_SUFFIX, Dataflow, GraphTensor, UserKernel
from graphconv.graph.headers import with_header_digests
from graphconv.graph.lowering import Passes, lower
from graphconv.graph.passes import drop_unused
from graphconv.graph.task_passes import with_constants
from graphconv.kernels.common.target import Target
from graphconv.scheduler.device.programs import RetargetError
from graphconv.scheduler.plan.tasks import TaskGraph
from graphconv.scheduler.run.inspection import DebugReport
from graphconv.scheduler.threads.waiting import wait

_AS_WRITTEN = Passes(fuse=False, transposes=False, constants=False)


@dataclass(frozen=True, kw_only=True)
class GraphRecipe(Recipe):
    flow: Dataflow
    selection: Mapping[str, Any]


class GraphPlan(Plan):
    _recipe: GraphRecipe

    async def debug(self, /, *operands: Any, **named: Any) -> DebugReport:
        """As for any plan. The report also has each operation's result as it was declared."""
        report = await super().debug(*operands, **named)
        tensors = {
            name.removesuffix(TWIN_SUFFIX): np.moveaxis(array, -1, 1)
            for name, array in report.tensors.items()
            if name.endswith(TWIN_SUFFIX) and array.ndim > 2
        } | dict(report.tensors)
        flow = drop_unused(self._recipe.flow)

        def label(value: GraphTensor) -> str:
            is_taken = flow.outputs.get(value.name, value) is not value
            return value.name + VALUE_SUFFIX if is_taken else value.name

        for name, value in flow.outputs.items():
            tensors.setdefault(label(value), tensors[name])
        if missing := [name for name in map(label, flow.writers()) if name not in tensors]:
            unfused = await (await self._as_written()).debug(*operands, **named)
            tensors |= {name: unfused.tensors[name] for name in missing if name in unfused.tensors}
        return replace(report, tensors=tensors)

    async def _as_written(self) -> Plan:
        """A plan that keeps the values that this one fuses away or computes beforehand."""
        state = self._state
        selection = {**self._recipe.selection, "workspace_limit": None, "passes": _AS_WRITTEN}
        recipe = await _lowered(state, self._recipe.flow, selection)
        executable = await wait(state.planner.submit(state.engine.compile, recipe.tasks))
        return Plan(state, recipe, executable)


async def graph_recipe(state: RuntimeState, flow: Dataflow, selection: Mapping[str, Any]) -> Recipe:
    """`selection` holds the keywords of `lower`."""
    if not flow.outputs:
        raise ProblemError("the graph has no outputs; name one with graph.output(name, tensor)")
    if any(isinstance(op, UserKernel) for op in flow.operations):
        flow = await wait(state.planner.submit(with_header_digests, flow))
    return await _lowered(state, flow, selection)


async def _lowered(state: RuntimeState, flow: Dataflow, selection: Mapping[str, Any]) -> Recipe:
    engine = state.engine

    def begin(target: Target) -> tuple[list[Plan], TaskGraph]:
        setups, tasks = lower(flow, target, **selection)
        for tensor in tasks.tensors.values():
            engine.check_allocation(f"{tensor.name} of shape {tensor.shape}", tensor.nbytes)
        programs = dict.fromkeys(node.program for node in tasks.nodes.values())
        builds = {program: engine.programs.get(program) for program in programs}
        recipes = (Recipe("constants of a graph", setup, {}) for setup in setups)
        plans = [Plan(state, recipe, engine.compile(recipe.tasks)) for recipe in recipes]
        # Another back end may want other constants, so this must be known before they are made.
        for program, build in builds.items():
            if program.ptx_target and (error := build.exception()):
                raise RetargetError(str(error)) from error
        kernels = (op for op in reversed(flow.operations) if isinstance(op, UserKernel))
        used = (kernel for kernel in kernels if kernel.name in tasks.nodes)
        for kernel in {(k.program, k.function, signature_of(k)): k for k in used}.values():
            if not builds[kernel.program].exception():
                check_signature(kernel, builds[kernel.program].result())
        return plans, tasks

    def finish(tasks: TaskGraph) -> Recipe:
        return GraphRecipe(
            f"graph of {len(flow.operations)} operations, to {', '.join(flow.outputs)[:200]}",
            with_constants(tasks, constants),
            {value.name: (value.shape, value.dtype) for value in flow.inputs},
            workspace_limit=selection.get("workspace_limit"),
            needs_alignment=any(isinstance(op, UserKernel) for op in flow.operations),
            flow=flow,
            selection=selection,
        )

    def keep(arrays: Mapping[str, Any]) -> None:
        constants.update((name, array.tobytes()) for name, array in arrays.items())

    constants: dict[str, bytes] = {}
    setups, tasks = await wait(state.planner.submit(state.with_fallback, begin))
    while setups:
        arrays = await setups.pop()()
        await wait(state.planner.submit(keep, arrays))
    return await wait(state.planner.submit(finish, tasks))
