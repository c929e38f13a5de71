"""Direct kernels for one input channel per group, where a GEMM would have nothing to reuse."""

from collections.abc import Sequence

from graphconv.kernels.common.target import Target
from graphconv.kernels.depthwise.launch import emit_depthwise
from graphconv.kernels.depthwise.tiling import Depthwise
from graphconv.solvers.builder import Builder
from graphconv.solvers.config import Variant
from graphconv.solvers.convolution import Convolution
from graphconv.solvers.solver import Algorithm, Solver

_SPREADS = (6, 1, 0)
_TUNING_SPREADS = (3, 12, 24)
_TUNING_RUNS = (2, 4, 8)


class DepthwiseSolver(Solver):
    """Its parameters:

    run      neighbouring positions that a work-item takes at a time
    spread   work-groups per compute unit that a weight gradient is split into, in the workspace
    """

    name = "depthwise"
    number = 1008
    algorithm = Algorithm.DIRECT

    def refusal(self, conv: Convolution, target: Target) -> str | None:
        if conv.channels > 1:
            return f"a group has {conv.channels} channels, not one"
        return None

    def is_favourite(self, conv: Convolution) -> bool:
        return conv.groups > 1

    def variants(self, conv: Convolution, target: Target) -> Sequence[Variant]:
        if conv.direction != "backward_weights":
            return [{}]
        return [{"spread": spread} for spread in _SPREADS]

    def tuning_variants(self, conv: Convolution, target: Target) -> Sequence[Variant]:
        variants = list(self.variants(conv, target))
        runs = [variants[0] | {"run": run} for run in _TUNING_RUNS]
        if conv.direction == "backward_weights":
            variants += [{"spread": spread} for spread in _TUNING_SPREADS]
        return variants + runs

    def emit(self, builder: Builder, conv: Convolution) -> None:
        sizes = (conv.batch, conv.groups, conv.features, conv.windows)
        job = Depthwise(conv.direction, *sizes, conv.x, conv.w, conv.y, conv.epilogue)
        options = {name: builder.option(name) for name in ("run", "spread")}
        emit_depthwise(builder.tasks, builder.prefix + "depthwise", job, builder.target, **options)
