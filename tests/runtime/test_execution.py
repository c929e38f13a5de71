"""Hand-made graphs, through the whole executor."""

import sys
from dataclasses import replace
from unittest import mock

import numpy as np
import pyopencl as cl
import pytest
from numpy.testing import assert_array_equal

import graphconv
from graphconv.api.timing import time_plan
from graphconv.scheduler.plan.tasks import Program, Role, TaskGraph
from graphconv.scheduler.run.executable import Executable
from tests.support.runtimes import (
    FLOAT32,
    case,
    diamond,
    diamond_result,
    integers,
    open_runtime,
    plan_of,
    step,
)


def launches():
    return mock.patch.object(Executable, "launch", autospec=True, side_effect=Executable.launch)


def operands(size, y_size=None):
    tasks = TaskGraph()
    x = tasks.tensor("x", (size,), FLOAT32, Role.INPUT)
    return tasks, x, tasks.tensor("y", (y_size or size,), FLOAT32, Role.OUTPUT)


@pytest.mark.parametrize("size", [1, 64, 300_000])
async def test_constants_null_pointers_and_structs_reach_the_kernels(runtime, size):
    plan, x = plan_of(runtime, diamond(size)), integers(size)
    for _ in range(2):
        assert_array_equal(await plan(x), diamond_result(x))


@pytest.mark.parametrize("seed", range(10))
async def test_a_random_graph_gives_the_result_of_its_program_order(runtime, seed):
    random = np.random.default_rng(seed)
    tasks, x, y = operands(2000)
    values = {x: integers(2000, seed)}
    for index in range(30):
        a, b = (list(values)[i] for i in random.integers(len(values), size=2))
        c = y if index == 29 else tasks.temporary(f"t{index}", x.shape, FLOAT32)
        step(tasks, f"n{index}", a, b, c, -1)
        tasks.nodes[f"n{index}"] = replace(tasks.nodes[f"n{index}"], estimate_s=1e-3)
        values[c] = values[b] - values[a]
    plan = plan_of(runtime, tasks)
    assert len({queue for _, queue in plan.graph.nodes(data="queue")}) > 1
    assert_array_equal(await plan(values[x]), values[y])


async def test_queues_that_write_parts_of_one_buffer_lose_nothing(runtime):
    """The specification leaves this undefined, so `Driver.concurrent_writes` rests on this test."""
    size, parts = 50_001, 4
    tasks, x, y = operands(size, parts * size)
    for part in range(parts):
        step(tasks, f"n{part}", x, None, y, part + 1, part * size, (("part", part),))
        tasks.nodes[f"n{part}"] = replace(tasks.nodes[f"n{part}"], estimate_s=1e-3)
    plan = plan_of(runtime, tasks)
    queues = {queue for _, queue in plan.graph.nodes(data="queue")}
    assert len(queues) == (parts if runtime._state.engine.driver.concurrent_writes else 1)
    for seed in range(10):
        values = integers(size, seed)
        assert_array_equal(await plan(values), np.outer(np.arange(1, parts + 1), values).ravel())


async def test_every_temporary_is_a_sub_buffer_of_one_allocation_where_those_are_views(
    runtime, monkeypatch
):
    monkeypatch.delenv("GRAPHCONV_CHECK", raising=False)
    c = case()
    plan = await graphconv.plan(c.problem, solver="implicit_gemm_nhwc", runtime=runtime)
    with launches() as launch:
        assert_array_equal(await plan(c.x, c.w), c.y)
    buffers = launch.call_args.args[3]
    assert len(plan.buffers) >= 3
    if runtime._state.engine.driver.copies_sub_buffers:
        whole = {buffers[name].int_ptr: buffers[name] for name in plan.buffers}.values()
        assert [buffer.associated_memobject for buffer in whole] == [None] * len(whole)
        return
    assert len({buffers[name].associated_memobject.int_ptr for name in plan.buffers}) == 1
    for name, place in plan.buffers.items():
        assert (buffers[name].offset, buffers[name].size) == (place.offset, place.size)


async def test_a_limit_too_tight_for_whole_buffers_gets_one_allocation(runtime):
    tasks, x, y = operands(1024)
    halves = [tasks.temporary(name, (1024,), FLOAT32) for name in ("a", "b", "sum")]
    wide = tasks.temporary("wide", (2048,), FLOAT32)
    step(tasks, "a", x, None, halves[0])
    step(tasks, "b", x, None, halves[1])
    step(tasks, "sum", *halves)
    step(tasks, "wide", halves[2], None, wide)
    step(tasks, "last", x, wide, y)
    engine = runtime._state.engine
    assert sum(size for _, size in engine.compile(tasks, 12288).needs) <= 12288


