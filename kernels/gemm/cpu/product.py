"""A `Gemm` as the CPU kernel sees it: result[row, column] = left[row, :] . right[:, column].

Columns lie along the vectors. They are the features or, when transposed, the image's free index.
"""

import math
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache

from graphconv.kernels.common.divisor import ceil_div
from graphconv.kernels.common.dtypes import INT32, accumulator
from graphconv.kernels.common.strided import Strided
from graphconv.kernels.gemm.spec import MAX_RANK, Gemm

TILE_ROWS = 6
SHARED_POSITIONS = 384
"""That a work-item may read and still leave in the cache for the next group."""
_CACHE_LINE_BYTES = 64
_CACHED_BYTES = 256 * 1024
_LEAST_SKIPPED_CHANNELS = 128
_LEAST_SKIPPED_SHARE = 0.04


class Extent(IntEnum):
    """Places in the kernel's list of radices. The last two have one for each axis."""

    ONE = 0
    BATCH = 1
    CHANNELS = 2
    FEATURES = 3
    POSITIONS = 4
    TAPS = POSITIONS + MAX_RANK


@dataclass(slots=True)
class Digit:
    extent: int
    count: int
    """The most that any phase has."""
    strides: tuple[int, int, int]
    """In the image, the filter and the grid."""
    axis: int = 0
    step: int = 0
    """Image cells per unit."""


@dataclass(slots=True)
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


@dataclass(slots=True)
class Operand:
    view: int
    """Which of a digit's strides apply."""
    along_depth: bool
    step: int
    loads: float
    """To fill one packed vector."""
    in_place: bool
    prefetched: bool


@dataclass(slots=True)
class Product:
    rows: Index
    columns: Index
    depth: Index
    left: Operand
    right: Operand
    result_view: int
    padding_share: float
    """Of the products, those that have a padding cell. Approximate."""
    skips_padding: bool
    """Slices hold one tap, so that tiles which see only padding can be left out."""


IMAGE, FILTER, GRID = range(3)


def views(gemm: Gemm) -> tuple[Strided, Strided, Strided]:
    return gemm.image, gemm.filter, gemm.grid


def _index(digits: list[Digit]) -> Index:
    # A digit that counts to one stays, since a phase may count it to zero.
    units = [Digit(digit.extent, 1, (0, 0, 0)) for digit in digits if digit.count == 1]
    counting = [digit for digit in digits if digit.count != 1]
    return Index((*counting, *units), math.prod(digit.count for digit in digits))


def _positions(gemm: Gemm, batch_first: bool) -> Index:
    digits = [Digit(Extent.BATCH, gemm.batch, (gemm.image.outer, 0, gemm.grid.outer))]
    for i, (axis, count) in enumerate(zip(gemm.axes, gemm.positions, strict=True)):
        strides = (gemm.image.axes[i] * axis.stride, 0, gemm.grid.axes[i])
        digits.append(Digit(Extent.POSITIONS + i, count, strides, i, axis.stride))
    batch, *axes = digits
    return _index([batch, *axes[::-1]] if batch_first else [*axes[::-1], batch])


def terms_of(gemm: Gemm, channels_first: bool) -> Index:
    taps = []
    for i, (axis, count) in enumerate(zip(gemm.axes, gemm.taps, strict=True)):
        strides = (gemm.image.axes[i] * axis.dilation, gemm.filter.axes[i], 0)
        taps.append(Digit(Extent.TAPS + i, count, strides, i, axis.dilation))
    taps.reverse()
    channels = Digit(Extent.CHANNELS, gemm.channels, (gemm.image.channel, gemm.filter.channel, 0))
    return _index([channels, *taps] if channels_first else [*taps, channels])


def _loads(index: Index, view: int, step: int, width: int) -> float:
    run = index.run(view, step)
    crossings = 0.0 if run % width == 0 or run == index.count else (width - 1) / run
    return (1 + crossings) * (1 + step) / 2 * width / min(max(index.count, 1), width)


