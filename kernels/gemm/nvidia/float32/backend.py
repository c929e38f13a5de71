"""The host's half of gemm.cl, which the back ends in exact.py and tf32.py are built on."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import ClassVar, TypeVar

import numpy as np

from graphconv.kernels.common.divisor import ceil_div, divisor, round_up
from graphconv.kernels.common.source import program
from graphconv.kernels.common.structs import Struct
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.access import Walks, taps_inner, walks
from graphconv.kernels.gemm.geometry import gemm_arguments, gemm_defines, geometry
from graphconv.kernels.gemm.gpu import search, staged
from graphconv.kernels.gemm.nvidia import warp_group
from graphconv.kernels.gemm.spec import Gemm
from graphconv.scheduler.plan.tasks import Node, Program, TaskGraph, read, write

DEPTH = 32
_PRODUCERS = 128
_PACKED_COLUMNS = 32
_MOST_STAGES = 8
_FEW_SPLITS = 9
_PACKING = Struct("gemm/nvidia/float32/pieces.cl", "Packing")
_SCHEDULE = Struct("gemm/nvidia/float32/gemm.cl", "Schedule")


@dataclass(frozen=True, kw_only=True)
class Float32Config(staged.StagedConfig):
    always_packs = True
    depth: int = DEPTH
    resident: int = 1
    swap: bool = False
    """In a pointwise CORRELATE, pack the image and take the grid through registers."""
    balanced: bool = False
    """With two splits, cut each tile where that gives all work-groups equally many steps."""

    @property
    def threads(self) -> int:
        return 2 * self.rows + _PRODUCERS


Config = TypeVar("Config", bound=Float32Config)


def _can_swap(gemm: Gemm) -> bool:
    is_pointwise = max(gemm.taps) == 1 and not any(gemm.phases[0].origin) and not gemm.padded
    return not gemm.gathers and is_pointwise and all(axis.stride == 1 for axis in gemm.axes)


def _oriented(gemm: Gemm, config: Float32Config) -> Gemm:
    if not config.swap:
        return gemm
    (phase,) = gemm.phases
    return replace(
        gemm,
        channels=gemm.features,
        features=gemm.channels,
        phases=(replace(phase, grid_offset=0),),
        image=replace(gemm.grid, offset=gemm.grid.offset + phase.grid_offset),
        grid=gemm.image,
        filter=gemm.filter.restrided(outer=gemm.filter.channel, channel=gemm.filter.outer),
    )


def _walks(gemm: Gemm) -> Walks:
    """A planar image is read along its positions, even where its taps are as close."""
    found = walks(gemm, 4, 2)
    if found.image.vector == 1 and (
        gemm.channels == 1 or gemm.image.channel > min(gemm.image.axes)
    ):
        return replace(found, image=replace(found.image, along_second=not gemm.gathers))
    return found


def _run_steps(gemm: Gemm, target: Target, config: Float32Config) -> int:
    """Of one work-group, if they are balanced."""
    steps = ceil_div(gemm.reduction, DEPTH)
    return max(
        ceil_div(steps * staged.tile_count(gemm, config), target.device.compute_units), steps
    )


def _is_balanced(config: Float32Config) -> bool:
    return config.balanced and config.splits == 2


def _padded_columns(gemm: Gemm, config: Float32Config) -> int:
    return round_up(gemm.features, config.columns)


def _pack_groups(gemm: Gemm, config: Float32Config) -> int:
    blocks = _padded_columns(gemm, config) // _PACKED_COLUMNS * ceil_div(gemm.reduction, DEPTH)
    return blocks * gemm.groups * len(gemm.phases)


class Float32Backend(search.GpuBackend[Config]):
    pieces: ClassVar[int]
    cell_bytes: ClassVar[int]
    """Of the packed operand."""
    product_clocks: ClassVar[float]
    """Of the tensor cores, for one cell of a tile and one step."""
    tiles: ClassVar[tuple[tuple[int, int], ...]]

    def shapes(self, gemm: Gemm, target: Target, *, tuning: bool) -> Iterable[Config]:
        swaps = (False, True) if _can_swap(gemm) else (False,)
        plain = [self.config_type(rows=r, columns=c, swap=s) for r, c in self.tiles for s in swaps]
        return [*plain, replace(plain[0], balanced=True)]

    def split_choices(self, gemm: Gemm, target: Target, config: Config) -> Iterable[int]:
        tiles, units = (
            staged.tile_count(_oriented(gemm, config), config),
            target.device.compute_units,
        )
        if config.balanced:
            return [2] if units < tiles < 4 * units else []
        most = gemm.reduction // (4 * DEPTH)
        fewest = self.fewest_splits(gemm)
        # Steps are long here, so a few more parts cost less than a round that is partly empty.
        few = range(max(fewest, 1), min(most, _FEW_SPLITS) + 1) if tiles < 4 * units else ()
        return sorted({*search.filling_splits(tiles, units, fewest, most), *few})

    def needs_workspace(self, config: Config) -> bool:
        return True

    def accepts(self, gemm: Gemm, target: Target, config: Config) -> bool:
        if (config.rows, config.columns) not in self.tiles or (config.swap and not _can_swap(gemm)):
            return False
        gemm = _oriented(gemm, config)
        return (
            (config.depth, config.resident) == (DEPTH, 1)
            and self.valid_split(gemm, config)
            and staged.can_count_depth(gemm, config)
            and max(_pack_groups(gemm, config), staged.tile_count(gemm, config) * config.splits)
            < 2**30
            and self._stages(gemm, target, config) >= 2
            and (not _is_balanced(config) or self._can_balance(gemm, target, config))
        )

    def _can_balance(self, gemm: Gemm, target: Target, config: Config) -> bool:
        """One part may be a tile's whole sum."""
        steps = _run_steps(gemm, target, config) * target.device.compute_units
        return self.fewest_splits(gemm) <= 1 and steps < 2**30

    def estimate_s(self, gemm: Gemm, target: Target, config: Config) -> float:
        gemm = _oriented(gemm, config)
        if gemm.constant_filter and gemm.gathers:
            return self._gemm_s(gemm, target, config)
        return (
            self._pack_s(gemm, target, config)
            + target.launch_s
            + self._gemm_s(gemm, target, config)
        )

    def emit(self, tasks: TaskGraph, name: str, gemm: Gemm, target: Target, config: Config) -> None:
        gemm = _oriented(gemm, config)
        found, native = _walks(gemm), warp_group.is_native(target)
        threads = config.threads - (0 if native else _PRODUCERS)
        source = self._program(gemm, target, config, threads)
        size = self._packed_bytes(gemm, config)
        packed = tasks.temporary(f"{name}.packed", (size,), np.dtype(np.uint8))
        tiling = staged.tiling(gemm, config)
        packing = _PACKING(
            column_blocks=divisor(_padded_columns(gemm, config) // _PACKED_COLUMNS),
            steps=divisor(ceil_div(gemm.reduction, DEPTH)),
            along_depth=found.other.along_second,
        )
        other = read(gemm.other.tensor, gemm.other.part)
        tasks.add(
            Node(
                f"{name}_pack",
                "pack",
                source,
                "pack_pieces",
                (other, write(packed), geometry(gemm, config.splits), tiling, packing),
                (_pack_groups(gemm, config) * 4 * _PACKED_COLUMNS,),
                (4 * _PACKED_COLUMNS,),
                self._pack_s(gemm, target, config),
                effect=self._packed_filter(gemm, config) if gemm.gathers else None,
            )
        )
        tiles = staged.tile_count(gemm, config) * config.splits
        schedule = _SCHEDULE(
            tile_count=tiles,
            run_steps=_run_steps(gemm, target, config) if _is_balanced(config) else 0,
            tile_steps=divisor(ceil_div(gemm.reduction, DEPTH)),
        )
        tasks.add(
            Node(
                name,
                "gemm",
                source,
                "float32_gemm",
                (*gemm_arguments(gemm, config), tiling, read(packed), packing, schedule),
                (min(tiles, target.device.compute_units) * threads,),
                (threads,),
                self._gemm_s(gemm, target, config),
            )
        )

    def _packed_filter(self, gemm: Gemm, config: Config) -> str:
        """What `pack_pieces` takes from a GATHER, which leaves out the image and the batch."""
        counts = gemm.groups, gemm.features, gemm.channels, _padded_columns(gemm, config)
        phases = [(phase.taps, phase.filter_offset) for phase in gemm.phases]
        view = gemm.filter
        return repr((self.pieces, counts, phases, taps_inner(gemm), view.strides, view.offset))

    def _packed_bytes(self, gemm: Gemm, config: Config) -> int:
        return _pack_groups(gemm, config) * _PACKED_COLUMNS * DEPTH * self.cell_bytes

    def _stages(self, gemm: Gemm, target: Target, config: Config) -> int:
        native = warp_group.is_native(target)
        room = (search.HOPPER_LOCAL_BYTES if native else target.device.local_bytes) - 2048
        room -= (config.rows + _PRODUCERS) * staged.place_bytes(gemm, target) + 16 * _MOST_STAGES
        stage = 4 * (DEPTH + 4) * config.rows + DEPTH * self.cell_bytes * config.columns
        return min(room // stage, _MOST_STAGES if native else 2)

    def _program(self, gemm: Gemm, target: Target, config: Config, threads: int) -> Program:
        image, result = (found := _walks(gemm)).image, found.result
        pairs = result.vector > 1 and not config.atomic
        # The sums, and any totals, pass an equal share of the registers.
        moves_registers = config.columns * min(self.pieces, 2) > 128 and config.rows > 64
        source = program(
            "gemm/nvidia/float32/gemm.cl",
            **gemm_defines(gemm, target, config),
            **warp_group.defines(target, config.columns, "{%a, %b, %c, %d}, %e"),
            ROWS=config.rows,
            COLUMNS=config.columns,
            DEPTH=DEPTH,
            THREADS=threads,
            IMAGE_VECTOR=image.vector,
            IMAGE_ALONG_DEPTH=image.along_second,
            OTHER_VECTOR=1,
            OTHER_ALONG_DEPTH=1,
            RESULT_VECTOR=2 if pairs else 1,
            RESULT_ALONG_ROWS=pairs and result.along_second,
            ROW_PAIRS=pairs and result.along_second,
            MANY_TAPS=staged.many_taps(gemm),
            FUSED=bool(gemm.epilogue),
            ON_GPU=target.device.is_gpu,
            WARP_ROWS=16,
            WARP_COLUMNS=config.columns,
            PIECES=self.pieces,
            STAGES=self._stages(gemm, target, config),
            BALANCED=_is_balanced(config),
            PRODUCER_REGISTERS=72,
            CONSUMER_REGISTERS=216 if moves_registers else 0,
        )
        source = search.limit_registers(gemm.epilogue.compiled_into(source), target, threads)
        return warp_group.retargeted(source, target)

    def _pack_s(self, gemm: Gemm, target: Target, config: Config) -> float:
        size = self._packed_bytes(gemm, config)
        return 1e-6 + size * (1 + 4 / self.cell_bytes) / target.bandwidth

    def _gemm_s(self, gemm: Gemm, target: Target, config: Config) -> float:
        """The constants, in clocks, are fitted to 565 timings of `wgmma_f32` on an H200."""
        terms = sum(math.prod(phase.taps) for phase in gemm.phases) * gemm.channels
        depth = terms / len(gemm.phases) if gemm.gathers else gemm.reduction
        steps = math.ceil(depth / config.splits / DEPTH)
        tiles = staged.tile_count(gemm, config) * config.splits
        rounds = ceil_div(tiles, target.device.compute_units)
        image, result = (found := _walks(gemm)).image, found.result
        cells = config.rows * config.columns
        multiply = cells * self.product_clocks * (2.47 if config.rows == 64 else 1.57)
        load = 5.8 if image.vector > 1 else 5.1 + 5.8 * min(image.stride, 8)
        step = search.overlapped(multiply + 2.1 * config.rows, load * config.rows, 3)
        scatter = min(result.stride, 8) - 1
        store = 200 + cells * (0.17 + 0.56 * (result.vector == 1) + 0.36 * scatter)
        in_turn = _run_steps(gemm, target, config) if _is_balanced(config) else rounds * steps
        clocks = in_turn * step + rounds * store
        memory_s = search.traffic_s(gemm, target, config.splits)
        return 3e-6 + search.overlapped(clocks / target.clock_hz, memory_s, 3)
