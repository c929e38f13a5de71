"""Concatenation, which launches nothing for a piece that is written straight into its place."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from graphconv.graph.operations.operation import Arrangement, Operation
from graphconv.graph.operations.views import Slice
from graphconv.graph.strides import Strides, natural, order_of, strides_in
from graphconv.graph.tensor import GraphTensor
from graphconv.kernels.common.strided import Strided

if TYPE_CHECKING:
    from graphconv.graph.lowering.emitter import Emitter
    from graphconv.graph.passes.layouts import Layouts
    from graphconv.graph.passes.rewriter import Rewriter


@dataclass(frozen=True, eq=False)
class Concat(Operation):
    axis: int

    def simplified(self, rewriter: Rewriter) -> GraphTensor | None:
        """Neighbours that a split has cut from one value are that value, which needs no copy."""
        pieces: list[GraphTensor] = []
        whole, first, reached = None, 0, 0
        for piece in self.inputs:
            source, start = self._cut_from(piece, rewriter)
            if source is not whole or start != reached:
                whole, first, reached = source if start == 0 else None, len(pieces), 0
            pieces.append(piece)
            reached += piece.shape[self.axis]
            if whole and reached == whole.shape[self.axis]:
                pieces[first:], whole = [whole], None
        if len(pieces) < len(self.inputs):
            return rewriter.add(self.changed(inputs=tuple(pieces)))
        return next((piece for piece in pieces if piece.shape == self.result.shape), None)

    def _cut_from(self, piece: GraphTensor, rewriter: Rewriter) -> tuple[GraphTensor | None, int]:
        """The value of which `piece` is a run along the axis, and where that starts."""
        cut, axis = rewriter.writer(piece), self.axis
        if not isinstance(cut, Slice) or set(cut.steps) != {1}:
            return None, 0
        shape = cut.source.shape
        is_run = piece.shape == (*shape[:axis], piece.shape[axis], *shape[axis + 1 :])
        return cut.source if is_run else None, cut.starts[axis]

    def wishes(self, wanted: Strides | None) -> Sequence[Strides | None]:
        return [wanted] * len(self.inputs)

    def arranged(self, layouts: Layouts) -> Arrangement:
        result, leader = self.result, layouts.leader(self.inputs)
        model = layouts.wanted.get(result) or (leader and layouts.strides[leader])
        order = order_of(model) if model else natural(result.ndim)
        return Arrangement(self, (None,) * len(self.inputs), (strides_in(result.shape, order),))

    def takes_gaps(self, index: int, view: Strided) -> bool:
        return True

    def places(self, emitter: Emitter) -> Iterable[tuple[GraphTensor, Strided]]:
        return self._pieces(emitter.destination(self, 0)) if emitter.joins_early else ()

    def emit(self, emitter: Emitter) -> None:
        whole = emitter.destination(self, 0)
        for index, (piece, place) in enumerate(self._pieces(whole)):
            emitter.store(f"{self.name}.piece{index}", piece, place, "concat")
        emitter.views[self.result] = whole

    def _pieces(self, whole: Strided) -> Iterable[tuple[GraphTensor, Strided]]:
        """The pieces of a piece share its part, so that parts stay short however deep they nest."""
        offset = whole.offset
        for index, piece in enumerate(self.inputs):
            part = whole.part or (("piece", index),)
            yield piece, Strided(whole.tensor, whole.strides, offset, part)
            offset += piece.shape[self.axis] * whole.strides[self.axis]
