"""The methods for convolutions and matrix products."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, TypedDict, Unpack

from graphconv.errors import ProblemError
from graphconv.graph.building import checks
from graphconv.graph.building.core import GraphCore, Step
from graphconv.graph.building.reductions import reduced
from graphconv.graph.operations import views
from graphconv.graph.operations.convolve import Convolve
from graphconv.graph.operations.matmul import MatMul, as_problem
from graphconv.graph.operations.operation import Operation
from graphconv.graph.operations.reductions import Reduce
from graphconv.graph.strides import with_rank
from graphconv.graph.tensor import GraphTensor
from graphconv.kernels.common.dtypes import is_float
from graphconv.kernels.common.expression import Operand, apply, cast
from graphconv.problem import options
from graphconv.problem.keywords import check_keywords, lists_options
from graphconv.problem.options import Activation, Allow, Layout, Padding, PerAxis, Shape
from graphconv.problem.problem import Problem
from graphconv.selection.solution import Solution


class OperationOptions(TypedDict, total=False):
    """As for the convolution functions."""

    stride: PerAxis
    padding: Padding
    dilation: PerAxis
    groups: int
    transposed: bool
    output_padding: PerAxis
    layout: Layout
    allow: Allow
    solver: str | Solution | None
    name: str | None


_PLACES = {
    "workspace_limit": "graphconv.plan",
    "runtime": "graphconv.plan",
    "out": "the plan when you call it",
}


class Products(GraphCore):
    @lists_options()
    def forward(
        self,
        x: GraphTensor,
        w: GraphTensor,
        bias: GraphTensor | None = None,
        *,
        activation: Activation | None = None,
        **options: Unpack[OperationOptions],
    ) -> GraphTensor:
        """As `graphconv.forward`."""
        operands = {"x": x, "w": w} | ({} if bias is None else {"bias": bias})
        return self._convolve("forward", operands, {**options, "activation": activation})

    @lists_options()
    def backward_data(
        self,
        dy: GraphTensor,
        w: GraphTensor,
        input_shape: Sequence[int],
        **options: Unpack[OperationOptions],
    ) -> GraphTensor:
        """As `graphconv.backward_data`."""
        return self._convolve("backward_data", {"dy": dy, "w": w}, options, input_shape)

    @lists_options()
    def backward_weights(
        self,
        x: GraphTensor,
        dy: GraphTensor,
        weight_shape: Sequence[int],
        **options: Unpack[OperationOptions],
    ) -> GraphTensor:
        """As `graphconv.backward_weights`."""
        return self._convolve("backward_weights", {"x": x, "dy": dy}, options, weight_shape)

    def backward_bias(
        self, dy: GraphTensor, *, layout: Layout = "NCHW", name: str | None = None
    ) -> GraphTensor:
        """As `graphconv.backward_bias`."""
        with self._step(name, "backward_bias") as step:
            step.operations += bias_gradient(step.name, step.own("dy", dy), layout)
            return step.result(step.operations[-1].result)

    def matmul(
        self,
        a: GraphTensor,
        b: GraphTensor,
        *,
        allow: Allow = (),
        name: str | None = None,
    ) -> GraphTensor:
        """The products of the matrices in the last two axes. The axes before those broadcast."""
        from graphconv.selection.request import checked_allow  # slow to import

        with self._step(name, "matmul") as step:
            a, b, allowed = step.own("a", a), step.own("b", b), checked_allow(allow)
            checks.check_computable("matmul", "a", a.dtype)
            checks.check_dtype("matmul", "b", b, a.dtype)
            left, right = with_rank(a.shape, 2), (*b.shape, 1) if b.ndim == 1 else b.shape
            if not a.ndim or not b.ndim or left[-1] != right[-2]:
                raise ProblemError(
                    f"matmul got shapes {a.shape} and {b.shape}; a's last axis must have the "
                    "size of b's last but one, or of its only one"
                )
            batch = checks.broadcast_shape("matmul", [left[:-2], right[:-2]])
            shape = batch + a.shape[-2:-1] + (right[-1:] if b.ndim > 1 else ())
            if not a.size or not b.size:
                return step.result(step.fill(shape, 0, a.dtype))
            checks.within_limits("the result's shape", shape)
            if math.prod(right[:-2]) == 1:  # one product, of all the rows
                a = step.reshape(a, (1, a.size // left[-1], left[-1]))
                b = step.reshape(b, (1, *right[-2:]))
            else:
                a, b = _batched(step, a, left, batch), _batched(step, b, right, batch)
            return step.result(step.reshape(_product(step, a, b, allowed), shape))

    def _convolve(
        self,
        direction: str,
        operands: Mapping[str, object],
        given: Mapping[str, Any],
        shape: Any = None,
    ) -> GraphTensor:
        """`shape` is that of the gradient."""
        from graphconv.selection.request import checked_allow, solver_named  # slow to import

        for option in _PLACES.keys() & given.keys():
            raise ProblemError(f"Graph.{direction} takes no {option}; pass it to {_PLACES[option]}")
        geometry = dict(given)
        activation = geometry.pop("activation") if direction == "forward" else None
        check_keywords(f"Graph.{direction}", geometry, OperationOptions.__optional_keys__)
        name, solver, allow = (geometry.pop(key, None) for key in ("name", "solver", "allow"))
        with self._step(name, direction) as step:
            inputs = {role: step.own(role, value) for role, value in operands.items()}
            x, w = (inputs[role].shape if role in inputs else shape for role in "xw")
            dtype, has_bias = next(iter(inputs.values())).dtype, "bias" in inputs
            problem = Problem(
                direction, x, w, dtype, bias=has_bias, activation=activation, **geometry
            )
            for role, (wanted, dtype) in problem.operands.items():
                checks.check_shape(direction, role, inputs[role], wanted)
                checks.check_dtype(direction, role, inputs[role], dtype)
            if solver is not None:
                solver_named(solver)
            outputs, settings = step.value(*problem.result[1:]), (solver, checked_allow(allow))
            return step.result(
                Convolve(step.name, tuple(inputs.values()), outputs, _shared(problem), *settings)
            )


@lru_cache(maxsize=1024)
def _shared(problem: Problem) -> Problem:
    """Equal problems become one object, which compares at once and works its shapes out once."""
    return problem


def bias_gradient(name: str, dy: GraphTensor, layout: Layout) -> list[Operation]:
    """The last one's result is dy, summed over all but its channels."""
    options.tensor_shape("dy's shape", dy.shape, batched=True)
    if not is_float(options.element_type(dy.dtype)):
        raise ProblemError("dy's dtype is int8, which runs forward only; cast it to float32")
    step, kept = Step(name, set()), 1 if options.layout_triple(layout)[2] == "NCHW" else dy.ndim - 1
    sums = reduced(step, "sum", dy, [axis for axis in range(dy.ndim) if axis != kept])
    step.reshape(sums, (dy.shape[kept],))
    return step.operations


