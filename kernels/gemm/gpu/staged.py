"""The host's half of staged.cl, and the base of the portable and mma back ends."""

import math
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import numpy as np

from graphconv.kernels.common.divisor import ceil_div, divisor, round_up
from graphconv.kernels.common.source import program
from graphconv.kernels.common.structs import Struct
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.access import Walks, taps_inner, walks
from graphconv.kernels.gemm.backend import GemmConfig
from graphconv.kernels.gemm.geometry import gemm_arguments, gemm_defines, per_axis
from graphconv.kernels.gemm.gpu import search
from graphconv.kernels.gemm.spec import MAX_RANK, Gemm
from graphconv.scheduler.plan.tasks import Node, Program, TaskGraph

MASK_BITS = 30
_TILING = Struct("gemm/gpu/staged.cl", "Tiling")


@dataclass(frozen=True, kw_only=True)
class StagedConfig(GemmConfig):
    rows: int
    columns: int
    depth: int
    resident: int
    """Work-groups meant to share a compute unit. On NVIDIA it caps the registers."""

    @property
    @abstractmethod
    def threads(self) -> int: ...


Staged = TypeVar("Staged", bound=StagedConfig)


class StagedBackend(search.GpuBackend[Staged]):
    source: ClassVar[str]
    result_vector: ClassVar[int]
    load_cost: ClassVar[int]
    """One load with its addressing, in float32 multiply-adds."""
    block_terms: ClassVar[int]
    """Of a long sum, between two moves into the totals."""

    @abstractmethod
    def operand_vector(self, gemm: Gemm) -> int:
        """Elements in the widest load."""

    @abstractmethod
    def fits(self, gemm: Gemm, target: Target, config: Staged) -> bool:
        """The subclass's own conditions on a configuration, local memory among them."""

    @abstractmethod
    def defines(self, gemm: Gemm, target: Target, config: Staged) -> dict[str, int | str]:
        """The parameters that the subclass's kernel adds."""

    @abstractmethod
    def product_cost(self, gemm: Gemm, config: Staged) -> float:
        """One product with its reads of local memory, in float32 multiply-adds."""

    def walks(self, gemm: Gemm) -> Walks:
        return walks(gemm, self.operand_vector(gemm), self.result_vector)

    def accepts(self, gemm: Gemm, target: Target, config: Staged) -> bool:
        sizes = (config.rows, config.columns, config.depth)
        return (
            self.valid_split(gemm, config)
            and all(8 <= size <= 256 and size.bit_count() == 1 for size in sizes)
            and self.fits(gemm, target, config)
            and max(sizes) <= config.threads <= min(target.device.max_work_group_size, 512)
            and 1 <= config.resident * config.threads <= 1024
            and can_count_depth(gemm, config)
        )

    def split_choices(self, gemm: Gemm, target: Target, config: Staged) -> Iterable[int]:
        slots = target.device.compute_units * config.resident
        most = gemm.reduction // (8 * config.depth)
        return search.filling_splits(
            tile_count(gemm, config), slots, self.fewest_splits(gemm), most
        )

    def estimate_s(self, gemm: Gemm, target: Target, config: Staged) -> float:
        """Counts instructions, with weights fitted to every configuration's time on an H200."""
        terms = sum(math.prod(phase.taps) for phase in gemm.phases) * gemm.channels
        depth = terms / len(gemm.phases) if gemm.gathers else gemm.reduction
        steps = math.ceil(depth / config.splits / config.depth)
        rounds = ceil_div(tile_count(gemm, config) * config.splits, target.device.compute_units)
        image, other, result = (found := self.walks(gemm)).image, found.other, found.result
        cells = config.rows * config.columns

        spread = 1.5 if image.stride > 1 else 1
        loads = spread * config.rows / image.vector + config.columns / other.vector
        products = cells * self.product_cost(gemm, config)
        step = config.depth * (products + self.load_cost * loads) + 130 * config.threads
        # Too few warps cannot cover each other's barriers and loads.
        warps = min(rounds, config.resident) * config.threads / 32
        scatter = min(result.stride, 8) - 1
        store = 45 / result.vector + 180 * scatter
        ends = 300 * config.threads + cells * store
        instructions = rounds * (steps * step * (1 + 8 / warps**2) + ends)
        compute_s = 2 * instructions * target.device.compute_units / target.flops
        latency_s = ceil_div(rounds, config.resident) * steps * 0.35e-6
        memory_s = search.traffic_s(gemm, target, config.splits)
        return 2e-6 + search.overlapped(max(compute_s, latency_s), memory_s, 2)

    def stores_vectors(self, gemm: Gemm) -> bool:
        """Whether a work-item holds neighbours in the direction that the result runs."""
        return True

    def program(self, gemm: Gemm, target: Target, config: Staged) -> Program:
        image, other, result = (found := self.walks(gemm)).image, found.other, found.result
        stores_vectors = not config.atomic and self.stores_vectors(gemm)
        source = program(
            self.source,
            **gemm_defines(gemm, target, config),
            **self.defines(gemm, target, config),
            ROWS=config.rows,
            COLUMNS=config.columns,
            DEPTH=config.depth,
            THREADS=config.threads,
            IMAGE_VECTOR=image.vector,
            IMAGE_ALONG_DEPTH=image.along_second,
            OTHER_VECTOR=other.vector,
            OTHER_ALONG_DEPTH=other.along_second,
            RESULT_VECTOR=result.vector if stores_vectors else 1,
            RESULT_ALONG_ROWS=result.along_second,
            MANY_TAPS=many_taps(gemm),
            FUSED=bool(gemm.epilogue),
            BLOCK_STEPS=self.block_terms // config.depth,
            ON_GPU=target.device.is_gpu,
        )
        source = gemm.epilogue.compiled_into(source)
        return search.limit_registers(source, target, config.resident * config.threads)

    def emit(self, tasks: TaskGraph, name: str, gemm: Gemm, target: Target, config: Staged) -> None:
        tasks.add(
            Node(
                name,
                "gemm",
                self.program(gemm, target, config),
                f"{self.name}_gemm",
                (*gemm_arguments(gemm, config), tiling(gemm, config)),
                (tile_count(gemm, config) * config.splits * config.threads,),
                (config.threads,),
                self.estimate_s(gemm, target, config),
            )
        )


