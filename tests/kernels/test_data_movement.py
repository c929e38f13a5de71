"""The kernels that do no multiplying, in their CPU form and in their GPU form."""

from dataclasses import replace

import numpy as np
import pytest

from graphconv.kernels.common.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT8
from graphconv.kernels.common.strided import Strided, dense
from graphconv.kernels.epilogue import Epilogue
from graphconv.kernels.move.copy import emit_copy
from graphconv.kernels.move.strided_sum import emit_fill, emit_sum_of_parts
from graphconv.problem.accuracy import deviation
from graphconv.problem.reference import reference_bias_gradient
from graphconv.scheduler.plan.schedule import minimum_workspace
from graphconv.scheduler.plan.tasks import Role, TaskGraph
from tests.support import serial
from tests.support.convolutions import bias_gradient_tasks


@pytest.fixture(params=["cpu", "portable"])
def target(request):
    return serial.target(backend=request.param)


def strided_like(tensor, base, view):
    start = view.__array_interface__["data"][0] - base.__array_interface__["data"][0]
    return Strided(tensor, tuple(s // base.itemsize for s in view.strides), start // base.itemsize)


def assert_copies(target, source, cut, order, *, dtype=None, padding=None, margin=0):
    """Copy `cut(source)` into a tensor whose axes lie in `order`. Returns the kernel's name."""
    view = cut(source)
    padded = np.pad(view, padding or 0).astype(dtype or source.dtype)
    stored = np.full([padded.shape[i] + margin for i in order], -1, f"i{padded.itemsize}")
    want = stored.view(padded.dtype)
    window = want.transpose(np.argsort(order))[tuple(slice(margin, None) for _ in order)]
    window[...] = padded
    tasks = TaskGraph()
    given = tasks.tensor("source", source.shape, source.dtype, Role.INPUT)
    result = tasks.tensor("result", want.shape, want.dtype, Role.OUTPUT)
    views = strided_like(given, source, view), strided_like(result, want, window)
    emit_copy(tasks, "copy", view.shape, *views, target, padding=padding)
    got = serial.run(tasks, {"source": source})["result"]
    np.testing.assert_array_equal(got.view(stored.dtype), stored)
    return tasks.nodes["copy"].kernel


def random_bits(rng, shape, dtype):
    return rng.integers(0, 256, (*shape, dtype.itemsize), np.uint8).view(dtype)[..., 0].copy()


@pytest.mark.parametrize(
    ("dtype", "shape", "zeros"),
    [
        (FLOAT16, (2, 72, 136), 0),
        (FLOAT16, (3, 67, 49), 5),
        (FLOAT16, (2, 19, 196), 0),
        (FLOAT32, (2, 132, 260), 0),
        (FLOAT32, (1, 17, 33), 0),
        (FLOAT64, (2, 34, 37), 0),
        (INT8, (2, 80, 48), 0),
    ],
)
def test_transposes_keep_every_bit(target, dtype, shape, zeros):
    source = random_bits(np.random.default_rng(0), shape, dtype)
    padding = [(0, 0), (0, zeros), (0, 0)]
    assert assert_copies(target, source, lambda a: a, (0, 2, 1), padding=padding) == "transpose"


@pytest.mark.parametrize("flipped", [False, True])
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (FLOAT16, (3, 328, 49)),
        (FLOAT16, (2, 1000, 9)),
        (FLOAT32, (2, 132, 127)),
        (FLOAT32, (2, 3000, 3)),
        (FLOAT64, (1, 70, 50)),
        (INT8, (2, 1200, 25)),
    ],
)
def test_narrow_transposes_keep_every_bit(dtype, shape, flipped):
    source = random_bits(np.random.default_rng(0), shape, dtype)
    source = source.transpose(0, 2, 1).copy() if flipped else source
    target = serial.target(backend="portable")
    assert assert_copies(target, source, lambda a: a, (0, 2, 1)) == "narrow_transpose"


@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT32])
def test_copies_between_random_strided_views(target, dtype):
    rng = np.random.default_rng(1)
    for _ in range(60):
        rank = int(rng.integers(1, 6))
        shape = rng.choice([1, 2, 3, 4, 8, 9, 12], rank)
        cuts = tuple(slice(None, None, int(step)) for step in rng.choice([1, 1, 1, -1, 2], rank))
        assert_copies(
            target,
            random_bits(rng, shape, dtype),
            lambda a, cuts=cuts: a[cuts],
            rng.permutation(rank) if rng.random() < 0.6 else np.arange(rank),
            padding=rng.choice([0, 0, 1, 3], (rank, 2)).tolist() if rng.random() < 0.4 else None,
            margin=int(rng.random() < 0.2),
        )


