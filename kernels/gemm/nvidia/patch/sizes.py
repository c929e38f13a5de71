"""A configuration of the kernels on patches, and what follows from it for one GEMM."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from graphconv.kernels.common.divisor import ceil_div, round_up
from graphconv.kernels.common.strided import Strided
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.backend import GemmConfig
from graphconv.kernels.gemm.gpu import search
from graphconv.kernels.gemm.nvidia.patch.layout import BLOCK, Patch, Shape, patch_of, tile_counts
from graphconv.kernels.gemm.spec import Gemm

SLOT = 8
"""Channels in 16 bytes."""
LINE_CHANNELS = 64
"""In a cache line. Small groups are taken together until they fill one."""
LOCAL_SLOTS = (search.HOPPER_LOCAL_BYTES - 1024) // 16
RAGGED = 9
STACK = 8
"""Terms that make 64 rows of a CORRELATE."""
STACKS = {8: 8, 16: 8, 24: 6, 32: 5, 48: 3, 64: 3, 96: 2, 128: 1}
"""For each number of columns, the stacks whose sums fit a warp-group's registers."""


@dataclass(frozen=True, kw_only=True)
class PatchConfig(GemmConfig):
    """In a CORRELATE, each split part has its own team of work-groups."""

    backend = "wgmma_patch"
    columns: int
    groups: int
    """That one work-group takes together."""
    workers: int
    warp_groups: int
    """Of one worker."""
    stages: int
    """Patches that a worker has in local memory."""
    images: int
    planes: int
    height: int
    width: int

    @property
    def tile(self) -> Shape:
        return (self.images, self.planes, self.height, self.width)

    @property
    def threads(self) -> int:
        return 128 * self.workers * self.warp_groups


def most_warp_groups(gemm: Gemm, columns: int) -> int:
    """In a work-group, by their registers. The epilogue cannot count: a choice holds for any."""
    if gemm.gathers:
        return 8 if columns <= 32 else 4
    return 3 if columns * STACKS[columns] > 160 else 4


class Lanes(NamedTuple):
    """The parameters of patch.cl and gather.cl that say how each operand is read."""

    image: int
    other: int
    filter_transposed: bool


def has_slots(view: Strided, counts: tuple[int, ...], offsets: list[int]) -> bool:
    """Whether every eight channels are an aligned run. `counts` are of all the view's indices."""
    strides = (view.outer, view.group, SLOT, *view.axes)
    used = [stride for stride, count in zip(strides, counts, strict=True) if count > 1]
    return view.channel == 1 and math.gcd(counts[2], view.offset, *offsets, *used) % SLOT == 0


def grid_has_slots(gemm: Gemm) -> bool:
    counts = (gemm.batch, gemm.groups, gemm.features, *gemm.positions)
    return has_slots(gemm.grid, counts, [phase.grid_offset for phase in gemm.phases])


@lru_cache(maxsize=64)
def lanes(gemm: Gemm) -> Lanes:
    def fetched(channels: int) -> int:
        return channels if channels <= SLOT // 2 else RAGGED if channels % SLOT else SLOT

    counts = (gemm.batch, gemm.groups, gemm.channels, *(axis.size for axis in gemm.axes))
    image = 0 if has_slots(gemm.image, counts, []) else fetched(gemm.channels)
    if not gemm.gathers:
        return Lanes(image, 0 if grid_has_slots(gemm) else fetched(gemm.features), False)
    w, starts = gemm.filter, [phase.filter_offset for phase in gemm.phases]
    if has_slots(w, (gemm.features, gemm.groups, gemm.channels, *gemm.taps), starts):
        return Lanes(image, 0, False)
    turned = Strided(w.tensor, (w.channel, w.group, w.outer, *w.axes), w.offset)
    if has_slots(turned, (gemm.channels, gemm.groups, gemm.features, *gemm.taps), starts):
        return Lanes(image, 0, True)
    return Lanes(image, RAGGED, False)


def _plane_slots(slots: int, planes: int) -> int:
    """At least `slots`, so that eight neighbouring copies meet every bank."""
    return slots + (ceil_div(8, planes) - slots) % 8


class Sizes(NamedTuple):
    patch: Patch
    tiles: int
    terms: int
    """Of one work-group in a GATHER, and of a set of groups otherwise; with those that pad."""
    row_tiles: int
    shares: int
    """Work-groups in a team, which between them compute everything for the same tiles."""
    image_planes: int
    image_plane_slots: int
    grid_planes: int
    """That are loaded."""
    grid_plane_slots: int
    table_slots: int
    filter_slots: int
    stage_slots: int
    local_slots: int


@lru_cache(maxsize=4)
def sizes_of(gemm: Gemm, config: PatchConfig) -> Sizes:
    patch, groups, columns = patch_of(gemm, config.tile), config.groups, config.columns
    chunks, blocks = ceil_div(gemm.channels, SLOT), patch.block_count
    counts = [math.prod(phase.taps) * chunks for phase in gemm.phases]
    planes = groups * chunks
    plane_slots = _plane_slots(patch.slots, planes)
    table_slots = ceil_div(patch.cell_count, 2) + BLOCK // 2 * blocks + ceil_div(blocks, 4)
    stage_slots = planes * plane_slots
    row_tiles, grid_planes, grid_plane_slots, filter_slots, shared_slots = 1, 0, 0, 0, 0
    if gemm.gathers:
        terms = groups * sum(round_up(count, 2) for count in counts)
        table_slots += terms // 2 + groups * sum(3 + ceil_div(count, 8) for count in counts) + 1
        filter_slots = terms * (columns + (columns // 8 if lanes(gemm).filter_transposed else 1))
        if any(count % 2 for count in counts):
            stage_slots += patch.position_slots  # zeros, to complete a slice
    else:
        terms = groups * round_up(counts[0], STACK)
        table_slots += terms
        row_tiles = ceil_div(terms // STACK, config.warp_groups * STACKS[columns])
        grid_planes = groups * ceil_div(min(gemm.features, columns), SLOT)
        grid_plane_slots = _plane_slots(BLOCK * blocks, grid_planes)
        stage_slots += (grid_planes + max(columns - gemm.features, 0) // SLOT) * grid_plane_slots
        shared_slots = (config.workers - 1) * config.warp_groups * STACKS[columns] * 16 * columns
    table_slots, filter_slots, stage_slots = (
        round_up(n, 8) for n in (table_slots, filter_slots, stage_slots)
    )
    working_slots = filter_slots + config.workers * config.stages * stage_slots
    return Sizes(
        patch=patch,
        tiles=math.prod(tile_counts(gemm, config.tile)),
        terms=terms,
        row_tiles=row_tiles,
        shares=ceil_div(gemm.features, columns) * row_tiles * gemm.groups // groups,
        image_planes=planes,
        image_plane_slots=plane_slots,
        grid_planes=grid_planes,
        grid_plane_slots=grid_plane_slots,
        table_slots=table_slots,
        filter_slots=filter_slots,
        stage_slots=stage_slots,
        local_slots=table_slots + max(working_slots, shared_slots),
    )


def team_count(gemm: Gemm, target: Target, config: PatchConfig, sizes: Sizes) -> int:
    if not gemm.gathers:
        return config.splits
    return min(max(target.device.compute_units // sizes.shares, 1), sizes.tiles)
