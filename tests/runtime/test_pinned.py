import asyncio
import gc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import ml_dtypes
import numpy as np
import pyopencl as cl
import pytest
from numpy.testing import assert_array_equal

import graphconv
from graphconv.scheduler.plan.tasks import Role, TaskGraph
from graphconv.scheduler.run.transfers import PinnedOutput
from graphconv.sync import BlockingPlan
from tests.support.runtimes import (
    FLOAT32,
    Gate,
    case,
    drained,
    holding,
    holding_kernels,
    integers,
    open_runtime,
    plan_of,
    step,
    until,
)


def pinned(runtime, array):
    made = runtime.empty_pinned(array.shape, array.dtype)
    made[...] = array
    return made


@pytest.mark.parametrize("dtype", ["float32", ml_dtypes.bfloat16])
async def test_pinned_operands_and_outs_need_no_staging(dtype):
    c = case(batch=600)
    x, w, y = (array.astype(dtype) for array in (c.x, c.w, c.y))
    async with open_runtime(staged=True) as runtime:
        x, out = pinned(runtime, x), runtime.empty_pinned(y.shape, dtype)
        assert (type(out), out.shape, out.dtype) == (np.ndarray, y.shape, y.dtype)
        assert await graphconv.forward(x, w, padding=1, out=out) is out
        assert_array_equal(out, y)
        await graphconv.forward(x[:300], w, padding=1, out=out[300:])
        assert_array_equal(out[300:], y[:300])
        assert runtime.stats().staging_bytes < x.nbytes // 8
        assert_array_equal(await graphconv.forward(x[::-2], w, padding=1), y[::-2])
    del runtime
    gc.collect()
    assert_array_equal(out[:300], y[:300])


async def test_a_call_cancelled_during_its_kernels_leaves_a_pinned_out_alone(runtime):
    c = case(batch=300)
    x, out = pinned(runtime, c.x), pinned(runtime, c.y * 0)
    with holding_kernels(runtime) as gate:
        task = asyncio.create_task(graphconv.forward(x, c.w, padding=1, out=out, runtime=runtime))
        await until(gate.reached.is_set)
        task.cancel()
        await asyncio.wait([task])
    await drained(runtime)
    assert not out.any()


async def test_a_transfer_that_has_begun_ends_before_a_cancelled_call_raises():
    c, enqueue_copy = case(batch=300), cl.enqueue_copy

    def gated(queue, target, source, **options):
        is_large = isinstance(source, np.ndarray) and source.nbytes == c.x.nbytes
        event = enqueue_copy(queue, target, source, wait_for=[gate.event] * is_large, **options)
        if is_large:
            gate.reached.set()
        return event

    async def cancel_while_held(hold):
        task = asyncio.create_task(graphconv.forward(x, c.w, padding=1, out=out))
        await until(hold.reached.is_set)
        task.cancel()
        await asyncio.wait([task], timeout=0.05)
        assert not task.done()
        hold.release()
        await asyncio.wait([task])
        assert task.cancelled()

    async with open_runtime(staged=True) as runtime:
        x, out = pinned(runtime, c.x), pinned(runtime, c.y * 0)
        with Gate(runtime.context) as gate, mock.patch.object(cl, "enqueue_copy", gated):
            await cancel_while_held(gate)
        await drained(runtime)
        assert not out.any()
        with holding(PinnedOutput, "deliver") as hold:
            await cancel_while_held(hold)
        assert_array_equal(out, c.y)


@pytest.mark.parametrize("shape", [(), 5, (2, 0, 3), [3, 4]])
def test_any_shape_that_numpy_takes_works(runtime, shape):
    made = runtime.empty_pinned(shape, "int16")
    assert (made.shape, made.dtype) == (np.empty(shape).shape, np.int16)
    assert made.flags.c_contiguous
    assert made.flags.writeable


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((-1,), "f4"), ((2.5,), "f4"), ((2,), "floaty"), ((2,), object), ((2,), "U3")],
)
def test_a_bad_shape_or_type_is_refused(runtime, shape, dtype):
    with pytest.raises(graphconv.ProblemError):
        runtime.empty_pinned(shape, dtype)


def test_a_size_beyond_the_device_is_refused(runtime):
    with pytest.raises(graphconv.DeviceError, match="largest allocation"):
        runtime.empty_pinned((1 << 20, 1 << 20), "float32")


@pytest.mark.parametrize("queues", [1, 4])
def test_a_blocking_calls_copies_overlap_the_kernels_that_do_not_need_them(queues, monkeypatch):
    monkeypatch.delenv("GRAPHCONV_CHECK", raising=False)
    tasks, shape, enqueue_copy = TaskGraph(), (50_000,), cl.enqueue_copy
    early, late = (tasks.tensor(name, shape, FLOAT32, Role.INPUT) for name in ("early", "late"))
    first, last = (tasks.tensor(name, shape, FLOAT32, Role.OUTPUT) for name in ("first", "last"))
    step(tasks, "double", early, None, first, 2)
    step(tasks, "sum", first, late, last)

    def holding_late(queue, target, source, **options):
        if isinstance(source, np.ndarray) and np.shares_memory(source, inputs[1]):
            options["wait_for"] = [gate.event]
        return enqueue_copy(queue, target, source, **options)

    with open_runtime(staged=True, queues=queues) as runtime, ThreadPoolExecutor(1) as thread:
        plan = BlockingPlan(plan_of(runtime, tasks, result=None))
        inputs = [pinned(runtime, integers(shape, seed)) for seed in range(2)]
        outs = {name: pinned(runtime, np.full(shape, 99, FLOAT32)) for name in ("first", "last")}
        with Gate(runtime.context) as gate, mock.patch.object(cl, "enqueue_copy", holding_late):
            call = thread.submit(plan, *inputs, out=outs)
            asyncio.run(until(lambda: (outs["first"] == 2 * inputs[0]).all()))
            assert (outs["last"] == 99).all()
        call.result()
        assert_array_equal(outs["last"], 2 * inputs[0] + inputs[1])
