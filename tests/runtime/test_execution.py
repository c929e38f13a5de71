"""Hand-made graphs, through the whole executor."""

import sys
from dataclasses import replace
from unittest import mock

import numpy as np
import pyopencl as cl
import pytest
from numpy.testing import assert_array_equal

import graphconv
from graphconv.scheduler.plan.tasks import Program, Role, TaskGraph
from graphconv.scheduler.run.binding import Binding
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
    return mock.patch.object(Binding, "launch", autospec=True, side_effect=Binding.launch)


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


async def test_every_temporary_lies_in_one_allocation_where_the_plan_says(runtime, monkeypatch):
    monkeypatch.delenv("GRAPHCONV_CHECK", raising=False)
    graph = graphconv.Graph()
    x = graph.input("x", (1024,), "uint64")
    source = """kernel void where(global const ulong *before, global ulong *after, int count) {
        for (int i = 0; i < count; ++i) after[i] = before[i];
        after[count] = (ulong)after;
    }"""
    for count, size in enumerate((4096, 1024, 2048, 512, 1024)):
        options = {"global_size": (1,), "scalars": [np.int32(count)], "name": f"t{count}"}
        (x,) = graph.kernel(source, "where", inputs=[x], outputs=[((size,), "uint64")], **options)
    graph.output("y", x)
    plan = await graphconv.plan(graph, runtime=runtime)
    addresses = (await plan(np.zeros(1024, np.uint64)))["y"][:4].tolist()
    places = [plan.buffers[f"t{count}"] for count in range(4)]
    assert (
        len({address - place.offset for address, place in zip(addresses, places, strict=True)}) == 1
    )
    assert plan.workspace_bytes < sum(place.size for place in places)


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


async def test_timing_repeats_the_whole_graph_on_one_queue(runtime):
    plan, x = plan_of(runtime, diamond()), integers(64)
    with launches() as launch:
        assert await plan.time(x, repeats=7) > 0
    timed = launch.call_args.args[1]
    assert [launch.label[1] for launch in timed] == ["double", "triple", "sum"] * 7
    assert graphconv.sync.plan(case().problem, runtime=runtime).time(case().x, w=case().w) > 0
    with pytest.raises(graphconv.ProblemError, match="repeats is 0"):
        await plan.time(x, repeats=0)


@pytest.mark.skipif(sys.platform == "win32", reason="pyopencl's loader cannot be reached there")
async def test_only_launches_that_are_waited_for_get_events_where_events_cost(monkeypatch):
    monkeypatch.delenv("GRAPHCONV_CHECK", raising=False)
    x, enqueue = integers(64), mock.Mock(wraps=cl.enqueue_nd_range_kernel)
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", enqueue)
    async with open_runtime(staged=True, queues=1) as runtime:
        plan = plan_of(runtime, diamond())
        assert_array_equal(await plan(x), diamond_result(x))
        assert enqueue.call_count == 1
        with graphconv.profile() as profile:
            await plan(x)
        assert len(profile.nodes) == 3

        tasks = diamond()
        tasks.nodes["triple"] = replace(tasks.nodes["triple"], local_size=(63,))
        with pytest.raises(graphconv.DeviceError, match=r"node 'triple' failed.*INVALID_WORK"):
            await plan_of(runtime, tasks)(x)
        assert runtime._target.device == runtime._state.engine.info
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
        assert second._executable.constants["offsets"].buffer is None


async def test_a_constant_that_only_the_device_holds_is_shared_and_survives_eviction():
    size, x = 4096, integers(4096)
    async with open_runtime(staged=True, memory_limit=5 * x.nbytes, queues=1) as runtime:
        data = runtime._state.engine.keep_constant(
            await runtime.to_device(np.arange(size, dtype="f4"))
        )
        plans = [plan_of(runtime, diamond(size, data)) for _ in range(6)]
        for plan in plans:
            assert_array_equal(await plan(x), diamond_result(x))
        assert data.spare is None
        await plan_of(runtime, diamond(size))(x)
        assert data.buffer is None
        assert_array_equal(await plans[0](x), diamond_result(x))
