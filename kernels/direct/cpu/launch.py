"""The nodes of gather.cl and correlate.cl."""

import math
from typing import Any

import numpy as np

from graphconv.kernels.common.divisor import ceil_div, round_up
from graphconv.kernels.common.dtypes import FLOAT32, FLOAT64, KERNEL_NAMES
from graphconv.kernels.common.source import program
from graphconv.kernels.common.structs import Struct
from graphconv.kernels.common.target import Target
from graphconv.kernels.direct.cpu.blocking import LINE_BYTES, Blocking
from graphconv.kernels.direct.cpu.lanes import PACKETS, Lanes, Side, local_vectors
from graphconv.kernels.direct.cpu.search import estimate_s
from graphconv.kernels.direct.spec import Direct, emit_in_parts
from graphconv.scheduler.plan.tasks import Node, Program, TaskGraph

_JOB = Struct("direct/cpu/blocks.cl", "Job")
_SHORT_TERMS, _LONG_TERMS = 50, 250
"""In one running sum. Fifty like terms still stay within float32's limit: see sums.cl."""
_PREFETCH_POSITIONS, _MOST_AT_ONCE = 25, 64
_STREAM_BYTES, _LIGHT_TERMS = 2048, 16


def emit_blocked(
    tasks: TaskGraph, name: str, kind: str, blocking: Blocking, target: Target
) -> None:
    """Add a node of `kind`, and a `reduce` if a weight gradient is split."""
    job = blocking.lanes.job
    kernel = "direct_weights" if job.correlates else "direct"
    time_s = estimate_s(blocking, target)

    def node_of(job: Direct) -> Node:
        code, arguments = _program(job, blocking, target), (*job.arguments(), _job(job, blocking))
        return Node(name, kind, code, kernel, arguments, (blocking.items,), (1,), time_s)

    emit_in_parts(tasks, name, job, blocking.chunks if job.correlates else 1, node_of, target)


def _view(side: Side, lanes: Lanes) -> dict[str, Any]:
    return {
        "offset": side.offset,
        "stride": side.strides,
        "lane": side.lane,
        "order": side.order,
        "lane_index": lanes.index,
        "lane_size": side.lane_size,
        "lane_step": side.lane_step,
        "lane_unit": 1 if lanes.index < PACKETS else lanes.width,
    }


def _pieces(side: Side, blocking: Blocking, passes: int) -> dict[str, Any]:
    """What to prefetch, over `passes` passes."""
    tile, (length, apart) = blocking.lanes.tile, blocking.pieces(side)
    strides, counts = zip(*apart, *[(0, 1)] * (6 - len(apart)), strict=True)
    size = length * side.itemsize + LINE_BYTES * 3 // 4  # a run need not start a line
    if size >= _STREAM_BYTES and tile.features * blocking.terms <= _LIGHT_TERMS:
        size = 0  # the core foresees these itself, and there is little to hide them behind
    turns = blocking.filters * blocking.positions // (tile.features * tile.run)
    if blocking.lanes.job.correlates:
        turns = turns * blocking.terms // _PREFETCH_POSITIONS
    at_once = ceil_div(math.prod(counts) * ceil_div(size, LINE_BYTES), max(turns * passes, 1))
    return {
        "stride": [stride * side.itemsize for stride in strides],
        "count": counts if size else (1,) * len(counts),
        "bytes": min(size, 2**30),
        "at_once": min(round_up(at_once, 2), _MOST_AT_ONCE),
    }


def _job(job: Direct, blocking: Blocking) -> np.void:
    lanes = blocking.lanes
    return _JOB(
        source=_view(lanes.source, lanes),
        grid=_view(lanes.grid, lanes),
        source_pieces=_pieces(lanes.source, blocking, 1),
        grid_pieces=_pieces(lanes.grid, blocking, 1 if job.correlates else blocking.passes),
        filter_offset=job.filter.offset,
        filter_group=job.filter.group,
        filter_feature=job.filter.outer,
        filter_channel=job.filter.channel,
        part_stride=job.weights,
        boxes=blocking.boxes,
        passes=blocking.passes,
        axis=[axis.fields for axis in job.axes],
        extent=lanes.extents,
        block=blocking.blocks,
        cells=blocking.cells,
        plane=blocking.plane,
        grid_at=blocking.grid_at,
        weights_at=blocking.weights_at,
        groups=job.groups,
        chunks=blocking.chunks,
    )


def _program(job: Direct, blocking: Blocking, target: Target) -> Program:
    lanes, tile = blocking.lanes, blocking.lanes.tile
    is_shared = lanes.index != PACKETS
    own = {"JOINED_SUMS": tile.joined} if job.correlates else {"SHARED_WEIGHTS": is_shared}
    code = program(
        f"direct/cpu/{'correlate' if job.correlates else 'gather'}.cl",
        INPUT=KERNEL_NAMES[job.dtype],
        RESULT=KERNEL_NAMES[job.result.tensor.dtype],
        MASK="long" if job.dtype == FLOAT64 else "int",
        WIDE=1,
        WIDTH=lanes.width,
        FEATURE_TILE=tile.features,
        RUN=tile.run,
        SLIDE=tile.slide,
        STEP=job.axes[2].down if tile.slide > 1 else 0,
        BLOCK_TERMS=_SHORT_TERMS if job.dtype == FLOAT32 else _LONG_TERMS,
        LOCAL_VECTORS=local_vectors(job, target),
        **own,
    )
    return job.epilogue.compiled_into(code, lanes.width)
