"""Operations whose cells come from other places of one input: pads, pools, resizes and gathers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from graphconv.graph.operations.map import spread
from graphconv.graph.operations.operation import Arrangement, Site, StridedComputation
from graphconv.graph.strides import natural, order_of, strides_in
from graphconv.graph.tensor import GraphTensor
from graphconv.kernels.common.expression import Number
from graphconv.kernels.common.strided import Strided
from graphconv.kernels.map.gather import emit_gather
from graphconv.kernels.map.pad import emit_pad
from graphconv.kernels.map.resize import Sampling, emit_resize
from graphconv.kernels.reduce.pool import PoolAxis, emit_pool
from graphconv.scheduler.plan.tasks import TaskGraph

if TYPE_CHECKING:
    from graphconv.graph.passes.layouts import Layouts
    from graphconv.graph.passes.rewriter import Rewriter


@dataclass(frozen=True, eq=False)
class Pad(StridedComputation):
    widths: tuple[tuple[int, int], ...]
    mode: str
    value: Number

    @property
    def adds_zeros(self) -> bool:
        return self.mode == "constant" and self.value == Number(0, self.value.dtype)

    def simplified(self, rewriter: Rewriter) -> GraphTensor | None:
        return None if any(map(any, self.widths)) else self.inputs[0]

    def add_nodes(
        self, tasks: TaskGraph, inputs: list[Strided], outputs: list[Strided], site: Site
    ) -> None:
        shape, views = self.inputs[0].shape, (inputs[0], outputs[0])
        mode, value = self.mode, self.value.value
        emit_pad(tasks, "", shape, self.widths, *views, site.target, mode=mode, value=value)


@dataclass(frozen=True, eq=False)
class Pool(StridedComputation):
    windows: tuple[PoolAxis | None, ...]
    mode: str
    counts_padding: bool

    @property
    def label(self) -> str:
        return f"{self.mode} pool"

    def add_nodes(
        self, tasks: TaskGraph, inputs: list[Strided], outputs: list[Strided], site: Site
    ) -> None:
        emit = partial(
            emit_pool,
            name="",
            source_shape=self.inputs[0].shape,
            axes=self.windows,
            source=inputs[0],
            destination=outputs[0],
            target=site.target,
            mode=self.mode,
            count_padding=self.counts_padding,
        )
        emit(tasks, split=site.has_room(emit))


@dataclass(frozen=True, eq=False)
class Resize(StridedComputation):
    samplings: tuple[Sampling | None, ...]
    mode: str
    rounding: str

    def add_nodes(
        self, tasks: TaskGraph, inputs: list[Strided], outputs: list[Strided], site: Site
    ) -> None:
        shape, views = self.inputs[0].shape, (inputs[0], outputs[0])
        mode, rounding = self.mode, self.rounding
        emit_resize(
            tasks, "", shape, self.samplings, *views, site.target, mode=mode, rounding=rounding
        )


@dataclass(frozen=True, eq=False)
class Gather(StridedComputation):
    """The inputs are a source and indices, which choose along `axis` and broadcast on the rest."""

    axis: int

    @property
    def moved_bytes(self) -> int:
        return self.inputs[1].nbytes + 2 * self.result.nbytes

    def arranged(self, layouts: Layouts) -> Arrangement:
        source, shape = self.inputs[0], self.result.shape
        order = (
            natural(len(shape)) if source in layouts.fixed else order_of(layouts.strides[source])
        )
        return Arrangement(self, (None, None), (strides_in(shape, order),))

    def add_nodes(
        self, tasks: TaskGraph, inputs: list[Strided], outputs: list[Strided], site: Site
    ) -> None:
        axis, shape = self.axis, self.result.shape
        source, indices = spread(self.inputs, inputs, len(shape))
        length, stride = self.inputs[0].shape[axis], source.strides[axis]
        source = replace(source, strides=(*source.strides[:axis], 0, *source.strides[axis + 1 :]))
        views = source, indices, outputs[0]
        emit_gather(tasks, "", shape, *views, site.target, length=length, stride=stride)
