"""Work over whole axes: reductions, and the operations on rows that keep a value for each cell."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from graphconv.graph.operations.map import Map, fits_a_kernel, number_words, renumbered, spread
from graphconv.graph.operations.operation import Operation, Site, StridedComputation
from graphconv.graph.operations.views import Reshape, reshape
from graphconv.graph.strides import refined
from graphconv.graph.tensor import GraphTensor
from graphconv.kernels.common.dtypes import INT64, accumulator, is_float
from graphconv.kernels.common.expression import Expression, Operand, cast, substitute
from graphconv.kernels.common.strided import Strided
from graphconv.kernels.map.traversal import MAX_AXES
from graphconv.kernels.reduce.reductions import emit_reduction
from graphconv.kernels.reduce.rows import emit_rows
from graphconv.problem.options import Shape
from graphconv.scheduler.plan.tasks import DType, TaskGraph

if TYPE_CHECKING:
    from graphconv.graph.passes.rewriter import Rewriter


@dataclass(frozen=True, eq=False)
class OverAxes(StridedComputation):
    """The result keeps every axis."""

    kind: str
    shape: Shape
    """Of the cells that it goes over, which are `before` of the inputs."""
    axes: tuple[int, ...]
    before: Expression
    after: Expression | None = None
    """Of the inputs, and then of what the axes give, as one more operand."""

    takes_epilogue = True

    @property
    def label(self) -> str:
        return self.kind

    def simplified(self, rewriter: Rewriter) -> GraphTensor | None:
        """Go over the axes that a reshape has merged, which in channels-last would take a copy.

        That is how exporters write a group norm.
        """
        x, merge = self.inputs[0], rewriter.writer(self.inputs[0])
        is_plain = self.inputs == (x,) and not self.after and not self.kind.startswith("arg")
        if not isinstance(merge, Reshape) or not is_plain or x.shape != self.shape or not x.size:
            return None
        splits = refined(self.shape, merge.source.shape) or []
        owners = [axis for axis, sizes in enumerate(splits) for _ in sizes]
        if not x.ndim < len(owners) <= MAX_AXES:
            return None
        shape = tuple(size for sizes in splits for size in sizes)
        kept = (
            n if self.result.shape[axis] > 1 else 1 for n, axis in zip(shape, owners, strict=True)
        )
        result = GraphTensor(self.result.name, tuple(kept), self.result.dtype)
        axes = tuple(axis for axis, owner in enumerate(owners) if owner in self.axes)
        inputs = (rewriter.add(reshape(x, shape)),)
        finer = self.changed(inputs=inputs, outputs=(result,), shape=shape, axes=axes)
        return rewriter.add(reshape(rewriter.keep(finer), self.result.shape))

    def followed_by(self, chain: Map) -> Operation | None:
        inputs = tuple(dict.fromkeys(self.inputs + chain.inputs))
        inputs = tuple(value for value in inputs if value is not self.result)
        before = renumbered(self.before, self.inputs, inputs)
        after = renumbered(chain.expression, chain.inputs, (*inputs, self.result))
        if self.after or not fits_a_kernel(len(inputs), number_words(before) + number_words(after)):
            return None
        return self.changed(inputs=inputs, outputs=chain.outputs, before=before, after=after)

    def preceded_by(self, chain: Map) -> Operation | None:
        if chain.result.shape != self.shape or not chain.inputs:
            return None
        inputs = tuple(
            v for v in dict.fromkeys(chain.inputs + self.inputs) if v is not chain.result
        )
        numbers = {value: Operand(index, value.dtype) for index, value in enumerate(inputs)}
        inlined = renumbered(chain.expression, chain.inputs, inputs)
        new = {index: numbers.get(value, inlined) for index, value in enumerate(self.inputs)}
        before, after = substitute(self.before, new), self.after
        if self.kind.startswith("arg") and is_float(before.dtype):
            before = cast(before, accumulator(before.dtype))  # which rounds, and so decides ties
        if after:
            own = Operand(len(inputs), self.core_type)
            after = substitute(after, new | {len(self.inputs): own})
        if not fits_a_kernel(len(inputs), number_words(before) + number_words(after)):
            return None
        return self.changed(inputs=inputs, before=before, after=after)

    @property
    def core_type(self) -> DType:
        """Of what the axes give."""
        return INT64 if self.kind.startswith("arg") else self.before.dtype


class Reduce(OverAxes):
    writes_any_order = True

    def add_nodes(
        self, tasks: TaskGraph, inputs: list[Strided], outputs: list[Strided], site: Site
    ) -> None:
        emit_reduction(
            tasks,
            name="",
            shape=self.shape,
            axes=self.axes,
            reduction=self.kind,
            expression=self.before,
            operands=spread(self.inputs, inputs, len(self.shape)),
            destination=outputs[0],
            target=site.target,
            after=self.after,
            workspace_limit=site.workspace_limit,
        )


@dataclass(frozen=True, eq=False)
class Rows(OverAxes):
    """Softmax and the norms."""

    eps: float = 0.0

    def add_nodes(
        self, tasks: TaskGraph, inputs: list[Strided], outputs: list[Strided], site: Site
    ) -> None:
        emit = partial(
            emit_rows,
            name="",
            shape=self.shape,
            axes=self.axes,
            form=self.kind,
            expression=self.before,
            operands=spread(self.inputs, inputs, len(self.shape)),
            destination=outputs[0],
            target=site.target,
            after=self.after,
            eps=self.eps,
        )
        emit(tasks, split=site.has_room(emit))
