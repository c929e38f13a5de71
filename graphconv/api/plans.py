"""A compiled task graph, called with arrays."""

import os
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, overload

import numpy as np
from pyopencl.array import Array
from typing_extensions import TypeVar

from graphconv.api.arrays import ArrayLike, HostLike, as_array, as_out, check_tensor
from graphconv.api.debugging.report import DebugReport, entries_of
from graphconv.api.overlap import check_no_overlap
from graphconv.api.recording import recorders
from graphconv.api.running import complete
from graphconv.api.state import RuntimeState
from graphconv.errors import ProblemError
from graphconv.graph.planned import PlannedOperation
from graphconv.kernels.common.source import program
from graphconv.problem.options import Shape, shown
from graphconv.scheduler.device.limits import RefusedKernelError
from graphconv.scheduler.device.native import environment_reader
from graphconv.scheduler.plan.schedule import Buffer
from graphconv.scheduler.plan.tasks import DType, Node, Role, TaskGraph
from graphconv.scheduler.run.binding import Binding
from graphconv.scheduler.run.executable import Executable
from graphconv.scheduler.run.inspection import CheckedWork, DebugWork
from graphconv.scheduler.run.memory.results import Operand, WatchedArray
from graphconv.scheduler.run.replay import Replay
from graphconv.scheduler.run.run import Run
from graphconv.scheduler.run.timing import TimedWork
from graphconv.scheduler.run.transfers import AnyArray
from graphconv.scheduler.run.work import Work
from graphconv.scheduler.threads.waiting import wait
from graphconv.selection.solution import Solution

if TYPE_CHECKING:
    import networkx as nx

Arrays: TypeAlias = Mapping[str, AnyArray]
Signature: TypeAlias = Mapping[str, tuple[Shape, DType]]
# What a plan returns for host arrays, and for device arrays.
HostResult = TypeVar("HostResult", covariant=True, default=Any)
DeviceResult = TypeVar("DeviceResult", covariant=True, default=Any)

_PLAIN_ARRAYS = (WatchedArray, Array, np.ndarray)
_read_check = environment_reader("GRAPHCONV_CHECK")


@dataclass(frozen=True)
class PlanData:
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

    _public_name = "graphconv.Plan"

    def __init__(self, data: PlanData, executable: Executable) -> None:
        self._data = data
        self._executable = executable

    @property
    def solver(self) -> str | None:
        """The solver's name, or None for a graph of several operations."""
        return None if self._data.solution is None else self._data.solution.solver

    @property
    def operations(self) -> tuple[PlannedOperation, ...]:
        """The convolutions and products, each with `.name`, `.problem`, `.solver`, `.measured`."""
        return self._data.operations

    @property
    def workspace_bytes(self) -> int:
        """The size of the one allocation that holds its temporaries."""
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

        dump_schedule(self._executable.schedule, path, title=self._data.title)

    def __str__(self) -> str:
        from graphconv.scheduler.dumps import schedule_text

        return schedule_text(self._executable.schedule, self._data.title)

    def __repr__(self) -> str:
        return f"<{self._public_name}: {self._data.title}>"

    def _repr_html_(self) -> str:
        from graphconv.scheduler.dumps import schedule_html

        return schedule_html(self._executable.schedule, self._data.title)


