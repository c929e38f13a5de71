"""Chooses the port through which each of the caller's arrays meets the device."""

from dataclasses import replace

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from graphconv.api.arrays import byte_range
from graphconv.api.state import RuntimeState
from graphconv.errors import ProblemError
from graphconv.kernels.common.strided import MAX_DIMENSIONS, Strided, dense_strides
from graphconv.kernels.move.copy import emit_copy
from graphconv.scheduler.plan.tasks import Role, TaskGraph, Tensor
from graphconv.scheduler.run.executable import Executable
from graphconv.scheduler.run.host_copy import is_revocable
from graphconv.scheduler.run.transfers import (
    AnyArray,
    BorrowedInput,
    DeviceOperand,
    DeviceResult,
    HostOutput,
    Port,
    RevocableInput,
    StagedInput,
    StridedOperand,
)
from graphconv.scheduler.threads.waiting import is_blocking, wait

_RAW_TYPES = {4: np.int32, 2: np.float16, 1: np.int8}
"""By size. A copy between equal types moves the bits without looking at them."""


async def input_port(state: RuntimeState, tensor: Tensor, array: AnyArray, borrow: bool) -> Port:
    """With `borrow`, a device that shares the host's memory may read `array` in place."""
    if not array.size:
        return Port(tensor)
    if isinstance(array, Array):
        return await _device_port(state, tensor, array, is_output=False)
    if borrow and state.engine.driver.shares_host_memory:
        flags = array.flags
        if flags.c_contiguous and array.dtype.isnative and flags.aligned:
            if not is_revocable(array):
                return BorrowedInput(tensor, array)
            # An awaited call copies instead, since cancelling it must not wait for kernels.
            if is_blocking():
                return RevocableInput(tensor, array)
    return StagedInput(state.engine, tensor, array)


async def output_port(
    state: RuntimeState, tensor: Tensor, out: AnyArray | None, queue: cl.CommandQueue | None
) -> Port:
    """Without `out`, the result is a device array on `queue`, or else a host array."""
    if 0 in tensor.shape:
        if out is None and queue is not None:
            out = Array(queue, tensor.shape, tensor.dtype)
        return Port(tensor, np.empty(tensor.shape, tensor.dtype) if out is None else out)
    if isinstance(out, Array):
        return await _device_port(state, tensor, out, is_output=True)
    if out is None and queue is not None:
        return DeviceResult(tensor, queue)
    return HostOutput(state.engine, tensor, out)


async def _device_port(state: RuntimeState, tensor: Tensor, array: Array, is_output: bool) -> Port:
    # Kernels count on the alignment of a buffer's start, which a shared pointer need not have.
    is_buffer = isinstance(array.base_data, cl.MemoryObjectHolder)
    if is_buffer and not array.offset and array.flags.c_contiguous:
        return DeviceOperand(tensor, array)
    key = ("mover", array.shape, array.strides, array.offset, array.dtype.itemsize, is_output)
    view = _cell_view(tensor.name, array)
    mover = await wait(state.plans.get(key, lambda: _mover(state, *view, is_output)))
    return StridedOperand(tensor, array, mover, is_output)


def _cell_view(name: str, array: Array) -> tuple[tuple[int, ...], Strided]:
    """The array in the widest cells that its offset and strides allow, as a view of its buffer."""
    itemsize, offset = array.dtype.itemsize, int(array.offset)
    axes = [(int(n), int(s)) for n, s in zip(array.shape, array.strides, strict=True) if n > 1]
    steps = (itemsize, offset, *(stride for _, stride in axes))
    cell = next(size for size in _RAW_TYPES if not any(step % size for step in steps))
    if cell < itemsize or not axes:
        axes.append((itemsize // cell, cell))
    if len(axes) >= MAX_DIMENSIONS:
        raise ProblemError(
            f"{name} is a strided device array with {len(axes)} axes, above the limit of "
            f"{MAX_DIMENSIONS - 1}; pass a contiguous one"
        )
    cells = (offset + byte_range(array)[1]) // cell
    whole = Tensor("buffer", (cells,), np.dtype(_RAW_TYPES[cell]), Role.INPUT)
    shape, strides = zip(*axes, strict=True)
    return shape, Strided(whole, tuple(stride // cell for stride in strides), offset // cell)


def _mover(
    state: RuntimeState, shape: tuple[int, ...], view: Strided, is_output: bool
) -> Executable:
    """A copy between `view` and a dense tensor of `shape`."""
    tasks, dtype = TaskGraph(), view.tensor.dtype
    ends = [("source", Role.INPUT), ("target", Role.OUTPUT)]
    (view_name, view_role), (dense_name, dense_role) = ends[::-1] if is_output else ends
    view = replace(view, tensor=tasks.tensor(view_name, view.tensor.shape, dtype, view_role))
    dense = Strided(tasks.tensor(dense_name, shape, dtype, dense_role), dense_strides(shape))
    if is_output:
        backwards = [stride < 0 for stride in view.strides]
        source, target = _reversed(dense, shape, backwards), _reversed(view, shape, backwards)
        emit_copy(tasks, "scatter", shape, source, target, state.target)
    else:
        emit_copy(tasks, "gather", shape, view, dense, state.target)
    return state.engine.compile(tasks)


def _reversed(view: Strided, shape: tuple[int, ...], backwards: list[bool]) -> Strided:
    """The same cells, walked the other way along the axes marked in `backwards`."""
    axes = list(zip(shape, view.strides, backwards, strict=True))
    offset = view.offset + sum((size - 1) * stride for size, stride, flip in axes if flip)
    return Strided(
        view.tensor, tuple(-stride if flip else stride for _, stride, flip in axes), offset
    )
