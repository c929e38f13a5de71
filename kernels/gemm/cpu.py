"""The CPU back end: cache blocks of register tiles, packed in local memory, with no workspace."""

from collections.abc import Iterator

from graphconv.kernels.divisor import ceil_div, round_up
from graphconv.kernels.dtypes import FLOAT32, accumulator
from graphconv.kernels.gemm.backend import Backend
from graphconv.kernels.gemm.cpu_blocks import TILE_ROWS, Core, CpuConfig, core_of, layout_of
from graphconv.kernels.gemm.cpu_cost import estimate_s
from graphconv.kernels.gemm.cpu_launch import gemm_node
from graphconv.kernels.gemm.cpu_product import Product, product_of
from graphconv.kernels.gemm.spec import Gemm
from graphconv.kernels.target import Target
from graphconv.scheduler.tasks import TaskGraph

_COLUMNS = 128
_DEPTH = 256
_MOST_ROWS = 1536
_MOST_SPLITS = 4096
_LEAST_SPLIT_DEPTH = 512


def _shape(gemm: Gemm, target: Target, transposed: bool) -> tuple[Product, Core]:
    core = core_of(target.device, gemm.dtype)
    return product_of(gemm, transposed, core.width), core


def _even_part(count: int, most: int, unit: int) -> int:
    """A multiple of `unit` that cuts `count` into the fewest equal parts of about `most`."""
    count = max(count, 1)
    return round_up(ceil_div(count, ceil_div(count, max(most // unit, 1) * unit)), unit)


def _fitted(
    gemm: Gemm, target: Target, transposed: bool, splits: int, columns: int, depth: int
) -> CpuConfig:
    """Blocks of at most `columns` and `depth` that fit the local memory and occupy every core."""
    product, core = _shape(gemm, target, transposed)
    columns, depth = min(columns, core.max_lanes), min(depth, core.max_lanes)
    while True:
        columns = _even_part(product.columns.count, columns, core.tile_columns)
        depth = _even_part(ceil_div(product.depth.count, splits), depth, core.width)
        most_rows = layout_of(product, core, columns, depth, splits).most_rows(core)
        if most_rows >= min(product.rows.count, columns // 2):
            break
        if columns > max(depth // 2, core.tile_columns):
            columns //= 2
        elif depth > core.width:
            depth //= 2
        else:
            break
    cores = target.device.compute_units
    others = gemm.groups * splits * ceil_div(product.columns.count, columns)
    blocks = ceil_div(product.rows.count, min(most_rows, _MOST_ROWS))
    if others * blocks < 8 * cores:
        blocks = round_up(others * blocks, cores) // others
    rows = min(round_up(ceil_div(product.rows.count, blocks), TILE_ROWS), most_rows)
    return CpuConfig(splits=splits, rows=rows, columns=columns, depth=depth, transposed=transposed)


def _split_counts(gemm: Gemm, target: Target) -> list[int]:
    """Splitting pays only where the result is too small to share out."""
    cores = target.device.compute_units
    if len(gemm.phases) > 1 or gemm.groups * gemm.rows * gemm.features > cores * 256 * _COLUMNS:
        return [1]
    most = gemm.reduction // _LEAST_SPLIT_DEPTH
    return sorted({1, *(max(min(count, most), 1) for count in (cores // 4, cores))})


class CpuBackend(Backend[CpuConfig]):
    config_type = CpuConfig

    def refusal(self, gemm: Gemm, target: Target) -> str | None:
        return None

    def configs(self, gemm: Gemm, target: Target) -> Iterator[CpuConfig]:
        found = {
            _fitted(gemm, target, transposed, splits, columns, depth): None
            for transposed in (False, True)
            for splits in _split_counts(gemm, target)
            for columns in (_COLUMNS, _COLUMNS // 2, _COLUMNS * 2)
            for depth in (_DEPTH, _DEPTH // 2, _DEPTH * 2)
        }
        return iter(sorted(found, key=lambda config: self.estimate_s(gemm, target, config)))

    def accepts(self, gemm: Gemm, target: Target, config: CpuConfig) -> bool:
        product, core = _shape(gemm, target, config.transposed)
        if not (0 < config.columns <= core.max_lanes and 0 < config.depth <= core.max_lanes):
            return False
        if not 0 < config.splits <= (_MOST_SPLITS if len(gemm.phases) == 1 else 1):
            return False
        if config.atomic and (config.splits == 1 or accumulator(gemm.dtype) != FLOAT32):
            return False
        layout = layout_of(product, core, config.columns, config.depth, config.splits)
        return 0 < config.rows <= layout.most_rows(core)

    def default_config(self, gemm: Gemm, target: Target, *, workspace: bool) -> CpuConfig:
        def time_s(config: CpuConfig) -> float:
            if config.splits == 1:
                return self.estimate_s(gemm, target, config)
            parts_bytes = 4 * (config.splits + 1) * gemm.groups * gemm.rows * gemm.features
            summing_s = target.launch_s + parts_bytes / target.bandwidth
            return self.estimate_s(gemm, target, config) + summing_s

        candidates = [
            _fitted(gemm, target, transposed, splits, _COLUMNS, _DEPTH)
            for transposed in (False, True)
            for splits in (_split_counts(gemm, target) if workspace else [1])
        ]
        return min(candidates, key=time_s)

    def estimate_s(self, gemm: Gemm, target: Target, config: CpuConfig) -> float:
        return estimate_s(gemm, *_shape(gemm, target, config.transposed), target, config)

    def emit(
        self, tasks: TaskGraph, name: str, gemm: Gemm, target: Target, config: CpuConfig
    ) -> None:
        product, core = _shape(gemm, target, config.transposed)
        time_s = estimate_s(gemm, product, core, target, config)
        tasks.add(gemm_node(name, gemm, product, core, config, time_s))


BACKEND = CpuBackend()
