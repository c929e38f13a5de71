"""The back end for Hopper: the copy engine feeds `wgmma`. See wgmma.cl."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from graphconv.kernels.common.divisor import ceil_div, divisor
from graphconv.kernels.common.dtypes import FLOAT32, INT8
from graphconv.kernels.common.source import program
from graphconv.kernels.common.structs import Struct
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.backend import GemmConfig
from graphconv.kernels.gemm.geometry import gemm_arguments, gemm_defines, per_axis
from graphconv.kernels.gemm.gpu import search
from graphconv.kernels.gemm.nvidia import tensor_map, warp_group
from graphconv.kernels.gemm.nvidia.tensor_map import BLOCK, LINE_BYTES, MAP_BYTES
from graphconv.kernels.gemm.spec import MAX_PHASES, Gemm
from graphconv.scheduler.plan.tasks import Node, Program, TaskGraph, write

BLOCK_BYTES = BLOCK * LINE_BYTES
MAX_STAGES = 8
MAX_STEPS = 512
"""In one sum. Tensor cores truncate as they add, so a longer one must be split."""
_SPARE_REGISTERS = 30
"""That a consumer needs beside its sums."""
_RESULT_VECTOR = 8
_SLICE_BYTES = 32
"""Of the depth, in one instruction."""

_TILING = Struct("gemm/nvidia/wgmma_tiles.cl", "Tiling")


@dataclass(frozen=True, kw_only=True)
class WgmmaConfig(GemmConfig):
    backend = "wgmma"
    rows: int
    columns: int
    consumers: int
    """Warp-groups that share the rows."""
    resident: int
    """Work-groups on one multiprocessor. With two, one stores while the other multiplies."""

    @property
    def sums(self) -> int:
        """Of one consumer work-item."""
        return self.rows * self.columns // (128 * self.consumers)

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.columns) // BLOCK * BLOCK_BYTES

    @property
    def stages(self) -> int:
        # Each work-group also has 1 KB reserved by the driver, and its maps and barriers.
        available = (search.HOPPER_LOCAL_BYTES + 1024) // self.resident - 1536
        return min(MAX_STAGES, available // self.stage_bytes)

    @property
    def moves_registers(self) -> bool:
        """Whether the sums fit only if the producer's warp-group gives up registers."""
        equal_share = search.register_limit(self.resident * (128 * self.consumers + 32))
        offsets = self.columns // BLOCK  # of the blocks, which an epilogue keeps
        return self.sums + offsets + _SPARE_REGISTERS > equal_share

    @property
    def threads(self) -> int:
        return 128 * self.consumers + (128 if self.moves_registers else 32)

    @property
    def width(self) -> int:
        """Columns in one instruction, whose sums must fit the registers before any move."""
        at_launch = search.register_limit(self.resident * self.threads)
        fits = self.columns // 2 + _SPARE_REGISTERS <= at_launch
        return self.columns if fits else self.columns // 2

    @property
    def moved_registers(self) -> tuple[int, int]:
        """The producer's and a consumer's, after the move."""
        pool = search.register_limit(self.resident * self.threads) * (self.consumers + 1)
        consumer = min(232, (pool - 32) // self.consumers // 8 * 8)
        return min(64, pool - consumer * self.consumers), consumer


def _shape(rows: int, columns: int, consumers: int, resident: int) -> WgmmaConfig:
    return WgmmaConfig(rows=rows, columns=columns, consumers=consumers, resident=resident)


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
)
"""The first of those with equal estimates is chosen, and fewer consumers are a little faster."""


@dataclass(frozen=True)
class _Blocks:
    """A product's size in the blocks of wgmma_tiles.cl."""

    rows: int
    columns: int
    steps: tuple[int, ...]
    """For each phase."""


def _tap_chunks(gemm: Gemm) -> int:
    return ceil_div(gemm.channels, tensor_map.line_length(gemm))


def _slices(gemm: Gemm) -> int:
    return tensor_map.step_depth(gemm) * gemm.dtype.itemsize // _SLICE_BYTES


@lru_cache(maxsize=64)
def _blocks(gemm: Gemm) -> _Blocks:
    boxes, features = math.prod(tensor_map.box_counts(gemm)), ceil_div(gemm.features, BLOCK)
    chunks = tuple(math.prod(phase.taps) * _tap_chunks(gemm) for phase in gemm.phases)
    if gemm.gathers:
        return _Blocks(boxes, features, chunks)
    return _Blocks(features, chunks[0], (boxes,))


