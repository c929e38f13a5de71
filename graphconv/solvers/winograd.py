"""3x3 convolution by Winograd's F(2,3) and F(4,3), and what all Winograd solvers share."""

import math
from collections.abc import Hashable, Sequence

from graphconv.kernels.common.divisor import ceil_div
from graphconv.kernels.common.dtypes import INT8, accumulator
from graphconv.kernels.common.strided import Strided
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.spec import Axis, Form, Gemm, Phase
from graphconv.kernels.winograd.cook_toom import Matrix, filtering, mirrored
from graphconv.kernels.winograd.transform import (
    Points,
    TileAxis,
    Tiles,
    moved_transform,
    points_in,
    points_shape,
    transform_node,
)
from graphconv.scheduler.plan.tasks import Node
from graphconv.solvers.builder import Builder
from graphconv.solvers.config import Variant
from graphconv.solvers.convolution import Convolution
from graphconv.solvers.solver import Algorithm, Solver

_CACHED_BYTES_PER_CORE = 3 * 2**20
_MANY_CHANNELS = 32
_LEAST_TILES = 384
"""In a slice, to pay for reading the filter's points again."""


class WinogradSolver(Solver):
    """Transforms two operands, multiplies them point by point, and transforms the product."""

    algorithm = Algorithm.WINOGRAD
    needs = frozenset({"winograd"})
    error_bound = 16e-6
    taps: tuple[int, int]

    def refusal(self, conv: Convolution, target: Target) -> str | None:
        if conv.taps != self.taps:
            return "the filter is not {}x{}".format(*self.taps)
        return "int8 must be exact" if conv.dtype == INT8 else None

    def needs_workspace(self, conv: Convolution) -> bool:
        return True

    def is_favourite(self, conv: Convolution) -> bool:
        return min(conv.channels, conv.features) >= _MANY_CHANNELS


def filter_tiles(conv: Convolution) -> Tiles:
    """One tile for each feature."""
    return Tiles(conv.w, conv.features, conv.groups, conv.channels, (*map(TileAxis, conv.taps),))


def new_points(
    builder: Builder, label: str, tiles: Tiles, points: int, padded: bool = False
) -> Points:
    shape = points_shape(tiles, points, padded)
    tensor = builder.temporary(f"{label}_points", shape, accumulator(tiles.image.tensor.dtype))
    return points_in(tensor, tiles, builder.target)


def transform_operand(
    builder: Builder, label: str, tiles: Tiles, points: Points, matrices: tuple[Matrix, Matrix]
) -> Node:
    name = _transform_name(builder, label)
    node = transform_node(name, tiles, points, matrices, builder.target, to_points=True)
    builder.tasks.add(node)
    return node


def transform_result(
    builder: Builder,
    conv: Convolution,
    tiles: Tiles,
    points: Points,
    matrices: tuple[Matrix, Matrix],
) -> Node:
    name = _transform_name(builder, conv.labels[conv.result_role])
    node = transform_node(
        name, tiles, points, matrices, builder.target, to_points=False, epilogue=conv.epilogue
    )
    builder.tasks.add(node)
    return node


def _transform_name(builder: Builder, label: str) -> str:
    return f"{builder.prefix}transform_{label}"


def multiply_points(
    builder: Builder, conv: Convolution, tiles: int, x: Points, w: Points, y: Points
) -> Gemm:
    """Add one batched `gemm`, with a product for each point and group."""
    backward = conv.direction == "backward_data"
    image, grid = (Strided(p.tensor, (0, p.matrix, p.channel, p.tile)) for p in (x, y))
    outer, channel = (w.channel, w.tile) if backward else (w.tile, w.channel)
    gemm = Gemm(
        Form.CORRELATE if conv.direction == "backward_weights" else Form.GATHER,
        batch=1,
        groups=w.tensor.shape[0],
        channels=conv.features if backward else conv.channels,
        features=conv.channels if backward else conv.features,
        axes=(Axis(tiles),),
        phases=(Phase((tiles,), (1,), (0,)),),
        image=grid if backward else image,
        filter=Strided(w.tensor, (outer, w.matrix, channel, 0)),
        grid=image if backward else grid,
    )
    builder.gemm("gemm", gemm)
    return gemm


