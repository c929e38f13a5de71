"""The table of cell-by-cell operations: for each, its meaning in NumPy and its OpenCL C.

In a template `a`, `b` and `c` are the arguments. `T` is the type of their values at the width being
rendered, `I` and `U` are the signed and unsigned integers of its size, and a function whose name
ends in `_T` is in functions.cl.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from graphconv.kernels.common.dtypes import BOOL, is_float
from graphconv.scheduler.plan.tasks import DType

Array: TypeAlias = NDArray[Any]


@dataclass(frozen=True)
class Operation:
    arity: int
    meaning: Callable[..., Array]
    """On arrays of float64, or of the arguments' own integer type."""
    real: str | None = None
    """For floats. Left out, like `integer` and `boolean`, those types are refused."""
    integer: str | None = None
    """The renderer wraps the result to a narrow type. Signed overflow must not occur."""
    boolean: str | None = None
    single: str | None = None
    """A better template for floats of up to 32 bits."""
    half: str | None = None
    """A cheaper one, which is accurate enough for 16 bits."""
    is_test: bool = False
    """The template is a comparison, and the result a bool."""
    jumps: bool = False
    """A tiny change of an argument can change the result, so no rounding before it is skipped."""
    conditions: int = 0
    """Leading arguments that are bools. The template gets them as masks."""

    def template(self, dtype: DType) -> str | None:
        if not is_float(dtype):
            return self.boolean if dtype == BOOL else self.integer
        half = self.half if dtype.itemsize == 2 else None
        single = self.single if dtype.itemsize <= 4 else None
        return half or single or self.real


def _any_type(arity: int, meaning: Callable[..., Array], text: str, **flags: Any) -> Operation:
    return Operation(arity, meaning, text, text, text, **flags)


def _test(meaning: Callable[..., Array], text: str, arity: int = 2) -> Operation:
    return _any_type(arity, meaning, text, is_test=True, jumps=True)


def _rounding(meaning: Callable[..., Array], name: str) -> Operation:
    return Operation(
        1, lambda a: meaning(a) if a.dtype.kind == "f" else a, f"{name}(a)", "a", jumps=True
    )


_erf = np.vectorize(math.erf, otypes=[float])
_erfc = np.vectorize(math.erfc, otypes=[float])


def _sigmoid(a: Array) -> Array:
    return np.asarray(np.exp(np.minimum(a, 0)) / (1 + np.exp(-np.abs(a))))


def _divide(a: Array, b: Array) -> Array:
    return np.asarray(a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b)


def _power(a: Array, b: Array) -> Array:
    if a.dtype.kind != "i":
        return np.asarray(a**b)
    return np.where(b >= 0, a ** np.maximum(b, 0), np.where((a == 1) | (a == -1), a ** (b & 1), 0))


_SIGMOID = "exp(fmin(a, (T)0)) / (1 + exp(-fabs(a)))"
_CUBIC = math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi)

