"""Close, exit, Ctrl-C and fork."""

import asyncio
import gc
import os
import sys
import threading
from unittest import mock

import pyopencl as cl
import pytest
from numpy.testing import assert_array_equal

import graphconv
from graphconv.api import planning
from tests.support.runtimes import case, holding, holding_kernels, open_runtime, run_script, until


async def test_aclose_waits_for_runs_in_flight_and_then_refuses_calls():
    c, threads = case(), set(threading.enumerate())
    runtime = open_runtime()
    plan = await graphconv.plan(c.problem, runtime=runtime)
    with holding_kernels(runtime) as gate:
        running = asyncio.create_task(plan(c.x, c.w))
        await until(gate.reached.is_set)
        closing = asyncio.create_task(runtime.aclose())
        await asyncio.sleep(0.02)
        assert not closing.done()
    await closing
    assert runtime.stats().runs_in_flight == 0
    assert set(threading.enumerate()) <= threads
    assert_array_equal(await running, c.y)
    del running
    assert (runtime.stats().live_bytes, runtime.stats().pooled_bytes) == (0, 0)
    for call in (
        plan(c.x, c.w),
        graphconv.forward(c.x, c.w, runtime=runtime),
        runtime.to_device(c.x),
        runtime.__aenter__(),
    ):
        with pytest.raises(graphconv.DeviceError, match="closed"):
            await call
    runtime.close()


async def test_a_blocking_close_inside_the_loop_finishes_the_runs_that_wait_for_memory():
    c = case()
    runtime = open_runtime(memory_limit=16 * c.y.nbytes)
    plan = await graphconv.plan(c.problem, runtime=runtime)
    with holding_kernels(runtime):
        calls = asyncio.gather(*(plan(c.x, c.w) for _ in range(30)))
        await until(lambda: runtime.stats().runs_waiting)
    runtime.close()
    assert_array_equal(await calls, [c.y] * 30)


async def test_a_closed_runtime_frees_its_context_without_a_collection(request):
    c = case()

    def build(graph, x):
        graph.output("y", graph.forward(x, graph.constant(c.w), padding=1))

    async def used_context():
        async with graphconv.Runtime() as runtime:
            x, w = await runtime.to_device(c.x), await runtime.to_device(c.w)
            async with graphconv.stream():
                await graphconv.forward(x, w, padding=1)
            with graphconv.profile():
                await graphconv.forward(c.x, c.w, padding=1)
            await graphconv.Model(build)(x=x)
            return cl.Context.from_int_ptr(runtime.context.int_ptr)

    request.addfinalizer(gc.enable)
    gc.disable()
    context = await used_context()
    await until(lambda: context.reference_count == 1)


def test_a_runtime_that_was_never_opened_closes():
    runtime = graphconv.Runtime()
    runtime.close()
    with pytest.raises(graphconv.DeviceError, match="closed"):
        graphconv.sync.to_device(case().x, runtime=runtime)


def test_exit_with_work_in_flight_is_clean():
    finished = run_script("""
        import asyncio
        c, runtime = case(batch=3000), open_runtime(memory_limit=64 << 20)
        loop = asyncio.new_event_loop()
        calls = [graphconv.forward(c.x, c.w, padding=1, runtime=runtime) for _ in range(500)]
        tasks = [loop.create_task(call) for call in calls]
        loop.set_exception_handler(lambda *_: None)
        loop.run_until_complete(tasks[0])
        print((stats := runtime.stats()).runs_in_flight + stats.runs_waiting > 0)
    """)
    assert (finished.returncode, finished.stdout, finished.stderr) == (0, "True\n", "")


def test_exit_does_not_wait_for_a_callers_queue_that_never_moves():
    finished = run_script("""
        import asyncio
        c, runtime = case(), open_runtime(staged=True)
        gate, x = Gate(runtime.context), graphconv.sync.to_device(c.x, runtime=runtime)
        async def main():
            call = lambda: graphconv.forward(x, c.w, padding=1, out=c.y, runtime=runtime)
            await call()  # with its memory in the pool, the next goes straight onto the queue
            cl.enqueue_marker(x.queue, [gate.event])
            task = asyncio.create_task(call())
            await until(lambda: runtime.stats().runs_in_flight)
        asyncio.run(main())
        print(runtime.stats().runs_in_flight)
    """)
    assert (finished.returncode, finished.stdout, finished.stderr) == (0, "1\n", "")


def test_calls_work_after_the_main_thread_has_returned_and_in_exit_handlers():
    finished = run_script("""
        import atexit
        c = case(batch=300)
        def convolve():
            print((graphconv.sync.forward(c.x, c.w, padding=1) == c.y).all())
        atexit.register(convolve)
        threading.Thread(target=lambda: (threading.main_thread().join(), convolve())).start()
    """)
    assert (finished.returncode, finished.stdout, finished.stderr) == (0, "True\nTrue\n", "")


def test_ctrl_c_interrupts_a_call_and_leaves_the_runtime_usable():
    finished = run_script("""
        import asyncio, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        c, runtime = case(), open_runtime()
        options = dict(padding=1, runtime=runtime)
        def interrupt(gate):
            gate.reached.wait()
            time.sleep(0.05)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        for call in (
            lambda: graphconv.sync.forward(c.x, c.w, **options),
            lambda: asyncio.run(graphconv.forward(c.x, c.w, **options)),
            lambda: anyio.run(lambda: graphconv.forward(c.x, c.w, **options), backend="trio"),
        ):
            with holding_kernels(runtime) as gate:
                threading.Thread(target=interrupt, args=(gate,)).start()
                try:
                    call()
                except KeyboardInterrupt:
                    print("interrupted")
        print((graphconv.sync.forward(c.x, c.w, **options) == c.y).all())
        runtime.close()
        print(runtime.stats().live_bytes)
    """)
    assert (finished.returncode, finished.stderr) == (0, "")
    assert finished.stdout.split() == ["interrupted"] * 3 + ["True", "0"]