def place_bytes(gemm: Gemm, target: Target) -> int:
    offset = 8 if gemm.span > target.offset_limit else 4
    return round_up(offset + 4 + 4 * gemm.rank * many_taps(gemm), 8)


def table_bytes(gemm: Gemm, target: Target, config: StagedConfig) -> int:
    """The size of staged.cl's DepthTable."""
    return 4 * max(4 * config.depth, 128) * place_bytes(gemm, target)


def can_count_depth(gemm: Gemm, config: StagedConfig) -> bool:
    return round_up(gemm.reduction, config.depth) + config.splits * config.depth < 2**31 - 1024


def tile_count(gemm: Gemm, config: StagedConfig) -> int:
    tiles = ceil_div(gemm.rows, config.rows) * ceil_div(gemm.features, config.columns)
    return tiles * gemm.groups * len(gemm.phases)


def _masked_taps(gemm: Gemm) -> list[int]:
    return [max(t, 1) * padded for t, padded in zip(gemm.taps, gemm.padded_axes, strict=True)]


def many_taps(gemm: Gemm) -> bool:
    return sum(_masked_taps(gemm)) > MASK_BITS


def tiling(gemm: Gemm, config: StagedConfig) -> np.void:
    bits = per_axis([] if many_taps(gemm) else _masked_taps(gemm), 0)
    first_bits = [sum(bits[:axis]) for axis in range(MAX_RANK)]
    return _TILING(
        column_tiles=divisor(ceil_div(gemm.features, config.columns)),
        row_tiles=divisor(ceil_div(gemm.rows, config.rows)),
        groups=divisor(gemm.groups),
        split_depth=round_up(ceil_div(gemm.reduction, config.splits), config.depth),
        taps_inner=taps_inner(gemm),
        spacing=[divisor(abs(d)) for d in per_axis([axis.dilation for axis in gemm.axes], 1)],
        tap_bit=first_bits,
        tap_mask=[(1 << count) - 1 << first for count, first in zip(bits, first_bits, strict=True)],
    )
