"""The host's half of teams.cl: who folds which terms, and when a reduction is split."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from graphconv.kernels.common.divisor import ceil_div
from graphconv.kernels.common.expression import Expression, value_type
from graphconv.kernels.common.strided import Strided, gpu_style, group_size, memory_time_s
from graphconv.kernels.common.structs import Struct
from graphconv.kernels.map.traversal import (
    LEAST_CPU_LANES,
    Axis,
    Counter,
    Traversal,
    Views,
    footprint,
    padded,
)
from graphconv.scheduler.plan.tasks import Argument, DType, Node, TaskGraph

_TEAMS = Struct("reduce/teams.cl", "Teams")
_CPU_RUN = 8192
_CPU_BATCH = 8
_CPU_LEAST_PART_CELLS = 2**16
_CPU_PART_ROWS = 64
"""With lanes along the results, the next work-item reads on in the same rows."""
_CPU_AHEAD_BYTES = 1024
_GROUPS_PER_UNIT = 4
"""No more than a GPU runs at once: a second, partial wave would take as long as the first."""
_CPU_ITEMS_PER_UNIT = 8
_MOST_PARTS = 1024
_MOST_UNSPLIT_BATCHES = 6
"""A second launch takes about as long as this many waits for memory."""
_CACHED_TENSOR_BYTES = 2**20
_LEAST_ABREAST = 8
_LEAST_RUNS = 32
_LINE_BYTES = 128
_SECTOR_BYTES = 32
_WORD_BYTES = 4
_LEAST_SKEWED_PACKETS = 4


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@dataclass(frozen=True)
class Teams:
    """A reduction's axes. View 1 leads: packets lie along its innermost axis."""

    shape: Sequence[int]
    views: Views
    kept: Sequence[Axis]
    reduced: Sequence[Axis]
    lane: Axis
    width: int
    skewed: bool = False
    least_sharers: int = 32
    """On a GPU, of a row that has a batch of terms for each."""

    @staticmethod
    def over(
        shape: Sequence[int],
        axes: Sequence[int],
        views: Views,
        *,
        in_order: bool = False,
        most_lanes: int = 16,
        skews: bool = False,
    ) -> "Teams":
        """`in_order` keeps the terms in the shape's order, whatever their order in memory.

        `skews` says that the kernel can take packets that reach past the ends of a row.
        """
        kept = views.axes(shape, (i for i in range(len(shape)) if i not in axes), 1)
        reduced = views.axes(shape, sorted(axes), None if in_order else 1)
        choices = [reduced[0], kept[0]]
        lane = min(choices, key=lambda axis: abs(axis.strides[1]) or math.inf)
        if lane.length < LEAST_CPU_LANES and not gpu_style(views.target):
            lane = max(choices, key=lambda axis: axis.length)
        width = min(views.width(lane, [*kept, *reduced], 1), most_lanes)
        teams = Teams(shape, views, kept, reduced, lane, width)
        if skews and gpu_style(views.target) and teams.along and teams.packet_bytes <= _WORD_BYTES:
            wider = views.skewed_width(lane, [*kept, *reduced], 1)
            if width < wider <= lane.length // _LEAST_SKEWED_PACKETS:
                return replace(teams, width=wider, skewed=True)
        return teams

    @property
    def along(self) -> bool:
        return self.lane is self.reduced[0]

    @property
    def count(self) -> int:
        return Traversal(self.views, self.kept, self.lane, self.width).packets(self.kept)

    @property
    def terms(self) -> int:
        traversal = Traversal(self.views, self.reduced, self.lane, self.width, skewed=self.skewed)
        return traversal.packets(self.reduced)

    @property
    def packet_bytes(self) -> int:
        return self.width * self.views.tensors[1].tensor.dtype.itemsize

    @property
    def batch(self) -> int:
        if not gpu_style(self.views.target):
            return _CPU_BATCH
        return 4 if self.packet_bytes > 4 else 8

    def most_sharers(self, group: int, least_bytes: int = _LINE_BYTES) -> int:
        """With lanes along the results, a group must read `least_bytes` of each row."""
        if self.along:
            return group
        columns = min(
            power_of_two(self.kept[0].length), least_bytes * self.width // self.packet_bytes
        )
        return max(group // max(columns // self.width, 1), 1)

    def sharers(self, parts: int = 1) -> int:
        """The work-items of a team: enough to fill the device, while each has a batch of terms."""
        target = self.views.target
        group = group_size(target)
        busy = _GROUPS_PER_UNIT * target.device.compute_units * group
        terms, count = ceil_div(self.terms, parts), self.count * parts
        wanted = ceil_div(busy, count)
        if self.along:
            wanted = max(wanted, self.least_sharers, terms // (16 * self.batch))
        is_small = count * terms < busy * self.batch
        most = self.most_sharers(group, _SECTOR_BYTES if is_small else 2 * _LINE_BYTES)
        return min(power_of_two(min(wanted, ceil_div(terms, self.batch))), most)

    def outer_axes(self, axes: Sequence[int], least_bytes: int) -> list[int] | None:
        """If each result has only short runs of a large tensor: the axes that number those runs.

        Folding them first, as if the runs' cells were results, reads the tensor in order.
        """
        leader, inner = self.views.tensors[1], self.reduced[0]
        outer = [axis for axis in axes if abs(leader.strides[axis]) >= inner.length]
        is_short = (
            inner.strides[1] == 1 and inner.length * leader.tensor.dtype.itemsize < least_bytes
        )
        is_large = footprint(self.shape, leader) > _CACHED_TENSOR_BYTES
        is_inner = all(leader.strides[i] or self.shape[i] == 1 for i in axes)
        runs = math.prod(self.shape[axis] for axis in outer)
        return outer if is_short and is_large and is_inner and runs >= _LEAST_RUNS else None

    def parts(self) -> int:
        """How many pieces to cut the terms into, each for a team of its own."""
        target, terms = self.views.target, self.terms
        if gpu_style(target):
            wanted = _GROUPS_PER_UNIT * target.device.compute_units
            sharers = self.sharers()
            batches = ceil_div(terms, sharers * self.batch)
            groups = ceil_div(self.count * sharers, group_size(target))
            parts = min(wanted // groups, batches // 2, _MOST_PARTS)
            parts = parts if batches > _MOST_UNSPLIT_BATCHES else 1
        else:
            wanted = _CPU_ITEMS_PER_UNIT * target.device.compute_units
            parts = min(wanted // self.count, terms * self.width // _CPU_LEAST_PART_CELLS)
            if not self.along and self.kept[0].length > self.width:
                row_cells = self.kept[0].length
                rows = max(_CPU_PART_ROWS, _CPU_LEAST_PART_CELLS // row_cells)
                parts = max(parts, terms // rows)
        return ceil_div(terms, ceil_div(terms, max(parts, 1)))

    def abreast(self, parts: int, most: int) -> int:
        """The packets of results that a CPU's work-item folds side by side, or 0 for one by one."""
        if gpu_style(self.views.target) or self.along or self.lane.strides[1] != 1:
            return 0
        row = ceil_div(self.lane.length, self.width)
        most = min(most, ceil_div(self.count * parts, self.views.target.device.compute_units))
        return ceil_div(row, ceil_div(row, most)) if row >= _LEAST_ABREAST else 0

    def _ahead(self, abreast: int) -> int:
        """The cells from a term to the one that a CPU prefetches."""
        if abreast:
            steps = ceil_div(4 * _CPU_AHEAD_BYTES, abreast * self.packet_bytes)
            return steps * self.reduced[0].strides[1]
        return _CPU_AHEAD_BYTES // self.packet_bytes * self.width // (1 if self.along else 8)

    def node(
        self,
        name: str,
        kind: str,
        path: str,
        *arguments: Argument,
        expressions: Mapping[str, Expression],
        total: DType,
        parts: int = 1,
        part_stride: int = 0,
        sharers: int | None = None,
        abreast: int = 0,
        defines: Mapping[str, int | str],
    ) -> Node:
        """The kernel has its file's name. Part i's results are `i * part_stride` further on."""
        target, terms = self.views.target, self.terms
        part_terms, count = ceil_div(terms, parts), self.count * parts
        sharers = sharers or self.sharers(parts)
        group = max(group_size(target), sharers)
        turns = 1 if group > 1 else abreast or ceil_div(_CPU_RUN, part_terms * self.width)

        # One more counter gives each part its first term.
        kept = [Axis(axis.length, (*axis.strides, 0)) for axis in self.kept]
        reduced = [Axis(axis.length, (*axis.strides, 0)) for axis in self.reduced]
        if parts > 1:
            kept.append(Axis(parts, (part_stride, *self.views.unit.strides[1:], part_terms)))
        kept = padded(kept, 2)
        views = replace(self.views, counters=[*self.views.counters, Counter(())])
        lane = reduced[0] if self.along else kept[0]
        traversal = Traversal(views, [*kept, *reduced], lane, self.width, parts, self.skewed)
        code, shared = traversal.launch(
            path,
            count,
            expressions,
            GROUP=group,
            KEPT_RANK=len(kept),
            TOTAL=value_type(total),
            INDEX="long" if total.itemsize == 8 else "int",
            ALONG=self.along,
            **{"BATCH": self.batch, **defines},
        )
        teams = _TEAMS(
            terms=terms,
            part_terms=part_terms,
            ahead=self._ahead(abreast),
            sharer_bits=sharers.bit_length() - 1,
            turns=turns,
        )
        groups = ceil_div(count * sharers, group * turns)
        moved = sum(footprint(self.shape, view) for view in self.views.tensors)
        time_s = memory_time_s(moved * max(1, target.device.compute_units / groups), target, 0.8)
        kernel = path.rpartition("/")[2].removesuffix(".cl")
        sizes = (groups * group,), (group,)
        return Node(name, kind, code, kernel, (*shared, teams, *arguments), *sizes, time_s)


def results_like(
    tasks: TaskGraph,
    name: str,
    shape: Sequence[int],
    axes: Sequence[int],
    model: Strided,
    dtype: DType,
    copies: int = 1,
) -> tuple[Strided, int]:
    """A temporary for `copies` of the results, in `model`'s order; and the size of one."""
    strides, size = [0] * len(shape), 1
    for axis in sorted(range(len(shape)), key=lambda i: (abs(model.strides[i]) or math.inf, -i)):
        if axis not in axes:
            strides[axis], size = size, size * shape[axis]
    return Strided(tasks.temporary(name, (copies, size), dtype), tuple(strides)), size


def with_outer_axis(view: Strided, stride: int = 0) -> Strided:
    return replace(view, strides=(stride, *view.strides))
