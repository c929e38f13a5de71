"""The tiles of gemm.cl, and what follows from one for a `Gemm`: counts, memory and registers."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from graphconv.kernels.common.divisor import ceil_div
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.backend import GemmConfig
from graphconv.kernels.gemm.gpu import search
from graphconv.kernels.gemm.nvidia import warp_group
from graphconv.kernels.gemm.nvidia.wgmma import tensor_map
from graphconv.kernels.gemm.nvidia.wgmma.tensor_map import BLOCK, LINE_BYTES
from graphconv.kernels.gemm.spec import Gemm

_MOST_STAGES = 12
_OTHER_LOCAL_BYTES = 2560
"""Of a work-group: the driver's 1 KB, as much again to align the stages, the maps and barriers."""
_PRIMED_BYTES = 88 * 1024
"""About what arrives in the time that building the maps takes."""
_MOST_PRIMED_STEPS = 3
_SPARE_REGISTERS = 30
"""That a consumer needs beside its sums."""
_SLICE_BYTES = 32
"""Of the depth, in one instruction."""


@dataclass(frozen=True, kw_only=True)
class WgmmaConfig(GemmConfig):
    backend = "wgmma"
    rows: int
    columns: int
    consumers: int
    """Warp-groups that share the rows."""
    resident: int
    """Work-groups on one multiprocessor. With two, one stores while the other multiplies."""
    merges: bool = False
    """Add a split's parts in the same launch."""

    @property
    def leaves_parts(self) -> bool:
        return self.splits > 1 and not self.merges

    @property
    def merges_parts(self) -> bool:
        return self.splits > 1 and self.merges

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.columns) * LINE_BYTES


class Facts(NamedTuple):
    """What every tile shares. Rows and steps count the blocks of tiles.cl."""

    rows: int
    present_rows: int
    """Positions or features."""
    columns: int
    steps: tuple[int, ...]
    """For each phase."""
    slices: int
    padding_share: float
    """Of the image's lines, roughly."""
    flaws: tuple[tensor_map.Flaws, ...]
    """Of the rows' lines, and the columns'."""
    suits_engine: bool
    copy_bytes: int
    """The lesser of the operands' in box_copy.cl."""
    result_vector: int
    wants_buffer: bool


class Team(NamedTuple):
    """A work-group's work-items, and how they share their registers."""

    threads: int
    width: int
    """Columns in one instruction, whose sums must fit the registers before any move."""
    producer_registers: int = 0
    consumer_registers: int = 0
    """After the producer's warp-group gives some up, or zero if the sums fit without that."""


class Memory(NamedTuple):
    stages: int
    buffered: bool


def tap_chunks(gemm: Gemm) -> int:
    return ceil_div(gemm.channels, tensor_map.line_length(gemm))


@lru_cache(maxsize=64)
def facts(gemm: Gemm) -> Facts:
    boxes = math.prod(tensor_map.box_counts(gemm))
    chunks = tuple(math.prod(phase.taps) * tap_chunks(gemm) for phase in gemm.phases)
    maps, vector = tensor_map.operand_maps(gemm, BLOCK), _result_vector(gemm)
    is_one_run = gemm.result.channel == 1 and (gemm.gathers or max(gemm.taps) == 1)
    return Facts(
        rows=boxes if gemm.gathers else ceil_div(gemm.features, BLOCK),
        present_rows=gemm.position_count if gemm.gathers else gemm.features,
        columns=gemm.features if gemm.gathers else chunks[0] * BLOCK,
        steps=chunks if gemm.gathers else (boxes,),
        slices=tensor_map.step_depth(gemm) * gemm.dtype.itemsize // _SLICE_BYTES,
        padding_share=_padding_share(gemm),
        flaws=tuple(operand.flaws for operand in maps),
        suits_engine=all(operand.suits_engine for operand in maps),
        copy_bytes=min(operand.copy_bytes for operand in maps),
        result_vector=vector,
        wants_buffer=is_one_run and vector < 8 and gemm.result.tensor.dtype.itemsize == 2,
    )


