"""When in_place.cl applies, and its node."""

import math

from graphconv.kernels.common.divisor import ceil_div
from graphconv.kernels.common.dtypes import KERNEL_NAMES
from graphconv.kernels.common.source import program
from graphconv.kernels.common.structs import Struct
from graphconv.kernels.common.target import Target
from graphconv.kernels.direct.cpu.lanes import lane_count, local_vectors
from graphconv.kernels.direct.spec import Direct
from graphconv.scheduler.plan.tasks import Node

_JOB = Struct("direct/cpu/in_place.cl", "Job")
_RUN, _MOST_ROWS, _MOST_TAPS, _MOST_TERMS = 8, 25, 7, 50
_ROWS_IN_A_CHUNK = 14
"""At least, to pay for its weights."""
_ITEMS_PER_CORE = 4


def in_place_node(name: str, job: Direct, target: Target) -> Node | None:
    """None unless the channels are last and the filter is small."""
    width, (deep, wide, along) = lane_count(job, target), job.axes
    packets, room = ceil_div(job.groups, width), local_vectors(job, target) // job.taps
    is_packed = job.source.group == job.grid.group == job.channels == job.features == 1
    slides = along.dilation == 1 and along.up * along.down <= 2 and 1 < along.taps <= _MOST_TAPS
    is_small = deep.taps * wide.taps <= _MOST_ROWS and job.taps <= _MOST_TERMS and room >= 4
    if job.correlates or job.groups < width or not (is_packed and slides and is_small):
        return None

    cores, rows = target.device.compute_units, job.batch * deep.positions * wide.positions
    runs = ceil_div(along.positions, _RUN)
    chunks = max(
        min(rows * runs // _ROWS_IN_A_CHUNK // cores * cores, _ITEMS_PER_CORE * cores, rows), 1
    )
    # A block has two packets or more, so that the last overlaps none of another's.
    blocks = max(ceil_div(packets, room), min(cores // math.gcd(cores, chunks), packets // 2))
    fields = _JOB(
        source_offset=job.source.offset,
        source_image=job.source.outer,
        grid_offset=job.grid.offset,
        grid_image=job.grid.outer,
        filter_offset=job.filter.offset,
        filter_group=job.filter.group,
        rows=rows,
        axis=[axis.fields for axis in job.axes],
        groups=job.groups,
        blocks=blocks,
        chunks=chunks,
    )
    code = program(
        "direct/cpu/in_place.cl",
        INPUT=KERNEL_NAMES[job.dtype],
        RESULT=KERNEL_NAMES[job.grid.tensor.dtype],
        WIDE=1,
        WIDTH=width,
        TAPS=along.taps,
        UP=along.up,
        DOWN=along.down,
        LEAD=-along.padding % along.up,
        LOCAL_VECTORS=local_vectors(job, target),
    )
    terms = job.taps / math.prod(axis.up for axis in job.axes)
    cycles = ceil_div(rows, chunks) * runs * _RUN * (0.6 * terms + 4) + 9 * job.taps
    work_s = ceil_div(blocks * chunks, cores) * packets / blocks * cycles / target.clock_hz
    time_s = max(work_s, job.traffic_bytes / target.bandwidth)
    arguments = (*job.arguments(), fields)
    code = job.epilogue.compiled_into(code, width)
    return Node(
        name, "depthwise", code, "depthwise_in_place", arguments, (blocks * chunks,), (1,), time_s
    )
