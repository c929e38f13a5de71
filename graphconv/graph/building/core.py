"""What a graph holds while it is written: its names, and which tensors are its own."""

import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from graphconv.errors import ProblemError
from graphconv.graph.building import checks
from graphconv.graph.dataflow import Dataflow
from graphconv.graph.operations.map import mapped
from graphconv.graph.operations.operation import Operation
from graphconv.graph.operations.views import reshape
from graphconv.graph.snapshots import Snapshot, snapshot_of
from graphconv.graph.tensor import GraphTensor
from graphconv.kernels.common.expression import Expression, Number
from graphconv.problem.options import Shape, shown
from graphconv.scheduler.device.host import check_memory
from graphconv.scheduler.plan.tasks import DType

MAX_OPERATIONS = 100_000

TensorOrNumber: TypeAlias = GraphTensor | float


class Step:
    """The primitives that one call of a graph's method adds."""

    def __init__(self, name: str, owned: set[GraphTensor]) -> None:
        self.name, self._owned = name, owned
        self.operations: list[Operation] = []
        self.constants: dict[GraphTensor, Snapshot] = {}
        self.results: list[GraphTensor] = []

    def own(self, role: str, value: object) -> GraphTensor:
        """The argument `role`, if it is a tensor of this graph."""
        if not isinstance(value, GraphTensor):
            found = "None" if value is None else f"a {type(value).__name__}"
            raise ProblemError(
                f"{role} is {found}; pass a tensor of this graph: the result of graph.input, "
                "of graph.constant(array) or of an operation"
            )
        if value not in self._owned:
            raise ProblemError(
                f"{role} is the tensor {value.name!r} of another graph; make it again in this one"
            )
        return value

    def value(self, shape: Sequence[int], dtype: DType) -> tuple[GraphTensor]:
        """The outputs of a new operation."""
        return (GraphTensor(self.name, checks.within_limits("the result's shape", shape), dtype),)

    def constant(self, array: NDArray[Any]) -> GraphTensor:
        (value,) = self.value(array.shape, array.dtype)
        self.constants[value] = snapshot_of(array)
        return value

    def add(self, operation: Operation) -> GraphTensor:
        self.operations.append(operation)
        return operation.outputs[0]

    def reshape(self, x: GraphTensor, shape: Shape) -> GraphTensor:
        return x if x.shape == shape else self.add(reshape(x, shape))

    def map(
        self, expression: Expression, inputs: Sequence[GraphTensor], shape: Shape
    ) -> GraphTensor:
        return self.add(mapped(self.name, expression, inputs, *self.value(shape, expression.dtype)))

    def fill(self, shape: Shape, value: float, dtype: DType) -> GraphTensor:
        return self.map(Number(value, dtype), (), shape)

    def result(self, value: GraphTensor | Operation, name: str | None = None) -> GraphTensor:
        """What the method returns: a new tensor with the step's name, or `name`."""
        name = name or self.name
        value = self.add(value) if isinstance(value, Operation) else value
        if value.name != name or value in self._owned:
            renamed = GraphTensor(name, value.shape, value.dtype)
            last = self.operations[-1] if self.operations else None
            if last and last.is_alias and last.result is value:
                self.operations.pop()
            else:
                last = reshape(value, value.shape)
            value = self.add(last.changed(name=name, outputs=(renamed,)))
        self.results.append(value)
        return value


