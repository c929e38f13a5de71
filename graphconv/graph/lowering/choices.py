"""Each distinct product's solver, chosen once. Networks repeat their layers."""

from collections.abc import Container, Hashable
from functools import cache

from graphconv.errors import SolverError, WorkspaceError
from graphconv.graph.dataflow import Dataflow
from graphconv.graph.lowering.packing import PackingBuilder
from graphconv.graph.operations.convolve import Convolve
from graphconv.graph.operations.product import Product
from graphconv.graph.planned import PlannedOperation
from graphconv.graph.tensor import GraphTensor
from graphconv.kernels.common.target import Target
from graphconv.problem.problem import Problem
from graphconv.scheduler.plan.tasks import TaskGraph, Tensor
from graphconv.selection.candidates import Choice, build_from_text
from graphconv.selection.choose import choose
from graphconv.selection.request import make_request, solver_named
from graphconv.selection.solution import Solution, SolverChoice
from graphconv.selection.stored import Stored, Timed
from graphconv.solvers.convolution import Convolution
from graphconv.solvers.slicing import emit_sliced


class Choices:
    def __init__(
        self, target: Target, is_alone: bool = False, fixed: Container[GraphTensor] = ()
    ) -> None:
        self._fixed = fixed
        self.target = target
        self._is_alone = is_alone
        """Whether the one product has the whole workspace, so that its refusal is the graph's."""
        self._chosen: dict[Hashable, Choice] = {}
        self._measured: dict[Hashable, Timed | None] = {}

    def estimate_s(self, product: Product) -> float:
        """Infinite if its solver does not apply."""
        try:
            return self._choose(product, None).time_s
        except SolverError:
            return float("inf")

    def measured_s(self, product: Product) -> float | None:
        winner = self._winner(product, None)
        return winner and winner.time_ms / 1e3

    def choice(self, product: Product, limit: int | None) -> Choice:
        """The fastest within `limit`, or else the smallest."""
        try:
            if self._is_alone:
                return self._choose(product, limit)
            fastest = self._choose(product, None)
            return fastest if limit is None or fastest.fits(limit) else self._choose(product, limit)
        except SolverError as error:
            raise SolverError(f"in {product.name!r}, {error}") if product.name else error from None

    def planned(self, product: Product, limit: int | None) -> PlannedOperation:
        choice, winner = self.choice(product, limit), self._winner(product, limit)
        is_winner = winner is not None and (winner.choice.solver, winner.choice.config) == (
            choice.solver,
            choice.config,
        )
        name = product.name or product.problem.direction
        return PlannedOperation(
            name,
            product.problem,
            is_winner,
            product.allow,
            winner.solution if winner and is_winner else choice.solution,
            named_solver=product.solver,
            workspace_limit=limit,
            constant_filter=product.inputs[1] in self._fixed,
        )

    def emit(
        self,
        tasks: TaskGraph,
        product: Product,
        conv: Convolution,
        limit: int | None,
        weights: Tensor | None,
    ) -> None:
        """`weights` is its filter, if that is constant."""
        choice = self.choice(product, limit)
        builder = PackingBuilder(tasks, self.target, choice.config, weights=weights)
        emit_sliced(builder, choice.solver, conv)

    def _choose(self, product: Product, limit: int | None) -> Choice:
        problem, solver, allow = product.problem, product.solver, product.allow
        is_constant = product.inputs[1] in self._fixed
        key = problem, solver, allow, limit, is_constant
        if key not in self._chosen:
            try:
                made = choose(
                    problem,
                    self.target,
                    solver=solver,
                    allow=allow,
                    workspace_limit=limit,
                    constant_filter=is_constant,
                )
            except WorkspaceError as error:
                if self._is_alone or limit is None or error.required_bytes <= limit:
                    raise
                made = self._choose(product, error.required_bytes)
            self._chosen[key] = made
        return self._chosen[key]

    def _winner(self, product: Product, limit: int | None) -> Timed | None:
        problem, solver, allow = product.problem, product.solver, product.allow
        is_constant = product.inputs[1] in self._fixed
        key = problem, solver, allow, limit, is_constant
        if key not in self._measured:
            request = make_request(problem, self.target, allow, limit, is_constant)
            named = None if solver is None else solver_named(solver)
            self._measured[key] = Stored(request, named).winner()
        return self._measured[key]


def with_selection(
    flow: Dataflow, target: Target, solver: SolverChoice, allow: frozenset[str]
) -> Dataflow:
    """`solver` serves the convolutions that it applies to and that name none themselves."""
    if solver is None and not allow:
        return flow
    named = None if solver is None else solver_named(solver)
    applies = cache(lambda problem: _applies(solver, problem, target, allow))
    operations, served, refused = [], False, []
    for operation in flow.operations:
        if isinstance(operation, Product):
            operation = operation.changed(allow=operation.allow | allow)
        if named and isinstance(operation, Convolve) and operation.solver is None:
            if applies(operation.problem):
                operation, served = operation.changed(solver=solver), True
            else:
                refused.append(operation.problem)
        operations.append(operation)
    if refused and not served:
        choose(refused[0], target, solver=solver, allow=allow)  # raises, with the reason
    return flow.with_operations(operations)


def _applies(solver: SolverChoice, problem: Problem, target: Target, allow: frozenset[str]) -> bool:
    """A `Solution` applies only where its configuration is valid too."""
    request, named = make_request(problem, target, allow, None), solver_named(solver)
    if request.refusal(named, named=True):
        return False
    if isinstance(solver, Solution):
        try:
            build_from_text(request, named, solver.config)
        except SolverError:
            return False
    return True
