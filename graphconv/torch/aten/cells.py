"""Operators that work cell by cell, and those that fill a tensor."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from graphconv.graph.tensor import GraphTensor
from graphconv.kernels.common.dtypes import BOOL, accumulator, is_float
from graphconv.kernels.common.expression import Number
from graphconv.scheduler.plan.tasks import DType
from graphconv.torch.aten.builder import Builder
from graphconv.torch.aten.table import RULES, Unsupported, rule
from graphconv.torch.aten.terms import Term, call, term, where
from graphconv.torch.tensors import NUMPY_TYPES, TORCH_TYPES

_SAME_NAMES = """abs sign reciprocal sqrt rsqrt floor ceil trunc exp expm1 log log1p erf sin cos tan
    sinh cosh tanh relu sigmoid silu maximum minimum fmod remainder bitwise_not bitwise_and
    bitwise_or bitwise_xor"""
_ROWS = {
    **{name: name for name in _SAME_NAMES.split()},
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "mul": "multiply",
    "neg": "negative",
    "sgn": "sign",
    "round.default": "round",
    "div.Tensor": "divide",
    "div.Scalar": "divide",
    "true_divide": "divide",
    "floor_divide": "floor_divide",
    "pow": "power",
    "clamp_min": "maximum",
    "clamp_max": "minimum",
    "leaky_relu": "leaky_relu",
    "hardsigmoid": "hard_sigmoid",
    "hardswish": "hard_swish",
}
"""ATen's names for rows of the kernels' table."""
_TESTS = {
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "eq": "equal",
    "ne": "not_equal",
    **{f"logical_{name}": f"logical_{name}" for name in ("not", "and", "or", "xor")},
    "isnan": "isnan",
    "isinf": "isinf",
}


def _typed(arguments: Any, dtype: DType) -> list[Any]:
    return [term(a).to(dtype) if isinstance(a, GraphTensor) else a for a in arguments]


def _computed_in(g: Builder) -> DType:
    return accumulator(g.result.dtype) if is_float(g.result.dtype) else g.result.dtype


def _row(operation: str, g: Builder, *arguments: Any) -> Term:
    """Kernels compute 16-bit floats in 32 bits, but would round a number to 16."""
    is_plain = all(isinstance(a, GraphTensor) and a.dtype == g.result.dtype for a in arguments)
    return call(operation, *_typed(arguments, g.result.dtype if is_plain else _computed_in(g)))


def _test(operation: str, g: Builder, *arguments: Any) -> Term:
    likes: list[Any] = [
        torch.empty((1,) * min(a.ndim, 1), dtype=TORCH_TYPES[a.dtype], device="meta")
        if isinstance(a, GraphTensor)
        else a
        for a in arguments
    ]
    common = NUMPY_TYPES[torch.result_type(likes[0], likes[-1])]
    return call(operation, *_typed(arguments, common))


def formula(names: str) -> Callable[[Callable[..., Term]], Any]:
    """A rule whose function gets terms, in the type that PyTorch computes the result in."""

    def register(function: Callable[..., Term]) -> Any:
        return rule(names)(lambda g, *arguments: function(*_typed(arguments, _computed_in(g))))

    return register


RULES.update({name: partial(_row, operation) for name, operation in _ROWS.items()})
RULES.update({name: partial(_test, operation) for name, operation in _TESTS.items()})
rule("isposinf")(lambda g, x: _test("equal", g, x, math.inf))
rule("isneginf")(lambda g, x: _test("equal", g, x, -math.inf))
formula("sigmoid_backward")(lambda dy, y: dy * (1 - y) * y)
formula("tanh_backward")(lambda dy, y: dy * (1 - y * y))
formula("leaky_relu_backward")(lambda dy, x, slope, _: where(x > 0, dy, dy * slope))
formula("hardsigmoid_backward")(lambda dy, x: where(call("abs", x) < 3, dy / 6, 0))
formula("native_dropout_backward")(lambda dy, mask, scale: dy * (mask * scale))
formula("log2")(lambda x: call("log", x) / math.log(2))
formula("log10")(lambda x: call("log", x) / math.log(10))


def _scaled_sum(operation: str, g: Builder, a: Any, b: Any, alpha: Any) -> Term:
    if alpha == 1:
        return _row(operation, g, a, b)
    a, b = _typed((a, b), _computed_in(g))
    return call(operation, a, b * alpha)


RULES["add"], RULES["sub"] = partial(_scaled_sum, "add"), partial(_scaled_sum, "subtract")
RULES["rsub"] = lambda g, a, b, alpha: _scaled_sum("subtract", g, b, a, alpha)


@rule("div.Tensor_mode div.Scalar_mode")
def _rounded_quotient(g: Builder, a: Any, b: Any, mode: str | None) -> Term:
    quotient = _row("floor_divide" if mode == "floor" else "divide", g, a, b)
    return call("trunc", quotient) if mode == "trunc" else quotient


@formula("clamp")
def _clamp(x: Term, low: Any, high: Any) -> Term:
    x = x if low is None else call("maximum", x, low)
    return x if high is None else call("minimum", x, high)


@rule("hardtanh")
def _hardtanh(g: Builder, x: GraphTensor, low: float, high: float) -> GraphTensor:
    y = g.known["clipped", x, low, high] = g.store(call("clip", x, low, high))
    return y


@rule("hardtanh_backward")
def _hardtanh_backward(g: Builder, dy: GraphTensor, x: GraphTensor, low: Any, high: Any) -> Term:
    """The result tells as much as x, and the next layer keeps it anyway."""
    cells = term(g.known.get(("clipped", x, low, high), x))
    return where((cells <= low) | (cells >= high), 0, dy)


@rule("threshold_backward")
def _threshold_backward(g: Builder, dy: GraphTensor, x: GraphTensor, threshold: float) -> Term:
    return where(term(x) <= threshold, 0, dy) if threshold else call("relu_backward", dy, x)


@rule("gelu")
def _gelu(g: Builder, x: GraphTensor, approximate: str) -> GraphTensor:
    return g.gelu(x, approximate=approximate)


@formula("gelu_backward")
def _gelu_backward(dy: Term, x: Term, approximate: str) -> Any:
    if approximate == "none":
        density = call("exp", x * x * -0.5) * (2 * math.pi) ** -0.5
        return dy * ((call("erf", x * 0.5**0.5) + 1) * 0.5 + x * density)
    slope, cubic = math.sqrt(8 / math.pi), x * x * 0.044715
    gate = call("sigmoid", x * slope * (1 + cubic))
    return dy * gate * ((1 - gate) * x * slope * (cubic * 3 + 1) + 1)


@formula("silu_backward")
def _silu_backward(dy: Term, x: Term) -> Term:
    gate = call("sigmoid", x)
    return dy * gate * (x * (1 - gate) + 1)


@formula("hardswish_backward")
def _hardswish_backward(dy: Term, x: Term) -> Term:
    return where(x <= -3, 0, where(x < 3, dy * (x / 3 + 0.5), dy))


@rule("where.self")
def _where(g: Builder, condition: GraphTensor, *values: GraphTensor) -> Term:
    return where(term(condition).to(BOOL), *_typed(values, g.result.dtype))


@rule("masked_fill")
def _masked_fill(g: Builder, x: GraphTensor, mask: GraphTensor, value: Any) -> Term:
    return where(mask, *_typed((value, x), g.result.dtype))


@rule("clone alias detach lift_fresh_copy _to_copy prims.convert_element_type")
def _same_cells(g: Builder, x: GraphTensor, *_: Any) -> Term:
    return term(x)


@rule("copy.default fill.Tensor")
def _copy(g: Builder, _: GraphTensor, source: GraphTensor, *__: Any) -> Term:
    return term(source)


def _fill(g: Builder, value: Any) -> GraphTensor:
    dtype = g.result.dtype
    number = Number(
        value if is_float(dtype) else bool(value) if dtype == BOOL else int(value), dtype
    )
    return g.full(g.result.shape, number.value, dtype)


rule("zeros zeros_like new_zeros zero _efficientzerotensor")(lambda g, *_: _fill(g, 0))
rule("empty empty_like new_empty empty_strided new_empty_strided")(lambda g, *_: _fill(g, 0))
rule("ones ones_like new_ones")(lambda g, *_: _fill(g, 1))
rule("scalar_tensor")(lambda g, value, *_: _fill(g, value))
rule("full full_like fill.Scalar")(lambda g, _, value, *__: _fill(g, value))
rule("new_full")(lambda g, _, size, value, *__: _fill(g, value))


def _steps(g: Builder, start: float, step: float) -> GraphTensor:
    if not is_float(g.result.dtype) and (start % 1 or step % 1):
        raise Unsupported
    return g.constant((start + step * np.arange(g.result.size)).astype(g.result.dtype))


rule("arange.default")(lambda g, *_: _steps(g, 0, 1))
rule("arange.start")(lambda g, start, *_: _steps(g, start, 1))
rule("arange.start_step")(lambda g, start, end, step, *_: _steps(g, start, step))
rule("prims.iota")(lambda g, length, start, step, *_: _steps(g, start, step))
