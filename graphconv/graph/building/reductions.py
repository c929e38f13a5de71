"""The methods that work over whole axes: reductions, softmax and the norms."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from graphconv.errors import ProblemError
from graphconv.graph.building import checks
from graphconv.graph.building.core import GraphCore, Step, TensorOrNumber
from graphconv.graph.operations.map import mapped
from graphconv.graph.operations.reductions import Reduce, Rows
from graphconv.graph.tensor import GraphTensor
from graphconv.kernels.common.dtypes import INT64, accumulator, is_float
from graphconv.kernels.common.expression import Expression, Operand, apply, cast
from graphconv.problem import options
from graphconv.problem.options import LayoutName, Shape, shown
from graphconv.scheduler.plan.tasks import DType

Axes: TypeAlias = int | Sequence[int] | None
Parameter: TypeAlias = TensorOrNumber | None

_OF_NOTHING = {"sum": 0, "prod": 1, "mean": math.nan}


class Reductions(GraphCore):
    def sum(
        self, x: GraphTensor, axis: Axes = None, *, keepdims: bool = False, name: str | None = None
    ) -> GraphTensor:
        """The sum over `axis`, or over all axes. Integers and bools are summed in 64 bits."""
        return self._reduce("sum", x, axis, keepdims, name)

    def prod(
        self, x: GraphTensor, axis: Axes = None, *, keepdims: bool = False, name: str | None = None
    ) -> GraphTensor:
        """As `sum`, for the product."""
        return self._reduce("prod", x, axis, keepdims, name)

    def mean(
        self, x: GraphTensor, axis: Axes = None, *, keepdims: bool = False, name: str | None = None
    ) -> GraphTensor:
        """The mean of floats over `axis`, or over all axes."""
        return self._reduce("mean", x, axis, keepdims, name)

    def max(
        self, x: GraphTensor, axis: Axes = None, *, keepdims: bool = False, name: str | None = None
    ) -> GraphTensor:
        """The largest cell over `axis`, or NaN if there is one."""
        return self._reduce("max", x, axis, keepdims, name)

    def min(
        self, x: GraphTensor, axis: Axes = None, *, keepdims: bool = False, name: str | None = None
    ) -> GraphTensor:
        """The smallest cell over `axis`, or NaN if there is one."""
        return self._reduce("min", x, axis, keepdims, name)

    def argmax(
        self,
        x: GraphTensor,
        axis: int | None = None,
        *,
        keepdims: bool = False,
        name: str | None = None,
    ) -> GraphTensor:
        """The int64 index of the first largest cell or NaN along `axis`, or among all cells."""
        return self._reduce("argmax", x, axis, keepdims, name)

    def argmin(
        self,
        x: GraphTensor,
        axis: int | None = None,
        *,
        keepdims: bool = False,
        name: str | None = None,
    ) -> GraphTensor:
        """As `argmax`, for the smallest."""
        return self._reduce("argmin", x, axis, keepdims, name)

    def softmax(self, x: GraphTensor, axis: Axes = -1, *, name: str | None = None) -> GraphTensor:
        """exp(x), divided by its sum over `axis`."""
        with self._step(name, "softmax") as step:
            return step.result(_rows(step, "softmax", _floats(step, "softmax", x), axis))

    def log_softmax(
        self, x: GraphTensor, axis: Axes = -1, *, name: str | None = None
    ) -> GraphTensor:
        """The logarithm of `softmax`, without its underflow."""
        with self._step(name, "log_softmax") as step:
            return step.result(_rows(step, "log_softmax", _floats(step, "log_softmax", x), axis))

    def batch_norm(
        self,
        x: GraphTensor,
        mean: TensorOrNumber,
        variance: TensorOrNumber,
        scale: Parameter = None,
        bias: Parameter = None,
        *,
        eps: float = 1e-5,
        layout: LayoutName = "NCHW",
        name: str | None = None,
    ) -> GraphTensor:
        """(x - mean) / sqrt(variance + eps) * scale + bias, with a cell of each by channel."""
        with self._step(name, "batch_norm") as step:
            x = _floats(step, "batch_norm", x)
            along = [_channel_axis(x, layout)]
            spread = _Parameters(step, x, along)
            divisor = apply("sqrt", apply("add", spread.read("variance", variance), _eps(eps)))
            body = apply("divide", 1 if scale is None else spread.read("scale", scale), divisor)
            factor = step.add(mapped(f"{step.name}.factor", body, spread.inputs, spread.shape))
            rest = _Parameters(step, x, along)
            body = apply(
                "multiply", apply("subtract", rest.x, rest.read("mean", mean)), rest.operand(factor)
            )
            return step.result(rest.finish(body, None, bias))

    def layer_norm(
        self,
        x: GraphTensor,
        scale: Parameter = None,
        bias: Parameter = None,
        *,
        axis: Axes = -1,
        eps: float = 1e-5,
        name: str | None = None,
    ) -> GraphTensor:
        """x with a mean of 0 and a variance of 1 over `axis`, times `scale`, plus `bias`.

        Those two have the sizes of the axes. If they have the shape of all the axes from `axis` on,
        those are the axes.
        """
        with self._step(name, "layer_norm") as step:
            return step.result(_norm(step, "layer_norm", "normalize", x, scale, bias, axis, eps))

    def rms_norm(
        self,
        x: GraphTensor,
        scale: Parameter = None,
        *,
        axis: Axes = -1,
        eps: float = 1e-5,
        name: str | None = None,
    ) -> GraphTensor:
        """As `layer_norm`, but only divided by sqrt(mean(x * x) + eps)."""
        with self._step(name, "rms_norm") as step:
            return step.result(_norm(step, "rms_norm", "rms", x, scale, None, axis, eps))

    def group_norm(
        self,
        x: GraphTensor,
        groups: int,
        scale: Parameter = None,
        bias: Parameter = None,
        *,
        eps: float = 1e-5,
        layout: LayoutName = "NCHW",
        name: str | None = None,
    ) -> GraphTensor:
        """As `layer_norm` over each image's groups of channels, with `scale` by channel."""
        with self._step(name, "group_norm") as step:
            x, count = _floats(step, "group_norm", x), options.integer("groups", groups, 1)
            axis = _channel_axis(x, layout)
            if x.shape[axis] % count:
                raise ProblemError(
                    f"groups is {count}, which does not divide the {x.shape[axis]} channels of x"
                )
            grouped = (*x.shape[:axis], count, x.shape[axis] // count, *x.shape[axis + 1 :])
            within = [other for other in range(1, len(grouped)) if other != axis]
            rows = _rows(step, "normalize", step.reshape(x, grouped), within, _eps(eps))
            parameters = _Parameters(step, step.reshape(rows, x.shape), [axis])
            return step.result(parameters.finish(parameters.x, scale, bias))

    def _reduce(
        self, kind: str, x: GraphTensor, axis: Axes, keepdims: bool, name: str | None
    ) -> GraphTensor:
        with self._step(name, kind) as step:
            x = _floats(step, kind, x) if kind == "mean" else step.own("x", x)
            checks.check_computable(kind, "x", x.dtype)
            shape = x.shape
            if kind.startswith("arg") and axis is None:
                x, axes = step.reshape(x, (x.size,)), checks.axes("axis", None, shape)
                result = reduced(step, kind, x, (0,))
            else:
                if kind.startswith("arg"):
                    checks.axis("axis", axis, shape)
                result = reduced(step, kind, x, axes := checks.axes("axis", axis, shape))
            sizes = [1 if i in axes else size for i, size in enumerate(shape)]
            if not options.flag("keepdims", keepdims):
                sizes = [size for i, size in enumerate(shape) if i not in axes]
            return step.result(step.reshape(result, tuple(sizes)))


def reduced(step: Step, kind: str, x: GraphTensor, axes: Sequence[int]) -> GraphTensor:
    """It keeps every axis."""
    cell: Expression = Operand(0, x.dtype)
    if kind in ("sum", "prod") and not is_float(x.dtype):
        cell = cast(cell, np.uint64 if x.dtype.kind == "u" else INT64)
    dtype = INT64 if kind.startswith("arg") else cell.dtype
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    if any(x.shape[axis] == 0 for axis in axes):
        if kind not in _OF_NOTHING:
            raise ProblemError(f"x has shape {x.shape}, and an empty axis has no {kind}")
        return step.fill(shape, _OF_NOTHING[kind], dtype)
    return step.add(
        Reduce(step.name, (x,), step.value(shape, dtype), kind, x.shape, tuple(sorted(axes)), cell)
    )


def _floats(step: Step, operation: str, x: object) -> GraphTensor:
    x = step.own("x", x)
    checks.check_float(operation, "x", x.dtype)
    return x


def _eps(eps: object) -> float:
    value = float(checks.number("eps", eps, np.dtype(float)).value)
    if not 0 <= value < math.inf:
        raise ProblemError(f"eps is {shown(eps)}; give a finite number from 0")
    return value


def _channel_axis(x: GraphTensor, layout: str) -> int:
    if x.ndim < 2:
        raise ProblemError(f"x has shape {x.shape}; give it a batch axis and a channel axis")
    return 1 if options.single_layout(layout) == "NCHW" else x.ndim - 1


def _rows(step: Step, kind: str, x: GraphTensor, axis: Axes, eps: float = 0.0) -> GraphTensor:
    axes, outputs = tuple(sorted(checks.axes("axis", axis, x.shape))), step.value(x.shape, x.dtype)
    return step.add(
        Rows(step.name, (x,), outputs, kind, x.shape, axes, Operand(0, x.dtype), eps=eps)
    )


def _norm(
    step: Step,
    operation: str,
    kind: str,
    x: GraphTensor,
    scale: Parameter,
    bias: Parameter,
    axis: Axes,
    eps: float,
) -> GraphTensor:
    x = _floats(step, operation, x)
    axes = sorted(checks.axes("axis", axis, x.shape))
    shapes = [given.shape for given in (scale, bias) if isinstance(given, GraphTensor)]
    if checks.is_integer(axis) and x.shape[axes[0] :] in shapes:
        axes = list(range(axes[0], x.ndim))
    parameters = _Parameters(step, _rows(step, kind, x, axes, _eps(eps)), axes)
    return parameters.finish(parameters.x, scale, bias)


class _Parameters:
    """Operands with a cell for each index on `axes`, for a map of x in 32 bits or more."""

    def __init__(self, step: Step, x: GraphTensor, axes: Sequence[int]) -> None:
        self._step, self._sizes = step, tuple(x.shape[axis] for axis in axes)
        self._dtype: DType = accumulator(x.dtype)
        self.shape: Shape = tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))
        self.inputs: list[GraphTensor] = []
        self.x = self.operand(x)

    def operand(self, value: GraphTensor) -> Expression:
        self.inputs.append(value)
        return cast(Operand(len(self.inputs) - 1, value.dtype), self._dtype)

    def read(self, role: str, given: object) -> Expression:
        if checks.is_number(given):
            return checks.number(role, given, self._dtype)
        value, x = self._step.own(role, given), self.inputs[0]
        if value.dtype != self._dtype:
            checks.check_dtype("a norm", role, value, x.dtype)
        if value.shape != self._sizes:
            raise ProblemError(
                f"{role} has shape {value.shape}, but x's {x.shape} calls for {self._sizes}; "
                "check the layout or the axis"
            )
        return self.operand(self._step.reshape(value, self.shape))

    def finish(self, body: Expression, scale: Parameter, bias: Parameter) -> GraphTensor:
        x = self.inputs[0]
        body = body if scale is None else apply("multiply", body, self.read("scale", scale))
        body = body if bias is None else apply("add", body, self.read("bias", bias))
        return x if body is self.x else self._step.map(cast(body, x.dtype), self.inputs, x.shape)
