"""When correlate.cl applies, how it shares its work out, and how long it takes."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from graphconv.kernels.common.divisor import ceil_div, round_up
from graphconv.kernels.common.dtypes import accumulator
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.cpu.blocks import Core, CpuConfig, covering_units, even_part
from graphconv.kernels.gemm.cpu.product import (
    FILTER,
    TILE_ROWS,
    Product,
    groups_share_lines,
    terms_of,
)
from graphconv.kernels.gemm.spec import Gemm

_PANEL_VECTORS = 512
"""Two thirds of the L1 cache that is usual at each vector width."""
_LOOKAHEAD_BYTES = 384 * 1024
"""Of the L2 cache, for two slices of the left operand. The cells between its own count too,
since they decide which of the cache's sets it gets."""
_LEAST_TAP_CHANNELS = 8
_TALL_ROWS, _FEW_ROWS = 8, 4


class Steps(NamedTuple):
    multiply_adds: float
    tile_steps: float
    edge_steps: float
    """Where each row of a tile is tested for padding."""
    tiles: float
    listed_positions: float
    copied_vectors: float
    loads: float
    clipped_loads: float
    transposed_vectors: float
    streamed_vectors: float
    """Of the left operand, which is read again for each panel."""
    shared_positions: float
    """Of a group that fills only part of its cache lines."""
    stored_vectors: float
    items: float
    memory_bytes: float


CYCLES = Steps(0.3, 0.5, 7, 40, 2, 3, 3.5, 3, 0.6, 1.5, 60, 5, 2000, 0.035)
"""As in cpu/cost.py, and fitted on Zen 5 to that estimate's scale."""


