"""Two convolutions of one image in one launch. Only `passes/siblings.py` makes it."""

import math
from dataclasses import dataclass, replace

from graphconv.graph.operations.blocks import Block
from graphconv.graph.operations.map import spread
from graphconv.graph.operations.operation import Site
from graphconv.graph.strides import permuted, strides_in
from graphconv.kernels.common.expression import Expression
from graphconv.kernels.common.strided import Strided, dense_strides
from graphconv.kernels.common.target import Target
from graphconv.kernels.epilogue import Chain, Frame
from graphconv.kernels.gemm.lowering import GemmPolicy, default_config
from graphconv.kernels.gemm.spec import Axis, Form, Gemm, Phase
from graphconv.scheduler.plan.tasks import Role, TaskGraph, Tensor
from graphconv.solvers.builder import Builder
from graphconv.solvers.chains import epilogue_of
from graphconv.solvers.config import SolverConfig


@dataclass(frozen=True, eq=False)
class Siblings(Block):
    """Each is a phase of one GEMM, and so meets only its own taps.

    The inputs are x, the filters as [feature, tap, channel], and those of `after` from operand 1
    on. The two results follow each other along the batch.
    """

    axes: tuple[Axis, ...]
    phases: tuple[Phase, Phase]
    """The first has a single tap, or as many as the second."""
    after: Expression

    def summary(self) -> tuple[str, str]:
        features, _, channels = self.inputs[1].shape
        filters = ", ".join("x".join(map(str, phase.taps)) for phase in self.phases)
        image = "x".join(map(str, (self.inputs[0].shape[0], *(axis.size for axis in self.axes))))
        return "conv, conv", f"{filters} {channels}->{features} on {image}"

    @property
    def flops(self) -> int:
        positions = self.inputs[0].shape[0] * math.prod(self.phases[0].positions)
        return 2 * positions * self.inputs[1].size

    def pays(self, target: Target) -> bool:
        """Whether it takes the device no longer than two launches, whose sums could be split."""
        views = [
            Strided(Tensor(str(i), v.shape, v.dtype, Role.TEMPORARY), strides_in(v.shape, order))
            for i, (v, order) in enumerate(
                zip(self.inputs + self.outputs, self.orders, strict=True)
            )
        ]
        both = self._gemm(views[0], views[1], views[-1])
        gemms = both, *(replace(both, phases=(phase,)) for phase in self.phases)
        joined_s, *apart_s = (default_config(gemm, target, GemmPolicy())[1] for gemm in gemms)
        return joined_s <= sum(apart_s)

    def add_nodes(
        self, tasks: TaskGraph, inputs: list[Strided], outputs: list[Strided], site: Site
    ) -> None:
        (x, filters, *others), (y,), result = inputs, outputs, self.result
        gemm = self._gemm(x, filters, y)
        shape = (result.shape[0], 1, gemm.features, *gemm.positions)
        operands = tuple(map(self._indexed, spread(self.inputs[2:], others, result.ndim)))
        frame = Frame(shape, gemm.grid.strides, gemm.grid.offset)
        gemm = replace(gemm, epilogue=epilogue_of(Chain(self.after, operands), frame, None))

        def emit(tasks: TaskGraph, lean: int = 0) -> None:
            Builder(tasks, site.target, SolverConfig(lean=lean)).gemm("gemm", gemm)

        emit(tasks, lean=int(not site.has_room(emit)))

    def _gemm(self, x: Strided, filters: Strided, y: Strided) -> Gemm:
        features, taps, channels = self.inputs[1].shape
        tap_strides = dense_strides((*self.phases[1].taps, channels))[:-1]
        return Gemm(
            Form.GATHER,
            self.inputs[0].shape[0],
            1,
            channels,
            features,
            self.axes,
            self.phases,
            image=self._indexed(x),
            filter=replace(filters, strides=(taps * channels, 0, 1, *tap_strides)),
            grid=self._indexed(y),
        )

    def _indexed(self, image: Strided) -> Strided:
        """By the indices [outer, group, channel, *axes]."""
        outer, *axes, channel = permuted(image.strides, self.orders[-1])
        return replace(image, strides=(outer, 0, channel, *axes))
