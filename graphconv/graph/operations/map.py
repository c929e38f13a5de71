"""Cell-by-cell work: one expression over broadcast operands."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from graphconv.graph.operations.operation import Site, StridedComputation
from graphconv.graph.operations.views import View
from graphconv.graph.strides import broadcast_strides
from graphconv.graph.tensor import GraphTensor
from graphconv.kernels.common.dtypes import is_float
from graphconv.kernels.common.expression import (
    Apply,
    Expression,
    Number,
    Operand,
    apply,
    evaluate,
    operands_of,
    substitute,
    terms,
)
from graphconv.kernels.common.strided import Strided
from graphconv.kernels.map.launch import emit_map
from graphconv.kernels.map.traversal import MAX_NUMBERS, MAX_OPERANDS
from graphconv.problem.options import Shape
from graphconv.scheduler.plan.tasks import TaskGraph

if TYPE_CHECKING:
    from graphconv.graph.passes.rewriter import Rewriter

_MOST_VIEWS_CROSSED = 4
"""Each map before a chain of views rebuilds it, so a longer one would take quadratic time."""
_MOST_STEPS_NAMED = 2
_remembered = lru_cache(maxsize=1024)
"""Networks repeat their expressions."""


@dataclass(frozen=True, eq=False)
class Map(StridedComputation):
    """Operand i of `expression` is input i. Each is read, and is there once."""

    expression: Expression

    takes_epilogue = writes_any_order = True

    @property
    def label(self) -> str:
        steps = {term.operation: None for term in terms(self.expression) if isinstance(term, Apply)}
        return "+".join(steps) if 0 < len(steps) <= _MOST_STEPS_NAMED else "map"

    def add_nodes(
        self, tasks: TaskGraph, inputs: list[Strided], outputs: list[Strided], site: Site
    ) -> None:
        shape, body = self.result.shape, self.expression
        steps = [term.operation for term in terms(body) if isinstance(term, Apply)]
        operands = spread(self.inputs, inputs, len(shape))
        kind = steps[0] if len(steps) == 1 else "map"
        emit_map(tasks, "", shape, body, operands, outputs[0], site.target, kind=kind)

    def evaluated(self, arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
        return np.broadcast_to(evaluate(self.expression, arrays), self.result.shape)

    def simplified(self, rewriter: Rewriter) -> GraphTensor | None:
        body, result = self.expression, self.result
        numbers = {
            index: Number(cells.item(), value.dtype)
            for index, value in enumerate(self.inputs)
            if value.size == 1 and (cells := rewriter.cells(value)) is not None
        }
        if numbers or len(set(self.inputs)) < len(self.inputs):
            return rewriter.add(mapped(self.name, substitute(body, numbers), self.inputs, result))
        if isinstance(body, Operand) and self.inputs[0].shape == result.shape:
            return self.inputs[0]
        if cheaper := _small_power(body):
            return rewriter.add(self.changed(expression=cheaper))
        return self._before_views(rewriter)

    def _before_views(self, rewriter: Rewriter) -> GraphTensor | None:
        """Work by the indices of the latest input that it could fuse with, and then view that."""
        chains = [self._views_of(value, rewriter) for value in self.inputs]
        found = [chain for chain in chains if chain is not None]
        if not found or not self.result.size:
            return None
        _, views = max(found, key=lambda chain: rewriter.position(chain[0]))
        shapes: list[Shape | None] = [value.shape for value in self.inputs]
        for view in views:
            shapes = [None if shape is None else view.undone(shape) for shape in shapes]
        if not views or None in shapes:
            return None
        inputs = self.inputs
        for view in views:
            inputs = tuple(view.undo(value, rewriter) for value in inputs)
        moved = GraphTensor(self.result.name, views[-1].source.shape, self.result.dtype)
        result = rewriter.keep(mapped(self.name, self.expression, inputs, moved))
        for view in reversed(views):
            result = rewriter.add(view.of(result))
        return result

    def _views_of(
        self, value: GraphTensor, rewriter: Rewriter
    ) -> tuple[GraphTensor, list[View]] | None:
        """The result of an operation that takes an epilogue, and the views from `value` to it."""
        if value.shape != self.result.shape or value in rewriter.fixed:
            return None
        views: list[View] = []
        while isinstance(writer := rewriter.writer(value), View):
            if len(views) == _MOST_VIEWS_CROSSED or writer.undone(value.shape) is None:
                return None
            views.append(writer)
            value = writer.source
        return (value, views) if writer and writer.takes_epilogue else None

    def reading(self, value: GraphTensor) -> tuple[Expression, tuple[GraphTensor, ...]]:
        """The expression with `value` as operand 0, and the other inputs, which follow it."""
        others = tuple(other for other in self.inputs if other is not value)
        return renumbered(self.expression, self.inputs, (value, *others)), others

    def as_affine(self, value: GraphTensor) -> Affine | None:
        """The expression as `value * scale + shift`, if it is that, in floats of one kind."""
        if not is_float(value.dtype) or value.dtype != self.result.dtype:
            return None
        body, others = self.reading(value)
        found = _affine(body, Operand(0, value.dtype))
        return Affine(*found, others, self.result) if found else None


class Affine(NamedTuple):
    """Operand 0 is not read. Of the two expressions, which have one type, one may be missing."""

    scale: Expression | None
    shift: Expression | None
    operands: tuple[GraphTensor, ...]
    """From operand 1 on."""
    result: GraphTensor


def mapped(
    name: str, expression: Expression, inputs: Sequence[GraphTensor], result: GraphTensor | Shape
) -> Map:
    """A map of `inputs`, which may repeat or go unread."""
    if not isinstance(result, GraphTensor):
        result = GraphTensor(name, result, expression.dtype)
    read = tuple(dict.fromkeys(inputs[index] for index in _indices(expression)))
    return Map(name, read, (result,), renumbered(expression, inputs, read))


def renumbered(
    expression: Expression, old: Sequence[GraphTensor], new: Sequence[GraphTensor]
) -> Expression:
    """`expression` over the operands `old`, as one over `new`, which has all that it reads."""
    if tuple(old) == tuple(new):
        return expression
    places = {value: index for index, value in enumerate(new)}
    return _with_indices(expression, tuple(places.get(value, -1) for value in old))


@_remembered
def _indices(expression: Expression) -> list[int]:
    return [operand.index for operand in operands_of(expression)]


@_remembered
def _with_indices(expression: Expression, indices: tuple[int, ...]) -> Expression:
    operands = operands_of(expression)
    return substitute(expression, {o.index: Operand(indices[o.index], o.dtype) for o in operands})


def spread(values: Sequence[GraphTensor], views: Sequence[Strided], rank: int) -> list[Strided]:
    """The views of `values`, broadcast to `rank` indices."""
    return [
        Strided(view.tensor, broadcast_strides(value.shape, view.strides, rank), view.offset)
        for value, view in zip(values, views, strict=True)
    ]


@_remembered
def number_words(expression: Expression | None) -> int:
    """What its numbers take of a kernel's arguments."""
    applied = (term for term in terms(expression) if isinstance(term, Apply)) if expression else ()
    used = (a for term in applied for a in term.arguments if isinstance(a, Number))
    return sum(math.ceil(number.dtype.itemsize / 4) for number in used)


