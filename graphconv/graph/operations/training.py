"""The primitives that only training needs. `Graph` has no methods for them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from graphconv.graph.operations.map import spread
from graphconv.graph.operations.operation import Arrangement, Site, StridedComputation
from graphconv.graph.operations.views import View
from graphconv.graph.strides import Order, Strides, agree, is_whole, order_of, strides_in
from graphconv.graph.tensor import GraphTensor
from graphconv.kernels.common.expression import Expression
from graphconv.kernels.common.strided import Strided, dense_strides
from graphconv.kernels.training.paired_sums import emit_paired_sums, rows_of
from graphconv.kernels.training.taps import Taps, emit_taps
from graphconv.problem.options import Shape
from graphconv.scheduler.plan.tasks import TaskGraph

if TYPE_CHECKING:
    from graphconv.graph.lowering.emitter import Emitter
    from graphconv.graph.passes.layouts import Layouts
    from graphconv.graph.passes.rewriter import Rewriter


@dataclass(frozen=True, eq=False)
class PairedSums(StridedComputation):
    """Each result keeps every axis, after a first one for its rows."""

    shape: Shape
    axes: tuple[int, ...]
    terms: tuple[Expression, ...]
    rows: tuple[tuple[Expression, ...], ...]
    """Of each result. They and the terms are as `emit_paired_sums` takes them."""

    @property
    def label(self) -> str:
        return "two sums"

    def arranged(self, layouts: Layouts) -> Arrangement:
        outputs = tuple(dense_strides(value.shape) for value in self.outputs)
        return Arrangement(self, (None,) * len(self.inputs), outputs)

    def takes_gaps(self, index: int, view: Strided) -> bool:
        shape = (self.inputs + self.outputs)[index].shape
        return index < len(self.inputs) or agree(shape, view.strides, dense_strides(shape))

    def add_nodes(
        self, tasks: TaskGraph, inputs: list[Strided], outputs: list[Strided], site: Site
    ) -> None:
        strides = dense_strides(self.outputs[0].shape)
        pairs = zip(outputs, self.rows, strict=True)
        results = [
            row for view, rows in pairs for row in rows_of(replace(view, strides=strides), rows)
        ]
        emit = partial(
            emit_paired_sums,
            name="",
            shape=self.shape,
            axes=self.axes,
            terms=self.terms,
            operands=spread(self.inputs, inputs, len(self.shape)),
            results=results,
            target=site.target,
        )
        emit(tasks, split=site.has_room(emit))


@dataclass(frozen=True, eq=False)
class Resample(StridedComputation):
    tables: tuple[tuple[int, Taps], ...]
    """Each with its axis."""
    mode: str

    def add_nodes(
        self, tasks: TaskGraph, inputs: list[Strided], outputs: list[Strided], site: Site
    ) -> None:
        shape, tables = self.result.shape, dict(self.tables)
        emit_taps(tasks, "", shape, tables, inputs, outputs[0], site.target, mode=self.mode)


@dataclass(eq=False)
class Stored:
    """Planning notes here in which order a value's cells were handed over."""

    order: Order = ()


@dataclass(frozen=True, eq=False)
class InMemoryOrder(View):
    """The cells as they happen to lie, on one axis, so that a later plan gets them with no copy."""

    stored: Stored
    order: Order = ()

    def strides(self, source: Strides) -> Strides:
        return (1,)

    def simplified(self, rewriter: Rewriter) -> GraphTensor | None:
        return None

    def arranged(self, layouts: Layouts) -> Arrangement:
        chosen = self.changed(order=order_of(layouts.strides[self.source]))
        return Arrangement(chosen, (None,), ((1,),))

    def places(self, emitter: Emitter) -> Iterable[tuple[GraphTensor, Strided]]:
        if place := emitter.offers.get(self.result):
            yield self.source, replace(place, strides=strides_in(self.source.shape, self.order))

    def emit(self, emitter: Emitter) -> None:
        view, self.stored.order = emitter.views[self.source], self.order
        if not is_whole(view, self.source.shape, self.order):
            view = emitter.copied(self.source, self.order)
        emitter.views[self.result] = replace(view, strides=(1,))
