"""Chooses the form of a depthwise kernel, and shares its work out. spots.cl defines the terms."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from graphconv.kernels.common.divisor import ceil_div, round_up
from graphconv.kernels.common.dtypes import accumulator
from graphconv.kernels.common.strided import (
    VECTOR_BYTES,
    Strided,
    aligned,
    cpu_width,
    dense_strides,
    group_size,
)
from graphconv.kernels.common.target import Target
from graphconv.kernels.common.window import Window
from graphconv.kernels.epilogue import NO_EPILOGUE, Epilogue
from graphconv.kernels.gemm.spec import MAX_RANK

_SLIDING_TAPS = (3, 5, 7)
_BLOCK_TERMS = 1024
_LINE_BYTES = 128
SECTOR_BYTES = 32
RESIDENT_GROUPS = 2
"""Work-groups that fit the registers of a GPU's compute unit."""


@dataclass(frozen=True)
class Depthwise:
    """y[n, g, k, position] pairs with x[n, g, 0, cell] through w, which is dense by [g, k, tap]."""

    direction: str
    batch: int
    groups: int
    multiplier: int
    windows: tuple[Window, ...]
    x: Strided
    w: Strided
    y: Strided
    epilogue: Epilogue = NO_EPILOGUE

    @property
    def backward(self) -> bool:
        return self.direction == "backward_data"

    @property
    def correlates(self) -> bool:
        return self.direction == "backward_weights"

    @property
    def source(self) -> Strided:
        return self.y if self.backward else self.x

    @property
    def grid(self) -> Strided:
        return self.x if self.backward else self.y

    @property
    def taps(self) -> int:
        return math.prod(window.taps for window in self.windows)

    @property
    def terms(self) -> int:
        """Of one sum, unless that is a weight gradient's."""
        return self.taps * (self.multiplier if self.backward else 1)

    @property
    def multiples(self) -> int:
        """Channels of the grid in one group."""
        return 1 if self.backward else self.multiplier


class Axis(NamedTuple):
    """Strides, and a window whose `size` is the source's and whose `positions` are the grid's."""

    source: int
    grid: int
    filter: int
    window: Window


@dataclass(frozen=True)
class Form:
    """What is compiled in, and the order of the axes that goes with it."""

    channels_last: bool
    width: int
    run: int
    taps: int
    stride: int
    group: int
    local_bytes: int
    axes: tuple[Axis, ...]
    spots: tuple[int, ...]
    """On each axis."""
    batch: int
    shift: int
    """Cells before the first of axis 2 at which the spots of a strided dx start."""
    residues: int

    @property
    def spot_count(self) -> int:
        return self.batch * math.prod(self.spots)

    @property
    def row_taps(self) -> int:
        return self.taps or 1


class Shares(NamedTuple):
    """Packets, rows and workers in a work-group, and then the counts of work-groups."""

    tile: int
    rows: int
    workers: int
    chunk_spots: int
    tiles: int
    row_tiles: int
    chunks: int


