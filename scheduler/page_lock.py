"""Has the driver lock host memory in place, by wrapping it in a buffer that no command uses.

pyopencl would hold the GIL meanwhile, which stalls the event loop for 0.25 ms a megabyte.
"""

import ctypes
import weakref
from functools import cache
from typing import Any

import numpy as np
import numpy.typing as npt
import pyopencl as cl

from graphconv.scheduler.device.process import is_forked

_held: dict[int, object] = {}
"""Freed while locked, memory would leave its addresses to pages that the device never writes."""


@cache
def _library() -> Any:
    """The loader that pyopencl is linked to, or None."""
    pointer = ctypes.c_void_p
    try:
        library = ctypes.CDLL(cl._cl.__file__)
        create, release = library.clCreateBuffer, library.clReleaseMemObject
    except (OSError, AttributeError):
        return None
    create.argtypes = [pointer, ctypes.c_uint64, ctypes.c_size_t, pointer, pointer]
    create.restype = pointer
    release.argtypes = [pointer]
    return library


class PageLock:
    """Lasts until it is dropped. Memory that the driver will not lock is only slower to copy to."""

    def __init__(self, context: cl.Context, memory: npt.NDArray[np.uint8]) -> None:
        self.handle: int | None = None
        if (library := _library()) is not None:
            where = (memory.nbytes, memory.ctypes.data, None)
            self.handle = library.clCreateBuffer(context.int_ptr, cl.mem_flags.USE_HOST_PTR, *where)
        if self.handle is not None:
            _held[id(memory)] = memory
            weakref.finalize(self, _unlock, library, self.handle, id(memory)).atexit = False


def _unlock(library: Any, handle: int, key: int) -> None:
    if not is_forked():
        library.clReleaseMemObject(handle)
        del _held[key]
