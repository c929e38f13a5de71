"""Two sums of one pass, whose kernel also stores what a rule works out from them."""

import math
from collections.abc import Sequence

import numpy as np

from graphconv.graph.operations.training import PairedSums
from graphconv.graph.tensor import GraphTensor
from graphconv.kernels.common.dtypes import is_float
from graphconv.kernels.common.expression import Expression, Operand, substitute
from graphconv.kernels.map.traversal import MAX_AXES
from graphconv.kernels.training.paired_sums import CENTRE, FIRST_SUM, SECOND_SUM
from graphconv.torch.aten.builder import Builder, kept_shape
from graphconv.torch.aten.table import Unsupported
from graphconv.torch.aten.terms import Term, call, term, wide


class Sums:
    """`first` and `second` keep every axis. Terms that read them are for `stored` alone."""

    def __init__(self, g: Builder, axes: Sequence[int], *terms: Term) -> None:
        self._g, self._axes, self._terms = g, tuple(axes), terms
        self._shape = np.broadcast_shapes(*(each.shape for each in terms))
        if 0 in self._shape or len(self._shape) >= MAX_AXES:
            raise Unsupported
        self.cells = math.prod(self._shape[axis] for axis in axes)
        self._kept = kept_shape(self._shape, axes)
        self._owns = {
            GraphTensor("sum", self._kept, terms[0].dtype): number
            for number in (FIRST_SUM, SECOND_SUM, CENTRE)
        }
        self.first, self.second, self._centre = map(term, self._owns)

    def stored(self, *results: Term | Sequence[Term]) -> list[GraphTensor]:
        """A tensor for each term. Those of one list have one type, and share their memory."""
        groups = [[each] if isinstance(each, Term) else each for each in results]
        terms = [*self._terms, *(each for group in groups for each in group)]
        inputs = tuple({v: None for each in terms for v in each.inputs if v not in self._owns})
        numbers = self._owns | {value: index for index, value in enumerate(inputs)}

        def body(each: Term) -> Expression:
            new = {i: Operand(numbers[value], value.dtype) for i, value in enumerate(each.inputs)}
            return substitute(each.expression, new)

        with self._g._step(None, "sums") as step:
            outputs = tuple(
                GraphTensor(f"{step.name}.{index}", (len(group), *self._kept), group[0].dtype)
                for index, group in enumerate(groups)
            )
            rows = tuple(tuple(map(body, group)) for group in groups)
            settings = self._shape, self._axes, tuple(map(body, self._terms)), rows
            step.add(PairedSums(step.name, inputs, outputs, *settings))
            step.results += outputs
        return [output[row] for output in outputs for row in range(output.shape[0])]


class Moments(Sums):
    def __init__(self, g: Builder, x: GraphTensor, axes: Sequence[int]) -> None:
        if not axes or not is_float(x.dtype):
            raise Unsupported
        super().__init__(g, axes, wide(x))
        offset = self.first / self.cells
        self.mean = offset + self._centre
        self.variance = call("maximum", self.second / self.cells - offset * offset, 0)

    def corrected(self, correction: float) -> Term:
        freedom = self.cells - correction
        return self.variance * (self.cells / freedom if freedom > 0 else math.inf)
