"""The time of the kernels on patches. The weights are fitted to 1,240 timings on an H200."""

from typing import NamedTuple

from graphconv.kernels.common.divisor import ceil_div
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.gpu import search
from graphconv.kernels.gemm.nvidia.patch.layout import BLOCK
from graphconv.kernels.gemm.nvidia.patch.sizes import (
    LINE_CHANNELS,
    PatchConfig,
    Sizes,
    grid_has_slots,
    lanes,
    team_count,
)
from graphconv.kernels.gemm.spec import Gemm


class _Clocks(NamedTuple):
    busy: float
    """That a tile takes of its compute unit."""
    alone: float
    """That a worker takes for a tile, if no other is in its way."""
    fixed: float
    """Of a work-group, apart from its tiles."""


def estimate_s(gemm: Gemm, target: Target, config: PatchConfig, sizes: Sizes) -> float:
    teams = team_count(gemm, target, config, sizes)
    tiles = ceil_div(sizes.tiles, teams)
    rounds_s = ceil_div(sizes.shares * teams, target.device.compute_units) / target.clock_hz
    busy, alone, fixed = (_gather_clocks if gemm.gathers else _correlate_clocks)(
        gemm, config, sizes
    )
    clocks = search.overlapped(tiles * busy, ceil_div(tiles, config.workers) * alone, 1.5)
    memory_s = search.traffic_s(gemm, target, config.splits) * (1.06 if gemm.gathers else 1.19)
    time_s = rounds_s * fixed + search.overlapped(rounds_s * clocks, memory_s, 3)
    return time_s + 0.3 * memory_s * _shares_lines(gemm, config)


def _gather_clocks(gemm: Gemm, config: PatchConfig, sizes: Sizes) -> _Clocks:
    multiply = 1.12 * _multiply_clocks(config, sizes)
    load = _image_slots(sizes) * (0.72 if lanes(gemm).image else 0.34)
    passes = sizes.patch.block_count * config.groups * len(gemm.phases)
    store = 1.9 if grid_has_slots(gemm) else 6.7 if gemm.grid.channel == 1 else 26
    moves = load + passes * (107 + config.columns * store)
    wait = 1190 if config.stages > 1 else 1350
    alone = wait + 0.27 * multiply + 2.06 * moves
    return _Clocks(260 + multiply + moves, alone, 4400 + 1.3 * sizes.filter_slots)


def _correlate_clocks(gemm: Gemm, config: PatchConfig, sizes: Sizes) -> _Clocks:
    multiply = 1.46 * _multiply_clocks(config, sizes)
    load = _image_slots(sizes) * (1.34 if lanes(gemm).image else 0.54)
    grid_slots = BLOCK * sizes.patch.block_count * sizes.grid_planes
    load += grid_slots * (4.1 if lanes(gemm).other else 0.15)
    wait = 1050 if config.stages > 1 else 1850
    return _Clocks(
        420 * config.warp_groups + search.overlapped(multiply, load, 2),
        wait + (2.2 * multiply + 1.85 * load) / config.warp_groups,
        10400 + 1.05 * sizes.terms / sizes.row_tiles * config.columns,
    )


def _multiply_clocks(config: PatchConfig, sizes: Sizes) -> float:
    """With few columns, reading the rows takes longer than multiplying them."""
    slices = sizes.patch.block_count * sizes.terms / 2 / sizes.row_tiles
    return slices * max(16 + config.columns / 4, config.columns / 2)


def _image_slots(sizes: Sizes) -> int:
    return sizes.patch.cell_count * sizes.image_planes


def _shares_lines(gemm: Gemm, config: PatchConfig) -> bool:
    """Whether several work-groups each read a part of the same cache lines."""
    is_partial = config.groups * gemm.channels % LINE_CHANNELS > 0
    return gemm.groups > config.groups and gemm.image.channel == 1 and is_partial
