"""How a direct convolution is cut into blocks, and where they lie in local memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from graphconv.kernels.common.divisor import ceil_div, round_up
from graphconv.kernels.direct.cpu.lanes import (
    CHANNELS,
    FEATURES,
    IMAGES,
    PACKETS,
    TAPS,
    Lanes,
    Side,
)

MOST_STEPS, MOST_UP = 4096, 64
LINE_BYTES = 64
_ITEMS_PER_CORE = 8
_BOXES_IN_A_CHUNK = 4
"""At least, since the first of them is not prefetched."""


@dataclass(frozen=True)
class Blocking:
    lanes: Lanes
    blocks: tuple[int, ...]
    """The size of a block of each index."""
    cores: int
    splits: bool
    """Whether a weight gradient may be summed in parts."""

    @cached_property
    def counts(self) -> list[int]:
        """Of the blocks of each index."""
        return [*map(ceil_div, self.lanes.extents, self.blocks)]

    @cached_property
    def cells(self) -> list[int]:
        """Of the source in a box, on each axis."""
        axes = zip(self.lanes.job.axes, self.blocks, self.blocks[TAPS:], strict=False)
        return [((n - 1) * a.down + (taps - 1) * a.dilation) // a.up + 1 for a, n, taps in axes]

    @property
    def positions(self) -> int:
        return math.prod(self.blocks[:PACKETS])

    @cached_property
    def terms(self) -> int:
        """In a block. Those of a weight gradient fill whole runs."""
        tile, taps = self.lanes.tile, self.blocks[-1]
        rows = self.blocks[CHANNELS] * math.prod(self.blocks[TAPS:-1])
        if self.lanes.job.correlates:
            return round_up(rows * round_up(taps, tile.joined), tile.run)
        return rows * taps

    @property
    def filters(self) -> int:
        return self.blocks[PACKETS] * self.blocks[FEATURES]

    @property
    def plane(self) -> int:
        """Odd, to spread the channels over the cache's sets."""
        return math.prod(self.cells) | 1

    @property
    def grid_at(self) -> int:
        return self.blocks[PACKETS] * self.blocks[CHANNELS] * self.plane

    @property
    def weights_at(self) -> int:
        return self.grid_at + self.filters * (self.positions | 1)

    @cached_property
    def vectors(self) -> int:
        """Of local memory."""
        lanes, weights = self.lanes, self.filters * self.terms
        if lanes.job.correlates:
            return self.weights_at + 2 * weights
        return self.weights_at + ceil_div(weights, 1 if lanes.index == PACKETS else lanes.width)

    def excess(self, local_vectors: int) -> float:
        """Above 1, it does not fit."""
        steps = max(self.terms, self.positions * self.lanes.job.correlates)
        return max(self.vectors / local_vectors, steps / MOST_STEPS)

    @cached_property
    def passes(self) -> int:
        """Blocks of the channels and the taps."""
        return self.counts[CHANNELS] * math.prod(self.counts[TAPS:])

    @cached_property
    def filter_blocks(self) -> int:
        """That are not passes over one box."""
        passes = self.passes if self.lanes.job.correlates else 1
        return self.counts[PACKETS] * self.counts[FEATURES] * passes

    @cached_property
    def boxes(self) -> int:
        """In all for a gather; else for each block of the filter."""
        boxes = math.prod(self.counts[:PACKETS]) * self.counts[IMAGES]
        return boxes if self.lanes.job.correlates else boxes * self.filter_blocks

    @cached_property
    def chunks(self) -> int:
        """Of the boxes."""
        cores = self.cores
        if not self.lanes.job.correlates:
            turns = min(ceil_div(self.boxes, _BOXES_IN_A_CHUNK * cores), _ITEMS_PER_CORE)
            return min(self.boxes, turns * cores)
        if not self.splits or self.filter_blocks >= _ITEMS_PER_CORE * cores:
            return 1
        return min(cores // math.gcd(cores, self.filter_blocks), self.boxes)

    @property
    def items(self) -> int:
        return self.chunks * (self.filter_blocks if self.lanes.job.correlates else 1)

    def box_of(self, side: Side) -> list[int]:
        """The cells of a box that can be inside its tensor, on each index."""
        is_source = side is self.lanes.source
        counts = [*(self.cells if is_source else self.blocks[:PACKETS]), self.blocks[PACKETS]]
        counts += [self.blocks[CHANNELS if is_source else FEATURES]]
        return [*map(min, counts, side.sizes)]

    def pieces(self, side: Side) -> tuple[int, list[tuple[int, int]]]:
        """A box as runs of near cells: their length, and the stride and count of each index."""
        lanes = min(self.lanes.width, ceil_div(side.lane_size, side.lane_step))
        steps = [*zip(side.strides, self.box_of(side), strict=False), (side.lane, lanes)]
        length = 1
        apart: list[tuple[int, int]] = []
        for stride, count in sorted(step for step in steps if step[1] > 1):
            if stride <= length + LINE_BYTES // side.itemsize and not apart:
                length += stride * (count - 1)
            else:
                apart.append((stride, count))
        return length, apart

    def cuts(self) -> Iterator["Blocking"]:
        """With each index in turn in more blocks, which are as even as can be."""
        lanes, blocks = self.lanes, self.blocks
        for index, (extent, unit) in enumerate(zip(lanes.extents, lanes.units, strict=True)):
            if (units := blocks[index] // unit) > 1:
                count = ceil_div(extent, unit * min(units - 1, ceil_div(2 * units, 3)))
                smaller = round_up(ceil_div(extent, count), unit)
                yield replace(self, blocks=(*blocks[:index], smaller, *blocks[index + 1 :]))


def one_block(lanes: Lanes, cores: int, splits: bool) -> Blocking:
    """For each image."""
    blocks = [*map(round_up, lanes.extents, lanes.units)]
    blocks[IMAGES] = 1
    return Blocking(lanes, tuple(blocks), cores, splits)
