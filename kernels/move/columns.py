"""im2col and col2im: the nodes of columns.cl."""

import math
from dataclasses import dataclass
from typing import Any

from graphconv.kernels.common.divisor import ceil_div, divisor
from graphconv.kernels.common.dtypes import KERNEL_NAMES
from graphconv.kernels.common.source import program
from graphconv.kernels.common.strided import (
    RAW_NAMES,
    VECTOR_BYTES,
    Strided,
    aligned,
    cpu_width,
    group_size,
    is_wide,
    memory_time_s,
)
from graphconv.kernels.common.structs import Struct
from graphconv.kernels.common.target import Target
from graphconv.kernels.common.window import Window
from graphconv.kernels.epilogue import NO_EPILOGUE, Epilogue
from graphconv.kernels.gemm.spec import MAX_RANK
from graphconv.scheduler.plan.tasks import Argument, Node, read, write

_JOB = Struct("move/columns.cl", "Job")
_MOST_LANES = 8
_FEW_LANES = 4
_GPU_STEP_CLOCKS = 7
"""A compute unit's least time for a work-item."""
_GPU_TAP_CLOCKS = {"im2col": (3, 12), "col2im": (2, 4)}
"""For a tap whose lanes move one by one; and if neighbouring work-items are far apart too."""
_CPU_STEPS = 256
_CPU_STEP_S = 50e-9
_CPU_LANE_S = 1.5e-9
_CPU_FAR_LANE_S = 6e-9
_MOST_NEAR_TAPS = 1024
"""With more, a step touches more pages than a core keeps track of."""


@dataclass(frozen=True)
class Columns:
    """columns[n, g, c, position, tap] pairs with image[n, g, c, cell]."""

    batch: int
    groups: int
    channels: int
    windows: tuple[Window, ...]
    image: Strided
    columns: Strided
    """From offset 0. Its axes are the positions."""
    tap_strides: tuple[int, ...]


def view_fields(view: Strided) -> dict[str, Any]:
    """The fields of windows.cl's View."""
    axes = (0,) * (MAX_RANK - len(view.axes)) + view.axes
    strides = {"outer": view.outer, "group": view.group, "channel": view.channel, "axis": axes}
    return {"offset": view.offset, **strides}


def im2col_node(name: str, job: Columns, target: Target) -> Node:
    return _node(name, "im2col", job, target, NO_EPILOGUE)


def col2im_node(name: str, job: Columns, target: Target, epilogue: Epilogue) -> Node:
    """Each cell gathers its own terms, so the order of a sum is fixed and nothing is zeroed."""
    return _node(name, "col2im", job, target, epilogue)


def _node(name: str, kind: str, job: Columns, target: Target, epilogue: Epilogue) -> Node:
    to_columns, group = kind == "im2col", group_size(target)
    source, result = (job.image, job.columns) if to_columns else (job.columns, job.image)
    itemsize = job.columns.tensor.dtype.itemsize
    widest = VECTOR_BYTES // itemsize if group > 1 else cpu_width(target, job.columns.tensor.dtype)
    width = min(widest, _MOST_LANES)
    if group == 1 and job.channels <= _FEW_LANES:  # a CPU loads the idle lanes one by one too
        width = min(width, _FEW_LANES)
    steps = 1 if group > 1 else _CPU_STEPS
    packets = ceil_div(job.channels, width)
    pixels = [window.positions if to_columns else window.size for window in job.windows]
    count = job.batch * job.groups * packets * math.prod(pixels)

    def in_packets(view: Strided) -> bool:
        taps = job.tap_strides if view is job.columns else ()
        starts = (view.offset, view.outer, view.group, *view.axes, *taps)
        return view.channel == 1 and (group == 1 or aligned(width, *starts))

    unused = MAX_RANK - len(job.windows)
    windows = zip([1] * unused + pixels, [Window(1, 1)] * unused + [*job.windows], strict=True)
    inner, outer = (packets, 1) if job.image.channel == 1 else (1, packets)
    fields = _JOB(
        image=view_fields(job.image),
        columns=view_fields(job.columns),
        tap=(0,) * unused + job.tap_strides,
        count=count,
        window=[_window_fields(*pair) for pair in windows],
        inner_packets=divisor(inner),
        outer_packets=divisor(outer),
        groups=divisor(job.groups),
        channels=job.channels,
        source_packets=in_packets(source),
        result_packets=in_packets(result),
    )
    arguments: list[Argument] = [
        read(source.tensor, source.part),
        write(result.tensor, result.part),
    ]
    if to_columns:
        types = [RAW_NAMES[itemsize]] * 2
    else:
        types = [KERNEL_NAMES[view.tensor.dtype] for view in (source, result)]
        arguments += epilogue.arguments()
    code = program(
        "move/columns.cl",
        TO_COLUMNS=to_columns,
        SOURCE=types[0],
        RESULT=types[1],
        RANK=len(job.windows),
        WIDTH=width,
        GROUP=group,
        STEPS=steps,
        WIDE=is_wide(count, target),
    )
    code = epilogue.compiled_into(code)
    time_s = _time_s(kind, job, count, width, in_packets(job.columns), target)
    size = (ceil_div(count, group * steps) * group,)
    return Node(name, kind, code, kind, (*arguments, fields), size, (group,), time_s)


def _window_fields(pixels: int, window: Window) -> dict[str, Any]:
    common = math.gcd(window.stride, window.dilation)
    period, reach = window.stride // common, window.dilation // common
    return window._asdict() | {
        "pixels": divisor(pixels),
        "common": divisor(common),
        "period": divisor(period),
        "reach": divisor(reach),
        "inverse": pow(reach, -1, period) or 1,
    }


def _time_s(
    kind: str, job: Columns, steps: int, width: int, in_packets: bool, target: Target
) -> float:
    columns, units = job.columns.tensor, target.device.compute_units
    windows = math.prod(w.positions * w.taps for w in job.windows)
    cells = min(math.prod(w.size for w in job.windows), windows) * job.batch * job.groups
    moved = columns.nbytes + cells * job.channels * job.image.tensor.dtype.itemsize
    in_packets = in_packets and job.channels >= width
    if group_size(target) == 1:
        is_far = math.prod(w.taps for w in job.windows) > _MOST_NEAR_TAPS
        lane_s = 0 if in_packets else _CPU_FAR_LANE_S if is_far else _CPU_LANE_S
        work_s = steps * _CPU_STEP_S + columns.size * lane_s
        return memory_time_s(moved, target) + work_s / units
    taps = job.batch * job.groups * ceil_div(job.channels, width) * windows
    scattered = not in_packets and job.columns.axes[-1] != 1
    tap_clocks = 0 if in_packets else _GPU_TAP_CLOCKS[kind][scattered]
    work_s = max(steps * _GPU_STEP_CLOCKS, steps + taps * tap_clocks) / (units * target.clock_hz)
    return max(memory_time_s(moved, target, 0.75), work_s)