class GraphCore:
    """A call that raises leaves the graph as it was."""

    def __init__(self, name: str | None = None) -> None:
        self.name = None if name is None else checks.text("name", name)
        self._inputs: dict[str, GraphTensor] = {}
        self._constants: dict[GraphTensor, Snapshot] = {}
        self._operations: list[Operation] = []
        self._outputs: dict[str, GraphTensor] = {}
        self._tensors: set[GraphTensor] = set()
        self._names: set[str] = set()
        self._aliases: dict[str, GraphTensor] = {}
        self._layer: str | None = None
        """An importer's name for what it is adding, which may take several operations."""
        self._layers: dict[str, str] = {}
        self._numbers: Counter[str] = Counter()
        self._count = 0

    def __repr__(self) -> str:
        title = "" if self.name is None else f" {self.name!r}"
        ends = f"({', '.join(self._inputs)}) -> ({', '.join(self._outputs)})"
        return f"<graphconv.Graph{title}: {ends}, {self._count} operations>"

    def input(self, name: str, shape: Sequence[int], dtype: Any = "float32") -> GraphTensor:
        """An array that each call of the plan passes as `name`."""
        kind = checks.any_shape("shape", shape), checks.any_dtype("dtype", dtype)
        name = self._fresh_name(checks.text("name", name), "input")
        if name == "out" or name in self._outputs:
            owner = "a plan's own argument" if name == "out" else "an output"
            raise ProblemError(f"name {name!r} is that of {owner}; give the input another")
        self._inputs[name] = self._adopt(GraphTensor(name, *kind))
        return self._inputs[name]

    def output(self, name: str, tensor: GraphTensor) -> None:
        """Make `tensor` the result that the plan returns as `name`."""
        name, value = checks.text("name", name), Step("", self._tensors).own("tensor", tensor)
        if name in self._outputs or name in self._inputs:
            owner = "output" if name in self._outputs else "input"
            raise ProblemError(f"name {shown(name)} is that of an {owner} already; use another")
        self._outputs[name] = value

    def _constant(self, array: NDArray[Any], name: str | None) -> GraphTensor:
        name, dtype = (
            self._fresh_name(name, "constant"),
            checks.any_dtype("array's type", array.dtype),
        )
        value = GraphTensor(name, checks.any_shape("array's shape", array.shape), dtype)
        try:
            check_memory(value.nbytes)
            self._constants[value] = snapshot_of(np.asarray(array, dtype))
        except MemoryError:
            raise ProblemError(
                f"array takes {value.nbytes:,} bytes, and there is no memory for its snapshot; "
                "if it repeats, pass one copy and use graph.broadcast_to"
            ) from None
        return self._adopt(value)

    def _flow(self) -> Dataflow:
        """The graph as it stands."""
        inputs, operations = tuple(self._inputs.values()), tuple(self._operations)
        constants, outputs = dict(self._constants), dict(self._outputs)
        names = self.name, frozenset(self._tensors), self._aliases, self._layers
        return Dataflow(inputs, constants, operations, outputs, *names)

    @contextmanager
    def _step(self, name: str | None, kind: str) -> Iterator[Step]:
        if self._count >= MAX_OPERATIONS:
            raise ProblemError(
                f"the graph has {self._count} operations, which is the limit; "
                "go on in another graph, and pass device arrays between their plans"
            )
        step = Step(self._fresh_name(name, kind), self._tensors)
        try:
            yield step
            for value in step.results:
                self._fresh_name(value.name, kind)
        except ProblemError as error:
            raise ProblemError(f"in {step.name!r}, {error}") from None
        self._count += len(step.results)
        self._names.add(step.name)
        if self._layer:
            self._layers[step.name] = self._layer
        self._operations += step.operations
        self._constants.update(step.constants)
        for value in step.results:
            self._adopt(value)

    def _fresh_name(self, name: object, kind: str) -> str:
        """`name` if it is free, or a new one from `kind` if it is None."""
        if name is not None:
            given = checks.text("name", name)
            if given in self._names:
                raise ProblemError(f"name {shown(given)} is taken in this graph; use another")
            return given
        while (numbered := f"{kind}#{self._numbers[kind]}") in self._names:
            self._numbers[kind] += 1
        return numbered

    def _adopt(self, value: GraphTensor) -> GraphTensor:
        object.__setattr__(value, "_graph", weakref.ref(self))
        self._tensors.add(value)
        self._names.add(value.name)
        return value
