"""When multiply.cl applies, how it shares its work out, and how long it takes."""

import math
from dataclasses import dataclass

from graphconv.kernels.common.divisor import ceil_div, round_up
from graphconv.kernels.common.dtypes import accumulator
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.cpu.blocks import Core, CpuConfig, even_part, layout_of
from graphconv.kernels.gemm.cpu.dot import DotProduct
from graphconv.kernels.gemm.cpu.product import TILE_ROWS, Product, groups_share_lines
from graphconv.kernels.gemm.spec import Gemm

_DEPTH = 256
_ROWS = 96
_LEAST_ROWS = 54
"""With fewer, the next slice of a panel is not prefetched in time."""
_SLICE_VECTORS = 2048
"""Of the panels that a tile goes through: an eighth of the usual L2 cache."""
_ITEMS_PER_CORE = 8
_LEAST_ITEM_STEPS = 20_000
"""Multiply-adds of vectors, to pay for its tables."""
# Cycles, as in cpu/cost.py.
_MULTIPLY_ADD, _TILE, _RUN, _SLICE, _ITEM = 0.365, 27, 14, 300, 500
_LEAST_VECTORS = 1.4
"""A tile of one vector has too few sums to keep the pipes full."""
_PACKED_VECTOR, _MEMORY_BYTE = 14, 0.044


@dataclass(frozen=True)
class Panels:
    gemm: Gemm
    """In words, with `dot`."""
    product: Product
    core: Core
    target: Target
    dot: DotProduct | None

    @property
    def applies(self) -> bool:
        gemm = self.gemm
        return (
            gemm.gathers
            and gemm.grid.channel == 1
            and gemm.features >= self.core.width
            and gemm.dtype == accumulator(gemm.dtype)
            and not groups_share_lines(gemm)
        )

    @property
    def vectors(self) -> int:
        return ceil_div(self.gemm.features, self.core.width)

    @property
    def count(self) -> int:
        """In one group."""
        return ceil_div(self.gemm.features, self.core.tile_columns)

    @property
    def run(self) -> int:
        """Terms that are neighbours in one cell of the image."""
        return self.gemm.channels if self.gemm.image.channel == 1 else 1

    def slices(self, config: CpuConfig) -> int:
        return max(ceil_div(self.product.depth.count, config.depth), 1)

    def accepts(self, config: CpuConfig) -> bool:
        core, sizes = self.core, (config.rows, config.columns, config.depth)
        if (
            config.splits > 1
            or config.atomic
            or config.groups
            or config.columns % core.tile_columns
        ):
            return False
        if not all(0 < size <= core.max_lanes for size in sizes):
            return False
        slices = self.slices(config)
        tiles = (ceil_div(config.rows, TILE_ROWS) + 1) * config.columns // core.tile_columns
        kept = 1 if slices == 1 else 2 * tiles
        packing = layout_of(self.product, core, core.tile_columns, config.depth, 1)
        return (
            max((1 + kept) * TILE_ROWS * core.tile_vectors, packing.sums_at) <= core.local_vectors
        )

    def usual(self) -> CpuConfig:
        return self._fitted(_ROWS, _DEPTH, _SLICE_VECTORS)

    def configs(self) -> list[CpuConfig]:
        larger = ((_DEPTH // 2, _SLICE_VECTORS), (_DEPTH, 2 * _SLICE_VECTORS))
        configs = (self.usual(), *(self._fitted(2 * _ROWS, *sizes) for sizes in larger))
        return list(filter(self.accepts, configs))

    def _fitted(self, rows: int, depth: int, slice_vectors: int) -> CpuConfig:
        """The depth does not follow the batch, so that all batches share one packed filter."""
        gemm, core, cores = self.gemm, self.core, self.target.device.compute_units
        terms, total = max(self.product.depth.count, 1), max(self.product.rows.count, 1)
        depth = even_part(terms, min(depth, core.max_lanes), core.width)
        panels = min(slice_vectors // depth * core.width, core.max_lanes) // core.tile_columns
        worthwhile_rows = ceil_div(_LEAST_ITEM_STEPS, terms * self.vectors)
        rows = min(max(rows, worthwhile_rows), core.max_lanes - TILE_ROWS)
        wanted = min(gemm.groups * total // worthwhile_rows, _ITEMS_PER_CORE * cores)
        while True:
            rows, panels = even_part(total, rows, TILE_ROWS), even_part(self.count, panels, 1)
            config = CpuConfig(
                rows=rows, columns=panels * core.tile_columns, depth=depth, panels=True
            )
            items = self._items(config)
            runs_well = self.accepts(config) and items >= 0.9 * round_up(items, cores)
            if runs_well and (items >= wanted or (panels == 1 and rows <= _LEAST_ROWS)):
                return config
            if panels > 1:
                panels -= 1
            elif rows > TILE_ROWS:
                rows -= TILE_ROWS
            else:
                return config

    def _items(self, config: CpuConfig) -> int:
        """In one phase."""
        gemm, rows = self.gemm, max(self.product.rows.count, 1)
        return gemm.groups * ceil_div(rows, config.rows) * ceil_div(gemm.features, config.columns)

    @property
    def packing_s(self) -> float:
        gemm, target = self.gemm, self.target
        if gemm.constant_filter:
            return 0.0
        vectors = gemm.groups * self.vectors * sum(self._depths)
        cycles = vectors * _PACKED_VECTOR * self.product.right.loads / target.device.compute_units
        return target.launch_s + cycles / target.clock_hz

    @property
    def _depths(self) -> list[int]:
        return [self.gemm.channels * math.prod(phase.taps) for phase in self.gemm.phases]

    def time_s(self, config: CpuConfig) -> float:
        gemm, product, target = self.gemm, self.product, self.target
        rows, terms = round_up(max(product.rows.count, 1), 2), sum(self._depths)
        slices = sum(max(ceil_div(depth, config.depth), 1) for depth in self._depths)
        tiles = gemm.groups * ceil_div(rows, TILE_ROWS) * self.count
        steps = gemm.groups * rows * terms * max(self.vectors, _LEAST_VECTORS)
        crossing = min(4 * product.padding_share, 1)
        items = self._items(config)
        cycles = (
            steps * _MULTIPLY_ADD * (1 - 0.8 * product.padding_share * product.skips_padding)
            + tiles * (slices * _TILE + crossing * terms / self.run * _RUN)
            + items * (slices * _SLICE + len(gemm.phases) * _ITEM)
            + gemm.traffic_bytes * _MEMORY_BYTE
        )
        share = ceil_div(items, target.device.compute_units) / items
        return max(cycles * share / target.clock_hz, gemm.traffic_bytes / target.bandwidth / 2)
