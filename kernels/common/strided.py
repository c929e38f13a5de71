"""Strided views, and the host's half of walk.cl: one index that walks several views at once."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from graphconv.kernels.common.divisor import ceil_div, divisor
from graphconv.kernels.common.structs import Struct
from graphconv.kernels.common.target import Target
from graphconv.scheduler.plan.tasks import DType, Part, Tensor

MAX_DIMENSIONS = 7
MAX_MERGED = 2**30
VECTOR_BYTES = 16
RAW_NAMES = {1: "i8", 2: "b16", 4: "i32", 8: "b64"}
"""By size: the types in walk.cl that move bits without looking at them."""

_WALK = Struct("common/walk.cl", "Walk")
WALK = _WALK.dtype


@dataclass(frozen=True)
class Strided:
    """Element [i, j, ...] is at `offset + i * strides[0] + j * strides[1] + ...` of the tensor.

    A convolution's tensors have the indices [outer, group, channel, *axes], by which the
    properties name their strides.
    """

    tensor: Tensor
    strides: tuple[int, ...]
    offset: int = 0
    part: Part = ()

    @property
    def outer(self) -> int:
        return self.strides[0]

    @property
    def group(self) -> int:
        return self.strides[1]

    @property
    def channel(self) -> int:
        return self.strides[2]

    @property
    def axes(self) -> tuple[int, ...]:
        return self.strides[3:]

    def restrided(
        self,
        *,
        outer: int | None = None,
        group: int | None = None,
        channel: int | None = None,
        axes: Sequence[int] | None = None,
    ) -> "Strided":
        """With other strides for the indices that are named."""
        strides = (
            self.outer if outer is None else outer,
            self.group if group is None else group,
            self.channel if channel is None else channel,
            *(self.axes if axes is None else axes),
        )
        return Strided(self.tensor, strides, self.offset, self.part)


class Dimension(NamedTuple):
    """One digit of a walk, with its stride in each view.

    The source holds only `length` of its `count` values, from `first`. The others read as zero.
    """

    count: int  # type: ignore[assignment]
    source: int
    destination: int
    bias: int
    first: int
    length: int

    @property
    def padded(self) -> bool:
        return self.length != self.count

    @property
    def fields(self) -> dict[str, Any]:
        """Those of walk.cl's Dimension."""
        return self._asdict() | {"count": divisor(self.count)}

    def tiled(self, length: int) -> "Dimension":
        """Counts runs of `length` values. The last may be short."""
        tiles = ceil_div(self.count, length)
        return Dimension._make((tiles, *(stride * length for stride in self[1:4]), 0, tiles))


UNIT = Dimension(1, 0, 0, 0, 0, 1)


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))


def dense(tensor: Tensor) -> Strided:
    """The whole tensor, indexed by its own shape."""
    return Strided(tensor, dense_strides(tensor.shape))


def merged(dimensions: Iterable[Dimension]) -> list[Dimension]:
    """As few dimensions as walk the same cells, but at least one; the destination's inner first."""
    result: list[Dimension] = []
    kept = (d for d in dimensions if d.count > 1 or d.padded)
    for outer in sorted(kept, key=lambda d: abs(d.destination)):
        if result and _continues(result[-1], outer):
            inner = result[-1]
            n = inner.count
            result[-1] = Dimension(n * outer.count, *inner[1:4], n * outer.first, n * outer.length)
        else:
            result.append(outer)
    if len(result) >= MAX_DIMENSIONS:
        raise ValueError(f"a strided view has at most {MAX_DIMENSIONS - 1} separate dimensions")
    return result or [UNIT]


def _continues(inner: Dimension, outer: Dimension) -> bool:
    n = inner.count
    return (
        outer[1:4] == (n * inner.source, n * inner.destination, n * inner.bias)
        and not inner.padded
        and n * outer.count <= MAX_MERGED
    )


def walk_fields(dimensions: Sequence[Dimension], source: int, destination: int) -> np.void:
    """A `Walk` whose index 0 has these offsets. Dimension 0 varies fastest."""
    unused = [UNIT.fields] * (MAX_DIMENSIONS - len(dimensions))
    return _WALK(
        source=source,
        destination=destination,
        count=math.prod(d.count for d in dimensions),
        dimension=[d.fields for d in dimensions] + unused,
        rank=len(dimensions),
    )


def is_wide(count: int, target: Target) -> bool:
    """Whether an index over `count` values needs 64 bits, with room to round it up."""
    return count > min(target.offset_limit, MAX_MERGED)


def aligned(width: int, *offsets: int) -> bool:
    return math.gcd(*offsets) % width == 0


def packet_width(itemsize: int, *offsets: int) -> int:
    """Cells per aligned access. Only three widths are used, so that programs stay few."""
    widest = VECTOR_BYTES // itemsize
    return next(width for width in (widest, widest // 2, 1) if aligned(width, *offsets))


def cpu_width(target: Target, *dtypes: DType) -> int:
    """Cells in a vector that fits a register. Compilers warn of wider ones."""
    register_bytes = 4 * min(max(target.device.vector_width, 4), 16)
    return register_bytes // max(4, *(dtype.itemsize for dtype in dtypes))


def gpu_style(target: Target) -> bool:
    """Whether kernels use work-groups. Forcing a GPU back end on a CPU forces these too."""
    return target.device.is_gpu if target.backend is None else target.backend != "cpu"


def group_size(target: Target) -> int:
    """Work-items in a group: a power of two."""
    if not gpu_style(target):
        return 1
    return min(256, 1 << target.device.max_work_group_size.bit_length() - 1)


def memory_time_s(moved_bytes: float, target: Target, efficiency: float = 0.9) -> float:
    """The time of a kernel that only moves bytes. Even the smallest waits for memory once."""
    return 1e-6 + moved_bytes / (efficiency * target.bandwidth)
