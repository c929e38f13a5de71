"""Tensors of more than 2^31 elements, through the public interface. Each is 4.4 GB."""

import os

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import graphconv

pytestmark = pytest.mark.skipif(
    os.environ.get("GRAPHCONV_LONG_TESTS") != "1", reason="set GRAPHCONV_LONG_TESTS=1"
)

PERIOD = 251
"""A prime, so that an offset which wraps around lands on other values."""


def periodic(shape, dtype):
    """An array that repeats along its first axis, and one period of it."""
    period = np.random.default_rng(0).integers(-3, 4, (PERIOD, *shape[1:])).astype(dtype)
    return np.resize(period, shape), period


def assert_periodic(array, period):
    step = 4096 * PERIOD if period[0].size < 64 else PERIOD
    block = np.resize(period, (step, *period.shape[1:])).view(np.uint8)
    for start in range(0, len(array), step):
        part = array[start : start + step].view(np.uint8)
        assert np.array_equal(part, block[: len(part)]), f"from index {start}"


@pytest.mark.parametrize("images", [1, 4], ids=["wide offsets", "slices"])
async def test_forward_and_backward_data(images):
    pixels, channels = 2**26 + 2**20, 32
    x, x_period = periodic((pixels, channels), np.float16)
    assert x.size > 2**31
    shape = (images, pixels // images, channels)
    w = np.random.default_rng(1).integers(-3, 4, (2, 1, channels)).astype(np.float16)
    matrix = w[:, 0].astype(np.float32)
    y = await graphconv.forward(x.reshape(shape), w, layout="NHWC")
    y_period = (x_period @ matrix.T).astype(np.float16)
    assert_periodic(y.reshape(pixels, -1), y_period)
    del x
    dx = await graphconv.backward_data(y, w, shape, layout="NHWC")
    assert_periodic(dx.reshape(pixels, -1), (y_period @ matrix).astype(np.float16))


@pytest.mark.parametrize("limit", [None, 0])
async def test_a_weight_gradient_over_more_pixels_than_a_gemm_can_count(limit):
    shape = (2**15 + 3, 2**16 + 1, 1)
    x, _ = periodic(shape, np.float16)
    assert x.size > 2**31
    dy, expected = np.zeros((shape[0], 2**12 + 1, 1), np.float16), 0.0
    for image, position, value in ((0, 5, 1), (2**14, 77, 10), (-1, -1, 100), (-2, 9, 300)):
        dy[image, position] = value
        expected += value * float(x[image, ::16][position, 0])
    options = {"stride": 16, "layout": "NHWC", "workspace_limit": limit}
    dw = await graphconv.backward_weights(x, dy, (1, 1, 1), **options)
    assert_array_equal(dw, np.full((1, 1, 1), expected, np.float16))