@pytest.mark.parametrize(("shift", "side"), [(1, "past the end"), (-1, "before the start")])
async def test_check_mode_names_the_node_that_overruns(runtime, monkeypatch, shift, side):
    monkeypatch.setenv("GRAPHCONV_CHECK", "1")
    tasks, x, y = operands(64)
    middle = tasks.temporary("middle", x.shape, FLOAT32)
    step(tasks, "stray", x, None, middle, shift=shift)
    step(tasks, "last", middle, None, y)
    with pytest.raises(graphconv.DeviceError, match=f"'stray' wrote {side} of 'middle'"):
        await plan_of(runtime, tasks)(integers(64))
    assert_array_equal(
        await plan_of(runtime, diamond())(integers(64)), diamond_result(integers(64))
    )


async def test_check_mode_shows_unwritten_cells_as_nan(runtime, monkeypatch):
    monkeypatch.setenv("GRAPHCONV_CHECK", "1")
    tasks, x, y = operands(8, 12)
    step(tasks, "short", x, None, y)
    result = await plan_of(runtime, tasks)(np.ones(8, FLOAT32))
    assert_array_equal(result, [1] * 8 + [np.nan] * 4)


async def test_debug_returns_every_tensor_and_the_first_node_to_overflow(runtime):
    plan, x = plan_of(runtime, diamond()), integers(64)
    report = await plan.debug(x)
    assert report.first_nonfinite is None
    assert set(report.tensors) == {"x", "offsets", "left", "right", "y"}
    assert_array_equal(report.tensors["left"], 2 * x)
    assert_array_equal(report.tensors["y"], diamond_result(x))
    for value, culprit in [(3e38, "double"), (1.5e38, "triple"), (1e38, "sum"), (np.nan, None)]:
        x[5] = value
        assert (await plan.debug(x)).first_nonfinite == culprit


@pytest.mark.parametrize("event_clock", [True, False])
async def test_timing_repeats_the_whole_graph_on_one_queue(runtime, event_clock):
    plan, x = plan_of(runtime, diamond()), integers(64)
    out = await runtime.to_device(np.zeros_like(x))
    with launches() as launch:
        assert await time_plan(plan, x, repeats=7, out=out, event_clock=event_clock) > 0
    names = "".join(call.args[1].step.node.name + " " for call in launch.call_args_list)
    assert names.rpartition("delay ")[2] == "double triple sum " * 7
    assert len({call.args[2] for call in launch.call_args_list[-7 * 3 :]}) == 1
    assert_array_equal(out.get(), diamond_result(x))


@pytest.mark.skipif(sys.platform == "win32", reason="pyopencl's loader cannot be reached there")
async def test_only_launches_that_are_waited_for_get_events_where_events_cost(monkeypatch):
    monkeypatch.delenv("GRAPHCONV_CHECK", raising=False)
    x, enqueue = integers(64), mock.Mock(wraps=cl.enqueue_nd_range_kernel)
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", enqueue)
    async with open_runtime(staged=True, queues=1) as runtime:
        plan = plan_of(runtime, diamond())
        assert_array_equal(await plan(x), diamond_result(x))
        assert enqueue.call_count == 1
        await time_plan(plan, x, repeats=5, event_clock=False)
        kernels = [call.args[1].function_name for call in enqueue.call_args_list[1:]]
        assert kernels == ["delay", "step_by"] * (len(kernels) // 2) != []
        with graphconv.profile() as profile:
            await plan(x)
        assert len(profile.nodes) == 3

        tasks = diamond()
        tasks.nodes["triple"] = replace(tasks.nodes["triple"], local_size=(1 << 20,))
        with pytest.raises(graphconv.DeviceError, match=r"node 'triple' failed.*INVALID_WORK"):
            await plan_of(runtime, tasks)(x)
        assert_array_equal(await plan(x), diamond_result(x))


def test_a_build_failure_names_the_node_and_holds_the_log(runtime):
    tasks = diamond()
    broken = Program("kernel void step_by() { undeclared_name; }")
    tasks.nodes["sum"] = replace(tasks.nodes["sum"], program=broken)
    with pytest.raises(graphconv.DeviceError, match=r"(?s)'sum' failed to build.*undeclared_name"):
        plan_of(runtime, tasks)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"kernel": "absent"}, "cannot find kernel 'absent'"), ({"arguments": ()}, "takes 4 arg")],
)
def test_a_node_that_does_not_match_its_kernel_is_named(runtime, change, message):
    tasks, x, y = operands(8)
    step(tasks, "odd", x, None, y)
    tasks.nodes["odd"] = replace(tasks.nodes["odd"], **change)
    with pytest.raises(graphconv.DeviceError, match=message):
        plan_of(runtime, tasks)


async def test_constants_count_towards_the_limit_and_come_back_after_eviction():
    size = 4096
    with open_runtime() as runtime:
        first, x = plan_of(runtime, diamond(size)), integers(size)
        await first(x)
        one_run = runtime.stats().pooled_bytes
    with open_runtime(memory_limit=one_run) as runtime:
        first, second = plan_of(runtime, diamond(size)), plan_of(runtime, diamond(size))
        for plan in (first, second, first):
            assert_array_equal(await plan(x), diamond_result(x))
            assert runtime.stats().pooled_bytes <= one_run
        assert not second._executable.constants.allocated
