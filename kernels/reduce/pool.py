"""Maximum and average pooling: the nodes of pool.cl."""

import math
from collections.abc import Sequence

import numpy as np

from graphconv.kernels.common.divisor import DIVISOR, ceil_div, divisor
from graphconv.kernels.common.dtypes import KERNEL_NAMES
from graphconv.kernels.common.source import program
from graphconv.kernels.common.strided import (
    cpu_width,
    group_size,
    is_wide,
    memory_time_s,
    packet_width,
)
from graphconv.kernels.common.target import Target
from graphconv.kernels.common.window import Window
from graphconv.kernels.gemm.geometry import struct
from graphconv.scheduler.plan.tasks import Node, TaskGraph, Tensor, read, write

_AXES = 3
_JOB = np.dtype(
    [
        ("count", "i8"),
        ("axis", "i4", (_AXES, 5)),
        *((name, DIVISOR) for name in ("across", "planes", "rows", "columns")),
        *((name, "i4") for name in ("inner", "chunk", "sharer_bits")),
    ],
    align=True,
)
_CPU_RUN = 8192
_BUSY_ITEMS_PER_UNIT = 1024
_LEAST_SHARED_TAPS = 32
_TAPS_PER_SHARER = 4
_MOST_TAPS_PER_ITEM = 1024
_WARP = 32


def emit_pool(
    tasks: TaskGraph,
    name: str,
    source: Tensor,
    result: Tensor,
    windows: Sequence[Window],
    inner: int,
    target: Target,
    *,
    average: bool,
) -> None:
    """`source` is [outer, *axes, inner]. Every window must hold a cell that is not padding."""
    dtype, group = source.dtype, group_size(target)
    axes = [Window(1, 1)] * (_AXES - len(windows)) + list(windows)
    planes, rows, columns = (axis.positions for axis in axes)
    if group > 1:
        width = packet_width(dtype.itemsize, inner)
        chunk, across, count = 1, inner // width, result.size // width
        sharers = _sharers(math.prod(axis.taps for axis in axes), count, inner, group, target)
        path, defines = "gpu", {"GROUP": group, "SHARED": sharers > 1}
    else:
        width, chunk, across, sharers = cpu_width(target, dtype), ceil_div(_CPU_RUN, inner), 1, 1
        count = result.size // (inner * columns) * ceil_div(columns, chunk)
        path, defines = "cpu", {}
    job = struct(
        _JOB,
        count,
        [(axis.size, axis.positions, axis.taps, axis.stride, axis.padding) for axis in axes],
        *map(divisor, (across, planes, rows, ceil_div(columns, chunk))),
        *(inner, chunk, sharers.bit_length() - 1),
    )
    code = program(
        f"reduce/pool_{path}.cl",
        TYPE=KERNEL_NAMES[dtype],
        AVERAGE=average,
        LOWEST="INT_MIN" if dtype.kind == "i" else "(-INFINITY)",
        WIDTH=width,
        WIDE=is_wide(count, target),
        **defines,
    )
    kind = "average_pool" if average else "max_pool"
    arguments, size = (read(source), write(result), job), ceil_div(count * sharers, group) * group
    time_s = memory_time_s(source.nbytes + result.nbytes, target, 0.7)
    tasks.add(Node(name, kind, code, "pool", arguments, (size,), (group,), time_s))


def _sharers(taps: int, count: int, inner: int, group: int, target: Target) -> int:
    """The work-items that share one window: a power of two."""
    if taps < _LEAST_SHARED_TAPS:
        return 1
    idle = ceil_div(_BUSY_ITEMS_PER_UNIT * target.device.compute_units, count)
    wanted = max(idle, ceil_div(taps, _MOST_TAPS_PER_ITEM), _WARP if inner == 1 else 1)
    return 1 << (min(wanted, taps // _TAPS_PER_SHARER, group) - 1).bit_length()
