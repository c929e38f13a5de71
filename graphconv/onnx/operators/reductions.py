"""Operators over whole axes: reductions, softmax and the norms."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from graphconv.kernels.common.dtypes import BOOL, FLOAT64, is_float
from graphconv.onnx.builder import Builder, Value
from graphconv.onnx.operators.shapes import counting
from graphconv.onnx.operators.table import along, axes_of, axis_of, operator

Axes = tuple[int, ...]


def _sum(b: Builder, x: Value, axes: Axes) -> Value:
    return b.sum(x, axes, keepdims=True)


def _mean(b: Builder, x: Value, axes: Axes) -> Value:
    if is_float(x.dtype):
        return b.mean(x, axes, keepdims=True)
    return b.divide(_sum(b, x, axes), math.prod(x.shape[axis] for axis in axes))


def _extreme(b: Builder, x: Value, axes: Axes, kind: str) -> Any:
    if all(x.shape[axis] for axis in axes):
        return getattr(b, kind)(x, axes, keepdims=True)
    ends: Any = (-np.inf, np.inf) if is_float(x.dtype) else (0, 1)
    if not is_float(x.dtype) and x.dtype != BOOL:
        ends = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return np.broadcast_to(np.array(ends[kind == "min"], x.dtype), shape)


def _log_sum_exp(b: Builder, x: Value, axes: Axes) -> Value:
    largest = _extreme(b, x, axes, "max")
    shift = b.where(b.isinf(largest), 0, largest)
    return b.add(b.log(_sum(b, b.exp(b.subtract(x, shift)), axes)), shift)


_REDUCTIONS: dict[str, Callable[[Builder, Value, Axes], Value]] = {
    "ReduceSum": _sum,
    "ReduceMean": _mean,
    "ReduceProd": lambda b, x, axes: b.prod(x, axes, keepdims=True),
    "ReduceMax": lambda b, x, axes: _extreme(b, x, axes, "max"),
    "ReduceMin": lambda b, x, axes: _extreme(b, x, axes, "min"),
    "ReduceL1": lambda b, x, axes: _sum(b, b.abs(x), axes),
    "ReduceSumSquare": lambda b, x, axes: _sum(b, b.square(x), axes),
    "ReduceL2": lambda b, x, axes: b.sqrt(_sum(b, b.square(x), axes)),
    "ReduceLogSum": lambda b, x, axes: b.log(_sum(b, x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
}


@operator(" ".join(_REDUCTIONS), reads="axes")
def reduce(
    b: Builder, x: Value, axes: Any = None, *, keepdims: int, noop_with_empty_axes: int = 0
) -> Value:
    kind, named = b.node.operator, axes_of(b.integers(axes, "axes"), x.ndim)
    axes = tuple(named if named or noop_with_empty_axes else range(x.ndim))
    is_widened = ("L2" in kind or "Log" in kind) and not is_float(x.dtype)
    cells = b.cast(x, FLOAT64) if is_widened else b.widened(x)
    result = b.cast(_REDUCTIONS[kind](b, cells, axes), x.dtype)
    kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
    return result if keepdims else b.reshape(result, kept)


@operator("ArgMax ArgMin")
def arg_extreme(
    b: Builder, x: Value, *, axis: int, keepdims: int, select_last_index: int = 0
) -> Any:
    find, axis = getattr(b, b.node.operator.lower()), axis_of(axis, x.ndim)
    if not select_last_index:
        return find(x, axis, keepdims=bool(keepdims))
    backwards = b.slice(x, along(axis, slice(None, None, -1)))
    return b.subtract(x.shape[axis] - 1, find(backwards, axis, keepdims=bool(keepdims)))


@operator("CumSum", reads="axis")
def running_sum(b: Builder, x: Value, axis: Any, *, exclusive: int, reverse: int) -> Value:
    """Each step doubles the cells that a sum covers."""
    (axis,) = axes_of(b.integers(axis, "axis"), x.ndim)
    length = x.shape[axis]

    def shifted(x: Value, by: int) -> Value:
        kept = b.slice(x, along(axis, slice(by, None) if reverse else slice(length - by)))
        pair = (0, by) if reverse else (by, 0)
        return b.pad(kept, [pair if other == axis else (0, 0) for other in range(x.ndim)])

    x = shifted(x, 1) if exclusive and length else x
    for step in range(max(length - 1, 0).bit_length()):
        x = b.add(x, shifted(x, 1 << step))
    return x


@operator("Softmax LogSoftmax")
def softmax(b: Builder, x: Value, *, axis: int = -1, axes: Axes = ()) -> Value:
    """`axes` is for one that was found spelled out."""
    if not axes:
        axes = tuple(range(axis_of(axis, x.ndim), x.ndim)) if b.node.opset < 13 else (axis,)
    return (b.softmax if b.node.operator == "Softmax" else b.log_softmax)(x, axes)


@operator("OneHot", reads="depth")
def one_hot(b: Builder, indices: Value, depth: Value, values: Value, *, axis: int) -> Value:
    (count,), axis = b.integers(depth, "depth"), axis_of(axis, indices.ndim + 1)
    chosen = b.slice(b.cast(indices, np.int64), along(axis, None))
    if b.node.opset >= 11:
        chosen = b.where(b.less(chosen, 0), b.add(chosen, count), chosen)
    places = b.reshape(counting(b, count), (count, *[1] * (indices.ndim - axis)))
    return b.where(b.equal(chosen, places), b.slice(values, 1), b.slice(values, 0))


@operator("BatchNormalization", spatial=(1,), ignores="spatial")
def batch_norm(
    b: Builder,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
) -> Any:
    cells, running = b.reshape(x, (x.size, 1)) if x.ndim == 1 else x, []
    if training_mode:
        others, before = (0, *range(2, cells.ndim)), (mean, variance)
        centre = b.mean(cells, others, keepdims=True)
        mean = b.reshape(centre, mean.shape)
        variance = b.mean(b.square(b.subtract(cells, centre)), others)
        for old, new in zip(before, (mean, variance), strict=True):
            fresh = b.multiply(b.cast(new, old.dtype), 1 - momentum)
            running.append(b.add(b.multiply(old, momentum), fresh))
    y = b.batch_norm(cells, mean, variance, scale, bias, eps=epsilon)
    return b.reshape(y, x.shape) if x.ndim == 1 else y, *running


@operator("InstanceNormalization")
def instance_norm(b: Builder, x: Value, scale: Value, bias: Value, *, epsilon: float) -> Value:
    return b.group_norm(x, x.shape[1], scale, bias, eps=epsilon)


@operator("GroupNormalization", ignores="stash_type")
def group_norm(
    b: Builder, x: Value, scale: Value, bias: Value, *, epsilon: float, num_groups: int
) -> Value:
    if b.node.opset < 21 and scale.size == num_groups:
        groups = np.arange(x.shape[1]) // (x.shape[1] // num_groups)
        scale, bias = b.take(scale, groups, 0), b.take(bias, groups, 0)
    return b.group_norm(x, num_groups, scale, bias, eps=epsilon)


@operator("LayerNormalization RMSNormalization", ignores="stash_type")
def layer_norm(
    b: Builder,
    x: Value,
    scale: Any = None,
    bias: Any = None,
    *,
    epsilon: float,
    axis: int = -1,
    axes: Axes = (),
) -> Any:
    """`axes` is for one that was found spelled out."""
    axes = axes or tuple(range(axis_of(axis, x.ndim), x.ndim))
    norm = b.layer_norm if b.node.operator == "LayerNormalization" else b.rms_norm
    parameters = [given for given in (scale, bias) if given is not None]
    if all(given.shape == x.shape[axes[0] :] for given in parameters):
        y = norm(x, *parameters, axis=axes, eps=epsilon)
    else:
        y = b.multiply(norm(x, axis=axes, eps=epsilon), scale)
        y = y if bias is None else b.add(y, bias)
    if not any(b.node.outputs[1:]):
        return y
    x = b.cast(x, np.float32)
    mean = _mean(b, x, axes)
    return y, mean, b.rsqrt(b.add(_mean(b, b.square(b.subtract(x, mean)), axes), epsilon))


@operator("LpNormalization", p=(1, 2))
def lp_norm(b: Builder, x: Value, *, axis: int, p: int) -> Value:
    cells = b.widened(x)
    length = _REDUCTIONS[f"ReduceL{p}"](b, cells, (axis_of(axis, x.ndim),))
    return b.cast(b.where(b.equal(length, 0), 0, b.divide(cells, length)), x.dtype)


@operator("LRN")
def local_response_norm(
    b: Builder, x: Value, *, alpha: float, beta: float, bias: float, size: int
) -> Value:
    cells = b.reshape(b.widened(x), (x.shape[0], 1, x.shape[1], math.prod(x.shape[2:])))
    padding = [((size - 1) // 2, size // 2), (0, 0)]
    means = b.average_pool(b.square(cells), (size, 1), stride=1, padding=padding)
    divisors = b.power(b.add(b.multiply(means, alpha), bias), beta)
    return b.reshape(b.cast(b.divide(cells, divisors), x.dtype), x.shape)
