import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from unittest import mock

import anyio
import numpy as np
import pyopencl as cl
import pytest
from numpy.testing import assert_array_equal

import graphconv
from graphconv.api import shortcuts, state
from graphconv.scheduler.run import admission, engine
from graphconv.scheduler.run.memory.allocations import Allocator, size_class
from graphconv.scheduler.run.run import Run
from graphconv.scheduler.run.work import load_of
from tests.support.runtimes import (
    PATIENCE_S,
    Gate,
    case,
    drained,
    holding_kernels,
    open_runtime,
    run_loop,
    until,
)


@pytest.mark.parametrize("staged", [False, True])
def test_concurrent_calls_finish_in_order_inside_the_limit(sized, staged, loop_name):
    count, limit = sized(400, 2000), 150_000
    cases = [case(seed, batch) for seed, batch in enumerate((1, 1, 2, 40))]
    finished, held, finish = [], [], Run.finish

    def observing(run, *args):
        held.append(sum(run.engine.memory_counts()[:2]))
        finish(run, *args)

    async def convolve(index):
        c = cases[index % len(cases)]
        assert_array_equal(await graphconv.forward(c.x, c.w, padding=1), c.y)
        finished.append(index)

    async def main():
        async with open_runtime(staged, memory_limit=limit) as runtime:
            for c in cases:
                await graphconv.plan(c.problem)
            with mock.patch.object(Run, "finish", observing):
                async with anyio.create_task_group() as group:
                    with holding_kernels(runtime):
                        for index in range(count):
                            group.start_soon(convolve, index)
                        await until(lambda: runtime.stats().runs_waiting > count // 2)
            await drained(runtime)

    run_loop(loop_name, main)
    assert limit / 2 < max(held) <= limit
    # Trio shuffles the tasks that are ready.
    assert (sorted(finished) if loop_name == "trio" else finished) == list(range(count))


async def test_a_call_that_can_never_fit_raises_at_once():
    c = case(batch=40)
    async with open_runtime(memory_limit=c.y.nbytes - 1) as runtime:
        with pytest.raises(graphconv.DeviceError, match=r"needs [\d,]+ bytes.*memory_limit is"):
            await graphconv.forward(c.x, c.w, padding=1)
        assert_array_equal(await graphconv.forward(c.x[:1], c.w, padding=1), c.y[:1])
        await drained(runtime)


@pytest.mark.parametrize("on_device", [False, True])
async def test_results_that_the_caller_holds_are_not_counted_or_reused(on_device):
    cases = [case(seed, batch=80) for seed in range(40)]
    async with open_runtime(memory_limit=16 * cases[0].y.nbytes) as runtime:
        rows = []
        for c in cases:
            x = await runtime.to_device(c.x) if on_device else c.x
            rows.append((await graphconv.forward(x, c.w, padding=1))[1])
        assert runtime.stats().live_bytes == 0
        for c, row in zip(cases, rows, strict=True):
            assert_array_equal(row.get() if on_device else row, c.y[1])
        del rows, row
        # Slicing takes a device result out of the pool, where the driver cannot count its uses.
        come_back = not on_device or runtime._state.engine.driver.counts_buffer_uses
        assert come_back <= runtime.stats().pooled_bytes <= 16 * cases[0].y.nbytes


@pytest.mark.parametrize("on_device", [False, True])
async def test_warm_calls_allocate_almost_nothing(runtime, on_device):
    c = case(batch=300)
    x = await runtime.to_device(c.x) if on_device else c.x
    spy = mock.patch.object(Allocator, "allocate", autospec=True, side_effect=Allocator.allocate)
    with spy as allocate:
        for _ in range(100):
            await graphconv.forward(x, c.w, padding=1, runtime=runtime)
    assert allocate.call_count < 25


def test_memory_threads_and_caches_level_off(sized, monkeypatch, loop_name):
    if sized(loop_name != "asyncio", False):
        pytest.skip("the other loops are for GRAPHCONV_LONG_TESTS=1")
    monkeypatch.setattr(state, "MAX_PLANS", 16)
    monkeypatch.setattr(shortcuts, "MAX_SHORTCUTS", 16)
    ones, weights = np.ones((1, 2, 20_000), np.float32), np.ones((2, 2, 3), np.float32)
    lengths = iter(np.random.default_rng(0).permutation(range(10_000, 20_000)))  # no repeats

    async def measure_after(runtime, shapes, repeats):
        for length in islice(lengths, shapes):
            for _ in range(repeats):
                y = await graphconv.forward(ones[..., :length], weights)
                assert (y.shape[-1], y[-1, -1, -1]) == (length - 2, 6)
        gc.collect()
        # The collector stops tracking a tuple some passes after it was made, so those come and go.
        return sum(type(found) is not tuple for found in gc.get_objects()), runtime.stats()

    async def main():
        threads = threading.active_count()
        async with open_runtime() as runtime:
            objects, early = await measure_after(runtime, 70 * 16, 1)  # fills every cache
            more_objects, late = await measure_after(runtime, sized(25, 315) * 16, sized(2, 10))
            assert more_objects - objects < 300
            assert late.pooled_bytes <= 1.5 * early.pooled_bytes
            assert late.programs_built == early.programs_built
            assert len(runtime._state.plans) == 16
            assert threading.active_count() - threads <= 16

    run_loop(loop_name, main)


def test_threads_with_their_own_loops_and_successive_loops_share_a_runtime(runtime, sized):
    w = graphconv.sync.to_device(case().w, runtime=runtime)

    async def convolve(seed):
        x = case(seed).x
        expected = await graphconv.forward(x, case().w, padding=1, runtime=runtime)
        calls = [graphconv.forward(x, w, padding=1, runtime=runtime) for _ in range(10)]
        return all(np.array_equal(y.get(), expected) for y in await asyncio.gather(*calls))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(lambda seed: asyncio.run(convolve(seed)), range(sized(16, 400))))
    assert len(w.events) <= 64