def test_a_zero_stride_repeats_and_a_wide_index_agrees(target):
    source = random_bits(np.random.default_rng(2), (40, 1, 300), FLOAT32)
    for limited in (target, replace(target, offset_limit=1)):
        assert_copies(limited, source, lambda a: np.broadcast_to(a, (40, 3, 300)), (0, 1, 2))
        assert_copies(limited, source, lambda a: a, (2, 1, 0))


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16])
def test_casts_round_to_nearest_even(target, dtype):
    ties = [1 + 2.0**-11, 1 + 3 * 2.0**-11, 1 + 2.0**-8, 1 + 3 * 2.0**-8, -0.0, 1e-7, np.inf, 7e4]
    source = np.concatenate([ties, np.random.default_rng(3).normal(size=999)]).astype(FLOAT32)
    with np.errstate(over="ignore"):
        assert_copies(target, source, lambda a: a, (0,), dtype=dtype)


@pytest.mark.parametrize("parts", [0, 1, 3, 137])
@pytest.mark.parametrize("shape", [(5, 1, 24), (1, 1, 3, 37), (2, 1, 9001)])
def test_sums_of_parts_get_bias_addend_and_relu(target, parts, shape):
    rng = np.random.default_rng(4)
    arrays = {
        "parts": rng.integers(-9, 10, (max(parts, 1), *shape)).astype(FLOAT32),
        "bias": rng.integers(-9, 10, shape[2]).astype(FLOAT16),
        "addend": rng.integers(-9, 10, shape).astype(FLOAT16),
    }
    arrays["addend"][0, 0, 1] = np.nan
    tasks = TaskGraph()
    source, bias, addend = (
        tasks.tensor(n, a.shape, a.dtype, Role.INPUT) for n, a in arrays.items()
    )
    result = dense(tasks.tensor("result", shape, FLOAT16, Role.OUTPUT))
    epilogue = Epilogue(bias, addend, relu=True)
    if parts:
        where = (tasks, "sum", shape, Strided(source, result.strides), result, target, epilogue)
        emit_sum_of_parts(*where, parts=parts, part_stride=addend.size)
    else:
        emit_fill(tasks, "fill", shape, result, target, epilogue)
    sums = arrays["parts"][:parts].sum(0) + arrays["bias"].reshape(-1, *[1] * len(shape[3:]))
    want = np.maximum(sums + arrays["addend"], 0)
    np.testing.assert_array_equal(serial.run(tasks, arrays)["result"], want)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_bias_gradients_are_exact_within_any_limit(target, layout):
    rng = np.random.default_rng(5)
    for shape in [(3, 5, 7, 7), (0, 3, 3), (9, 72, 16, 72), (700, 1, 1), (2, 3, 5, 4, 301)]:
        dy = rng.integers(-3, 4, shape).astype(FLOAT32)
        for limit in (None, 0, 1100):
            tasks = bias_gradient_tasks(shape, FLOAT32, layout, target, limit)
            assert limit is None or minimum_workspace(tasks, target.device.alignment) <= limit
            got = serial.run(tasks, {"dy": dy})["db"]
            np.testing.assert_array_equal(got, reference_bias_gradient(dy, layout))


@pytest.mark.parametrize(("layout", "shape"), [("NCHW", (256, 4, 8192)), ("NHWC", (256, 8192, 4))])
def test_long_bias_sums_stay_accurate_and_keep_infinity(target, layout, shape):
    dy = np.random.default_rng(6).random(shape, FLOAT32)
    tasks = bias_gradient_tasks(shape, FLOAT32, layout, target, 0)
    got = serial.run(tasks, {"dy": dy})["db"]
    assert deviation(got, reference_bias_gradient(dy, layout)).within(1e-6)
    dy[0, 0, 0] = np.inf
    assert serial.run(tasks, {"dy": dy})["db"].tolist() == [np.inf, *got[1:]]


def test_half_precision_bias_gradients_round_once(target):
    dy = np.random.default_rng(7).integers(0, 4, (40, 30, 16)).astype(BFLOAT16)
    got = serial.run(bias_gradient_tasks(dy.shape, dy.dtype, "NHWC", target), {"dy": dy})["db"]
    assert got.tolist() == reference_bias_gradient(dy, "NHWC").astype(BFLOAT16).tolist()
