import asyncio
import mmap
import random
import time

import anyio
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import graphconv
from graphconv.scheduler.device import programs
from graphconv.scheduler.run.memory.host_copy import HostCopier
from tests.support.runtimes import (
    case,
    drained,
    holding,
    holding_kernels,
    open_runtime,
    run_loop,
    until,
)


async def cancel(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


def start(c, **options):
    return asyncio.create_task(graphconv.forward(c.x, c.w, padding=1, **options))


@pytest.mark.usefixtures("no_stored_binaries")
async def test_cancelling_one_of_two_callers_of_a_compile_spares_the_other():
    c = case()
    async with open_runtime() as runtime:
        with holding(programs, "compile_program") as hold:
            first, second = start(c), start(c)
            await until(hold.reached.is_set)
            await cancel(first)
        assert_array_equal(await second, c.y)
        built = runtime.stats().programs_built
        assert_array_equal(await start(c), c.y)
        assert runtime.stats().programs_built == built


async def test_cancelling_does_not_wait_for_kernels_and_frees_nothing_early(runtime):
    c, out = case(), np.full_like(case().y, 7)
    with holding_kernels(runtime) as gate:
        task = start(c, out=out, runtime=runtime)
        await until(gate.reached.is_set)
        await cancel(task)
        assert runtime.stats().runs_in_flight == 1
        assert runtime.stats().live_bytes >= out.nbytes
    await drained(runtime)
    assert (out == 7).all()


async def test_a_cancelled_run_leaves_its_event_on_the_device_arrays(runtime):
    c = case()
    x, out = await runtime.to_device(c.x), await runtime.to_device(c.y * 0)
    with holding_kernels(runtime) as gate:
        task = asyncio.create_task(graphconv.forward(x, c.w, padding=1, out=out, runtime=runtime))
        await until(gate.reached.is_set)
        await cancel(task)
        assert out.events == x.events
        assert [event.command_execution_status > 0 for event in out.events] == [True]
    assert_array_equal(out.get(), c.y)
    await drained(runtime)


async def test_a_run_cancelled_while_it_copies_in_never_writes_a_device_out(runtime):
    c = case(batch=400)
    out = await runtime.to_device(c.y * 0)
    c.x = np.asfortranarray(c.x)
    with holding(HostCopier, "copy") as hold:
        task = start(c, out=out, runtime=runtime)
        await until(hold.reached.is_set)
        await cancel(task)
    await drained(runtime)
    assert not out.events
    assert not out.get().any()


@pytest.mark.parametrize("how", ["task", "asyncio scope", "trio scope"])
@pytest.mark.usefixtures("copies_on_the_host")
def test_a_copy_that_has_begun_ends_before_the_call_raises(runtime, how):
    c = case(batch=400)
    x, w = (graphconv.sync.to_device(array, runtime=runtime) for array in (c.x, c.w))
    out, seen, cancels = c.y * 0, [], []

    async def convolve():
        with anyio.CancelScope() as scope:
            cancels.append(asyncio.current_task().cancel if how == "task" else scope.cancel)
            try:
                await graphconv.forward(x, w, padding=1, out=out, runtime=runtime)
            except anyio.get_cancelled_exc_class():
                seen.append(out.copy())
                raise

    async def main():
        with holding(HostCopier, "copy") as hold:
            async with anyio.create_task_group() as group:
                group.start_soon(convolve)
                await until(hold.reached.is_set)
                for _ in range(3):
                    cancels[0]()
                    await anyio.sleep(0.002)
                assert not seen
                hold.release()

    anyio.run(main, backend=how.split()[0].replace("task", "asyncio"))
    assert_array_equal(seen, [c.y])


async def test_a_cancelled_call_leaves_the_line_and_lets_the_next_one_in():
    small, large = case(), case(batch=24)
    async with open_runtime() as runtime:
        with holding_kernels(runtime) as gate:
            alone = start(large)
            await until(gate.reached.is_set)
            limit = runtime.stats().live_bytes
        await alone
    async with open_runtime(memory_limit=limit) as runtime:
        for c in (small, large):
            await graphconv.plan(c.problem)
        with holding_kernels(runtime):
            first, blocked, behind = start(small), start(large), start(small)
            await until(lambda: runtime.stats().runs_waiting == 2)
            await cancel(blocked)
            await until(lambda: runtime.stats().runs_in_flight == 2)
            assert runtime.stats().runs_waiting == 0
        assert_array_equal([await first, await behind], [small.y, small.y])
        await drained(runtime)


async def with_scope(delay, call):
    with anyio.move_on_after(delay) as scope:
        await call()
    return scope.cancelled_caught


async def with_timeout(delay, call):
    try:
        async with asyncio.timeout(delay):
            await call()
    except TimeoutError:
        return True
    return False


async def with_task(delay, call):
    task = asyncio.create_task(call())
    asyncio.get_running_loop().call_later(delay, task.cancel)
    await asyncio.wait([task])
    return task.cancelled() or task.result()


@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize(
    ("loop", "give_up"),
    [
        ("asyncio", with_scope),
        ("asyncio", with_timeout),
        ("asyncio", with_task),
        ("uvloop", with_timeout),
        ("trio", with_scope),
    ],
)
def test_cancelling_at_random_moments_hurts_no_neighbour(sized, staged, loop, give_up):
    rng, wanted = random.Random(7), sized(60, 1000)
    cases = [case(seed, batch) for seed, batch in enumerate((1, 2, 40, 300))]
    cancelled, pace = [], [0.05]

    async def neighbour(c):
        started = time.perf_counter()
        assert_array_equal(await graphconv.forward(c.x, c.w, padding=1), c.y)
        pace.append(time.perf_counter() - started)

    async def victim(c, delay):
        x, out = np.asfortranarray(c.x), np.full_like(c.y, 999)

        async def call():
            await graphconv.forward(x, c.w, padding=1, out=out)

        if await give_up(delay, call):
            assert (out == 999).all() or (out == c.y).all()
            out[...] = -999
            cancelled.append(out)
        else:
            assert_array_equal(out, c.y)

    async def main():
        async with open_runtime(staged, memory_limit=4 << 20) as runtime:
            while len(cancelled) < wanted:
                if (
                    rng.random() < 0.1
                ):  # so that some calls are cancelled while they are planned or built
                    runtime._state.plans.clear()
                    runtime._state.engine.programs.clear()
                async with anyio.create_task_group() as group:
                    for _ in range(8):
                        group.start_soon(victim, rng.choice(cases), rng.random() * pace[-1])
                        group.start_soon(neighbour, rng.choice(cases))
            await drained(runtime)

    run_loop(loop, main)
    assert all((out == -999).all() for out in cancelled)


@pytest.mark.usefixtures("copies_on_the_host")
async def test_a_mapped_input_may_be_closed_once_its_cancelled_call_has_raised(runtime):
    c = case(batch=400)

    def mapped():
        memory = mmap.mmap(-1, c.x.nbytes)
        x = np.ndarray(c.x.shape, c.x.dtype, memory)
        x[...] = c.x
        return memory, asyncio.create_task(graphconv.forward(x, c.w, padding=1, runtime=runtime))

    with holding_kernels(runtime) as gate:
        memory, task = mapped()
        await until(gate.reached.is_set)
        await cancel(task)
        memory.close()
    await drained(runtime)

    with holding(HostCopier, "copy") as hold:
        memory, task = mapped()
        await until(hold.reached.is_set)
        task.cancel()
        await asyncio.wait([task], timeout=0.02)
        assert not task.done()
    await cancel(task)
    memory.close()
    await drained(runtime)
