"""Launches a kernel without asking for an event, which pyopencl cannot do.

On NVIDIA's driver an event takes more device time than a short kernel's launch.
"""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any

import pyopencl as cl


@cache
def _entry_point() -> Any:
    """clEnqueueNDRangeKernel of the loader that pyopencl is linked to, or None."""
    try:
        function = ctypes.PyDLL(cl._cl.__file__).clEnqueueNDRangeKernel
    except (OSError, AttributeError):
        return None
    pointer, count = ctypes.c_void_p, ctypes.c_uint32
    function.argtypes = [pointer, pointer, count, *[pointer] * 3, count, pointer, pointer]
    function.restype = ctypes.c_int32
    return function


def is_available() -> bool:
    return _entry_point() is not None


class BareLaunch:
    """One kernel with its sizes. The caller keeps the kernel alive, and sets its arguments."""

    def __init__(
        self, kernel: cl.Kernel, global_size: Sequence[int], local_size: Sequence[int] | None
    ) -> None:
        sizes = ctypes.c_size_t * len(global_size)
        local = None if local_size is None else sizes(*local_size)
        self._arguments = (kernel.int_ptr, len(global_size), None, sizes(*global_size), local)

    def enqueue(self, queue: cl.CommandQueue, waits: Sequence[cl.Event] | None) -> None:
        count = len(waits) if waits else 0
        events = (ctypes.c_void_p * count)(*[event.int_ptr for event in waits]) if waits else None
        if status := _entry_point()(queue.int_ptr, *self._arguments, count, events, None):
            errors: Any = cl._cl
            raise cl.RuntimeError(
                errors._ErrorRecord(routine="clEnqueueNDRangeKernel", code=status, msg="")
            )
