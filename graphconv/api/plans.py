"""A compiled task graph, called with arrays."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from pyopencl.array import Array

from graphconv.api.arrays import as_array, as_out, check_tensor, common_context
from graphconv.api.environment import is_checking
from graphconv.api.operands import input_port, output_port
from graphconv.api.overlap import check_no_overlap
from graphconv.api.profiling import Record, active_profiles, add_record
from graphconv.api.runtime import check_context
from graphconv.api.state import RuntimeState
from graphconv.errors import ProblemError
from graphconv.graph.planned import PlannedOperation
from graphconv.problem.options import Shape, shown
from graphconv.scheduler.plan.schedule import Buffer
from graphconv.scheduler.plan.tasks import DType, Role, TaskGraph
from graphconv.scheduler.run.executable import Executable
from graphconv.scheduler.run.inspection import CheckedWork, DebugReport, DebugWork
from graphconv.scheduler.run.run import Run
from graphconv.scheduler.run.transfers import AnyArray, Port
from graphconv.scheduler.run.work import GraphWork, Work
from graphconv.scheduler.threads.waiting import checkpoint
from graphconv.selection.solution import Solution

if TYPE_CHECKING:
    import networkx as nx

Arrays: TypeAlias = Mapping[str, AnyArray]
Signature: TypeAlias = Mapping[str, tuple[Shape, DType]]


@dataclass(frozen=True)
class Recipe:
    """A task graph, and how callers see it."""

    title: str
    tasks: TaskGraph
    operands: Signature
    """What a call passes, in order. The graph need not use them all."""
    result: str | None = None
    """The one output that a call returns. With None, it returns them all by name."""
    solution: Solution | None = None
    workspace_limit: int | None = None
    needs_alignment: bool = False
    """Whether a kernel may count on more than its elements' alignment, as a user's may."""
    operations: tuple[PlannedOperation, ...] = ()


class PlanDescription:
    """What a plan can say about itself without running. The dumps are slow to import."""

    def __init__(self, recipe: Recipe, executable: Executable) -> None:
        self._recipe = recipe
        self._executable = executable

    @property
    def solver(self) -> str | None:
        """The solver's name, or None for a graph of several operations."""
        return None if self._recipe.solution is None else self._recipe.solution.solver

    @property
    def operations(self) -> tuple[PlannedOperation, ...]:
        """The convolutions and products, each with `.name`, `.problem`, `.solver`, `.measured`."""
        return self._recipe.operations

    @property
    def workspace_bytes(self) -> int:
        return self._executable.schedule.workspace_bytes

    @property
    def graph(self) -> "nx.DiGraph[str]":
        """The nodes and their dependencies, frozen."""
        return self._executable.schedule.graph

    @property
    def buffers(self) -> Mapping[str, Buffer]:
        """Each temporary's `.offset` and `.size` in the workspace, and its `.users`."""
        return self._executable.schedule.buffers

    def dump(self, path: str | os.PathLike[str]) -> None:
        """Write the graph in the format of the suffix: .json, .dot, .txt, .svg or .html."""
        from graphconv.scheduler.dumps import dump_schedule

        dump_schedule(self._executable.schedule, path, title=self._recipe.title)

    def __str__(self) -> str:
        from graphconv.scheduler.dumps import schedule_text

        return schedule_text(self._executable.schedule, self._recipe.title)

    def __repr__(self) -> str:
        return f"<graphconv.{type(self).__name__}: {self._recipe.title}>"

    def _repr_html_(self) -> str:
        from graphconv.scheduler.dumps import schedule_html

        return schedule_html(self._executable.schedule, self._recipe.title)


