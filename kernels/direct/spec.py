"""One direct convolution. Its kernels know two forms, and on each axis one rule:

    cell * up = position * down + tap * dilation - padding

    gather      grid[n, g, k, position] = sum over c, tap of
                    source[n, g, c, cell] * filter[g, k, c, tap]
    correlate   filter[g, k, c, tap] = sum over n, position of
                    source[n, g, c, cell] * grid[n, g, k, position]

Forward gathers with the stride as `down`. Backward-data gathers from dy with the stride as `up`
and the filter reversed, and leaves out the taps that fall between two cells.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from graphconv.kernels.common.dtypes import accumulator
from graphconv.kernels.common.strided import Strided
from graphconv.kernels.common.target import Target
from graphconv.kernels.common.window import Window
from graphconv.kernels.epilogue import NO_EPILOGUE, Epilogue
from graphconv.kernels.gemm.spec import MAX_RANK
from graphconv.kernels.move.strided_sum import emit_sum_of_parts
from graphconv.scheduler.plan.tasks import Argument, DType, Node, TaskGraph, read, write


class Axis(NamedTuple):
    """The strides of the three views, and then the window."""

    source: int = 0
    grid: int = 0
    filter: int = 0
    size: int = 1
    """Cells of the source."""
    positions: int = 1
    taps: int = 1
    up: int = 1
    down: int = 1
    dilation: int = 1
    padding: int = 0

    @property
    def period(self) -> int:
        """Between the taps that meet a cell at one position."""
        return self.up // math.gcd(self.up, self.dilation)

    @property
    def advance(self) -> int:
        """Cells between two such taps."""
        return self.dilation * self.period // self.up

    @property
    def fields(self) -> dict[str, int]:
        """Of window.cl's struct."""
        inverse = pow(self.advance, -1, self.period)
        return self._asdict() | {"period": self.period, "advance": self.advance, "inverse": inverse}


@dataclass(frozen=True)
class Direct:
    correlates: bool
    batch: int
    groups: int
    channels: int
    """c, in one group."""
    features: int
    """k, in one group."""
    axes: tuple[Axis, ...]
    """Always three."""
    source: Strided
    filter: Strided
    """Its outer index is k. Like the other two, it leaves its spatial strides to `axes`."""
    grid: Strided
    epilogue: Epilogue = NO_EPILOGUE
    """Of a gather."""

    @property
    def dtype(self) -> DType:
        """Of both operands."""
        return self.source.tensor.dtype

    @property
    def result(self) -> Strided:
        return self.filter if self.correlates else self.grid

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def weights(self) -> int:
        return self.groups * self.features * self.channels * self.taps

    @property
    def traffic_bytes(self) -> int:
        cells = self.channels * math.prod(axis.size for axis in self.axes)
        positions = self.features * math.prod(axis.positions for axis in self.axes)
        image = cells * self.dtype.itemsize + positions * self.grid.tensor.dtype.itemsize
        return self.batch * self.groups * image + self.weights * self.dtype.itemsize

    def arguments(self) -> list[Argument]:
        """The kernels' first: what is read, the result, and a gather's epilogue."""
        operands = (self.source, self.grid if self.correlates else self.filter)
        reads = [read(view.tensor, view.part) for view in operands]
        epilogue = () if self.correlates else self.epilogue.arguments()
        return [*reads, write(self.result.tensor, self.result.part), *epilogue]


def direct_of(
    direction: str,
    sizes: tuple[int, int, int, int],
    windows: Sequence[Window],
    views: tuple[Strided, Strided, Strided],
    epilogue: Epilogue,
) -> Direct:
    """`sizes` is the batch, the groups, and the channels of x and of y in one group."""
    (batch, groups, channels, features), (x, w, y), axes = sizes, views, []
    for window, in_x, in_w, in_y in zip(windows, x.axes, w.axes, y.axes, strict=True):
        size, positions, taps, stride, dilation, padding = window
        dilation = dilation if taps > 1 else 1
        if direction == "backward_data":
            w = replace(w, offset=w.offset + (taps - 1) * in_w)
            lead = (taps - 1) * dilation - padding
            axis = Axis(in_y, in_x, -in_w, positions, size, taps, stride, 1, dilation, lead)
        else:
            axis = Axis(in_x, in_y, in_w, size, positions, taps, 1, stride, dilation, padding)
        if (size, positions, taps, padding) != (1, 1, 1, 0):
            axes.append(axis)
    padded = (*[Axis()] * (MAX_RANK - len(axes)), *axes)
    if direction == "backward_data":
        swapped = w.restrided(outer=w.channel, channel=w.outer)
        return Direct(False, batch, groups, features, channels, padded, y, swapped, x, epilogue)
    return Direct(direction != "forward", *sizes, padded, x, w, y, epilogue)


def emit_in_parts(
    tasks: TaskGraph,
    name: str,
    job: Direct,
    parts: int,
    node_of: Callable[[Direct], Node],
    target: Target,
) -> None:
    """Add a node that writes a dense filter as `parts` partial sums, and one that adds them up."""
    if parts == 1:
        tasks.add(node_of(job))
        return
    w, size = job.filter, job.weights
    sums = tasks.temporary(f"{name}_parts", (parts, size), accumulator(job.dtype))
    tasks.add(node_of(replace(job, filter=replace(w, tensor=sums, offset=0, part=()))))
    views = Strided(sums, (1,)), Strided(w.tensor, (1,), w.offset, w.part)
    emit_sum_of_parts(
        tasks, f"{name}_reduce", (size,), *views, target, parts=parts, part_stride=size
    )
