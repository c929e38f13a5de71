"""Models, and the constants that plans share."""

import asyncio
import gc
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest
from pyopencl.array import to_device

import graphconv
from graphconv.graph.snapshots import snapshot_of
from graphconv.problem.reference import reference
from graphconv.scheduler.threads import fairness
from graphconv.scheduler.threads.promise import Promise
from graphconv.scheduler.threads.waiting import checkpoint, until_done
from tests.support.markers import long
from tests.support.runtimes import PATIENCE_S, integers, until

WEIGHTS = integers((16, 16, 3, 3), 1)


def layer(graph, x):
    graph.output("y", graph.relu(graph.forward(x, graph.constant(WEIGHTS), padding=1)))


def expected(x):
    problem = graphconv.Problem("forward", x.shape, WEIGHTS.shape, padding=1, activation="relu")
    return reference(problem, x, WEIGHTS)


def counting(build, calls):
    def counted(graph, x):
        calls.append((x.shape, threading.current_thread()))
        build(graph, x)

    return counted


def copying(graph, x):
    graph.output("y", x)


async def test_each_shape_is_built_once_and_off_the_loop(runtime):
    calls, batches = [], [integers((n, 16, 6, 6), n) for n in (2, 3)]
    model = graphconv.Model(counting(layer, calls), runtime=runtime, name="layer")
    results = await asyncio.gather(*(model(x=x) for x in batches * 8))
    for x, result in zip(batches * 8, results, strict=True):
        np.testing.assert_array_equal(result["y"], expected(x))
    x, out = batches[0], np.empty_like(batches[0])
    assert model.blocking(x.astype(">f4"), out={"y": out})["y"] is out
    np.testing.assert_array_equal(out, expected(x))
    np.testing.assert_array_equal((await model(await runtime.to_device(x)))["y"].get(), out)
    plan = await model.plan(x=x.shape)
    assert plan is await model.plan((x.shape, "float32")) is await model.plan(x)
    assert "layer" in repr(plan)
    assert sorted(shape for shape, _ in calls) == [x.shape for x in batches]
    assert threading.current_thread() not in [thread for _, thread in calls]


async def test_only_the_plans_used_last_are_kept(runtime):
    calls = []
    model = graphconv.Model(counting(copying, calls), runtime=runtime, max_plans=2)
    for size in (1, 2, 1, 3, 1, 2):
        await model.plan((size,))
    assert [shape for shape, _ in calls] == [(1,), (2,), (3,), (2,)]


def held_up(release, calls):
    def build(graph, x):
        calls.append(x.size)
        assert release.wait(60)
        graph.output("y", x)

    return build


async def asking(model, sizes):
    tasks = [asyncio.create_task(model.plan((size,))) for size in sizes]
    await asyncio.sleep(0.05)
    return tasks


async def test_more_shapes_at_once_than_are_kept_are_each_built_once(runtime):
    release, calls = threading.Event(), []
    model = graphconv.Model(held_up(release, calls), runtime=runtime, max_plans=2)
    await runtime._ready()
    tasks = await asking(model, [1, 2, 3, 4] * 3)
    release.set()
    await asyncio.gather(*tasks)
    assert sorted(calls) == [1, 2, 3, 4]


async def test_a_shape_that_nobody_waits_for_any_more_is_not_built(runtime):
    release, calls = threading.Event(), []
    model = graphconv.Model(held_up(release, calls), runtime=runtime)
    await runtime._ready()
    first, *others, last = await asking(model, [1, 2, 3, 4, 4])
    for task in others:
        task.cancel()
    await asyncio.wait(others)
    release.set()
    await asyncio.gather(first, last, model.plan((2,)))
    assert 3 not in calls
    assert calls.count(4) == 1


async def test_build_may_make_blocking_calls_however_many_shapes_wait(runtime):
    def build(graph, x):
        inner = graphconv.Graph()
        copying(inner, inner.input("x", (1,)))
        graphconv.sync.plan(inner, runtime=runtime)
        copying(graph, x)

    model = graphconv.Model(build, runtime=runtime)
    plans = await asyncio.wait_for(asyncio.gather(*(model.plan((n,)) for n in range(1, 12))), 60)
    assert len(set(plans)) == 11


async def test_a_failed_build_is_tried_again_and_a_cancelled_call_hurts_no_other(runtime):
    entered, release, attempts = threading.Event(), threading.Event(), []

    def build(graph, x):
        attempts.append(x)
        if len(attempts) == 1:
            raise KeyError("weights")
        entered.set()
        assert release.wait(60)
        graph.output("y", x)

    model, x = graphconv.Model(build, runtime=runtime), integers((5,))
    with pytest.raises(KeyError, match="weights"):
        await model(x)
    first, second = (asyncio.create_task(model(x)) for _ in range(2))
    await asyncio.to_thread(entered.wait)
    first.cancel()
    release.set()
    np.testing.assert_array_equal((await second)["y"], x)
    assert len(attempts) == 2


