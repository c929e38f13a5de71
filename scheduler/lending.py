"""Hands pooled memory to the caller as a result, and takes it back once nothing refers to it."""

import math
import sys
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from graphconv.scheduler.blocks import Block
from graphconv.scheduler.host_copy import HostArray
from graphconv.scheduler.pool import Pool
from graphconv.scheduler.process import is_forked
from graphconv.scheduler.tasks import Tensor


class _HostLoan:
    """The base of a result and of all its views."""

    def __init__(self, pool: Pool, block: Block, size: int) -> None:
        self._pool = pool
        self._block = block
        self.__array_interface__ = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (block.address, False),
        }

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self._pool.give_back(self._block)


class _DeviceLoan:
    """Lives as long as the result's buffer object, which all its views share."""

    def __init__(
        self, pool: Pool, block: Block, queue: cl.CommandQueue, events: list[cl.Event]
    ) -> None:
        self._pool = pool
        self._block = block
        self._queue = queue
        self._events = events

    def __del__(self) -> None:
        if sys.is_finalizing() or is_forked():
            return
        try:
            # The caller may have dropped the array with kernels of its own still to run.
            pending = [event for event in self._events if event.command_execution_status > 0]
            self._block.fence = cl.enqueue_marker(self._queue, pending or None)
            self._block.fence_queue = self._queue
            self._queue.flush()
        except cl.Error:
            return  # so the driver frees the block instead, when that is safe
        self._pool.give_back(self._block)


def lend_to_host(pool: Pool, block: Block, tensor: Tensor) -> HostArray:
    loan = np.asarray(_HostLoan(pool, block, tensor.nbytes))
    return np.ndarray(tensor.shape, tensor.dtype, loan)


def lend_to_device(pool: Pool, block: Block, tensor: Tensor, queue: cl.CommandQueue) -> Array:
    events: list[cl.Event] = []
    handle: Any = cl.Buffer.from_int_ptr(block.buffer.int_ptr)
    handle.graphconv_loan = _DeviceLoan(pool, block, queue, events)
    shape, itemsize = tensor.shape, tensor.dtype.itemsize
    strides = tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    # The checks of the ordinary constructor would cost a fifth of a small call.
    return Array(
        None,
        shape,
        tensor.dtype,
        data=handle,
        strides=strides,
        events=events,
        _fast=True,
        _size=tensor.size,
        _context=queue.context,
        _queue=queue,
    )
