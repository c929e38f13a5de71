"""Attributes and opsets that ONNX's own cases leave out, against ONNX Runtime."""

import numpy as np
import onnx
import pytest

from graphconv.onnx import load
from tests.onnx.support import assert_agrees, judge, model_of, noise
from tests.support.markers import long

pytestmark = long

IMAGE = noise(2, 4, 7, 10)
WEIGHTS = {"w": noise(4, 2, 3, 2), "b": noise(4), "v": noise(4) ** 2, "m": noise(10, 3)}


def scales(*values):
    return np.float32([1, 1, *values])


def check(call, opset, x=IMAGE, outputs="y", **constants):
    proto = model_of(f"(float[n] x) => (float[n] y) {{ {outputs} = {call} }}", opset)
    for name, value in (WEIGHTS | constants).items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    proto.graph.input[0].type.tensor_type.ClearField("shape")
    del proto.graph.output[:]
    proto.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, outputs.split(", ")))
    assert_agrees(load(proto), judge(proto), x, limit=1e-5)


@pytest.mark.parametrize(
    ("call", "constants"),
    [
        ("Slice<starts = [1, -4], ends = [99, -1], axes = [1, 3]>(x)", {}),
        ("Pad<pads = [0, 0, 1, -2, 0, 0, -1, 3], value = 1.5>(x)", {}),
        ("Clip<min = -0.5>(x)", {}),
        ("Softmax(x)", {}),
        ("LogSoftmax<axis = 2>(x)", {}),
        ("Unsqueeze<axes = [0, 5]>(x)", {}),
        ("ReduceL2<axes = [1, 3], keepdims = 0>(x)", {}),
        ("ReduceLogSumExp<axes = [2]>(x)", {}),
        ("BatchNormalization<epsilon = 0.1>(x, b, b, b, v)", {}),
        ("Selu(x)", {}),
        ("PRelu(x, s)", {"s": noise(4, 1, 1)}),
        ("LRN<size = 3, alpha = 0.5>(x)", {}),
        ("Upsample(x, s)", {"s": scales(2, 1.6)}),
        ('Upsample<mode = "linear">(x, s)', {"s": scales(2, 3)}),
        ("Tile(x, r)", {"r": [2, 1, 3, 2]}),
        ("MatMul(x, m)", {}),
    ],
)
def test_opset_9(call, constants):
    check(call, 9, **constants)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_in_opset_10(mode):
    check(f'Resize<mode = "{mode}">(x, s)', 10, s=scales(0.6, 1.7))


@pytest.mark.parametrize("by", [(2, 2), (1.6, 1 / 3), (0.7, 0.7), (2.5, 1)])
@pytest.mark.parametrize(
    "rule",
    ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "half_pixel_symmetric"],
)
@pytest.mark.parametrize(
    "kind", ['nearest_mode = "floor"', 'mode = "linear"', 'mode = "cubic", cubic_coeff_a = -0.5']
)
def test_resize(kind, rule, by):
    check(f'Resize<{kind}, coordinate_transformation_mode = "{rule}">(x, , s)', 19, s=scales(*by))


@pytest.mark.parametrize(
    "geometry",
    [
        "pads = [0, 1, 2, 0], strides = [2, 3]",
        "pads = [1, 0, 1, 1], dilations = [2, 1]",
        'auto_pad = "SAME_UPPER", strides = [2, 2]',
        'auto_pad = "SAME_LOWER", strides = [2, 1]',
        'auto_pad = "VALID", strides = [1, 2]',
    ],
)
def test_windows(geometry):
    check(f"Conv<group = 2, {geometry}>(x, w, b)", 19)
    check(f"ConvTranspose<group = 2, {geometry}>(x, w, b)", 19)
    for options in ("ceil_mode = 1", "storage_order = 1"):
        check(f"MaxPool<kernel_shape = [3, 2], {options}, {geometry}>(x)", 19, outputs="y, i")
    for options in (
        "ceil_mode = 1",
        "count_include_pad = 1",
        "ceil_mode = 1, count_include_pad = 1",
    ):
        check(f"AveragePool<kernel_shape = [3, 2], {options}, {geometry}>(x)", 19)


@pytest.mark.parametrize(
    "geometry",
    [
        "output_shape = [14, 19]",
        "output_shape = [16, 21]",
        "output_padding = [1, 0], pads = [1, 0, 0, 1]",
        'output_shape = [12, 17], auto_pad = "SAME_UPPER"',
    ],
)
def test_the_size_of_a_transposed_convolution(geometry):
    check(f"ConvTranspose<group = 2, strides = [2, 2], {geometry}>(x, w, b)", 19)


@pytest.mark.parametrize(
    ("call", "constants"),
    [
        ("Slice(x, s, e, a, t)", {"s": [-99], "e": [-(2**63)], "a": [3], "t": [-2]}),
        ("Slice(x, s, e, a, t)", {"s": [2**63 - 1], "e": [2], "a": [-2], "t": [-3]}),
        ("Gather<axis = -1>(x, i)", {"i": [[-2]]}),
        ("GatherElements<axis = 2>(x, i)", {"i": np.arange(-6, 6).reshape(1, 2, 3, 2)}),
        ('Einsum<equation = "bchw,wk,c->kbh">(x, m, b)', {}),
        ('Einsum<equation = "...w,wk">(x, m)', {}),
        ("CumSum<reverse = 1, exclusive = 1>(x, a)", {"a": 2}),
        ("LayerNormalization<axis = 1>(x, s)", {"s": noise(4, 7, 10)}),
        ("MeanVarianceNormalization(x)", {}),
    ],
)
def test_later_opsets(call, constants):
    check(call, 19, **constants)
