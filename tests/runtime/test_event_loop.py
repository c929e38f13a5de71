"""Other tasks keep running while a stage of a call is held."""

from contextlib import contextmanager

import anyio
import pytest
from numpy.testing import assert_array_equal

import graphconv
from graphconv.scheduler.device import programs
from graphconv.scheduler.run.memory.allocations import Allocator
from graphconv.scheduler.run.memory.host_copy import HostCopier
from tests.support.runtimes import case, holding, holding_kernels, open_runtime, run_loop, until


@contextmanager
def held_stage(stage, runtime):
    places = {
        "compile": (programs, "compile_program"),
        "allocation": (Allocator, "allocate"),
        "copy in": (HostCopier, "copy"),
        "copy out": (HostCopier, "copy"),
    }
    with holding_kernels(runtime) if stage == "kernel" else holding(*places[stage]) as hold:
        yield hold


@pytest.mark.parametrize("stage", ["compile", "allocation", "copy in", "kernel", "copy out"])
def test_another_task_runs_while_a_stage_is_held(loop_name, stage, tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHCONV_CACHE_DIR", str(tmp_path))  # or a stored binary skips the compile
    c, order = case(batch=400), []
    x = c.x[::-1].copy()[::-1] if stage == "copy in" else c.x
    out = c.y * 0 if stage == "copy out" else None

    async def convolve(x, w):
        assert_array_equal(await graphconv.forward(x, w, padding=1, out=out), c.y)
        order.append("convolved")

    async def main():
        async with open_runtime() as runtime:
            inputs = (x, c.w)
            if stage == "copy out":  # so that it is the only copy on any device
                inputs = (await runtime.to_device(x), await runtime.to_device(c.w))
            with held_stage(stage, runtime) as hold:
                async with anyio.create_task_group() as group:
                    group.start_soon(convolve, *inputs)
                    await until(hold.reached.is_set)
                    for _ in range(5):
                        await anyio.sleep(0.001)
                        order.append("tick")
                    hold.release()

    run_loop(loop_name, main)
    assert order == ["tick"] * 5 + ["convolved"]


def test_a_loop_of_tiny_calls_lets_other_tasks_run(runtime, loop_name):
    c, ticks = case(), []

    async def tick():
        while True:
            ticks.append(None)
            await anyio.lowlevel.checkpoint()

    async def main():
        await graphconv.forward(c.x, c.w, padding=1, runtime=runtime)
        async with anyio.create_task_group() as group:
            group.start_soon(tick)
            for _ in range(50):
                await graphconv.forward(c.x, c.w, padding=1, runtime=runtime)
            group.cancel_scope.cancel()

    run_loop(loop_name, main)
    assert len(ticks) >= 45


def test_a_loop_of_tiny_calls_on_the_device_can_be_timed_out(runtime, loop_name):
    c = case()

    async def main():
        x, w = [await runtime.to_device(array) for array in (c.x, c.w)]
        await graphconv.forward(x, w, padding=1, runtime=runtime)
        with anyio.move_on_after(0.01) as scope:
            for _ in range(20_000):
                await graphconv.forward(x, w, padding=1, runtime=runtime)
        assert scope.cancelled_caught

    run_loop(loop_name, main)


def test_many_runs_are_in_flight_at_once(runtime, loop_name):
    cases = [case(seed) for seed in range(10)]

    async def convolve(c):
        assert_array_equal(await graphconv.forward(c.x, c.w, padding=1, runtime=runtime), c.y)

    async def main():
        with holding_kernels(runtime) as gate:
            async with anyio.create_task_group() as group:
                for c in cases:
                    group.start_soon(convolve, c)
                await until(lambda: runtime.stats().runs_in_flight == len(cases))
                gate.release()

    run_loop(loop_name, main)