async def test_a_warm_call_does_not_wait_for_a_new_shape(runtime):
    release = threading.Event()

    def build(graph, x):
        assert x.size == 1 or release.wait(60)
        graph.output("y", x)

    model = graphconv.Model(build, runtime=runtime)
    await model.plan((1,))
    new = [asyncio.create_task(model.plan((size,))) for size in range(2, 9)]
    await asyncio.sleep(0.01)
    assert (await model(np.float32([3])))["y"] == 3
    assert not any(task.done() for task in new)
    release.set()
    await asyncio.gather(*new)


async def test_a_planner_and_a_busy_caller_give_way_to_each_other(runtime, monkeypatch):
    clock, naps, started, release = SimpleNamespace(now=0.0), [], Promise(), threading.Event()

    def tick():
        clock.now += 1e-4
        return clock.now

    async def naps_among_calls(idle_s):
        naps.clear()
        for _ in range(50):
            clock.now += idle_s
            await checkpoint()
        return naps.count(threading.current_thread())

    def held(graph, x):
        started.settle()
        release.wait(PATIENCE_S)
        for _ in range(40):
            x = graph.reshape(x, x.shape[::-1])
        graph.output("y", x)

    monkeypatch.setattr(fairness, "_slice", fairness._Slice())
    monkeypatch.setattr(fairness, "perf_counter", tick)
    monkeypatch.setattr(fairness, "sleep", lambda _: naps.append(threading.current_thread()))
    planning = asyncio.create_task(graphconv.Model(held, runtime=runtime).plan((2, 3)))
    await until_done(started)
    busy, idle = await naps_among_calls(0), await naps_among_calls(1)
    release.set()
    await planning
    await until(lambda: not fairness.awaited)
    assert naps
    assert threading.current_thread() not in naps
    assert busy > idle == await naps_among_calls(0) == 0


async def test_inputs_follow_the_signature_of_build(runtime):
    def build(graph, a, b=None, *rest, c=None, **more):
        given = {"a": a, "b": b, "c": c, **dict(enumerate(rest)), **more}
        for role, tensor in given.items():
            if tensor is not None:
                graph.output(f"got {role}", tensor)

    model, (one, two, three) = graphconv.Model(build, runtime=runtime), np.float32([[1], [2], [3]])
    assert model.inputs == ("a", "b", "c")
    assert await model(one, c=two) == {"got a": 1, "got c": 2}
    assert await model(one, two, three, z=one) == {"got a": 1, "got b": 2, "got 0": 3, "got z": 1}
    assert await model.plan(b=(1,), a=(1,)) is await model.plan((1,), (1,))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda model: model.blocking(), r"takes the inputs \(x\); x is missing"),
        (lambda model: model.blocking(WEIGHTS, z=WEIGHTS), "z is not one of them"),
        (lambda model: model.blocking(WEIGHTS, x=WEIGHTS), "x is given twice"),
        (lambda model: model.blocking(WEIGHTS, WEIGHTS), "got 2 in order"),
        (lambda model: model.blocking([1.0]), "x is a list"),
        (lambda model: model.blocking(WEIGHTS[0]), "in 'forward#0'.*differ in length"),
        (lambda model: asyncio.run(model.plan((1, -1))), "x's shape .* holds -1"),
        (lambda model: graphconv.Model(None), "build is None"),
        (lambda model: graphconv.Model(lambda: None), "function of a graph"),
        (lambda model: graphconv.Model(layer, allow="fast"), "an entry of allow"),
        (lambda model: graphconv.Model(lambda graph: None).blocking(), "no outputs"),
    ],
)
def test_a_mistake_is_named(runtime, attempt, message):
    with pytest.raises(graphconv.ProblemError, match=message):
        attempt(graphconv.Model(layer, runtime=runtime))


def test_snapshots_are_one_object_exactly_if_they_are_equal():
    base = np.zeros(100_003, np.uint8)
    arrays = [base, *(np.where(np.arange(base.size) == at, 1, base) for at in (1, 2, 100_002))]
    snapshots = [snapshot_of(array) for array in arrays]
    assert [snapshot.data for snapshot in snapshots] == [array.tobytes() for array in arrays]
    assert [snapshot_of(array.copy()) for array in arrays] == snapshots
    del snapshots[0]  # which the others resemble
    assert [snapshot_of(array) for array in arrays[1:]] == snapshots


