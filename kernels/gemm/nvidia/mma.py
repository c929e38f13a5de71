"""The back end for NVIDIA's tensor cores from sm_80, through `mma.sync`. See mma.cl."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from graphconv.kernels.common.dtypes import FLOAT32, INT8
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.access import Walks
from graphconv.kernels.gemm.gpu import search
from graphconv.kernels.gemm.gpu.staged import StagedBackend, StagedConfig, table_bytes
from graphconv.kernels.gemm.nvidia import warp_group
from graphconv.kernels.gemm.spec import Gemm


@dataclass(frozen=True, kw_only=True)
class MmaConfig(StagedConfig):
    backend = "mma"
    warp_rows: int
    warp_columns: int
    stages: int

    @property
    def threads(self) -> int:
        return 32 * self.rows * self.columns // (self.warp_rows * self.warp_columns)


def _shape(
    tile: tuple[int, int, int], warp: tuple[int, int], stages: int, resident: int
) -> MmaConfig:
    rows, columns, depth = tile
    return MmaConfig(
        rows=rows,
        columns=columns,
        depth=depth,
        warp_rows=warp[0],
        warp_columns=warp[1],
        stages=stages,
        resident=resident,
    )


# Depths are for 16-bit types. Outside Hopper, only the shallow ones fit local memory.
_DEFAULTS = (
    _shape((128, 128, 64), (64, 64), 2, 2),
    _shape((128, 128, 32), (64, 32), 2, 2),
    _shape((256, 64, 32), (64, 32), 3, 2),
    _shape((128, 64, 32), (64, 32), 2, 3),
    _shape((64, 64, 32), (32, 32), 3, 4),
    _shape((128, 16, 32), (32, 16), 2, 4),
)
_MORE = (
    _shape((128, 128, 32), (64, 64), 4, 2),
    _shape((128, 128, 32), (64, 32), 4, 2),
    _shape((128, 128, 64), (64, 32), 2, 2),
    _shape((128, 64, 64), (64, 32), 2, 3),
    _shape((64, 128, 64), (32, 64), 2, 3),
)


def _is_native(target: Target) -> bool:
    return (target.device.compute_capability or (0, 0)) >= (8, 0)


def row_pairs(gemm: Gemm, walks: Walks) -> bool:
    """The parameter ROW_PAIRS of warp_sums.cl."""
    return gemm.dtype == FLOAT32 and not walks.image.along_second


def stores_pairs(gemm: Gemm, walks: Walks) -> bool:
    return not walks.result.along_second or row_pairs(gemm, walks)


class Mma(StagedBackend[MmaConfig]):
    source = "gemm/nvidia/mma.cl"
    config_type = MmaConfig
    result_vector = 2
    load_cost = 16
    # Tensor cores truncate as they add, which costs about 2^-24 for each 16 terms.
    block_terms = 16384

    def refusal(self, gemm: Gemm, target: Target) -> str | None:
        if not _is_native(target) and target.backend != self.name:
            return "mma.sync needs an NVIDIA GPU from sm_80"
        if gemm.dtype == INT8:
            operands = self.walks(gemm).image, self.walks(gemm).other
            suits = all(walk.along_second and walk.vector > 1 for walk in operands)
            return None if suits else "int8 operands must have runs of 16 along the reduction"
        return None if gemm.tf32 and gemm.dtype == FLOAT32 else search.tensor_core_refusal(gemm)

    def operand_vector(self, gemm: Gemm) -> int:
        return 16 // gemm.dtype.itemsize

    def shapes(self, gemm: Gemm, target: Target, *, tuning: bool) -> Iterable[MmaConfig]:
        shapes = _DEFAULTS + _MORE if tuning else _DEFAULTS
        return [replace(shape, depth=shape.depth * 2 // gemm.dtype.itemsize) for shape in shapes]

    def fits(self, gemm: Gemm, target: Target, config: MmaConfig) -> bool:
        walks, packet = self.walks(gemm), self.operand_vector(gemm)
        cells = sum(
            outer * (config.depth + packet) if walk.along_second else config.depth * (outer + 8)
            for outer, walk in ((config.rows, walks.image), (config.columns, walks.other))
        )
        tile_bytes = gemm.dtype.itemsize * cells * config.stages
        has_more = warp_group.is_native(target)  # older drivers refuse more than they report
        available = search.HOPPER_LOCAL_BYTES if has_more else target.device.local_bytes
        return (
            {config.warp_rows, config.warp_columns} <= {16, 32, 64}
            and config.warp_rows <= config.rows
            and config.warp_columns <= config.columns
            and 2 * packet <= config.depth <= max(64, 8 * packet)
            and 2 <= config.stages <= 6
            and tile_bytes + table_bytes(gemm, target, config) <= available
        )

    def stores_vectors(self, gemm: Gemm) -> bool:
        return stores_pairs(gemm, self.walks(gemm))

    def defines(self, gemm: Gemm, target: Target, config: MmaConfig) -> dict[str, int | str]:
        return {
            "WARP_ROWS": config.warp_rows,
            "WARP_COLUMNS": config.warp_columns,
            "ROW_PAIRS": row_pairs(gemm, self.walks(gemm)),
            "STAGES": config.stages,
            "HAS_TF32_CONVERSION": (target.device.compute_capability or (0, 0)) >= search.HOPPER,
            "EMULATED": not _is_native(target),
        }

    def product_cost(self, gemm: Gemm, config: MmaConfig) -> float:
        reads = 1 / config.warp_rows + 1 / config.warp_columns
        return (0.06 + 0.35 * reads + 0.015 / config.stages) * gemm.dtype.itemsize


BACKEND = Mma()
