"""What is compiled into a depthwise kernel, and the tiles worth trying. See tiles.cl."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from graphconv.kernels.common.divisor import ceil_div
from graphconv.kernels.common.dtypes import accumulator
from graphconv.kernels.common.strided import VECTOR_BYTES, Strided, group_size
from graphconv.kernels.common.target import Target
from graphconv.kernels.direct.gpu.sweeps import (
    Sweep,
    fits_whole,
    in_blocks,
    shared_down,
    tap_by_tap,
    whole,
)
from graphconv.kernels.direct.spec import Axis, Direct

HEAVY_TAPS = 25
"""From here on, a tile takes longer to compute than to load."""
_GROUP = 128
_RAGGED_TAPS = 16
_WEIGHT_BYTES = 13 * 1024
"""Of local memory, for a work-group's weights or their gradients."""
_MOST_STRIP_ROWS = 64


class Shape(NamedTuple):
    """Of a tile: channels, and positions on Y and on X."""

    width: int
    rows: int
    run: int
    rolls: bool = False


ANY_SHAPE = Shape(0, 0, 0)


def channel_stride(view: Strided, count: int) -> int:
    """For one index over the groups and their `count` channels each."""
    return view.channel if count > 1 else view.group


@dataclass(frozen=True)
class Tiling:
    job: Direct
    group: int
    channels_last: bool
    width: int
    sweeps: tuple[Sweep, Sweep, Sweep]
    ragged: bool
    rolls: bool

    @property
    def channels(self) -> int:
        """Of the grid."""
        return self.job.groups * self.job.features

    @property
    def source_width(self) -> int:
        return self.width if self.job.features == 1 else 1

    @property
    def taps(self) -> int:
        """In a block."""
        return self.sweeps[1].taps * self.sweeps[2].taps

    @cached_property
    def tap_blocks(self) -> int:
        return math.prod(sweep.tap_blocks for sweep in self.sweeps)

    @property
    def phased(self) -> bool:
        return any(sweep.phased for sweep in self.sweeps)

    @property
    def looped(self) -> bool:
        is_general = self.ragged or self.phased or self.taps == 1
        return is_general or self.tap_blocks * self.job.channels > 1

    @cached_property
    def tiles(self) -> int:
        return self.job.batch * math.prod(sweep.tiles for sweep in self.sweeps)

    @property
    def staged(self) -> bool:
        """Whether weights go through local memory."""
        useful = self.channels_last and not self.job.correlates and 1 < self.taps <= self.group
        return useful and not self.phased

    @property
    def most_channels(self) -> int:
        """Of a work-group."""
        fitting = _WEIGHT_BYTES // (self.taps * accumulator(self.job.dtype).itemsize)
        return min(1 << fitting.bit_length() - 1, 256)

    @cached_property
    def source_pack(self) -> int:
        deep, wide, along = self.sweeps
        if self.channels_last or along.axis.source * along.cell_step != 1:
            return 0
        if along.phased or along.spacing > 1 or along.taps == 1:
            return 1
        steps = [along.length * along.down // along.up, along.axis.size]
        steps += [along.taps] * self.ragged
        return self._pack(
            self.job.source, self.job.channels, *steps, deep.axis.source, wide.axis.source
        )

    @cached_property
    def grid_pack(self) -> int:
        deep, wide, along = self.sweeps
        if self.channels_last or along.axis.grid * along.spacing != 1:
            return 0
        if along.taps == 1:
            return 1
        steps = (along.length, along.axis.positions, deep.axis.grid, wide.axis.grid)
        return self._pack(self.job.grid, self.job.features, *steps)

    def _pack(self, view: Strided, channels: int, *steps: int) -> int:
        starts = (view.offset, view.outer, view.group, view.channel * (channels > 1), *steps)
        return math.gcd(_most_cells(view, self.group), 8, *starts)


def _most_cells(view: Strided, group: int) -> int:
    """In one access. A CPU's own operands are aligned only to a cell."""
    return VECTOR_BYTES // view.tensor.dtype.itemsize if group > 1 else 1


def _widest(job: Direct, group: int) -> int:
    """The most channels that lie together and aligned."""
    source, grid = job.source, job.grid
    starts = [grid.offset, grid.outer, *(axis.grid for axis in job.axes)]
    if job.features > 1:
        starts += [job.features]
    else:
        starts += [job.groups, source.offset, source.outer, *(axis.source for axis in job.axes)]
    together = channel_stride(grid, job.features) == 1 and (job.features > 1 or source.group == 1)
    return math.gcd(_most_cells(grid, group), *starts) if together else 1


def tilings(job: Direct, target: Target, wish: Shape = ANY_SHAPE) -> list[Tiling]:
    """The few that are worth an estimate. `wish` may fix the rows, the run or both."""
    deep, wide, along = job.axes
    group, step = min(_GROUP, group_size(target)), channel_stride(job.grid, job.features)
    channels_last = job.groups * job.features > 1 and step < along.grid
    is_square = (wide.taps, wide.up, shared_down(wide)) == (
        along.taps,
        along.up,
        shared_down(along),
    )
    if channels_last and wide.taps > along.taps:
        wide, along = along, wide
    is_whole = fits_whole(along) and (wide.taps == 1 or (is_square and fits_whole(wide)))
    ragged = not is_whole and along.taps > 2 * along.period and shared_down(along) <= 2
    if not is_whole:
        shapes = [Shape(2, 1, 16 // shared_down(along)) if ragged else Shape(4, 1, 4)]
    elif wide.taps == 1:
        shapes = [Shape(4, 1, 8)]
    else:
        shapes = _channels_last_shapes(job, along) if channels_last else _plane_shapes(job, along)
    if any(wish):
        width, rows, run, _ = shapes[0]
        shapes = [Shape(width, wish.rows or rows, wish.run or run, wish.rolls)]
    elif is_whole and channels_last and wide.taps > 1 and deep.taps == deep.up == job.channels == 1:
        strips = _strip_shapes(job, wide, _widest(job, group))
        shapes = strips if strips and job.correlates else shapes + strips

    def tiling(shape: Shape) -> Tiling:
        y = whole(wide, shape.rows) if is_whole and wide.taps > 1 else tap_by_tap(wide)
        x = tap_by_tap(along, shape.run)
        if is_whole or ragged:
            x = whole(along, shape.run) if is_whole else in_blocks(along, shape.run, _RAGGED_TAPS)
        width = math.gcd(shape.width, _widest(job, group)) if channels_last else 1
        return Tiling(
            job, group, channels_last, width, (tap_by_tap(deep), y, x), ragged, shape.rolls
        )

    return [*map(tiling, shapes)]


def _channels_last_shapes(job: Direct, axis: Axis) -> list[Shape]:
    """For a square filter. Runs of 7 fill the rows of most networks. Measured on an H100."""
    is_heavy, is_narrow = axis.taps**2 >= HEAVY_TAPS, job.dtype.itemsize <= 2
    is_strided = shared_down(axis) > 1
    if job.correlates:
        width = 1 if is_heavy and not is_narrow else 2
        if is_strided:
            return [Shape(width, 2, 7 if axis.taps <= 3 and is_narrow else 4)]
        return [Shape(width, 2, 7), *[Shape(width, 4, 7)] * (is_narrow and axis.taps < 7)]
    width = 4 if is_narrow and not is_heavy else 2
    if axis.up > 1:
        return [Shape(width, 4 if is_heavy and is_narrow else 2, 8)]
    if is_strided:
        return [Shape(width, 1, 7), *[Shape(width, 2, 4)] * (is_narrow and axis.taps in (4, 5))]
    shapes = [Shape(width, 1, 7), Shape(2, 4 if is_narrow and not is_heavy else 2, 7)]
    return shapes + [Shape(2, 4, 4)] * (is_narrow and axis.taps == 5)


def _strip_shapes(job: Direct, axis: Axis, widest: int) -> list[Shape]:
    """For 16-bit cells and a square filter so large that instructions, not bytes, set the time."""
    width = {5: 0 if job.correlates else 4, 7: 2}.get(axis.taps, 0)
    if not 0 < width <= widest or axis.up * shared_down(axis) > 1 or job.dtype.itemsize != 2:
        return []
    rows = ceil_div(axis.positions, in_blocks(axis, 1, axis.taps).spacing)
    fewest = ceil_div(rows, _MOST_STRIP_ROWS)
    lengths = sorted({ceil_div(rows, strips * fewest) for strips in (1, 2, 3, 4)})
    return [Shape(width, length, 4, rolls=True) for length in lengths]


def _plane_shapes(job: Direct, axis: Axis) -> list[Shape]:
    """A run is as long as an access can be, or else a warp's stores would be far apart."""
    is_heavy = axis.taps**2 >= HEAVY_TAPS
    if shared_down(axis) > 1:
        return [Shape(1, 2, 4)]
    if axis.positions % 8 == 0 and (is_heavy or not job.correlates):
        return [Shape(1, 4, 8 if axis.up == 1 or job.dtype.itemsize <= 2 else 4)]
    if axis.up == 1 and axis.positions == 7 and not job.correlates:
        return [Shape(1, 7, 1)]
    return [Shape(1, 7 if is_heavy and axis.up == 1 and axis.positions % 2 == 0 else 4, 4)]