class Winograd(WinogradSolver):
    """`tile` is the side of a tile of the result: 2 or 4."""

    name = "winograd"
    number = 1009
    directions = ("forward", "backward_data")
    taps = (3, 3)

    def refusal(self, conv: Convolution, target: Target) -> str | None:
        strided = any(window.stride > 1 for window in conv.windows)
        return super().refusal(conv, target) or ("the stride is not 1" if strided else None)

    def variants(self, conv: Convolution, target: Target) -> Sequence[Variant]:
        return [{"tile": 4}, {"tile": 2}]

    def slice_images(self, conv: Convolution, target: Target) -> int:
        """On a CPU, few enough for their points to stay in the last cache."""
        if target.device.is_gpu:
            return conv.batch
        tiles = math.prod(ceil_div(positions, 4) for positions in conv.positions)
        channels = conv.groups * (conv.channels + conv.features)
        tile_bytes = 36 * channels * accumulator(conv.dtype).itemsize
        cached = _CACHED_BYTES_PER_CORE * target.device.compute_units // tile_bytes
        return ceil_div(max(cached, _LEAST_TILES), tiles)

    def emit(self, builder: Builder, conv: Convolution) -> None:
        """Slices of one size differ only in where their images lie."""
        role, models = "x" if conv.direction == "forward" else "y", builder.tally.models
        if conv.batch not in models:
            models[conv.batch] = self._emit_model(builder, conv, role)
            return

        def move(model: Node, role: str) -> None:
            name = _transform_name(builder, conv.labels[role])
            builder.tasks.add(moved_transform(model, name, conv.view(role)))

        to_points, gemm, from_points = models[conv.batch]
        move(to_points, role)
        builder.gemm("gemm", gemm)
        move(from_points, conv.result_role)

    def _emit_model(
        self, builder: Builder, conv: Convolution, role: str
    ) -> tuple[Node, Gemm, Node]:
        side = builder.option("tile")
        algorithm = filtering(side, 3)
        count = algorithm.points**2
        source, result = _tiles(conv, role, side), _tiles(conv, conv.result_role, side)

        # Slices share one transform of the filter. The gradient correlates with its mirror image.
        w, weights = conv.w, filter_tiles(conv)
        key = ("winograd", side, conv.direction, w.tensor.name, w.offset, w.strides)
        is_new = key not in builder.copies
        points = {"w": _shared_points(builder, key, conv.labels["w"], weights, count)}
        if is_new:
            matrix = algorithm.filter if conv.direction == "forward" else mirrored(algorithm.filter)
            transform_operand(builder, conv.labels["w"], weights, points["w"], (matrix, matrix))

        # They also take turns in the same temporaries, which then never leave the cache.
        for name, tiles in ((role, source), (conv.result_role, result)):
            owner = ("winograd", name, conv.result.tensor.name)
            points[name] = _shared_points(builder, owner, conv.labels[name], tiles, count)
        data, output = (algorithm.data,) * 2, (algorithm.output,) * 2
        return (
            transform_operand(builder, conv.labels[role], source, points[role], data),
            multiply_points(builder, conv, result.count, **points),
            transform_result(builder, conv, result, points[conv.result_role], output),
        )


def _shared_points(builder: Builder, key: Hashable, label: str, tiles: Tiles, count: int) -> Points:
    """The first slice, which is the largest, makes the temporary."""
    if key not in builder.copies:
        points = new_points(builder, label, tiles, count, padded=not builder.target.device.is_gpu)
        builder.copies[key] = Strided(points.tensor, (0, 0, 0))
    return points_in(builder.copies[key].tensor, tiles, builder.target)


def _tiles(conv: Convolution, role: str, side: int) -> Tiles:
    """Of x or y. With dilation, each residue of the result's cells is an undilated problem."""
    outers, groups, channels, *sizes = conv.shape(role)
    axes = []
    for window, size, cells in zip(
        conv.windows, sizes, conv.shape(conv.result_role)[3:], strict=True
    ):
        spacing = window.dilation
        if role == conv.result_role:
            first = 0
        else:
            first = -window.padding if role == "x" else window.padding - 2 * spacing
        tiles = ceil_div(cells, side * spacing)
        axes.append(TileAxis(size, tiles, side, first, spacing, min(spacing, cells)))
    return Tiles(conv.view(role), outers, groups, channels, tuple(axes))