def test_a_run_outlives_the_loop_that_started_it(runtime):
    c, loop = case(), asyncio.new_event_loop()
    x = graphconv.sync.to_device(c.x, runtime=runtime).with_queue(cl.CommandQueue(runtime.context))
    with Gate(runtime.context) as gate:
        cl.enqueue_marker(x.queue, [gate.event])
        task = loop.create_task(graphconv.forward(x, c.w, padding=1, runtime=runtime))
        loop.run_until_complete(until(lambda: runtime.stats().runs_in_flight))
    asyncio.run(drained(runtime))
    assert_array_equal(loop.run_until_complete(task).get(), c.y)
    loop.close()


def test_size_classes_waste_at_most_an_eighth():
    for size in np.random.default_rng(0).integers(1, 2**40, 1000) >> np.arange(1000) % 32:
        assert size <= size_class(int(size), 2**62) <= max(size + 256, size * 1.125)


async def test_calls_that_time_out_leave_little_on_the_device():
    c = case()
    async with open_runtime() as runtime:
        plan = await graphconv.plan(c.problem)
        plan._binding.estimate_s, plan._binding.load = 0.18, load_of(0.18)
        x = await runtime.to_device(c.x)
        on_own_queues = [x.with_queue(cl.CommandQueue(runtime.context)) for _ in range(20)]
        for inputs in ([c.x] * 100, on_own_queues):
            # A queue whose runs are overdue counts as held up by its owner, so stop the clock.
            with holding_kernels(runtime), mock.patch.object(admission, "perf_counter", float):
                calls = asyncio.gather(*(plan(x, c.w) for x in inputs))
                await until(lambda all_=inputs: runtime.stats().runs_waiting == len(all_) - 2)
                calls.cancel()
                await asyncio.wait([calls])
                assert isinstance(calls.exception(), asyncio.CancelledError)
                await until(lambda: runtime.stats().runs_waiting == 0)
                assert runtime.stats().runs_in_flight == 2
            await drained(runtime)


