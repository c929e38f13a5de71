"""Sums a tensor over everything but its channels, which is the gradient of a bias."""

import numpy as np

from graphconv.kernels.common.divisor import DIVISOR, ceil_div, divisor
from graphconv.kernels.common.dtypes import KERNEL_NAMES, accumulator
from graphconv.kernels.common.source import program
from graphconv.kernels.common.strided import (
    Strided,
    cpu_width,
    dense,
    group_size,
    is_wide,
    memory_time_s,
    packet_width,
)
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.geometry import struct
from graphconv.kernels.move.strided_sum import emit_fill, emit_sum_of_parts
from graphconv.scheduler.plan.tasks import Node, TaskGraph, Tensor, read, write

_JOB = np.dtype(
    [
        *((name, "i8") for name in ("outer_stride", "term_count", "part_terms")),
        *((name, DIVISOR) for name in ("vectors", "column_tiles")),
        *((name, "i4") for name in ("channels", "inner", "column_bits")),
    ],
    align=True,
)
_CPU_PART_BYTES = 256 * 1024
"""Neighbouring work-items read the same rows, which should still be in the cache."""
_MOST_COLUMNS = 16
_MOST_PARTS = 1024
_GROUPS_PER_UNIT = 8
_LEAST_TERMS_PER_ITEM = 16


def emit_channel_sum(
    tasks: TaskGraph,
    name: str,
    source: Tensor,
    inner: int,
    result: Tensor,
    target: Target,
    workspace_limit: int | None = None,
) -> None:
    """`source` is [outer, channel, inner]. The nodes' temporaries stay within the limit."""
    channels, itemsize, group = result.size, source.dtype.itemsize, group_size(target)
    if source.size == 0:
        emit_fill(tasks, name, result.shape, dense(result), target)
        return
    last = inner == 1
    width = cpu_width(target, source.dtype)
    if group > 1:
        width = packet_width(itemsize, channels if last else inner)
    column_count = ceil_div(channels, width) if last else channels
    columns = min(1 << (column_count - 1).bit_length(), _MOST_COLUMNS, group) if last else 1
    tiles, vectors = ceil_div(column_count, columns), ceil_div(inner, width)
    terms = source.size // (channels * inner) * vectors

    parts = ceil_div(_GROUPS_PER_UNIT * target.device.compute_units, tiles)
    if last and group == 1:
        parts = max(parts, source.nbytes // _CPU_PART_BYTES)
    parts = min(parts, terms * columns // (group * _LEAST_TERMS_PER_ITEM), _MOST_PARTS)
    sum_type = accumulator(source.dtype)
    if workspace_limit is not None:
        usable = workspace_limit - workspace_limit % target.device.alignment
        parts = min(parts, usable // (channels * sum_type.itemsize))
    parts = max(parts, 1)
    sums = result if parts == 1 else tasks.temporary(f"{name}_parts", (parts, channels), sum_type)

    job = struct(
        _JOB,
        *(channels * inner, terms, ceil_div(terms, parts), divisor(vectors), divisor(tiles)),
        *(channels, inner, columns.bit_length() - 1),
    )
    code = program(
        "reduce/channel_sum.cl",
        SOURCE=KERNEL_NAMES[source.dtype],
        RESULT=KERNEL_NAMES[sums.dtype],
        CHANNELS_LAST=last,
        WIDTH=width,
        GROUP=group,
        WIDE=is_wide(terms, target),
    )
    busy = min(1, tiles * parts / target.device.compute_units)
    time_s = memory_time_s(source.nbytes / busy, target)
    arguments, size = (read(source), write(sums), job), (tiles * parts * group,)
    tasks.add(Node(name, "channel_sum", code, "channel_sum", arguments, size, (group,), time_s))
    if parts > 1:
        where = (tasks, f"{name}_reduce", (channels,), Strided(sums, (1,)), dense(result), target)
        emit_sum_of_parts(*where, parts=parts, part_stride=channels)
