"""Faults injected at each build, allocation, enqueue and wait."""

import asyncio
import itertools
import re
import sys
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import pyopencl as cl
import pytest
from numpy.testing import assert_array_equal

import graphconv
from graphconv.api.planning import build_plan
from graphconv.api.plans import PlanData
from graphconv.scheduler.device import programs
from graphconv.scheduler.device.compiler import BuildError
from graphconv.scheduler.run.memory.allocations import Allocator
from tests.support.runtimes import (
    FLOAT32,
    PATIENCE_S,
    Gate,
    case,
    diamond,
    diamond_result,
    drained,
    driver_error,
    faulting_kernels,
    holding_kernels,
    integers,
    open_runtime,
    plan_of,
    run_script,
    until,
)

SIZE = 20_000


@contextmanager
def failing(owner, name, call=0, error=driver_error):
    """Make one call of a function fail. Yields a list that says whether it did."""
    real, calls, fired = getattr(owner, name), itertools.count(), []

    def faulty(*args, **kwargs):
        if next(calls) == call:
            fired.append(True)
            raise error()
        return real(*args, **kwargs)

    with mock.patch.object(owner, name, faulty):
        yield fired


async def test_a_failed_build_names_its_node_and_is_tried_again():
    c = case()
    async with open_runtime() as runtime:
        with (
            mock.patch.object(programs.Programs, "_load", return_value=None),
            failing(programs, "compile_program", error=lambda: BuildError("the log")),
            pytest.raises(graphconv.DeviceError, match=r"node '.+' failed to build: the log"),
        ):
            await graphconv.forward(c.x, c.w, padding=1)
        assert_array_equal(await graphconv.forward(c.x, c.w, padding=1), c.y)
        await drained(runtime)


async def test_a_program_that_cannot_be_retargeted_is_planned_again_without_wgmma(caplog):
    def lower(target):
        tasks = diamond()
        if "wgmma" not in target.excluded:
            node = tasks.nodes["sum"]
            tasks.nodes["sum"] = replace(node, program=replace(node.program, ptx_target="sm_90a"))
        return PlanData("test", tasks, {"x": ((64,), FLOAT32)}, "y")

    async with open_runtime() as runtime:
        with mock.patch.object(programs, "build_retargeted", side_effect=BuildError("no")) as build:
            for _ in range(2):
                plan = build_plan(runtime._state, lower)
                assert_array_equal(await plan(integers(64)), diamond_result(integers(64)))
    assert build.call_count == 1
    assert [r.levelname for r in caplog.records if "wgmma" in r.message] == ["WARNING"]


@pytest.mark.parametrize(
    ("owner", "name", "error", "message"),
    [
        (Allocator, "allocate", driver_error, r"allocating [\d,]+ bytes for nodes 'double'"),
        (Allocator, "allocate", MemoryError, r"allocating [\d,]+ bytes for nodes 'double'"),
        (cl, "Buffer", driver_error, r"allocating [\d,]+ bytes for nodes 'double'"),
        (cl, "enqueue_nd_range_kernel", driver_error, "node '(double|triple|sum)' failed"),
        (cl, "enqueue_copy", driver_error, "(a copy for|reading the results of) nodes 'double'"),
    ],
)
async def test_each_failed_allocation_or_enqueue_hurts_only_its_own_call(
    owner, name, error, message
):
    inputs = [integers(SIZE, seed) for seed in range(3)]
    async with open_runtime(staged=True, queues=4) as runtime:
        plan = plan_of(runtime, diamond(SIZE))
        for call in itertools.count():
            runtime._state.engine.pool.trim(before=float("inf"))
            outs = np.full((3, SIZE), 999, FLOAT32)
            with failing(owner, name, call, error) as fired:
                calls = [plan(x, out=out) for x, out in zip(inputs, outs, strict=True)]
                results = await asyncio.gather(*calls, return_exceptions=True)
            assert sum(isinstance(result, Exception) for result in results) == len(fired)
            for x, out, result in zip(inputs, outs, results, strict=True):
                if isinstance(result, Exception):
                    with pytest.raises(graphconv.DeviceError, match=message):
                        raise result
                    assert (out == 999).all()
                else:
                    assert_array_equal(out, diamond_result(x))
            await drained(runtime)
            if not fired:
                break
    assert call >= 3


