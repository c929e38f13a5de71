"""One implicit GEMM: how its rows, columns and reduction map to memory.

Three strided views are tied together by a window. With `cell = position * stride +
tap * dilation + origin` on each axis, and cells outside the image reading as zero:

    GATHER      grid[n, g, k, position] = sum over c, tap of
                    image[n, g, c, cell] * filter[k, g, c, tap]
    CORRELATE   filter[k, g, c, tap] = sum over n, position of
                    image[n, g, c, cell] * grid[n, g, k, position]

Forward is a GATHER, a tile of backward-data is a GATHER with a negative dilation and a strided
grid, backward-weights is a CORRELATE, and a batched matrix product is either with a single tap.
Each view has the indices [outer, group, channel, *axes], and no negative stride.
"""

import math
from dataclasses import dataclass, fields, replace
from enum import StrEnum
from functools import cached_property

from graphconv.kernels.common.strided import Strided
from graphconv.kernels.epilogue import NO_EPILOGUE, Epilogue
from graphconv.scheduler.plan.tasks import DType

MAX_RANK = 3
MAX_PHASES = 9


class Form(StrEnum):
    GATHER = "gather"
    CORRELATE = "correlate"


@dataclass(frozen=True)
class Axis:
    size: int
    """Cells of the image."""
    stride: int = 1
    dilation: int = 1


@dataclass(frozen=True)
class Phase:
    """What differs between the GATHERs that share a launch. With no taps, the sums are zero."""

    positions: tuple[int, ...]
    taps: tuple[int, ...]
    origin: tuple[int, ...]
    filter_offset: int = 0
    grid_offset: int = 0


@dataclass(frozen=True)
class Gemm:
    """Has one to three axes and no empty index but taps. Rows and reduction stay below 2^31."""

    form: Form
    batch: int
    groups: int
    channels: int
    """c, in one group."""
    features: int
    """k, in one group."""
    axes: tuple[Axis, ...]
    phases: tuple[Phase, ...]
    """One for a CORRELATE; up to MAX_PHASES, writing disjoint cells, for a GATHER."""
    image: Strided
    filter: Strided
    grid: Strided
    epilogue: Epilogue = NO_EPILOGUE
    """GATHER only. Its bias is indexed by g * features + k."""
    tf32: bool = False
    """Whether float32 operands may be rounded to TF32, for tensor cores."""
    split_stride: int = 0
    """Elements between the results of a split reduction's parts."""
    constant_filter: bool = False
    """Whether nodes that read only the filter run once, and so take no time and no workspace."""

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """A search looks its GEMM up several times for each candidate."""
        return hash(tuple(getattr(self, each.name) for each in fields(self)))

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def dtype(self) -> DType:
        """Of both operands. The result has this type or its accumulator's."""
        return self.image.tensor.dtype

    @property
    def gathers(self) -> bool:
        return self.form is Form.GATHER

    @property
    def other(self) -> Strided:
        """The operand that multiplies the image."""
        return self.filter if self.gathers else self.grid

    @property
    def result(self) -> Strided:
        return self.grid if self.gathers else self.filter

    @cached_property
    def positions(self) -> tuple[int, ...]:
        """The most that any phase has, on each axis."""
        return tuple(map(max, zip(*(phase.positions for phase in self.phases), strict=True)))

    @cached_property
    def taps(self) -> tuple[int, ...]:
        """The most that any phase has, on each axis."""
        return tuple(map(max, zip(*(phase.taps for phase in self.phases), strict=True)))

    @property
    def position_count(self) -> int:
        return self.batch * math.prod(self.positions)

    @property
    def term_count(self) -> int:
        return self.channels * math.prod(self.taps)

    @property
    def rows(self) -> int:
        """Of the matrix product of one group and phase. Its columns are the features."""
        return self.position_count if self.gathers else self.term_count

    @property
    def reduction(self) -> int:
        return self.term_count if self.gathers else self.position_count

    @cached_property
    def flops(self) -> int:
        windows = sum(math.prod(phase.positions + phase.taps) for phase in self.phases)
        return 2 * self.batch * self.groups * self.channels * self.features * windows

    @cached_property
    def traffic_bytes(self) -> int:
        """What must cross the memory bus: each view once."""
        positions = sum(math.prod(phase.positions) for phase in self.phases)
        taps = sum(math.prod(phase.taps) for phase in self.phases)
        cells = min(math.prod(axis.size for axis in self.axes), positions * taps)
        # An image's windows may overlap in memory, and its groups may be one and the same.
        image = min(self.groups * self.batch * self.channels * cells, self.image.tensor.size)
        return image * self.dtype.itemsize + self.groups * (
            self.features * self.channels * taps * self.filter.tensor.dtype.itemsize
            + self.batch * self.features * positions * self.grid.tensor.dtype.itemsize
        )

    @cached_property
    def padded_axes(self) -> tuple[bool, ...]:
        """On each axis, whether any window reaches outside the image."""

        def leaves(phase: Phase, i: int) -> bool:
            axis, origin = self.axes[i], phase.origin[i]
            reach = max(phase.taps[i] - 1, 0) * axis.dilation
            last = origin + (phase.positions[i] - 1) * axis.stride + max(reach, 0)
            return origin + min(reach, 0) < 0 or last >= axis.size

        return tuple(any(leaves(phase, i) for phase in self.phases) for i in range(self.rank))

    @property
    def padded(self) -> bool:
        return any(self.padded_axes)

    @cached_property
    def span(self) -> int:
        """A bound on the element offsets within any view, those of padding cells included."""

        def extent(view: Strided, outer: int, channels: int, axes: tuple[int, ...]) -> int:
            counts = (outer, self.groups, channels, *axes)
            strides = view.strides
            return 1 + sum(max(n - 1, 0) * s for n, s in zip(counts, strides, strict=True))

        cells = tuple(
            max(abs(phase.origin[i]) for phase in self.phases)
            + (self.positions[i] - 1) * axis.stride
            + max(self.taps[i] - 1, 0) * abs(axis.dilation)
            + 1
            for i, axis in enumerate(self.axes)
        )
        return max(
            extent(self.image, self.batch, self.channels, cells),
            extent(self.filter, self.features, self.channels, self.taps),
            extent(self.grid, self.batch, self.features, self.positions),
        )

    def with_result(self, view: Strided) -> "Gemm":
        return replace(self, grid=view) if self.gathers else replace(self, filter=view)
