"""Which depthwise convolutions the tensor cores take, and in which strips."""

import math
from typing import NamedTuple

from graphconv.kernels.common.divisor import ceil_div, round_up
from graphconv.kernels.common.strided import aligned, is_wide
from graphconv.kernels.common.target import Target
from graphconv.kernels.direct.hopper.strips import Strips
from graphconv.kernels.direct.spec import Axis, Direct
from graphconv.kernels.gemm.backends import TENSOR_CORE_CHANNELS, has_tensor_cores
from graphconv.kernels.gemm.gpu.search import HOPPER


class _Costs(NamedTuple):
    """In microseconds, for a wave of resident work-groups and for each of them."""

    resident: int
    wave_start: float
    wave_turn: float
    own_start: float
    own_turn: float
    traffic: float
    """Times what the bytes would take at full bandwidth."""
    most_rows: int


_COSTS = {
    (False, 5, 1, 1): _Costs(3, 1.3, 0.33, 0.45, 0.01, 1.17, 64),
    (False, 7, 1, 1): _Costs(2, 1.9, 0.40, 0.61, 0.00, 1.59, 64),
    (False, 5, 1, 2): _Costs(4, 1.6, 0.24, 0.23, 0.17, 1.05, 10),
    (False, 5, 2, 1): _Costs(4, 0.4, 0.55, 0.22, 0.00, 0.80, 14),
    (True, 5, 1, 1): _Costs(4, 0.1, 0.15, 0.39, 0.10, 0.96, 64),
    (True, 7, 1, 1): _Costs(3, 0.0, 0.25, 1.47, 0.12, 2.13, 64),
    (True, 5, 1, 2): _Costs(4, 0.4, 0.30, 0.00, 0.20, 1.04, 64),
}
"""By form, taps, up and down, and fitted on an H200. Smaller filters are faster without tensor
cores. A strided gather's are a fifth lower than measured, as are the estimates of its rivals."""
_STEPS = (1, 2, 3, 4, 8)
"""With 64 rows, the last makes sums of 16,384 terms. Tensor cores truncate as they add."""


def _form(job: Direct) -> tuple[bool, int, int, int]:
    x = job.axes[2]
    return job.correlates, x.taps, x.up, x.down


def estimate_s(strips: Strips, target: Target) -> float:
    job, costs = strips.job, _COSTS[_form(strips.job)]
    groups = ceil_div(strips.blocks * strips.chunks, target.device.compute_units)
    turns = strips.turns - strips.first_turn * (not job.correlates)
    busy_us = ceil_div(groups, costs.resident) * (costs.wave_start + turns * costs.wave_turn)
    busy_us += groups * (costs.own_start + turns * costs.own_turn)
    traffic_s = costs.traffic * job.traffic_bytes / target.bandwidth
    parts_s = 8 * strips.chunks * job.weights * job.correlates / target.bandwidth
    return 2e-6 + parts_s + math.hypot(1e-6 * busy_us * strips.steps, traffic_s)


def best_strips(job: Direct, target: Target) -> Strips:
    y = job.axes[1]
    fewest = ceil_div(y.positions, _COSTS[_form(job)].most_rows)
    lengths = {round_up(ceil_div(y.positions, fewest * cuts), y.up) for cuts in (1, 2, 3, 4, 8)}
    steps = _STEPS if job.correlates else (1,)
    choices = (Strips(job, rows, count) for rows in sorted(lengths) for count in steps)
    return min(choices, key=lambda strips: estimate_s(strips, target))


def suits_strips(job: Direct, target: Target) -> bool:
    device, (deep, y, x), views = target.device, job.axes, (job.source, job.grid)
    if device.is_gpu and device.compute_capability != HOPPER:
        return False
    starts = [job.groups, y.source, y.grid, x.source, x.grid]
    starts += [start for view in views for start in (view.offset, view.outer)]
    reach = max(job.source.tensor.size, job.grid.tensor.size, *(_reach(a) for a in (y, x)))
    return (
        has_tensor_cores(job.dtype, target)
        and "mma" not in target.excluded
        and job.grid.tensor.dtype == job.dtype
        and job.channels == job.features == job.source.group == job.grid.group == 1
        and aligned(TENSOR_CORE_CHANNELS, *starts)
        and deep == Axis()
        and (y.taps, y.up, y.down, y.dilation) == (x.taps, x.up, x.down, 1)
        and x.dilation == 1
        and _form(job) in _COSTS
        and not is_wide(max(reach, job.batch * _reach(y) * _reach(x)), target)
    )


def _reach(axis: Axis) -> int:
    """At least the cells or positions of a padded axis."""
    return max(axis.size, axis.positions * axis.down) + abs(axis.padding) + axis.taps
