"""Nodes that write a tensor from two small tables, or compare one with them. See low_rank.cl."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from graphconv.kernels.common.divisor import ceil_div, round_up
from graphconv.kernels.common.dtypes import BFLOAT16, FLOAT16, FLOAT32, KERNEL_NAMES
from graphconv.kernels.common.source import program
from graphconv.kernels.common.target import Target
from graphconv.kernels.epilogue import Epilogue
from graphconv.scheduler.plan.tasks import (
    Argument,
    Node,
    Role,
    TaskGraph,
    Tensor,
    read,
    update,
    write,
)

_ROUNDING = {FLOAT16: 2.0**-11, BFLOAT16: 2.0**-8}
"""The comparison is in float32, so only narrower types round."""
_ACTIVATION_ERROR = 2.0**-20
_STEEPEST = 1.5
"""The largest slope of any activation."""
_STRIP = 4
_GROUP = 64
_MOST_STRIPS = 65535
"""NVIDIA's limit on the second axis of a launch."""


class LowRank(NamedTuple):
    """The tensor whose cells, in memory order, are those of `left.T @ right`."""

    left: NDArray[np.float32]
    right: NDArray[np.float32]


def emit_low_rank(tasks: TaskGraph, tensor: Tensor, factors: LowRank, target: Target) -> None:
    arguments = (write(tensor), *_matrix(tasks, tensor, factors))
    tasks.add(_node("write_low_rank", tensor, factors, arguments, target))


def emit_comparison(
    tasks: TaskGraph,
    tensor: Tensor,
    factors: LowRank,
    differs: Tensor,
    target: Target,
    *,
    epilogue: Epilogue,
    slack: float,
) -> None:
    """Set the int32 `differs` to whether any cell is off by more than its rounding and `slack`.

    The matrix goes through `epilogue`'s ReLU or activation first. It has any bias already.
    """
    relative = _ROUNDING.get(tensor.dtype, 0)
    if epilogue.chain:
        relative, slack = relative + _ACTIVATION_ERROR, _STEEPEST * slack + _ACTIVATION_ERROR
    activation = replace(epilogue, bias=None)
    matrix, limits = _matrix(tasks, tensor, factors), (np.float32(relative), np.float32(slack))
    arguments = (read(tensor), *matrix, *activation.arguments(), *limits, update(differs))
    compare = _node("compare_low_rank", tensor, factors, arguments, target)
    compare = replace(compare, program=activation.compiled_into(compare.program))
    name = "clear_verdict"
    tasks.add(Node(name, "set_zero", compare.program, name, (write(differs),), (1,), (1,)))
    tasks.add(compare)


def _matrix(tasks: TaskGraph, tensor: Tensor, factors: LowRank) -> tuple[Argument, ...]:
    tables = (
        tasks.tensor(f"{tensor.name}_{side}", table.shape, FLOAT32, Role.CONSTANT, table.tobytes())
        for side, table in factors._asdict().items()
    )
    terms, rows = factors.left.shape
    return (*map(read, tables), np.int64(rows), np.int64(factors.right.shape[1]), np.int32(terms))


def _node(
    kernel: str, tensor: Tensor, factors: LowRank, arguments: tuple[Argument, ...], target: Target
) -> Node:
    group = min(_GROUP, target.device.max_work_group_size)
    strips = min(ceil_div(factors.left.shape[1], _STRIP), _MOST_STRIPS)
    return Node(
        f"{kernel}_{tensor.name}",
        "low_rank",
        program("check/low_rank.cl", RESULT=KERNEL_NAMES[tensor.dtype], STRIP=_STRIP),
        kernel,
        arguments,
        (round_up(factors.right.shape[1], group), strips),
        (group, 1),
        estimate_s=tensor.nbytes / target.bandwidth,
    )
