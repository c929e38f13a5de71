"""Launches the kernels that write each packet of a destination once: SWEEP of traversal.cl."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from graphconv.kernels.common.divisor import ceil_div, round_up
from graphconv.kernels.common.expression import Expression
from graphconv.kernels.common.strided import gpu_style, group_size, memory_time_s
from graphconv.kernels.map.traversal import (
    LEAST_CPU_LANES,
    Axis,
    Traversal,
    Views,
    footprint,
    padded,
)
from graphconv.scheduler.plan.tasks import Argument, Node

_CPU_RUN = 8192
_BUSY_ITEMS_PER_UNIT = 1024
_USUAL_RANK = 3
_PACKETS_PER_LINE = 4


@dataclass(frozen=True)
class Sweep:
    shape: Sequence[int]
    traversal: Traversal

    @staticmethod
    def over(shape: Sequence[int], views: Views, *, most_lanes: int = 16) -> "Sweep":
        """Packets lie along the destination's innermost axis, unless that is very short."""
        axes = views.axes(shape, range(len(shape)))
        lane = axes[0]
        if lane.length < LEAST_CPU_LANES and not gpu_style(views.target):
            lane = max(axes, key=lambda axis: min(axis.length, 16))
        destination, *sources = views.tensors
        in_place = any(view.tensor == destination.tensor for view in sources)
        width = min(views.width(lane, axes, 0, ragged=not in_place), most_lanes)
        if sources and lane is axes[0]:
            axes = _turned(axes, width)
            lane = axes[0]
        axes = padded(axes, _USUAL_RANK if len(axes) > 1 else 1)
        return Sweep(shape, Traversal(views, axes, lane, width))

    @property
    def counter_of_lanes(self) -> int:
        """The counter that differs from lane to lane, or -1."""
        traversal = self.traversal
        steps = traversal.lane.strides[len(traversal.views.tensors) :]
        return next((i for i, step in enumerate(steps) if step and traversal.width > 1), -1)

    @property
    def waves(self) -> int:
        """How many times its packets could keep a GPU busy."""
        traversal = self.traversal
        units = traversal.views.target.device.compute_units
        return traversal.packets(traversal.axes) // (_BUSY_ITEMS_PER_UNIT * units)

    def every(self, counter: int, step: int) -> "Sweep":
        """With every `step`-th index of this counter's axis, which is not that of the lanes."""
        axes = [axis.every(step) if axis.strides[counter] else axis for axis in self.traversal.axes]
        return replace(self, traversal=replace(self.traversal, axes=axes))

    def stacked(self, packets: int) -> "Sweep":
        """With a work-item's packets along the second axis, whose length `packets` divides."""
        first, second, *others = self.traversal.axes
        part = second.length // packets
        axes = [first, second._replace(length=part), *others, second.every(part)]
        return replace(self, traversal=replace(self.traversal, axes=axes, stacked=True))

    def node(
        self,
        name: str,
        kind: str,
        path: str,
        *arguments: Argument,
        expressions: Mapping[str, Expression] | None = None,
        packets: int = 4,
        read_bytes: int = 0,
        rows: int = 1,
        defines: Mapping[str, int | str] | None = None,
    ) -> Node:
        """The kernel has its file's name. A GPU's work-item has up to `packets` in flight.

        `read_bytes` is what the kernel reads by offsets of its own, and `rows` how many packets it
        stores for each of the sweep's.
        """
        traversal, views = self.traversal, self.traversal.views
        count, group = traversal.packets(traversal.axes), group_size(views.target)
        if traversal.stacked:
            count //= packets
            items = round_up(count, group)
        elif group > 1:
            # A small tensor is spread over the device before any work-item takes a second packet.
            busy = min(count, _BUSY_ITEMS_PER_UNIT * views.target.device.compute_units)
            items = round_up(max(ceil_div(count, packets), busy), group)
        else:
            packets = _CPU_RUN // (traversal.width * rows)
            items = ceil_div(count, packets)
        code, shared = traversal.launch(
            path, count, expressions, GROUP=group, PACKETS=packets, **(defines or {})
        )
        moved = read_bytes + sum(footprint(self.shape, view) for view in views.tensors)
        time_s = memory_time_s(moved, views.target, 0.85 if traversal.width > 1 else 0.5)
        kernel = path.rpartition("/")[2].removesuffix(".cl")
        return Node(name, kind, code, kernel, shared + arguments, (items,), (group,), time_s)


def _turned(axes: list[Axis], width: int) -> list[Axis]:
    """If view 1 is transposed, write about a cache line at a time and then step along view 1."""
    lane, *others = axes
    across = next((axis for axis in others if abs(axis.strides[1]) == 1), None)
    if across is None or abs(lane.strides[1]) <= 1 or lane.length % width:
        return axes
    line = math.gcd(lane.length, max(width * _PACKETS_PER_LINE, 16))
    rest = [axis for axis in others if axis is not across]
    return [lane._replace(length=line), across, lane.every(line), *rest]
