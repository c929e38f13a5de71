"""Checks and times the candidates for one problem. Everything here blocks."""

import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from graphconv.api.plans import Plan, PlanData
from graphconv.api.state import RuntimeState
from graphconv.errors import DeviceError
from graphconv.graph.lowering.constants import hoist_constants, with_constants
from graphconv.graph.lowering.packing import PackingBuilder
from graphconv.graph.lowering.sharing import graph_of, rebound
from graphconv.kernels.check.low_rank import emit_comparison, emit_low_rank
from graphconv.kernels.common.dtypes import INT32
from graphconv.scheduler.device.programs import RetargetError
from graphconv.scheduler.plan.tasks import Access, Role, TaskGraph, Tensor
from graphconv.scheduler.run.inspection import PoisonedWork
from graphconv.scheduler.threads.waiting import run_blocking
from graphconv.scheduler.threads.workers import is_exiting
from graphconv.selection.candidates import Choice
from graphconv.selection.request import Request
from graphconv.solvers.slicing import emit_sliced
from graphconv.tuning.probe import Probe, make_probe
from graphconv.tuning.search import CannotRunError

logger = logging.getLogger("graphconv")

ROUNDS = 2
ROUND_MS = 3.0
"""Long enough to hide the host's one wake-up."""
_HEARTBEAT_S = 0.25
_MOST_LAUNCHES = 200
"""In one round, since enqueueing takes longer than the shortest kernels do."""