@pytest.mark.parametrize("limit", [None, 64 << 10])
async def test_cancelled_calls_behind_a_blocked_queue_stop_no_others(limit):
    c = case()
    async with open_runtime(memory_limit=limit) as runtime:
        free, w = await runtime.to_device(c.x), await runtime.to_device(c.w)
        await graphconv.forward(free, w, padding=1)
        held = free.copy().with_queue(cl.CommandQueue(runtime.context))
        held.finish()
        with Gate(runtime.context) as gate:
            cl.enqueue_marker(held.queue, [gate.event])
            calls = [graphconv.forward(held, v, padding=1) for v in [c.w, w] * 100]
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(asyncio.gather(*calls), 0.1)
            for x in (c.x, free) * 20:
                y = await asyncio.wait_for(graphconv.forward(x, w, padding=1), PATIENCE_S)
                assert_array_equal(await runtime.to_host(y), c.y)
        await drained(runtime)


async def test_staging_does_not_count_towards_a_discrete_devices_limit():
    c = case(batch=1024)
    async with open_runtime(staged=True, memory_limit=3 * c.x.nbytes) as runtime:
        y = await graphconv.forward(c.x, c.w, padding=1, workspace_limit=0)
        assert_array_equal(y, c.y)
        assert runtime.stats().staging_bytes >= 2 * c.x.nbytes


async def test_idle_memory_goes_back_while_small_calls_go_on(monkeypatch):
    monkeypatch.setattr(engine, "IDLE_MEMORY_S", 0.1)
    small, large = case(), case(batch=1024)
    async with open_runtime() as runtime:
        await graphconv.forward(small.x, small.w, padding=1)
        y = await graphconv.forward(await runtime.to_device(large.x), large.w, padding=1)

        def is_small_after_a_call():
            graphconv.sync.forward(small.x, small.w, padding=1)
            return runtime.stats().pooled_bytes < large.y.nbytes // 4

        del y
        await until(is_small_after_a_call)
        await until(lambda: runtime.stats().pooled_bytes == runtime.stats().staging_bytes == 0)


async def test_large_calls_behind_a_blocked_queue_hold_no_memory():
    c = case(batch=300)
    async with open_runtime(memory_limit=3 * c.y.nbytes // 2) as runtime:
        queue = cl.CommandQueue(runtime.context)
        x, w = (cl.array.to_device(queue, array) for array in (c.x, c.w))
        free = x.with_queue(cl.CommandQueue(runtime.context))
        convolve = partial(graphconv.forward, padding=1, workspace_limit=0)
        await convolve(x, w)
        with Gate(runtime.context) as gate:
            cl.enqueue_marker(x.queue, [gate.event])
            held = asyncio.gather(convolve(x, w), convolve(x, w))
            await until(lambda: runtime.stats().runs_in_flight == 2)
            y = await asyncio.wait_for(convolve(free, w.with_queue(free.queue)), PATIENCE_S)
        assert_array_equal([array.get() for array in (y, *await held)], [c.y] * 3)


async def test_a_call_in_line_does_not_wait_for_commands_that_came_after_it(runtime):
    c = case()
    x = (await runtime.to_device(c.x)).with_queue(cl.CommandQueue(runtime.context))
    w = (await runtime.to_device(c.w)).with_queue(x.queue)
    await graphconv.forward(x, w, padding=1, runtime=runtime)
    with Gate(runtime.context) as before, Gate(runtime.context) as after:
        cl.enqueue_marker(x.queue, [before.event])
        calls = asyncio.gather(
            *(graphconv.forward(x, w, padding=1, runtime=runtime) for _ in range(200))
        )
        await until(lambda: runtime.stats().runs_in_flight == 200)
        cl.enqueue_marker(x.queue, [after.event])
        before.release()
        results = await asyncio.wait_for(calls, PATIENCE_S)
        assert len(w.events) <= 2  # or the calls would take quadratic time
    assert_array_equal([y.get() for y in results], [c.y] * 200)