class Plan(PlanDescription):
    """Compiled for fixed shapes. Await it with the operands, as often and as widely as you like."""

    def __init__(self, state: RuntimeState, recipe: Recipe, executable: Executable) -> None:
        super().__init__(recipe, executable)
        self._state = state
        tensors = recipe.tasks.tensors
        self._inputs = [tensor for tensor in tensors.values() if tensor.role is Role.INPUT]
        self._outputs = [tensor for tensor in tensors.values() if tensor.role is Role.OUTPUT]
        self._results: Signature = {t.name: (t.shape, t.dtype) for t in self._outputs}

    async def __call__(self, /, *operands: Any, out: Any = None, **named: Any) -> Any:
        """Run on the operands, given in order or by name. `out` is filled and returned."""
        inputs, given, outs = await self._accept(operands, named, out)
        results = await self._run(inputs, outs) | given
        return results if self._recipe.result is None else results[self._recipe.result]

    async def debug(self, /, *operands: Any, **named: Any) -> DebugReport:
        """Run one node at a time, keeping every tensor, and find where a NaN or infinity arose."""
        inputs, _, _ = await self._accept(operands, named, None)
        work = DebugWork(self._executable)
        ports = await self._input_ports(inputs)
        await Run(self._state.engine, work, ports, [], profiled=False).result()
        return work.report

    async def _accept(
        self, operands: Sequence[Any], named: Mapping[str, Any], out: Any
    ) -> tuple[Arrays, dict[str, Any], Arrays]:
        """Check a call. Returns the inputs, and each `out` both as given and as an array."""
        self._state.check_usable()
        signature = self._recipe.operands
        values = dict(zip(signature, operands, strict=False)) | dict(named)
        if len(operands) + len(named) != len(signature) or values.keys() != signature.keys():
            faults = [f"{name} is missing" for name in signature if name not in values]
            faults += [f"{name} is not one of them" for name in named if name not in signature]
            got = "; ".join(faults) or "got " + ", ".join([f"{len(operands)} in order", *named])
            raise ProblemError(f"this plan takes the operands ({', '.join(signature)}); {got}")
        inputs = {name: as_array(name, values[name]) for name in signature}
        given = self._given_outs(out)
        outs = check_arrays(inputs, signature, given, self._results)
        check_context(self._state, common_context([*inputs.items(), *outs.items()]))
        await checkpoint()
        return inputs, given, outs

    def _given_outs(self, out: Any) -> dict[str, Any]:
        if out is None:
            return {}
        if self._recipe.result is not None:
            return {self._recipe.result: out}
        if not isinstance(out, Mapping) or not out.keys() <= self._results.keys():
            found = shown(list(out)) if isinstance(out, Mapping) else f"a {type(out).__name__}"
            raise ProblemError(
                f"out is {found}; pass a dict with arrays for any of {list(self._results)}"
            )
        return {name: array for name, array in out.items() if array is not None}

    async def _run(self, inputs: Arrays, outs: Arrays) -> dict[str, Any]:
        """Run on arrays that have been checked."""
        engine = self._state.engine
        executable = self._executable
        work = CheckedWork(engine, executable) if is_checking() else GraphWork(executable)
        profiles = active_profiles()
        run = await self._prepare_run(work, inputs, outs, profiled=bool(profiles))
        results, timings = await run.result()
        if profiles:
            add_record(profiles, Record(self._recipe.title, self, engine.device, timings))
        return dict(zip(self._results, results, strict=True))

    async def _prepare_run(self, work: Work, inputs: Arrays, outs: Arrays, profiled: bool) -> Run:
        state, queue = self._state, None
        for array in inputs.values():
            if isinstance(array, Array):
                queue = array.queue or state.engine.array_queue
                if array.queue is not None:
                    break
        sources = await self._input_ports(inputs)
        targets = [await output_port(state, t, outs.get(t.name), queue) for t in self._outputs]
        return Run(state.engine, work, sources, targets, profiled=profiled)

    async def _input_ports(self, inputs: Arrays) -> list[Port]:
        borrow = not self._recipe.needs_alignment
        return [await input_port(self._state, t, inputs[t.name], borrow) for t in self._inputs]


def check_arrays(
    inputs: Arrays, operands: Signature, given_outs: Mapping[str, Any], results: Signature
) -> Arrays:
    """Check every shape and type. Returns the arrays to fill."""
    for name, (shape, dtype) in operands.items():
        check_tensor(name, inputs[name], shape, dtype)
    if not given_outs:
        return {}
    outs = {
        name: as_out("out" if len(results) == 1 else f"out[{name}]", value, *results[name])
        for name, value in given_outs.items()
    }
    check_no_overlap(outs, inputs)
    return outs
