"""The nodes of transform.cl, and the arrangement of points that suits them."""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from graphconv.kernels.common.divisor import ceil_div, divisor
from graphconv.kernels.common.dtypes import FLOAT64, KERNEL_NAMES
from graphconv.kernels.common.source import program
from graphconv.kernels.common.strided import (
    Strided,
    cpu_width,
    gpu_style,
    group_size,
    is_wide,
    memory_time_s,
)
from graphconv.kernels.common.structs import Struct
from graphconv.kernels.common.target import Target
from graphconv.kernels.epilogue import NO_EPILOGUE, Epilogue
from graphconv.kernels.winograd.cook_toom import Matrix
from graphconv.scheduler.plan.tasks import Access, DType, Node, Program, Tensor, read, write

_JOB = Struct("winograd/tiles.cl", "Job")
_GPU_GROUP = 128
_CPU_STEPS = 256
_LINE_CELLS = 16
_LEAST_PADDED = 512


class TileAxis(NamedTuple):
    """Cell i of tile (residue, q) is `first + residue + (q * step + i) * spacing`."""

    size: int
    tiles: int = 1
    """For each residue."""
    step: int = 1
    first: int = 0
    spacing: int = 1
    residues: int = 1


@dataclass(frozen=True)
class Tiles:
    """image[outer, group, channel, row, column], cut into tiles that may overlap its edges."""

    image: Strided
    outers: int
    groups: int
    channels: int
    axes: tuple[TileAxis, ...]

    @property
    def count(self) -> int:
        return self.outers * math.prod(axis.tiles * axis.residues for axis in self.axes)

    def tiles_inner(self, target: Target) -> bool:
        """Whether points lie by [channel, tile], so that a GPU's accesses follow an NCHW image."""
        return gpu_style(target) and self.image.channel > 1 and self.count > self.outers


class Points(NamedTuple):
    """A matrix of tiles by channels for each point and group, `matrix` elements apart."""

    tensor: Tensor
    matrix: int
    tile: int
    channel: int


def points_shape(tiles: Tiles, points: int, padded: bool) -> tuple[int, int]:
    """Matrices, and the room for each."""
    room = tiles.count * tiles.channels
    if padded and room >= _LEAST_PADDED:
        # A step visits every matrix. An odd number of lines apart, they share no cache set.
        room = (ceil_div(room, _LINE_CELLS) | 1) * _LINE_CELLS
    return points * tiles.groups, room


def points_in(tensor: Tensor, tiles: Tiles, target: Target) -> Points:
    """`tensor` has the `points_shape` of these tiles, or of more of them."""
    strides = (1, tiles.count) if tiles.tiles_inner(target) else (tiles.channels, 1)
    return Points(tensor, tensor.shape[1], *strides)


