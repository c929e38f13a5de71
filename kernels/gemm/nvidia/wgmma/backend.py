"""The back end for Hopper: the copy engine feeds `wgmma`. See gemm.cl."""

import math
from collections.abc import Iterable
from operator import attrgetter

import numpy as np

from graphconv.kernels.common.divisor import ceil_div, divisor
from graphconv.kernels.common.dtypes import FLOAT32, INT8
from graphconv.kernels.common.source import program
from graphconv.kernels.common.structs import Struct
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.geometry import gemm_arguments, gemm_defines, per_axis
from graphconv.kernels.gemm.gpu import search
from graphconv.kernels.gemm.nvidia import warp_group
from graphconv.kernels.gemm.nvidia.wgmma import cost, sizes, tensor_map
from graphconv.kernels.gemm.nvidia.wgmma.sizes import Team, WgmmaConfig, facts, tile_count
from graphconv.kernels.gemm.nvidia.wgmma.tensor_map import BLOCK, MAP_BYTES
from graphconv.kernels.gemm.spec import MAX_PHASES, Gemm
from graphconv.scheduler.plan.tasks import Node, Program, TaskGraph, write

MAX_STEPS = 512
"""In one sum. Tensor cores truncate as they add, so a longer one must be split."""
_MERGED_SPLITS = (2, 4, 8)
_MOST_MERGED = 2**12 - 1
"""That parts.cl can count."""
_BYTE = np.dtype(np.uint8)
_TILING = Struct("gemm/nvidia/wgmma/tiles.cl", "Tiling")


def _shape(
    rows: int, columns: int, consumers: int, resident: int, merges: bool = False
) -> WgmmaConfig:
    return WgmmaConfig(
        rows=rows, columns=columns, consumers=consumers, resident=resident, merges=merges
    )


_SHAPES = (
    _shape(192, 256, 3, 1),
    _shape(128, 256, 2, 1),
    _shape(256, 128, 2, 1),
    _shape(192, 192, 3, 1),
    _shape(128, 192, 2, 1),
    _shape(192, 128, 3, 1),
    _shape(128, 128, 2, 1),
    _shape(128, 128, 1, 2),
    _shape(128, 128, 2, 2),
    _shape(256, 64, 2, 1),
    _shape(192, 64, 1, 2),
    _shape(128, 64, 2, 2),
    _shape(64, 256, 1, 1),
    _shape(64, 192, 1, 2),
    _shape(64, 128, 1, 2),
    _shape(64, 64, 1, 3),
    _shape(128, 96, 2, 1),
    _shape(64, 96, 1, 2),
    _shape(128, 32, 2, 2),
    _shape(64, 32, 1, 2),
    _shape(64, 64, 1, 2, merges=True),
    _shape(64, 32, 1, 2, merges=True),
)
"""The first of those with equal estimates is chosen, and fewer consumers are a little faster."""
_tile_of = attrgetter("rows", "columns", "consumers", "resident", "merges")
_TILES = frozenset(map(_tile_of, _SHAPES))


def _type_refusal(gemm: Gemm) -> str | None:
    if gemm.dtype != INT8 and not (gemm.tf32 and gemm.dtype == FLOAT32):
        return search.tensor_core_refusal(gemm)
    if not gemm.gathers or tensor_map.filter_is_transposed(gemm):
        return "TF32 and int8 operands must be contiguous along the reduction"
    return None


def _transposes_columns(gemm: Gemm) -> bool:
    return not gemm.gathers or tensor_map.filter_is_transposed(gemm)


def _has_operands_in_step(gemm: Gemm) -> bool:
    operands, frame, dtype = gemm.epilogue.operands, gemm.epilogue.frame, gemm.result.tensor.dtype
    if not (operands and frame and dtype.itemsize == 2 and facts(gemm).result_vector == 8):
        return False
    return all(
        each.tensor.dtype == dtype
        and frame.is_alike(each)
        and (each.offset - frame.offset) % 8 == 0
        for each in operands
    )


def _team(gemm: Gemm, config: WgmmaConfig) -> Team | None:
    shape = config.rows, config.columns, config.consumers, config.resident
    return sizes.team_of(*shape, engine=facts(gemm).suits_engine)