@dataclass(frozen=True)
class InPlace:
    gemm: Gemm
    packing: Product
    """As cpu/gemm.cl would take it."""
    transposed: bool
    core: Core
    target: Target

    @property
    def applies(self) -> bool:
        gemm = self.gemm
        return not gemm.gathers and gemm.dtype == accumulator(gemm.dtype) and self.most_rows > 0

    @cached_property
    def product(self) -> Product:
        """With the image's rows in the filter's order."""
        product, left = self.packing, self.packing.left
        if not self.transposed:
            product = replace(product, rows=terms_of(self.gemm, self._channels_first))
        pitch = product.depth.digits[0].strides[left.view] * self.gemm.dtype.itemsize
        is_long = product.rows.run(left.view) >= self.core.tile_columns
        if is_long and 2 * pitch * _PANEL_VECTORS // self.core.tile_vectors > _LOOKAHEAD_BYTES:
            return replace(product, left=replace(left, prefetched=False))  # the tiles' own will do
        return product

    @property
    def copies(self) -> bool:
        columns, right = self.product.columns, self.product.right
        return columns.run(right.view) == columns.count and not (
            self.transposed and self.gemm.padded
        )

    @property
    def _channels_first(self) -> bool:
        return self.gemm.filter.channel == 1

    @property
    def by_tap(self) -> bool:
        gemm = self.gemm
        return not self.transposed and gemm.padded and gemm.channels >= _LEAST_TAP_CHANNELS

    @property
    def row_step(self) -> int:
        return math.prod(self.gemm.taps) if self.by_tap and not self._channels_first else 1

    @property
    def most_depth(self) -> int:
        return self.core.max_lanes // 2

    @property
    def layout(self) -> dict[str, int]:
        """Of the local memory, in the fields of the kernel's `Product`."""
        core, strip_stride = self.core, self.most_depth + 2
        line_stride, scratch_at = (
            self.most_depth // core.width + 2,
            core.tile_vectors * strip_stride,
        )
        return {
            "strip_stride": strip_stride,
            "line_stride": line_stride,
            "scratch_at": scratch_at,
            "sums_at": scratch_at + core.width * line_stride,
        }

    @property
    def most_rows(self) -> int:
        """Each has sums and totals."""
        core = self.core
        free = core.local_vectors - self.layout["sums_at"]
        return min(free // (2 * core.tile_vectors), core.max_lanes)

    def accepts(self, config: CpuConfig) -> bool:
        return (
            not (config.groups or config.panels)
            and 0 < config.rows <= self.most_rows
            and 0 < config.columns <= self.core.tile_columns
            and 0 < config.depth <= self.most_depth
        )

    def usual(self, splits: int) -> CpuConfig:
        gemm, product, core = self.gemm, self.product, self.core
        cores, total = self.target.device.compute_units, product.rows.count
        columns = even_part(product.columns.count, core.tile_columns, core.width)
        others = gemm.groups * splits * ceil_div(product.columns.count, columns)
        blocks = ceil_div(total, self.most_rows)
        if others * blocks < 8 * cores:
            counts = range(blocks, blocks + 1 + ceil_div(cores, others))
            blocks = min(counts, key=lambda n: ceil_div(others * n, cores) * (total / n + 24))
        return CpuConfig(
            splits=splits,
            rows=min(round_up(ceil_div(total, blocks), core.width), self.most_rows),
            columns=columns,
            depth=min(_PANEL_VECTORS * core.width // columns // 32 * 32, self.most_depth),
            transposed=self.transposed,
            in_place=True,
        )

    def count_steps(self, config: CpuConfig) -> Steps:
        """For all groups and split parts."""
        gemm, product, core = self.gemm, self.product, self.core
        rows, columns, depth = product.rows.count, product.columns.count, product.depth.count
        row_blocks, panels = ceil_div(rows, config.rows), ceil_div(columns, config.columns)
        vectors = covering_units(columns, config.columns, core.width)
        height = TILE_ROWS if config.columns > core.tile_columns - core.width else _TALL_ROWS
        run = min(rows, config.rows)
        if self.by_tap:
            run = min(ceil_div(run, self.row_step), gemm.channels)
        tiles = rows / run * ceil_div(run, height)
        filled = rows / run * (run // height * height + _rest_rows(run % height, height))
        padding = product.padding_share * (not self.transposed)
        steps = depth * (1 - padding * self.by_tap)
        edge_steps = depth * min(4 * padding, 1) * (not self.by_tap)
        lists = rows / run if padding else 0
        packed = row_blocks * vectors * depth
        slices = config.splits * ceil_div(ceil_div(depth, config.splits), config.depth)
        counts = Steps(
            multiply_adds=steps * filled * vectors,
            tile_steps=steps * tiles * panels,
            edge_steps=edge_steps * tiles * panels,
            tiles=slices * tiles * panels,
            listed_positions=depth * panels * (row_blocks + lists),
            copied_vectors=packed * self.copies,
            loads=packed * product.right.loads * (not self.copies),
            clipped_loads=packed * product.right.loads * (self.transposed and gemm.padded),
            transposed_vectors=packed * product.right.along_depth * core.width / 8,
            streamed_vectors=panels * depth * min(rows, gemm.channels) / core.width,
            shared_positions=depth * groups_share_lines(gemm),
            stored_vectors=config.splits * rows * vectors * (1 if self._stores_vectors else 8),
            items=config.splits * row_blocks * panels,
            memory_bytes=gemm.traffic_bytes / gemm.groups,
        )
        return Steps(*(gemm.groups * count for count in counts))

    @property
    def _stores_vectors(self) -> bool:
        product = self.product
        return max(product.rows.run(FILTER), product.columns.run(FILTER)) >= self.core.width

    def time_s(self, config: CpuConfig) -> float:
        steps, target = self.count_steps(config), self.target
        cycles = sum(count * cost for count, cost in zip(steps, CYCLES, strict=True))
        share = ceil_div(int(steps.items), target.device.compute_units) / steps.items
        return max(cycles * share / target.clock_hz, self.gemm.traffic_bytes / target.bandwidth / 2)


def _rest_rows(rest: int, height: int) -> int:
    return height if rest > _FEW_ROWS else _FEW_ROWS if rest else 0
