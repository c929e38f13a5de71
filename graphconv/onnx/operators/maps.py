"""Operators that work cell by cell."""

from functools import reduce
from typing import Any

import numpy as np

from graphconv.kernels.common.dtypes import BOOL, FLOAT64, is_float
from graphconv.onnx.builder import Builder, Value
from graphconv.onnx.files import TYPES
from graphconv.onnx.network import Block
from graphconv.onnx.operators.table import operator

_SAME_NAMES = (
    "Abs Ceil Cos Cosh Equal Erf Exp Expm1 Floor Greater IsNaN Less Log Log1p Reciprocal Relu "
    "Round Sigmoid Sign Sin Sinh Softplus Sqrt Tan Tanh Where"
)
_MAPS = {
    **{name: name.lower() for name in _SAME_NAMES.split()},
    **{f"A{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: f"logical_{name.lower()}" for name in ("Not", "And", "Or", "Xor")},
    **{f"Bitwise{name}": f"bitwise_{name.lower()}" for name in ("Not", "And", "Or", "Xor")},
    "Add": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "Div": "divide",
    "Neg": "negative",
    "HardSwish": "hard_swish",
    "PRelu": "leaky_relu",
    "LessOrEqual": "less_equal",
    "GreaterOrEqual": "greater_equal",
}
_CHAINS = {"Sum": "add", "Mean": "add", "Max": "maximum", "Min": "minimum"}


@operator(" ".join(_MAPS))
def mapped(b: Builder, *operands: Value) -> Any:
    return getattr(b, _MAPS[b.node.operator])(*operands)


@operator(" ".join(_CHAINS))
def chained(b: Builder, *operands: Value) -> Value:
    result: Value = reduce(getattr(b, _CHAINS[b.node.operator]), operands)
    return b.divide(result, len(operands)) if b.node.operator == "Mean" else result


@operator("Pow")
def power(b: Builder, x: Value, y: Value) -> Value:
    if is_float(y.dtype) and not is_float(x.dtype):
        return b.cast(b.power(b.cast(x, FLOAT64), b.cast(y, FLOAT64)), x.dtype)
    return b.power(x, b.cast(y, x.dtype))


@operator("Mod")
def modulo(b: Builder, x: Value, y: Value, *, fmod: int) -> Value:
    return (b.fmod if fmod else b.remainder)(x, y)


@operator("IsInf")
def is_infinite(b: Builder, x: Value, *, detect_negative: int, detect_positive: int) -> Value:
    if detect_negative and detect_positive:
        return b.isinf(x)
    return b.equal(x, -np.inf if detect_negative else np.inf if detect_positive else np.nan)


@operator("LeakyRelu")
def leaky_relu(b: Builder, x: Value, *, alpha: float) -> Value:
    return b.leaky_relu(x, alpha)


@operator("Elu")
def elu(b: Builder, x: Value, *, alpha: float) -> Value:
    return b.where(b.less(x, 0), b.multiply(b.expm1(x), alpha), x)


@operator("HardSigmoid")
def hard_sigmoid(b: Builder, x: Value, *, alpha: float, beta: float) -> Value:
    if np.float32(alpha) == np.float32(1 / 6) and beta == 0.5:
        return b.hard_sigmoid(x)
    return b.clip(b.add(b.multiply(x, alpha), beta), 0, 1)


@operator("Gelu", approximate=("none", "tanh"))
def gelu(b: Builder, x: Value, *, approximate: str) -> Value:
    return b.gelu(x) if approximate == "none" else b.gelu_tanh(x)


@operator("Swish")
def swish(b: Builder, x: Value, *, alpha: float) -> Value:
    return b.silu(x) if alpha == 1 else b.multiply(x, b.sigmoid(b.multiply(x, alpha)))


@operator("Clip")
def clip(b: Builder, x: Value, min: Any = None, max: Any = None) -> Value:
    low, high = (np.array(v, np.float32) if isinstance(v, float) else v for v in (min, max))
    low, high = (v if v is None else b.reshape(b.cast(v, x.dtype), ()) for v in (low, high))
    if low is None or high is None:
        return x if low is high else b.minimum(x, high) if low is None else b.maximum(x, low)
    is_known = isinstance(low, np.ndarray) and isinstance(high, np.ndarray)
    return b.relu6(x) if is_known and low == 0 and high == 6 else b.clip(x, low, high)


@operator("Cast", ignores="saturate round_mode", to=TYPES)
def cast(b: Builder, x: Value, *, to: int) -> Value:
    return b.cast(x, TYPES[to])


@operator("CastLike", ignores="saturate round_mode", data_inputs=1)
def cast_like(b: Builder, x: Value, like: Value) -> Value:
    return b.cast(x, like.dtype)


@operator("Identity")
def identity(b: Builder, x: Value) -> Value:
    return x


@operator("Dropout", reads="ratio training_mode", ignores="seed")
def dropout(b: Builder, x: Value, ratio: Any = None, training_mode: Any = None) -> Any:
    is_training = any(b.integers(training_mode, "training_mode"))
    if is_training and (ratio is None or b.known(ratio, "ratio").any()):
        raise ValueError("Dropout with training_mode is random, and is not supported")
    return x, np.broadcast_to(np.ones((), BOOL if b.node.opset >= 10 else x.dtype), x.shape)


@operator("If", reads="condition")
def branch(b: Builder, condition: Value, *, then_branch: Block, else_branch: Block) -> Block:
    return then_branch if b.known(condition, "the condition").item() else else_branch
