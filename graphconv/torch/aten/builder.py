"""The graph that rules build on: it also has terms, and the primitives of training."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from graphconv.api.graphs.graph import Graph
from graphconv.graph.operations.reductions import Reduce
from graphconv.graph.operations.training import Resample
from graphconv.graph.strides import Order, Strides, order_of
from graphconv.graph.tensor import GraphTensor
from graphconv.kernels.common.dtypes import INT32
from graphconv.kernels.training.taps import Taps
from graphconv.problem.options import Shape
from graphconv.scheduler.plan.tasks import DType
from graphconv.torch.aten.table import Unsupported
from graphconv.torch.aten.terms import Term, term


class Kind(NamedTuple):
    """A tensor as PyTorch traced it, at the sizes of one call."""

    shape: Shape
    dtype: DType
    strides: Strides

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def order(self) -> Order:
        return order_of(self.strides)


class Builder(Graph):
    def __init__(self) -> None:
        super().__init__()
        self.label = ""
        """Of the node being built. It starts the names of that node's operations."""
        self.results: Sequence[Any] = ()
        """Each of its results' `Kind`."""
        self.known: dict[Hashable, GraphTensor] = {}
        """What forward rules leave for those of their gradients."""
        self.faults: list[tuple[GraphTensor, str]] = []
        """Flags that an index is out of range, each with its message."""

    @property
    def result(self) -> Kind:
        first: Kind = self.results[0]
        return first

    def store(self, value: Term) -> GraphTensor:
        if len(value.inputs) == 1 and value.expression == term(value.inputs[0]).expression:
            return value.inputs[0]
        with self._step(None, "map") as step:
            return step.result(step.map(value.expression, value.inputs, value.shape))

    def finish(self, value: Term | GraphTensor, kind: Kind) -> GraphTensor:
        """What a rule returned, as the result `kind`."""
        stored = self.store(term(value).to(kind.dtype))
        if isinstance(value, Term) and stored.size != kind.size:
            return self.broadcast_to(stored, kind.shape)
        result = self.shaped(stored, kind.shape)
        if isinstance(value, GraphTensor) and value.dtype != kind.dtype:
            self.known["unrounded", result] = value
        return result

    def unrounded(self, statistic: GraphTensor) -> GraphTensor:
        """Tracing gives a norm's statistics 16 bits, where eager PyTorch keeps 32."""
        return self.known.get(("unrounded", statistic), statistic)

    def shaped(self, x: GraphTensor, shape: Sequence[int]) -> GraphTensor:
        return x if x.shape == tuple(shape) else self.reshape(x, shape)

    def along(self, x: GraphTensor, axis: int, rank: int) -> GraphTensor:
        """The cells of x on that axis of `rank`."""
        return self.shaped(x, [x.size if each == axis else 1 for each in range(rank)])

    def cut(self, x: GraphTensor, axis: int, *bounds: int | None) -> GraphTensor:
        return x[(slice(None),) * (axis % x.ndim) + (slice(*bounds),)]

    def fold(self, kind: str, value: Term, axes: Sequence[int]) -> GraphTensor:
        """The reduction of a term that is never stored. It keeps every axis."""
        with self._step(None, kind) as step:
            outputs = step.value(kept_shape(value.shape, axes), value.dtype)
            settings = kind, value.shape, tuple(axes), value.expression
            return step.result(Reduce(step.name, value.inputs, outputs, *settings))

    def resample(self, mode: str, tables: Mapping[int, Taps], *sources: GraphTensor) -> GraphTensor:
        """As `emit_taps`."""
        x = sources[0]
        if x.dtype.kind in "iub" or not x.size or max(x.size, self.result.size) >= 2**31:
            raise Unsupported
        shape = [tables[i].outputs if i in tables else size for i, size in enumerate(x.shape)]
        with self._step(None, mode) as step:
            outputs = step.value(shape, INT32 if mode == "choose" else x.dtype)
            return step.result(Resample(step.name, sources, outputs, tuple(tables.items()), mode))

    def check_indices(self, indices: GraphTensor, low: int, length: int) -> None:
        """Kernels cannot raise, so the host does once they have run."""
        if indices.size:
            cells = term(indices)
            flag = self.max(self.store((cells < low) | (cells >= length)))
            message = f"an index of {self.label} is out of range for an axis of {length}"
            self.faults.append((flag, message))

    def _fresh_name(self, name: object, kind: str) -> str:
        return super()._fresh_name(name, f"{self.label}.{kind}")


def axes_of(dims: int | Sequence[int] | None, rank: int) -> list[int]:
    """In order. None and no axes mean all, and a scalar takes axis 0 or -1 but has none."""
    given = [dims] if isinstance(dims, int) else dims or range(rank)
    return sorted(axis % rank for axis in given) if rank else []


def kept_shape(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))
