"""The Python frames of a warm call, which a busy machine does not change."""

import sys
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import graphconv
from graphconv.scheduler.plan.tasks import Role, TaskGraph
from tests.support.runtimes import FLOAT32, case, open_runtime, plan_of, step


@pytest.fixture(params=[False, True])
def patient(request, monkeypatch):
    """A runtime whose caller sees its run end after one turn of the loop, however late that is."""
    monkeypatch.delenv("GRAPHCONV_CHECK", raising=False)
    runtime = open_runtime(staged=request.param)
    monitor = runtime._state.engine.monitor
    monitor.poll_s = monitor.spin_s = 60
    with runtime:
        yield runtime


async def frames_of(function, *arguments, **options):
    """The fewest of a few calls. It counts each resumption, and the event loop's own frames."""
    counts = []
    await function(*arguments, **options)
    for _ in range(5):
        events = []
        sys.setprofile(lambda _, event, __, events=events: events.append(event))
        try:
            result = await function(*arguments, **options)
        finally:
            sys.setprofile(None)
        counts.append(events.count("call"))
    return min(counts), result


@pytest.mark.parametrize("direction", ["forward", "backward_data", "backward_weights"])
async def test_a_warm_call_takes_at_most_45_frames(patient, direction):
    c = case()
    x, w, dy = [await patient.to_device(array) for array in (c.x, c.w, c.y)]
    arguments = {
        "forward": (x, w),
        "backward_data": (dy, w, x.shape),
        "backward_weights": (x, dy, w.shape),
    }[direction]
    function = getattr(graphconv, direction)
    count, _ = await frames_of(function, *arguments, padding=1, runtime=patient)
    assert 10 < count <= 45


async def test_a_stream_that_the_device_keeps_up_with_stays_on_the_warm_path(patient):
    c = case()
    x, w = [await patient.to_device(array) for array in (c.x, c.w)]
    await graphconv.forward(x, w, padding=1, runtime=patient)
    dispatcher = patient._state.engine.dispatcher
    with mock.patch.object(dispatcher, "execute", wraps=dispatcher.execute) as general_path:
        async with graphconv.stream():
            for _ in range(20):
                await graphconv.forward(x, w, padding=1, runtime=patient)
                x.queue.finish()
    assert general_path.call_count <= 2


async def test_a_warm_graph_takes_as_many_frames_whatever_its_size(patient):
    x, counts = await patient.to_device(np.ones(64, FLOAT32)), []
    for nodes in (2, 180, 250):
        tasks = TaskGraph()
        first = last = tasks.tensor("x", (64,), FLOAT32, Role.INPUT)
        for index in range(nodes):
            name, role = ("y", Role.OUTPUT) if index == nodes - 1 else (f"t{index}", Role.TEMPORARY)
            step(tasks, f"n{index}", last, first, last := tasks.tensor(name, (64,), FLOAT32, role))
        count, y = await frames_of(plan_of(patient, tasks), x)
        assert_array_equal(y.get(), np.full(64, nodes + 1))
        counts.append(count)
    assert counts[2] <= counts[1]  # a long run also looks at the device's backlog
    assert max(counts) <= 45
