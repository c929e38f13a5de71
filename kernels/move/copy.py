"""Copies between strided views, through the tiled transpose where the inner axes differ."""

import math
from collections.abc import Sequence

from graphconv.kernels.common.source import program
from graphconv.kernels.common.strided import (
    RAW_NAMES,
    Dimension,
    Strided,
    cpu_width,
    gpu_style,
    group_size,
    is_wide,
    memory_time_s,
    packet_width,
    walk_fields,
)
from graphconv.kernels.common.structs import Struct
from graphconv.kernels.common.target import Target
from graphconv.kernels.move.narrow_transpose import narrow_transpose_node
from graphconv.kernels.move.strided_sum import dimensions_of, emit_strided_sum
from graphconv.scheduler.plan.tasks import Node, TaskGraph, read, write

_JOB = Struct("move/transpose.cl", "Job")
_CPU_TILE = 128
_GPU_TILE = 64
_LEAST_GPU_SIDE = 16
"""A narrower matrix would leave most of a tile's work-items idle."""
_CPU_EDGE_CELL_S = 0.5e-9


def emit_copy(
    tasks: TaskGraph,
    name: str,
    shape: Sequence[int],
    source: Strided,
    destination: Strided,
    target: Target,
    *,
    padding: Sequence[tuple[int, int]] | None = None,
    kind: str | None = None,
) -> None:
    """Add a node that copies `shape` cells, cast to the destination's type; none if it is empty.

    With `padding`, the destination also gets that many zeros before and after, on each axis.
    """
    if 0 in shape:
        return
    casts = source.tensor.dtype != destination.tensor.dtype
    kind = kind or ("cast" if casts else "copy")
    dimensions = dimensions_of(shape, source, destination, padding=padding)
    rows, *others = dimensions
    columns = next((d for d in others if d.source == 1), None)
    if (
        columns is not None
        and not casts
        and (rows.destination, rows.first) == (1, 0)
        and rows.source > 1
        and not any(d.padded for d in others)
    ):
        repeats = [d for d in others if d is not columns]
        sides, views = (rows, columns), (source, destination)
        node = None
        if gpu_style(target):
            node = narrow_transpose_node(name, kind, sides, repeats, views, target)
        if not node and not (
            gpu_style(target) and min(rows.count, columns.count) < _LEAST_GPU_SIDE
        ):
            node = _transpose(name, kind, sides, repeats, views, target)
        if node:
            tasks.add(node)
            return
    emit_strided_sum(tasks, name, kind, dimensions, source, destination, target)


def _transpose(
    name: str,
    kind: str,
    sides: tuple[Dimension, Dimension],
    repeats: list[Dimension],
    views: tuple[Strided, Strided],
    target: Target,
) -> Node:
    (rows, columns), (source, destination) = sides, views
    itemsize = source.tensor.dtype.itemsize
    group = group_size(target)
    tile = _CPU_TILE if group == 1 else _GPU_TILE // 2 if itemsize == 8 else _GPU_TILE
    matrices = math.prod(d.count for d in repeats)
    moved = matrices * columns.count * (rows.length + rows.count) * itemsize
    if group > 1:
        load_width = packet_width(
            itemsize, columns.count, source.offset, rows.source, *(d.source for d in repeats)
        )
        pitches = (d.destination for d in (columns, *repeats))
        store_width = packet_width(itemsize, rows.count, destination.offset, *pitches)
        time_s = memory_time_s(moved, target, 0.85 if min(load_width, store_width) > 1 else 0.6)
    else:
        load_width = store_width = cpu_width(target, source.tensor.dtype)
        edge_cells = matrices * columns.count * (rows.count % store_width)
        edge_s = edge_cells * _CPU_EDGE_CELL_S / target.device.compute_units
        time_s = memory_time_s(moved, target, 0.65) + edge_s

    walk = [columns.tiled(tile), rows.tiled(tile), *repeats]
    count = math.prod(d.count for d in walk)
    job = _JOB(
        walk=walk_fields(walk, source.offset, destination.offset),
        source_pitch=rows.source,
        destination_pitch=columns.destination,
        source_size=source.tensor.size,
        columns=columns.count,
        rows=rows.length,
        padded_rows=rows.count,
    )
    code = program(
        "move/transpose.cl",
        TYPE=RAW_NAMES[itemsize],
        TILE=tile,
        GROUP=group,
        LOAD_WIDTH=load_width,
        STORE_WIDTH=store_width,
        WIDE=is_wide(count, target),
    )
    arguments = (read(source.tensor, source.part), write(destination.tensor, destination.part), job)
    return Node(name, kind, code, "transpose", arguments, (count * group,), (group,), time_s)
