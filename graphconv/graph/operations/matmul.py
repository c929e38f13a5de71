"""A batch of matrix products, which solvers see as a pointwise convolution with a group each."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING

from graphconv.graph.operations.map import Affine
from graphconv.graph.operations.operation import Arrangement, Operation
from graphconv.graph.operations.product import Product
from graphconv.graph.strides import Order, Strides, follows, strides_in
from graphconv.graph.tensor import GraphTensor
from graphconv.kernels.common.strided import Strided
from graphconv.kernels.common.window import Window
from graphconv.kernels.epilogue import Chain, Frame
from graphconv.problem.options import LayoutName
from graphconv.problem.problem import Problem
from graphconv.scheduler.plan.tasks import DType, Tensor
from graphconv.solvers.chains import epilogue_of
from graphconv.solvers.convolution import Convolution

if TYPE_CHECKING:
    from graphconv.graph.passes.layouts import Layouts
    from graphconv.graph.passes.rewriter import Rewriter

_BY_ROWS: Order = (0, 1, 2)
_BY_COLUMNS: Order = (0, 2, 1)
_ANY_STRIDES = "implicit_gemm"


class MatMul(Product):
    """(count, rows, terms) times (count, terms, columns). A single product may have a bias."""

    channel_axis = 2

    def summary(self) -> tuple[str, str]:
        shapes = (value.shape[self.problem.groups == 1 :] for value in self.inputs[:2])
        return "matmul", " @ ".join("x".join(map(str, shape)) for shape in shapes)

    def by_weights(self, value: GraphTensor, rewriter: Rewriter) -> GraphTensor:
        return value

    def scaled(self, affine: Affine, rewriter: Rewriter) -> Operation | None:
        return super().scaled(affine, rewriter) if self.problem.groups == 1 else None

    def orders(self) -> Sequence[Order]:
        left, result = (
            _BY_ROWS if name == "NHWC" else _BY_COLUMNS for name in self.problem.layout[::2]
        )
        return left, (1, 0, 2) if self.problem.transposed else (2, 0, 1), result

    def arranged(self, layouts: Layouts) -> Arrangement:
        """Matrices that lie by rows or by columns are used in place."""
        (a, b), result, count = self.inputs[:2], self.result, self.problem.groups
        # A constant is rearranged at will, unless it repeats: a copy would hold every repeat.
        free = [v for v in (a, b) if v in layouts.fixed and (count == 1 or layouts.strides[v][0])]
        found = [None if v in free else _order(v, layouts.strides[v]) for v in (a, b)]
        own = _order(result, layouts.wanted.get(result)) or _BY_ROWS
        orders = (found[0] or _BY_ROWS, found[1] or _BY_COLUMNS, own)
        problem = as_problem(a.shape, b.shape[2], a.dtype, self.problem.bias, orders)
        is_batch = count > 1
        wanted = [None if is_batch and found[side] else orders[side] for side in (0, 1)]
        extras = (None,) * (len(self.inputs) - self.operand_count)
        moved = self.changed(problem=problem, solver=_ANY_STRIDES if is_batch else None)
        inputs = (*wanted, *[(0,)] * problem.bias, *extras)
        return Arrangement(moved, inputs, (strides_in(result.shape, own),))

    def takes_gaps(self, index: int, view: Strided) -> bool:
        return self.problem.groups == 1 and super().takes_gaps(index, view)

    def convolution(
        self, views: Sequence[Strided], bias: Tensor | None, chain: Chain | None
    ) -> Convolution:
        """The matrices of a batch lie apart, as the groups of no problem's layouts do."""
        (count, rows, terms), columns = self.inputs[0].shape, self.result.shape[2]
        if count == 1:
            return super().convolution(views, bias, chain)
        left, right, result = views
        x, y = _image(left, rows, terms), _image(result, rows, columns)
        by_terms = right.strides[1] if terms > 1 else 1
        by_columns = right.strides[2] if columns > 1 else terms * by_terms
        w = replace(right, strides=(by_columns, right.strides[0], by_terms, 0))
        labels = {role: role for role in "xwy"}
        conv = Convolution(
            "forward", 1, count, terms, columns, (Window(rows, rows),), x, w, y, labels
        )
        if not chain:
            return conv
        frame = Frame(conv.shape("y"), y.strides, y.offset)
        extras = (replace(v, strides=(0, *v.strides[::2], v.strides[1])) for v in chain.operands)
        return replace(
            conv, epilogue=epilogue_of(Chain(chain.expression, tuple(extras)), frame, None)
        )


def _image(view: Strided, rows: int, columns: int) -> Strided:
    """The rows are its pixels. An axis of one cell gets the stride that it would have if longer."""
    across = view.strides[2] if columns > 1 else 1
    down = view.strides[1] if rows > 1 else columns * across
    outer = max(rows * down, columns * across)
    return replace(view, strides=(outer, view.strides[0], across, down))


def _order(value: GraphTensor, strides: Strides | None) -> Order | None:
    """How each matrix lies, if by rows or by columns."""
    if strides is None or strides[0] < 0:
        return None
    lies = (
        order for order in (_BY_ROWS, _BY_COLUMNS) if follows((1, *value.shape[1:]), strides, order)
    )
    return next(lies, None)


@lru_cache(maxsize=1024)
def as_problem(
    left: tuple[int, ...],
    columns: int,
    dtype: DType,
    bias: bool = False,
    orders: tuple[Order, Order, Order] = (_BY_ROWS, _BY_COLUMNS, _BY_ROWS),
) -> Problem:
    """A right matrix that lies by rows is the filter of a transposed convolution."""
    count, rows, terms = left
    sides: list[LayoutName] = ["NHWC" if order == _BY_ROWS else "NCHW" for order in orders]
    x, y = sides[::2]
    transposed = orders[1] == _BY_ROWS
    return Problem(
        "forward",
        (1, rows, count * terms) if x == "NHWC" else (1, count * terms, rows),
        (count * terms, 1, columns) if transposed else (count * columns, 1, terms),
        dtype,
        groups=count,
        transposed=transposed,
        layout=(x, "NHWC", y),
        bias=bias,
    )
