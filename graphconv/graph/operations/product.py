"""What convolutions and matrix products share: a solver, an epilogue, and weights to scale."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from graphconv.graph.operations.map import Affine, Map, mapped, spread
from graphconv.graph.operations.operation import Computation, Operation, Site
from graphconv.graph.operations.views import reshape
from graphconv.graph.strides import Order, Strides, agree, permuted, with_rank
from graphconv.graph.tensor import GraphTensor
from graphconv.kernels.common.expression import (
    Expression,
    Operand,
    apply,
    cast,
)
from graphconv.kernels.common.strided import Strided, dense_strides
from graphconv.kernels.epilogue import Chain
from graphconv.problem.options import Shape
from graphconv.problem.problem import Problem
from graphconv.scheduler.plan.tasks import TaskGraph, Tensor
from graphconv.selection.solution import Solution, SolverChoice
from graphconv.solvers.chains import can_fuse
from graphconv.solvers.convolution import Convolution, convolution_of

if TYPE_CHECKING:
    from graphconv.graph.passes.rewriter import Rewriter

PLACES = {"forward": (0, 1, 2), "backward_data": (2, 1, 0), "backward_weights": (0, 2, 1)}
"""Of the two operands and the result, among x, w and y. A gradient has its tensor's place."""
_PACKET_BYTES = 16
"""The fastest kernels need offsets and strides that are multiples of this."""


