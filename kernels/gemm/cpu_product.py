"""A `Gemm` as the CPU kernel sees it: result[row, column] = left[row, :] . right[:, column].

Columns lie along the vectors. They are the features or, when transposed, the image's free index.
"""

import math
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache

from graphconv.kernels.gemm.spec import MAX_RANK, Gemm, View

CACHE_LINE_BYTES = 64


class Extent(IntEnum):
    """Places in the kernel's list of radices. The last two have one for each axis."""

    ONE = 0
    BATCH = 1
    CHANNELS = 2
    FEATURES = 3
    POSITIONS = 4
    TAPS = POSITIONS + MAX_RANK


@dataclass(frozen=True)
class Digit:
    extent: int
    count: int
    """The most that any phase has."""
    strides: tuple[int, int, int]
    """In the image, the filter and the grid."""
    axis: int = 0
    step: int = 0
    """Image cells per unit."""


@dataclass(frozen=True)
class Index:
    digits: tuple[Digit, ...]
    """Fastest first. Those that only count to one come last."""
    count: int

    def run(self, view: int, step: int = 1) -> int:
        """How many consecutive values lie `step` elements apart in a view."""
        length = 1
        for digit in self.digits:
            if digit.strides[view] != step * length:
                break
            length *= digit.count
        return length


@dataclass(frozen=True)
class Operand:
    view: int
    """Which of a digit's strides apply."""
    along_depth: bool
    step: int
    loads: float
    """To fill one packed vector."""
    run: int
    """Elements that packing reads in sequence."""
    in_place: bool = False


@dataclass(frozen=True)
class Product:
    rows: Index
    columns: Index
    depth: Index
    left: Operand
    right: Operand
    result_view: int


IMAGE, FILTER, GRID = range(3)


def views(gemm: Gemm) -> tuple[View, View, View]:
    return gemm.image, gemm.filter, gemm.grid


def _index(digits: list[Digit]) -> Index:
    # A digit that counts to one stays, since a phase may count it to zero.
    units = [Digit(digit.extent, 1, (0, 0, 0)) for digit in digits if digit.count == 1]
    counting = [digit for digit in digits if digit.count != 1]
    return Index((*counting, *units), math.prod(digit.count for digit in digits))


def _positions(gemm: Gemm) -> Index:
    digits = [Digit(Extent.BATCH, gemm.batch, (gemm.image.outer, 0, gemm.grid.outer))]
    for i, (axis, count) in enumerate(zip(gemm.axes, gemm.positions, strict=True)):
        strides = (gemm.image.axes[i] * axis.stride, 0, gemm.grid.axes[i])
        digits.append(Digit(Extent.POSITIONS + i, count, strides, i, axis.stride))
    return _index(digits[::-1])


def _terms(gemm: Gemm) -> Index:
    taps = []
    for i, (axis, count) in enumerate(zip(gemm.axes, gemm.taps, strict=True)):
        strides = (gemm.image.axes[i] * axis.dilation, gemm.filter.axes[i], 0)
        taps.append(Digit(Extent.TAPS + i, count, strides, i, axis.dilation))
    taps.reverse()
    channels = Digit(Extent.CHANNELS, gemm.channels, (gemm.image.channel, gemm.filter.channel, 0))
    # As rows or columns, the terms of one tap are kept together so that they share padding masks.
    channels_first = gemm.image.channel == 1 or (gemm.padded and not gemm.gathers)
    return _index([channels, *taps] if channels_first else [*taps, channels])


def _loads(index: Index, view: int, step: int, width: int) -> float:
    run = index.run(view, step)
    crossings = 0.0 if run % width == 0 or run == index.count else (width - 1) / run
    return (1 + crossings) * step * width / min(max(index.count, 1), width)


def _operand(view: int, free: Index, depth: Index, width: int, transposing: float) -> Operand:
    """The cheapest way to load an operand, where `transposing` is the cost of going by depth."""
    ways = [
        Operand(view, along, step, _loads(index, view, step, width), index.run(view, step))
        for along, index in ((True, depth), (False, free))
        for step in (1, 2)
    ]
    return min(ways, key=lambda way: way.loads + transposing * way.along_depth)


def _left(gemm: Gemm, view: int, rows: Index, depth: Index, width: int) -> Operand:
    """Rows are read in place if successive depths share cache lines."""
    packed = _operand(view, rows, depth, width, transposing=0)
    line = CACHE_LINE_BYTES // gemm.dtype.itemsize
    near = abs(depth.digits[0].strides[view]) * 2 < line
    if gemm.dtype.itemsize < 4 or not near:
        return packed
    step = 2 if depth.run(view, 2) > 1 else 1
    return Operand(view, True, step, _loads(depth, view, step, width), depth.run(view, step), True)


@lru_cache(maxsize=256)
def product_of(gemm: Gemm, transposed: bool, width: int) -> Product:
    strides = (0, gemm.filter.outer, gemm.grid.channel)
    features = _index([Digit(Extent.FEATURES, gemm.features, strides)])
    if gemm.gathers:
        free, depth, other, result = _positions(gemm), _terms(gemm), FILTER, GRID
    else:
        free, depth, other, result = _terms(gemm), _positions(gemm), GRID, FILTER
    sides = [(IMAGE, free), (other, features)]
    (left, rows), (right, columns) = reversed(sides) if transposed else sides
    return Product(
        rows,
        columns,
        depth,
        _left(gemm, left, rows, depth, width),
        _operand(right, columns, depth, width, transposing=1),
        result,
    )
