"""Which index of a convolution the lanes lie along, and the tile of sums in registers."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from graphconv.kernels.common.divisor import ceil_div, round_up
from graphconv.kernels.common.dtypes import accumulator
from graphconv.kernels.common.strided import cpu_width
from graphconv.kernels.common.target import Target
from graphconv.kernels.direct.spec import Direct

# The indices of blocks.cl. The three axes come first, and their taps last.
PACKETS, CHANNELS, IMAGES, FEATURES, TAPS = 3, 4, 5, 6, 7
_SLIDE = 5
_TILES_IN_32_REGISTERS, _TILES_IN_16 = ((4, 6), (3, 8), (2, 8), (2, 7)), ((4, 3), (3, 4), (2, 6))
_LOCAL_BYTES = 256 * 1024


def lane_count(job: Direct, target: Target) -> int:
    return max(cpu_width(target, job.dtype), 4)


def local_vectors(job: Direct, target: Target, most_bytes: int = _LOCAL_BYTES) -> int:
    size = min(target.device.local_bytes, most_bytes, _LOCAL_BYTES)
    return size // (lane_count(job, target) * accumulator(job.dtype).itemsize)


class Tile(NamedTuple):
    features: int
    run: int
    """Positions of a gather, or terms of a weight gradient."""
    slide: int = 1
    """The most products that share their loads."""
    joined: int = 1
    """Terms of a run that are neighbouring taps."""


def _tile(job: Direct, target: Target) -> Tile:
    """The one that wastes the fewest sums and loads."""
    along = job.axes[2]
    terms = job.channels * job.taps
    if job.features > 1:
        length = terms if job.correlates else ceil_div(along.positions, along.up)
        shapes = _TILES_IN_32_REGISTERS if target.device.vector_width >= 16 else _TILES_IN_16

        def cost(tile: Tile) -> float:
            sums = round_up(job.features, tile.features) * round_up(length, tile.run)
            return sums * (1 + 0.3 / tile.features + 0.3 / tile.run)

        return min((Tile(*shape) for shape in shapes), key=cost)
    if along.advance > 1 or along.down > 2 or along.taps == 1:
        return Tile(1, 8)
    if not job.correlates:
        return Tile(1, 8, _SLIDE)

    def sliding_cost(tile: Tile) -> float:
        sums = round_up(terms // along.taps * round_up(along.taps, tile.joined), tile.run)
        return sums * (1 + 0.2 / tile.joined)

    rows = ((9, 3), (10, 5), (8, 4), (8, 8))
    return min((Tile(1, run, _SLIDE, joined) for run, joined in rows), key=sliding_cost)


@dataclass(frozen=True)
class Side:
    """A view as boxes.cl takes it."""

    offset: int
    strides: tuple[int, ...]
    sizes: tuple[int, ...]
    lane: int
    lane_size: int
    lane_step: int
    itemsize: int

    @cached_property
    def order(self) -> list[int]:
        """Of a box's indices in memory, outermost first."""
        return sorted(range(IMAGES), key=lambda i: (self.sizes[i] > 1, -self.strides[i]))


@dataclass(frozen=True)
class Lanes:
    job: Direct
    index: int
    width: int
    tile: Tile

    @cached_property
    def extents(self) -> tuple[int, ...]:
        """Of each index, for one lane."""
        job = self.job
        extents = [axis.positions for axis in job.axes]
        extents += [job.groups, job.channels, job.batch, job.features]
        up = job.axes[self.index].up if self.index < PACKETS else 1
        extents[self.index] = round_up(ceil_div(extents[self.index], self.width), up)
        return (*extents, *(axis.taps for axis in job.axes))

    @cached_property
    def units(self) -> tuple[int, ...]:
        """What each index's block is a multiple of."""
        deep, wide, along = (axis.up for axis in self.job.axes)
        along *= 1 if self.job.correlates else self.tile.run
        return (deep, wide, along, 1, 1, 1, self.tile.features, 1, 1, 1)

    @cached_property
    def products(self) -> float:
        """Of vectors, with those that only fill a tile."""
        phases = math.prod(axis.up for axis in self.job.axes)
        return math.prod(map(round_up, self.extents, self.units)) / phases

    @cached_property
    def source(self) -> Side:
        return self._side(is_source=True)

    @cached_property
    def grid(self) -> Side:
        return self._side(is_source=False)

    def _side(self, is_source: bool) -> Side:
        job, index = self.job, self.index
        view = job.source if is_source else job.grid
        strides = [axis.source if is_source else axis.grid for axis in job.axes]
        strides += [view.group, view.channel, view.outer]
        sizes = [axis.size if is_source else axis.positions for axis in job.axes]
        sizes += [job.groups, job.channels if is_source else job.features, job.batch]
        size, stride, step = sizes[index], strides[index], 1
        if index >= PACKETS:
            sizes[index], strides[index] = self.extents[index], stride * self.width
        else:
            axis, strip = job.axes[index], self.extents[index]
            step = strip * axis.down // axis.up if is_source else strip
        itemsize = view.tensor.dtype.itemsize
        return Side(view.offset, tuple(strides), tuple(sizes), step * stride, size, step, itemsize)


def lane_choices(job: Direct, target: Target) -> list[Lanes]:
    """Those that leave few lanes idle."""
    width, tile = lane_count(job, target), _tile(job, target)
    choices = [Lanes(job, index, width, tile) for index in (PACKETS, IMAGES, 0, 1, 2)]
    fewest = min(lanes.products for lanes in choices)
    if choices[0].products == fewest and job.channels == job.features == 1:
        return choices[:1]  # nothing is gained by sharing a weight that one sum uses
    return [lanes for lanes in choices if lanes.products <= 1.3 * fewest]
