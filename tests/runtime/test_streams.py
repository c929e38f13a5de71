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
from graphconv.scheduler.run.transfers import HostOutput
from tests.support.runtimes import (
    PATIENCE_S,
    Gate,
    case,
    diamond,
    diamond_result,
    drained,
    driver_error,
    faulting_kernels,
    holding,
    holding_kernels,
    integers,
    open_runtime,
    plan_of,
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
    await graphconv.forward(x, w, padding=1, runtime=runtime)  # the next may take the warm path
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


async def test_an_upload_stays_out_of_a_dropped_result_that_a_held_call_has_yet_to_write():
    c, other = case(batch=80), case(seed=5, batch=80)
    async with open_runtime(staged=True) as runtime:
        x, w = await on_device(runtime, c.x, c.w)
        await graphconv.forward(other.x, w, padding=1)
        async with graphconv.stream():
            with Gate(runtime.context) as gate:
                cl.enqueue_marker(x.queue, [gate.event])
                await graphconv.forward(await graphconv.forward(x, w, padding=1), w, padding=1)
                uploading = asyncio.create_task(graphconv.forward(other.x, w, padding=1))
                await asyncio.sleep(0.05)
        assert_array_equal(
            (await uploading).get(), await graphconv.forward(other.x, c.w, padding=1)
        )


async def test_a_result_stays_out_of_memory_that_has_yet_to_be_downloaded():
    c, other = case(batch=80), case(seed=5, batch=80)
    async with open_runtime(staged=True) as runtime:
        x, w, other_x = await on_device(runtime, c.x, c.w, other.x)
        out = await graphconv.forward(x, w, padding=1, out=np.empty_like(c.y))
        with holding(HostOutput, "deliver") as hold:
            downloading = asyncio.create_task(graphconv.forward(x, w, padding=1, out=out))
            await until(hold.reached.is_set)
            await graphconv.forward(other_x, w, padding=1)
        assert_array_equal(await downloading, c.y)


async def test_a_held_stream_keeps_no_room_from_the_runtime_that_made_its_operand():
    x = integers(256)
    async with (
        open_runtime(memory_limit=4 * x.nbytes) as maker,
        open_runtime(device=maker.context) as reader,
    ):
        plan, there = plan_of(reader, diamond(x.size)), await maker.to_device(x)
        await plan(there)
        async with graphconv.stream():
            with Gate(maker.context) as gate:
                cl.enqueue_marker(there.queue, [gate.event])
                y = await plan(there)
                assert maker.stats().live_bytes == 0
                await asyncio.wait_for(maker.to_device(np.ones(500, "f4")), PATIENCE_S)
    assert_array_equal(y.get(), diamond_result(x))


@pytest.mark.parametrize("into_out", [False, True])
async def test_a_task_that_runs_far_ahead_is_held_back(runtime, into_out):
    c, results = case(), []
    x, w, out = await on_device(runtime, c.x, c.w, c.y * 0)
    options = {"padding": 1, "runtime": runtime, "out": out if into_out else None}

    async def run_ahead():
        async with graphconv.stream():
            for _ in range(200):
                results.append(await graphconv.forward(x, w, **options))

    with Gate(runtime.context) as gate:
        cl.enqueue_marker(x.queue, [gate.event])
        task = asyncio.create_task(run_ahead())
        await until(
            lambda: (runtime.stats().runs_waiting and len(results) > 10) or len(results) >= 100
        )
        await asyncio.sleep(0.02)
        assert len(results) < 100
    await task
    assert_array_equal([y.get() for y in results], [c.y] * 200)


async def test_a_failed_launch_does_not_lengthen_the_backlog():
    x, results = integers(64), []
    async with open_runtime(queues=1) as runtime:
        plan, there = plan_of(runtime, diamond()), await runtime.to_device(x)
        out = await plan(there)

        async def run_ahead(count):
            for _ in range(count):
                results.append(await plan(there, out=out))

        async with graphconv.stream():
            with Gate(runtime.context) as gate:
                cl.enqueue_marker(there.queue, [gate.event])
                await run_ahead(4)
                with mock.patch.object(cl, "enqueue_nd_range_kernel", side_effect=driver_error()):
                    failed = asyncio.create_task(run_ahead(1))
                    await until(lambda: runtime.stats().runs_in_flight == 5)
                task = asyncio.create_task(run_ahead(20))
                await until(lambda: runtime.stats().runs_waiting)
                in_flight = runtime.stats().runs_in_flight
            with pytest.raises(graphconv.DeviceError, match="injected"):
                await failed
            await task
    assert in_flight <= 1 / plan._binding.load + 2
    assert_array_equal(out.get(), diamond_result(x))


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


@pytest.mark.parametrize("into_out", [False, True])
async def test_a_reader_on_another_queue_waits_for_the_writer_that_an_earlier_reader_followed(
    runtime, into_out
):
    c = case()
    x, w, out = await on_device(runtime, c.x, c.w, c.y * 0)
    options = {"padding": 1, "runtime": runtime}
    expected = await graphconv.forward(c.y, c.w, **options)
    await asyncio.gather(*(graphconv.forward(x, w, **options) for _ in range(3)))  # fills the pool
    async with graphconv.stream():
        with Gate(runtime.context) as gate:
            cl.enqueue_marker(x.queue, [gate.event])
            y = await graphconv.forward(x, w, out=out if into_out else None, **options)
            await graphconv.forward(y, w, **options)
            elsewhere = cl.CommandQueue(runtime.context)
            late = await graphconv.forward(
                y.with_queue(elsewhere), w.with_queue(elsewhere), **options
            )
            await asyncio.sleep(0.02)
            assert is_pending(late)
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
