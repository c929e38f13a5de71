"""Rebuilds a dataflow one operation at a time, simplifying each and sharing equal ones."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphconv.graph.dataflow import Dataflow
from graphconv.graph.operations.operation import Operation
from graphconv.graph.passes.magnitudes import Magnitudes
from graphconv.graph.tensor import GraphTensor
from graphconv.scheduler.threads.fairness import give_way


class Rewriter:
    def __init__(self, flow: Dataflow) -> None:
        self._flow = flow
        self.fixed = set(flow.constants)
        self._operations: list[Operation] = []
        self._positions: dict[GraphTensor, int] = {}
        self._writers: dict[GraphTensor, Operation] = {}
        self.magnitudes = Magnitudes(flow.constants, self._writers.get)
        self._known: dict[Hashable, Operation] = {}
        self.equals: dict[GraphTensor, GraphTensor] = {}
        """For values of the old dataflow, those that stand for them."""
        first: dict[Hashable, GraphTensor] = {}
        for value, snapshot in flow.constants.items():
            self.equals[value] = first.setdefault((snapshot, value.shape, value.dtype), value)

    def translated(self, operation: Operation) -> Operation:
        """An operation of the old dataflow, on the new one's values."""
        give_way()
        inputs = tuple(self.equals.get(value, value) for value in operation.inputs)
        return operation if inputs == operation.inputs else operation.changed(inputs=inputs)

    def add(self, operation: Operation) -> GraphTensor:
        """A value that equals the operation's first output."""
        return operation.simplified(self) or self.keep(operation)

    def keep(self, operation: Operation) -> GraphTensor:
        """As `add`, for an operation that is as simple as it gets."""
        if operation.is_pure and len(operation.outputs) == 1:
            earlier = self._known.setdefault((operation.inputs, operation.form), operation)
            if earlier is not operation:
                return earlier.result
        if operation.is_pure and self.fixed.issuperset(operation.inputs):
            self.fixed.update(operation.outputs)
        self._positions.update(dict.fromkeys(operation.outputs, len(self._operations)))
        self._writers.update(dict.fromkeys(operation.outputs, operation))
        self._operations.append(operation)
        return operation.outputs[0]

    def position(self, value: GraphTensor) -> int:
        """Of its writer, or -1."""
        return self._positions.get(value, -1)

    def writer(self, value: GraphTensor) -> Operation | None:
        return self._writers.get(value)

    def cells(self, value: GraphTensor) -> NDArray[Any] | None:
        """Those of a constant, or of a view of all of one, in some order."""
        writer = self.writer(value)
        if writer and writer.is_alias and writer.inputs[0].size == value.size:
            value = writer.inputs[0]
        snapshot = self._flow.constants.get(value)
        return np.frombuffer(snapshot.data, value.dtype) if snapshot else None

    def finished(self) -> Dataflow:
        outputs = {name: self.equals.get(v, v) for name, v in self._flow.outputs.items()}
        flow = replace(self._flow, operations=tuple(self._operations), outputs=outputs)
        return flow.without_unused()


def simplify(flow: Dataflow) -> Dataflow:
    rewriter = Rewriter(flow)
    for operation in flow.operations:
        rewriter.equals[operation.outputs[0]] = rewriter.add(rewriter.translated(operation))
    return rewriter.finished()
