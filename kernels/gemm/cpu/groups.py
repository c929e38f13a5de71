"""When cpu/groups.cl applies, how it shares its work out, and how long it takes."""

import math
from dataclasses import replace

from graphconv.kernels.common.divisor import ceil_div, round_up
from graphconv.kernels.common.dtypes import accumulator
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.cpu.blocks import Core, CpuConfig
from graphconv.kernels.gemm.spec import Gemm

RUN = 12
SPAN = 32
_CACHED_FILTER_BYTES = 128 * 1024
_ITEMS_PER_CORE = 4
# Cycles, as in cpu/cost.py.
_MULTIPLY_ADD, _COPIED_VECTOR, _GRID_VECTOR, _WINDOW_CELL, _WEIGHT = 0.5, 1.5, 4, 4, 2


def packet_core(gemm: Gemm, core: Core) -> Core:
    """`core` with the widest vectors that divide the features."""
    width = math.gcd(gemm.features, core.width)
    return replace(core, width=width, local_vectors=core.local_vectors * core.width // width)


def _terms(gemm: Gemm) -> int:
    return gemm.channels * max(math.prod(gemm.taps), 1)


def most_groups(gemm: Gemm, core: Core) -> int:
    """That one work-item can take together. Zero where the kernel does not apply."""
    packed = gemm.image.channel == gemm.grid.channel == 1 and gemm.image.group == gemm.channels
    fits = 2 <= gemm.channels <= SPAN and _terms(gemm) <= core.max_lanes
    if not (packed and fits and 0 < gemm.features <= core.max_lanes and gemm.features % 4 == 0):
        return 0
    free = core.local_vectors * core.width - math.prod(gemm.taps) * RUN * SPAN
    return max(free, 0) // ((1 if gemm.gathers else 2) * _terms(gemm) * gemm.features)


def accepts_groups(gemm: Gemm, core: Core, config: CpuConfig) -> bool:
    if config.atomic or config.transposed or not 0 < config.groups <= most_groups(gemm, core):
        return False
    if (config.columns, config.depth) != (gemm.features, RUN):
        return False
    if gemm.gathers:
        return config.splits == 1 and 0 < config.rows <= 2**30
    return config.rows == _terms(gemm)


def groups_config(gemm: Gemm, core: Core, target: Target, splits: int) -> CpuConfig | None:
    """Whole spans of groups, whose filters stay in the cache."""
    most = most_groups(gemm, core)
    if not most or (gemm.gathers and splits > 1):
        return None
    cores, span_groups = target.device.compute_units, SPAN // gemm.channels
    filter_bytes = _terms(gemm) * gemm.features * accumulator(gemm.dtype).itemsize
    blocks = ceil_div(gemm.groups * filter_bytes, _CACHED_FILTER_BYTES)
    if not gemm.gathers:
        blocks = round_up(blocks, ceil_div(cores, splits))
    groups = min(round_up(ceil_div(gemm.groups, blocks), span_groups), most)
    rows = _terms(gemm)
    if gemm.gathers:
        positions = max(gemm.batch * math.prod(gemm.positions), 1)
        chunks = ceil_div(_ITEMS_PER_CORE * cores, ceil_div(gemm.groups, groups))
        rows = round_up(ceil_div(positions, chunks), RUN)
    return CpuConfig(splits=splits, rows=rows, columns=gemm.features, depth=RUN, groups=groups)


def estimate_groups_s(gemm: Gemm, core: Core, target: Target, config: CpuConfig) -> float:
    width, blocks = packet_core(gemm, core).width, ceil_div(gemm.groups, config.groups)
    positions = max(gemm.batch * math.prod(gemm.positions), 1)
    chunks = ceil_div(positions, config.rows) if gemm.gathers else config.splits
    taps = sum(math.prod(phase.taps) for phase in gemm.phases)
    terms, packets = taps * gemm.channels, gemm.features // width
    spans = config.groups / (SPAN // gemm.channels)
    copied = SPAN / width if SPAN % gemm.channels == 0 else SPAN
    per_position = taps * (_WINDOW_CELL + spans * copied * _COPIED_VECTOR)
    per_packet = terms * _MULTIPLY_ADD + len(gemm.phases) * _GRID_VECTOR
    per_position += config.groups * packets * per_packet
    cycles = round_up(ceil_div(positions, chunks), RUN) * per_position
    cycles += config.groups * terms * gemm.features * _WEIGHT
    work_s = ceil_div(blocks * chunks, target.device.compute_units) * cycles / target.clock_hz
    return max(work_s, gemm.traffic_bytes / target.bandwidth)
