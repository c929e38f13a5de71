"""float16 gives float32's results, where a constant or a step between is past its range."""

import numpy as np
import pytest

from graphconv.onnx import load
from tests.onnx.support import assert_agrees, judge, model_of, noise
from tests.support.markers import long

CONSTANTS = {
    "pixels": np.float32(512 * 512),
    "fewer": np.float32(512 * 512 - 1),
    "tiny": np.float32(1e-7),
    "two": np.float32(2),
    "lowest": np.finfo(np.float32).min,
    "zero": np.float32(0),
    "pads": np.int64([0, 0, 0, 1]),
    "last": np.int64([1]),
    "places": np.arange(1100, dtype=np.float32)[:, None],
    "rates": noise(64),
    "w": noise(64, 64) / 8,
}


def model(body):
    return model_of(f"(float[a, b] x) => (float[c, d] y) {{ {body} }}", 17, **CONSTANTS)


@pytest.mark.parametrize(
    ("body", "spread"),
    [
        ("y = Div(x, pixels)", 1000),
        ("s = Pow(x, two) m = ReduceMean<axes = [1]>(s) r = Sqrt(m) y = Div(x, r)", 300),
        pytest.param("y = Mul(x, tiny)", 1000, marks=long),
        pytest.param("more = Mul(x, pixels) y = Div(more, fewer)", 1, marks=long),
        pytest.param("y = ReduceL2<axes = [1]>(x)", 100, marks=long),
        pytest.param("a = Abs(x) s = ReduceSum(a, last) y = Div(x, s)", 5000, marks=long),
        pytest.param("a = Mul(places, rates) s = Sin(a) y = Add(s, x)", 1, marks=long),
        pytest.param("z = Mul(x, zero) m = Mul(z, lowest) y = Add(x, m)", 1, marks=long),
        pytest.param("y = Pad(x, pads, pixels)", 1, marks=long),
    ],
)
def test_what_float16_cannot_hold(body, spread):
    proto = model(body)
    assert_agrees(load(proto, "float16"), judge(proto), spread * noise(1100, 64), limit=2e-3)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_float32_reaches_no_further_than_a_product(dtype):
    body = """m = Mul(x, lowest) s = Softmax(m) mixed = MatMul(s, w)
        a = Mul(places, rates) c = Cos(a) [sum] y = Add(mixed, c)"""
    loaded = load(model(body), dtype)
    flow = loaded._graph(loaded._kinds([(1100, 64)], {}))._flow()
    types = {op.name: op.result.dtype.name for op in flow.operations}
    assert [types[name] for name in ("m", "s", "a", "c")] == ["float32"] * 4
    assert [types[name] for name in ("x.cast", "mixed", "sum")] == [dtype] * 3
    assert flow.outputs["y"].dtype == np.float32


@long
@pytest.mark.parametrize("call", ["ReduceL2<axes = [1]>", "LpNormalization", "LRN<size = 3>"])
def test_a_files_own_float16_is_squared_in_float32(call):
    text = f"(float[a, b, c, d] x) => (float[e, f, g, h] y) {{ y = {call}(x) }}"
    x = (300 * noise(2, 8, 4, 4)).astype(np.float16)
    (expected,) = judge(model_of(text, 17)).run(None, {"x": x.astype(np.float32)})
    y = load(model_of(text.replace("float", "float16"), 17)).blocking(x)["y"]
    assert y.dtype == np.float16
    np.testing.assert_allclose(y, expected, rtol=2e-3)
