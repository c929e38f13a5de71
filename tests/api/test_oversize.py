"""Arrays above the device's largest allocation, which is lowered here."""

import asyncio
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import graphconv
from graphconv import Problem
from graphconv.problem.reference import reference
from tests.support.runtimes import case, integers, open_runtime

LARGEST = 16 << 10


@pytest.fixture
def small():
    runtime = open_runtime()
    engine = runtime._state.engine
    engine.info = replace(engine.info, max_allocation_bytes=LARGEST)
    yield runtime
    runtime.close()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
async def test_host_arrays_are_convolved_in_slices(small, dtype):
    c, options = case(batch=53), {"padding": 1, "runtime": small, "workspace_limit": LARGEST}
    x, w, bias = abs(c.x).astype(dtype), c.w.astype(dtype), integers(4, 3, dtype)
    dy = abs(integers(c.y.shape, 4, dtype))
    assert x.nbytes > LARGEST

    def expected(direction, *operands, **fused):
        problem = Problem(direction, x.shape, w.shape, dtype, padding=1, **fused)
        return reference(problem, *operands).astype(dtype)

    y = await graphconv.forward(x, w, bias, **options)
    assert_array_equal(y, expected("forward", x, w, bias, bias=True), strict=True)
    out = np.full_like(x, np.nan)
    assert await graphconv.backward_data(dy, w, x.shape, out=out, **options) is out
    assert_array_equal(out, expected("backward_data", dy, w))
    # These sums are too large for float16 to hold exactly, so a second rounding would show.
    dw = await graphconv.backward_weights(x, dy, w.shape, **options)
    assert_array_equal(dw, expected("backward_weights", x, dy), strict=True)


async def test_what_cannot_be_sliced_is_refused(small):
    c, wide = case(batch=53), case(batch=2, size=40)
    for call in (
        graphconv.forward(wide.x, wide.w, padding=1, runtime=small),
        graphconv.forward(np.broadcast_to(c.x[0], c.x.shape), c.w, padding=1, runtime=small),
        graphconv.plan(c.problem, runtime=small),
        small.to_device(c.x),
    ):
        with pytest.raises(graphconv.DeviceError, match=r"largest allocation .* 16,384"):
            await call


async def test_a_slice_whose_result_cannot_fit_is_refused_before_compiling(small):
    c = case(batch=53)
    small._state.engine.pool.limit = c.y[0].nbytes - 1
    with pytest.raises(graphconv.DeviceError, match="1,024 bytes for its result alone"):
        await graphconv.forward(c.x, c.w, padding=1, runtime=small)
    assert small.stats().programs_built == 0


async def test_a_result_above_the_limit_is_refused_before_compiling():
    c = case()
    async with open_runtime(memory_limit=8) as runtime:
        for call in (
            graphconv.forward(c.x, c.w, padding=1),
            graphconv.backward(c.x, c.w, c.y, padding=1),
            graphconv.backward_bias(c.y),
        ):
            with pytest.raises(graphconv.DeviceError, match="result alone, but memory_limit"):
                await call
        assert runtime.stats().programs_built == 0


async def test_a_device_out_does_not_count_as_a_result():
    c = case()
    async with open_runtime() as roomy:
        x, w, out = [await roomy.to_device(array) for array in (c.x, c.w, c.y * 0)]
        async with graphconv.Runtime(roomy.context, memory_limit=0):
            await graphconv.forward(x, w, padding=1, out=out, workspace_limit=0)
        assert_array_equal(out.get(), c.y)


@pytest.mark.parametrize("mapped", [False, True])
async def test_a_cancelled_call_in_slices_leaves_out_untouched(small, mapped, tmp_path):
    c, options = case(batch=53), {"padding": 1, "runtime": small, "workspace_limit": LARGEST}
    out = np.memmap(tmp_path / "out", "f4", "w+", shape=c.y.shape) if mapped else c.y * 0
    run, slices = graphconv.Plan._run, []

    def cancelling(*arguments):
        slices.append(None)
        if len(slices) == 3:
            task.cancel()
        return run(*arguments)

    with mock.patch.object(graphconv.Plan, "_run", cancelling):
        task = asyncio.create_task(graphconv.forward(c.x, c.w, out=out, **options))
        await asyncio.wait([task])
    assert task.cancelled()
    assert not out.any()
    assert_array_equal(await graphconv.forward(c.x, c.w, out=out, **options), c.y)


async def test_a_result_larger_than_the_memory_is_refused(small, monkeypatch):
    monkeypatch.setattr("graphconv.scheduler.device.host.memory_bytes", lambda: LARGEST)
    c = case(batch=53)
    with pytest.raises(graphconv.DeviceError, match="no memory for the result"):
        await graphconv.forward(c.x, c.w, padding=1, runtime=small)
