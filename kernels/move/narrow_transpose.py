"""The node of narrow_transpose.cl, which serves 7 x 7 images and 3 x 3 filters on a GPU."""

import math

from graphconv.kernels.common.divisor import divisor
from graphconv.kernels.common.source import program
from graphconv.kernels.common.strided import (
    RAW_NAMES,
    VECTOR_BYTES,
    Dimension,
    Strided,
    aligned,
    group_size,
    is_wide,
    memory_time_s,
    walk_fields,
)
from graphconv.kernels.common.structs import Struct
from graphconv.kernels.common.target import Target
from graphconv.scheduler.plan.tasks import Node, read, write

_JOB = Struct("move/narrow_transpose.cl", "Job")
_PACKETS = 4
_BLOCK_PACKETS = 8
"""A tile's length is a multiple of this many packets."""


def narrow_transpose_node(
    name: str,
    kind: str,
    sides: tuple[Dimension, Dimension],
    repeats: list[Dimension],
    views: tuple[Strided, Strided],
    target: Target,
) -> Node | None:
    """None if the kernel does not apply. `sides` are the destination's inner and the source's."""
    (rows, columns), (source, destination) = sides, views
    itemsize, group = source.tensor.dtype.itemsize, group_size(target)
    width = VECTOR_BYTES // itemsize
    from_run = columns.count < rows.count
    short, long = (columns, rows) if from_run else (rows, columns)
    run_stride, pitch = rows.source, columns.destination
    if not from_run:
        run_stride, pitch = pitch, run_stride
    blocks = group * _PACKETS // (_BLOCK_PACKETS * short.count)
    starts = (view.offset for view in views)
    steps = (stride for d in repeats for stride in (d.source, d.destination))
    if (
        not blocks
        or rows.padded
        or short.count * long.count < group * width // 2  # most work-items would idle
        or run_stride != short.count
        or short.count % 4 == 0  # its lines would share banks, and it has packets anyway
        or not aligned(width, long.count, pitch, *starts, *steps)
    ):
        return None

    length = blocks * _BLOCK_PACKETS * width
    walk = [long.tiled(length), *repeats]
    count = math.prod(d.count for d in walk)
    job = _JOB(
        walk=walk_fields(walk, source.offset, destination.offset),
        pitch=pitch,
        short_side=divisor(short.count),
        long_side=long.count,
        tile_length=length,
    )
    code = program(
        "move/narrow_transpose.cl",
        TYPE=RAW_NAMES[itemsize],
        WIDTH=width,
        GROUP=group,
        PACKETS=_PACKETS,
        FROM_RUN=from_run,
        WIDE=is_wide(count, target),
    )
    moved = 2 * itemsize * math.prod(d.count for d in (*sides, *repeats))
    time_s = memory_time_s(moved, target, 0.85)
    arguments = (read(source.tensor, source.part), write(destination.tensor, destination.part), job)
    return Node(name, kind, code, "narrow_transpose", arguments, (count * group,), (group,), time_s)
