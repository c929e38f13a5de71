"""Shares a depthwise kernel's tiles out among work-groups, and estimates its time."""

from typing import NamedTuple

from graphconv.kernels.common.divisor import ceil_div, round_up
from graphconv.kernels.common.strided import memory_time_s
from graphconv.kernels.common.target import Target
from graphconv.kernels.direct.gpu.tiling import HEAVY_TAPS, Tiling

_SECTOR_BYTES = 32
_GROUPS_PER_UNIT = 6
"""Before a work-item takes several tiles."""


class Shares(NamedTuple):
    """Packets and workers in a work-group, tiles for each worker, and counts of work-groups."""

    block: int
    workers: int
    steps: int
    blocks: int
    chunks: int


def resident_spread(tiling: Tiling) -> int:
    """The work-groups of a weight gradient that fit a compute unit's registers together."""
    if not tiling.channels_last:
        return 8
    if tiling.rolls:
        return 2
    is_narrow = tiling.job.dtype.itemsize <= 2
    if is_narrow:
        return 4 if tiling.taps < 16 and tiling.sweeps[2].down == 1 else 3
    return 4 if tiling.taps == HEAVY_TAPS else 3


def shares_of(tiling: Tiling, target: Target, spread: int) -> Shares:
    """A weight gradient is split until each compute unit has `spread` work-groups. 0 never is."""
    job, group, units = tiling.job, tiling.group, target.device.compute_units
    packets, is_heavy = tiling.channels // tiling.width, tiling.taps >= HEAVY_TAPS
    most = min(packets, group, tiling.most_channels // tiling.width)
    if job.correlates and not spread:  # only the channels can keep the device busy
        sector = _SECTOR_BYTES // (tiling.width * job.dtype.itemsize) if tiling.channels_last else 1
        most = min(most, max(ceil_div(packets * tiling.tap_blocks, units), sector))
    if tiling.channels_last:
        most = min(most, 16 if is_heavy and tiling.width > 1 else 32)
        block = max(range(1, most + 1), key=lambda block: _merit(tiling, block))
    else:
        block = min(max(group * job.batch // tiling.tiles, 1), most)
    workers = group // block
    blocks, turns = ceil_div(packets, block), ceil_div(tiling.tiles, workers)
    if job.correlates:
        steps = ceil_div(turns, max(spread * units // (blocks * tiling.tap_blocks), 1))
    elif tiling.rolls or tiling.looped:
        steps = 1
    else:
        # Few steps even out the last wave, and many pay for the weights.
        is_short = is_heavy or (not tiling.channels_last and tiling.sweeps[2].length < 8)
        steps = min(max(blocks * turns // (_GROUPS_PER_UNIT * units), 1), 4 if is_short else 2)
    return Shares(block, workers, steps, blocks, ceil_div(turns, steps))


def _merit(tiling: Tiling, block: int) -> float:
    """The fewest idle work-items, with accesses of whole sectors and, if it can be, long ones."""
    packets, size = (
        tiling.channels // tiling.width,
        block * tiling.width * tiling.job.dtype.itemsize,
    )
    busy = 1 / (ceil_div(packets, block) * ceil_div(tiling.tiles, tiling.group // block))
    if block == packets:
        return busy
    loss = (0.04 if tiling.taps >= HEAVY_TAPS else 0.22) * _SECTOR_BYTES / size
    return busy * size / round_up(size, _SECTOR_BYTES) / (1 + loss)


def estimate_s(tiling: Tiling, shares: Shares, target: Target) -> float:
    """The traffic, and the instructions of the busiest compute unit. Fitted on an H100."""
    job, (_, y, x), units = tiling.job, tiling.sweeps, target.device.compute_units
    rows, cells = 1 if tiling.rolls else y.length, tiling.source_width * (tiling.source_pack or 1)
    sums = rows * x.length * tiling.width
    fetches = (1 if tiling.rolls else y.span()) * x.span(tiling.source_pack)
    block = sums * tiling.taps / (y.up * x.up) + fetches * (4 + 1.25 * cells)
    stores = sums * (1 + 4 / (tiling.width * (tiling.grid_pack or 1)))
    if tiling.rolls:
        skipped = max(y.axis.padding, 0) if y.tiles == 1 and not job.correlates else 0
        tile = (y.length + max(y.taps - 1 - skipped, 0)) * (block + stores + 20)
    elif job.correlates:
        tile = block + stores + 120
    else:
        apart = 8 if tiling.channels_last else 2
        block += 60 + tiling.taps * (1.5 if tiling.staged else apart * tiling.width)
        tile = tiling.tap_blocks * job.channels * block + stores + 200
    instructions = shares.steps * tile + 40 * tiling.taps * tiling.width * job.correlates
    groups = shares.blocks * shares.chunks * (tiling.tap_blocks if job.correlates else 1)
    lanes = target.flops / (2 * units * target.clock_hz)
    turns = ceil_div(groups, units) * tiling.group / lanes
    # A strip leaves room for few work-groups. A tile's code runs once, so its fetch adds a wait.
    cycles = instructions * (1.85 * turns if tiling.rolls else 2 + 1.45 * turns)
    return max(memory_time_s(job.traffic_bytes, target), 1e-6 + cycles / target.clock_hz)
