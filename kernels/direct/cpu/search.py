"""Estimates a blocking's time, and finds a good one."""

import math

from graphconv.kernels.common.divisor import ceil_div, round_up
from graphconv.kernels.common.dtypes import INT8
from graphconv.kernels.common.target import Target
from graphconv.kernels.direct.cpu.blocking import LINE_BYTES, MOST_UP, Blocking, one_block
from graphconv.kernels.direct.cpu.lanes import (
    CHANNELS,
    FEATURES,
    PACKETS,
    TAPS,
    Lanes,
    Side,
    lane_choices,
    local_vectors,
)
from graphconv.kernels.direct.spec import Direct

CACHE_KIB = 160
"""For one box. The rest of a core's own cache holds what is prefetched."""

_START_S = 30e-6
_OPTIMISM = 0.8
"""The GEMM's estimates, which ours compete with, are that much further below their times."""

# Cycles, fitted on Zen 3.
_PRODUCT, _SUM, _BOX, _GATHERED_WEIGHT = 0.5, 1.5, 600, 7.0
_WHOLE, _TRANSPOSED, _GATHERED, _CLEARED = 2.0, 3.0, 8.0, 1.5
_LINE, _CACHE_LINE, _PIECE = 5.0, 5.0, 20.0


def _product_cycles(lanes: Lanes) -> float:
    is_loaded_anew = lanes.tile.features == lanes.tile.slide == 1
    return _PRODUCT * (2.0 if lanes.job.dtype == INT8 else 1.6 if is_loaded_anew else 1.0)


def _move_cycles(blocking: Blocking, side: Side) -> float:
    """For the instructions, the cache lines, and the start of each run of those."""
    counts, inner = blocking.box_of(side), side.order[-1]
    line, eights = counts[inner], blocking.lanes.width / 8
    if side.lane == 1:
        each = _WHOLE
    elif side.strides[inner] == 1 and line >= 4:
        each = _TRANSPOSED * eights * round_up(line, 4) / line
    else:
        each = _GATHERED * eights
    length, apart = blocking.pieces(side)
    piece = _PIECE + _CACHE_LINE * length * side.itemsize / LINE_BYTES
    return math.prod(counts) * (each + _LINE / line) + piece * math.prod(n for _, n in apart)


def _cycles(blocking: Blocking) -> float:
    """Of the busiest core."""
    lanes, blocks, cores = blocking.lanes, blocking.blocks, blocking.cores
    padded = map(round_up, lanes.extents, lanes.units)
    filled = [n / (b * count) for n, b, count in zip(padded, blocks, blocking.counts, strict=True)]
    filters = blocking.filters * filled[PACKETS] * filled[FEATURES]
    positions = blocking.positions * math.prod(filled[:PACKETS])
    terms = blocking.terms * filled[CHANNELS] * math.prod(filled[TAPS:])
    padding = blocking.grid_at - math.prod(blocking.box_of(lanes.source))
    source = (_move_cycles(blocking, lanes.source) + padding * _CLEARED) * filled[PACKETS] + _BOX
    grid = _move_cycles(blocking, lanes.grid) * math.prod(filled[:CHANNELS]) * filled[FEATURES]
    weights = terms * (6 + filters * (_GATHERED_WEIGHT if lanes.index == PACKETS else 2))
    if lanes.job.correlates:
        sums = filters * terms * (positions * _product_cycles(lanes) + (1 + positions / 25) * _SUM)
        item = 3 * weights + ceil_div(blocking.boxes, blocking.chunks) * (source + grid + sums)
        return ceil_div(blocking.items, cores) * item
    terms /= math.prod(axis.up for axis in lanes.job.axes)
    sums = filters * positions * (terms * _product_cycles(lanes) + (1 + terms // 50) * _SUM)
    boxes, passes = ceil_div(blocking.boxes, cores), blocking.passes
    loads = min(boxes, (blocking.filter_blocks + blocking.chunks) / cores)
    loads = boxes * passes if passes > 1 else loads
    return boxes * (grid + passes * (source + sums)) + loads * weights


def least_time_s(job: Direct, target: Target) -> float:
    """A bound that takes no search."""
    cycles = min(lanes.products * _product_cycles(lanes) for lanes in lane_choices(job, target))
    return _START_S + _OPTIMISM * cycles / (target.device.compute_units * target.clock_hz)


def estimate_s(blocking: Blocking, target: Target) -> float:
    memory_s = blocking.lanes.job.traffic_bytes / target.bandwidth
    return _START_S + max(_OPTIMISM * _cycles(blocking) / target.clock_hz, memory_s)


def _fitted(blocking: Blocking, room: int) -> Blocking | None:
    """Takes the cuts that cost least for the room that they gain, and then those that gain time."""
    cycles = _cycles(blocking)
    while True:
        excess, ranked = blocking.excess(room), []
        for cut in blocking.cuts():
            if excess <= 1 or cut.excess(room) < excess:
                gained = math.log(excess / max(cut.excess(room), min(1, excess / 1.2)))
                lost = math.log((after := _cycles(cut)) / cycles) + 0.002
                ranked.append((lost / gained if excess > 1 else lost, after, cut))
        if not ranked:
            return blocking if excess <= 1 else None
        price, after, cut = min(ranked, key=lambda entry: entry[0])
        if excess <= 1 and price >= 0:
            return blocking
        blocking, cycles = cut, after


def fits(job: Direct, target: Target) -> bool:
    """Whether local memory holds one run of positions with one tap, which huge strides prevent."""
    lanes = lane_choices(job, target)[0]
    least = Blocking(lanes, lanes.units, 1, False)
    room = local_vectors(job, target, CACHE_KIB * 1024)
    return all(axis.up <= MOST_UP for axis in job.axes) and 2 * least.excess(room) <= 1


def best_blocking(job: Direct, target: Target, splits: bool, cache_kib: int) -> Blocking:
    """Of a job that `fits`."""
    room, cores = local_vectors(job, target, cache_kib * 1024), target.device.compute_units
    starts = [one_block(lanes, cores, splits) for lanes in lane_choices(job, target)]
    found = [*filter(None, (_fitted(start, room) for start in starts))]
    least = Blocking(starts[0].lanes, starts[0].lanes.units, cores, splits)
    return min(found, key=_cycles, default=least)