class Wgmma(search.GpuBackend[WgmmaConfig]):
    config_type = WgmmaConfig

    def refusal(self, gemm: Gemm, target: Target) -> str | None:
        if refusal := warp_group.refusal(target, self.name) or _type_refusal(gemm):
            return refusal
        if not (facts(gemm).suits_engine or facts(gemm).copy_bytes):
            return "it needs contiguous channels and strides in multiples of 8 bytes, or 16 in TF32"
        return search.split_refusal(gemm, self.fewest_splits(gemm))

    def shapes(self, gemm: Gemm, target: Target, *, tuning: bool) -> Iterable[WgmmaConfig]:
        return _SHAPES

    def fewest_splits(self, gemm: Gemm) -> int:
        return ceil_div(max(facts(gemm).steps), MAX_STEPS)

    def split_choices(self, gemm: Gemm, target: Target, config: WgmmaConfig) -> Iterable[int]:
        slots = target.device.compute_units * config.resident
        tiles, most = tile_count(gemm, config), max(facts(gemm).steps) // 4
        if config.merges:
            return [count for count in _MERGED_SPLITS if count <= min(most, slots // tiles)]
        return search.filling_splits(tiles, slots, self.fewest_splits(gemm), most)

    def needs_workspace(self, config: WgmmaConfig) -> bool:
        """For the tensor maps."""
        return True

    def accepts(self, gemm: Gemm, target: Target, config: WgmmaConfig) -> bool:
        return (
            self.valid_split(gemm, config)
            and _tile_of(config) in _TILES
            and not (config.merges and (config.atomic or config.splits > _MOST_MERGED))
            and not (config.columns % BLOCK and _transposes_columns(gemm))
            and _team(gemm, config) is not None
            and sizes.memory_of(gemm, target, config).stages >= 2
        )

    def estimate_s(self, gemm: Gemm, target: Target, config: WgmmaConfig) -> float:
        return cost.estimate_s(gemm, target, config)

    def emit(
        self, tasks: TaskGraph, name: str, gemm: Gemm, target: Target, config: WgmmaConfig
    ) -> None:
        team, tiles = _team(gemm, config), tile_count(gemm, config)
        assert team
        if not warp_group.is_native(target):
            team = team._replace(threads=128 * config.consumers)
        groups = min(tiles, target.device.compute_units * config.resident)
        maps, parts = write(tasks.temporary(f"{name}.maps", (groups, 2, MAP_BYTES), _BYTE)), None
        if config.merges_parts:
            counters = 4 * config.consumers * tiles // config.splits
            size = 8 * counters + 4 * config.rows * config.columns * tiles
            parts = write(tasks.temporary(f"{name}_parts", (size,), _BYTE))
        tasks.add(
            Node(
                name,
                "gemm",
                _program(gemm, target, config, team),
                "wgmma_gemm",
                (*gemm_arguments(gemm, config), _tiling(gemm, target, config), maps, parts),
                (groups * team.threads,),
                (team.threads,),
                self.estimate_s(gemm, target, config),
            )
        )


def _program(gemm: Gemm, target: Target, config: WgmmaConfig, team: Team) -> Program:
    found, memory = facts(gemm), sizes.memory_of(gemm, target, config)
    row_vector, column_vector = (
        (operand.copy_bytes if not found.suits_engine else 16) // operand.itemsize
        for operand in tensor_map.operand_maps(gemm, BLOCK)
    )
    source = program(
        "gemm/nvidia/wgmma/gemm.cl",
        **gemm_defines(gemm, target, config),
        **warp_group.defines(target, team.width, "%a, %b"),
        CONSUMERS=config.consumers,
        CONSUMER_BLOCKS=config.rows // (BLOCK * config.consumers),
        COLUMNS=config.columns,
        SLICES=found.slices,
        STAGES=memory.stages,
        THREADS=team.threads,
        PRODUCER_REGISTERS=team.producer_registers,
        CONSUMER_REGISTERS=team.consumer_registers,
        ENGINE=found.suits_engine,
        PRIMES=sizes.primed_steps(gemm, config) > 0,
        ROWS_TRANSPOSED=not gemm.gathers,
        COLUMNS_TRANSPOSED=_transposes_columns(gemm),
        ROW_VECTOR=row_vector,
        COLUMN_VECTOR=column_vector,
        FLAT_BOXES=tensor_map.has_flat_boxes(gemm),
        RESULT_VECTOR=found.result_vector,
        BUFFERED=memory.buffered,
        MERGES=config.merges_parts,
        OPERANDS_IN_STEP=_has_operands_in_step(gemm),
        FUSED=bool(gemm.epilogue),
    )
    source = gemm.epilogue.compiled_into(source)
    limited = search.limit_registers(source, target, config.resident * team.threads)
    return warp_group.retargeted(limited, target)


def _tiling(gemm: Gemm, target: Target, config: WgmmaConfig) -> np.void:
    row_tiles, column_tiles = sizes.tile_grid(gemm, config)
    *boxes, _ = counts = tensor_map.box_counts(gemm)
    *shifts, batch_shift = (extent.bit_length() - 1 for extent in tensor_map.box_shape(gemm))
    _, tap_steps, first_taps = tensor_map.tap_coordinates(gemm)
    rows, columns = tensor_map.operand_maps(gemm, config.columns)
    extents = zip((*gemm.positions, gemm.batch), tensor_map.box_shape(gemm), strict=True)
    *last_boxes, last_image = (max(count - box, 0) for count, box in extents)
    column_boxes = config.columns // BLOCK if _transposes_columns(gemm) else 1
    stages = sizes.memory_of(gemm, target, config).stages
    return _TILING(
        rows=rows.fields(),
        columns=columns.fields(),
        column_tiles=divisor(column_tiles),
        row_tiles=divisor(row_tiles),
        groups=divisor(gemm.groups),
        chunks=divisor(sizes.tap_chunks(gemm)),
        boxes=[divisor(count) for count in per_axis(boxes, 1)],
        box_shift=[*per_axis(shifts, 0), batch_shift],
        last_box=[*per_axis(last_boxes, 0), last_image],
        image_step=per_axis(tensor_map.image_steps(gemm), 1),
        tap_step=per_axis(tap_steps, 0),
        first_tap=first_taps + [0] * (MAX_PHASES - len(first_taps)),
        box_count=math.prod(counts),
        split_steps=sizes.split_steps(gemm, config),
        tile_count=tile_count(gemm, config),
        step_bytes=config.rows // BLOCK * rows.box_bytes + column_boxes * columns.box_bytes,
        primed_steps=min(sizes.primed_steps(gemm, config), stages),
    )


BACKEND = Wgmma()