@pytest.mark.parametrize("staged", [False, True])
async def test_a_failed_kernel_names_the_node_and_asks_for_a_new_runtime(staged):
    x, out = integers(SIZE), np.full(SIZE, 999, FLOAT32)
    async with open_runtime(staged, queues=1) as runtime:
        plan = plan_of(runtime, diamond(SIZE))
        with faulting_kernels():
            first, second = await asyncio.gather(plan(x, out=out), plan(x), return_exceptions=True)
        assert isinstance(first, graphconv.DeviceError)
        assert re.search("node '(double|sum)'", str(first))
        assert isinstance(second, graphconv.DeviceError)
        assert (out == 999).all()
        await drained(runtime)
        with pytest.raises(graphconv.DeviceError, match=r"must be reopened.*node '(double|sum)'"):
            await plan(x)
    async with open_runtime(staged) as runtime:
        assert_array_equal(await plan_of(runtime, diamond(SIZE))(x), diamond_result(x))


async def test_the_default_runtime_reopens_itself_after_a_fault():
    c = case()
    with faulting_kernels(), pytest.raises(graphconv.DeviceError):
        await graphconv.forward(c.x, c.w, padding=1)
    assert_array_equal(await graphconv.forward(c.x, c.w, padding=1), c.y)


async def test_an_operand_whose_event_failed_is_refused(runtime):
    c = case()
    x, event = await runtime.to_device(c.x), cl.UserEvent(runtime.context)
    event.set_status(-1)
    x.add_event(event)
    with pytest.raises(graphconv.DeviceError, match=r"\.events failed"):
        await graphconv.forward(x, c.w, padding=1, runtime=runtime)
    await drained(runtime)


async def test_a_fault_ends_the_calls_that_wait_for_their_operands():
    c = case()
    async with open_runtime() as runtime:
        x = await runtime.to_device(c.x)
        with Gate(runtime.context) as gate:
            x.add_event(gate.event)
            waiting = asyncio.create_task(graphconv.forward(x, c.w, padding=1))
            await until(lambda: runtime.stats().runs_in_flight)
            with faulting_kernels(), pytest.raises(graphconv.DeviceError, match="node"):
                await graphconv.forward(c.x, c.w, padding=1)
            with pytest.raises(graphconv.DeviceError, match=r"must be reopened.*node"):
                await asyncio.wait_for(waiting, PATIENCE_S)
        x.finish()


async def test_a_call_whose_operand_fails_while_it_waits_hurts_no_other(runtime):
    c = case()
    x, event = await runtime.to_device(c.x), cl.UserEvent(runtime.context)
    x.add_event(event)
    waiting = asyncio.create_task(graphconv.forward(x, c.w, padding=1, runtime=runtime))
    await until(lambda: runtime.stats().runs_in_flight)
    event.set_status(-1)
    with pytest.raises(graphconv.DeviceError, match="operand waits for failed"):
        await waiting
    assert_array_equal(await graphconv.forward(c.x, c.w, padding=1, runtime=runtime), c.y)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_device_result_that_the_system_refuses_is_an_error():
    finished = run_script("""
        import resource
        runtime = open_runtime()
        if not runtime._state.engine.driver.shares_host_memory:
            sys.exit(print("refused True"))
        x, w = np.ones((1, 4, 1024, 1024), "f4"), np.ones((256, 4, 1, 1), "f4")
        plan = graphconv.sync.plan(graphconv.Problem("forward", x.shape, w.shape), runtime=runtime)
        x = graphconv.sync.to_device(x, runtime=runtime)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (512 << 20), -1))
        try:
            plan(x, w)
        except graphconv.DeviceError as error:
            print("refused", "allocating" in str(error))
    """)
    assert (finished.returncode, finished.stdout) == (0, "refused True\n"), finished.stderr


async def test_an_out_that_cannot_be_filled_fails_its_own_call_alone(runtime):
    c, options = case(), {"padding": 1, "runtime": runtime}
    out = c.y * 0
    with holding_kernels(runtime) as gate:
        spoilt = asyncio.create_task(graphconv.forward(c.x, c.w, out=out, **options))
        await until(gate.reached.is_set)
        out.flags.writeable = False
    assert_array_equal(await graphconv.forward(c.x, c.w, **options), c.y)
    with pytest.raises(ValueError, match="read-only"):
        await asyncio.wait_for(spoilt, PATIENCE_S)
