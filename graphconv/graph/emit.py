"""Turns each operation of a dataflow into nodes of one task graph."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

from graphconv.errors import ProblemError
from graphconv.graph import dataflow as ops
from graphconv.graph.dataflow import VALUE_SUFFIX, Dataflow, GraphTensor, Operation
from graphconv.graph.task_passes import USER_KIND
from graphconv.graph.templates import Templates, instantiate
from graphconv.kernels.common.strided import Strided, dense, memory_time_s
from graphconv.kernels.common.target import Target
from graphconv.kernels.map import operations
from graphconv.kernels.move.copy import emit_copy
from graphconv.kernels.reduce.pool import PoolAxis, emit_pool
from graphconv.problem.options import channels_first, in_layout
from graphconv.scheduler.plan.tasks import Argument, Node, Role, TaskGraph, Tensor, read, write
from graphconv.solvers.bias_gradient import emit_bias_gradient

_USER_KERNEL_S = 100e-6
"""Its time is unknown. This much lets independent ones take different queues."""


class _Tasks(TaskGraph):
    """Here a name that comes twice is the user's to change."""

    def tensor(self, name: str, *details: Any, **more: Any) -> Tensor:
        _check_free(name, name in self.tensors)
        return super().tensor(name, *details, **more)

    def add(self, node: Node) -> None:
        _check_free(node.name, node.name in self.nodes)
        super().add(node)


def _check_free(name: str, taken: bool) -> None:
    if taken:
        raise ProblemError(
            f"name {name!r} is also that of a step within another operation, whose name it "
            "extends; rename one of the two"
        )


def emit_tasks(
    flow: Dataflow, templates: Templates, budgets: Sequence[int | None], *, pack: bool
) -> TaskGraph:
    """`budgets` has a workspace limit for each operation's own temporaries.

    With `pack`, constant filters are rearranged, by nodes that are only worth running once.
    """
    tasks, target, fixed = _Tasks(), templates.target, flow.fixed_values()
    writers = flow.writers()
    tensors: dict[GraphTensor, Tensor] = {}
    plain: dict[Hashable, TaskGraph] = {}
    duplicates = []
    for name, value in flow.outputs.items():
        tensor = tasks.tensor(name, value.shape, value.dtype, Role.OUTPUT)
        if value in writers and value not in tensors:
            tensors[value] = tensor
        else:
            duplicates.append((value, tensor))
    for value in flow.inputs:
        tensors[value] = tasks.tensor(value.name, value.shape, value.dtype, Role.INPUT)
    for value in (*flow.constants, *writers):
        if value not in tensors:
            name = value.name + VALUE_SUFFIX if value.name in flow.outputs else value.name
            role = Role.TEMPORARY if value in writers else Role.CONSTANT
            data = flow.constants.get(value)
            tensors[value] = tasks.tensor(name, value.shape, value.dtype, role, data)

    for operation, budget in zip(flow.operations, budgets, strict=True):
        inputs = [tensors[value] for value in operation.inputs]
        outputs = [tensors[value] for value in operation.outputs]
        if isinstance(operation, ops.Convolve):
            packs = pack and operation.inputs[1] in fixed
            templates.emit(tasks, operation, inputs + outputs, budget, pack=packs)
        elif isinstance(operation, ops.BiasGradient):
            prefix, layout = f"{operation.name}.", operation.layout
            emit_bias_gradient(tasks, prefix, inputs[0], layout, outputs[0], target, budget)
        elif isinstance(operation, ops.UserKernel):
            _emit_user_kernel(tasks, operation, inputs, outputs, target)
        elif outputs[0].size:
            form = _form(operation)
            if form not in plain:
                plain[form] = _plain_template(operation, target)
            instantiate(tasks, operation.name, plain[form], inputs + outputs)
    for value, tensor in duplicates:
        views = dense(tensors[value]), dense(tensor)
        emit_copy(tasks, f"{tensor.name}.copy", tensor.shape, *views, target)
    return tasks


def _form(operation: Operation) -> Hashable:
    """Equal for operations that differ only in their name and in which tensors they touch."""
    kinds = ((value.shape, value.dtype) for value in operation.inputs + operation.outputs)
    settings = (v for k, v in vars(operation).items() if k not in ("name", "inputs", "outputs"))
    return type(operation), *kinds, *settings


def _plain_template(operation: Operation, target: Target) -> TaskGraph:
    """Its tensors are the inputs and the result. Its nodes lack the operation's name."""
    tasks, name = TaskGraph(), ""
    values = enumerate(operation.inputs + operation.outputs)
    *inputs, result = (tasks.temporary(str(i), value.shape, value.dtype) for i, value in values)
    first, last = inputs[0], inputs[-1]
    match operation:
        case ops.Add(relu=relu):
            operations.emit_add(tasks, name, first, last, result, target, relu=relu)
        case ops.Relu():
            operations.emit_relu(tasks, name, first, result, target)
        case ops.ReluBackward():
            operations.emit_relu_backward(tasks, name, first, last, result, target)
        case ops.Cast():
            emit_copy(tasks, name, result.shape, dense(first), dense(result), target, kind="cast")
        case ops.Concat(axis=axis):
            operations.emit_concat(tasks, name, inputs, axis, result, target)
        case ops.Pool(windows=windows, layout=layout, average=average):
            axes = [PoolAxis(w.positions, w.taps, w.stride, 1, w.padding, w.taps) for w in windows]
            spread = [None, *axes, None] if layout == "NHWC" else [None, None, *axes]
            where = (tasks, name, first.shape, spread, dense(first), dense(result), target)
            emit_pool(*where, mode="average" if average else "max", split=False)
        case ops.Transpose(to_channels_last=to_last):
            strides = operations.broadcast(first, len(result.shape)).strides
            source = Strided(first, (in_layout if to_last else channels_first)(strides, "NHWC"))
            emit_copy(tasks, name, result.shape, source, dense(result), target, kind="transpose")
    return tasks


def _emit_user_kernel(
    tasks: TaskGraph,
    kernel: ops.UserKernel,
    inputs: list[Tensor],
    outputs: list[Tensor],
    target: Target,
) -> None:
    if math.prod(kernel.global_size):
        moved = sum(tensor.nbytes for tensor in inputs + outputs)
        time_s = max(memory_time_s(moved, target), _USER_KERNEL_S)
        arguments: tuple[Argument, ...] = (
            *map(read, inputs),
            *map(write, outputs),
            *kernel.scalars,
        )
        launch = (kernel.function, arguments, kernel.global_size, kernel.local_size, time_s)
        tasks.add(Node(kernel.name, USER_KIND, kernel.program, *launch))
