"""A dataflow that is being written: its names, and which tensors are its own."""

from collections import Counter
from typing import Any

from graphconv.errors import ProblemError
from graphconv.graph import checks
from graphconv.graph.dataflow import Convolve, Dataflow, GraphTensor, Operation
from graphconv.problem.options import Shape, shown
from graphconv.problem.problem import Problem
from graphconv.scheduler.plan.tasks import DType
from graphconv.selection.solution import Allow, SolverChoice


class Draft:
    """A call that raises leaves it as it was."""

    def __init__(self) -> None:
        self._inputs: list[GraphTensor] = []
        self._constants: dict[GraphTensor, bytes] = {}
        self._operations: list[Operation] = []
        self._outputs: dict[str, GraphTensor] = {}
        self._values: set[GraphTensor] = set()
        self._names: set[str] = set()
        self._numbers: Counter[str] = Counter()

    def summary(self) -> str:
        inputs = ", ".join(value.name for value in self._inputs)
        return f"({inputs}) -> ({', '.join(self._outputs)}), {len(self._operations)} operations"

    def snapshot(self) -> Dataflow:
        inputs, operations = tuple(self._inputs), tuple(self._operations)
        return Dataflow(inputs, dict(self._constants), operations, dict(self._outputs))

    def own(self, name: str, value: object) -> GraphTensor:
        """The argument `name`, if it is a tensor of this graph."""
        if not isinstance(value, GraphTensor):
            found = "None" if value is None else f"a {type(value).__name__}"
            raise ProblemError(
                f"{name} is {found}; pass a tensor of this graph: the result of graph.input, "
                "of graph.constant(array) or of an operation"
            )
        if value not in self._values:
            raise ProblemError(
                f"{name} is the tensor {value.name!r} of another graph; make it again in this one"
            )
        return value

    def fresh_name(self, name: object, kind: str) -> str:
        """`name` if it is free, or a new one from `kind` if it is None."""
        if name is not None:
            given = checks.text("name", name)
            if given in self._names:
                raise ProblemError(f"name {shown(given)} is taken in this graph; use another")
            return given
        while (numbered := f"{kind}#{self._numbers[kind]}") in self._names:
            self._numbers[kind] += 1
        return numbered

    def add_input(self, name: object, shape: Shape, dtype: DType) -> GraphTensor:
        name = self.fresh_name(checks.text("name", name), "input")
        if name == "out" or name in self._outputs:
            owner = "a plan's own argument" if name == "out" else "an output"
            raise ProblemError(f"name {name!r} is that of {owner}; give the input another")
        self._inputs.append(self._enter(GraphTensor(name, shape, dtype)))
        return self._inputs[-1]

    def add_constant(self, name: object, shape: Shape, dtype: DType, data: bytes) -> GraphTensor:
        value = self._enter(GraphTensor(self.fresh_name(name, "constant"), shape, dtype))
        self._constants[value] = data
        return value

    def add_output(self, name: object, tensor: object) -> None:
        name, value = checks.text("name", name), self.own("tensor", tensor)
        if name in self._outputs or any(name == other.name for other in self._inputs):
            owner = "output" if name in self._outputs else "input"
            raise ProblemError(f"name {shown(name)} is that of an {owner} already; use another")
        self._outputs[name] = value

    def add(self, operation: Operation) -> tuple[GraphTensor, ...]:
        for value in operation.outputs:
            self.fresh_name(value.name, "")
        self._names.add(operation.name)
        self._operations.append(operation)
        return tuple(map(self._enter, operation.outputs))

    def apply(
        self, kind: type[Operation], name: str, inputs: Any, shape: Shape, dtype: DType, *rest: Any
    ) -> GraphTensor:
        """Add an operation with one result, which shares its name. `rest` is its own fields."""
        result = GraphTensor(name, checks.any_shape("the result's shape", shape), dtype)
        return self.add(kind(name, tuple(inputs), (result,), *rest))[0]

    def convolve(
        self,
        problem: Problem,
        operands: dict[str, GraphTensor],
        name: object,
        solver: SolverChoice = None,
        allow: Allow = (),
    ) -> GraphTensor:
        from graphconv.selection.request import checked_allow, solver_named  # slow to import

        for role, (shape, dtype) in problem.operands.items():
            checks.check_shape(problem.direction, role, operands[role], shape)
            checks.check_dtype(problem.direction, role, operands[role], dtype)
        if solver is not None:
            solver_named(solver)
        inputs = [operands[role] for role in problem.operands]
        name, rest = self.fresh_name(name, problem.direction), (solver, checked_allow(allow))
        return self.apply(Convolve, name, inputs, *problem.result[1:], problem, *rest)

    def _enter(self, value: GraphTensor) -> GraphTensor:
        self._values.add(value)
        self._names.add(value.name)
        return value
