"""Convolution in float64 on the host, to verify results against. No result is ever served from it.

An ordinary convolution's x is *wide* and its y *narrow*; a transposed one's are the other way
round. Either way w is (narrow channels, wide channels / groups, *taps), so three matrix products
over blocks of the narrow tensor's cells cover all six cases.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from graphconv.kernels.common.expression import OPERATIONS

if TYPE_CHECKING:
    from graphconv.problem.problem import Problem

Array = NDArray[Any]
Block = tuple[slice, ...]
"""A range of images, then a range of cells per spatial axis."""

BLOCK_ELEMENTS = 2**21
"""The size of a temporary, unless one cell's window is larger."""


def reference(problem: Problem, *operands: Array) -> Array:
    """The unrounded result in float64 (int64 for int8), in the problem's layout."""
    x_layout, w_layout, y_layout = problem.layout
    layouts = {"x": x_layout, "w": w_layout, "y": y_layout}
    arrays = dict(zip(problem.operands, map(np.asarray, operands), strict=True))
    result_name, result_shape, _ = problem.result
    result = arrays[result_name] = np.zeros(result_shape)
    bias = arrays.pop("bias", None)
    # A gradient has its tensor's shape and layout, and takes its place.
    x, w, y = (
        _channels_first(arrays[name] if name in arrays else arrays[f"d{name}"], layout)
        for name, layout in layouts.items()
    )
    wide, narrow = (y, x) if problem.transposed else (x, y)
    windows = _Windows(problem, wide.swapaxes(0, 1), narrow.swapaxes(0, 1), w)
    with np.errstate(invalid="ignore", over="ignore"):
        if problem.direction == "backward_weights":
            windows.fill_weights()
        elif (problem.direction == "forward") == problem.transposed:
            windows.fill_wide()
        else:
            windows.fill_narrow()
        if bias is not None:
            y += bias.astype(np.float64).reshape(-1, *[1] * problem.rank)
        if problem.activation:
            cells, activate = result.reshape(-1), OPERATIONS[problem.activation].meaning
            for start in range(0, cells.size, BLOCK_ELEMENTS):
                block = slice(start, start + BLOCK_ELEMENTS)
                cells[block] = activate(cells[block])
    # Sums of int8 products stay far below 2^53, so float64 held them exactly.
    return result.astype(np.int64) if problem.dtype == np.int8 else result


def reference_bias_gradient(dy: Array, layout: str) -> Array:
    """The sum of dy over everything but its channels, in float64."""
    dy = _channels_first(dy, layout)
    total = np.zeros(dy.shape[1])
    for image in dy:
        total += image.astype(np.float64).reshape(len(total), -1).sum(axis=1)
    return total


def _channels_first(array: Array, layout: str) -> Array:
    return np.moveaxis(array, -1, 1) if layout == "NHWC" else array


class _Windows:
    """The products between views of the form (channels, images, *cells)."""

    def __init__(self, problem: Problem, wide: Array, narrow: Array, weights: Array) -> None:
        self.problem = problem
        self.wide = wide
        self.narrow = narrow
        self.weights = weights
        self.taps = weights.shape[2:]

    def fill_narrow(self) -> None:
        weights = self._weight_matrices()
        for block in self._blocks():
            cells = self.narrow[:, *block]
            cells[...] = (weights @ self._columns(block)).reshape(cells.shape)

    def fill_wide(self) -> None:
        weights = self._weight_matrices().swapaxes(1, 2)
        for block in self._blocks():
            columns = (weights @ self._rows(block)).reshape(self._columns_shape(block))
            for in_columns, in_wide in self._overlaps(block):
                self.wide[in_wide] += columns[in_columns]

    def fill_weights(self) -> None:
        for block in self._blocks():
            part = self._rows(block) @ self._columns(block).swapaxes(1, 2)
            self.weights += part.reshape(self.weights.shape)

    def _weight_matrices(self) -> Array:
        groups = self.problem.groups
        weights = np.ascontiguousarray(self.weights, np.float64)
        return weights.reshape(groups, len(weights) // groups, -1)

    def _rows(self, block: Block) -> Array:
        groups = self.problem.groups
        cells = np.ascontiguousarray(self.narrow[:, *block], np.float64)
        return cells.reshape(groups, len(cells) // groups, -1)

    def _columns_shape(self, block: Block) -> tuple[int, ...]:
        return (len(self.wide), *self.taps, *(part.stop - part.start for part in block))

    def _columns(self, block: Block) -> Array:
        columns = np.zeros(self._columns_shape(block))
        for in_columns, in_wide in self._overlaps(block):
            columns[in_columns] = self.wide[in_wide]
        return columns.reshape(self.problem.groups, math.prod(self.weights.shape[1:]), -1)

    def _blocks(self) -> Iterator[Block]:
        per_cell = max(len(self.wide) * math.prod(self.taps), len(self.narrow))
        room = BLOCK_ELEMENTS // per_cell
        axes: list[list[slice]] = []
        for size in reversed(self.narrow.shape[1:]):
            step = max(1, min(size, room))
            axes.insert(0, [slice(at, min(at + step, size)) for at in range(0, size, step)])
            room //= max(size, 1)
        return itertools.product(*axes)

    def _overlaps(self, block: Block) -> Iterator[tuple[tuple[Any, ...], tuple[slice, ...]]]:
        """For each tap that meets the wide tensor: where, in the columns and in that tensor."""
        images, *cells = block
        per_axis = [list(self._axis_overlaps(axis, part)) for axis, part in enumerate(cells)]
        everything = slice(None)
        for overlap in itertools.product(*per_axis):
            taps, in_block, in_wide = zip(*overlap, strict=True)
            yield (everything, *taps, everything, *in_block), (everything, images, *in_wide)

    def _axis_overlaps(self, axis: int, part: slice) -> Iterator[tuple[int, slice, slice]]:
        stride = self.problem.stride[axis]
        for tap in range(self.taps[axis]):
            # Narrow cell i meets wide cell i * stride + shift.
            shift = tap * self.problem.dilation[axis] - self.problem.padding[axis][0]
            first = max(part.start, -(shift // stride))
            last = min(part.stop - 1, (self.wide.shape[2 + axis] - 1 - shift) // stride)
            if first <= last:
                in_block = slice(first - part.start, last - part.start + 1)
                yield (
                    tap,
                    in_block,
                    slice(first * stride + shift, last * stride + shift + 1, stride),
                )
