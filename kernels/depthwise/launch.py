"""The nodes of convolve.cl and correlate.cl, and their estimates."""

import math
from typing import Any

import numpy as np

from graphconv.kernels.common.divisor import DIVISOR, ceil_div, divisor
from graphconv.kernels.common.dtypes import FLOAT64, KERNEL_NAMES, accumulator
from graphconv.kernels.common.source import program
from graphconv.kernels.common.strided import Strided, memory_time_s
from graphconv.kernels.common.target import Target
from graphconv.kernels.depthwise.tiling import (
    RESIDENT_GROUPS,
    SECTOR_BYTES,
    Depthwise,
    Form,
    Shares,
    form_of,
    shares_of,
)
from graphconv.kernels.gemm.geometry import struct
from graphconv.kernels.gemm.spec import MAX_RANK
from graphconv.kernels.move.strided_sum import emit_sum_of_parts
from graphconv.scheduler.plan.tasks import Argument, Node, TaskGraph, read, write

_AXIS = np.dtype(
    [
        *((name, "i8") for name in ("source", "grid")),
        *((name, "i4") for name in ("filter", "size", "positions", "taps", "dilation", "padding")),
        *((name, DIVISOR) for name in ("stride", "spots")),
    ],
    align=True,
)
_VIEW = np.dtype([(n, "i8") for n in ("offset", "outer", "group", "multiple", "lane", "size")])
_JOB = np.dtype(
    [
        *((name, _VIEW) for name in ("source", "grid")),
        *((name, "i8") for name in ("filter_offset", "part_stride")),
        ("axis", _AXIS, (MAX_RANK,)),
        *((name, DIVISOR) for name in ("multiples", "tiles", "row_tiles", "tile", "rows")),
        *((name, DIVISOR) for name in ("workers", "residues", "terms")),
        *((name, "i4") for name in ("groups", "multiplier", "taps", "spot_count", "chunk_spots")),
        ("shift", "i4"),
    ],
    align=True,
)


def emit_depthwise(
    tasks: TaskGraph, name: str, job: Depthwise, target: Target, *, run: int = 0, spread: int = 0
) -> None:
    """Add a `depthwise` node, and a `reduce` if `spread` splits a weight gradient."""
    form = form_of(job, target, run)
    shares = shares_of(job, form, target, spread)
    if not job.correlates or shares.chunks == 1:
        tasks.add(_node(name, job, form, shares, job.w, target))
        return
    size, w = job.groups * job.multiplier * job.taps, job.w
    parts = tasks.temporary(f"{name}_parts", (shares.chunks, size), accumulator(w.tensor.dtype))
    tasks.add(_node(name, job, form, shares, Strided(parts, (0, 0, 0)), target))
    views = Strided(parts, (1,)), Strided(w.tensor, (1,), w.offset, w.part)
    where = (tasks, f"{name}_reduce", (size,), *views, target)
    emit_sum_of_parts(*where, parts=shares.chunks, part_stride=size)


def _lane_strides(job: Depthwise, form: Form) -> tuple[int, int]:
    """In the source and in the grid."""
    if form.channels_last:
        return job.source.group, job.grid.group
    source, grid, _, window = form.axes[1]
    return (source, grid * window.stride) if job.backward else (source * window.stride, grid)


