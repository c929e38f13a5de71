"""The CPU kernel's time: how often each of its steps runs, times the cycles that the step takes."""

import math
from typing import NamedTuple

from graphconv.kernels.common.divisor import ceil_div
from graphconv.kernels.common.dtypes import INT8
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.cpu.blocks import Core, CpuConfig, covering_units
from graphconv.kernels.gemm.cpu.product import (
    IMAGE,
    SHARED_POSITIONS,
    TILE_ROWS,
    Product,
    groups_share_lines,
)
from graphconv.kernels.gemm.spec import Gemm


class Steps(NamedTuple):
    multiply_adds: float
    narrow_steps: float
    """Of a tile of one vector, which has too few sums to keep the pipes full."""
    tiles: float
    tile_rows: float
    """Set up for a slice."""
    loads: float
    clipped_loads: float
    transposed_vectors: float
    """In units of eight lanes, since wider vectors take more shuffles on fewer ports."""
    ragged_vectors: float
    scattered_elements: float
    prefetched_vectors: float
    evicted_positions: float
    """Whose cache lines an earlier group read too long ago."""
    page_jumps: float
    """Of a tile that reads its left operand in place, from one term to the next."""
    items: float
    memory_bytes: float


CYCLES = Steps(0.365, 4.5, 27, 80, 4.2, 3, 1.1, 6, 1.7, 0.2, 80, 25, 1200, 0.044)
"""Of the base clock that OpenCL reports. Fitted to timings of varied layers on a Zen 3 core,
except for the page jumps, which were timed on Ice Lake."""
_PAGE_BYTES = 4096


def count_steps(gemm: Gemm, product: Product, core: Core, config: CpuConfig) -> Steps:
    """For all groups, phases and split parts."""
    rows, columns = max(product.rows.count, 1), max(product.columns.count, 1)
    left, right = product.left, product.right
    row_blocks, column_blocks = ceil_div(rows, config.rows), ceil_div(columns, config.columns)
    tile_rows = covering_units(rows, config.rows, TILE_ROWS)
    vectors = covering_units(columns, config.columns, core.width)
    whole_tiles = config.columns % core.tile_columns == 0
    narrow = int(vectors % core.tile_vectors == 1) if whole_tiles else column_blocks
    depths = [gemm.channels * math.prod(phase.taps) for phase in gemm.phases]
    if not gemm.gathers:
        depths = [product.depth.count]
    depth, parts = sum(depths), len(depths) * config.splits
    slices = config.splits * sum(
        max(ceil_div(ceil_div(count, config.splits), config.depth), 1) for count in depths
    )

    skipped = 0.8 * product.padding_share * product.skips_padding
    crossing = min((1 if product.skips_padding else 4) * product.padding_share, 1)
    packed = 1 if not left.in_place else crossing if left.view == IMAGE else 0
    loads = clipped = prefetched = 0.0
    for operand, free, repeats, share in (
        (left, rows, column_blocks, packed),
        (right, columns, row_blocks, 1),
    ):
        moved = repeats * free * depth / core.width
        loads += share * moved * operand.loads
        prefetched += moved * operand.prefetched
        if operand.view == IMAGE and gemm.padded:
            clipped += share * moved * operand.loads * (1 if gemm.image.channel != 1 else crossing)

    run = product.columns.run(product.result_view)
    ragged = 0.0 if run == columns or run % core.width == 0 else min((core.width - 1) / run, 1)
    ragged = 1.0 if config.atomic else max(ragged, (columns % core.width > 0) / vectors)
    block_positions = config.columns if config.transposed else config.rows
    positions = block_positions if gemm.gathers else depth // config.splits
    evicted = positions > 2 * SHARED_POSITIONS and groups_share_lines(gemm)
    stored = rows * vectors * parts
    multiplies = tile_rows * depth * (1 - skipped) * (2 if gemm.dtype == INT8 else 1)
    steps = Steps(
        multiply_adds=multiplies * TILE_ROWS * (vectors - narrow),
        narrow_steps=multiplies * narrow,
        tiles=tile_rows * slices * ceil_div(vectors, core.tile_vectors),
        tile_rows=tile_rows * slices * column_blocks,
        loads=loads,
        clipped_loads=clipped,
        transposed_vectors=row_blocks * vectors * depth * right.along_depth * core.width / 8,
        ragged_vectors=stored * min(2 * ragged + narrow / vectors, 1),
        scattered_elements=rows * columns * parts * ragged,
        prefetched_vectors=prefetched,
        evicted_positions=gemm.position_count * evicted,
        page_jumps=tile_rows * column_blocks * depth * _page_jump_share(gemm, product),
        items=row_blocks * column_blocks * parts,
        memory_bytes=gemm.traffic_bytes / gemm.groups,
    )
    return Steps(*(gemm.groups * count for count in steps))


def _page_jump_share(gemm: Gemm, product: Product) -> float:
    left, terms = product.left, 1
    if left.in_place and (left.prefetched or left.view == IMAGE):
        for digit in product.depth.digits:
            if abs(digit.strides[left.view]) * gemm.dtype.itemsize >= _PAGE_BYTES:
                return 1 / max(terms, 1)
            terms *= digit.count
    return 0


def estimate_s(
    gemm: Gemm, product: Product, core: Core, target: Target, config: CpuConfig
) -> float:
    steps = count_steps(gemm, product, core, config)
    cycles = sum(count * cost for count, cost in zip(steps, CYCLES, strict=True))
    # The phases of a block run one after another on one core, unless there are cores to spare.
    cores, items = target.device.compute_units, int(steps.items)
    blocks = items // len(gemm.phases)
    if blocks >= cores:
        share = ceil_div(blocks, cores) / blocks
    else:
        share = min(1 / blocks, 2 * ceil_div(items, cores) / items)
    return max(cycles * share / target.clock_hz, gemm.traffic_bytes / target.bandwidth / 2)
