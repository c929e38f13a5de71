"""Hands pooled memory to the caller as a result, and takes it back once nothing refers to it."""

import math
import sys
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from graphconv.scheduler.device.process import is_forked
from graphconv.scheduler.plan.tasks import Tensor
from graphconv.scheduler.run.allocations import Block, Kind
from graphconv.scheduler.run.engine import Engine
from graphconv.scheduler.run.host_copy import HostArray, LastingMemory
from graphconv.scheduler.run.pool import Pool

LEAST_LOCKED_BYTES = 1 << 20
MOST_LOCKED_BYTES = 1 << 30
"""That callers may hold as results. The system can neither swap nor move locked memory."""

_locked_loans: dict[Block, Pool] = {}
"""A finalizer can change a dict without a lock."""


class _HostLoan(LastingMemory):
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
        if block.kind is Kind.LOCKED:
            _locked_loans[block] = pool

    def __del__(self) -> None:
        if not sys.is_finalizing() and not is_forked():
            _locked_loans.pop(self._block, None)
            self._pool.give_back(self._block)


class _DeviceLoan:
    """Lives as long as the result's buffer object, which all its views share.

    The caller may drop the array with kernels of its own still to run. Unless the driver shows
    those in the buffer's reference count, a fence follows them.
    """

    def __init__(
        self, engine: Engine, block: Block, queue: cl.CommandQueue, events: list[cl.Event]
    ) -> None:
        self._pool = engine.pool
        self._block = block
        self._events = events
        self._queue = None
        if not engine.driver.counts_buffer_uses:
            # The caller's own handle is void once its `with` block has ended.
            self._queue = cl.CommandQueue.from_int_ptr(queue.int_ptr)
        block.was_lent = True

    def __del__(self) -> None:
        if sys.is_finalizing() or is_forked():
            return
        try:
            if self._queue is not None:
                self._fence(self._queue)
        except cl.Error:
            return  # so the driver frees the block instead, when that is safe
        self._pool.give_back(self._block)

    def _fence(self, queue: cl.CommandQueue) -> None:
        pending = [event for event in self._events if event.command_execution_status > 0]
        self._block.fence = cl.enqueue_marker(queue, pending or None)
        self._block.fence_queue = queue
        queue.flush()


def is_worth_locking(size: int) -> bool:
    return LEAST_LOCKED_BYTES <= size <= MOST_LOCKED_BYTES


def locked_room() -> int:
    """The bytes of locked memory that may still be lent."""
    return MOST_LOCKED_BYTES - sum(block.size for block in _locked_loans.copy())


def unlock_loans(closed: Pool) -> None:
    """Results need only the memory, and their locks would keep the context alive."""
    for block, pool in _locked_loans.copy().items():
        if pool is closed:
            _locked_loans.pop(block, None)
            block.lock = None


def lend_to_host(pool: Pool, block: Block, tensor: Tensor) -> HostArray:
    loan = np.asarray(_HostLoan(pool, block, tensor.nbytes))
    return np.ndarray(tensor.shape, tensor.dtype, loan)


def lend_to_device(engine: Engine, block: Block, tensor: Tensor, queue: cl.CommandQueue) -> Array:
    events: list[cl.Event] = []
    handle: Any = cl.Buffer.from_int_ptr(block.buffer.int_ptr)
    handle.graphconv_loan = _DeviceLoan(engine, block, queue, events)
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