def test_ctrl_c_at_any_moment_of_a_short_call_leaks_nothing():
    finished = run_script("""
        import random, signal
        c, runtime, rng = case(), open_runtime(), random.Random(0)
        graphconv.sync.forward(c.x, c.w, padding=1, runtime=runtime)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
        for round in range(2000):
            if round == 300:
                runtime._state.engine.monitor.poll_s = 1e-9  # from here on, calls wait for a thread
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-4, 1e-3))
                for _ in range(1000):
                    y = graphconv.sync.forward(c.x, c.w, padding=1, runtime=runtime)
                    assert y.tobytes() == c.y.tobytes()
            except KeyboardInterrupt:
                pass
        runtime.close()
        print(runtime.stats().live_bytes)
    """)
    assert (finished.returncode, finished.stdout) == (0, "0\n"), finished.stderr


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_use_after_fork_raises_and_names_the_remedy():
    finished = run_script("""
        import os, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        c, runtime = case(), graphconv.Runtime()
        if not os.fork():
            print("early", (graphconv.sync.forward(c.x, c.w, padding=1) == c.y).all(), flush=True)
            sys.exit()
        os.wait()
        plan = graphconv.sync.plan(c.problem, runtime=runtime)
        y = plan(c.x, c.w)
        if not os.fork():
            for use in (
                lambda: plan(c.x, c.w),
                lambda: graphconv.sync.forward(c.x, c.w),
                lambda: graphconv.Runtime().context,
                graphconv.devices,
            ):
                try:
                    use()
                except graphconv.DeviceError as error:
                    print("spawn" in str(error))
            print((y == c.y).all())
            runtime.close()
            sys.exit()
        print(os.wait()[1], (plan(c.x, c.w) == c.y).all())
    """)
    assert (finished.returncode, finished.stderr) == (0, ""), finished.stdout + finished.stderr
    assert finished.stdout.split() == ["early", *["True"] * 6, "0", "True"]


def test_a_forked_child_releases_nothing_of_its_parent_s():
    finished = run_script("""
        import gc, os, warnings, weakref
        warnings.simplefilter("ignore", DeprecationWarning)
        c, runtime = case(), graphconv.Runtime()
        plan = graphconv.sync.plan(c.problem, runtime=runtime)
        y = plan(graphconv.sync.to_device(c.x, runtime=runtime), c.w)
        owners = runtime._state.engine, plan._executable, y._allocation
        alive = [weakref.ref(owner) for owner in owners]
        is_child = not os.fork()
        if not is_child:
            os.wait()
        runtime.close()
        del owners, runtime, plan, y
        gc.collect()
        print(sum(owner() is not None for owner in alive), flush=True)
    """)
    assert (finished.stdout.split(), finished.stderr) == (["3", "0"], "")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's libraries")
def test_use_after_fork_raises_if_only_pyopencl_loaded_the_driver():
    finished = run_script("""
        import os, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        for step in (int, lambda: cl.get_platforms()[0].get_devices()):
            step()
            if not os.fork():
                try:
                    graphconv.Runtime()
                    print("allowed")
                except graphconv.DeviceError as error:
                    print("spawn" in str(error))
                sys.exit()
            os.wait()
    """)
    assert (finished.stdout, finished.stderr) == ("allowed\nTrue\n", "")


async def test_closing_drops_the_plans_and_builds_that_have_not_started():
    runtime = open_runtime()
    state, cases = runtime._state, [case(size=size) for size in range(5, 25)]
    with holding(planning, "small_plan_data") as hold:
        calls = [graphconv.forward(c.x, c.w, padding=1, runtime=runtime) for c in cases]
        outcomes = asyncio.gather(*calls, return_exceptions=True)
        await until(lambda: state.planner.pending == len(cases))
        closing = asyncio.create_task(runtime.aclose())
        await until(lambda: state.closed)
        with mock.patch.object(planning, "small_plan_data") as late:
            hold.release()
            await closing
    assert not late.called
    assert runtime.stats().programs_built == 0
    for outcome in await outcomes:
        assert isinstance(outcome, graphconv.DeviceError)
        assert "closed" in str(outcome)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_child_that_exits_with_results_and_pinned_arrays_harms_nobody():
    finished = run_script("""
        import os, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        def main():
            c, runtime = case(batch=2000), graphconv.Runtime()
            out = runtime.empty_pinned(c.y.shape, c.y.dtype)
            with runtime:
                x, w = map(graphconv.sync.to_device, (c.x, c.w))
                with graphconv.stream():
                    there = graphconv.sync.forward(x, w, padding=1)
                here, seen = graphconv.sync.forward(c.x, c.w, padding=1), there.data
                if not os.fork():
                    sys.exit(int((here != c.y).any()))
                print(os.wait()[1])
                graphconv.sync.forward(x, w, padding=1, out=out)
                print(all((y == c.y).all() for y in (out, here, there.get())))
        main()
    """)
    assert (finished.returncode, finished.stdout, finished.stderr) == (0, "0\nTrue\n", "")