def form_of(job: Depthwise, target: Target, run: int = 0) -> Form:
    """`run` overrides the positions in a spot, and must be even."""
    group, dtype = group_size(target), job.source.tensor.dtype
    local_bytes = min(target.device.local_bytes // 2, (16 if group > 1 else 64) * 1024)
    width = _gpu_width(job) if group > 1 else cpu_width(target, dtype)
    staged_bytes = 0 if job.correlates else 2 * job.terms * width * accumulator(dtype).itemsize
    channels_last = (
        job.source.group < job.source.axes[-1]
        and job.groups >= max(width, 2)
        and staged_bytes <= local_bytes
    )
    if group > 1 and not channels_last:
        width = 1
    axes, batch = _ordered_axes(job, channels_last)
    deep, wide, along = (axis.window for axis in axes)
    slides = (
        along.taps in _SLIDING_TAPS
        and along.stride <= 2
        and along.dilation == 1
        and job.terms <= _BLOCK_TERMS
    )
    taps, stride = (along.taps, along.stride) if slides else (0, 1)
    shift = along.padding % stride if job.backward else 0
    if not run:
        crowded = group > 1 and width * dtype.itemsize == VECTOR_BYTES
        runs = (4,) if not slides or (crowded and taps == 3) else (7, 4) if crowded else (8, 7)
        even = (n for n in runs if not job.backward or n % stride == 0)
        run = min(even, key=lambda n: round_up(along.positions, n))

    residues, across = 1, wide.positions
    if group == 1 and not channels_last:
        spacing = wide.stride if job.backward else 1
        residues = min(spacing, wide.positions)
        across = residues * ceil_div(wide.positions, spacing * width)
    spots = (deep.positions, across, ceil_div(along.positions + shift, run))
    compiled = (channels_last, width, run, taps, stride, group, local_bytes)
    return Form(*compiled, axes, spots, batch, shift, residues)


def _gpu_width(job: Depthwise) -> int:
    result = job.source if job.correlates else job.grid
    widest = VECTOR_BYTES // result.tensor.dtype.itemsize
    if job.windows[-1].taps > 3:
        widest = min(widest, 4)  # registers and local memory run out before bandwidth does
    packed = [view for view in (job.x, job.y) if view.group == 1]
    starts = [step for view in packed for step in (view.offset, view.outer, *view.axes)]
    return next(n for n in (widest, widest // 2, 1) if aligned(n, job.groups, *starts))


def _ordered_axes(job: Depthwise, channels_last: bool) -> tuple[tuple[Axis, ...], int]:
    """Three axes, and the batch that is left. Spots run along an axis that the lanes do not."""
    windows = [
        w._replace(size=w.positions, positions=w.size) if job.backward else w for w in job.windows
    ]
    filter_strides = dense_strides([window.taps for window in windows])
    axes = [*map(Axis, job.source.axes, job.grid.axes, filter_strides, windows)]
    batch = job.batch
    if not channels_last and len(axes) == 1:
        axes, batch = [Axis(job.source.outer, job.grid.outer, 0, Window(batch, batch)), *axes], 1
    deep, middle, last = [Axis(0, 0, 0, Window(1, 1))] * (MAX_RANK - len(axes)) + axes
    return (deep, middle, last) if channels_last else (deep, last, middle), batch


def shares_of(job: Depthwise, form: Form, target: Target, spread: int) -> Shares:
    """A weight gradient is split until each compute unit has `spread` work-groups. 0 never is."""
    units, spots = target.device.compute_units, form.spot_count
    packets = ceil_div(job.groups, form.width) if form.channels_last else job.groups
    all_rows = job.taps // form.row_taps if job.correlates else 1
    vectors = form.local_bytes // (form.width * accumulator(job.source.tensor.dtype).itemsize)
    if not job.correlates:
        staging_is_slow = form.group > 1 and form.channels_last and job.terms > 16
        spread = RESIDENT_GROUPS * (1 if staging_is_slow else 4)
        rows, most = 1, vectors // job.terms - 1
    elif form.group > 1:
        rows, most = _even_part(all_rows, max(form.group // 16, 1)), packets
    else:
        rows = _even_part(all_rows, vectors // 2 // form.row_taps)
        most = vectors // 2 // form.row_taps // rows
    if not spread:  # only the channels can keep the device busy
        sector = SECTOR_BYTES // (form.width * job.source.tensor.dtype.itemsize)
        most = min(most, max(ceil_div(packets, units), sector if form.channels_last else 1))

    if form.group == 1:
        tile, workers = _even_part(packets, most) if form.channels_last else 1, 1
    elif form.channels_last:
        tile = _gpu_tile(job, form, packets, min(most, form.group // rows), form.group // rows)
        workers = form.group // rows // tile
    else:
        workers = _even_part(math.prod(form.spots) if spread else spots, form.group // rows)
        tile = min(form.group // rows // workers, packets)
    tiles, row_tiles = ceil_div(packets, tile), ceil_div(all_rows, rows)
    chunks = max(spread * units // (tiles * row_tiles * job.multiples), 1)
    if form.group > 1 and not job.correlates:
        # Short chunks even out the last wave, and long ones pay for staging their weights.
        steps = min(ceil_div(spots, chunks * workers), 8)
    else:
        steps = max(ceil_div(spots, chunks * workers), 4)
    chunk_spots = min(steps * workers, spots)
    return Shares(tile, rows, workers, chunk_spots, tiles, row_tiles, ceil_div(spots, chunk_spots))


def _even_part(count: int, most: int) -> int:
    return ceil_div(count, ceil_div(count, most))


def _gpu_tile(job: Depthwise, form: Form, packets: int, most: int, items: int) -> int:
    """The fewest idle work-items, with accesses of whole sectors and, if it can be, lines."""

    def merit(tile: int) -> float:
        busy = items // tile * packets / ceil_div(packets, tile)
        size = tile * form.width * job.source.tensor.dtype.itemsize
        if tile == packets:
            return busy
        return busy * size / round_up(size, SECTOR_BYTES) * min(0.7 + 0.3 * size / _LINE_BYTES, 1)

    return max(range(1, min(most, packets, 32 if form.width > 1 else 64) + 1), key=merit)