def transform_node(
    name: str,
    tiles: Tiles,
    points: Points,
    matrices: tuple[Matrix, Matrix],
    target: Target,
    *,
    to_points: bool,
    epilogue: Epilogue = NO_EPILOGUE,
) -> Node:
    """Apply one matrix down the rows of each tile, and the other across its columns."""
    image, (down, across) = tiles.image, matrices
    group = min(group_size(target), _GPU_GROUP)
    width = 1 if group > 1 else cpu_width(target, points.tensor.dtype)
    packets = ceil_div(tiles.channels, width)
    inner, outer = (1, packets) if tiles.tiles_inner(target) else (packets, 1)
    count = tiles.groups * packets * tiles.count
    steps = 1 if group > 1 else min(ceil_div(count, 4 * target.device.compute_units), _CPU_STEPS)

    fields = _JOB(
        image={
            "offset": image.offset,
            "outer": image.outer,
            "group": image.group,
            "channel": image.channel,
        },
        points={
            "offset": 0,
            "outer": points.tile,
            "group": points.matrix,
            "channel": points.channel,
        },
        point_stride=tiles.groups * points.matrix,
        count=count,
        image_size=image.tensor.size,
        axis=[
            axis._asdict()
            | {"stride": stride, "residues": divisor(axis.residues), "tiles": divisor(axis.tiles)}
            for stride, axis in zip(image.axes, tiles.axes, strict=True)
        ],
        inner_packets=divisor(inner),
        tiles=divisor(tiles.count),
        outer_packets=divisor(outer),
        channels=tiles.channels,
        steps=steps,
    )
    if to_points:
        source, result = read(image.tensor, image.part), write(points.tensor)
    else:
        source, result = read(points.tensor), write(image.tensor, image.part)
    types = source.tensor.dtype, result.tensor.dtype
    code = _program(types, matrices, to_points, width, group, is_wide(count, target))
    code = epilogue.compiled_into(code, width, min(width, 4))
    taken, made = len(down[0]) * len(across[0]), len(down) * len(across)
    tile_cells, tile_points = (taken, made) if to_points else (made, taken)
    time_s = _time_s(tiles, points, tile_cells, tile_points, width, target)
    sizes = (ceil_div(count, group * steps) * group,), (group,)
    arguments = (source, result, *epilogue.arguments(), fields)
    return Node(name, "winograd_transform", code, "winograd_transform", arguments, *sizes, time_s)


def moved_transform(model: Node, name: str, image: Strided) -> Node:
    """`model` for other images of the same tensor. Cheaper than making the node afresh."""
    *buffers, fields = model.arguments
    assert isinstance(fields, np.void)
    job = np.frombuffer(bytearray(fields.tobytes()), _JOB.dtype)
    job["image"]["offset"] = image.offset
    for i, access in enumerate(buffers[:2]):
        if isinstance(access, Access) and access.tensor.name == image.tensor.name:
            buffers[i] = Access(access.tensor, access.reads, access.writes, image.part)
    return replace(model, name=name, arguments=(*buffers, job[0]))


@cache
def _program(
    types: tuple[DType, DType],
    matrices: tuple[Matrix, Matrix],
    to_points: bool,
    width: int,
    group: int,
    wide: bool,
) -> Program:
    down, across = matrices
    suffix = "" if FLOAT64 in types else "f"
    return program(
        "winograd/transform.cl",
        INPUT=KERNEL_NAMES[types[0]],
        RESULT=KERNEL_NAMES[types[1]],
        TO_POINTS=to_points,
        DOWN=_entries(down, suffix),
        ACROSS=_entries(across, suffix),
        SOURCE_ROWS=len(down[0]),
        SOURCE_COLUMNS=len(across[0]),
        RESULT_ROWS=len(down),
        RESULT_COLUMNS=len(across),
        WIDTH=width,
        GROUP=group,
        WIDE=wide,
    )


def _entries(matrix: Matrix, suffix: str) -> str:
    return ", ".join(
        "{" + ", ".join(f"{float(entry)!r}{suffix}" for entry in row) + "}" for row in matrix
    )


def _time_s(
    tiles: Tiles, points: Points, tile_cells: int, tile_points: int, width: int, target: Target
) -> float:
    image, channels = tiles.image, tiles.groups * tiles.channels
    cells = tiles.outers * math.prod(axis.size for axis in tiles.axes)
    moved = channels * cells * image.tensor.dtype.itemsize
    moved += channels * tiles.count * tile_points * points.tensor.dtype.itemsize
    if gpu_style(target):
        return memory_time_s(moved, target, 0.8 if image.channel == 1 else 0.55)
    vectors = tiles.groups * ceil_div(tiles.channels, width) * tiles.count
    whole = tiles.channels >= width
    cycles = 40 + tile_cells * (2 if whole and image.channel == 1 else 6 if whole else 2 * width)
    cycles += tile_points * (4 if whole else 2 * width)
    work_s = vectors * cycles / target.clock_hz / target.device.compute_units
    return work_s + 0.8 * memory_time_s(moved, target)
