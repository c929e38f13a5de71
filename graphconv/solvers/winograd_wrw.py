"""The weight gradient by multipass Winograd: x is correlated with tiles of dy as the filter."""

from graphconv.kernels.common.divisor import ceil_div
from graphconv.kernels.common.target import Target
from graphconv.kernels.winograd.cook_toom import filtering
from graphconv.kernels.winograd.transform import TileAxis, Tiles
from graphconv.solvers.builder import Builder
from graphconv.solvers.convolution import Convolution
from graphconv.solvers.winograd import (
    WinogradSolver,
    filter_tiles,
    multiply_points,
    new_points,
    transform_operand,
    transform_result,
)

_ACCURATE_POINTS = 8


class WinogradWrw(WinogradSolver):
    """F(taps, side) on each axis that has more than one tap, with tiles of dy of that side."""

    directions = ("backward_weights",)

    def __init__(self, number: int, taps: tuple[int, int], side: int) -> None:
        suffix = "_h" if taps[1] == 1 else "_w" if taps[0] == 1 else ""
        self.name = f"winograd_wrw_f{max(taps)}x{side}{suffix}"
        self.number, self.taps = number, taps
        self.sides = tuple(side if count > 1 else 1 for count in taps)
        self.aliases = _miopen_names(taps, side)
        self.most_stride = 2 if taps == (3, 3) else 1
        if max(taps) + side - 1 > _ACCURATE_POINTS:
            self.named_only, self.error_bound = True, 1e-4

    def refusal(self, conv: Convolution, target: Target) -> str | None:
        if reason := super().refusal(conv, target):
            return reason
        if conv.groups > 1:
            return "there is more than one group"
        if any(window.dilation > 1 and window.taps > 1 for window in conv.windows):
            return "there is dilation"
        if any(window.stride > self.most_stride for window in conv.windows):
            return f"the stride is above {self.most_stride}"
        return None

    def emit(self, builder: Builder, conv: Convolution) -> None:
        x_axes, y_axes, algorithms = [], [], []
        for window, side in zip(conv.windows, self.sides, strict=True):
            count = ceil_div(window.positions, side)
            x_axes.append(TileAxis(window.size, count, side * window.stride, -window.padding))
            y_axes.append(TileAxis(window.positions, count, side))
            algorithms.append(filtering(window.taps, side, window.stride))
        down, across = algorithms
        tiles = {
            "x": Tiles(conv.x, conv.batch, 1, conv.channels, tuple(x_axes)),
            "y": Tiles(conv.y, conv.batch, 1, conv.features, tuple(y_axes)),
            "w": filter_tiles(conv),
        }
        points = {
            role: new_points(builder, conv.labels[role], tiles[role], down.points * across.points)
            for role in tiles
        }
        for role, matrices in (
            ("x", (down.data, across.data)),
            ("y", (down.filter, across.filter)),
        ):
            transform_operand(builder, conv.labels[role], tiles[role], points[role], matrices)
        multiply_points(builder, conv, tiles["x"].count, **points)
        transform_result(builder, conv, tiles["w"], points["w"], (down.output, across.output))


def _miopen_names(taps: tuple[int, int], side: int) -> tuple[str, ...]:
    """The family's bare name stands for its first member."""
    family, sizes = "ConvWinograd3x3MultipassWrW", f"{max(taps)}-{side}"
    sizes = f"{sizes}-1-1" if taps[1] == 1 else f"1-1-{sizes}" if taps[0] == 1 else sizes
    return f"{family}<{sizes}>", *[family] * (sizes == "3-2")


_FAMILY = (
    *(((3, 3), side) for side in (2, 3, 4, 5, 6)),
    *(((5, 5), side) for side in (3, 4)),
    *((taps, side) for taps in ((7, 7), (7, 1), (1, 7)) for side in (2, 3)),
)
WINOGRAD_WRW = tuple(WinogradWrw(number, *kind) for number, kind in enumerate(_FAMILY, 1010))