def _node(
    name: str, job: Depthwise, form: Form, shares: Shares, w: Strided, target: Target
) -> Node:
    source, grid = job.source, job.grid
    source_lane, grid_lane = _lane_strides(job, form)

    def view_fields(view: Strided, lane: int) -> tuple[Any, ...]:
        return view.offset, view.outer, view.group, view.channel, lane, view.tensor.size

    fields = struct(
        _JOB,
        *(view_fields(source, source_lane), view_fields(grid, grid_lane)),
        *(w.offset, job.groups * job.multiplier * job.taps),
        [
            (*strides, *window[:3], *window[4:], divisor(window.stride), divisor(spots))
            for (*strides, window), spots in zip(form.axes, form.spots, strict=True)
        ],
        *map(divisor, (job.multiples, shares.tiles, shares.row_tiles, shares.tile, shares.rows)),
        *map(divisor, (shares.workers, form.residues, job.terms)),
        *(job.groups, job.multiplier, job.taps, form.spot_count, shares.chunk_spots, form.shift),
    )
    arguments: list[Argument] = [read(source.tensor, source.part)]
    if job.correlates:
        path, kernel, result = "correlate", "depthwise_weights", w
        arguments += [read(grid.tensor, grid.part), write(w.tensor, w.part)]
    else:
        path, kernel, result = "convolve", "depthwise", grid
        arguments += [read(w.tensor, w.part), write(grid.tensor, grid.part)]
        arguments += job.epilogue.arguments()
    known_steps = () if form.width == 1 else (1,) if form.channels_last else (1, 2)
    code = program(
        f"depthwise/{path}.cl",
        INPUT=KERNEL_NAMES[source.tensor.dtype],
        RESULT=KERNEL_NAMES[result.tensor.dtype],
        MASK="long" if source.tensor.dtype == FLOAT64 else "int",
        BACKWARD=job.backward,
        CHANNELS_LAST=form.channels_last,
        WIDTH=form.width,
        RUN=form.run,
        TAPS=form.taps,
        STRIDE=form.stride,
        SOURCE_STEP=source_lane if source_lane in known_steps else 0,
        GRID_STEP=grid_lane == 1 and form.width > 1,
        GROUP=form.group,
        LOCAL_BYTES=form.local_bytes,
    )
    code = job.epilogue.compiled_into(code, form.width)
    groups = job.multiples * shares.tiles * shares.row_tiles * shares.chunks
    time_s = _time_s(job, form, shares, groups, target)
    sizes = (groups * form.group,), (form.group,)
    return Node(name, "depthwise", code, kernel, (*arguments, fields), *sizes, time_s)


def _time_s(job: Depthwise, form: Form, shares: Shares, groups: int, target: Target) -> float:
    """The traffic, and the instructions of the busiest compute unit."""
    cells = math.prod(window.size for window in job.windows)
    positions = job.multiplier * math.prod(window.positions for window in job.windows)
    moved = cells * job.x.tensor.dtype.itemsize + positions * job.y.tensor.dtype.itemsize
    memory_s = memory_time_s(job.batch * job.groups * moved, target)

    source_lane, grid_lane = _lane_strides(job, form)
    reach = 1 if form.channels_last else 2
    load = 1 if form.width == 1 else source_lane if source_lane <= reach else form.width
    access = 1 if grid_lane == 1 or form.width == 1 else form.width
    products, span = form.run * form.row_taps, (form.run - 1) * form.stride + form.row_taps
    rows = shares.rows if job.correlates else job.terms / form.row_taps
    if job.backward:
        products, span = products // form.stride, (form.run + form.row_taps) // form.stride
        if form.group == 1 or form.channels_last:
            rows /= math.prod(min(a.window.stride, a.window.taps) for a in form.axes[:2])
    loads = span * load + (form.run * access if job.correlates else form.row_taps)
    stores = 0 if job.correlates else form.run * access
    units, steps = target.device.compute_units, ceil_div(shares.chunk_spots, shares.workers)
    turns = ceil_div(groups, units) * steps
    if form.group == 1:
        load_cycles = 1 if form.channels_last else 3.5
        cycles = rows * (12 + 0.4 * products + load_cycles * loads) + 20 + 2 * stores
        work_s = turns * shares.tile * cycles / target.clock_hz
        return max(memory_s, work_s) + 0.3 * min(memory_s, work_s)

    rows = 1 if job.correlates else rows
    widening = form.width if job.source.tensor.dtype.itemsize < 4 else 0
    row = 30 + products * form.width + loads * (4 + widening)
    instructions = 60 + rows * row + stores * (6 + form.width)
    work_s = turns * form.group * instructions * 2 * units / target.flops / 0.7
    resident = RESIDENT_GROUPS * (1 if form.width > 1 else 2)
    waiting_s = ceil_div(groups, resident * units) * steps * (0.9e-6 + rows * 0.2e-6)
    # Each access moves whole sectors between the caches, however few of their cells it uses.
    sector = SECTOR_BYTES // job.source.tensor.dtype.itemsize
    sectors = span * min(source_lane or 1, sector) * rows / 8
    sectors += form.run * min(grid_lane or 1, sector)
    touched = form.spot_count * job.groups * job.multiples * sectors * SECTOR_BYTES / sector
    return max(memory_s, memory_time_s(touched / 1.5, target), work_s, waiting_s)
