"""When the memory of a dropped device result is used again."""

import gc
from unittest import mock

import numpy as np
import pyopencl as cl
import pytest
from numpy.testing import assert_array_equal
from pyopencl.array import Array

import graphconv
from graphconv.scheduler.device.native import NULL_POINTER
from graphconv.scheduler.device.programs import compile_program
from graphconv.scheduler.plan.tasks import Program
from graphconv.scheduler.run.memory.allocations import Allocator
from tests.support.runtimes import ARITHMETIC, STEP, Gate, case

SLOW = Program("""kernel void slow(global uint *cell) {
    uint value = *cell;
    for (uint i = 0; i < 30000000; ++i) value = value * value + i;
    *cell = value;
}""")


@pytest.mark.parametrize("held_by", ["user event", "long kernel"])
@pytest.mark.parametrize("on", ["its own queue", "a second queue"])
@pytest.mark.parametrize("by", ["copy", "kernel", "view", "arithmetic"])
async def test_a_dropped_result_is_not_reused_while_a_command_still_reads_it(
    runtime, by, on, held_by
):
    first, second, context = case(1, batch=3), case(2, batch=3), runtime.context
    x = (await runtime.to_device(first.x)).with_queue(cl.CommandQueue(context))
    queue = x.queue if on == "its own queue" else cl.CommandQueue(context)
    kept, other = await runtime.to_device(first.y * 0), await runtime.to_device(second.x)
    step_by = cl.Kernel(compile_program(context, runtime.device, ARITHMETIC), "step_by")
    slow = cl.Kernel(compile_program(context, runtime.device, SLOW), "slow")
    cell = cl.Buffer(context, cl.mem_flags.READ_WRITE, 4)
    (kept + kept).finish()  # so that nothing is compiled behind the gate
    await graphconv.forward(other, second.w, padding=1, runtime=runtime)
    y = await graphconv.forward(x, first.w, padding=1, runtime=runtime)
    with Gate(context) as gate:
        if held_by == "user event":
            cl.enqueue_marker(queue, [gate.event])
        else:
            slow(queue, (1,), (1,), cell)
        if by == "arithmetic":
            kept = y.copy(queue)
        elif by == "kernel":
            arguments = (y.data, NULL_POINTER, kept.data, np.array((1, 0), STEP).tobytes())
            step_by(queue, (y.size,), (1,), *arguments)
            del arguments
        else:
            y = y.reshape(-1).with_queue(queue) if by == "view" else y
            cl.enqueue_copy(queue, kept.data, y.data, byte_count=y.nbytes)
        queue.flush()
        del y
        gc.collect()
        later = [
            await graphconv.forward(other, second.w, padding=1, runtime=runtime) for _ in range(4)
        ]
    cl.enqueue_marker(queue).wait()  # after a flush, rusticl 22's `finish` returns at once
    assert_array_equal(kept.get(), first.y)
    assert_array_equal([y.get() for y in later], [second.y] * 4)


async def test_results_that_are_only_read_back_or_passed_on_are_reused(runtime):
    c = case(batch=7)
    x, w = await runtime.to_device(c.x), await runtime.to_device(c.w)
    spy = mock.patch.object(Allocator, "allocate", autospec=True, side_effect=Allocator.allocate)
    with spy as allocate:
        for _ in range(50):
            y = await graphconv.forward(x, w, padding=1, runtime=runtime)
            await graphconv.forward(y.with_queue(x.queue), w, padding=1, runtime=runtime)
            assert isinstance(y, Array)
            assert_array_equal(y.reshape(7, -1).get(), c.y.reshape(7, -1))
    assert allocate.call_count < 20


async def test_a_result_works_as_any_pyopencl_array(runtime):
    c = case()
    y = await graphconv.forward(await runtime.to_device(c.x), c.w, padding=1, runtime=runtime)
    assert_array_equal((2 * y - y)[1].get(), c.y[1])
    assert_array_equal(y.transpose((3, 2, 1, 0)).get(), c.y.T)
    assert y.data.get_sub_region(0, 16).size == 16
    assert (y.strides, y.nbytes, y.flags.c_contiguous) == (c.y.strides, c.y.nbytes, True)
