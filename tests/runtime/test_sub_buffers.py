import random

import numpy as np
import pyopencl as cl

from graphconv.scheduler.run.memory.allocations import SubBuffers
from tests.support import serial


def test_sub_buffers_are_released_newest_first_whoever_still_holds_them():
    released = []

    class Parent:
        def get_sub_region(self, offset, size):
            return type("Region", (), {"release": lambda _: released.append(offset)})()

    owner = SubBuffers(Parent())
    held = [owner.region(offset, 1024) for offset in (512, 0, 512, 1024)]
    assert held[0] is held[2]
    del owner
    assert released == [1024, 0, 512]


def test_the_driver_survives_the_release_of_overlapping_sub_buffers():
    queue, rng = serial.queue(), random.Random(0)
    program = cl.Program(queue.context, "kernel void mark(global int *cell) { *cell = 7; }").build()
    kernel = cl.Kernel(program, "mark")
    step = serial.target().device.alignment
    cells = np.zeros(16 * step, np.int32)
    parent = cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=cells)
    for _ in range(20):
        owner = SubBuffers(parent)
        regions = [owner.region(step * (i % 8), step * rng.randrange(1, 20)) for i in range(24)]
        for region in rng.sample(regions, len(regions)):
            kernel(queue, (1,), (1,), region).wait()
        del owner
    cl.enqueue_copy(queue, cells, parent)
    assert np.flatnonzero(cells).tolist() == [i * step // 4 for i in range(8)]
