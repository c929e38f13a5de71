"""Writes out the windows along an image's last axis: the node of unfold.cl.

The rows of one position follow each other, so a whole two-dimensional window is then one run.
"""

import math

from graphconv.kernels.common.divisor import ceil_div, divisor, round_up
from graphconv.kernels.common.source import program
from graphconv.kernels.common.strided import (
    RAW_NAMES,
    VECTOR_BYTES,
    Dimension,
    Strided,
    dense_strides,
    group_size,
    is_wide,
    memory_time_s,
    walk_fields,
)
from graphconv.kernels.common.structs import Struct
from graphconv.kernels.common.target import Target
from graphconv.kernels.common.window import Window
from graphconv.scheduler.plan.tasks import Node, Tensor, read, write

MAX_WINDOW = 256
"""Taps times channels, along the last axis."""

_CAPACITY = 4096
_TILE_ROWS = 16
_JOB = Struct("move/unfold.cl", "Job")


def unfold_node(
    name: str,
    image: Strided,
    channels: int,
    windows: tuple[Window, Window],
    lines: Tensor,
    target: Target,
) -> Node:
    """`lines` is [outer, group, depth, position, row, line], and `image` has three axes.

    The windows, which are not dilated, are those of its last two. Rows begin in the padding.
    Offsets within one matrix, of either tensor, must fit 32 bits.
    """
    down, across = windows
    *matrices, positions, stored_rows, line = lines.shape
    itemsize, group = lines.dtype.itemsize, group_size(target)
    width, window, step = VECTOR_BYTES // itemsize, across.taps * channels, across.stride * channels

    rows = _even_part(stored_rows, min(_TILE_ROWS, _CAPACITY // (window + 4)))
    tile_positions = _even_part(positions, (_CAPACITY // rows - 4 - window) // step + 1)
    cells = (tile_positions - 1) * across.stride + across.taps
    pitch = round_up(cells * channels, 4) + 2  # an odd number of banks, for 16-bit types

    strides = dense_strides(lines.shape)
    counts = (ceil_div(positions, tile_positions), ceil_div(stored_rows, rows), *matrices[::-1])
    sources = (0, 0, image.axes[0], image.group, image.outer)
    destinations = (tile_positions * strides[3], rows * line, *strides[2::-1])
    walk = [
        Dimension(count, source, destination, 0, 0, count)
        for count, source, destination in zip(counts, sources, destinations, strict=True)
    ]
    job = _JOB(
        walk=walk_fields(walk, image.offset, 0),
        inner_channels=divisor(channels if image.channel == 1 else 1),
        tile_cells=divisor(cells),
        tile_rows=divisor(rows),
        packets=divisor(line // width),
        tile_positions=tile_positions,
        pitch=pitch,
        channels=channels,
        window=window,
        step=min(step, _CAPACITY),
        positions=positions,
        stored_rows=stored_rows,
        height=down.size,
        width=across.size,
        top=down.padding,
        left=across.padding,
        stride=across.stride,
        row_stride=image.axes[1],
        cell_stride=image.axes[2],
        channel_stride=image.channel,
    )
    groups = math.prod(counts)
    code = program(
        "move/unfold.cl",
        TYPE=RAW_NAMES[itemsize],
        WIDTH=width,
        GROUP=group,
        CAPACITY=_CAPACITY + 2 * _TILE_ROWS,
        WIDE=is_wide(groups, target),
    )
    # Reading cell by cell costs about twice what the bytes would.
    moved = lines.nbytes + 2 * groups * rows * cells * channels * itemsize
    arguments = (read(image.tensor, image.part), write(lines), job)
    time_s = memory_time_s(moved, target, 0.85)
    return Node(name, "unfold", code, "unfold", arguments, (groups * group,), (group,), time_s)


def _even_part(count: int, most: int) -> int:
    return ceil_div(count, ceil_div(count, most))