@dataclass(frozen=True, eq=False)
class Product(Computation):
    """The inputs are the problem's operands, and then those of `after` from operand 1 on."""

    problem: Problem
    """As declared. Once arranged, with the layouts that it runs in."""
    solver: SolverChoice = None
    allow: frozenset[str] = frozenset()
    after: Expression | None = None
    """Of the problem's result, as operand 0."""

    takes_epilogue = is_tuned = True

    @property
    @abstractmethod
    def channel_axis(self) -> int:
        """Of the result."""

    @abstractmethod
    def by_weights(self, value: GraphTensor, rewriter: Rewriter) -> GraphTensor:
        """`value` has a cell for each channel. The same, to broadcast against the weights."""

    @abstractmethod
    def orders(self) -> Sequence[Order]:
        """Once arranged, the axes of its two operands and its result as the problem has them."""

    @property
    def prefix(self) -> str:
        return self.name and f"{self.name}."

    @property
    def flops(self) -> int:
        return self.problem.flops

    @property
    def operand_count(self) -> int:
        return 2 + self.problem.bias

    def wishes(self, wanted: Strides | None) -> Sequence[Strides | None]:
        return [None] * len(self.inputs)

    def add_nodes(
        self, tasks: TaskGraph, inputs: list[Strided], outputs: list[Strided], site: Site
    ) -> None:
        count, chain = self.operand_count, None
        if self.after:
            extras = spread(self.inputs[count:], inputs[count:], self.result.ndim)
            chain = Chain(self.after, tuple(extras))
        bias = inputs[2].tensor if self.problem.bias else None
        conv = self.convolution([*inputs[:2], *outputs], bias, chain)
        weights = inputs[1].tensor if site.constant[1] else None
        site.choices.emit(tasks, self, conv, site.workspace_limit, weights)

    def takes_gaps(self, index: int, view: Strided) -> bool:
        """An image may be a slice along the batch or the channels, if that keeps it aligned."""
        problem, is_result = self.problem, index == len(self.inputs)
        if (index and not is_result) or problem.direction == "backward_weights":
            return False
        which, value = (2, self.result) if is_result else (0, self.inputs[0])
        order, layout = self.orders()[which], problem.layout[PLACES[problem.direction][which]]
        shape = permuted(value.shape, order)
        strides = _as_slice(shape, permuted(view.strides, order), layout)
        if strides is None:
            return False
        wider = (a for a, b in zip(strides, dense_strides(shape), strict=True) if a != b)
        return math.gcd(view.offset, *wider) * value.dtype.itemsize % _PACKET_BYTES == 0

    def convolution(
        self, views: Sequence[Strided], bias: Tensor | None, chain: Chain | None
    ) -> Convolution:
        """The arranged problem, on the views of its two operands and its result."""
        problem, orders = self.problem, self.orders()
        names = (*list(problem.operands)[:2], problem.result[0])
        tensors: dict[str, Strided | Tensor] = {"bias": bias} if bias else {}
        for which, value in enumerate((*self.inputs[:2], self.result)):
            view, order = views[which], orders[which]
            shape, layout = (
                permuted(value.shape, order),
                problem.layout[PLACES[problem.direction][which]],
            )
            strides = _as_slice(shape, permuted(view.strides, order), layout)
            tensors[names[which]] = replace(view, strides=strides or dense_strides(shape))
        if chain:
            extras = (replace(v, strides=permuted(v.strides, orders[2])) for v in chain.operands)
            chain = replace(chain, operands=tuple(extras))
        return convolution_of(problem, tensors, chain)

    def followed_by(self, chain: Map) -> Operation | None:
        after, others = chain.reading(self.result)
        # A solution's configuration was made for its own problem.
        if self.after or isinstance(self.solver, Solution):
            return None
        if not can_fuse(self.problem, Chain(after)):
            return None
        return self.changed(inputs=self.inputs + others, outputs=chain.outputs, after=after)

    def scaled(self, affine: Affine, rewriter: Rewriter) -> Operation | None:
        if not self._can_scale(affine, rewriter):
            return None
        x, weights, *rest = self.inputs
        bias = rest[0] if rest else None
        scale, shift, dtype = affine.scale, affine.shift, affine.result.dtype
        cells = [rewriter.add(reshape(value, (value.size,))) for value in affine.operands]
        old = Operand(0, dtype)
        rescaled = apply("multiply", cast(old, scale.dtype), scale) if scale else old
        magnitudes = rewriter.magnitudes
        peaks = magnitudes.peaks.get(self.result)
        if scale:
            if (peaks := magnitudes.scaled_peaks(self.result, weights, scale, cells)) is None:
                return None
            factors = [v if v.size == 1 else self.by_weights(v, rewriter) for v in cells]
            body, name = cast(rescaled, dtype), f"{self.name}.weights"
            weights = rewriter.add(mapped(name, body, [weights, *factors], weights.shape))
        total = rescaled if bias else shift
        if bias and shift:
            total = apply("add", cast(rescaled, shift.dtype), shift)
        if total:
            shape, name = (self.result.shape[self.channel_axis],), f"{self.name}.bias"
            bias = rewriter.add(mapped(name, cast(total, dtype), [bias or x, *cells], shape))
            # A lone shift is the same as a bias. One that is computed may overflow.
            if (rest or scale) and not magnitudes.is_finite(bias):
                return None
        if peaks is not None:
            magnitudes.peaks[affine.result] = peaks
        inputs = (x, weights, bias) if bias else (x, weights)
        problem = varied(self.problem, bias=bias is not None)
        return self.changed(inputs=inputs, outputs=(affine.result,), problem=problem)

    def _can_scale(self, affine: Affine, rewriter: Rewriter) -> bool:
        problem, axis, rank = self.problem, self.channel_axis, self.result.ndim
        changing = self.inputs[1:] if affine.scale else self.inputs[2:]
        return (
            problem.direction == "forward"
            and not (problem.activation or self.after or isinstance(self.solver, Solution))
            and bool(affine.scale or affine.shift)
            and rewriter.fixed.issuperset((*changing, *affine.operands))
            and all(value.size == with_rank(value.shape, rank)[axis] for value in affine.operands)
        )


def _as_slice(shape: Shape, strides: Strides, layout: str) -> Strides | None:
    """Equal strides that are those of a batch's and channels' slice of a tensor, if any are."""
    pixel = shape[-1]
    if layout == "NHWC":
        spatial = zip(shape[-2:0:-1], strides[-2:0:-1], strict=True)
        pixel = next((stride for size, stride in spatial if size > 1), pixel)
    image, *rest = dense_strides((*shape[:-1], pixel))
    settled = (strides[0] if shape[0] > 1 else image, *rest)
    fits = pixel >= shape[-1] and settled[0] >= image and agree(shape, strides, settled)
    return settled if fits else None


@lru_cache(maxsize=1024)
def varied(problem: Problem, **changes: Any) -> Problem:
    """Checking a problem takes long, and networks repeat theirs."""
    return replace(problem, **changes)
