"""The program's signal handlers: left as they are, and free to raise."""

import asyncio
import gc
import itertools
import signal
import sys
import warnings
from unittest import mock

import pyopencl as cl
import pytest
from numpy.testing import assert_array_equal

import graphconv
from graphconv.scheduler.run import engine
from tests.support.runtimes import (
    Gate,
    case,
    diamond,
    diamond_result,
    drained,
    integers,
    open_runtime,
    plan_of,
    run_script,
)

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="it needs POSIX signals")


class Interrupt(BaseException):
    pass


class RaisingAt:
    """Raises where Python runs signal handlers: as a frame starts or resumes, or C returns."""

    def __init__(self, moment):
        self._left = moment
        self.has_raised = False

    def __call__(self, frame, event, _):
        if event in ("call", "c_return") and self._is_inside_a_call(frame):
            self._left -= 1
            if self._left < 0:
                self.has_raised = True
                raise Interrupt

    @staticmethod
    def _is_inside_a_call(frame):
        while frame is not None and frame.f_code.co_name != "attempt":
            frame = frame.f_back
        return frame is not None


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize("how", ["device", "host", "large", "stream", "blocking", "unplanned"])
async def test_an_exception_at_any_moment_of_a_call_leaks_nothing_and_blocks_nothing(
    how, staged, monkeypatch
):
    monkeypatch.setattr(engine, "IDLE_MEMORY_S", 0.25)  # a stream that was cut off ends by then
    c = case(batch=300 if how == "large" else 2)
    async with open_runtime(staged, memory_limit=8 * c.y.nbytes + 4096) as runtime:
        is_on_host = how in ("host", "large", "unplanned")
        x, w = (c.x, c.w) if is_on_host else [await runtime.to_device(a) for a in (c.x, c.w)]
        options = {"padding": 1, "solver": "implicit_gemm_nhwc"}

        async def attempt():
            if how == "blocking":
                return graphconv.sync.forward(x, w, **options)
            if how != "stream":
                return await graphconv.forward(x, w, **options)
            async with graphconv.stream():
                await graphconv.forward(await graphconv.forward(x, w, **options), w, **options)
                return await graphconv.forward(x, w, **options)

        await attempt()
        for moment in itertools.count(0, 7 if how == "unplanned" else 1):
            if how == "unplanned":
                runtime._state.plans.clear()
            raising = RaisingAt(moment)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "coroutine .* was never awaited")
                try:
                    sys.setprofile(raising)
                    await attempt()
                except Interrupt:
                    pass
                finally:
                    sys.setprofile(None)
            await drained(runtime)
            y = await asyncio.wait_for(attempt(), 60)
            assert_array_equal(y if is_on_host else y.get(), c.y)
            if not raising.has_raised:
                break
        assert moment > 50
        del y
        gc.collect()
    assert (runtime.stats().live_bytes, runtime.stats().pooled_bytes) == (0, 0)


@pytest.mark.parametrize("path", ["warm", "general"])
async def test_what_follows_an_interrupted_call_on_its_queue_follows_its_branches(runtime, path):
    """Or a branch could write the workspace that the next call shares, or an `out`."""
    x, enqueue = integers(64), cl.enqueue_nd_range_kernel
    plan, there = plan_of(runtime, diamond()), await runtime.to_device(x)
    if len({step.queue for step in plan._executable.schedule.steps}) == 1:
        pytest.skip("this device runs such short branches on one queue")
    there = there.with_queue(queue := cl.CommandQueue(runtime.context))
    await asyncio.gather(*(plan(there) for _ in range(4)))
    plan._replay.is_possible = path == "warm"

    def interrupted(own_queue, *arguments):
        if own_queue == queue:
            return enqueue(own_queue, *arguments)
        enqueue(own_queue, *arguments[:-1], [branch.event])
        raise Interrupt

    async with graphconv.stream():
        with Gate(runtime.context) as earlier, Gate(runtime.context) as branch:
            cl.enqueue_marker(queue, [earlier.event])
            await plan(there)
            with (
                mock.patch.object(cl, "enqueue_nd_range_kernel", interrupted),
                pytest.raises(Interrupt),
            ):
                await plan(there)
            later = cl.enqueue_marker(queue)
            queue.flush()
            earlier.release()
            await asyncio.sleep(0.05)
            assert later.command_execution_status > 0
    assert_array_equal((await plan(there)).get(), diamond_result(x))
    await drained(runtime)


@posix_only
def test_starting_and_compiling_leave_every_signal_and_variable_as_the_program_set_it(tmp_path):
    finished = run_script(f"""
        import ctypes, faulthandler, os, signal
        from graphconv.scheduler.device import native
        os.environ["POCL_CACHE_DIR"] = {str(tmp_path)!r}
        def host():
            variables = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")
            handlers = {{n: native.handler_of(a) for n, a in native.signal_actions().items()}}
            count = next(n for n in range(10_000) if variables[n] is None)
            return handlers, [*map(signal.getsignal, handlers)], sorted(variables[:count])
        seen = []
        for number in (signal.SIGUSR1, signal.SIGHUP):
            signal.signal(number, lambda number, _: seen.append(number))
        faulthandler.register(signal.SIGQUIT, chain=True)
        before, c = host(), case()
        print((graphconv.sync.forward(c.x, c.w, padding=1) == c.y).all(), host() == before)
        signal.signal(signal.SIGTERM, lambda number, _: seen.append(number))
        for number in (signal.SIGUSR1, signal.SIGHUP, signal.SIGTERM):
            signal.raise_signal(number)
        print(len(seen))
    """)
    assert (finished.returncode, finished.stdout) == (0, "True True\n3\n"), finished.stderr


@posix_only
def test_a_handler_that_is_set_while_the_driver_starts_stays():
    finished = run_script("""
        import signal
        from graphconv.scheduler.device.host import leaving_host_as_found
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with leaving_host_as_found():
            signal.signal(signal.SIGUSR1, lambda *_: print("before"))
            for platform in cl.get_platforms():
                platform.get_devices()
            signal.signal(signal.SIGTERM, lambda *_: print("after"))
        signal.raise_signal(signal.SIGUSR1)
        signal.raise_signal(signal.SIGTERM)
    """)
    assert (finished.returncode, finished.stdout) == (0, "before\nafter\n"), finished.stderr


@posix_only
def test_a_handler_may_read_the_stats_and_close_the_runtime_at_any_moment():
    c = case()
    before = signal.getsignal(signal.SIGUSR1)
    try:
        for moment in range(0, 150, 10):
            runtime, events = open_runtime(), itertools.count()
            graphconv.sync.to_device(c.x, runtime=runtime)
            signal.signal(signal.SIGUSR1, lambda *_, r=runtime: (r.stats(), r.close()))

            def signalling(*_, events=events, moment=moment):
                if next(events) == 2 * moment:
                    signal.raise_signal(signal.SIGUSR1)

            try:
                sys.setprofile(signalling)
                copy = graphconv.sync.to_device(c.x, runtime=runtime)
            except graphconv.DeviceError as error:
                copy = error
            finally:
                sys.setprofile(None)
            assert "closed" in str(copy) or (copy.get() == c.x).all()
            runtime.close()
            assert runtime.stats().live_bytes == 0
    finally:
        signal.signal(signal.SIGUSR1, before)
