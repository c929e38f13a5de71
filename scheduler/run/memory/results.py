"""Lends pooled memory to the caller as a result."""

import math
import weakref
from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from graphconv.scheduler.plan.tasks import DType
from graphconv.scheduler.run.memory.allocations import Allocation, Kind, Lease
from graphconv.scheduler.run.memory.host_copy import HostArray, LastingMemory
from graphconv.scheduler.run.work import load_of_bytes

_BUFFER: Any = cl.Buffer
_SIZE = cl.mem_info.SIZE
_another_handle = cl.Buffer.from_int_ptr


class Operand:
    """An input or an output of a plan, with what every call would otherwise work out."""

    def __init__(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: DType,
        *,
        is_output: bool = False,
        is_used: bool = True,
        takes_any_buffer: bool = True,
    ) -> None:
        self.name, self.shape, self.dtype = name, shape, dtype
        self.is_output = is_output
        self.takes_any_buffer = takes_any_buffer
        """False if one that wraps host memory must first be checked for alignment."""
        self.nbytes = math.prod(shape) * dtype.itemsize if is_used else 0
        """0 if no kernel has anything to read or write."""
        self.strides = tuple(dtype.itemsize * math.prod(shape[n + 1 :]) for n in range(len(shape)))
        self.need = (Kind.DEVICE, self.nbytes)
        self.load = load_of_bytes(self.nbytes)
        self.attributes: dict[str, Any] | None = None
        """Those of a device array like this. Copying them is ten times as fast as making one."""

    def buffer_of(self, array: Any) -> cl.Buffer | None:
        """That of an array of this shape and type, if kernels can plainly take it as it is."""
        kind = type(array)
        if (kind is WatchedArray or kind is Array) and self.takes_any_buffer and not array.offset:
            buffer = array.__dict__["base_data"]
            if type(buffer) is _BUFFER and array.strides == self.strides:
                try:
                    return buffer if buffer.get_info(_SIZE) >= self.nbytes else None
                except cl.Error:
                    pass  # it has been released, which the full check explains
        return None


def _unseen(method: Callable[..., Any]) -> Callable[..., Any]:
    """For a method of `Array` that leaves no command behind, and so need not count as a use."""

    @wraps(method)
    def on_plain_twin(self: "WatchedArray", *args: Any, **kwargs: Any) -> Any:
        twin = object.__new__(Array)
        twin.__dict__ = vars(self).copy()
        made = method(twin, *args, **kwargs)
        if isinstance(made, Array):
            made.__class__ = WatchedArray
            vars(made)["_allocation"] = self._allocation
        return made

    return on_plain_twin


class WatchedArray(Array):
    """A result on a driver that cannot say whether a command still has to use a buffer.

    Once other code has seen the buffer, any queue may hold such a command. So the buffer leaves
    the pool, and the driver frees it when that is safe.
    """

    _allocation: Allocation | None = None

    @property
    def base_data(self) -> Any:
        return take_over(self)

    @base_data.setter
    def base_data(self, buffer: Any) -> None:
        if self._allocation is not None:
            take_over(self)
        vars(self)["base_data"] = buffer

    get = _unseen(Array.get)
    reshape = _unseen(Array.reshape)
    transpose = _unseen(Array.transpose)
    with_queue = _unseen(Array.with_queue)


def take_over(array: Array) -> Any:
    """The buffer of `array`. If that is a result, it never returns to the pool."""
    if (allocation := vars(array).get("_allocation")) is not None:
        allocation.is_reusable = False
    return vars(array)["base_data"]


def memory_of(array: Array) -> Any:
    """`array.base_data`, for a use that a run accounts for."""
    return vars(array)["base_data"] if type(array) is WatchedArray else array.base_data


def lend_to_device(
    operand: Operand,
    allocation: Allocation,
    queue: cl.CommandQueue,
    events: list[cl.Event],
    kind: type[Array],
) -> Array:
    if operand.attributes is None:
        like = Array(queue.context, operand.shape, operand.dtype, data=())
        operand.attributes = {**vars(like), "_allocation": None}
    array = object.__new__(kind)
    array.__dict__ = attributes = operand.attributes.copy()
    attributes["base_data"] = _another_handle(allocation.buffer.int_ptr)
    attributes["queue"], attributes["events"] = queue, events
    attributes["_allocation"], allocation.has_device_loan = allocation, True
    return array


def hand_on(lease: Lease, arrays: list[Array]) -> list[Array]:
    """For a run that is enqueued whole, with no copies. Returns the arrays that it must hold.

    The lease takes the place of a reference to this queue's own results, so that one which the
    caller drops is free for the next run on this queue, and for any other once the lease is over.
    Each runtime has its own `Queue`s, so another's result is never among those.
    """
    held = []
    for array in arrays:
        if (
            (allocation := array.__dict__.get("_allocation"))
            and allocation.lease.queue is lease.queue
            and allocation.is_reusable
        ):
            allocation.lease = lease
        else:
            held.append(array)
    lease.hands_on = True
    return held


def lend_to_host(operand: Operand, allocation: Allocation) -> HostArray:
    memory = LastingMemory(allocation.host, allocation.address, operand.nbytes)
    allocation.host_loan = weakref.ref(memory)
    return np.ndarray(operand.shape, operand.dtype, np.asarray(memory))
