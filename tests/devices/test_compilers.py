"""Code that a driver's compiler has got wrong, as graphconv's kernels have it."""

import numpy as np
import pyopencl as cl
from numpy.testing import assert_array_equal

from graphconv.kernels.common.source import source_text
from graphconv.scheduler.device.native import make_kernel
from graphconv.scheduler.plan.tasks import Program
from tests.support import serial

TABULATE = """
kernel __attribute__((reqd_work_group_size(1, 1, 1)))
void tabulate(global int *y, int depth, int height, int width) {
    int table[4100], count = 0;
    for (int i = 0; i < depth; i++)
        for (int j = 0; j < height; j++)
            for (int k = 0; k < width; k++) table[count++] = (i * height + j) * width + k * y[0];
    while (count % 8) table[count++] = 0;
    for (int i = 0; i < count; i++) y[i] = table[i];
}
"""


def test_nested_loops_fill_a_table():
    """Intel's CPU runtime 2026.2 stores at a wild address if it may vectorise them."""
    queue, y = serial.queue(), np.ones(16, np.int32)
    kernel = make_kernel(
        serial.built(Program(source_text("common/types.cl") + TABULATE)), "tabulate"
    )
    buffer = cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=y)
    kernel(queue, (1,), (1,), buffer, *np.int32([2, 2, 3]))
    cl.enqueue_copy(queue, y, buffer)
    assert_array_equal(y, [*range(12), 0, 0, 0, 0])
