"""How ring.cl cuts a depthwise convolution into strips."""

from dataclasses import dataclass
from functools import cached_property

from graphconv.kernels.common.divisor import ceil_div, round_up
from graphconv.kernels.direct.spec import Axis, Direct

GROUP = 128
_CHANNELS = GROUP // 32 * 8


def is_strided(job: Direct) -> bool:
    return job.axes[2].up * job.axes[2].down > 1


def lead(axis: Axis) -> int:
    """Taps from the cell at which a tile starts, to the first."""
    return -axis.padding % axis.up


def first_cell(axis: Axis) -> int:
    return (-axis.padding - lead(axis)) // axis.up


def span(axis: Axis, positions: int) -> int:
    return ((positions - 1) * axis.down + lead(axis) + axis.taps - 1) // axis.up + 1


@dataclass(frozen=True)
class Strips:
    job: Direct
    rows: int
    """Of the grid, in a strip."""
    steps: int = 1
    """Stretches of the long row that a work-group takes in turn."""

    @property
    def pixels(self) -> int:
        """Positions of the long row that a work-group takes at once."""
        return 32 if self.job.correlates else 64

    @property
    def slots(self) -> int:
        return 3 if self.job.correlates or is_strided(self.job) else 4

    @property
    def strips(self) -> int:
        return ceil_div(self.job.axes[1].positions, self.rows)

    @cached_property
    def pitch(self) -> int:
        """Positions between two tiles. The padding before one also serves the end of the last."""
        x = self.job.axes[2]
        needed, first = span(x, x.positions), first_cell(x)
        cells = max(needed + min(first, 0), min(x.size - first, needed))
        return round_up(max(ceil_div(cells * x.up, x.down), x.positions), x.up)

    @property
    def blocks(self) -> int:
        return ceil_div(self.job.groups, _CHANNELS)

    @property
    def chunks(self) -> int:
        """Work-groups for each block of channels."""
        return ceil_div(self.job.batch * self.strips * self.pitch, self.pixels * self.steps)

    @property
    def ages(self) -> int:
        y = self.job.axes[1]
        return ceil_div(span(y, y.up), y.down)

    @property
    def first_turn(self) -> int:
        """Those before it have nothing but padding to read."""
        y = self.job.axes[1]
        return min(max(-first_cell(y), 0) // y.down, self.ages - 1) * (self.strips == 1)

    @property
    def turns(self) -> int:
        y = self.job.axes[1]
        turns = self.rows // y.up + self.ages - 1
        if self.job.correlates:  # the padding below adds nothing
            return min(turns, ceil_div(y.size - first_cell(y), y.down))
        return turns
