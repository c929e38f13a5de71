"""A graph of operations as plain data. Each value is written once, by one operation."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from graphconv.kernels.common.window import Window
from graphconv.problem.options import Shape
from graphconv.problem.problem import Problem
from graphconv.scheduler.plan.tasks import DType, Program
from graphconv.selection.solution import SolverChoice

TWIN_SUFFIX = ".nhwc"
"""Ends the name of a value's channels-last form."""
VALUE_SUFFIX = ".value"
"""Ends the name of a value whose own name an output has taken."""


@dataclass(frozen=True, eq=False)
class GraphTensor:
    """A value in a `Graph`: an input, a constant or an operation's result."""

    name: str
    shape: Shape
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Operation:
    name: str
    inputs: tuple[GraphTensor, ...]
    outputs: tuple[GraphTensor, ...]

    @property
    def result(self) -> GraphTensor:
        """Of an operation with one output, as all but `UserKernel` are."""
        (result,) = self.outputs
        return result


@dataclass(frozen=True, eq=False)
class Convolve(Operation):
    """The inputs are the problem's operands, and then perhaps an addend."""

    problem: Problem
    solver: SolverChoice = None
    allow: frozenset[str] = frozenset()

    @property
    def addend(self) -> GraphTensor | None:
        """Added after the bias, and before the activation."""
        return self.inputs[-1] if len(self.inputs) > 2 + self.problem.bias else None


@dataclass(frozen=True, eq=False)
class BiasGradient(Operation):
    layout: str


@dataclass(frozen=True, eq=False)
class Add(Operation):
    relu: bool = False


class Relu(Operation):
    pass


class ReluBackward(Operation):
    pass


class Cast(Operation):
    """To the result's type, which may be the same."""


@dataclass(frozen=True, eq=False)
class Concat(Operation):
    axis: int


@dataclass(frozen=True, eq=False)
class Pool(Operation):
    average: bool
    windows: tuple[Window, ...]
    layout: str


@dataclass(frozen=True, eq=False)
class Transpose(Operation):
    """Moves axis 1 to the end, or back. An input that lacks leading axes is given them first."""

    to_channels_last: bool


@dataclass(frozen=True, eq=False)
class UserKernel(Operation):
    program: Program
    function: str
    global_size: Shape
    local_size: Shape | None
    scalars: tuple[np.generic, ...]


@dataclass(frozen=True)
class Dataflow:
    inputs: tuple[GraphTensor, ...]
    constants: Mapping[GraphTensor, bytes] = field(repr=False)
    operations: tuple[Operation, ...]
    """Each comes after those whose results it reads."""
    outputs: Mapping[str, GraphTensor]

    def with_operations(self, operations: Iterable[Operation]) -> "Dataflow":
        return replace(self, operations=tuple(operations))

    def readers(self) -> defaultdict[GraphTensor, list[Operation]]:
        """An operation that reads a value twice is listed twice."""
        readers = defaultdict(list)
        for operation in self.operations:
            for value in operation.inputs:
                readers[value].append(operation)
        return readers

    def writers(self) -> dict[GraphTensor, Operation]:
        return {value: operation for operation in self.operations for value in operation.outputs}

    def fixed_values(self) -> set[GraphTensor]:
        """The constants, and what follows from them alone, outputs and users' kernels apart."""
        fixed, outputs = set(self.constants), set(self.outputs.values())
        for operation in self.operations:
            if not isinstance(operation, UserKernel) and fixed.issuperset(operation.inputs):
                fixed.update(value for value in operation.outputs if value not in outputs)
        return fixed
