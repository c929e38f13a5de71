"""Describes a `Gemm`'s operands to Hopper's copy engine: the host's half of tensor_map.cl."""

import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from graphconv.kernels.common.divisor import ceil_div
from graphconv.kernels.common.strided import Strided
from graphconv.kernels.gemm.spec import Gemm

BLOCK = 64
"""Positions in a box, and lines in a block of features."""
LINE_BYTES = 128
ALIGNMENT_BYTES = 16
"""Of strides and offsets."""
_SECTOR_BYTES = 32
DIMENSIONS = 5
MAX_STEP = 8
MAX_BOX = 256
MAP_BYTES = 128


class Dimension(NamedTuple):
    size: int
    stride: int
    box: int = 1
    step: int = 1


class Flaws(NamedTuple):
    """Of a map's lines, which slow the copy engine."""

    ragged_share: float
    straddles_lines: bool
    straddles_sectors: bool


@dataclass(frozen=True)
class TensorMap:
    itemsize: int
    offset: int
    dimensions: tuple[Dimension, ...]

    @cached_property
    def alignment(self) -> int:
        """Of the lines, in bytes up to 16. Zero if this is no valid map."""
        line, *outer = self.dimensions
        strides = [self.itemsize * dimension.stride for dimension in outer if dimension.size > 1]
        is_valid = (
            (line.stride == 1 or line.size == 1)
            and all(d.size == 1 for d in self.dimensions[DIMENSIONS:])
            and all(stride < 2**40 for stride in strides)
            and all(d.step <= MAX_STEP and d.box * d.step <= MAX_BOX for d in outer)
        )
        return is_valid * math.gcd(ALIGNMENT_BYTES, self.itemsize * self.offset, *strides)

    @property
    def suits_engine(self) -> bool:
        return self.alignment == ALIGNMENT_BYTES

    @property
    def copy_bytes(self) -> int:
        """Of one copy in box_copy.cl, or zero if that cannot take it. It does not round to TF32."""
        whole = math.gcd(self.alignment, self.itemsize * self.dimensions[0].size)
        return whole if self.alignment and whole >= 8 and self.itemsize < 4 else 0

    @cached_property
    def flaws(self) -> Flaws:
        line, *outer = self.dimensions
        ragged_share = (line.size % line.box != 0) / ceil_div(line.size, line.box)
        alignment = math.gcd(line.box, *(d.stride for d in outer if d.size > 1))
        straddles_lines = alignment < line.box
        straddles_sectors = self.itemsize * alignment < _SECTOR_BYTES
        return Flaws(ragged_share, straddles_lines, straddles_sectors)

    def trimmed(self, dimension: int, count: int) -> "TensorMap":
        """With a box of at most `count` along `dimension`, the outermost that it spans."""
        dimensions = list(self.dimensions)
        dimensions[dimension] = dimensions[dimension]._replace(
            box=min(dimensions[dimension].box, count)
        )
        return replace(self, dimensions=tuple(dimensions))

    @property
    def box_bytes(self) -> int:
        return self.itemsize * math.prod(d.box for d in self.dimensions)

    def fields(self) -> dict[str, Any]:
        dimensions = (*self.dimensions, *[Dimension(1, 0)] * DIMENSIONS)[:DIMENSIONS]
        strides = [self.itemsize * d.stride if d.size > 1 else ALIGNMENT_BYTES for d in dimensions]
        return {
            "offset": self.offset,
            "stride": strides[1:],
            "size": [d.size for d in dimensions],
            "box": [d.box * d.step for d in dimensions],
            "step": [d.step for d in dimensions],
            "shifts": sum(d.box.bit_length() - 1 << 8 * i for i, d in enumerate(dimensions[1:])),
        }


def line_length(gemm: Gemm) -> int:
    return LINE_BYTES // gemm.dtype.itemsize


def step_depth(gemm: Gemm) -> int:
    """Terms or positions in a step. Few channels take half lines, as ragged ones are slow."""
    line = line_length(gemm)
    return line // 2 if gemm.gathers and gemm.channels <= line // 2 else line


def image_steps(gemm: Gemm) -> tuple[int, ...]:
    """The image map's coordinates per position: 1 where the map's stride can do the skipping."""

    def skips_in_map(i: int) -> bool:
        return gemm.taps[i] <= 1 and all(phase.origin[i] == 0 for phase in gemm.phases)

    return tuple(1 if skips_in_map(i) else axis.stride for i, axis in enumerate(gemm.axes))


