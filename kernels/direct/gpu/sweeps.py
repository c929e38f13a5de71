"""How the tiles of a depthwise kernel cover one axis. tiles.cl defines the terms."""

import math
from typing import NamedTuple

from graphconv.kernels.common.divisor import ceil_div, round_up
from graphconv.kernels.direct.spec import Axis

_WHOLE_TAPS = (2, 3, 4, 5, 7)


class Sweep(NamedTuple):
    axis: Axis
    length: int
    """Positions in a tile."""
    taps: int
    """In a block."""
    up: int
    down: int
    spacing: int
    cell_step: int

    @property
    def phased(self) -> bool:
        return self.axis.up > self.up

    @property
    def residues(self) -> int:
        return min(self.spacing, self.axis.positions)

    @property
    def tiles(self) -> int:
        return self.residues * ceil_div(self.axis.positions, self.spacing * self.length)

    @property
    def tap_blocks(self) -> int:
        return ceil_div(self.axis.taps, self.taps * (self.axis.period if self.phased else 1))

    def lead(self, pack: int = 0) -> int:
        """Taps from the aligned cell at which a span starts, to the first."""
        return -self.axis.padding % (self.up * (pack or 1))

    def span(self, pack: int = 0) -> int:
        """Accesses."""
        last = ((self.length - 1) * self.down + self.lead(pack) + self.taps - 1) // self.up
        return last // (pack or 1) + 1


def shared_down(axis: Axis) -> int:
    """Cells between two positions that share some, in steps of the dilation."""
    return axis.down // math.gcd(axis.down, axis.dilation)


def fits_whole(axis: Axis) -> bool:
    """Whether the axis is common enough to have its taps compiled in."""
    unphased = axis.up == 1 or (axis.up, axis.dilation) == (2, 1)
    return axis.taps in _WHOLE_TAPS and shared_down(axis) <= 2 and unphased


def tap_by_tap(axis: Axis, length: int = 1) -> Sweep:
    return Sweep(axis, length, 1, 1, 1, axis.up, axis.down)


def in_blocks(axis: Axis, length: int, taps: int) -> Sweep:
    spacing = axis.dilation * axis.up // math.gcd(axis.up * axis.down, axis.dilation)
    return Sweep(axis, length, taps, 1, shared_down(axis), spacing, axis.advance)


def whole(axis: Axis, length: int) -> Sweep:
    if axis.up == 1:
        return in_blocks(axis, length, axis.taps)
    return Sweep(axis, round_up(length, axis.up), axis.taps, axis.up, 1, 1, 1)
