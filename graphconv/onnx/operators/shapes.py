"""Operators that make shapes and rearrange cells."""

import itertools
import math
from typing import Any

import numpy as np

from graphconv.graph.building.checks import any_shape, broadcast_shape
from graphconv.kernels.common.divisor import ceil_div
from graphconv.kernels.common.dtypes import is_float
from graphconv.onnx.builder import Builder, Value
from graphconv.onnx.folding import MOST_CELLS
from graphconv.onnx.network import Array
from graphconv.onnx.operators.table import along, axes_of, axis_of, operator


@operator("Shape", data_inputs=0)
def shape_of(b: Builder, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return np.array(x.shape[start:end], np.int64)


@operator("Size", data_inputs=0)
def size_of(b: Builder, x: Value) -> Value:
    return np.array(x.size, np.int64)


@operator("ConstantOfShape", reads="shape")
def constant_of_shape(b: Builder, shape: Value, *, value: Array | None = None) -> Value:
    cell = np.zeros((), np.float32) if value is None else value.reshape(())
    return np.broadcast_to(cell, any_shape("shape", b.integers(shape, "shape")))


def counting(b: Builder, count: int) -> Value:
    """0, 1, 2 and so on. A long run is made on the device, which knows what it has room for."""
    if any_shape("the length", [count])[0] <= MOST_CELLS:
        return np.arange(count, dtype=np.int64)
    rows = np.arange(0, count, MOST_CELLS, dtype=np.int64)[:, None]
    cells = b.add(rows, np.arange(MOST_CELLS, dtype=np.int64))
    return b.slice(b.reshape(cells, (-1,)), slice(count))


@operator("Range", reads="start limit delta", ignores="stash_type")
def range_of(b: Builder, start: Value, limit: Value, delta: Value) -> Value:
    first, last, step = (b.known(v, "each operand").item() for v in (start, limit, delta))
    is_real = is_float(start.dtype)
    count = math.ceil((last - first) / step) if is_real else -((first - last) // step)
    steps = counting(b, max(count, 0))
    steps = b.cast(steps, np.float64) if is_real else steps
    return b.cast(b.add(b.multiply(steps, step), first), start.dtype)


@operator("Reshape", reads="shape")
def reshape(b: Builder, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    sizes = b.integers(shape, "shape")
    if min(sizes, default=0) < -1 or (not allowzero and 0 in sizes[x.ndim :]):
        raise ValueError(f"shape is {sizes}, which does not describe one")
    return b.reshape(x, [n if n or allowzero else x.shape[i] for i, n in enumerate(sizes)])


@operator("Flatten")
def flatten(b: Builder, x: Value, *, axis: int) -> Value:
    axis = axis if axis == x.ndim else axis_of(axis, x.ndim)
    return b.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze", reads="axes")
def squeeze(b: Builder, x: Value, axes: Any = None) -> Value:
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    dropped = axes_of(b.integers(axes, "axes"), x.ndim) or ones
    if not set(dropped) <= set(ones):
        raise ValueError(f"the axes {dropped} do not all have one cell")
    return b.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


@operator("Unsqueeze", reads="axes")
def unsqueeze(b: Builder, x: Value, axes: Any) -> Value:
    sizes, added = [*x.shape], b.integers(axes, "axes")
    for axis in sorted(axes_of(added, x.ndim + len(added))):
        sizes.insert(axis, 1)
    return b.reshape(x, sizes)


@operator("Transpose")
def transpose(b: Builder, x: Value, *, perm: list[int] | None = None) -> Value:
    return b.transpose(x, perm)


@operator("Concat")
def concat(b: Builder, *operands: Value, axis: int) -> Value:
    return b.concat(operands, axis)


@operator("Split", reads="split")
def split(b: Builder, x: Value, split: Any = None, *, axis: int, num_outputs: int = 0) -> Any:
    axis, count = axis_of(axis, x.ndim), len(b.node.outputs)
    length, sizes = x.shape[axis], b.integers(split, "split")
    if not sizes:
        each = ceil_div(length, count) if num_outputs else length // count
        sizes = [each] * (count - 1) + [length - each * (count - 1) if num_outputs else each]
    if sum(sizes) != length or min(sizes) < 0 or len(sizes) != count:
        raise ValueError(f"an axis of {length} does not split into {count} pieces of {sizes}")
    cuts = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return tuple(b.slice(x, along(axis, slice(*cut))) for cut in cuts)


@operator("Slice", reads="starts ends axes steps")
def sliced(
    b: Builder, x: Value, starts: Any, ends: Any, axes: Any = None, steps: Any = None
) -> Value:
    starts, ends, index = b.integers(starts, "starts"), b.integers(ends, "ends"), {}
    axes = axes_of(b.integers(axes, "axes") or range(len(starts)), x.ndim)
    steps = b.integers(steps, "steps") or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return b.slice(x, tuple(index.get(axis, slice(None)) for axis in range(x.ndim)))


@operator("Gather")
def gather(b: Builder, x: Value, indices: Value, *, axis: int) -> Value:
    axis = axis_of(axis, x.ndim)
    indices = b.checked_indices(indices, x.shape[axis])
    if isinstance(indices, np.ndarray) and indices.size == 1:
        return b.slice(x, (*along(axis, indices.item()), *[None] * indices.ndim))
    return b.take(x, indices, axis)


@operator("GatherElements")
def gather_elements(b: Builder, x: Value, indices: Value, *, axis: int) -> Value:
    axis = axis_of(axis, x.ndim)
    if any(n > x.shape[i] for i, n in enumerate(indices.shape) if i != axis):
        raise ValueError(f"indices is larger than data on an axis other than {axis}")
    x = b.slice(x, tuple(slice(None if i == axis else n) for i, n in enumerate(indices.shape)))
    return b.take_along_axis(x, b.checked_indices(indices, x.shape[axis]), axis)


@operator("GatherND")
def gather_nd(b: Builder, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    if indices.shape[:batch_dims] != x.shape[:batch_dims]:
        raise ValueError(f"the first {batch_dims} axes differ")
    end, batch = batch_dims + indices.shape[-1], math.prod(x.shape[:batch_dims])
    flat, indices = b.cast(np.array(0), np.int64), b.cast(indices, np.int64)
    for place, axis in enumerate(range(batch_dims, end)):
        index = b.checked_indices(b.slice(indices, (..., place)), x.shape[axis])
        flat = b.add(b.multiply(flat, x.shape[axis]), b.remainder(index, x.shape[axis]))
    rows = b.reshape(x, (batch, math.prod(x.shape[batch_dims:end]), math.prod(x.shape[end:])))
    chosen = b.take_along_axis(rows, b.reshape(flat, (batch, flat.size // max(batch, 1), 1)), 1)
    return b.reshape(chosen, indices.shape[:-1] + x.shape[end:])


@operator("Expand", reads="shape")
def expand(b: Builder, x: Value, shape: Value) -> Value:
    wanted = any_shape("shape", b.integers(shape, "shape"))
    return b.broadcast_to(x, broadcast_shape("Expand", [x.shape, wanted]))


@operator("Tile", reads="repeats")
def tile(b: Builder, x: Value, repeats: Value) -> Value:
    for axis, count in zip(range(x.ndim), b.integers(repeats, "repeats"), strict=True):
        if count != 1:
            before, after = x.shape[:axis], x.shape[axis:]
            rows = b.reshape(x, (math.prod(before), 1, math.prod(after)))
            rows = b.broadcast_to(rows, (rows.shape[0], count, rows.shape[2]))
            x = b.reshape(rows, (*before, count * after[0], *after[1:]))
    return x


@operator("Pad", reads="pads axes", mode=("constant", "reflect", "edge", "wrap"))
def pad(b: Builder, x: Value, pads: Any, value: Any = None, axes: Any = None, *, mode: str) -> Any:
    axes, pads = (
        axes_of(b.integers(axes, "axes") or range(x.ndim), x.ndim),
        b.integers(pads, "pads"),
    )
    given = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    pairs = [given.get(axis, (0, 0)) for axis in range(x.ndim)]
    widths = [(max(before, 0), max(after, 0)) for before, after in pairs]
    if min(pads, default=0) < 0:
        shape = [size + sum(pair) for size, pair in zip(x.shape, pairs, strict=True)]
        if min(shape) < 0:
            raise ValueError(f"pads is {pads}, which removes more cells than there are")
        x = b.slice(x, tuple(slice(max(-p, 0), min(q, 0) or None) for p, q in pairs))
        widths = widths if x.size else [(0, n - m) for n, m in zip(shape, x.shape, strict=True)]
    if max(pads, default=0) <= 0:
        return x
    if mode != "constant" or value is None or not np.size(value):
        return b.pad(x, widths, mode)
    value = np.array(value, np.float32) if isinstance(value, float) else value
    if isinstance(value, np.ndarray) and not b.precision.needs_float32(value):
        return b.pad(x, widths, value=value.item())
    inside = b.pad(np.broadcast_to(True, x.shape), widths)
    return b.where(inside, b.pad(x, widths), b.reshape(value, ()))


@operator("Trilu")
def triangle(b: Builder, x: Value, k: Value | None = None, *, upper: int) -> Value:
    rows = b.reshape(counting(b, x.shape[-2]), (x.shape[-2], 1))
    edge = rows if k is None else b.add(rows, b.reshape(k, ()))
    is_kept = (b.greater_equal if upper else b.less_equal)(counting(b, x.shape[-1]), edge)
    return b.where(is_kept, x, 0)


@operator("DepthToSpace", mode=("DCR", "CRD"))
def depth_to_space(b: Builder, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (batch, depth, height, width), n = x.shape, blocksize
    channels = depth // n**2
    parts = (n, n, channels) if mode == "DCR" else (channels, n, n)
    order = (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3)
    blocks = b.transpose(b.reshape(x, (batch, *parts, height, width)), order)
    return b.reshape(blocks, (batch, channels, height * n, width * n))


@operator("SpaceToDepth", mode=("DCR", "CRD"))
def space_to_depth(b: Builder, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (batch, channels, height, width), n = x.shape, blocksize
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    blocks = b.transpose(b.reshape(x, (batch, channels, height // n, n, width // n, n)), order)
    return b.reshape(blocks, (batch, channels * n**2, height // n, width // n))
