"""The cell-by-cell methods. Each is a row of the expression language's table."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from graphconv.errors import ProblemError
from graphconv.graph.building import checks
from graphconv.graph.building.core import GraphCore, Step, TensorOrNumber
from graphconv.graph.operations.views import broadcast
from graphconv.graph.tensor import GraphTensor
from graphconv.kernels.common.dtypes import BOOL, FLOAT32, INT64, is_float
from graphconv.kernels.common.expression import OPERATIONS, Expression, Operand, apply, cast
from graphconv.problem.options import one_of, shown


class _Unary(Protocol):
    def __call__(self, x: GraphTensor, *, name: str | None = None) -> GraphTensor: ...


class _Binary(Protocol):
    def __call__(
        self, a: TensorOrNumber, b: TensorOrNumber, *, name: str | None = None
    ) -> GraphTensor: ...


def _method(function: Any, operation: str, meaning: str) -> Any:
    function.__name__, function.__qualname__, function.__doc__ = (
        operation,
        f"Graph.{operation}",
        meaning,
    )
    return function


def _unary(operation: str, meaning: str) -> Any:
    def method(self: "Maps", x: GraphTensor, *, name: str | None = None) -> GraphTensor:
        return self._map(operation, name, x=x)

    return _method(method, operation, meaning)


def _binary(operation: str, meaning: str) -> Any:
    def method(
        self: "Maps", a: TensorOrNumber, b: TensorOrNumber, *, name: str | None = None
    ) -> GraphTensor:
        return self._map(operation, name, a=a, b=b)

    return _method(method, operation, meaning)


class Maps(GraphCore):
    """Operands broadcast, and have one type. A number takes that of the tensors beside it."""

    add: _Binary = _binary("add", "a + b.")
    subtract: _Binary = _binary("subtract", "a - b.")
    multiply: _Binary = _binary("multiply", "a * b.")
    power: _Binary = _binary("power", "a ** b.")
    maximum: _Binary = _binary("maximum", "The larger of a and b, or NaN if either is.")
    minimum: _Binary = _binary("minimum", "The smaller of a and b, or NaN if either is.")
    less: _Binary = _binary("less", "a < b, as bools.")
    greater: _Binary = _binary("greater", "a > b, as bools.")
    equal: _Binary = _binary("equal", "a == b, as bools.")
    negative: _Unary = _unary("negative", "-x.")
    abs: _Unary = _unary("abs", "x without its sign.")
    exp: _Unary = _unary("exp", "e to the power of x.")
    log: _Unary = _unary("log", "The natural logarithm.")
    sqrt: _Unary = _unary("sqrt", "The square root.")
    erf: _Unary = _unary("erf", "The error function.")
    tanh: _Unary = _unary("tanh", "The hyperbolic tangent.")
    relu: _Unary = _unary("relu", "x, with zero for what is negative. NaN stays.")
    sigmoid: _Unary = _unary("sigmoid", "1 / (1 + exp(-x)).")
    silu: _Unary = _unary("silu", "x * sigmoid(x).")
    hard_sigmoid: _Unary = _unary("hard_sigmoid", "clip(x + 3, 0, 6) / 6.")
    hard_swish: _Unary = _unary("hard_swish", "x * hard_sigmoid(x).")

    def divide(
        self, a: TensorOrNumber, b: TensorOrNumber, *, name: str | None = None
    ) -> GraphTensor:
        """a / b, of floats."""
        with self._step(name, "divide") as step:
            quotient = _apply(step, "divide", {"a": a, "b": b})
            checks.check_float("divide", "the operands' type", quotient.dtype)
            return step.result(quotient)

    def gelu(
        self, x: GraphTensor, *, approximate: str = "none", name: str | None = None
    ) -> GraphTensor:
        """x times the normal distribution function of x, or with "tanh" its approximation."""
        with self._step(name, "gelu") as step:
            is_exact = one_of("approximate", approximate, ("none", "tanh")) == "none"
            return step.result(_apply(step, "gelu" if is_exact else "gelu_tanh", {"x": x}))

    def leaky_relu(
        self, x: GraphTensor, slope: TensorOrNumber = 0.01, *, name: str | None = None
    ) -> GraphTensor:
        """x, times `slope` where it is negative."""
        return self._map("leaky_relu", name, x=x, slope=slope)

    def where(
        self,
        condition: GraphTensor,
        a: TensorOrNumber,
        b: TensorOrNumber,
        *,
        name: str | None = None,
    ) -> GraphTensor:
        """a where `condition` is not zero, and b elsewhere."""
        with self._step(name, "where") as step:
            if isinstance(condition, bool):
                raise ProblemError(
                    f"condition is {condition}, as == and != do not compare a tensor's cells; "
                    "use graph.equal"
                )
            return step.result(_apply(step, "where", {"condition": condition, "a": a, "b": b}))

    def clip(
        self,
        x: GraphTensor,
        low: TensorOrNumber | None = None,
        high: TensorOrNumber | None = None,
        *,
        name: str | None = None,
    ) -> GraphTensor:
        """minimum(maximum(x, low), high). Either bound may be None. NaN stays."""
        with self._step(name, "clip") as step:
            bounds = {
                role: bound for role, bound in (("low", low), ("high", high)) if bound is not None
            }
            if not bounds:
                return step.result(step.own("x", x))
            operation = "clip" if len(bounds) == 2 else "minimum" if low is None else "maximum"
            return step.result(_apply(step, operation, {"x": x, **bounds}))

    def relu_backward(
        self, dy: GraphTensor, y: GraphTensor, *, name: str | None = None
    ) -> GraphTensor:
        """dy, with zero where the ReLU's result y is not above zero. A NaN in y passes dy."""
        with self._step(name, "relu_backward") as step:
            shape = step.own("dy", dy).shape
            checks.check_shape("relu_backward", "y", step.own("y", y), shape)
            return step.result(_apply(step, "relu_backward", {"dy": dy, "y": y}))

    def cast(self, x: GraphTensor, dtype: Any, *, name: str | None = None) -> GraphTensor:
        """x in another type: rounded to the nearest float, or towards zero to an integer."""
        with self._step(name, "cast") as step:
            x, dtype = step.own("x", x), checks.any_dtype("dtype", dtype)
            checks.check_computable("cast", "x", x.dtype)
            checks.check_computable("cast", "dtype", dtype)
            return step.result(step.map(cast(Operand(0, x.dtype), dtype), [x], x.shape))

    def full(
        self, shape: Sequence[int], value: float, dtype: Any = "float32", *, name: str | None = None
    ) -> GraphTensor:
        """`value` in every cell. It takes the memory of one."""
        with self._step(name, "full") as step:
            shape, dtype = checks.any_shape("shape", shape), checks.any_dtype("dtype", dtype)
            checks.check_computable("full", "dtype", dtype)
            cell = step.constant(np.array(checks.number("value", value, dtype).value, dtype))
            return step.result(broadcast(cell, shape))

    def map(
        self, operation: str, *operands: TensorOrNumber, name: str | None = None
    ) -> GraphTensor:
        """Any cell-by-cell operation that kernels have, by its name, such as "floor" or "sin"."""
        if not isinstance(operation, str) or operation not in OPERATIONS:
            raise ProblemError(
                f"operation is {shown(operation)}; use one of {', '.join(OPERATIONS)}"
            )
        return self._map(operation, name, **{f"operands[{i}]": v for i, v in enumerate(operands)})

    def _map(self, operation: str, name: str | None, /, **operands: object) -> GraphTensor:
        with self._step(name, operation) as step:
            return step.result(_apply(step, operation, operands))


