"""Splits a strided backward-data into tilda tiles: dense stride-1 problems with a strided store."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from graphconv.kernels.common.divisor import ceil_div
from graphconv.kernels.common.window import Window
from graphconv.kernels.gemm.spec import Axis, Form, Gemm, Phase
from graphconv.solvers.convolution import Convolution


class AxisTile(NamedTuple):
    """The cells `first_cell + j * stride`, and the taps `first_tap + m * period` that reach them.

    Cell j and tap m read dy at `origin + j - m * dilation / gcd(stride, dilation)`.
    """

    first_cell: int
    cells: int
    first_tap: int = 0
    taps: int = 0
    origin: int = 0


Tile = tuple[AxisTile, ...]


def _period(window: Window) -> int:
    return window.stride // math.gcd(window.stride, window.dilation)


def _cells_from(first: int, window: Window) -> int:
    return ceil_div(window.size - first, window.stride)


def axis_tiles(window: Window) -> list[AxisTile]:
    """The tiles that have both taps and cells."""
    period, tiles = _period(window), []
    for tap in range(min(period, window.taps)):
        shift, first = divmod(tap * window.dilation - window.padding, window.stride)
        if first < window.size:
            taps = ceil_div(window.taps - tap, period)
            tiles.append(AxisTile(first, _cells_from(first, window), tap, taps, -shift))
    return tiles


def filled_tiles(conv: Convolution) -> list[Tile]:
    """Those with the most taps first, since the short ones fill the end of a launch best."""
    tiles = itertools.product(*map(axis_tiles, conv.windows))
    return sorted(tiles, key=lambda tile: -math.prod(axis.taps for axis in tile))


def most_tiles(conv: Convolution) -> int:
    """A bound on the filled tiles. The other directions have one GEMM."""
    if conv.direction != "backward_data":
        return 1
    return math.prod(min(_period(window), window.taps) for window in conv.windows)


def residue_count(conv: Convolution) -> int:
    """The tiles that would cover every cell, the empty ones included."""
    return math.prod(min(window.stride, window.size) for window in conv.windows)


def empty_tiles(conv: Convolution) -> list[Tile]:
    """The cells that no filled tile writes. Takes time in proportion to `residue_count`."""
    axes = []
    for window in conv.windows:
        filled = {tile.first_cell: tile for tile in axis_tiles(window)}
        firsts = range(min(window.stride, window.size))
        axes.append([filled.get(h) or AxisTile(h, _cells_from(h, window)) for h in firsts])
    return [tile for tile in itertools.product(*axes) if not all(axis.taps for axis in tile)]


def tiles_gemm(conv: Convolution, tiles: Sequence[Tile], index: int | None) -> Gemm:
    """One launch for `tiles`. Several need an `index` each, and must write disjoint cells."""
    x, w, windows = conv.x, conv.w, conv.windows
    part = x.part if index is None else (*x.part, ("tile", index))

    def phase(tile: Tile) -> Phase:
        first_cells, cells, first_taps, taps, origin = zip(*tile, strict=True)
        return Phase(cells, taps, origin, _dot(first_taps, w.axes), _dot(first_cells, x.axes))

    tap_strides = tuple(s * _period(window) for s, window in zip(w.axes, windows, strict=True))
    cell_strides = tuple(s * window.stride for s, window in zip(x.axes, windows, strict=True))
    return Gemm(
        Form.GATHER,
        conv.batch,
        conv.groups,
        channels=conv.features,
        features=conv.channels,
        axes=tuple(
            Axis(window.positions, 1, -window.dilation * _period(window) // window.stride)
            for window in windows
        ),
        phases=tuple(map(phase, tiles)),
        image=conv.y,
        filter=w.restrided(outer=w.channel, channel=w.outer, axes=tap_strides),
        grid=replace(x.restrided(axes=cell_strides), part=part),
        epilogue=conv.epilogue,
    )


def _dot(indices: Sequence[int], strides: Sequence[int]) -> int:
    return sum(index * stride for index, stride in zip(indices, strides, strict=True))