def fits_a_kernel(operands: int, words: int) -> bool:
    return operands <= MAX_OPERANDS and words <= MAX_NUMBERS


_POWERS: Mapping[float, str] = {2: "square", 0.5: "sqrt", -1: "reciprocal"}


def _small_power(body: Expression) -> Expression | None:
    """As in NumPy, these exponents take no logarithm."""
    if not isinstance(body, Apply) or body.operation != "power" or not is_float(body.dtype):
        return None
    base, exponent = body.arguments
    if not isinstance(exponent, Number):
        return None
    if exponent.value == 3:
        return apply("multiply", apply("square", base), base)
    return apply(_POWERS[exponent.value], base) if exponent.value in _POWERS else None


@_remembered
def _affine(term: Expression, x: Operand) -> tuple[Expression | None, Expression | None] | None:
    """A division is not taken for a scale, since it may be exact where its reciprocal is not."""
    if not isinstance(term, Apply):
        return (None, None) if term == x else None
    varying = [argument for argument in term.arguments if x in terms(argument)]
    if len(varying) != 1 or (inner := _affine(varying[0], x)) is None:
        return None
    if term.operation == "cast":  # only around a step that works in a wider type
        return inner if is_float(term.dtype) and term.dtype.itemsize >= x.dtype.itemsize else None
    if term.operation not in ("add", "subtract", "multiply"):
        return None
    (scale, shift), comes_first = inner, term.arguments[0] == varying[0]
    other = term.arguments[comes_first]
    if term.operation == "multiply":
        shift = shift and apply("multiply", shift, other)
        return apply("multiply", scale, other) if scale else other, shift
    if term.operation == "subtract":
        if not comes_first:
            return None
        other = apply("negative", other)
    return scale, apply("add", shift, other) if shift else other