def _tile_grid(gemm: Gemm, config: WgmmaConfig) -> tuple[int, int]:
    blocks = _blocks(gemm)
    return ceil_div(blocks.rows * BLOCK, config.rows), ceil_div(
        blocks.columns * BLOCK, config.columns
    )


def _tile_count(gemm: Gemm, config: WgmmaConfig) -> int:
    return math.prod(_tile_grid(gemm, config)) * gemm.groups * len(gemm.phases) * config.splits


@lru_cache(maxsize=64)
def _stores_vectors(gemm: Gemm) -> bool:
    view = gemm.result
    if gemm.gathers:
        columns, counts = gemm.features, (gemm.batch, gemm.groups, *gemm.positions)
    else:
        columns, counts = gemm.channels, (gemm.features, gemm.groups, *gemm.taps)
    strides = (view.outer, view.group, *view.axes)
    starts = [p.grid_offset if gemm.gathers else p.filter_offset for p in gemm.phases]
    used = [stride for stride, count in zip(strides, counts, strict=True) if count > 1]
    common = math.gcd(columns, view.offset, gemm.split_stride, *starts, *used)
    return view.channel == 1 and common % _RESULT_VECTOR == 0


def _stored_bytes(gemm: Gemm, config: WgmmaConfig) -> int:
    """What storing a cell costs, as bytes of a contiguous store."""
    itemsize = 4 if config.splits > 1 else gemm.result.tensor.dtype.itemsize
    if _stores_vectors(gemm):
        return itemsize
    if gemm.dtype.itemsize == 2:
        return 12
    # A warp stores eight rows at a time, and it is slow to fill only part of a sector.
    run = tensor_map.box_shape(gemm)[-2] if gemm.grid.axes[-1] == 1 else 1
    return 8 if run >= 8 else 36 if run > 1 else 64


def _type_refusal(gemm: Gemm) -> str | None:
    if gemm.dtype != INT8 and not (gemm.tf32 and gemm.dtype == FLOAT32):
        return search.tensor_core_refusal(gemm)
    if not gemm.gathers or tensor_map.filter_is_transposed(gemm):
        return "TF32 and int8 operands must be contiguous along the reduction"
    return None


def _copy_clocks(gemm: Gemm, config: WgmmaConfig) -> float:
    """The copy engine's time for a step. Ragged and misaligned lines take it much longer."""
    maps = tensor_map.operand_maps(gemm, BLOCK)
    return config.rows * maps[0].line_clocks + config.columns * maps[1].line_clocks


class Wgmma(search.GpuBackend[WgmmaConfig]):
    config_type = WgmmaConfig

    def refusal(self, gemm: Gemm, target: Target) -> str | None:
        if refusal := warp_group.refusal(target, self.name) or _type_refusal(gemm):
            return refusal
        if not all(operand.is_valid for operand in tensor_map.operand_maps(gemm, BLOCK)):
            return "the copy engine needs contiguous channels and strides in multiples of 16 bytes"
        return search.split_refusal(gemm, self.fewest_splits(gemm))

    def shapes(self, gemm: Gemm, target: Target, *, tuning: bool) -> Iterable[WgmmaConfig]:
        return _SHAPES

    def fewest_splits(self, gemm: Gemm) -> int:
        return ceil_div(max(_blocks(gemm).steps), MAX_STEPS)

    def split_choices(self, gemm: Gemm, target: Target, config: WgmmaConfig) -> Iterable[int]:
        slots = target.device.compute_units * config.resident
        most = max(_blocks(gemm).steps) // 4
        return search.filling_splits(
            _tile_count(gemm, config), slots, self.fewest_splits(gemm), most
        )

    def needs_workspace(self, config: WgmmaConfig) -> bool:
        """For the tensor maps."""
        return True

    def accepts(self, gemm: Gemm, target: Target, config: WgmmaConfig) -> bool:
        return (
            self.valid_split(gemm, config)
            and replace(config, splits=1, atomic=False) in _SHAPES
            and (
                warp_group.is_native(target)
                or 2 * config.stage_bytes + 4096 <= target.device.local_bytes
            )
        )

    def estimate_s(self, gemm: Gemm, target: Target, config: WgmmaConfig) -> float:
        """The constants, in clocks, are fitted to every configuration's time on an H200."""
        steps, cells = _blocks(gemm).steps, config.rows * config.columns
        mean_steps = math.ceil(sum(steps) / len(steps) / config.splits)
        share = _tile_count(gemm, config) / target.device.compute_units
        rounds = math.ceil(share)
        sharing = min(rounds, config.resident)
        multiply = cells * 16 * _slices(gemm) / 1700 * (1 + 0.14 * (sharing - 1))
        latency = 890 / (config.stages * sharing)
        step = search.overlapped(max(multiply, _copy_clocks(gemm, config)), latency, 1.8)
        if gemm.gathers and gemm.features % BLOCK and tensor_map.filter_is_transposed(gemm):
            step *= 1.25  # its ragged lines cost more than those of other operands
        store = cells * _stored_bytes(gemm, config) / 21 / sharing**0.22
        # Power limits the clock, so idle multiprocessors speed up the others.
        busy_rounds = rounds * (share / rounds) ** 0.13
        clocks = max(busy_rounds * mean_steps, max(steps) / config.splits) * step + rounds * store
        memory_s = gemm.traffic_bytes / target.bandwidth  # a split's parts stay in the cache
        return 2.2e-6 + search.overlapped(clocks / target.clock_hz, memory_s, 3.2)

    def emit(
        self, tasks: TaskGraph, name: str, gemm: Gemm, target: Target, config: WgmmaConfig
    ) -> None:
        groups = min(_tile_count(gemm, config), target.device.compute_units * config.resident)
        maps = tasks.temporary(f"{name}.maps", (groups, 2, MAP_BYTES), np.dtype(np.uint8))
        threads = config.threads if warp_group.is_native(target) else 128 * config.consumers
        tasks.add(
            Node(
                name,
                "gemm",
                _program(gemm, target, config, threads),
                "wgmma_gemm",
                (*gemm_arguments(gemm, config), _tiling(gemm, config), write(maps)),
                (groups * threads,),
                (threads,),
                self.estimate_s(gemm, target, config),
            )
        )