def box_shape(gemm: Gemm) -> tuple[int, ...]:
    """A box's extent on each axis, then on the batch."""
    return _box_shape((*gemm.positions, gemm.batch), (*image_steps(gemm), 1))


@lru_cache(maxsize=256)
def _box_shape(counts: tuple[int, ...], steps: tuple[int, ...]) -> tuple[int, ...]:
    powers = [1 << shift for shift in range(BLOCK.bit_length())]
    shapes = [
        shape
        for shape in itertools.product(powers, repeat=len(counts))
        if math.prod(shape) == BLOCK
        and all(
            box == 1 or (box * step <= MAX_BOX and step <= MAX_STEP)
            for box, step in zip(shape, steps, strict=True)
        )
    ]
    # The fewest boxes; then the most compact in memory.
    return min(shapes, key=lambda s: (math.prod(map(ceil_div, counts, s)), s[-1], *s[:-1]))


def has_flat_boxes(gemm: Gemm) -> bool:
    """Whether a box is one run of cells along the only axis."""
    return box_shape(gemm) == (BLOCK, 1) and image_steps(gemm) == (1,)


def box_counts(gemm: Gemm) -> tuple[int, ...]:
    return tuple(map(ceil_div, (*gemm.positions, gemm.batch), box_shape(gemm)))


def _positions_map(
    gemm: Gemm, view: Strided, offset: int, channels: int, axes: list[Dimension]
) -> TensorMap:
    line = Dimension(channels, view.channel, step_depth(gemm))
    batch = Dimension(gemm.batch, view.outer, box_shape(gemm)[-1])
    dimensions = (line, *reversed(axes), batch, Dimension(gemm.groups, view.group))
    return TensorMap(gemm.dtype.itemsize, view.offset + offset, dimensions)


def image_map(gemm: Gemm) -> TensorMap:
    axes = []
    for axis, stride, box, step in zip(
        gemm.axes, gemm.image.axes, box_shape(gemm), image_steps(gemm), strict=False
    ):
        skip = axis.stride // step
        axes.append(
            Dimension(ceil_div(axis.size, skip), stride * skip, box, step if box > 1 else 1)
        )
    return _positions_map(gemm, gemm.image, 0, gemm.channels, axes)


def grid_map(gemm: Gemm) -> TensorMap:
    axes = list(map(Dimension, gemm.positions, gemm.grid.axes, box_shape(gemm)))
    return _positions_map(gemm, gemm.grid, gemm.phases[0].grid_offset, gemm.features, axes)


def filter_is_transposed(gemm: Gemm) -> bool:
    return gemm.filter.outer == 1 and gemm.filter.channel != 1


def tap_coordinates(gemm: Gemm) -> tuple[int, list[int], list[int]]:
    """All taps lie along one dimension: its stride, each axis's step, and each phase's start."""
    steps = [s * (taps > 1) for s, taps in zip(gemm.filter.axes, gemm.taps, strict=True)]
    starts = [phase.filter_offset * all(phase.taps) for phase in gemm.phases]
    unit = math.gcd(*steps, *starts) or ALIGNMENT_BYTES
    return unit, [step // unit for step in steps], [start // unit for start in starts]


def filter_map(gemm: Gemm, columns: int) -> TensorMap:
    view = gemm.filter
    unit, steps, starts = tap_coordinates(gemm)
    last_tap = max(
        start + sum(max(taps - 1, 0) * step for taps, step in zip(phase.taps, steps, strict=True))
        for start, phase in zip(starts, gemm.phases, strict=True)
    )
    channels = Dimension(gemm.channels, view.channel, step_depth(gemm))
    if filter_is_transposed(gemm):
        line, lines = Dimension(gemm.features, view.outer, BLOCK), channels._replace(box=BLOCK)
    else:
        line, lines = channels, Dimension(gemm.features, view.outer, columns)
    dimensions = (line, Dimension(last_tap + 1, unit), lines, Dimension(gemm.groups, view.group))
    return TensorMap(gemm.dtype.itemsize, view.offset, dimensions)


@lru_cache(maxsize=64)
def operand_maps(gemm: Gemm, columns: int) -> tuple[TensorMap, TensorMap]:
    """The maps of a tile's rows and of its `columns` columns.

    Where no tile has them all, the boxes are trimmed: absent lines are slow, and never stored.
    """
    if not gemm.gathers:
        return grid_map(gemm), image_map(gemm)
    image = image_map(gemm)
    if has_flat_boxes(gemm):
        image = image.trimmed(1, gemm.positions[0])
    return image, filter_map(gemm, min(columns, gemm.features))
