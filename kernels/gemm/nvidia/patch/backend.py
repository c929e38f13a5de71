"""The back end for few channels on Hopper. See patch.cl."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from graphconv.kernels.common.divisor import ceil_div, round_up
from graphconv.kernels.common.source import program
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.geometry import gemm_defines
from graphconv.kernels.gemm.gpu import search
from graphconv.kernels.gemm.nvidia import warp_group
from graphconv.kernels.gemm.nvidia.patch import cost
from graphconv.kernels.gemm.nvidia.patch.layout import BLOCK, likely_tiles, view_strides
from graphconv.kernels.gemm.nvidia.patch.sizes import (
    LINE_CHANNELS,
    LOCAL_SLOTS,
    SLOT,
    STACK,
    STACKS,
    PatchConfig,
    grid_has_slots,
    lanes,
    most_warp_groups,
    sizes_of,
    team_count,
)
from graphconv.kernels.gemm.nvidia.patch.tables import coordinate_shifts, job_and_tables
from graphconv.kernels.gemm.spec import Gemm
from graphconv.scheduler.plan.tasks import Node, Program, Role, TaskGraph, read, write

_MOST_CHANNELS = 256
_MOST_TERMS = 400
"""Of one group, in eights of channels."""
_MOST_POSITIONS = 32768
"""In one sum. Tensor cores truncate as they add, so a longer one must be split."""
_MOST_OFFSET = 2**31 - 1


def _can_share(gemm: Gemm) -> bool:
    """Whether neighbouring groups are one run of whole slots."""
    views = [(gemm.image, gemm.channels), (gemm.grid, gemm.features)]
    return all(view.group == count * view.channel and count % SLOT == 0 for view, count in views)


def _column_choices(gemm: Gemm) -> list[int]:
    """For the fewest tiles of columns, and for a few more if the filter leaves little room."""
    fewest = ceil_div(gemm.features, max(STACKS))
    shares = (ceil_div(gemm.features, fewest + more) for more in range(3))
    first, *others = (min(width for width in STACKS if width >= share) for share in shares)
    return sorted({first, *(width for width in others if width >= 32)})


def _group_choices(gemm: Gemm) -> list[int]:
    most = LINE_CHANNELS // min(gemm.channels, gemm.features) if _can_share(gemm) else 1
    return [count for count in range(1, max(most, 1) + 1) if gemm.groups % count == 0][-2:]


def _teams(gemm: Gemm, columns: int, groups: int) -> Iterator[tuple[int, int]]:
    """Workers, and the warp-groups of each."""
    most = most_warp_groups(gemm, columns)
    if gemm.gathers:
        yield from ((workers, 1) for workers in (8, 4, 3, 2) if workers <= most)
        return
    stacks = groups * ceil_div(math.prod(gemm.taps) * ceil_div(gemm.channels, SLOT), STACK)
    fewest = ceil_div(stacks, STACKS[columns])
    for warp_groups in {min(count, most, stacks) for count in (fewest, 2 * fewest)}:
        yield most // warp_groups, warp_groups


class WgmmaPatch(search.GpuBackend[PatchConfig]):
    config_type = PatchConfig

    def refusal(self, gemm: Gemm, target: Target) -> str | None:
        if refusal := warp_group.refusal(target, self.name) or search.tensor_core_refusal(gemm):
            return refusal
        taps = sum(math.prod(phase.taps) for phase in gemm.phases)
        if (
            gemm.channels > _MOST_CHANNELS
            or not 0 < taps * ceil_div(gemm.channels, SLOT) <= _MOST_TERMS
        ):
            return "the window is too large for local memory"
        strides = [*view_strides(gemm.image), *view_strides(gemm.grid), gemm.filter.outer]
        strides += (view.channel for view in (gemm.image, gemm.filter, gemm.grid))
        if gemm.span > target.offset_limit or max(strides) > _MOST_OFFSET:
            return "its offsets need more than 32 bits"
        return None

    def shapes(self, gemm: Gemm, target: Target, *, tuning: bool) -> Iterable[PatchConfig]:
        tiles = likely_tiles(gemm)
        return [
            PatchConfig(
                columns=columns,
                groups=groups,
                workers=workers,
                warp_groups=warp_groups,
                stages=stages,
                images=images,
                planes=planes,
                height=height,
                width=width,
            )
            for columns in _column_choices(gemm)
            for groups in _group_choices(gemm)
            for workers, warp_groups in _teams(gemm, columns, groups)
            for stages in (1, 2)
            for images, planes, height, width in tiles
        ]

    def split_choices(self, gemm: Gemm, target: Target, config: PatchConfig) -> Iterable[int]:
        if gemm.gathers:
            return (1,)
        sizes = sizes_of(gemm, config)
        filling = max(target.device.compute_units // sizes.shares, 1)
        turns = max(_MOST_POSITIONS // (BLOCK * sizes.patch.block_count), 1)
        fewest = ceil_div(sizes.tiles, turns * config.workers)
        return (min(round_up(fewest, filling), sizes.tiles),)

    def accepts(self, gemm: Gemm, target: Target, config: PatchConfig) -> bool:
        if not (
            config.columns in STACKS
            and config.stages in (1, 2)
            and 0 < config.workers * config.warp_groups <= most_warp_groups(gemm, config.columns)
            and 0 < math.prod(config.tile) <= LOCAL_SLOTS
            and config.groups > 0 == gemm.groups % config.groups
            and (config.groups == 1 or (_can_share(gemm) and gemm.features <= config.columns))
            and (config.warp_groups == config.splits == 1 or not gemm.gathers)
            and self.valid_split(gemm, config)
            and not config.atomic
        ):
            return False
        sizes = sizes_of(gemm, config)
        patch, turns = sizes.patch, ceil_div(sizes.tiles, config.splits * config.workers)
        windows = (patch.extents, patch.slots), (patch.tile, BLOCK * patch.block_count)
        return (
            sizes.local_slots <= _local_slots(target)
            and max(sizes.image_planes, sizes.grid_planes) <= 128
            and all(coordinate_shifts(e)[-1] + slots.bit_length() <= 32 for e, slots in windows)
            and (gemm.gathers or turns * patch.block_count * BLOCK <= _MOST_POSITIONS)
            and sizes.tiles * sizes.shares < 2**30
        )

    def estimate_s(self, gemm: Gemm, target: Target, config: PatchConfig) -> float:
        return cost.estimate_s(gemm, target, config, sizes_of(gemm, config))

    def emit(
        self, tasks: TaskGraph, name: str, gemm: Gemm, target: Target, config: PatchConfig
    ) -> None:
        sizes = sizes_of(gemm, config)
        teams = team_count(gemm, target, config, sizes)
        job, data = job_and_tables(gemm, config, sizes, teams)
        tables = tasks.tensor(
            f"{name}.tables", (len(data),), np.dtype(np.uint8), Role.CONSTANT, data
        )
        arguments = (
            read(gemm.image.tensor, gemm.image.part),
            read(gemm.other.tensor, gemm.other.part),
            write(gemm.result.tensor, gemm.result.part),
            *(gemm.epilogue.arguments() if gemm.gathers else ()),
            read(tables),
            job,
        )
        tasks.add(
            Node(
                name,
                "gemm",
                _program(gemm, target, config),
                f"patch_{gemm.form}",
                arguments,
                (teams * sizes.shares * config.threads,),
                (config.threads,),
                cost.estimate_s(gemm, target, config, sizes),
            )
        )


def _local_slots(target: Target) -> int:
    native = warp_group.is_native(target)
    return LOCAL_SLOTS if native else min(LOCAL_SLOTS, target.device.local_bytes // 16)


def _program(gemm: Gemm, target: Target, config: PatchConfig) -> Program:
    found = lanes(gemm)
    defines = gemm_defines(gemm, target, config) | {"RANK": 1, "PHASES": 1}  # the tables have those
    if gemm.gathers:
        defines |= warp_group.defines(target, config.columns, "%a, %b") | {
            "FILTER_TRANSPOSED": found.filter_transposed,
            "RESULT_VECTOR": SLOT if grid_has_slots(gemm) else 1,
            "FUSED": bool(gemm.epilogue),
        }
    else:
        defines |= warp_group.defines(target, config.columns, "{%a, %b, %c, %d}, %e")
        defines["STACKS"] = STACKS[config.columns]
    source = program(
        f"gemm/nvidia/patch/{gemm.form}.cl",
        **defines,
        LOCAL_SLOTS=_local_slots(target),
        IMAGE_LANES=found.image,
        OTHER_LANES=found.other,
    )
    threads = 128 * most_warp_groups(gemm, config.columns)
    source = search.limit_registers(gemm.epilogue.compiled_into(source), target, threads)
    return warp_group.retargeted(source, target)


BACKEND = WgmmaPatch()
