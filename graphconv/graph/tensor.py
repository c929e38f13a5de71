"""A value in a graph, and its operators."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from graphconv.errors import ProblemError
from graphconv.problem.options import Shape
from graphconv.scheduler.plan.tasks import DType


def _operator(method: str, *, reflected: bool = False) -> Callable[[GraphTensor, Any], GraphTensor]:
    def call(self: GraphTensor, other: Any) -> GraphTensor:
        return self._call(method, other, self) if reflected else self._call(method, self, other)

    return call


@dataclass(frozen=True, eq=False)
class GraphTensor:
    """A value in a `Graph`: an input, a constant or an operation's result.

    `+ - * / ** @`, unary minus and basic slicing add operations to its graph.
    """

    name: str
    shape: Shape
    dtype: DType
    _graph: Callable[[], Any] = field(default=lambda: None, init=False, repr=False)
    """A weak reference, so that a graph's constants go with it at once."""

    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to the operators

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __pow__, __rpow__ = _operator("power"), _operator("power", reflected=True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", reflected=True)
    __getitem__ = _operator("slice")
    __iter__ = None  # or Python would iterate by slicing, and add an operation at each step

    def __neg__(self) -> GraphTensor:
        return self._call("negative", self)

    def _call(self, method: str, *arguments: Any) -> GraphTensor:
        if (graph := self._graph()) is None:
            raise ProblemError(f"the graph of {self.name!r} no longer exists; keep the Graph")
        result: GraphTensor = getattr(graph, method)(*arguments)
        return result
