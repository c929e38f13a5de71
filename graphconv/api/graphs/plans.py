"""Plans a graph: lowers it, and makes those of its derived constants that the runtime lacks."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from graphconv.api.debugging.declared import declared_steps
from graphconv.api.debugging.report import DebugReport, Entry, entries_of
from graphconv.api.graphs.kernel_checks import check_user_kernels
from graphconv.api.plans import Plan, PlanData
from graphconv.api.state import RuntimeState
from graphconv.errors import ProblemError
from graphconv.graph.dataflow import Dataflow
from graphconv.graph.lowering.constants import Setup, with_constants
from graphconv.graph.lowering.lower import lower
from graphconv.graph.operations.headers import with_header_digests
from graphconv.graph.tensor import GraphTensor
from graphconv.kernels.common.strided import Strided
from graphconv.kernels.common.target import Target
from graphconv.scheduler.plan.tasks import DeviceData, Role, TaskGraph
from graphconv.scheduler.run.inspection import DebugWork
from graphconv.scheduler.run.memory.host_copy import HostArray
from graphconv.scheduler.threads.waiting import run_blocking, wait

_VALUE_SUFFIX = ".value"
"""In a debug report, ends the name of a result whose own name an output has taken."""
_setups: WeakValueDictionary[Hashable, Setup] = WeakValueDictionary()
"""By their recipes. Each object that a plan keeps makes Python's full collections longer."""


@dataclass(frozen=True, kw_only=True)
class GraphPlanData(PlanData):
    flow: Dataflow
    selection: Mapping[str, Any]
    views: Mapping[GraphTensor, Strided]
    """Of the named results that a run computes."""
    setup: Setup


class GraphPlan(Plan):
    _data: GraphPlanData

    async def debug(self, /, *operands: Any, **named: Any) -> DebugReport:
        """As for any plan. The report also has each constant and result as it was declared."""
        inputs, flow = self._accept(operands, named), self._data.flow
        work = DebugWork(self._executable, await self._derived_afresh())
        await self._run_as(work, self._inputs, inputs)
        known = {value: work.tensors[name] for name, value in flow.outputs.items()}
        for value, snapshot in flow.constants.items():
            known[value] = np.frombuffer(snapshot.data, value.dtype).reshape(value.shape)
        results = (value for operation in flow.operations for value in operation.outputs)
        declared = {v.name: v for v in (*flow.constants, *results) if v in flow.named}
        for value in declared.values():
            view = self._data.views.get(value)
            if view and view.tensor.name in work.tensors:
                known.setdefault(value, _seen(work.tensors[view.tensor.name], value, view))
        if missing := [value for value in declared.values() if value not in known]:
            exposed = await (await self._exposing(missing))._stepped(operands, named)
            known |= {value: exposed.tensors[_label(value)] for value in missing}

        schedule, names = self._executable.schedule, {value: value.name for value in flow.inputs}
        own, steps = entries_of(schedule, work.tensors), declared_steps(flow, schedule)
        entries = {}
        for name, value in declared.items():
            names[value] = name + _VALUE_SUFFIX * (flow.outputs.get(name, value) is not value)
            role = Role.CONSTANT.value if value in flow.fixed else "result"
            entry = Entry(known[value], role, steps.get(value))
            entries[names[value]] = own[name] if flow.outputs.get(name) is value else entry
        entries |= {name: entry for name, entry in own.items() if name not in entries}
        aliases = {
            k: names[v] for k, v in flow.aliases.items() if v in names and k not in flow.outputs
        }
        return DebugReport(self._data.title, schedule, entries, work.culprit, aliases)

    async def _derived_afresh(self) -> dict[str, HostArray]:
        """The device's own copies of derived constants have stale bytes where no node wrote."""
        state, setup = self._state, self._data.setup

        def build() -> list[Plan]:
            return [_setup_plan(state, tasks) for tasks in setup.graphs(setup.recipes)]

        arrays: dict[str, HostArray] = {}
        for plan in await wait(state.planner.submit(build)):
            tensors = (await plan._stepped((), {})).tensors
            arrays |= {name: tensors[name] for name in plan._results}
        return arrays

    async def _exposing(self, values: list[GraphTensor]) -> Plan:
        """A plan whose outputs are `values`, which this one fuses away or computes beforehand."""
        state, data = self._state, self._data
        flow = replace(data.flow, outputs={_label(value): value for value in values})
        selection = {**data.selection, "workspace_limit": None}

        def build(target: Target) -> Plan:
            exposed = graph_plan_data(state, flow, selection, target)
            return Plan(state, exposed, state.engine.compile(exposed.tasks))

        return await wait(state.planner.submit(state.with_fallback, build))


def _label(value: GraphTensor) -> str:
    return f"\0{value.name}"  # which no input can be called


def _seen(stored: HostArray, value: GraphTensor, view: Strided) -> HostArray:
    if not value.size:
        return np.empty(value.shape, value.dtype)
    size = value.dtype.itemsize
    strides = [stride * size for stride in view.strides]
    cells = stored.reshape(-1).view(np.uint8)
    return np.ndarray(value.shape, value.dtype, cells, view.offset * size, strides).copy()


def graph_plan_data(
    state: RuntimeState, flow: Dataflow, selection: Mapping[str, Any], target: Target
) -> GraphPlanData:
    """`selection` holds the keywords of `lower`. Blocks."""
    if not flow.outputs:
        raise ProblemError("the graph has no outputs; name one with graph.output(name, tensor)")
    flow, engine = with_header_digests(flow.without_unused()), state.engine
    tasks, setup, operations, views = lower(flow, target, **selection)
    for tensor in tasks.tensors.values():
        engine.check_allocation(f"{tensor.name} of shape {tensor.shape}", tensor.nbytes)
    programs = dict.fromkeys(node.program for node in tasks.nodes.values())
    builds = {program: engine.programs.get(program) for program in programs}
    # Another back end may want other constants, so this must be known before they are made.
    for node in tasks.nodes.values():
        if node.program.ptx_target:
            engine.programs.checked(node, builds[node.program])
    check_user_kernels(flow, engine)
    state.snapshots.update((snapshot.number, snapshot) for snapshot in flow.constants.values())
    unnamed = f"graph of {len(flow.operations)} operations, to {', '.join(flow.outputs)[:200]}"
    return GraphPlanData(
        flow.name or unnamed,
        with_constants(tasks, _derived_constants(state, setup)),
        {value.name: (value.shape, value.dtype) for value in flow.inputs},
        workspace_limit=selection.get("workspace_limit"),
        needs_alignment=not all(operation.is_pure for operation in flow.operations),
        operations=operations,
        flow=flow,
        selection=selection,
        views={v: views[v] for v in flow.named if v in views and v not in flow.fixed},
        setup=_setups.setdefault(tuple(setup.recipes.items()), setup),
    )


def _derived_constants(state: RuntimeState, setup: Setup) -> dict[str, DeviceData]:
    """They are made on the device and stay there, for any plan that asks while one holds them."""
    recipes, engine = setup.recipes, state.engine
    held = {name: data for name, recipe in recipes.items() if (data := state.derived.get(recipe))}
    for tasks in setup.graphs([name for name in recipes if name not in held]):
        plan = _setup_plan(state, tasks)
        for name, array in run_blocking(plan._dispatch([], None, on_device=True)).items():
            held[name] = state.derived.setdefault(recipes[name], engine.keep_constant(array))
    return held


def _setup_plan(state: RuntimeState, tasks: TaskGraph) -> Plan:
    return Plan(state, PlanData("constants of a graph", tasks, {}), state.engine.compile(tasks))