def _operand(gemm: Gemm, view: int, free: Index, depth: Index, width: int, left: bool) -> Operand:
    """The cheapest way to read an operand. The right one must be transposed if read by depth."""
    ways = [
        (_loads(index, view, step, width), along, step)
        for along, index in ((True, depth), (False, free))
        for step in (1, 2)
    ]
    loads, along, step = min(ways, key=lambda way: way[0] + (way[1] and not left))
    shares_lines = 2 * abs(depth.digits[0].strides[view]) * gemm.dtype.itemsize < _CACHE_LINE_BYTES
    in_place = left and shares_lines and gemm.dtype == accumulator(gemm.dtype)
    if view == IMAGE and gemm.padded and not gemm.gathers:
        in_place = False  # nearly every slice of positions meets the padding
    if gemm.dtype == INT32:
        in_place = False  # words of int8 are changed as they are packed: see dot.cl
    if in_place:
        loads, along, step = min(ways[:2])
    # Overlapping windows find most of their cells in the cache, but not 3x3 ones at stride 2.
    reread = math.prod(gemm.taps) > 2.5 * math.prod(axis.stride for axis in gemm.axes)
    cached = views(gemm)[view].tensor.nbytes < _CACHED_BYTES
    prefetched = not cached and not (view == IMAGE and gemm.gathers and reread)
    return Operand(view, along, step, loads, in_place, prefetched)


def groups_share_lines(gemm: Gemm) -> bool:
    """Whether a large image has so few channels in a group that its neighbours fill the lines."""
    narrow = gemm.image.group * gemm.dtype.itemsize <= _CACHE_LINE_BYTES
    return gemm.groups > 1 and narrow and gemm.image.tensor.nbytes >= _CACHED_BYTES


def _padding_share(gemm: Gemm) -> float:
    phase, inside = max(gemm.phases, key=lambda phase: math.prod(phase.taps)), 1.0
    for axis, positions, taps, origin in zip(
        gemm.axes, phase.positions, phase.taps, phase.origin, strict=True
    ):
        reach = (taps - 1) * axis.dilation
        last = origin + (positions - 1) * axis.stride + max(reach, 0)
        overhangs = (max(-origin - min(reach, 0), 0), max(last + 1 - axis.size, 0))
        gap = max(abs(axis.dilation), 1)
        outside = sum(ceil_div(cells, axis.stride) * (cells / gap + 1) / 2 for cells in overhangs)
        inside *= max(1 - outside / max(positions * taps, 1), 0.1)
    return 1 - inside


@lru_cache(maxsize=4)
def product_of(gemm: Gemm, transposed: bool, width: int) -> Product:
    padding_share = _padding_share(gemm) if gemm.padded else 0.0
    skips_padding = (
        gemm.gathers
        and not transposed
        and gemm.image.channel == gemm.grid.channel == 1
        and gemm.channels >= _LEAST_SKIPPED_CHANNELS
        and padding_share >= _LEAST_SKIPPED_SHARE
    )
    # A tile of one position in several images is all padding, or has none.
    positions = _positions(gemm, batch_first=skips_padding and gemm.batch >= TILE_ROWS)
    # As rows or columns, the terms of one tap are kept together so that they share padding masks.
    terms = terms_of(gemm, gemm.image.channel == 1 or (gemm.padded and not gemm.gathers))
    strides = (0, gemm.filter.outer, gemm.grid.channel)
    features = _index([Digit(Extent.FEATURES, gemm.features, strides)])
    if gemm.gathers:
        free, depth, other, result = positions, terms, FILTER, GRID
    else:
        free, depth, other, result = terms, positions, GRID, FILTER
    sides = [(IMAGE, free), (other, features)]
    (left, rows), (right, columns) = reversed(sides) if transposed else sides
    return Product(
        rows,
        columns,
        depth,
        _operand(gemm, left, rows, depth, width, left=True),
        _operand(gemm, right, columns, depth, width, left=False),
        result,
        padding_share,
        skips_padding,
    )
