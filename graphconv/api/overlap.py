"""Refuses an `out` that shares memory with another array of the same call."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from graphconv.api.arrays import byte_range
from graphconv.errors import ProblemError
from graphconv.scheduler.run.memory.host_copy import HostArray
from graphconv.scheduler.run.memory.results import memory_of
from graphconv.scheduler.run.transfers import AnyArray

_MOST_WORK: Any = 100_000
_NOMINAL_ADDRESS = 1 << 16


class _Place(NamedTuple):
    space: int
    """0 for the host's addresses, or else the handle of a buffer."""
    low: int
    high: int
    rank: int
    """Inputs come before outs."""
    name: str
    address: int
    array: AnyArray


def check_no_overlap(outs: Mapping[str, AnyArray], inputs: Mapping[str, AnyArray]) -> None:
    named = [*inputs.items(), *outs.items()]
    places = [_place(rank, name, array) for rank, (name, array) in enumerate(named) if array.size]
    reaching: list[_Place] = []
    for place in sorted(places):
        reaching = [p for p in reaching if p.space == place.space and p.high > place.low]
        for other in reaching:
            first, second = (other, place) if other.rank < place.rank else (place, other)
            if second.rank >= len(inputs) and _share(first, second):
                culprit = first.name if first.rank < len(inputs) else f"out for {first.name}"
                raise ProblemError(
                    f"out for {second.name} overlaps {culprit} in memory; pass a separate array"
                )
        reaching.append(place)


def address_of(array: AnyArray) -> tuple[int, int]:
    """An address space (0 is the host's), and the first cell's address in it."""
    if not isinstance(array, Array):
        return 0, array.__array_interface__["data"][0]
    memory = memory_of(array)
    if not isinstance(memory, cl.MemoryObjectHolder):
        return 0, int(memory.svm_ptr + array.offset)
    buffer: Any = memory
    root = buffer.associated_memobject or buffer
    offset = int(array.offset) + buffer.offset
    if root.flags & cl.mem_flags.USE_HOST_PTR:
        return 0, root.get_host_array((1,), np.uint8).ctypes.data + offset
    return root.int_ptr, _NOMINAL_ADDRESS + offset


def _place(rank: int, name: str, array: AnyArray) -> _Place:
    space, address = address_of(array)
    low, high = (0, array.nbytes) if array.flags.c_contiguous else byte_range(array)
    return _Place(space, address + low, address + high, rank, name, address, array)


def _share(first: _Place, second: _Place) -> bool:
    try:
        return np.shares_memory(_cells(first), _cells(second), _MOST_WORK)
    except np.exceptions.TooHardError:
        return True


def _cells(place: _Place) -> HostArray:
    """An array with the same addresses, which is never read."""
    interface = {
        "version": 3,
        "shape": place.array.shape,
        "strides": place.array.strides,
        "typestr": f"|V{place.array.dtype.itemsize}",
        "data": (place.address, True),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
