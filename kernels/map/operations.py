"""The nodes of a graph's cell-by-cell operations, on whole tensors that are not empty."""

from collections.abc import Sequence

import numpy as np

from graphconv.kernels.common.divisor import ceil_div
from graphconv.kernels.common.dtypes import KERNEL_NAMES
from graphconv.kernels.common.expression import Operand, apply
from graphconv.kernels.common.source import program
from graphconv.kernels.common.strided import (
    VECTOR_BYTES,
    Strided,
    cpu_width,
    dense,
    dense_strides,
    group_size,
    memory_time_s,
)
from graphconv.kernels.common.target import Target
from graphconv.kernels.epilogue import Chain, Epilogue, Frame
from graphconv.kernels.move.copy import emit_copy
from graphconv.kernels.move.strided_sum import emit_sum_of_parts
from graphconv.scheduler.plan.tasks import Node, TaskGraph, Tensor, read, write

_CPU_RUN = 8192


def broadcast(tensor: Tensor, rank: int) -> Strided:
    """`tensor` by `rank` indices, repeated along the axes that it lacks or has one cell on."""
    shape = (1,) * (rank - len(tensor.shape)) + tensor.shape
    strides = zip(shape, dense_strides(shape), strict=True)
    return Strided(tensor, tuple(stride if size > 1 else 0 for size, stride in strides))


def emit_add(
    tasks: TaskGraph, name: str, a: Tensor, b: Tensor, result: Tensor, target: Target, *, relu: bool
) -> None:
    rank = len(result.shape)
    smaller, larger = sorted((a, b), key=lambda tensor: tensor.size)
    if smaller.size == result.size:
        epilogue = Epilogue(addend=smaller, relu=relu)
    else:
        total = apply("add", Operand(0, result.dtype), Operand(1, result.dtype))
        chain = Chain(apply("relu", total) if relu else total, (broadcast(smaller, rank),))
        epilogue = Epilogue(chain=chain, frame=Frame(result.shape, dense_strides(result.shape)))
    source = broadcast(larger, rank)
    emit_sum_of_parts(
        tasks, name, result.shape, source, dense(result), target, epilogue, kind="add"
    )


def emit_relu(tasks: TaskGraph, name: str, x: Tensor, result: Tensor, target: Target) -> None:
    where = (tasks, name, result.shape, dense(x), dense(result), target)
    emit_sum_of_parts(*where, Epilogue(relu=True), kind="relu")


def emit_relu_backward(
    tasks: TaskGraph, name: str, dy: Tensor, y: Tensor, dx: Tensor, target: Target
) -> None:
    group = group_size(target)
    width = VECTOR_BYTES // dx.dtype.itemsize if group > 1 else cpu_width(target, dx.dtype)
    run = width if group > 1 else _CPU_RUN
    code = program(
        "map/relu_backward.cl", TYPE=KERNEL_NAMES[dx.dtype], WIDTH=width, RUN=run, WIDE=0
    )
    arguments = (read(dy), read(y), write(dx), np.int64(dx.size))
    sizes = (ceil_div(dx.size, run * group) * group,), (group,)
    time_s = memory_time_s(3 * dx.nbytes, target)
    tasks.add(Node(name, "relu_backward", code, "relu_backward", arguments, *sizes, time_s))


def emit_concat(
    tasks: TaskGraph, name: str, pieces: Sequence[Tensor], axis: int, result: Tensor, target: Target
) -> None:
    strides, start = dense_strides(result.shape), 0
    for index, piece in enumerate(pieces):
        place = Strided(result, strides, start * strides[axis], (("piece", index),))
        where = (tasks, f"{name}.piece{index}", piece.shape, dense(piece), place, target)
        emit_copy(*where, kind="concat")
        start += piece.shape[axis]
