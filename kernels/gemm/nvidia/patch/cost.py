"""The time of the kernels on patches."""

from graphconv.kernels.common.divisor import ceil_div
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.gpu import search
from graphconv.kernels.gemm.nvidia.patch.sizes import PatchConfig, Sizes, lanes, team_count
from graphconv.kernels.gemm.spec import Gemm


def estimate_s(gemm: Gemm, target: Target, config: PatchConfig, sizes: Sizes) -> float:
    tiles = ceil_div(sizes.tiles, team_count(gemm, target, config, sizes))
    blocks, columns = sizes.patch.block_count, config.columns
    multiply = blocks * sizes.terms / 2 / sizes.row_tiles * max(16 + columns / 4, columns / 2)
    slots = sizes.patch.cell_count * sizes.image_planes + 64 * blocks * sizes.grid_planes
    load = slots * (1.0 if lanes(gemm).image else 0.5)
    store = blocks * config.groups * len(gemm.phases) * (100 + 4 * columns) * gemm.gathers
    busy = tiles * (200 + search.overlapped(multiply, load + store, 1.5))
    alone = ceil_div(tiles, config.workers) * (
        2000 / config.stages + 1.5 * multiply + 2 * load + 2 * store
    )
    rounds = ceil_div(
        sizes.shares * team_count(gemm, target, config, sizes), target.device.compute_units
    )
    clocks = rounds * (search.overlapped(busy, alone, 3) + sizes.filter_slots / 2)
    memory_s = search.traffic_s(gemm, target, config.splits)
    return 4e-6 + search.overlapped(clocks / target.clock_hz, memory_s, 3)
