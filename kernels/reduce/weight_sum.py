"""A weight gradient over more pixels than a GEMM can count, with no workspace: weight_sum.cl.

It reads both operands again for every cell, so it is only a last resort.
"""

import math

from graphconv.kernels.common.divisor import ceil_div, divisor
from graphconv.kernels.common.dtypes import KERNEL_NAMES
from graphconv.kernels.common.source import program
from graphconv.kernels.common.strided import Strided, group_size
from graphconv.kernels.common.structs import Struct
from graphconv.kernels.common.target import Target
from graphconv.kernels.common.window import Window
from graphconv.kernels.gemm.spec import MAX_RANK
from graphconv.kernels.move.columns import view_fields
from graphconv.scheduler.plan.tasks import Node, read, write

_JOB = Struct("reduce/weight_sum.cl", "Job")
_CPU_TERM_CLOCKS = 20
_GPU_TERM_CLOCKS = 1000


def weight_sum_node(
    name: str,
    counts: tuple[int, int, int, int],
    windows: tuple[Window, ...],
    views: tuple[Strided, Strided, Strided],
    target: Target,
) -> Node:
    """`counts` are the images, groups, channels and features. `views` are x, dy and dw."""
    (batch, groups, channels, features), (x, y, w) = counts, views
    pixels, group = math.prod(window.positions for window in windows), group_size(target)
    axes = (*[Window(1, 1)] * (MAX_RANK - len(windows)), *windows)
    job = _JOB(
        x=view_fields(x),
        y=view_fields(y),
        w=view_fields(w),
        window=[axis._asdict() | {"positions": divisor(axis.positions)} for axis in axes],
        pixels=divisor(pixels),
        batch=batch,
        groups=groups,
        channels=channels,
    )
    arguments = (read(x.tensor, x.part), read(y.tensor, y.part), write(w.tensor, w.part), job)
    code = program(
        "reduce/weight_sum.cl", TYPE=KERNEL_NAMES[x.tensor.dtype], GROUP=group, WIDE=False
    )
    cells = groups * channels * features * math.prod(window.taps for window in windows)
    terms = ceil_div(cells, target.device.compute_units) * batch * pixels / group
    clocks = terms * (_GPU_TERM_CLOCKS if target.device.is_gpu else _CPU_TERM_CLOCKS)
    sizes = (cells * group,), (group,)
    return Node(name, "weight_sum", code, "weight_sum", arguments, *sizes, clocks / target.clock_hz)
