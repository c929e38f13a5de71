"""Finds out whether a device can run graphconv's kernels. A driver may list one that cannot."""

from importlib.resources import files

import numpy as np
import pyopencl as cl

from graphconv.errors import DeviceError
from graphconv.scheduler.device.driver import driver_of
from graphconv.scheduler.device.host import leaving_host_as_found
from graphconv.scheduler.device.native import NULL_POINTER, make_kernel
from graphconv.scheduler.device.programs import compile_program
from graphconv.scheduler.plan.tasks import Program

_JOB = np.dtype([("offset", "i8"), ("counts", "i4", 3), ("unused", "i4")])
_HALVES, _COUNTS, _SUM = (9, 1, 2, 3), (100, 10, 1), 123


def try_out(context: cl.Context, device: cl.Device) -> None:
    """Raises `DeviceError` or `cl.Error`, with the reason."""
    version = device.opencl_c_version.strip()
    if version.startswith(("OpenCL C 1.0", "OpenCL C 1.1")):
        raise DeviceError(f"it has {version}, and the kernels need 1.2")
    source = files(__package__).joinpath("trial.cl").read_text(encoding="utf-8")
    kernel = make_kernel(compile_program(context, device, Program(source)), "trial")
    if driver_of(device).simulated:  # whose commands must all come from one thread
        return
    result = np.zeros(1, np.float32)
    halves, total = (
        cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=array)
        for array in (np.array(_HALVES, np.float16), result)
    )
    job = np.array((1, _COUNTS, 0), _JOB).tobytes()
    arguments: list[cl.Buffer | bytes] = [halves, NULL_POINTER, total, job]
    for index, argument in enumerate(arguments):
        kernel.set_arg(index, argument)
    with leaving_host_as_found():
        queue = cl.CommandQueue(context, device)
        cl.enqueue_nd_range_kernel(queue, kernel, (1,), (1,))
        cl.enqueue_copy(queue, result, total)
    if result[0] != _SUM:
        raise DeviceError(f"a trial kernel gave {result[0]:g} in place of {_SUM}")
