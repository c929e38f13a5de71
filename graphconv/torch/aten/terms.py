"""Cell-by-cell formulas over a graph's tensors, written with Python's operators."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphconv.graph.operations.map import renumbered
from graphconv.graph.tensor import GraphTensor
from graphconv.kernels.common.dtypes import accumulator, is_float
from graphconv.kernels.common.expression import Expression, Operand, apply, cast
from graphconv.problem.options import Shape
from graphconv.scheduler.plan.tasks import DType


def _operator(name: str, *, reflected: bool = False) -> Callable[["Term", Any], "Term"]:
    return lambda a, b: call(name, b, a) if reflected else call(name, a, b)


@dataclass(frozen=True, eq=False)
class Term:
    """Nothing is computed until a `Builder` stores or sums it."""

    expression: Expression
    inputs: tuple[GraphTensor, ...]

    @property
    def dtype(self) -> DType:
        return self.expression.dtype

    @property
    def shape(self) -> Shape:
        return np.broadcast_shapes(*(value.shape for value in self.inputs))

    def to(self, dtype: DType) -> "Term":
        return Term(cast(self.expression, dtype), self.inputs)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __or__ = _operator("divide"), _operator("logical_or")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")


def term(x: GraphTensor | Term) -> Term:
    return x if isinstance(x, Term) else Term(Operand(0, x.dtype), (x,))


def wide(x: GraphTensor | Term) -> Term:
    """With floats in 32 bits or more, as PyTorch computes."""
    return term(x).to(accumulator(x.dtype) if is_float(x.dtype) else x.dtype)


def joined(*arguments: Any) -> tuple[list[Any], tuple[GraphTensor, ...]]:
    """Their expressions, over one list of inputs. Numbers stay as they are."""
    given = [term(a) if isinstance(a, GraphTensor) else a for a in arguments]
    inputs = tuple(dict.fromkeys(v for a in given if isinstance(a, Term) for v in a.inputs))
    bodies = [
        renumbered(a.expression, a.inputs, inputs) if isinstance(a, Term) else a for a in given
    ]
    return bodies, inputs


def call(operation: str, *arguments: Any) -> Term:
    """A row of the kernels' table, of tensors, terms and numbers."""
    bodies, inputs = joined(*arguments)
    return Term(apply(operation, *bodies), inputs)


def where(condition: Any, a: Any, b: Any) -> Term:
    return call("where", condition, a, b)