def _padding_share(gemm: Gemm) -> float:
    inside = 1.0
    for axis, taps, is_padded in zip(gemm.axes, gemm.taps, gemm.padded_axes, strict=True):
        mean_reach = abs(axis.dilation) * taps / 4
        inside *= max(1 - is_padded * mean_reach / axis.stride / axis.size, 0)
    return 1 - inside


def _result_vector(gemm: Gemm) -> int:
    view = gemm.result
    if gemm.gathers:
        columns, counts = gemm.features, (gemm.batch, gemm.groups, *gemm.positions)
    else:
        columns, counts = gemm.channels, (gemm.features, gemm.groups, *gemm.taps)
    strides = (view.outer, view.group, *view.axes)
    starts = [p.grid_offset if gemm.gathers else p.filter_offset for p in gemm.phases]
    used = [stride for stride, count in zip(strides, counts, strict=True) if count > 1]
    common = math.gcd(columns, view.offset, gemm.split_stride, *starts, *used, 8)
    return common if view.channel == 1 and common >= 4 else 1


def tile_grid(gemm: Gemm, config: WgmmaConfig) -> tuple[int, int]:
    found = facts(gemm)
    return ceil_div(found.rows * BLOCK, config.rows), ceil_div(found.columns, config.columns)


def tile_count(gemm: Gemm, config: WgmmaConfig) -> int:
    return math.prod(tile_grid(gemm, config)) * gemm.groups * len(gemm.phases) * config.splits


def split_steps(gemm: Gemm, config: WgmmaConfig) -> int:
    return ceil_div(max(facts(gemm).steps), config.splits)


def memory_of(gemm: Gemm, target: Target, config: WgmmaConfig) -> Memory:
    """A buffer for the result must leave room for three stages, or for an emulation's two."""
    if warp_group.is_native(target):
        room = (search.HOPPER_LOCAL_BYTES + 1024) // config.resident - _OTHER_LOCAL_BYTES
        fewest, most = 3, _MOST_STAGES
    else:
        room, fewest, most = target.device.local_bytes - 4096, 2, 2
    rest = room - config.rows * (2 * config.columns + 16)
    if facts(gemm).wants_buffer and config.splits == 1 and rest >= fewest * config.stage_bytes:
        return Memory(min(rest // config.stage_bytes, most), True)
    return Memory(min(room // config.stage_bytes, most), False)


def primed_steps(gemm: Gemm, config: WgmmaConfig) -> int:
    """That the consumers copy while the maps are built."""
    found = facts(gemm)
    if not (found.suits_engine and found.copy_bytes == tensor_map.ALIGNMENT_BYTES):
        return 0
    return min(max(_PRIMED_BYTES // config.stage_bytes, 1), _MOST_PRIMED_STEPS)


@lru_cache(maxsize=256)
def team_of(rows: int, columns: int, consumers: int, resident: int, *, engine: bool) -> Team | None:
    """None if a producer that copies by itself leaves too few registers."""
    sums = rows * columns // (128 * consumers)
    threads = 128 * consumers + (32 if engine else 128)
    offsets = columns // BLOCK  # of the blocks, which an epilogue keeps
    if sums + offsets + _SPARE_REGISTERS <= search.register_limit(resident * threads):
        return Team(threads, columns)
    threads = 128 * (consumers + 1)
    at_launch = search.register_limit(resident * threads)
    pool, least = at_launch * (consumers + 1), 32 if engine else 88
    consumer = min(232, (pool - least) // consumers // 8 * 8)
    if consumer < sums + _SPARE_REGISTERS:
        return None
    width = columns if columns // 2 + _SPARE_REGISTERS <= at_launch else columns // 2
    return Team(threads, width, min(max(least, 64), pool - consumer * consumers), consumer)
