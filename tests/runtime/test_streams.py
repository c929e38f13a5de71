import asyncio
from contextlib import nullcontext
from unittest import mock

import anyio
import numpy as np
import pyopencl as cl
import pytest
from numpy.testing import assert_array_equal

import graphconv
from graphconv.scheduler.run.memory.allocations import Allocator
from tests.support.runtimes import (
    PATIENCE_S,
    Gate,
    case,
    drained,
    faulting_kernels,
    holding_kernels,
    open_runtime,
    run_loop,
    until,
)


async def on_device(runtime, *arrays):
    queue = cl.CommandQueue(runtime.context)
    return [(await runtime.to_device(array)).with_queue(queue) for array in arrays]


def is_pending(array):
    return any(event.command_execution_status > 0 for event in array.events)


@pytest.mark.parametrize("through", ["queue", "events", "another operand's queue"])
async def test_a_call_returns_while_its_kernel_is_held_and_later_commands_follow_it(
    runtime, through
):
    c = case()
    x, w, source = await on_device(runtime, c.x * 0, c.w, c.x)
    if through == "another operand's queue":
        w = w.with_queue(cl.CommandQueue(runtime.context))
    feeder = {"queue": x.queue, "events": cl.CommandQueue(runtime.context)}.get(through, w.queue)
    with Gate(runtime.context) as gate:
        async with graphconv.stream():
            fed = cl.enqueue_copy(
                feeder, x.data, source.data, byte_count=x.nbytes, wait_for=[gate.event]
            )
            if through == "events":
                x.add_event(fed)
            y = await asyncio.wait_for(
                graphconv.forward(x, w, padding=1, runtime=runtime), PATIENCE_S
            )
            assert is_pending(y)
            for operand in (x, w):  # the call must read them first
                cl.enqueue_fill_buffer(
                    operand.queue, operand.data, np.float32(0), 0, operand.nbytes
                )
            gate.release()
            seen = np.empty_like(c.y)
            cl.enqueue_copy(y.queue, seen, y.data)
    assert_array_equal(seen, c.y)
    assert runtime.stats().runs_in_flight == 0


def test_chained_calls_run_in_bounded_memory_and_give_the_same_bits(runtime, loop_name, sized):
    random, count = np.random.default_rng(0), sized(300, 5000)
    start = random.standard_normal((2, 4, 8, 8), np.float32)
    weights = np.eye(4, dtype="f4")[..., None, None] * np.pad([[1]], 1).astype("f4")
    weights += random.standard_normal(weights.shape, np.float32) * 1e-4
    options, most = {"padding": 1, "runtime": runtime, "solver": "implicit_gemm_nhwc"}, [0]

    async def chain():
        x, w = await on_device(runtime, start, weights)
        for step in range(count):
            y = await graphconv.forward(x, w, **options)
            x = await graphconv.backward_data(y, w, x.shape, **options)
            if step % 16 == 0:
                most.append(runtime.stats().live_bytes)
        assert len(w.events) == 1
        return x

    async def main():
        singly = (await chain()).get()
        async with graphconv.stream():
            streamed = await chain()
        assert not is_pending(streamed)
        assert np.isfinite(singly).all()
        assert not np.array_equal(singly, start)
        assert streamed.get().tobytes() == singly.tobytes()

    run_loop(loop_name, main)
    assert max(most) < 100 * start.nbytes


async def test_a_held_chain_takes_turns_in_its_results_and_lends_them_to_no_other_call():
    c, other = case(), case(seed=5)
    weights = np.roll(np.eye(4, dtype="f4"), 1, 0)[..., None, None] * np.pad([[1]], 1).astype("f4")
    async with open_runtime() as runtime:
        x, w = await on_device(runtime, c.x, weights)
        elsewhere = await on_device(runtime, other.x, other.w)

        async def chain(y):
            for _ in range(21):
                y = await graphconv.forward(y, w, padding=1)
            return y

        await chain(x)
        spy = mock.patch.object(
            Allocator, "allocate", autospec=True, side_effect=Allocator.allocate
        )
        with Gate(runtime.context) as gate:
            async with graphconv.stream():
                cl.enqueue_marker(x.queue, [gate.event])
                with spy as allocate:
                    y = await asyncio.wait_for(chain(x), PATIENCE_S)
                others = [await graphconv.forward(*elsewhere, padding=1) for _ in range(4)]
                elsewhere[0].queue.finish()
                was_held = is_pending(y)
                gate.release()
        assert was_held
        # A count of references that shows pending commands cannot show that a result is dropped.
        assert allocate.call_count == 0 or runtime._state.engine.driver.counts_buffer_uses
        assert_array_equal(y.get(), np.roll(c.x, 21, 1))
        assert_array_equal([z.get() for z in others], [other.y] * 4)


async def test_a_task_that_runs_far_ahead_is_held_back(runtime):
    c, results = case(), []
    x, w = await on_device(runtime, c.x, c.w)

    async def run_ahead():
        async with graphconv.stream():
            for _ in range(200):
                results.append(await graphconv.forward(x, w, padding=1, runtime=runtime))

    with Gate(runtime.context) as gate:
        cl.enqueue_marker(x.queue, [gate.event])
        task = asyncio.create_task(run_ahead())
        await until(lambda: runtime.stats().runs_waiting and len(results) > 10)
        await asyncio.sleep(0.02)
        assert len(results) < 100
    await task
    assert_array_equal([y.get() for y in results], [c.y] * 200)


