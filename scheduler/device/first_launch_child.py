"""Launches one kernel on PoCL, with null buffers, and exits as soon as it starts to run.

`first_launch` runs this as a script. Importing pyopencl would take longer than all the rest.
"""

import ctypes
import os
import pickle
import signal
import sys
import time
from ctypes import byref, c_char_p, c_size_t, c_uint64, c_void_p
from typing import Any

_DEVICE_TYPE_CPU = 2
_DEVICE_NAME = 0x102B
_EVENT_STATUS = 0x11D3
_RUNNING = 1


def _listed(function: Any, *arguments: object) -> list[c_void_p]:
    handles = (c_void_p * 64)()
    function(*arguments, len(handles), handles, None)
    return [c_void_p(handle) for handle in handles if handle]


def _made(function: Any, *arguments: object) -> c_void_p:
    function.restype = c_void_p
    if not (handle := function(*arguments, None)):
        sys.exit(f"{function.__name__} failed")
    return c_void_p(handle)


def _find_device(opencl: Any, name: str) -> c_void_p:
    text = ctypes.create_string_buffer(1024)
    for platform in _listed(opencl.clGetPlatformIDs):
        for device in _listed(opencl.clGetDeviceIDs, platform, c_uint64(_DEVICE_TYPE_CPU)):
            opencl.clGetDeviceInfo(device, _DEVICE_NAME, c_size_t(len(text)), text, None)
            if text.value.decode() == name:
                return device
    sys.exit(f"no device is named {name}")


def main() -> None:
    job = pickle.load(sys.stdin.buffer)
    loader, device_name, source, options, kernel_name, values, global_size, local_size = job
    opencl, libc = ctypes.CDLL(loader), ctypes.CDLL(None)
    device = _find_device(opencl, device_name)
    context = _made(opencl.clCreateContext, None, 1, byref(device), None, None)
    queue = _made(opencl.clCreateCommandQueue, context, device, c_uint64(0))
    text = c_char_p(source.encode())
    program = _made(opencl.clCreateProgramWithSource, context, 1, byref(text), None)
    opencl.clBuildProgram(program, 1, byref(device), options.encode(), None, None)
    kernel = _made(opencl.clCreateKernel, program, kernel_name.encode())
    for index, value in enumerate(values):
        opencl.clSetKernelArg(kernel, index, c_size_t(len(value)), value)

    # The kernel faults at its first access, which must end the process quietly.
    for number in (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL):
        libc.signal(int(number), libc._exit)
    sizes, event, status = c_size_t * len(global_size), c_void_p(), ctypes.c_int32(_RUNNING + 1)
    grid = len(global_size), None, sizes(*global_size), local_size and sizes(*local_size)
    if error := opencl.clEnqueueNDRangeKernel(queue, kernel, *grid, 0, None, byref(event)):
        sys.exit(f"the launch failed with status {error}")
    os.write(sys.stdout.fileno(), b"enqueued")
    opencl.clFlush(queue)
    while status.value > _RUNNING:
        time.sleep(0.002)
        opencl.clGetEventInfo(event, _EVENT_STATUS, c_size_t(4), byref(status), None)
    os._exit(0)


if __name__ == "__main__":
    main()
