"""What the GPU back ends share: the search over tiles and splits, and NVIDIA's limits."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

from graphconv.kernels.common.divisor import ceil_div, round_up
from graphconv.kernels.common.dtypes import BFLOAT16, FLOAT16, accumulator
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.backend import Backend, Config
from graphconv.kernels.gemm.spec import Gemm
from graphconv.scheduler.plan.tasks import Program

HOPPER = (9, 0)
HOPPER_LOCAL_BYTES = 227 * 1024
"""What a static `local` array may take on Hopper, whose driver reports 48 KB."""
REGISTERS_PER_UNIT = 65536
MAX_SPLITS = 4096


class GpuBackend(Backend[Config]):
    """Chooses among a few tile shapes, each with the splits that fill the device, by estimate."""

    @abstractmethod
    def shapes(self, gemm: Gemm, target: Target, *, tuning: bool) -> Iterable[Config]:
        """Unsplit configurations, valid or not: those that are ever defaults, or many more."""

    @abstractmethod
    def split_choices(self, gemm: Gemm, target: Target, config: Config) -> Iterable[int]:
        """The numbers of parts worth trying with this shape."""

    def fewest_splits(self, gemm: Gemm) -> int:
        """For a kernel that cannot block a long sum by itself."""
        return 1

    def needs_workspace(self, config: Config) -> bool:
        """Whether `emit` adds a temporary."""
        return False

    def valid_split(self, gemm: Gemm, config: Config) -> bool:
        return max(self.fewest_splits(gemm), 1) <= config.splits <= _most_splits(gemm)

    def configs(self, gemm: Gemm, target: Target) -> Iterator[Config]:
        return self._candidates(gemm, target, tuning=True, workspace=True)

    def default_config(self, gemm: Gemm, target: Target, *, workspace: bool) -> Config | None:
        candidates = self._candidates(gemm, target, tuning=False, workspace=workspace)
        return min(candidates, key=partial(self.total_s, gemm, target), default=None)

    def _candidates(
        self, gemm: Gemm, target: Target, *, tuning: bool, workspace: bool
    ) -> Iterator[Config]:
        split = workspace and len(gemm.phases) == 1
        for shape in self.shapes(gemm, target, tuning=tuning):
            for splits in self.split_choices(gemm, target, shape) if split else (1,):
                config = shape if splits == 1 else replace(shape, splits=splits)
                if self.accepts(gemm, target, config) and (
                    workspace or not self.needs_workspace(config)
                ):
                    yield config


def result_bytes(gemm: Gemm, splits: int) -> int:
    dtype = gemm.result.tensor.dtype if splits == 1 else accumulator(gemm.dtype)
    return splits * gemm.groups * gemm.rows * gemm.features * dtype.itemsize


def traffic_s(gemm: Gemm, target: Target, splits: int) -> float:
    parts = result_bytes(gemm, splits) if splits > 1 else 0
    return (gemm.traffic_bytes + 1.3 * parts) / target.bandwidth


def overlapped(first: float, second: float, sharpness: float) -> float:
    """Two times that partly overlap: their sum at sharpness 1, and towards the larger above."""
    return math.pow(first**sharpness + second**sharpness, 1 / sharpness)


def _most_splits(gemm: Gemm) -> int:
    return MAX_SPLITS if len(gemm.phases) == 1 else 1


def split_refusal(gemm: Gemm, fewest_splits: int) -> str | None:
    return "the reduction is too long to split" if fewest_splits > _most_splits(gemm) else None


def filling_splits(tiles: int, slots: int, fewest: int, most: int) -> list[int]:
    """The splits that come closest to filling `slots` work-groups in a few whole rounds."""
    fills = {1, *(min(int(rounds * slots / tiles), most) for rounds in (0.5, 1, 2, 3))}
    if fewest > 1:
        fills.add(ceil_div(fewest * tiles, slots) * slots // tiles)
    return sorted({min(splits, MAX_SPLITS) for splits in fills if splits >= max(fewest, 1)})


def tensor_core_refusal(gemm: Gemm) -> str | None:
    if gemm.dtype not in (FLOAT16, BFLOAT16):
        return f"tensor cores take float16 and bfloat16, not {gemm.dtype}"
    return None


def register_limit(threads: int) -> int:
    """Each quarter of an NVIDIA compute unit has its own registers, and takes whole warps."""
    return min(255, REGISTERS_PER_UNIT // round_up(threads, 128) // 8 * 8)


def limit_registers(program: Program, target: Target, threads: int) -> Program:
    """Cap NVIDIA's registers so that `threads` work-items fit one compute unit."""
    if target.device.compute_capability is None:
        return program
    limit = register_limit(threads)
    return replace(
        program,
        defines=(*program.defines, ("REGISTER_LIMIT", str(limit))),
        options=(f"-cl-nv-maxrregcount={limit}",),
    )
