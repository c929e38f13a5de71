"""The gradient of a bias: dy summed over everything but its channels."""

import math
from typing import Any

from graphconv.errors import ProblemError
from graphconv.kernels.common.dtypes import INT8
from graphconv.kernels.common.target import Target
from graphconv.kernels.reduce.channel_sum import emit_channel_sum
from graphconv.problem import options
from graphconv.problem.limits import MAX_ELEMENTS, MAX_EXTENT, check_limit
from graphconv.scheduler.plan.tasks import Role, TaskGraph, Tensor


def gradient_tensors(shape: Any, dtype: Any, layout: str) -> tuple[Tensor, Tensor]:
    """The tensors "dy" and "db", from dy's unchecked shape and type."""
    shape, dtype = (
        options.tensor_shape("dy's shape", shape, batched=True),
        options.element_type(dtype),
    )
    if dtype == INT8:
        raise ProblemError("dy's dtype is int8, which runs forward only; cast it to float32")
    _, channels, *sizes = options.channels_first(shape, layout)
    check_limit(f"pixels of dy {shape}", math.prod(sizes), MAX_EXTENT, "sum it in pieces")
    check_limit(f"elements of dy {shape}", math.prod(shape), MAX_ELEMENTS, "sum it in pieces")
    return Tensor("dy", shape, dtype, Role.INPUT), Tensor("db", (channels,), dtype, Role.OUTPUT)


def emit_bias_gradient(
    tasks: TaskGraph,
    prefix: str,
    dy: Tensor,
    layout: str,
    db: Tensor,
    target: Target,
    workspace_limit: int | None = None,
) -> None:
    inner = math.prod(dy.shape[2:]) if layout == "NCHW" else 1
    emit_channel_sum(tasks, prefix + "bias_sum", dy, inner, db, target, workspace_limit)
