"""Rewrites of a dataflow that keep its outputs."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import lru_cache

import numpy as np

from graphconv.graph.dataflow import (
    TWIN_SUFFIX,
    Add,
    Convolve,
    Dataflow,
    GraphTensor,
    Operation,
    Relu,
    Transpose,
)
from graphconv.kernels.common.dtypes import INT8
from graphconv.problem.options import channels_first
from graphconv.problem.problem import Problem
from graphconv.selection.solution import Solution


def drop_unused(flow: Dataflow) -> Dataflow:
    """Without the operations that no output depends on."""
    needed, kept = set(flow.outputs.values()), []
    for operation in reversed(flow.operations):
        if not needed.isdisjoint(operation.outputs):
            needed.update(operation.inputs)
            kept.append(operation)
    return flow.with_operations(reversed(kept))


def cancel_transposes(flow: Dataflow) -> Dataflow:
    """Where one transpose undoes another, readers take the original."""
    undone: dict[GraphTensor, Operation] = {}

    def original(operation: Transpose) -> GraphTensor | None:
        first = undone.get(operation.inputs[0])
        undone[operation.result] = operation
        if isinstance(first, Transpose) and first.to_channels_last != operation.to_channels_last:
            return first.inputs[0] if first.inputs[0].shape == operation.result.shape else None
        return None

    return _bypass_transposes(flow, original)


def share_transposes(flow: Dataflow) -> Dataflow:
    """Of equal transposes of one value, the first serves every reader."""
    made: dict[Hashable, GraphTensor] = {}

    def earlier(operation: Transpose) -> GraphTensor | None:
        key = operation.inputs, operation.to_channels_last, operation.result.shape
        first = made.setdefault(key, operation.result)
        return None if first is operation.result else first

    return _bypass_transposes(flow, earlier)


def _bypass_transposes(
    flow: Dataflow, equal_of: Callable[[Transpose], GraphTensor | None]
) -> Dataflow:
    equals: dict[GraphTensor, GraphTensor] = {}
    kept = []
    for operation in flow.operations:
        if not equals.keys().isdisjoint(operation.inputs):
            operation = replace(operation, inputs=tuple(equals.get(v, v) for v in operation.inputs))
        if isinstance(operation, Transpose) and (equal := equal_of(operation)):
            equals[operation.result] = equal
        else:
            kept.append(operation)
    outputs = {name: equals.get(value, value) for name, value in flow.outputs.items()}
    return replace(flow, operations=tuple(kept), outputs=outputs)


def transpose_constants(flow: Dataflow) -> Dataflow:
    """The transpose of a constant becomes a constant, which is cheaper to plan than a node.

    Equal transposes must have been shared, since the new constant is named after the old.
    """
    constants = dict(flow.constants)

    def transposed(operation: Transpose) -> GraphTensor | None:
        source, result = operation.inputs[0], operation.result
        if source not in flow.constants or not operation.to_channels_last:
            return None
        if len(source.shape) == len(result.shape):
            result = GraphTensor(source.name + TWIN_SUFFIX, result.shape, result.dtype)
        cells = np.frombuffer(constants[source], f"u{source.dtype.itemsize}")
        declared = cells.reshape(channels_first(result.shape, "NHWC"))
        constants[result] = declared.transpose(0, *range(2, declared.ndim), 1).tobytes()
        return result

    rest = _bypass_transposes(flow, transposed)
    needed = set(rest.outputs.values()).union(*(op.inputs for op in rest.operations))
    return replace(rest, constants={v: data for v, data in constants.items() if v in needed})


def fuse_epilogues(flow: Dataflow) -> Dataflow:
    """Folds a bias, a residual add and a ReLU into the operation whose result only they read."""
    readers, outputs = flow.readers(), set(flow.outputs.values())
    kept: dict[Operation, int] = {}
    private: dict[GraphTensor, Operation] = {}
    for number, operation in enumerate(flow.operations):
        writers = [private[value] for value in operation.inputs if value in private]
        # The fused operation takes the reader's place, so the latest writer moves least.
        for writer in sorted(writers, key=kept.__getitem__, reverse=True):
            if fused := _fused(writer, operation):
                del kept[writer]
                operation = fused
                break
        kept[operation] = number
        for value in operation.outputs:
            if len(readers[value]) == 1 and value not in outputs:
                private[value] = operation
    return flow.with_operations(kept)


def _fused(first: Operation, second: Operation) -> Operation | None:
    if isinstance(first, Add) and isinstance(second, Relu):
        if first.result.dtype == INT8:
            return None  # the sum must wrap before it is compared
        return replace(first, outputs=second.outputs, relu=True)
    # A solution's configuration was made for its own problem.
    if not isinstance(first, Convolve) or isinstance(first.solver, Solution):
        return None
    problem, inputs = first.problem, first.inputs
    forward = problem.direction == "forward"
    if isinstance(second, Relu) and forward and problem.activation in (None, "relu"):
        problem = _with_epilogue(problem, problem.bias, "relu")
    elif not isinstance(second, Add) or problem.activation or first.addend:
        return None
    else:
        (other,) = (value for value in second.inputs if value is not first.result)
        if second.result.shape != first.result.shape:
            return None
        if other.shape == first.result.shape and problem.direction != "backward_weights":
            inputs += (other,)
        elif forward and not problem.bias and _is_per_channel(other, first):
            problem, inputs = _with_epilogue(problem, True, None), (*inputs, other)
        else:
            return None
    return replace(first, inputs=inputs, outputs=second.outputs, problem=problem)


@lru_cache(maxsize=256)
def _with_epilogue(problem: Problem, bias: bool, activation: str | None) -> Problem:
    return replace(problem, bias=bias, activation=activation)


def _is_per_channel(value: GraphTensor, operation: Convolve) -> bool:
    whole, layout = operation.result.shape, operation.problem.layout[2]
    shape = (1,) * (len(whole) - len(value.shape)) + value.shape
    return value.size == channels_first(shape, layout)[1] == channels_first(whole, layout)[1]
