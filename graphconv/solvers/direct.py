"""Direct kernels, for groups so narrow that a GEMM would have little to reuse."""

from collections.abc import Sequence

from graphconv.kernels.common.strided import gpu_style
from graphconv.kernels.common.target import Target
from graphconv.kernels.direct.cpu import search
from graphconv.kernels.direct.cpu.in_place import emit_in_place, reads_in_place
from graphconv.kernels.direct.cpu.launch import emit_blocked
from graphconv.kernels.direct.gpu.launch import default_spread, emit_tiled
from graphconv.kernels.direct.gpu.tiling import Shape
from graphconv.kernels.direct.hopper.launch import emit_strips
from graphconv.kernels.direct.hopper.search import best_strips, suits_strips
from graphconv.kernels.direct.spec import Direct, direct_of
from graphconv.solvers.builder import Builder
from graphconv.solvers.config import Variant
from graphconv.solvers.convolution import Convolution
from graphconv.solvers.solver import Algorithm, Solver

_SPREADS = (0, 1, 2, 3, 4, 6, 8, 12, 24)
_RUNS, _ROWS = (2, 4, 7, 8), (1, 2, 4)
_CACHE_KIB = (96, 256)
_NARROW, _MOST_PAIRS = 32, 4096
"""Channels on a group's narrower side, and on both sides multiplied."""


def _job(conv: Convolution) -> Direct:
    sizes = (conv.batch, conv.groups, conv.channels, conv.features)
    return direct_of(conv.direction, sizes, conv.windows, (conv.x, conv.w, conv.y), conv.epilogue)


class _DirectKernels(Solver):
    """Their parameters:

    spread  0 sums a weight gradient with no workspace. Otherwise, on a GPU, it is split into this
            many work-groups for each compute unit
    cache   on a CPU, KiB for the copy of one block
    """

    algorithm = Algorithm.DIRECT

    def variants(self, conv: Convolution, target: Target) -> Sequence[Variant]:
        if conv.direction != "backward_weights" or not conv.batch:
            return [{}]
        spread = default_spread(_job(conv), target) if gpu_style(target) else 1
        return [{"spread": spread}, {"spread": 0}]

    def tuning_variants(self, conv: Convolution, target: Target) -> Sequence[Variant]:
        variants = self.variants(conv, target)
        return [*variants, *(variants[0] | {"cache": size} for size in _CACHE_KIB)]

    def emit(self, builder: Builder, conv: Convolution) -> None:
        job, target, name = _job(conv), builder.target, builder.prefix + self.name
        builder.expect(search.least_time_s(job, target))
        cache_kib = builder.option("cache") or search.CACHE_KIB
        blocking = search.best_blocking(job, target, bool(builder.option("spread")), cache_kib)
        emit_blocked(builder.tasks, name, self.name, blocking, target)


class DepthwiseSolver(_DirectKernels):
    """On a GPU, `rows` and `run` give the positions of a work-item's tile.

    With `mma`, Hopper's tensor cores do the products instead.
    """

    name = "depthwise"
    number = 1008

    def refusal(self, conv: Convolution, target: Target) -> str | None:
        if conv.channels > 1:
            return f"a group has {conv.channels} channels, not one"
        return None

    def is_favourite(self, conv: Convolution) -> bool:
        return conv.groups > 1

    def variants(self, conv: Convolution, target: Target) -> Sequence[Variant]:
        variants = super().variants(conv, target)
        if gpu_style(target) and conv.batch and suits_strips(_job(conv), target):
            return [*variants, {"mma": 1}]
        return variants

    def tuning_variants(self, conv: Convolution, target: Target) -> Sequence[Variant]:
        if not gpu_style(target):
            return super().tuning_variants(conv, target)
        first, *others = self.variants(conv, target)
        variants = [first, *(first | {"run": run} for run in _RUNS)]
        variants += [first | {"rows": rows} for rows in _ROWS]
        if conv.direction == "backward_weights":
            variants += [{"spread": spread} for spread in _SPREADS if {"spread": spread} != first]
        return variants + [variant for variant in others if variant not in variants]

    def emit(self, builder: Builder, conv: Convolution) -> None:
        job, target, name = _job(conv), builder.target, builder.prefix + self.name
        spread = builder.option("spread")
        wish = Shape(0, builder.option("rows"), builder.option("run"))
        if builder.option("mma"):
            emit_strips(builder.tasks, name, best_strips(job, target), target)
        elif gpu_style(target) or not search.fits(job, target):
            emit_tiled(builder.tasks, name, job, target, spread, wish)
        elif not builder.option("cache") and reads_in_place(job, target):
            emit_in_place(builder.tasks, name, job, target, bool(spread))
        else:
            super().emit(builder, conv)


class DirectSolver(_DirectKernels):
    name = "direct"
    number = 1023

    def refusal(self, conv: Convolution, target: Target) -> str | None:
        channels, features = conv.channels, conv.features
        if gpu_style(target):
            return "it runs only on a CPU's own back end"
        if channels == 1:
            return "a group has one channel, which depthwise takes"
        if min(channels, features) > _NARROW or channels * features > _MOST_PAIRS:
            return f"a group of {channels} by {features} channels is too wide"
        if conv.batch and not search.fits(_job(conv), target):
            return "the stride is too large"
        return None