def _program(gemm: Gemm, target: Target, config: WgmmaConfig, threads: int) -> Program:
    native = warp_group.is_native(target)
    producer, consumer = config.moved_registers if config.moves_registers else (0, 0)
    source = program(
        "gemm/nvidia/wgmma.cl",
        **gemm_defines(gemm, target, config),
        **warp_group.defines(target, config.width, "%a, %b"),
        CONSUMERS=config.consumers,
        CONSUMER_BLOCKS=config.rows // (BLOCK * config.consumers),
        COLUMNS=config.columns,
        SLICES=_slices(gemm),
        STAGES=config.stages if native else 2,
        THREADS=threads,
        PRODUCER_REGISTERS=producer,
        CONSUMER_REGISTERS=consumer,
        ROWS_TRANSPOSED=not gemm.gathers,
        COLUMNS_TRANSPOSED=not gemm.gathers or tensor_map.filter_is_transposed(gemm),
        RESULT_VECTOR=_RESULT_VECTOR if _stores_vectors(gemm) else 1,
        FUSED=bool(gemm.epilogue),
    )
    source = gemm.epilogue.compiled_into(source)
    limited = search.limit_registers(source, target, config.resident * threads)
    return warp_group.retargeted(limited, target)


def _tiling(gemm: Gemm, config: WgmmaConfig) -> np.void:
    row_tiles, column_tiles = _tile_grid(gemm, config)
    *boxes, _ = counts = tensor_map.box_counts(gemm)
    *shifts, batch_shift = (extent.bit_length() - 1 for extent in tensor_map.box_shape(gemm))
    _, tap_steps, first_taps = tensor_map.tap_coordinates(gemm)
    rows, columns = tensor_map.operand_maps(gemm, config.columns)
    return _TILING(
        rows=rows.fields(),
        columns=columns.fields(),
        column_tiles=divisor(column_tiles),
        row_tiles=divisor(row_tiles),
        groups=divisor(gemm.groups),
        chunks=divisor(_tap_chunks(gemm)),
        boxes=[divisor(count) for count in per_axis(boxes, 1)],
        box_shift=[*per_axis(shifts, 0), batch_shift],
        image_step=per_axis(tensor_map.image_steps(gemm), 1),
        tap_step=per_axis(tap_steps, 0),
        first_tap=first_taps + [0] * (MAX_PHASES - len(first_taps)),
        box_count=math.prod(counts),
        split_steps=ceil_div(max(_blocks(gemm).steps), config.splits),
        tile_count=_tile_count(gemm, config),
    )


BACKEND = Wgmma()
