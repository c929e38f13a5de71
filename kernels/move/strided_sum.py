"""Fills, casts and sums of parts between strided views: the nodes of strided_sum.cl."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from graphconv.kernels.common.divisor import ceil_div
from graphconv.kernels.common.dtypes import KERNEL_NAMES
from graphconv.kernels.common.source import program
from graphconv.kernels.common.strided import (
    RAW_NAMES,
    UNIT,
    VECTOR_BYTES,
    Dimension,
    Strided,
    aligned,
    cpu_width,
    gpu_style,
    group_size,
    is_wide,
    memory_time_s,
    merged,
    walk_fields,
)
from graphconv.kernels.common.structs import Struct
from graphconv.kernels.common.target import Target
from graphconv.kernels.epilogue import NO_EPILOGUE, Epilogue
from graphconv.scheduler.plan.tasks import Node, TaskGraph, read, update, write

_JOB = Struct("move/strided_sum.cl", "Job")
_CPU_RUN = 8192
_CPU_ROW_S = 15e-9
_CPU_STRIDED_CELL_S = 0.6e-9
_GPU_EFFICIENCY = (0.22, 0.4, 0.75)
"""By the number of views that move in packets. Strided views waste part of each sector."""
_COPY_PACKETS = 4
_MOST_ROWS = 32
_PARTS_PER_ROW = 4
_BUSY_ITEMS_PER_UNIT = 1024


class _Lanes(NamedTuple):
    """How a GPU work-item takes its cells. `walk[1]` counts whole packets of `dimension`."""

    walk: list[Dimension]
    dimension: Dimension = UNIT
    width: int = 1
    source_packets: bool = False
    destination_packets: bool = False


def dimensions_of(
    shape: Sequence[int],
    source: Strided | None,
    destination: Strided,
    bias: Sequence[int] | None = None,
    padding: Sequence[tuple[int, int]] | None = None,
) -> list[Dimension]:
    """`padding` is the zeros before and after `shape` in the destination, on each axis."""
    zeros = (0,) * len(shape)
    return merged(
        Dimension._make((before + count + after, *strides, before, count))
        for count, (before, after), *strides in zip(
            shape,
            padding or [(0, 0)] * len(shape),
            source.strides if source else zeros,
            destination.strides,
            bias or zeros,
            strict=True,
        )
    )


def _bias_strides(shape: Sequence[int], epilogue: Epilogue) -> tuple[int, ...] | None:
    """With a bias, the indices are [outer, group, channel, *axes]."""
    return (0, shape[2], 1, *[0] * len(shape[3:])) if epilogue.bias else None


def emit_fill(
    tasks: TaskGraph,
    name: str,
    shape: Sequence[int],
    destination: Strided,
    target: Target,
    epilogue: Epilogue = NO_EPILOGUE,
    kind: str = "set_zero",
) -> None:
    """Add a node in which every cell gets the epilogue of an empty sum."""
    dimensions = dimensions_of(shape, None, destination, _bias_strides(shape, epilogue))
    emit_strided_sum(tasks, name, kind, dimensions, None, destination, target, epilogue, 0)


def emit_sum_of_parts(
    tasks: TaskGraph,
    name: str,
    shape: Sequence[int],
    source: Strided,
    destination: Strided,
    target: Target,
    epilogue: Epilogue = NO_EPILOGUE,
    *,
    parts: int = 1,
    part_stride: int = 0,
    kind: str = "reduce",
) -> None:
    """Add a node that sums `parts` views, `part_stride` elements apart, in a fixed order.

    The addend may be the destination's own tensor.
    """
    dimensions = dimensions_of(shape, source, destination, _bias_strides(shape, epilogue))
    emit_strided_sum(
        tasks, name, kind, dimensions, source, destination, target, epilogue, parts, part_stride
    )


def emit_strided_sum(
    tasks: TaskGraph,
    name: str,
    kind: str,
    dimensions: list[Dimension],
    source: Strided | None,
    destination: Strided,
    target: Target,
    epilogue: Epilogue = NO_EPILOGUE,
    parts: int = 1,
    part_stride: int = 0,
) -> None:
    result_type = destination.tensor.dtype
    source_type = source.tensor.dtype if source else result_type
    plain = source_type == result_type and parts <= 1 and not epilogue
    if plain:
        types = (RAW_NAMES[result_type.itemsize],) * 2
    else:
        types = (KERNEL_NAMES[source_type], KERNEL_NAMES[result_type])
    cells = math.prod(d.count for d in dimensions)
    offset = (source.offset if source else 0) - sum(d.first * d.source for d in dimensions)
    group = group_size(target)
    if gpu_style(target):
        widest = VECTOR_BYTES // max(source_type.itemsize, result_type.itemsize)
        lanes = _lanes(dimensions, widest, math.gcd(offset, part_stride), destination.offset)
        count = math.prod(d.count for d in lanes.walk)
        defines = {"GROUP": group, "WIDTH": lanes.width}
        if plain:
            kernel, per_group = "copy", group * _COPY_PACKETS
            defines["PACKETS"] = _COPY_PACKETS
        else:
            kernel, per_group = "strided_sum", group // _rows(count, parts, group, target)
            defines["SHARED"] = per_group < group
    else:
        lanes, count, per_group = _Lanes(dimensions), cells, _CPU_RUN
        kernel = "strided_sum"
        defines = {"RUN": _CPU_RUN, "WIDTH": cpu_width(target, source_type, result_type)}

    addend = epilogue.addend
    accumulates = addend == destination.tensor
    job = _JOB(
        walk=walk_fields(lanes.walk, offset, destination.offset),
        part_stride=part_stride,
        parts=parts,
        accumulates=accumulates,
        column_bits=per_group.bit_length() - 1,
        source_packets=lanes.source_packets,
        destination_packets=lanes.destination_packets,
        lanes=lanes.dimension.fields,
    )
    bias_argument, addend_argument, *rest = epilogue.arguments()
    arguments = (
        read(source.tensor, source.part) if source else None,
        (update if accumulates else write)(destination.tensor, destination.part),
        bias_argument,
        None if accumulates else addend_argument,
        *rest,
        job,
    )
    code = program(
        f"move/{kernel}_{'gpu' if gpu_style(target) else 'cpu'}.cl",
        SOURCE=types[0],
        RESULT=types[1],
        WIDE=is_wide(count, target),
        **defines,
    )
    code = epilogue.compiled_into(code, 1 if gpu_style(target) else defines["WIDTH"])
    moved = parts * source_type.itemsize + (1 + (addend is not None)) * result_type.itemsize
    time_s = _time_s(dimensions[0], lanes, cells, moved, target)
    size = (ceil_div(count, per_group) * group,)
    tasks.add(Node(name, kind, code, kernel, arguments, size, (group,), time_s))


def _lanes(dimensions: list[Dimension], widest: int, source: int, destination: int) -> _Lanes:
    """Prefer packets in the destination, then in the source. The arguments are their offsets.

    Neighbouring work-items run along the other view, so that its single accesses combine.
    """
    inner = dimensions[0]
    along_source = min(
        (d for d in dimensions if d.source), key=lambda d: abs(d.source), default=inner
    )

    def loads(width: int, lane: Dimension) -> bool:
        others = (d.source for d in dimensions if d is not lane)
        return lane.source == 1 and aligned(width, source, *others)

    def packed(fast: Dimension, lane: Dimension, width: int, stores: bool) -> _Lanes:
        rest = [d for d in dimensions if d is not lane and d is not fast]
        return _Lanes([fast, lane.tiled(width), *rest], lane, width, loads(width, lane), stores)

    widths = (widest, widest // 2)
    for width in widths:
        others = (d.destination for d in dimensions[1:])
        if inner.destination == 1 and width > 1 and aligned(width, destination, *others):
            return packed(UNIT if along_source is inner else along_source, inner, width, True)
    if along_source is not inner and along_source.source == 1:
        return packed(inner, along_source, widest, False)
    # No packets, but each work-item still keeps several loads in flight.
    return packed(inner, dimensions[1] if len(dimensions) > 1 else UNIT, widths[1], False)


def _rows(count: int, parts: int, group: int, target: Target) -> int:
    """Work-items that share the parts of one packet. One long chain of loads would be slow."""
    rows = 1
    while (
        rows < min(_MOST_ROWS, group)
        and parts > 2 * _PARTS_PER_ROW * rows
        and count * rows < _BUSY_ITEMS_PER_UNIT * target.device.compute_units
    ):
        rows *= 2
    return rows


def _time_s(inner: Dimension, lanes: _Lanes, cells: int, cell_bytes: int, target: Target) -> float:
    if gpu_style(target):
        packets = lanes.destination_packets + (lanes.source_packets or inner.source == 0)
        return memory_time_s(cells * cell_bytes, target, _GPU_EFFICIENCY[packets])
    contiguous = inner.destination == 1 and inner.source in (0, 1)
    cell_s = _CPU_ROW_S / inner.count + (0 if contiguous else _CPU_STRIDED_CELL_S)
    return memory_time_s(cells * cell_bytes, target) + cells * cell_s / target.device.compute_units