class Trial:
    """The operands are made on the device, when first needed, and stay there."""

    def __init__(
        self, state: RuntimeState, request: Request, heartbeat: Callable[[], None] = lambda: None
    ) -> None:
        self._state = state
        self._heartbeat = heartbeat
        """Called while compiles are awaited. It may raise to end the wait."""
        self._request = request
        self._judges: dict[float, Plan] = {}
        self._entrants: dict[Hashable, tuple[Plan, list[float]] | None] = {}
        """Each graph's plan and times, or None if its result was wrong."""
        for tensor in request.tensors.values():
            state.engine.check_allocation(f"{tensor.name} of shape {tensor.shape}", tensor.nbytes)

    def compile(self, choices: Sequence[Choice]) -> None:
        programs = {n.program for choice in choices for n in self._tasks(choice).nodes.values()}
        builds = [self._state.engine.programs.get(program) for program in programs]
        for build in builds:
            while not build.wait(_HEARTBEAT_S):
                self._heartbeat()

    def measure(self, choice: Choice, hopeless_ms: float, passes: int = 1) -> float | None:
        """Solvers that emit the same graph share its timings."""
        launches = _launches(self._tasks(choice))
        try:
            if launches not in self._entrants:
                plan = self.plan(choice)
                self._entrants[launches] = (plan, []) if self._is_right(choice, plan) else None
            if entrant := self._entrants[launches]:
                plan, times = entrant
                if len(times) < passes:
                    times.append(self._time_ms(plan, hopeless_ms))
                return min(times)
        except RetargetError:
            raise
        except DeviceError as error:
            self._state.check_usable()
            if is_exiting():
                raise
            logger.warning("find leaves out %s: %s", self._describe(choice), error)
            raise CannotRunError(str(error)) from error
        logger.warning("find leaves out %s: its result is wrong", self._describe(choice))
        return None

    def plan(self, choice: Choice) -> Plan:
        tasks = self._tasks(choice)
        if self._request.constant_filter:
            tasks = self._with_constant_filter(tasks)
        return self._plan(tasks, choice.solver.name, self._request.workspace_limit)

    def _tasks(self, choice: Choice) -> TaskGraph:
        request = self._request
        if not request.constant_filter:
            return choice.tasks
        tasks = TaskGraph()
        tasks.tensors.update(request.tensors)
        builder = PackingBuilder(tasks, request.target, choice.config, weights=self._filter)
        emit_sliced(builder, choice.solver, request.conv)
        return tasks

    def _with_constant_filter(self, tasks: TaskGraph) -> TaskGraph:
        """What a graph's plan runs: the nodes that read only the filter have run already."""
        constant = {self._filter.name: self._constant_filter}
        nodes = [rebound(node, constant) for node in tasks.nodes.values()]
        tensors = (tasks.tensors | constant).values()
        setup, rest = hoist_constants(graph_of(nodes, tensors), {self._filter.name: 0}, ())
        derived = {
            name: self._state.engine.keep_constant(array)
            for graph in setup.graphs(setup.recipes)
            for name, array in self._results(graph, "constants").items()
        }
        return with_constants(rest, derived)

    @property
    def _filter(self) -> Tensor:
        return self._request.tensors[list(self._request.problem.operands)[1]]

    @cached_property
    def _constant_filter(self) -> Tensor:
        data = self._state.engine.keep_constant(self.operands.pop(self._filter.name))
        return replace(self._filter, role=Role.CONSTANT, data=data)

    def _results(self, tasks: TaskGraph, title: str) -> dict[str, Any]:
        """Of a graph with no inputs, on the device."""
        return dict(
            run_blocking(self._plan(tasks, title, None)._dispatch([], None, on_device=True))
        )

    def _is_right(self, choice: Choice, plan: Plan) -> bool:
        """Run `plan` once, and compare every cell of its result."""
        arrays = [self.operands[name] for name in plan._data.operands] + [None]
        results = run_blocking(plan._run_as(PoisonedWork(plan._executable), plan._operands, arrays))
        slack = self._probe.slack(choice.solver.error_bound, "tf32" in self._request.allow)
        if slack not in self._judges:
            self._judges[slack] = self._judge(slack)
        differs = np.ones(1, INT32)
        run_blocking(self._judges[slack](**results, out={"differs": differs}))
        return not differs[0]

    def _time_ms(self, plan: Plan, hopeless_ms: float) -> float:
        """The best of a few rounds, for a plan that `_is_right` has run."""

        operands = [self.operands[name] for name in plan._data.operands]

        def timed(repeats: int) -> float:
            return run_blocking(plan.time(*operands, repeats=repeats))

        best_ms = timed(1)
        most = _MOST_LAUNCHES // max(len(plan._binding.launches), 1)
        for done in range(ROUNDS):
            # A single short run is mostly overhead, so it cannot show that a candidate is slow.
            if best_ms > hopeless_ms and (done or best_ms > ROUND_MS):
                break
            best_ms = min(best_ms, timed(max(min(int(ROUND_MS / max(best_ms, 1e-6)), most), 1)))
        return best_ms

    @cached_property
    def operands(self) -> dict[str, Any]:
        tasks = TaskGraph()
        for name, (shape, dtype) in self._request.problem.operands.items():
            tensor = tasks.tensor(name, shape, dtype, Role.OUTPUT)
            emit_low_rank(tasks, tensor, self._probe.operands[name], self._request.target)
        return self._results(tasks, "operands")

    @cached_property
    def _probe(self) -> Probe:
        return make_probe(self._request.problem)

    def _judge(self, slack: float) -> Plan:
        tasks, request = TaskGraph(), self._request
        result = tasks.tensor(*request.problem.result, Role.INPUT)
        differs = tasks.tensor("differs", (1,), INT32, Role.OUTPUT)
        emit_comparison(
            tasks,
            result,
            self._probe.result,
            differs,
            request.target,
            epilogue=request.conv.epilogue,
            slack=slack,
        )
        return self._plan(tasks, "comparison", None)

    def _plan(self, tasks: TaskGraph, title: str, limit: int | None) -> Plan:
        inputs = {n: (t.shape, t.dtype) for n, t in tasks.tensors.items() if t.role is Role.INPUT}
        executable = self._state.engine.compile(tasks, limit)
        return Plan(self._state, PlanData(title, tasks, inputs), executable)

    def _describe(self, choice: Choice) -> str:
        command = self._request.problem.command
        return f"{choice.solver.name} ({choice.solution.config}) for `{command}`"


def _launches(tasks: TaskGraph) -> Hashable:
    """Equal for graphs that differ only in what they call their nodes and temporaries."""
    numbers: dict[str, int] = {}

    def spelled(argument: Any) -> Hashable:
        if not isinstance(argument, Access):
            return None if argument is None else bytes(argument.tobytes())
        tensor = argument.tensor
        if tensor.role is not Role.TEMPORARY:
            return tensor
        return numbers.setdefault(tensor.name, len(numbers))

    return tuple(
        (n.program, n.kernel, n.global_size, n.local_size, *map(spelled, n.arguments))
        for n in tasks.nodes.values()
    )
