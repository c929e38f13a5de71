"""The public functions. The solvers' own tests cover the range of geometries."""

import asyncio
import pickle

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import graphconv
from graphconv import Problem
from graphconv.problem.reference import reference
from tests.support.runtimes import case, integers, run_loop


def gradients(c, dy, **options):
    data = Problem("backward_data", c.x.shape, c.w.shape, **options)
    weights = Problem("backward_weights", c.x.shape, c.w.shape, **options)
    return reference(data, dy, c.w), reference(weights, c.x, dy), dy.sum((0, 2, 3))


def test_each_direction_is_exact_with_no_set_up(loop_name):
    c = case()
    dy = integers(c.y.shape, 5)

    async def main():
        return (
            await graphconv.forward(c.x, c.w, padding=1),
            await graphconv.backward_data(dy, c.w, c.x.shape, padding=1),
            await graphconv.backward_weights(c.x, dy, list(c.w.shape), padding=1),
            await graphconv.backward_bias(dy),
        )

    results = run_loop(loop_name, main)
    for result, expected in zip(results, (c.y, *gradients(c, dy, padding=1)), strict=True):
        assert (type(result), result.dtype) == (np.ndarray, np.float32)
        assert result.flags.c_contiguous
        assert result.flags.writeable
        assert_array_equal(result, expected)


async def test_bias_and_relu_are_applied():
    c, bias = case(), integers(4, 9)
    y = await graphconv.forward(c.x, c.w, bias, activation="relu", padding=1)
    assert_array_equal(y, np.maximum(c.y + bias[:, None, None], 0))


@pytest.mark.parametrize("needs", [(1, 1, 1), (1, 0, 0), (0, 1, 1), (0, 0, 1), (0, 0, 0)])
async def test_backward_returns_what_is_needed_from_one_plan(runtime, needs):
    c = case()
    dy = integers(c.y.shape, 5)
    with graphconv.profile() as profile:
        results = await graphconv.backward(c.x, c.w, dy, needs=needs, padding=1, runtime=runtime)
    assert len(profile.plans) == 1
    for needed, result, expected in zip(needs, results, gradients(c, dy, padding=1), strict=True):
        assert_array_equal(result, expected if needed else None)


@pytest.mark.parametrize("solver", ["implicit_gemm", "implicit_gemm_nhwc", "gemm_col2im"])
async def test_backward_where_every_window_lies_in_the_padding(solver):
    x, w, dy = (np.ones(shape, np.float32) for shape in [(1, 2, 2), (2, 2, 1), (1, 2, 2)])
    dx, dw, db = await graphconv.backward(x, w, dy, stride=3, padding=1, solver=solver)
    assert (dx.any(), dw.any(), db.tolist()) == (False, False, [2, 2])


async def test_backward_fills_a_tuple_of_outs(runtime):
    c = case()
    dy, out = integers(c.y.shape, 5), (np.full_like(c.x, np.nan), None, np.empty(4, "f4"))
    dx, dw, db = await graphconv.backward(c.x, c.w, dy, out=out, padding=1, runtime=runtime)
    assert dx is out[0]
    assert db is out[2]
    for result, expected in zip((dx, dw, db), gradients(c, dy, padding=1), strict=True):
        assert_array_equal(result, expected)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
async def test_half_types_cross_to_the_device_and_back(runtime, dtype):
    c = case()
    x, w = c.x.astype(dtype), c.w.astype(dtype)
    for operand in (x, np.asfortranarray(x), await runtime.to_device(x)):
        y = await graphconv.forward(operand, w, padding=1, runtime=runtime)
        y = y if isinstance(y, np.ndarray) else await runtime.to_host(y)
        assert y.dtype == dtype
        assert_array_equal(y.astype("f4"), c.y)


async def test_float16_overflows_to_infinity_only_at_the_final_rounding():
    x, w = np.zeros((2, 4, 8, 8), "f2"), np.zeros((4, 4, 3, 3), "f2")
    x[0, :, 4, 4] = 60_000
    w[:3, :, 1, 1] = [[1, 1, 0, 0], [-1, -1, 0, 0], [1, 1, -1, 0]]
    y = await graphconv.forward(x, w, padding=1)
    assert_array_equal(y[0, :, 4, 4], [np.inf, -np.inf, 60_000, 0])


@pytest.mark.parametrize("poison", [np.nan, np.inf])
async def test_a_nonfinite_cell_reaches_only_its_windows(poison):
    c = case()
    c.x[1, 2, 3, 0] = poison
    reached = np.zeros(c.y.shape, bool)
    reached[1, :, 2:5, 0:2] = True
    y = await graphconv.forward(c.x, c.w, padding=1)
    assert_array_equal(~np.isfinite(y), reached)
    assert_array_equal(y[~reached], c.y[~reached])
    rectified = await graphconv.forward(c.x, c.w, padding=1, activation="relu")
    assert_array_equal(np.isnan(rectified), np.isnan(y))


@pytest.mark.parametrize("on_device", [False, True])
async def test_an_empty_batch_gives_empty_arrays_and_zero_sums(runtime, on_device):
    x, w = np.zeros((0, 4, 8, 8), "f4"), case().w
    if on_device:
        x = await runtime.to_device(x)
    y = await graphconv.forward(x, w, padding=1, runtime=runtime)
    results = [y, *await graphconv.backward(x, w, y, padding=1, runtime=runtime)]
    assert {type(result) for result in results} == {type(x)}
    y, dx, dw, db = [await runtime.to_host(result) for result in results]
    assert y.shape == dx.shape == x.shape
    assert_array_equal(dw, np.zeros_like(w), strict=True)
    assert_array_equal(db, np.zeros(4, "f4"), strict=True)


@pytest.mark.parametrize("inside_a_loop", [False, True])
def test_the_blocking_twins_give_the_same_results(inside_a_loop):
    c, sync = case(), graphconv.sync
    dx, dw, db = gradients(c, c.y, padding=1)

    def check():
        assert_array_equal(sync.forward(c.x, c.w, padding=1), c.y)
        assert_array_equal(sync.backward_data(c.y, c.w, c.x.shape, padding=1), dx)
        assert_array_equal(sync.backward_weights(c.x, c.y, c.w.shape, padding=1), dw)
        assert_array_equal(sync.backward_bias(c.y), db)
        assert_array_equal(sync.backward(c.x, c.w, c.y, padding=1)[1], dw)
        plan = sync.plan(c.problem)
        assert_array_equal(sync.to_host(plan(sync.to_device(c.x), c.w)), c.y)
        assert_array_equal(plan.debug(c.x, c.w).tensors["y"], c.y)

    async def main():
        check()

    asyncio.run(main()) if inside_a_loop else check()
    assert pickle.loads(pickle.dumps(sync.forward)) is sync.forward