def _apply(step: Step, operation: str, operands: Mapping[str, object]) -> GraphTensor:
    row = OPERATIONS[operation]
    if len(operands) != row.arity:
        raise ProblemError(f"{operation} takes {row.arity} operands, but got {len(operands)}")
    tensors = {role: step.own(role, v) for role, v in operands.items() if not checks.is_number(v)}
    if not tensors:
        step.own(*next(iter(operands.items())))
    conditions, roles = list(operands)[: row.conditions], list(operands)[row.conditions :]
    for role, tensor in tensors.items():
        checks.check_computable(operation, role, tensor.dtype)
    is_whole = all(isinstance(operands[role], int | np.integer) for role in roles)
    dtype = next((tensors[r].dtype for r in roles if r in tensors), INT64 if is_whole else FLOAT32)
    if row.template(dtype) is None:
        kinds = "integers" if is_float(dtype) else "floats" if row.integer is None else "numbers"
        raise ProblemError(
            f"{roles[0]} is {dtype}, but {operation} takes {kinds}; cast it with graph.cast"
        )
    arguments: list[Expression] = []
    for role, value in operands.items():
        wanted = BOOL if role in conditions else dtype
        if role not in tensors:
            arguments.append(checks.number(role, value, wanted))
            continue
        if role in roles:
            checks.check_dtype(operation, role, tensors[role], dtype)
        arguments.append(cast(Operand(list(tensors).index(role), tensors[role].dtype), wanted))
    shape = checks.broadcast_shape(operation, [tensor.shape for tensor in tensors.values()])
    return step.map(apply(operation, *arguments), list(tensors.values()), shape)
