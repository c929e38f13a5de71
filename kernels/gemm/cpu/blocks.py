"""The CPU kernel's register tile, its blocks, and how they share the local memory."""

from dataclasses import dataclass
from functools import cache
from typing import ClassVar

from graphconv.kernels.common.divisor import ceil_div, round_up
from graphconv.kernels.common.dtypes import accumulator
from graphconv.kernels.gemm.backend import GemmConfig
from graphconv.kernels.gemm.cpu.product import TILE_ROWS, Product
from graphconv.scheduler.plan.device_info import DeviceInfo
from graphconv.scheduler.plan.tasks import DType

FOLD_SLICES = 20
_MOST_LOCAL_BYTES = 512 * 1024
_RESERVED_LOCAL_BYTES = 1024  # drivers take some for alignment and arguments


@dataclass(frozen=True, kw_only=True)
class CpuConfig(GemmConfig):
    backend: ClassVar[str] = "cpu"
    rows: int
    """Of the block of the result that one work-item computes."""
    columns: int
    depth: int
    """Terms that are packed, and summed in registers, at a time."""
    transposed: bool = False
    """The vectors run along the image's positions or terms, and not along the features."""
    groups: int = 0
    """That a work-item takes together, with cpu/groups.cl. Zero chooses cpu/gemm.cl."""
    panels: bool = False
    """A node of its own packs the filter, and cpu/panels/multiply.cl runs."""
    in_place: bool = False
    """Only the right operand of a weight gradient is packed, and cpu/in_place/correlate.cl runs."""


@dataclass(frozen=True)
class Core:
    """What a device and an element type fix at compile time."""

    width: int
    tile_vectors: int
    max_lanes: int
    band_rows: int
    """Rows of the left operand that are tabulated, prefetched or packed together."""
    local_vectors: int

    @property
    def tile_columns(self) -> int:
        return self.width * self.tile_vectors


@cache
def core_of(device: DeviceInfo, dtype: DType) -> Core:
    itemsize = accumulator(dtype).itemsize
    native = device.vector_width * 4 // itemsize
    width = 16 if native >= 16 else 8 if native >= 8 else 4
    # AVX-512 and NEON have 32 registers. With NEON, four doubles already take two of them.
    tile_vectors = 4 if device.vector_width != 8 and native == width else 2
    local_bytes = min(device.local_bytes, _MOST_LOCAL_BYTES) - _RESERVED_LOCAL_BYTES
    max_lanes, band_rows = (512, 96) if local_bytes > _MOST_LOCAL_BYTES // 4 else (64, 12)
    return Core(width, tile_vectors, max_lanes, band_rows, local_bytes // (width * itemsize))


@dataclass(frozen=True)
class Layout:
    """In vectors: the right operand's strips, scratch for the left one, and then the sums."""

    strip_stride: int
    line_stride: int
    scratch_at: int
    sums_at: int
    tile_row_sums: int
    """For each row of tiles in the block. Zero if one slice leaves no sums to keep."""
    vectors: int

    def most_rows(self, core: Core) -> int:
        """That a block can have. Zero if the operands alone do not fit."""
        free = core.local_vectors - self.sums_at
        if self.tile_row_sums:
            return max(free, 0) // self.tile_row_sums * TILE_ROWS
        return 2**30 if free >= self.vectors * TILE_ROWS else 0


def layout_of(product: Product, core: Core, columns: int, depth: int, splits: int) -> Layout:
    vectors = ceil_div(columns, core.width)
    # The extra vectors keep strips and lines out of each other's cache sets.
    strip_stride = round_up(depth, core.width) + 2
    line_stride = ceil_div(depth, core.width) + 2
    scratch = max(core.width, TILE_ROWS) * line_stride
    if not product.left.along_depth:
        scratch = max(scratch, ceil_div(core.band_rows, core.width) * strip_stride)
    slices = ceil_div(ceil_div(product.depth.count, splits), depth)
    levels = (slices > 1) + (slices > FOLD_SLICES + 1)
    scratch_at = vectors * strip_stride
    return Layout(
        strip_stride,
        line_stride,
        scratch_at,
        scratch_at + scratch,
        levels * vectors * TILE_ROWS,
        vectors,
    )


def even_part(count: int, most: int, unit: int) -> int:
    """A multiple of `unit` that cuts `count` into the fewest equal parts of about `most`."""
    count = max(count, 1)
    return round_up(ceil_div(count, ceil_div(count, max(most // unit, 1) * unit)), unit)


def covering_units(count: int, block: int, unit: int) -> int:
    """How many units cover `count`, if each block starts a new one."""
    return count // block * ceil_div(block, unit) + ceil_div(count % block, unit)
