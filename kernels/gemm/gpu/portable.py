"""The back end for any GPU: local-memory tiles and register blocking. See portable.cl."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from graphconv.kernels.common.dtypes import FLOAT32, FLOAT64, accumulator
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.gpu.staged import StagedBackend, StagedConfig, table_bytes
from graphconv.kernels.gemm.spec import Gemm


@dataclass(frozen=True, kw_only=True)
class PortableConfig(StagedConfig):
    backend = "portable"
    item_rows: int
    item_columns: int

    @property
    def threads(self) -> int:
        return self.rows * self.columns // (self.item_rows * self.item_columns)


def _shape(tile: tuple[int, int, int], item: tuple[int, int], resident: int) -> PortableConfig:
    rows, columns, depth = tile
    return PortableConfig(
        rows=rows,
        columns=columns,
        depth=depth,
        item_rows=item[0],
        item_columns=item[1],
        resident=resident,
    )


_DEFAULTS = (
    _shape((128, 64, 16), (8, 8), 3),
    _shape((64, 128, 16), (8, 8), 3),
    _shape((64, 64, 8), (8, 8), 6),
    _shape((128, 16, 8), (4, 4), 6),
    _shape((32, 32, 8), (4, 4), 8),
)
_NARROW, _SMALLEST = _DEFAULTS[3:]
_BY_SUMS = {
    64: _DEFAULTS,
    32: (_shape((128, 64, 8), (8, 4), 2), _shape((64, 64, 16), (8, 4), 4), _NARROW, _SMALLEST),
    # With 64 work-items to share its loads, the smallest tile spills on Arc.
    0: (_shape((64, 64, 8), (4, 4), 3), _NARROW, _shape((64, 32, 8), (4, 4), 6)),
}
"""The defaults, by the sums that a work-item has registers for."""
_MORE = (
    _shape((128, 128, 16), (8, 8), 2),
    _shape((128, 128, 8), (16, 8), 2),
    _shape((128, 128, 16), (16, 8), 2),
    _shape((128, 128, 8), (8, 16), 2),
    _shape((128, 64, 8), (8, 8), 3),
    _shape((128, 64, 8), (8, 8), 4),
    _shape((256, 64, 8), (8, 8), 2),
    _shape((64, 64, 16), (8, 4), 4),
    _shape((64, 64, 8), (4, 4), 3),
)


def _with_short_sums(shape: PortableConfig) -> PortableConfig:
    """A second set of 64 sums leaves registers for only 256 work-items on a compute unit."""
    if shape.item_rows * shape.item_columns < 64:
        return shape
    return replace(shape, resident=max(256 // shape.threads, 1))


class Portable(StagedBackend[PortableConfig]):
    source = "gemm/gpu/portable.cl"
    config_type = PortableConfig
    result_vector = 4
    load_cost = 9
    block_terms = 768

    def refusal(self, gemm: Gemm, target: Target) -> str | None:
        return None

    def operand_vector(self, gemm: Gemm) -> int:
        return 4

    def shapes(self, gemm: Gemm, target: Target, *, tuning: bool) -> Iterable[PortableConfig]:
        room = target.device.defaults.item_sums if target.device.is_gpu else 128
        room //= 2 if gemm.dtype in (FLOAT32, FLOAT64) else 1  # a second set, or twice the size
        shapes = next(shapes for sums, shapes in _BY_SUMS.items() if sums <= room)
        if target.device.max_work_group_size < 128 and _SMALLEST not in shapes:
            shapes = (_SMALLEST,)
        if tuning:
            shapes = tuple(dict.fromkeys(_DEFAULTS + _MORE + shapes))
        if gemm.dtype == FLOAT32:
            return [_with_short_sums(s) for s in shapes if s.item_rows * s.item_columns <= 64]
        if accumulator(gemm.dtype).itemsize == 4:
            return shapes
        return [replace(shape, resident=max(1, shape.resident // 2)) for shape in shapes]

    def fits(self, gemm: Gemm, target: Target, config: PortableConfig) -> bool:
        cells = 2 * config.depth * (config.rows + config.columns + 8)
        local_bytes = cells * accumulator(gemm.dtype).itemsize + table_bytes(gemm, target, config)
        return (
            {config.item_rows, config.item_columns} <= {4, 8, 16}
            and config.item_rows <= config.rows
            and config.item_columns <= config.columns
            and config.item_rows * config.item_columns <= 128
            and config.depth <= 32
            and local_bytes <= target.device.local_bytes
        )

    def defines(self, gemm: Gemm, target: Target, config: PortableConfig) -> dict[str, int | str]:
        return {
            "ITEM_ROWS": config.item_rows,
            "ITEM_COLUMNS": config.item_columns,
            "SHORT_SUMS": gemm.dtype == FLOAT32,
        }

    def product_cost(self, gemm: Gemm, config: PortableConfig) -> float:
        reads = 1 / config.item_rows + 1 / config.item_columns
        return (1 + 1.2 * reads) * (1 if accumulator(gemm.dtype) == FLOAT32 else 2)


BACKEND = Portable()
