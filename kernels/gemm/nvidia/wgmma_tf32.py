"""The back end for TF32 on Hopper: staged tiles feed `wgmma`. See wgmma_tf32.cl."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache

from graphconv.kernels.common.divisor import ceil_div
from graphconv.kernels.common.dtypes import FLOAT32
from graphconv.kernels.common.strided import Strided, memory_time_s
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.access import Walks, taps_inner
from graphconv.kernels.gemm.gpu import search
from graphconv.kernels.gemm.gpu.staged import StagedBackend, StagedConfig, table_bytes
from graphconv.kernels.gemm.nvidia import warp_group
from graphconv.kernels.gemm.nvidia.mma import row_pairs, stores_pairs
from graphconv.kernels.gemm.spec import Gemm
from graphconv.kernels.move.copy import emit_copy
from graphconv.scheduler.plan.tasks import Program, Role, TaskGraph, Tensor

_DEPTH = 32
"""One swizzled line."""
_VECTOR = 4


@dataclass(frozen=True, kw_only=True)
class Tf32Config(StagedConfig):
    backend = "wgmma_tf32"
    warp_rows: int
    stages: int
    lag: int
    pack: bool = False
    """Copy the filter to channels-last first."""

    @property
    def threads(self) -> int:
        return 32 * self.rows // self.warp_rows


def _shape(rows: int, columns: int, warp_rows: int, stages: int, resident: int) -> Tf32Config:
    return Tf32Config(
        rows=rows,
        columns=columns,
        depth=_DEPTH,
        warp_rows=warp_rows,
        stages=stages,
        lag=int(stages > 3),
        resident=resident,
    )


_DEFAULTS = (
    _shape(128, 256, 16, 4, 1),
    _shape(128, 128, 32, 3, 2),
    _shape(128, 128, 16, 5, 1),
    _shape(128, 64, 16, 3, 2),
    _shape(64, 64, 16, 3, 4),
)
_SHAPES = (
    *_DEFAULTS,
    _shape(128, 128, 16, 3, 2),
    _shape(256, 128, 32, 4, 1),
    _shape(128, 64, 16, 4, 2),
    _shape(64, 128, 16, 2, 4),
)


@lru_cache(maxsize=64)
def _packed(gemm: Gemm, name: str = "") -> Gemm:
    """`gemm` on a filter laid out as [phase, feature, group, *taps, channel]."""
    taps = tuple(max(count, 1) for count in gemm.taps)
    shape = (len(gemm.phases), gemm.features, gemm.groups, *taps, gemm.channels)
    per_phase, outer, group, *axes, _ = (math.prod(shape[i + 1 :]) for i in range(len(shape)))
    view = Strided(Tensor(name, shape, FLOAT32, Role.TEMPORARY), (outer, group, 1, *axes))
    phases = (replace(phase, filter_offset=i * per_phase) for i, phase in enumerate(gemm.phases))
    return replace(gemm, filter=view, phases=tuple(phases))


class WgmmaTf32(StagedBackend[Tf32Config]):
    source = "gemm/nvidia/wgmma_tf32.cl"
    config_type = Tf32Config
    result_vector = 2
    load_cost = 27
    ragged_store_cost = 70
    # The kernel keeps no totals, so a longer sum must be split.
    block_terms = 16384

    def refusal(self, gemm: Gemm, target: Target) -> str | None:
        if refusal := warp_group.refusal(target, self.name):
            return refusal
        if not (gemm.tf32 and gemm.dtype == FLOAT32):
            return "it takes only float32 with TF32 allowed"
        return search.split_refusal(gemm, ceil_div(gemm.reduction, self.block_terms))

    def operand_vector(self, gemm: Gemm) -> int:
        return _VECTOR

    def walks(self, gemm: Gemm) -> Walks:
        found = super().walks(gemm)
        if found.other.along_second:
            return found
        return replace(found, other=replace(found.other, vector=1))

    def shapes(self, gemm: Gemm, target: Target, *, tuning: bool) -> Iterable[Tf32Config]:
        shapes = _SHAPES if tuning else _DEFAULTS
        if self._can_pack(gemm):
            return [*shapes, *(replace(shape, pack=True) for shape in shapes)]
        return shapes

    def fewest_splits(self, gemm: Gemm) -> int:
        return ceil_div(gemm.reduction, self.block_terms)

    def needs_workspace(self, config: Tf32Config) -> bool:
        return config.pack

    def fits(self, gemm: Gemm, target: Target, config: Tf32Config) -> bool:
        cells = _DEPTH * config.columns + (_DEPTH + 4) * config.rows
        local_bytes = 4 * cells * config.stages + table_bytes(gemm, target, config)
        native = warp_group.is_native(target)
        return (
            replace(config, splits=1, atomic=False, pack=False) in _SHAPES
            and (not config.pack or self._can_pack(gemm))
            and local_bytes <= (search.HOPPER_LOCAL_BYTES if native else target.device.local_bytes)
        )

    def stores_vectors(self, gemm: Gemm) -> bool:
        return stores_pairs(gemm, self.walks(gemm))

    def defines(self, gemm: Gemm, target: Target, config: Tf32Config) -> dict[str, int | str]:
        return {
            **warp_group.defines(target, config.columns, "{%a, %b, %c, %d}, %e"),
            "WARP_ROWS": config.warp_rows,
            "WARP_COLUMNS": config.columns,
            "ROW_PAIRS": row_pairs(gemm, self.walks(gemm)),
            "STAGES": config.stages,
            "LAG": config.lag,
            "HAS_TF32_CONVERSION": 1,
        }

    def program(self, gemm: Gemm, target: Target, config: Tf32Config) -> Program:
        return warp_group.retargeted(super().program(gemm, target, config), target)

    def product_cost(self, gemm: Gemm, config: Tf32Config) -> float:
        # Copies that revisit a line still on its way are slow, as when taps count fastest.
        revisits = gemm.gathers and taps_inner(gemm) and max(gemm.taps) > 1
        return 0.064 + 0.08 * revisits

    def estimate_s(self, gemm: Gemm, target: Target, config: Tf32Config) -> float:
        if not config.pack:
            return super().estimate_s(gemm, target, config)
        packed = _packed(gemm)
        copies = sum(all(phase.taps) for phase in gemm.phases)
        copy_s = memory_time_s(2 * packed.filter.tensor.nbytes / len(gemm.phases), target)
        return super().estimate_s(packed, target, config) + copies * (copy_s + target.launch_s)

    def emit(
        self, tasks: TaskGraph, name: str, gemm: Gemm, target: Target, config: Tf32Config
    ) -> None:
        if config.pack:
            packed = _packed(gemm, f"{name}_filter")
            tensor = packed.filter.tensor
            tasks.temporary(tensor.name, tensor.shape, tensor.dtype)
            for i, phase in enumerate(gemm.phases):
                shape = (gemm.features, gemm.groups, gemm.channels, *phase.taps)
                views = (_strided(gemm, i), replace(_strided(packed, i), part=(("phase", i),)))
                emit_copy(tasks, f"{name}_pack{i}", shape, *views, target, kind="pack")
            gemm, config = packed, replace(config, pack=False)
        super().emit(tasks, name, gemm, target, config)

    def _can_pack(self, gemm: Gemm) -> bool:
        return gemm.gathers and gemm.filter.channel != 1 and gemm.channels % _VECTOR == 0


def _strided(gemm: Gemm, phase: int) -> Strided:
    view = gemm.filter
    strides = (view.outer, view.group, view.channel, *view.axes)
    return Strided(view.tensor, strides, view.offset + gemm.phases[phase].filter_offset, view.part)


BACKEND = WgmmaTf32()