async def test_leaving_waits_and_cancellation_does_not(runtime):
    c, results = case(), []
    x, w = await on_device(runtime, c.x, c.w)

    async def block(linger):
        async with graphconv.stream():
            results.append(await graphconv.forward(x, w, padding=1, runtime=runtime))
            await asyncio.sleep(linger)

    with holding_kernels(runtime):
        tasks = [asyncio.create_task(block(linger)) for linger in (0, 0, PATIENCE_S)]
        await until(lambda: len(results) == 3)
        await asyncio.sleep(0.02)
        assert not any(task.done() for task in tasks)
        for task in tasks[1:]:
            task.cancel()
        await asyncio.wait(tasks[1:])
        assert all(map(is_pending, results))
    await tasks[0]
    await drained(runtime)
    assert_array_equal([y.get() for y in results], [c.y] * 3)


async def test_blocks_nest_and_tasks_share_one_until_it_ends(runtime):
    c, go_on = case(), asyncio.Event()
    x, w = await on_device(runtime, c.x, c.w)

    async def convolve():
        return await graphconv.forward(x, w, padding=1, runtime=runtime)

    async def straggle():
        await go_on.wait()
        return is_pending(await convolve())

    async with graphconv.stream():
        straggler = asyncio.create_task(straggle())
        async with graphconv.stream():
            inner = await convolve()
        assert not is_pending(inner)
        with holding_kernels(runtime):
            assert is_pending(await asyncio.create_task(convolve()))
    with holding_kernels(runtime) as gate:
        go_on.set()
        await until(gate.reached.is_set)
        await asyncio.sleep(0.02)
        assert not straggler.done()
    assert not await straggler


def test_a_plain_with_serves_blocking_calls_plans_and_profiles(runtime):
    c = case()
    x, w, out = anyio.run(on_device, runtime, c.x, c.w, c.y * 0)
    plan = graphconv.sync.plan(c.problem, runtime=runtime)
    with graphconv.profile() as profile, graphconv.stream():
        with holding_kernels(runtime):
            assert plan(x, w, out=out) is out
            assert is_pending(out)
            gradients = graphconv.sync.backward(x, w, out, padding=1, runtime=runtime)
            assert all(map(is_pending, gradients))
        assert_array_equal(plan(c.x, c.w), c.y)  # host arrays behave as ever
    assert_array_equal(gradients[2].get(), c.y.sum((0, 2, 3)))
    assert len(profile.nodes) == sum(len(ran.graph) for ran in [plan, *profile.plans])


async def test_a_device_error_reaches_the_caller():
    c = case()
    async with open_runtime() as runtime:
        x, w = await on_device(runtime, c.x, c.w)
        with pytest.raises(graphconv.DeviceError, match=r"node '.+'.* failed"), faulting_kernels():
            async with graphconv.stream():
                await graphconv.forward(x, w, padding=1)
        await drained(runtime)


async def test_a_failed_command_that_an_operand_waits_for_reaches_the_caller():
    c = case()
    async with open_runtime() as runtime:
        if runtime._state.engine.info.driver.startswith("Portable Computing Language 3."):
            pytest.skip("PoCL 3 aborts when a user event fails while a command waits for it")
        x, w = await on_device(runtime, c.x, c.w)
        x.add_event(event := cl.UserEvent(runtime.context))

        async def block():
            async with graphconv.stream():
                await graphconv.forward(x, w, padding=1)
                event.set_status(-1)

        with pytest.raises(graphconv.DeviceError, match="failed"):
            await asyncio.wait_for(block(), PATIENCE_S)


async def test_a_reader_on_another_queue_waits_for_the_writer_that_an_earlier_reader_followed(
    runtime,
):
    c = case()
    x, w = await on_device(runtime, c.x, c.w)
    options = {"padding": 1, "runtime": runtime}
    expected = await graphconv.forward(c.y, c.w, **options)
    with Gate(runtime.context) as gate:
        async with graphconv.stream():
            cl.enqueue_marker(x.queue, [gate.event])
            y = await graphconv.forward(x, w, **options)
            await graphconv.forward(y, w, **options)
            elsewhere = cl.CommandQueue(runtime.context)
            late = await graphconv.forward(
                y.with_queue(elsewhere), w.with_queue(elsewhere), **options
            )
            await asyncio.sleep(0.02)
            assert is_pending(late)
            gate.release()
    assert_array_equal(late.get(), expected)


@pytest.mark.parametrize("why", ["out of order", "profiled"])
async def test_a_held_call_that_cannot_use_its_own_queue_stops_no_other(runtime, why):
    c, unordered = case(), cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    if why == "out of order" and not runtime.device.queue_properties & unordered:
        pytest.skip("this device has no such queues")
    queue = cl.CommandQueue(runtime.context, properties=unordered * (why == "out of order"))
    x, w = (array.with_queue(queue) for array in await on_device(runtime, c.x, c.w))
    options = {"padding": 1, "runtime": runtime}
    with Gate(runtime.context) as gate, graphconv.profile() if why == "profiled" else nullcontext():
        async with graphconv.stream():
            x.add_event(gate.event)
            y = await graphconv.forward(x, w, **options)
            other = await asyncio.wait_for(graphconv.forward(c.x, c.w, **options), PATIENCE_S)
            assert is_pending(y)
            gate.release()
    assert_array_equal([y.get(), other], [c.y] * 2)
