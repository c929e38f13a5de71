"""Operations that only give cells other indices. They launch nothing if their readers agree."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from graphconv.graph.operations.operation import Arrangement, Operation
from graphconv.graph.strides import (
    Order,
    Strides,
    broadcast_strides,
    inverse,
    natural,
    permuted,
    reshaped,
    strides_in,
    with_rank,
)
from graphconv.graph.tensor import GraphTensor
from graphconv.kernels.common.strided import Strided
from graphconv.problem.options import Shape

if TYPE_CHECKING:
    from graphconv.graph.lowering.emitter import Emitter
    from graphconv.graph.passes.layouts import Layouts
    from graphconv.graph.passes.rewriter import Rewriter


class View(Operation):
    is_alias = True

    @property
    def source(self) -> GraphTensor:
        return self.inputs[0]

    @abstractmethod
    def strides(self, source: Strides) -> Strides | None:
        """The result's, or None if the source must be copied into its natural order first."""

    def offset(self, source: Strides) -> int:
        return 0

    def source_strides(self, result: Strides) -> Strides | None:
        """The inverse of `strides`, for a view that shows each cell once."""
        return None

    def undone(self, shape: Shape) -> Shape | None:
        """What becomes of a `shape` that broadcasts to the result's, by the source's indices."""
        return None

    def undo(self, value: GraphTensor, rewriter: Rewriter) -> GraphTensor:
        """`value` by the source's indices, where `undone` allows."""
        raise NotImplementedError

    def of(self, source: GraphTensor) -> View:
        """The same view of another value of the source's shape."""
        result = GraphTensor(source.name, self.result.shape, source.dtype)
        return self.changed(name=source.name, inputs=(source,), outputs=(result,))

    def evaluated(self, arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
        dense, size = strides_in(self.source.shape, natural(self.source.ndim)), arrays[0].itemsize
        cells = np.ascontiguousarray(arrays[0]).reshape(-1).view(np.uint8)
        strides = [size * stride for stride in self.strides(dense) or ()]
        offset = size * self.offset(dense)
        return np.ndarray(self.result.shape, self.result.dtype, cells, offset, strides)

    def simplified(self, rewriter: Rewriter) -> GraphTensor | None:
        return self.source if self.source.shape == self.result.shape else None

    def wishes(self, wanted: Strides | None) -> Sequence[Strides | None]:
        return [None if wanted is None else self.source_strides(wanted)]

    def arranged(self, layouts: Layouts) -> Arrangement:
        source = self.source
        if (strides := self.strides(layouts.strides[source])) is not None:
            return Arrangement(self, (None,), (strides,))
        return super().arranged(layouts)

    def places(self, emitter: Emitter) -> Iterable[tuple[GraphTensor, Strided]]:
        place = emitter.offers.get(self.result)
        if place and (strides := self.source_strides(place.strides)) is not None:
            yield self.source, replace(place, strides=strides)

    def emit(self, emitter: Emitter) -> None:
        view = emitter.views[self.source]
        if (strides := self.strides(view.strides)) is None:
            view = emitter.copied(self.source, natural(self.source.ndim))
            strides = strides_in(self.result.shape, natural(self.result.ndim))
        offset = view.offset + self.offset(view.strides)
        emitter.views[self.result] = Strided(view.tensor, strides, offset, view.part)


class Reshape(View):
    def strides(self, source: Strides) -> Strides | None:
        return reshaped(self.source.shape, source, self.result.shape)

    def source_strides(self, result: Strides) -> Strides | None:
        return reshaped(self.result.shape, result, self.source.shape)

    def undone(self, shape: Shape) -> Shape | None:
        dense = strides_in(shape, natural(len(shape)))
        strides = self.source_strides(broadcast_strides(shape, dense, self.result.ndim))
        if strides is None:
            return None
        return tuple(
            n if stride else 1 for n, stride in zip(self.source.shape, strides, strict=True)
        )

    def undo(self, value: GraphTensor, rewriter: Rewriter) -> GraphTensor:
        return rewriter.add(reshape(value, self.undone(value.shape) or ()))

    def simplified(self, rewriter: Rewriter) -> GraphTensor | None:
        if isinstance(earlier := rewriter.writer(self.source), Reshape):
            return rewriter.add(self.changed(inputs=earlier.inputs))
        return super().simplified(rewriter)


@dataclass(frozen=True, eq=False)
class Transpose(View):
    axes: Order

    def strides(self, source: Strides) -> Strides:
        return permuted(source, self.axes)

    def source_strides(self, result: Strides) -> Strides:
        return permuted(result, inverse(self.axes))

    def undone(self, shape: Shape) -> Shape:
        return permuted(with_rank(shape, len(self.axes)), inverse(self.axes))

    def undo(self, value: GraphTensor, rewriter: Rewriter) -> GraphTensor:
        value = rewriter.add(reshape(value, with_rank(value.shape, len(self.axes))))
        return rewriter.add(transpose(value, inverse(self.axes)))

    def simplified(self, rewriter: Rewriter) -> GraphTensor | None:
        if isinstance(earlier := rewriter.writer(self.source), Transpose):
            axes = permuted(earlier.axes, self.axes)
            return rewriter.add(self.changed(inputs=earlier.inputs, axes=axes))
        return self.source if self.axes == natural(len(self.axes)) else None


@dataclass(frozen=True, eq=False)
class Slice(View):
    starts: tuple[int, ...]
    steps: tuple[int, ...]

    def strides(self, source: Strides) -> Strides:
        return tuple(map(int.__mul__, source, self.steps))

    def offset(self, source: Strides) -> int:
        return sum(map(int.__mul__, source, self.starts))

    def simplified(self, rewriter: Rewriter) -> GraphTensor | None:
        return None if any(self.starts) else super().simplified(rewriter)


class Broadcast(View):
    def strides(self, source: Strides) -> Strides:
        return broadcast_strides(self.source.shape, source, self.result.ndim)


def _result(x: GraphTensor, shape: Shape) -> tuple[GraphTensor]:
    return (GraphTensor(x.name, shape, x.dtype),)


def reshape(x: GraphTensor, shape: Shape) -> Reshape:
    return Reshape(x.name, (x,), _result(x, shape))


def transpose(x: GraphTensor, axes: Order) -> Transpose:
    return Transpose(x.name, (x,), _result(x, permuted(x.shape, axes)), axes)


def broadcast(x: GraphTensor, shape: Shape) -> Broadcast:
    return Broadcast(x.name, (x,), _result(x, shape))


def sliced(x: GraphTensor, ranges: Sequence[range]) -> Slice:
    """`ranges` has the indices to keep on each axis."""
    starts = tuple(kept.start if kept else 0 for kept in ranges)
    steps = tuple(kept.step if len(kept) > 1 else 1 for kept in ranges)
    return Slice(x.name, (x,), _result(x, tuple(map(len, ranges))), starts, steps)
