"""The CPU back end: cache blocks of register tiles, packed in local memory, with no workspace."""

from collections.abc import Iterator
from functools import cached_property

from graphconv.kernels.common.divisor import ceil_div, round_up
from graphconv.kernels.common.dtypes import FLOAT32, accumulator
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.backend import Backend
from graphconv.kernels.gemm.cpu.blocks import CpuConfig, core_of, even_part, layout_of
from graphconv.kernels.gemm.cpu.cost import estimate_s
from graphconv.kernels.gemm.cpu.dot import dot_product, in_words
from graphconv.kernels.gemm.cpu.groups import accepts_groups, estimate_groups_s, groups_config
from graphconv.kernels.gemm.cpu.in_place.blocking import InPlace
from graphconv.kernels.gemm.cpu.in_place.launch import in_place_node
from graphconv.kernels.gemm.cpu.launch import gemm_node
from graphconv.kernels.gemm.cpu.panels.blocking import Panels
from graphconv.kernels.gemm.cpu.panels.launch import emit_panels
from graphconv.kernels.gemm.cpu.product import (
    SHARED_POSITIONS,
    TILE_ROWS,
    groups_share_lines,
    product_of,
)
from graphconv.kernels.gemm.spec import Gemm
from graphconv.scheduler.plan.tasks import TaskGraph

_STRIP_VECTORS = 4096
"""The packed right operand: a quarter of the L2 cache that is usual at each vector width."""
_MOST_COLUMNS = 256
_MOST_ROWS = 1536
_MOST_SPLITS = 4096
_LEAST_SPLIT_DEPTH = 512
_UNSPLIT_RESULT = 256 * 256
"""Elements per core from which sharing out the result costs less than summing parts."""


