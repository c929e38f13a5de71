"""A CPU's group norm with channels last, in one kernel: the node of strips.cl."""

import math
from dataclasses import dataclass

import numpy as np

from graphconv.kernels.common.divisor import ceil_div, round_up
from graphconv.kernels.common.expression import value_type
from graphconv.kernels.common.strided import memory_time_s
from graphconv.kernels.map.traversal import LEAST_CPU_LANES
from graphconv.kernels.reduce.groups import Groups, Norm
from graphconv.scheduler.plan.tasks import Node, TaskGraph

_MOST_COLUMNS = 128
_LEAST_PIXELS = 32
_LEAST_LONE_PIXELS = 512
"""With a group for each channel, rows.cl is faster up to here."""
_GAP_BYTES = 96
"""What skipping to the next pixel costs."""
_SECOND_READ = 1.5
_CACHES = ((2**19, 1.0), (3 * 2**20, 1.2), (math.inf, _SECOND_READ))
"""A strip's most bytes and relative time: in a core's cache, in the shared one, and in memory."""


@dataclass(frozen=True)
class Strips:
    groups: Groups
    channels: int
    """In a strip."""

    @staticmethod
    def of(groups: Groups) -> "Strips | None":
        """None if the strips are so short, or so few for the cores, that rows.cl is faster."""
        if groups.pixels.length < (_LEAST_PIXELS if groups.run > 1 else _LEAST_LONE_PIXELS):
            return None
        width, whole, target = groups.width, groups.channels.length, groups.views.target
        step = math.lcm(groups.run, width)
        sizes = range(step, min(whole, _MOST_COLUMNS * width) + 1, step)
        choices = [Strips(groups, size) for size in sizes if whole % size == 0]
        if width < LEAST_CPU_LANES or not choices:
            return None
        best = min(choices, key=lambda strips: strips.time_s)
        split_s = memory_time_s(_SECOND_READ * groups.moved_bytes, target) + 2 * target.launch_s
        return best if best.time_s < split_s else None

    @property
    def count(self) -> int:
        return self.groups.image_count * self.groups.channels.length // self.channels

    @property
    def time_s(self) -> float:
        groups, target = self.groups, self.groups.views.target
        row_bytes = self.channels * groups.cell_bytes
        moved = groups.moved_bytes * round_up(self.count, target.device.compute_units) / self.count
        if self.channels < groups.channels.length:
            moved *= 1 + _GAP_BYTES / row_bytes
        moved *= next(time for size, time in _CACHES if row_bytes * groups.pixels.length <= size)
        return memory_time_s(moved, target)

    def emit(self, tasks: TaskGraph, name: str, norm: Norm) -> None:
        code, shared = self.groups.traversal(self.channels).launch(
            "reduce/strips.cl",
            self.count,
            norm.expressions,
            GROUP=1,
            TOTAL=value_type(norm.total),
            CENTRES=norm.centres,
            COLUMNS=_MOST_COLUMNS,
        )
        sample = np.int64(ceil_div(self.groups.pixels.length, norm.sampled))
        arguments = (*shared, np.int32(self.groups.run), sample, norm.total.type(norm.eps))
        tasks.add(
            Node(name, norm.kind, code, "strips", arguments, (self.count,), (1,), self.time_s)
        )
