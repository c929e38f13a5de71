"""When in_place.cl and in_place_weights.cl apply, and their nodes."""

import math

import numpy as np

from graphconv.kernels.common.divisor import ceil_div, round_up
from graphconv.kernels.common.dtypes import KERNEL_NAMES
from graphconv.kernels.common.source import program
from graphconv.kernels.common.structs import Struct
from graphconv.kernels.common.target import Target
from graphconv.kernels.direct.cpu.lanes import lane_count, local_vectors
from graphconv.kernels.direct.spec import Direct, emit_in_parts
from graphconv.scheduler.plan.tasks import Node, Program, TaskGraph

_JOB = Struct("direct/cpu/rows.cl", "Job")
_RUN, _MOST_ROWS, _MOST_TAPS, _MOST_TERMS = 8, 25, 7, 50
_MOST_LINE_TAPS = 16
"""Of a filter with one row."""
_RUNS_IN_A_CHUNK, _RUNS_IN_A_FURTHER_CHUNK = 14, 56
"""At least, to pay for its weights. A core's further chunks only even out the load."""
_ITEMS_PER_CORE = 4
_SMALL_IMAGE_BYTES = 2**20
"""Up to this, it pays to take few packets at a time, whose rows and weights stay in L1."""
_PART_PIXELS = 1.3
"""How much slower memory is for a weight gradient whose blocks read part of each pixel."""


def reads_in_place(job: Direct, target: Target) -> bool:
    """Whether the channels are last and the filter is small."""
    deep, wide, along = job.axes
    is_packed = job.source.group == job.grid.group == job.channels == job.features == 1
    most_taps = _MOST_LINE_TAPS if along.taps == job.taps else _MOST_TAPS
    slides = along.dilation == 1 and along.up * along.down <= 2 and 1 < along.taps <= most_taps
    is_small = deep.taps * wide.taps <= _MOST_ROWS and job.taps <= _MOST_TERMS
    fills_lanes = job.groups >= lane_count(job, target)
    return is_packed and slides and is_small and fills_lanes and _room(job, target) >= 4


def emit_in_place(tasks: TaskGraph, name: str, job: Direct, target: Target, splits: bool) -> None:
    """Without `splits`, a weight gradient takes no workspace."""
    cores, rows = target.device.compute_units, _row_count(job)
    runs = ceil_div(job.axes[2].positions, _RUN)
    turns = min(max(rows * runs // (_RUNS_IN_A_FURTHER_CHUNK * cores), 1), _ITEMS_PER_CORE)
    most = (cores if splits else 1) if job.correlates else turns * cores
    chunks = max(min(rows * runs // _RUNS_IN_A_CHUNK // cores * cores, most, rows), 1)
    if job.correlates:
        emit_in_parts(
            tasks, name, job, chunks, lambda part: _node(name, part, target, chunks), target
        )
    else:
        tasks.add(_node(name, job, target, chunks))


def _row_count(job: Direct) -> int:
    return job.batch * job.axes[0].positions * job.axes[1].positions


def _room(job: Direct, target: Target) -> int:
    """For packets in local memory. A weight gradient keeps sums and totals."""
    return local_vectors(job, target) // (job.taps * (1 + job.correlates))


def _node(name: str, job: Direct, target: Target, chunks: int) -> Node:
    cores, packets = target.device.compute_units, ceil_div(job.groups, lane_count(job, target))
    # A block has two packets or more, so that the last overlaps none of another's.
    shared_out = min(cores // math.gcd(cores, chunks), packets // 2)
    blocks = max(ceil_div(packets, _room(job, target)), shared_out)
    if not job.correlates and job.source.outer * job.dtype.itemsize <= _SMALL_IMAGE_BYTES:
        blocks = max(blocks, packets // (4 if job.taps > 9 else 8))
    terms = job.taps / math.prod(axis.up for axis in job.axes)
    positions = ceil_div(_row_count(job), chunks) * round_up(job.axes[2].positions, _RUN)
    cycles = positions * (0.6 * terms + 4) + 9 * job.taps
    work_s = ceil_div(blocks * chunks, cores) * packets / blocks * cycles / target.clock_hz
    memory_s = job.traffic_bytes / target.bandwidth * max(cores / (blocks * chunks), 1)
    time_s = max(work_s, memory_s * (_PART_PIXELS if job.correlates and blocks > 1 else 1))
    kernel = "depthwise_weights_in_place" if job.correlates else "depthwise_in_place"
    code, arguments = _program(job, target), (*job.arguments(), _fields(job, blocks, chunks))
    return Node(name, "depthwise", code, kernel, arguments, (blocks * chunks,), (1,), time_s)


def _fields(job: Direct, blocks: int, chunks: int) -> np.void:
    return _JOB(
        source_offset=job.source.offset,
        source_image=job.source.outer,
        grid_offset=job.grid.offset,
        grid_image=job.grid.outer,
        filter_offset=job.filter.offset,
        filter_group=job.filter.group,
        rows=_row_count(job),
        axis=[axis.fields for axis in job.axes],
        groups=job.groups,
        blocks=blocks,
        chunks=chunks,
    )


def _program(job: Direct, target: Target) -> Program:
    width, along = lane_count(job, target), job.axes[2]
    own = {"UP": along.up, "LEAD": -along.padding % along.up}
    if job.correlates:
        registers = 32 if target.device.vector_width >= 16 else 16
        own = {"TILE_ROWS": max(min((registers - 2) // along.taps, 3), 1)}
    code = program(
        f"direct/cpu/{'in_place_weights' if job.correlates else 'in_place'}.cl",
        INPUT=KERNEL_NAMES[job.dtype],
        RESULT=KERNEL_NAMES[job.result.tensor.dtype],
        WIDE=1,
        WIDTH=width,
        TAPS=along.taps,
        DOWN=along.down,
        LOCAL_VECTORS=local_vectors(job, target),
        **own,
    )
    return job.epilogue.compiled_into(code, width)