class Plan(PlanDescription, Generic[HostResult, DeviceResult]):
    """Compiled for fixed shapes. Await it with the operands, as often and as widely as you like."""

    _replan: "Callable[[RefusedKernelError], Plan] | None" = None
    """Until the driver has launched its kernels once: makes a plan without the one it refused."""

    def __init__(self, state: RuntimeState, data: PlanData, executable: Executable) -> None:
        super().__init__(data, executable)
        self._state = state
        self._binding = Binding(executable)
        is_shared = state.engine.driver.shares_host_memory
        # A GPU's kernels load whole vectors, also where they are forced on a CPU.
        is_forced = state.target.backend not in (None, "cpu")
        any_buffer = not (is_shared and (data.needs_alignment or is_forced))
        tensors = data.tasks.tensors
        self._inputs = [
            Operand(name, *typed, is_used=name in tensors, takes_any_buffer=any_buffer)
            for name, typed in data.operands.items()
        ]
        self._results: Signature = {
            name: (t.shape, t.dtype) for name, t in tensors.items() if t.role is Role.OUTPUT
        }
        self._operands = self._inputs + [
            Operand(name, *typed, is_output=True, takes_any_buffer=any_buffer)
            for name, typed in self._results.items()
        ]
        self._replay, self._replay_into = (
            Replay(state.engine, self._binding, self._operands, fills) for fills in (False, True)
        )

    @overload
    async def __call__(
        self, /, *operands: HostLike, out: None = None, **named: HostLike
    ) -> HostResult: ...
    @overload
    async def __call__(
        self, /, *operands: Array, out: None = None, **named: Array
    ) -> DeviceResult: ...
    @overload
    async def __call__(
        self, /, *operands: ArrayLike, out: Any = None, **named: ArrayLike
    ) -> Any: ...
    async def __call__(self, /, *operands: Any, out: Any = None, **named: Any) -> Any:
        """Run on the operands, given in order or by name. `out` is filled and returned."""
        inputs = self._accept(operands, named)
        if out is None and self._data.result is not None:
            return await self._run(inputs, sole_result=self._data.result)
        given = {} if out is None else self._given_outs(out)
        results = await self._run(inputs, self._checked_outs(inputs, given) if given else None)
        if self._data.result is not None:
            return out
        return {name: given[name] if name in given else results[name] for name in self._results}

    async def debug(self, /, *operands: Any, **named: Any) -> DebugReport:
        """Run one node at a time, keeping every tensor, and find where a NaN or infinity arose."""
        work, schedule = await self._stepped(operands, named), self._executable.schedule
        entries = entries_of(schedule, work.tensors)
        return DebugReport(self._data.title, schedule, entries, work.culprit)

    async def time(self, /, *operands: Any, repeats: int = 10, **named: Any) -> float:
        """The kernels' time in milliseconds: the mean of `repeats` runs, back to back on one queue.

        Neither copies nor the host's cost of a launch are counted.
        """
        if isinstance(repeats, bool) or not isinstance(repeats, int | np.integer) or repeats < 1:
            raise ProblemError(f"repeats is {shown(repeats)}; use an integer from 1")
        inputs, state = self._accept(operands, named), self._state
        delay = None
        if state.engine.driver.costly_events:
            delay = await wait(state.plans.get("delay", lambda: state.engine.compile(_delay())))
        work = TimedWork(self._executable, int(repeats), delay)
        await self._run_as(work, self._operands, inputs + [None] * len(self._results))
        return work.elapsed_ms

    def _run(
        self, inputs: list[Any], outs: Arrays | None = None, sole_result: str | None = None
    ) -> Coroutine[Any, Any, Any]:
        """Run on arrays that have been checked. Gives the new results by name, or the sole one."""
        arrays, replay = inputs, self._replay
        if outs:
            arrays, replay = [*inputs, *map(outs.get, self._results)], self._replay_into
        is_plain = replay.is_possible and not (_read_check() or recorders.get() or self._replan)
        if is_plain and type(arrays[0]) is not np.ndarray:
            return replay.call(arrays, sole_result, self._dispatch)
        return self._dispatch(arrays, sole_result)

    def _dispatch(
        self,
        arrays: list[Any],
        sole_result: str | None,
        on_device: bool | None = None,
        meanwhile: Callable[[], None] | None = None,
    ) -> Coroutine[Any, Any, Any]:
        dispatch = self._first_dispatch if self._replan else self._dispatch_as_planned
        return dispatch(arrays, sole_result, on_device, meanwhile)

    async def _first_dispatch(
        self, arrays: list[Any], sole_result: str | None, on_device: bool | None, meanwhile: Any
    ) -> Any:
        """If the driver refuses a launch, this plan turns into one that does without it."""
        while True:
            binding, replan = self._binding, self._replan
            try:
                results = await self._dispatch_as_planned(arrays, sole_result, on_device, meanwhile)
            except RefusedKernelError as error:
                if replan is None:
                    raise
                other = await wait(self._state.planner.submit(replan, error))
                if self._binding is binding:
                    vars(self).update(vars(other))
            else:
                self._replan = None
                return results

    def _dispatch_as_planned(
        self, arrays: list[Any], sole_result: str | None, on_device: bool | None, meanwhile: Any
    ) -> Coroutine[Any, Any, Any]:
        state, operands = self._state, self._operands
        is_checked = os.fsdecode(_read_check() or "0") != "0"
        work = CheckedWork(state.engine, self._executable) if is_checked else self._binding
        run = Run(state.engine, work)
        run.sole_result, run.meanwhile = sole_result, meanwhile
        arrays = arrays + [None] * (len(operands) - len(arrays))
        record_as = self._data.title, self
        return complete(state, run, operands, arrays, on_device=on_device, record_as=record_as)

    async def _stepped(self, operands: Sequence[Any], named: Mapping[str, Any]) -> DebugWork:
        work = DebugWork(self._executable)
        await self._run_as(work, self._inputs, self._accept(operands, named))
        return work

    def _run_as(
        self, work: Work, operands: Sequence[Operand], arrays: list[Any]
    ) -> Coroutine[Any, Any, Any]:
        """With other work in place of the binding, outside any stream or profile."""
        run = Run(self._state.engine, work)
        return complete(self._state, run, operands, arrays, on_device=True, record_as=None)

    def _accept(self, operands: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        """Check a call's inputs, and put them in order."""
        self._state.check_usable()
        inputs, expected = list(operands), self._inputs
        if named:
            inputs += [named[o.name] for o in expected[len(operands) :] if o.name in named]
        if len(inputs) != len(expected) or len(inputs) != len(operands) + len(named):
            names = self._data.operands
            faults = [f"{n} is missing" for n in list(names)[len(operands) :] if n not in named]
            faults += [f"{name} is not one of them" for name in named if name not in names]
            got = "; ".join(faults) or "got " + ", ".join([f"{len(operands)} in order", *named])
            raise ProblemError(f"this plan takes the operands ({', '.join(names)}); {got}")
        for index, operand in enumerate(expected):
            array = inputs[index]
            is_plain = type(array) in _PLAIN_ARRAYS
            if not (is_plain and array.shape == operand.shape and array.dtype == operand.dtype):
                inputs[index] = array = as_array(operand.name, array)
                check_tensor(operand.name, array, operand.shape, operand.dtype)
        return inputs

    def _checked_outs(self, inputs: Sequence[Any], given: Mapping[str, Any]) -> Arrays:
        names = self._data.operands
        arrays = {name: as_array(name, array) for name, array in zip(names, inputs, strict=True)}
        return check_arrays(arrays, {}, given, self._results)

    def _given_outs(self, out: Any) -> dict[str, Any]:
        if out is None:
            return {}
        if self._data.result is not None:
            return {self._data.result: out}
        if not isinstance(out, Mapping) or not out.keys() <= self._results.keys():
            found = shown(list(out)) if isinstance(out, Mapping) else f"a {type(out).__name__}"
            raise ProblemError(
                f"out is {found}; pass a dict with arrays for any of {list(self._results)}"
            )
        return {name: array for name, array in out.items() if array is not None}


def _delay() -> TaskGraph:
    tasks, arguments = TaskGraph(), (None, np.uint32(1), np.uint32(0))
    tasks.add(Node("delay", "delay", program("check/delay.cl"), "delay", arguments, (1,), (1,)))
    return tasks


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
