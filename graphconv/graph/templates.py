"""Each distinct convolution's nodes, made once. Networks repeat their layers."""

from collections.abc import Mapping
from dataclasses import replace

from graphconv.errors import SolverError, WorkspaceError
from graphconv.graph.dataflow import Convolve
from graphconv.graph.packing import PackingBuilder
from graphconv.graph.task_passes import rebound
from graphconv.kernels.common.expression import Operand, apply
from graphconv.kernels.common.strided import dense
from graphconv.kernels.common.target import Target
from graphconv.kernels.epilogue import Chain
from graphconv.problem.problem import Problem
from graphconv.scheduler.plan.tasks import Role, TaskGraph, Tensor
from graphconv.selection.candidates import Choice
from graphconv.selection.choose import choose, emit_choice
from graphconv.selection.solution import SolverChoice
from graphconv.solvers.builder import Builder


class Templates:
    def __init__(self, target: Target) -> None:
        self.target = target
        self._choices: dict[object, Choice] = {}
        self._templates: dict[object, TaskGraph] = {}

    def time_s(self, problem: Problem, solver: SolverChoice, allow: frozenset[str]) -> float:
        """Infinite if the solver does not apply."""
        try:
            return self._choice(problem, solver, allow, None).time_s
        except SolverError:
            return float("inf")

    def emit(
        self,
        tasks: TaskGraph,
        operation: Convolve,
        tensors: list[Tensor],
        budget: int | None,
        *,
        pack: bool,
    ) -> None:
        """Add the fastest solution within `budget`, or else the smallest.

        `tensors` has the operation's inputs and then its result.
        """
        problem, has_addend = operation.problem, operation.addend is not None
        request = problem, operation.solver, operation.allow
        try:
            choice = self._choice(*request, None)
        except SolverError as error:
            raise SolverError(f"in {operation.name!r}, {error}") from None
        if budget is not None and not choice.fits(budget):
            choice = self._choice(*request, budget)
        key = choice, has_addend, pack
        if key not in self._templates:
            self._templates[key] = self._template(problem, *key)
        template = self._templates[key]
        instantiate(tasks, f"{operation.name}.", template, tensors)

    def _choice(
        self, problem: Problem, solver: SolverChoice, allow: frozenset[str], limit: int | None
    ) -> Choice:
        key = problem, solver, allow, limit
        made = self._choices.get(key)
        if made is None:
            try:
                made = choose(
                    problem, self.target, solver=solver, allow=allow, workspace_limit=limit
                )
            except WorkspaceError as error:
                if limit is None or error.required_bytes <= limit:
                    raise
                made = self._choice(problem, solver, allow, error.required_bytes)
            self._choices[key] = made
        return made

    def _template(self, problem: Problem, choice: Choice, adds: bool, pack: bool) -> TaskGraph:
        """Its first tensors are the operands, the addend if there is one, and the result."""
        tasks, (name, shape, dtype) = TaskGraph(), problem.result
        for operand, kind in problem.operands.items():
            tasks.tensor(operand, *kind, Role.INPUT)
        addend = tasks.tensor("addend", shape, dtype, Role.INPUT) if adds else None
        tasks.tensor(name, shape, dtype, Role.OUTPUT)
        chain = None
        if addend:
            total = apply("add", Operand(0, dtype), Operand(1, dtype))
            total = apply(problem.activation, total) if problem.activation else total
            problem, chain = replace(problem, activation=None), Chain(total, (dense(addend),))
        where = (tasks, "", problem, choice, tasks.tensors, self.target)
        emit_choice(*where, chain=chain, builder=PackingBuilder if pack else Builder)
        return tasks


def instantiate(tasks: TaskGraph, prefix: str, template: TaskGraph, given: list[Tensor]) -> None:
    """Add a copy of `template`, with `given` for its first tensors and `prefix` on its names."""
    tensors: Mapping[str, Tensor] = dict(zip(template.tensors, given, strict=False)) | {
        name: tasks.tensor(prefix + name, own.shape, own.dtype, own.role, own.data)
        for name, own in list(template.tensors.items())[len(given) :]
    }
    for node in template.nodes.values():
        tasks.add(rebound(node, tensors, prefix + node.name))
