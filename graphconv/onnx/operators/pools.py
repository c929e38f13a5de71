"""Pools."""

import math
from typing import Any

import numpy as np

from graphconv.onnx.builder import Builder, Value
from graphconv.onnx.operators.shapes import counting
from graphconv.onnx.operators.table import operator
from graphconv.onnx.operators.windows import AUTO_PADS, Windows


@operator("GlobalAveragePool GlobalMaxPool")
def global_pool(b: Builder, x: Value) -> Value:
    reduce = b.max if b.node.operator == "GlobalMaxPool" else b.mean
    return reduce(x, tuple(range(2, x.ndim)), keepdims=True)


@operator("AveragePool", auto_pad=AUTO_PADS, attributes=Windows.ATTRIBUTES)
def average_pool(
    b: Builder, x: Value, *, count_include_pad: int, ceil_mode: int = 0, **geometry: Any
) -> Value:
    windows = Windows.of(x.shape, geometry["kernel_shape"], **geometry)
    options = windows.options(windows.padding()) | {"ceil_mode": bool(ceil_mode)}
    if ceil_mode and count_include_pad and windows.overhangs_with_gaps():
        # ONNX's tests count the taps past the padding. ONNX Runtime does not, and nor does PyTorch,
        # whose exports have no dilation.
        raise ValueError(
            "AveragePool with dilations, ceil_mode and count_include_pad is not supported where a "
            "window passes the padding, since runtimes disagree on its divisor"
        )
    return b.average_pool(x, windows.taps, count_include_pad=bool(count_include_pad), **options)


@operator("MaxPool", auto_pad=AUTO_PADS, attributes=Windows.ATTRIBUTES)
def max_pool(
    b: Builder, x: Value, *, ceil_mode: int = 0, storage_order: int = 0, **geometry: Any
) -> Any:
    windows = Windows.of(x.shape, geometry["kernel_shape"], **geometry)
    y = b.max_pool(x, windows.taps, ceil_mode=bool(ceil_mode), **windows.options(windows.padding()))
    if not any(b.node.outputs[1:]):
        return y
    return y, _winners(b, x, windows, y.shape, bool(storage_order))


def _winners(
    b: Builder, x: Value, windows: Windows, shape: tuple[int, ...], by_columns: bool
) -> Value:
    """Where in all of x each window's first largest cell lies."""
    rank, planes, pixels = len(windows.cells), math.prod(shape[:2]), math.prod(windows.cells)
    read: Value = np.zeros((), np.int64)
    reported = read
    for axis, (before, _) in enumerate(windows.padding()):
        count, gap = windows.cells[axis], windows.dilations[axis]
        starts = b.multiply(counting(b, shape[2 + axis]), windows.strides[axis])
        starts = b.reshape(b.subtract(starts, before), (-1, *[1] * (2 * rank - 1 - axis)))
        taps = b.multiply(counting(b, windows.taps[axis]), gap)
        cells = b.add(starts, b.reshape(taps, (-1, *[1] * (rank - 1 - axis))))
        # A tap in the padding repeats the nearest one that is not.
        last = b.subtract(count - 1, b.remainder(b.subtract(count - 1, starts), gap))
        cells = b.clip(cells, b.remainder(starts, gap), last)
        read = b.add(b.multiply(read, count), cells)
        column_step = math.prod(windows.cells[:axis])
        reported = b.add(reported, b.multiply(cells, column_step)) if by_columns else read
    table = (1, math.prod(shape[2:]), math.prod(windows.taps))
    seen = b.take(b.reshape(x, (planes, pixels)), b.reshape(read, table[1:]), 1)
    found = b.take_along_axis(b.reshape(reported, table), b.argmax(seen, 2, keepdims=True), 2)
    firsts = b.reshape(b.multiply(counting(b, planes), pixels), (planes, 1, 1))
    return b.reshape(b.add(found, firsts), shape)
