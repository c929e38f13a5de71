"""The CPU kernel's time, counted in cycles of a core with two vector FMA pipes."""

import math

from graphconv.kernels.divisor import ceil_div, round_up
from graphconv.kernels.dtypes import INT8
from graphconv.kernels.gemm.cpu_blocks import TILE_ROWS, Core, CpuConfig
from graphconv.kernels.gemm.cpu_product import Product
from graphconv.kernels.gemm.spec import Gemm
from graphconv.kernels.target import Target


def estimate_s(
    gemm: Gemm, product: Product, core: Core, target: Target, config: CpuConfig
) -> float:
    row_blocks = ceil_div(product.rows.count, config.rows)
    column_blocks = ceil_div(product.columns.count, config.columns)
    rows = round_up(product.rows.count, TILE_ROWS)
    vectors = ceil_div(product.columns.count, core.width)
    depth = sum(math.prod(phase.taps) for phase in gemm.phases) * gemm.channels
    if not gemm.gathers:
        depth = product.depth.count
    multiply = rows * (vectors + vectors % 2 / 3) * depth / 2 * (2 if gemm.dtype == INT8 else 1)
    left = column_blocks * rows * depth / core.width * (1 + 2 * product.left.loads)
    right = (
        row_blocks * vectors * depth * (2 + 2 * product.right.loads + 3 * product.right.along_depth)
    )
    contiguous = product.columns.run(product.result_view) >= core.width
    store = (
        rows * vectors * len(gemm.phases) * config.splits * (4 if contiguous else 3 * core.width)
    )
    items = row_blocks * column_blocks * config.splits * gemm.groups
    cycles = (
        gemm.groups * (multiply + left / (1 + 2 * product.left.in_place) + right + store)
        + 2000 * items
    )
    waves = ceil_div(items, target.device.compute_units)
    return cycles * waves / items / target.clock_hz