class _Blocking:
    """Chooses blocks for one orientation of a `Gemm`."""

    def __init__(self, gemm: Gemm, target: Target, transposed: bool) -> None:
        self.given, self.target, self.transposed = gemm, target, transposed
        dot = dot_product(gemm.dtype, target)
        words = in_words(gemm, dot.channels) if dot else None
        self.gemm, self.dot = (words, dot) if words else (gemm, None)
        self.core = core_of(target.device, gemm.dtype)
        self.product = product_of(self.gemm, transposed, self.core.width)

    @property
    def panels(self) -> Panels | None:
        panels = Panels(self.gemm, self.product, self.core, self.target, self.dot)
        return panels if not self.transposed and panels.applies else None

    @cached_property
    def in_place(self) -> InPlace | None:
        in_place = InPlace(self.gemm, self.product, self.transposed, self.core, self.target)
        return in_place if in_place.applies else None

    def estimate_s(self, config: CpuConfig) -> float:
        if config.in_place and self.in_place:
            return self.in_place.time_s(config)
        if config.panels and self.panels:
            return self.panels.time_s(config) + self.panels.packing_s
        if config.groups:
            return estimate_groups_s(self.given, self.core, self.target, config)
        return estimate_s(self.gemm, self.product, self.core, self.target, config)

    def alternatives(self, splits: int) -> list[CpuConfig]:
        """The configurations of cpu/groups.cl and cpu/in_place, where those may be faster."""
        configs = [self.in_place and self.in_place.usual(splits)]
        if not self.transposed and groups_share_lines(self.gemm):
            configs.append(groups_config(self.given, self.core, self.target, splits))
        return [config for config in configs if config]

    def usual(self, splits: int) -> CpuConfig:
        # Packed across the depth, a tile's rows take up two strips, and those must stay in L1.
        # With one tile of columns nothing reads them twice.
        is_narrow = self.product.columns.count <= self.core.tile_columns
        depth = 256 if self.product.left.along_depth or is_narrow else 128
        columns = _STRIP_VECTORS * self.core.width // max(min(depth, self.product.depth.count), 1)
        return self.fitted(splits, min(columns, _MOST_COLUMNS), depth)

    def fitted(self, splits: int, columns: int, depth: int) -> CpuConfig:
        """Blocks up to `columns` and `depth` that fit the local memory and occupy every core."""
        gemm, product, core = self.gemm, self.product, self.core
        cores, copies = self.target.device.compute_units, gemm.groups * splits
        rows = max(product.rows.count, 1)
        terms = gemm.channels if product.skips_padding else ceil_div(product.depth.count, splits)
        columns, depth = min(columns, core.max_lanes), min(depth, core.max_lanes)
        while True:
            columns = even_part(product.columns.count, columns, core.tile_columns)
            depth = even_part(terms, depth, core.width)
            most_rows = layout_of(product, core, columns, depth, splits).most_rows(core)
            others = copies * max(ceil_div(product.columns.count, columns), 1)
            fits = most_rows >= min(rows, columns)
            shared = others * max(2 * rows // columns, 1) >= cores
            if columns > core.tile_columns and not (shared and (fits or depth > columns)):
                columns //= 2
            elif depth > core.width and not fits:
                depth //= 2
            else:
                break
        wanted_rows = SHARED_POSITIONS if groups_share_lines(gemm) else _MOST_ROWS
        blocks = ceil_div(rows, min(most_rows, wanted_rows))
        if others * blocks < 8 * cores:
            counts = range(blocks, blocks + 1 + ceil_div(cores, others))
            blocks = min(
                counts, key=lambda n: ceil_div(others * n, cores) * (rows / n + 2 * TILE_ROWS)
            )
        return CpuConfig(
            splits=splits,
            rows=min(round_up(ceil_div(rows, blocks), TILE_ROWS), most_rows),
            columns=columns,
            depth=depth,
            transposed=self.transposed,
        )


def takes_panels(gemm: Gemm, target: Target) -> bool:
    return _Blocking(gemm, target, transposed=False).panels is not None


def _split_counts(gemm: Gemm, target: Target) -> list[int]:
    cores = target.device.compute_units
    if len(gemm.phases) > 1 or gemm.groups * gemm.rows * gemm.features > cores * _UNSPLIT_RESULT:
        return [1]
    most = gemm.reduction // _LEAST_SPLIT_DEPTH
    counts = [cores // 4, cores]
    if not gemm.gathers and groups_share_lines(gemm):
        counts.append(_MOST_SPLITS)
    return sorted({1, *(max(min(count, most), 1) for count in counts)})


class CpuBackend(Backend[CpuConfig]):
    config_type = CpuConfig

    def refusal(self, gemm: Gemm, target: Target) -> str | None:
        return None

    def configs(self, gemm: Gemm, target: Target) -> Iterator[CpuConfig]:
        times = {
            config: blocking.estimate_s(config)
            for blocking in (_Blocking(gemm, target, transposed) for transposed in (False, True))
            for splits in _split_counts(gemm, target)
            for columns, depth in ((128, 256), (256, 128), (128, 128), (64, 256), (64, 512))
            for config in (
                blocking.usual(splits),
                blocking.fitted(splits, columns, depth),
                *blocking.alternatives(splits),
            )
        }
        if panels := (blocking := _Blocking(gemm, target, transposed=False)).panels:
            times |= {config: blocking.estimate_s(config) for config in panels.configs()}
        return iter(sorted(times, key=times.__getitem__))

    def accepts(self, gemm: Gemm, target: Target, config: CpuConfig) -> bool:
        blocking = _Blocking(gemm, target, config.transposed)
        core = blocking.core
        if not 0 < config.splits <= (_MOST_SPLITS if len(gemm.phases) == 1 else 1):
            return False
        if config.atomic and accumulator(gemm.dtype) != FLOAT32:
            return False
        if config.in_place:
            return blocking.in_place is not None and blocking.in_place.accepts(config)
        if config.panels:
            return blocking.panels is not None and blocking.panels.accepts(config)
        if config.groups:
            return accepts_groups(gemm, core, config)
        if not (0 < config.columns <= core.max_lanes and 0 < config.depth <= core.max_lanes):
            return False
        layout = layout_of(blocking.product, core, config.columns, config.depth, config.splits)
        return 0 < config.rows <= layout.most_rows(core)

    def default_config(self, gemm: Gemm, target: Target, *, workspace: bool) -> CpuConfig:
        times = {}
        for transposed in (False, True):
            blocking = _Blocking(gemm, target, transposed)
            for splits in _split_counts(gemm, target) if workspace else [1]:
                for config in (blocking.usual(splits), *blocking.alternatives(splits)):
                    times[config] = self.total_s(gemm, target, config)
            panels = blocking.panels if workspace or gemm.constant_filter else None
            if panels and panels.accepts(config := panels.usual()):
                times[config] = blocking.estimate_s(config)
        return min(times, key=times.__getitem__)

    def estimate_s(self, gemm: Gemm, target: Target, config: CpuConfig) -> float:
        return _Blocking(gemm, target, config.transposed).estimate_s(config)

    def emit(
        self, tasks: TaskGraph, name: str, gemm: Gemm, target: Target, config: CpuConfig
    ) -> None:
        blocking = _Blocking(gemm, target, config.transposed)
        if config.panels and blocking.panels:
            emit_panels(tasks, name, gemm, blocking.panels, config)
            return
        if config.in_place and blocking.in_place:
            tasks.add(in_place_node(name, blocking.in_place, config))
            return
        time_s = blocking.estimate_s(config)
        product, dot = blocking.product, blocking.dot
        if config.groups:  # that kernel takes no words
            product, dot = product_of(gemm, False, blocking.core.width), None
        tasks.add(gemm_node(name, gemm, product, blocking.core, config, time_s, dot))


BACKEND = CpuBackend()