OPERATIONS: dict[str, Operation] = {
    # Arithmetic. An integer `divide` rounds towards zero, and any division by zero gives 0.
    "add": Operation(2, np.add, "a + b", "as_T(as_U(a) + as_U(b))", "a | b"),
    "subtract": Operation(2, np.subtract, "a - b", "as_T(as_U(a) - as_U(b))"),
    "multiply": Operation(2, np.multiply, "a * b", "as_T(as_U(a) * as_U(b))", "a & b"),
    "divide": Operation(2, _divide, "a / b", "quotient_T(a, b)", single="divide_T(a, b)"),
    "floor_divide": Operation(
        2, np.floor_divide, "floor_divide_T(a, b)", "floor_quotient_T(a, b)", jumps=True
    ),
    "remainder": Operation(2, np.remainder, "modulo_T(a, b)", "floor_rest_T(a, b)", jumps=True),
    "fmod": Operation(2, np.fmod, "fmod(a, b)", "rest_T(a, b)", jumps=True),
    "power": Operation(2, _power, "real_power_T(a, b)", "integer_power_T(a, b)"),
    "negative": Operation(1, np.negative, "-a", "as_T(-as_U(a))"),
    "abs": Operation(1, np.abs, "fabs(a)", "as_T(abs(a))", "a"),
    "sign": Operation(1, np.sign, "a != a ? a : sign(a)", "a > 0 ? (T)1 : a < 0 ? (T)-1 : a"),
    "square": Operation(1, np.square, "a * a", "as_T(as_U(a) * as_U(a))"),
    "reciprocal": Operation(1, np.reciprocal, "1 / a", single="divide_T((T)1, a)"),
    "sqrt": Operation(1, np.sqrt, "sqrt(a)", single="root_T(a)"),
    "rsqrt": Operation(1, lambda a: 1 / np.sqrt(a), "rsqrt(a)"),
    "floor": _rounding(np.floor, "floor"),
    "ceil": _rounding(np.ceil, "ceil"),
    "round": _rounding(np.rint, "rint"),
    "trunc": _rounding(np.trunc, "trunc"),
    # Choices. NaN passes through them.
    "maximum": _any_type(2, np.maximum, "larger_T(a, b)"),
    "minimum": _any_type(2, np.minimum, "smaller_T(a, b)"),
    "clip": _any_type(3, np.clip, "smaller_T(larger_T(a, b), c)", single="clip_T(a, b, c)"),
    "where": _any_type(3, np.where, "a ? b : c", conditions=1),
    # Tests and bits
    "less": _test(np.less, "a < b"),
    "less_equal": _test(np.less_equal, "a <= b"),
    "greater": _test(np.greater, "a > b"),
    "greater_equal": _test(np.greater_equal, "a >= b"),
    "equal": _test(np.equal, "a == b"),
    "not_equal": _test(np.not_equal, "a != b"),
    "isnan": _test(np.isnan, "a != a", arity=1),
    "isinf": Operation(1, np.isinf, "fabs(a) == (T)INFINITY", is_test=True, jumps=True),
    "logical_not": _test(np.logical_not, "a == 0", arity=1),
    "logical_and": _test(np.logical_and, "(a != 0) & (b != 0)"),
    "logical_or": _test(np.logical_or, "(a != 0) | (b != 0)"),
    "logical_xor": _test(np.logical_xor, "(a != 0) ^ (b != 0)"),
    "bitwise_not": Operation(1, np.invert, None, "~a", "a ^ 1"),
    "bitwise_and": Operation(2, np.bitwise_and, None, "a & b", "a & b"),
    "bitwise_or": Operation(2, np.bitwise_or, None, "a | b", "a | b"),
    "bitwise_xor": Operation(2, np.bitwise_xor, None, "a ^ b", "a ^ b"),
    "left_shift": Operation(2, np.left_shift, None, "shift_left_T(a, b)"),
    "right_shift": Operation(2, np.right_shift, None, "shift_right_T(a, b)"),
    # Functions
    "exp": Operation(1, np.exp, "exp(a)", single="exp_T(a)", half="rough_exp_T(a)"),
    "erf": Operation(1, _erf, "erf(a)", single="erf_T(a)"),
    "tanh": Operation(1, np.tanh, "tanh(a)", single="tanh_T(a)"),
    **{
        name: Operation(1, getattr(np, name), f"{name}(a)")
        for name in ("expm1", "log", "log1p", "sinh", "cosh")
    },
    **{name: Operation(1, getattr(np, name), f"{name}_T(a)") for name in ("sin", "cos", "tan")},
    **{
        f"arc{name}": Operation(1, getattr(np, f"arc{name}"), f"a{name}(a)")
        for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")
    },
    # Activations, as in PyTorch
    "relu": _any_type(1, lambda a: np.where(a < 0, np.zeros_like(a), a), "a < 0 ? (T)0 : a"),
    "relu_backward": _any_type(
        2, lambda dy, y: np.where(y <= 0, np.zeros_like(dy), dy), "b <= 0 ? (T)0 : a", jumps=True
    ),
    "relu6": Operation(1, lambda a: np.clip(a, 0, 6), "relu6_T(a)", "relu6_T(a)"),
    "leaky_relu": Operation(
        2,
        lambda a, slope: np.where(a < 0, a * slope, a),
        "a < 0 ? a * b : a",
        "a < 0 ? as_T(as_U(a) * as_U(b)) : a",
    ),
    "sigmoid": Operation(1, _sigmoid, _SIGMOID, single="sigmoid_T(a)", half="rough_sigmoid_T(a)"),
    "silu": Operation(
        1,
        lambda a: a * _sigmoid(a),
        f"a * ({_SIGMOID})",
        single="a * sigmoid_T(a)",
        half="a * rough_sigmoid_T(a)",
    ),
    "gelu": Operation(
        1,
        lambda a: a * (_erfc(-a / math.sqrt(2)) / 2),
        "a * (erfc(a / -M_SQRT2) / 2)",
        single="a * normal_cdf_T(a)",
        half="a * rough_normal_cdf_T(a)",
    ),
    "gelu_tanh": Operation(
        1,
        lambda a: a * _sigmoid(a * (_CUBIC[0] + _CUBIC[1] * a * a)),
        "a / (1 + exp(-a * ({} + {} * a * a)))".format(*_CUBIC),
        single="a * sigmoid_T(a * ({}f + {}f * a * a))".format(*_CUBIC),
    ),
    "hard_sigmoid": Operation(
        1,
        lambda a: np.clip(a + 3, 0, 6) / 6,
        "relu6_T(a + 3) / 6",
        single="relu6_T(a + 3) * 0x1.555556p-3f",
    ),
    "hard_swish": Operation(
        1,
        lambda a: a * (np.clip(a + 3, 0, 6) / 6),
        "a * (relu6_T(a + 3) / 6)",
        single="a * (relu6_T(a + 3) * 0x1.555556p-3f)",
    ),
    "softplus": Operation(1, lambda a: np.logaddexp(a, 0), "fmax(a, (T)0) + log1p(exp(-fabs(a)))"),
}

ACTIVATIONS = ("relu", "relu6", "sigmoid", "tanh", "silu", "gelu", "hard_swish")
"""The rows that a convolution takes by name."""
