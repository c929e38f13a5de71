"""One direction of a driver line: its graph, its plan and its reference."""

import math
from dataclasses import dataclass
from functools import cached_property

import graphconv
from graphconv.api.planning import cached_plan, small_plan_data
from graphconv.api.plans import Plan, PlanData
from graphconv.api.state import RuntimeState
from graphconv.cli.data import Array
from graphconv.cli.strategy import Strategy
from graphconv.graph.small_graphs import bias_gradient_flow
from graphconv.kernels.common.target import Target
from graphconv.problem.accuracy import error_limit
from graphconv.problem.options import Shape, channels_first
from graphconv.problem.problem import Problem
from graphconv.problem.reference import reference, reference_bias_gradient
from graphconv.scheduler.plan.tasks import DType, TaskGraph
from graphconv.selection.candidates import Choice
from graphconv.selection.choose import choose
from graphconv.selection.request import solver_named


@dataclass(frozen=True)
class ConvolutionJob:
    problem: Problem
    state: RuntimeState
    strategy: Strategy
    workspace_limit: int | None

    @property
    def direction(self) -> str:
        return self.problem.direction

    @property
    def command(self) -> str:
        return self.problem.command

    @property
    def flops(self) -> int:
        return self.problem.flops

    @property
    def operands(self) -> list[str]:
        return list(self.problem.operands)

    @property
    def result(self) -> tuple[str, Shape, DType]:
        return self.problem.result

    @cached_property
    def _choice(self) -> Choice:
        return choose(
            self.problem,
            self.state.target,
            solver=self.strategy.solver,
            allow=self.strategy.allow,
            workspace_limit=self.workspace_limit,
        )

    def estimated(self) -> tuple[str, TaskGraph]:
        """The solver and the graph, with nothing compiled or measured."""
        return self._choice.solver.name, self._choice.tasks

    async def plan(self, tune: bool) -> Plan:
        allow, limit = self.strategy.allow, self.workspace_limit
        solver: str | graphconv.Solution | None = self.strategy.solver
        if self.strategy.measures:
            found = await graphconv.find(
                self.problem, tune=tune, allow=allow, workspace_limit=limit
            )
            solver = found[0]
        return await graphconv.plan(self.problem, solver=solver, allow=allow, workspace_limit=limit)

    def reference(self, *operands: Array) -> Array:
        return reference(self.problem, *operands)

    def limit(self, plan: Plan) -> float:
        bound = solver_named(plan.solver).error_bound
        tf32 = "tf32" in self.strategy.allow
        return error_limit(self.problem.dtype, tf32=tf32, solver_bound=bound)


@dataclass(frozen=True)
class BiasGradientJob:
    problem: Problem
    """Any gradient of the same line."""
    state: RuntimeState
    workspace_limit: int | None

    direction = "backward_bias"
    solver = "bias_gradient"
    operands = ("dy",)

    @property
    def command(self) -> str:
        return f"{self.problem.command} -b 1"

    @property
    def flops(self) -> int:
        return math.prod(self.problem.output_shape)

    @property
    def result(self) -> tuple[str, Shape, DType]:
        shape = channels_first(self.problem.output_shape, self.problem.layout[2])
        return "db", shape[1:2], self.problem.dtype

    def estimated(self) -> tuple[str, TaskGraph]:
        return self.solver, self._data(self.state.target).tasks

    async def plan(self, tune: bool) -> Plan:
        # `graphconv.backward_bias` has no plan to dump, and takes no workspace limit.
        key = (self.direction, self.problem, self.workspace_limit)
        return await cached_plan(self.state, key, self._data)

    def reference(self, *operands: Array) -> Array:
        return reference_bias_gradient(operands[0], self.problem.layout[2])

    def limit(self, plan: Plan) -> float:
        return error_limit(self.problem.dtype)

    def _data(self, target: Target) -> PlanData:
        shape, dtype = self.problem.operands["dy"]
        flow = bias_gradient_flow(shape, dtype, self.problem.layout)
        selection = {"workspace_limit": self.workspace_limit}
        return small_plan_data(f"{self.direction} {shape} {dtype}", flow, target, selection, "db")


Job = ConvolutionJob | BiasGradientJob