async def test_weights_that_change_between_builds_are_not_mistaken(runtime):
    weights = integers((3000,))

    def build(graph, x):
        graph.output("y", x + graph.relu(graph.constant(weights)))

    model = graphconv.Model(build, runtime=runtime)
    for rows in (1, 2):
        weights[1] = rows
        y = (await model(np.zeros((rows, 3000), np.float32)))["y"]
        np.testing.assert_array_equal(y[-1], np.maximum(weights, 0))


async def test_a_graph_follows_the_context_of_its_constants(runtime):
    context = cl.Context([runtime.device])
    queue = cl.CommandQueue(context)
    graph, x = graphconv.Graph(), integers((2, 16, 6, 6))
    w = graph.constant(to_device(queue, WEIGHTS))
    graph.output("y", graph.relu(graph.forward(graph.input("x", x.shape), w, padding=1)))
    y = (await (await graphconv.plan(graph))(to_device(queue, x)))["y"]
    assert y.context == queue.context
    np.testing.assert_array_equal(y.get(), expected(x))


async def test_a_model_plans_ahead_in_the_context_of_the_arrays_given(runtime):
    context = cl.Context([runtime.device])
    x = to_device(cl.CommandQueue(context), integers((2, 16, 6, 6)))
    plan = await graphconv.Model(layer).plan(x)
    np.testing.assert_array_equal((await plan(x))["y"].get(), expected(x.get()))


def held_bytes(runtime):
    gc.collect()
    return runtime.stats().pooled_bytes, runtime.stats().snapshot_bytes


@pytest.mark.parametrize("is_derived", [False, True])
async def test_plans_share_one_counted_copy_of_their_weights(shared_workspace, is_derived):
    weights, megabyte = integers((3 << 20,)), 1 << 20

    def build(graph, x):
        w = graph.constant(weights)
        graph.output("y", graph.take(graph.relu(w) if is_derived else w, x))

    async with graphconv.Runtime(memory_limit=40 * megabyte) as runtime:
        models, expected = (
            [graphconv.Model(build) for _ in range(2)],
            np.maximum(weights, -9 * (not is_derived)),
        )
        for size in range(1, 7):
            indices = np.arange(size) * 1001
            np.testing.assert_array_equal((await models[size % 2](indices))["y"], expected[indices])
        constants = {
            id(t.data) for m in models for n in (1, 2) for t in await constants_of(m, (n,))
        }
        assert len(constants) == 1
        on_device, on_host = held_bytes(runtime)
        assert weights.nbytes == on_host <= on_device < weights.nbytes + megabyte
        del models
        assert max(held_bytes(runtime)) < megabyte


@long
async def test_a_packed_filter_is_shared_only_where_it_is_the_same():
    """Every plan stays alive, so each could be handed what an earlier one has packed."""
    weights, plans = integers((4, 4, 4, 4)), []

    async def packed(shape, **options):
        graph, x = graphconv.Graph(), integers(shape, 1)
        operands = graph.input("x", shape), graph.constant(weights)
        graph.output("y", graph.forward(*operands, solver="implicit_gemm", **options))
        plans.append(plan := await graphconv.plan(graph))
        problem = graphconv.Problem("forward", shape, weights.shape, **options)
        np.testing.assert_array_equal((await plan(x))["y"], reference(problem, x, weights))
        return {t.data for name, t in plan._data.tasks.tensors.items() if name.endswith("packed")}

    async with graphconv.Runtime(backend="wgmma_f32"):
        assert len(first := await packed((1, 4, 8, 8))) == 1
        assert await packed((3, 4, 9, 12), stride=2, dilation=2, padding=1) == first
        for shape, options in [
            ((1, 8, 8, 4), {"layout": "NHWC"}),
            ((1, 8, 8, 4), {"layout": ("NHWC", "NCHW", "NHWC")}),
            ((1, 8, 8, 8), {"groups": 2}),
            ((1, 4, 8, 8), {"transposed": True}),
            ((1, 4, 8, 8), {"transposed": True, "stride": 2}),
            ((1, 4, 8, 8), {"transposed": True, "stride": 2, "padding": 1}),
        ]:
            assert await packed(shape, **options)


async def constants_of(model, shape):
    tasks = (await model.plan((shape, "int64")))._data.tasks
    return [tensor for tensor in tasks.tensors.values() if tensor.data is not None]


async def test_a_warm_call_reaches_its_plan_in_few_frames(runtime):
    model, x = graphconv.Model(copying, runtime=runtime), await runtime.to_device(integers((5,)))
    plan, seen = await model.plan(x.shape), []
    sys.setprofile(lambda frame, event, _: event == "call" and seen.append(frame.f_code))
    try:
        model.blocking(x=x)
    finally:
        sys.setprofile(None)
    assert seen.index(type(plan).__call__.__code__) <= 10
