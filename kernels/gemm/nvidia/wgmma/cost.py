"""The time of gemm.cl. The constants, in clocks, are fitted to timings of every tile on an H200."""

import math

from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.gpu.search import overlapped
from graphconv.kernels.gemm.nvidia.wgmma import sizes, tensor_map
from graphconv.kernels.gemm.nvidia.wgmma.sizes import Facts, WgmmaConfig
from graphconv.kernels.gemm.nvidia.wgmma.tensor_map import BLOCK
from graphconv.kernels.gemm.spec import Gemm


def estimate_s(gemm: Gemm, target: Target, config: WgmmaConfig) -> float:
    found, memory = sizes.facts(gemm), sizes.memory_of(gemm, target, config)
    steps, cells = found.steps, config.rows * config.columns
    mean_steps = math.ceil(sum(steps) / len(steps) / config.splits)
    share = sizes.tile_count(gemm, config) / target.device.compute_units
    rounds = math.ceil(share)
    sharing = min(rounds, config.resident)
    multiply = _multiply_clocks(found, config) * (1 + 0.28 * (sharing - 1))
    copy = _copy_clocks(gemm, found, config) * (1 + 1.41 * min(share, 1))  # all share one cache
    latency = (410 / memory.stages + 160) / sharing
    step = overlapped(overlapped(multiply, copy, 6.76), latency, 5.54)
    store = cells * _stored_bytes(gemm, found, config, buffered=memory.buffered) / 20.3 + 590
    # Power limits the clock, so idle multiprocessors speed up the others.
    busy_rounds = rounds * (share / rounds) ** 0.32
    multiplying = max(busy_rounds * mean_steps, max(steps) / config.splits) * step
    # Where work-groups share a multiprocessor, one stores while another multiplies.
    overlap = 1 + (0.4 * (rounds > sharing) + 0.11) * (sharing > 1)
    clocks = overlapped(multiplying, busy_rounds * store, overlap)
    memory_s = 0.9 * gemm.traffic_bytes / target.bandwidth  # a split's parts stay in the cache
    ends = 3500 + 0.042 * config.stage_bytes
    if config.merges_parts:
        ends += 3200 + 0.07 * config.splits * cells
    return ends / target.clock_hz + overlapped(clocks / target.clock_hz, memory_s, 3.96)


def _multiply_clocks(found: Facts, config: WgmmaConfig) -> float:
    """Of a step. With few columns, reading the rows takes longer than multiplying them."""
    slices = config.rows // BLOCK * found.slices
    return slices * max(0.62 * config.columns, 18 + 0.43 * config.columns)


def _copy_clocks(gemm: Gemm, found: Facts, config: WgmmaConfig) -> float:
    """Of a step. Ragged, misaligned and absent lines take the copy engine much longer."""
    if not found.suits_engine:
        return 170 + 1.55 * (config.rows + config.columns)
    rows, columns = (_line_clocks(each.flaws) for each in tensor_map.operand_maps(gemm, BLOCK))
    row_tiles, column_tiles = sizes.tile_grid(gemm, config)
    absent_rows = config.rows - found.present_rows / row_tiles
    absent_columns = config.columns - found.columns / column_tiles
    absent = 0.9 * absent_rows + 1.1 * absent_columns
    return config.rows * rows + config.columns * columns + absent


def _line_clocks(flaws: tensor_map.Flaws) -> float:
    return (
        1 + 0.95 * flaws.ragged_share + 0.22 * flaws.straddles_lines + 0.9 * flaws.straddles_sectors
    )


def _stored_bytes(gemm: Gemm, found: Facts, config: WgmmaConfig, *, buffered: bool) -> float:
    """What storing a cell costs, as bytes of a contiguous store."""
    itemsize = 4 if config.leaves_parts else gemm.result.tensor.dtype.itemsize
    if buffered:
        return 2.59
    if found.result_vector > 1:
        return 6 if found.wants_buffer and itemsize == 2 else itemsize
    if gemm.dtype.itemsize == 2:
        return 14.9
    # A warp stores eight rows at a time, and it is slow to fill only part of a sector.
    run = tensor_map.box_shape(gemm)[-2] if gemm.grid.axes[-1] == 1 else 1
    return 7.85 if run >= 8 else 36 if run > 1 else 64
