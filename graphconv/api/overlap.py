"""Refuses an `out` that shares memory with another array of the same call."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from graphconv.errors import ProblemError
from graphconv.scheduler.run.host_copy import HostArray
from graphconv.scheduler.run.transfers import AnyArray

_MOST_WORK: Any = 100_000
_NOMINAL_ADDRESS = 1 << 16


def check_no_overlap(outs: Mapping[str, AnyArray], inputs: Mapping[str, AnyArray]) -> None:
    others = [(name, *_place(array)) for name, array in inputs.items() if array.size]
    for name, array in outs.items():
        if not array.size:
            continue
        space, cells = _place(array)
        for other_name, other_space, other_cells in others:
            if space == other_space and _share(cells, other_cells):
                raise ProblemError(
                    f"out for {name} overlaps {other_name} in memory; pass a separate array"
                )
        others.append((f"out for {name}", space, cells))


def _share(first: HostArray, second: HostArray) -> bool:
    try:
        return np.shares_memory(first, second, _MOST_WORK)
    except np.exceptions.TooHardError:
        return True


def _place(array: AnyArray) -> tuple[int, HostArray]:
    """An address space (0 is the host's), and an array with the same addresses, never read."""
    if not isinstance(array, Array):
        return 0, array
    memory: Any = array.base_data
    if isinstance(memory, cl.MemoryObjectHolder):
        space, start = _start_of(memory)
    else:
        space, start = 0, memory.svm_ptr
    interface = {
        "version": 3,
        "shape": array.shape,
        "strides": array.strides,
        "typestr": f"|V{array.dtype.itemsize}",
        "data": (int(start + array.offset), True),
    }
    return space, np.asarray(SimpleNamespace(__array_interface__=interface))


def _start_of(memory: Any) -> tuple[int, int]:
    root = memory.associated_memobject or memory
    if root.flags & cl.mem_flags.USE_HOST_PTR:
        return 0, root.get_host_array((1,), np.uint8).ctypes.data + memory.offset
    return root.int_ptr, _NOMINAL_ADDRESS + memory.offset
