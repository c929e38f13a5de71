"""col2im for a strided 1x1 filter and channels-first images, on a GPU. See zero_insertion.cl."""

import math

from graphconv.kernels.common.divisor import ceil_div, divisor
from graphconv.kernels.common.source import program
from graphconv.kernels.common.strided import (
    RAW_NAMES,
    Strided,
    group_size,
    memory_time_s,
    packet_width,
)
from graphconv.kernels.common.structs import Struct
from graphconv.kernels.common.target import Target
from graphconv.kernels.common.window import Window
from graphconv.kernels.gemm.geometry import per_axis
from graphconv.scheduler.plan.tasks import Node, Tensor, read, write

MAX_CELLS = 2**30

_JOB = Struct("move/zero_insertion.cl", "Job")
_PACKETS = 4


def zero_insertion_node(
    name: str, columns: Tensor, image: Strided, windows: tuple[Window, ...], target: Target
) -> Node:
    """Both are dense and of one type, and the windows are pointwise."""
    itemsize, group = columns.dtype.itemsize, group_size(target)
    sizes, positions, _, strides, *_ = map(list, zip(*reversed(windows), strict=True))
    cells = columns.size // math.prod(positions) * math.prod(sizes)
    width = packet_width(itemsize, image.offset, sizes[0])
    sizes[0] //= width
    job = _JOB(
        offset=image.offset,
        size=[divisor(size) for size in per_axis(sizes, 1)],
        stride=[divisor(stride) for stride in per_axis(strides, 1)],
        positions=per_axis(positions, 1),
        packets=cells // width,
    )
    code = program(
        "move/zero_insertion.cl",
        TYPE=RAW_NAMES[itemsize],
        WIDTH=width,
        GROUP=group,
        PACKETS=_PACKETS,
        RANK=len(windows),
        WIDE=False,
    )
    time_s = memory_time_s(columns.nbytes + cells * itemsize, target, 0.75 if width > 1 else 0.3)
    size = (ceil_div(cells // width, group * _PACKETS) * group,)
    arguments = (read(columns), write(image.tensor, image.part), job)
    return Node(name, "col2im", code, "insert_zeros", arguments, size, (group,), time_s)