def _batched(step: Step, x: GraphTensor, shape: Shape, batch: Shape) -> GraphTensor:
    x, whole = step.reshape(x, shape), batch + shape[-2:]
    x = x if x.size == math.prod(whole) else step.add(views.broadcast(x, whole))
    return step.reshape(x, (math.prod(batch), *shape[-2:]))


def _product(step: Step, a: GraphTensor, b: GraphTensor, allow: frozenset[str]) -> GraphTensor:
    """Integers wrap, as in NumPy. The GEMM kernels take none but int8, so the rest are reduced."""
    (count, rows, terms), columns, dtype = a.shape, b.shape[2], a.dtype
    if dtype in options.DTYPES:
        problem = as_problem(a.shape, columns, dtype)
        outputs = step.value((count, rows, columns), problem.result[2])
        sums = step.add(MatMul(step.name, (a, b), outputs, problem, allow=allow))
    else:
        sides = (
            step.reshape(a, (count, rows, terms, 1)),
            step.reshape(b, (count, 1, terms, columns)),
        )
        body = apply("multiply", *(cast(Operand(side, dtype), "int64") for side in (0, 1)))
        outputs, shape = step.value((count, rows, 1, columns), body.dtype), (*a.shape, columns)
        sums = step.add(Reduce(step.name, sides, outputs, "sum", shape, (2,), body))
    if sums.dtype == dtype:
        return sums
    return step.map(cast(Operand(0, sums.dtype), dtype), [sums], sums.shape)
