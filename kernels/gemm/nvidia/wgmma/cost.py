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
    steps, cells, units = found.steps, config.rows * config.columns, target.device.compute_units
    mean_steps = math.ceil(sum(steps) / len(steps) / config.splits)
    share = sizes.tile_count(gemm, config) / units
    rounds = math.ceil(share)
    sharing = min(rounds, config.resident)
    step = _step_clocks(gemm, found, config, memory.stages, share)
    store = cells * _stored_bytes(gemm, found, config, buffered=memory.buffered) / 23 + 310
    # Power limits the clock, so idle multiprocessors speed up the others.
    busy_rounds = rounds * (share / rounds) ** 0.2
    multiplying = max(busy_rounds * mean_steps, max(steps) / config.splits) * step
    # Where work-groups share a multiprocessor, one stores while another multiplies.
    overlap = 1 + (0.075 * (rounds > sharing) + 0.055) * (sharing > 1)
    clocks = overlapped(multiplying, busy_rounds * store, overlap)

    primed = min(share, config.resident) * sizes.primed_steps(gemm, config)
    engine_steps = units * max(share * mean_steps - primed, 0)
    clocks = overlapped(clocks, 0.025 * engine_steps * _filled_lines(gemm, found, config), 2.73)
    memory_s = 0.95 * gemm.traffic_bytes / target.bandwidth  # a split's parts stay in the cache
    ends = 2900 + 0.022 * config.stage_bytes
    if config.leaves_parts:  # the last stores overlap nothing
        ends += 0.012 * cells * sharing
    if config.merges_parts:
        ends += 3400 + 0.082 * config.splits * cells
    return ends / target.clock_hz + overlapped(clocks / target.clock_hz, memory_s, 4)


def _step_clocks(gemm: Gemm, found: Facts, config: WgmmaConfig, stages: int, share: float) -> float:
    """`share` is the mean number of tiles for each multiprocessor."""
    sharing = min(math.ceil(share), config.resident)
    # With few columns, reading the rows takes longer than multiplying them.
    slice_clocks = max(0.6 * config.columns, 11.6 + 0.46 * config.columns)
    multiply = config.rows // BLOCK * found.slices * slice_clocks * (1 + 0.068 * (sharing - 1))
    # All multiprocessors read one cache, and in a CORRELATE fewer of them want the same lines.
    copy = _copy_clocks(found, config) * (1 + 2.74 * min(share, 1)) * (1 if gemm.gathers else 1.3)
    step = overlapped(overlapped(multiply, copy, 3.58), (650 / stages + 100) / sharing, 2.41)
    is_alone = config.consumers == sharing == 1  # then nothing fills the gaps between its steps
    return step * (1 + is_alone * (0.02 if gemm.gathers else 0.27))


def _copy_clocks(found: Facts, config: WgmmaConfig) -> float:
    if not found.suits_engine:
        return 170 + 0.89 * (config.rows + config.columns)
    lines = min(config.rows, found.present_rows), min(config.columns, found.columns)
    return sum(
        count * (0.46 + 0.29 * flaws.straddles_lines + 0.63 * flaws.straddles_sectors)
        for count, flaws in zip(lines, found.flaws, strict=True)
    )


def _filled_lines(gemm: Gemm, found: Facts, config: WgmmaConfig) -> float:
    """Of a step, in which the engine puts zeros. The whole device does only so many in a clock."""
    if not found.suits_engine:
        return 0
    row_tiles, column_tiles = sizes.tile_grid(gemm, config)
    rows, columns = found.rows * BLOCK / row_tiles, found.columns / column_tiles
    ragged_rows = rows * found.flaws[0].ragged_share
    ragged_columns = columns * found.flaws[1].ragged_share
    if not gemm.gathers:
        absent = config.rows - rows + config.columns - columns
        return ragged_rows + ragged_columns + 5.23 * found.padding_share * columns + 2.66 * absent
    absent = (config.columns - columns) * (column_tiles > 1)
    # Every work-group asks for the same lines of the filter, and the fewer they are, the worse.
    ragged_columns *= 1 + 11.1 / (1 + gemm.features * gemm.term_count / 41000)
    return ragged_rows + ragged_columns + 2.41 * found.padding_share * rows + 1.64 * absent


def _stored_bytes(gemm: Gemm, found: Facts, config: WgmmaConfig, *, buffered: bool) -> float:
    """What storing a cell costs, as bytes of a contiguous store."""
    itemsize = 4 if config.leaves_parts else gemm.result.tensor.dtype.itemsize
    if buffered:
        return 2.47
    if found.result_vector > 1:
        return 6 if found.wants_buffer and itemsize == 2 else itemsize
    if gemm.dtype.itemsize == 2:
        return 12
    # A warp stores eight rows at a time, and it is slow to fill only part of a sector.
    run = tensor_map.box_shape(gemm)[-2] if gemm.grid.axes[-1] == 1 else 1
    return 9.51 if run >= 8 else 36 if run > 1 else 64
