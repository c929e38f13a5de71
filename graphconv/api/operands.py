"""Chooses how each array that kernels cannot use as it is meets the device."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from graphconv.api.arrays import as_array, byte_range
from graphconv.api.overlap import address_of
from graphconv.api.state import RuntimeState
from graphconv.errors import ProblemError
from graphconv.kernels.common.strided import MAX_DIMENSIONS, Strided, dense_strides
from graphconv.kernels.common.target import Target
from graphconv.kernels.move.copy import emit_copy
from graphconv.scheduler.plan.tasks import Role, TaskGraph, Tensor
from graphconv.scheduler.run.binding import Binding
from graphconv.scheduler.run.engine import Engine
from graphconv.scheduler.run.memory.allocations import PinnedMemory
from graphconv.scheduler.run.memory.host_copy import HostArray, is_revocable, owner_of
from graphconv.scheduler.run.memory.results import Operand, memory_of
from graphconv.scheduler.run.run import Run
from graphconv.scheduler.run.transfers import (
    SMALL_COPY_BYTES,
    BorrowedInput,
    DeviceView,
    EarlyOutput,
    HostOutput,
    LateArray,
    LateInput,
    PinnedInput,
    PinnedOutput,
    StagedInput,
)
from graphconv.scheduler.threads.waiting import is_blocking, wait

_RAW_TYPES = {4: np.int32, 2: np.float16, 1: np.int8}
"""By size. A copy between equal types moves the bits without looking at them."""
_WIDEST_VECTOR_BYTES = 128


async def bind_operands(state: RuntimeState, run: Run, unbound: list[tuple[Operand, Any]]) -> bool:
    """Deal with what `run.take` has left. Returns whether any of that is on the host."""
    is_shared, uses_host = state.engine.driver.shares_host_memory, False
    for operand, array in unbound:
        if isinstance(array, Array):
            await _bind_device_array(state, run, operand, array)
        elif array is None and run.is_on_device:
            run.results[operand.name] = run.engine.array_type(
                run.home, operand.shape, operand.dtype
            )
        else:
            uses_host = True
            if not operand.nbytes:
                if array is None:
                    run.results[operand.name] = np.empty(operand.shape, operand.dtype)
            elif isinstance(array, LateArray):
                run.add(LateInput(operand, array))
            elif not is_shared and array is not None and _needs_no_staging(array, state.engine):
                _bind_pinned(run, operand, array)
            elif operand.is_output:
                run.add(HostOutput(operand, array, is_shared, state.engine.info.has_unified_memory))
            else:
                _bind_host_input(run, operand, array, is_shared)
    return uses_host


def _bind_pinned(run: Run, operand: Operand, array: HostArray) -> None:
    if not operand.is_output:
        run.add(PinnedInput(operand, array))
    # Such a download cannot be called off, so an interrupted call waits for the kernels.
    elif is_blocking() and run.work.overlaps_copies and run.home is run.engine.queues.for_arrays:
        run.add(EarlyOutput(operand, array))
        run.holds_host_arrays = True
    else:
        run.add(PinnedOutput(operand, array))


def _bind_host_input(run: Run, operand: Operand, array: HostArray, is_shared: bool) -> None:
    flags, revocable = array.flags, is_revocable(array)
    if (
        is_shared
        and flags.c_contiguous
        and flags.aligned
        and array.dtype.isnative
        and (operand.takes_any_buffer or _is_aligned(array))
        # Cancelling an awaited call must not wait for kernels, nor any call for a caller's queue.
        and (not revocable or (is_blocking() and not run.arrays))
    ):
        run.add(BorrowedInput(operand, array))
        run.holds_host_arrays |= revocable
    else:
        run.add(StagedInput(operand, array, is_shared))
        run.reads_revocable |= revocable


def _is_aligned(array: HostArray | Array) -> bool:
    return not address_of(array)[1] % _WIDEST_VECTOR_BYTES


def _needs_no_staging(array: HostArray, engine: Engine) -> bool:
    """Pinned memory needs none, nor does any where the device's own lies in the host's."""
    if array.nbytes <= SMALL_COPY_BYTES or not (array.flags.c_contiguous and array.dtype.isnative):
        return False
    owner = owner_of(array)
    is_pinned = isinstance(owner, PinnedMemory) and owner.context == engine.context
    return is_pinned or engine.info.has_unified_memory


async def _bind_device_array(state: RuntimeState, run: Run, operand: Operand, array: Array) -> None:
    as_array(operand.name, array)
    state.check_context(array.context)
    if not operand.nbytes:
        return
    memory = memory_of(array)
    # Kernels count on the alignment of a buffer's start, which a shared pointer need not have.
    if isinstance(memory, cl.MemoryObjectHolder) and array.flags.c_contiguous:
        if array.offset or not (operand.takes_any_buffer or _is_aligned(array)):
            run.add(DeviceView(operand, array, None))
        else:
            run.buffers[operand.name] = memory
        return
    is_output = operand.is_output
    key = ("mover", array.shape, array.strides, array.offset, array.dtype.itemsize, is_output)
    view = _cell_view(operand.name, array)
    mover = await wait(state.plans.get(key, lambda: _mover(state, *view, is_output)))
    run.add(DeviceView(operand, array, mover))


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


def _mover(state: RuntimeState, shape: tuple[int, ...], view: Strided, is_output: bool) -> Binding:
    """A copy between `view` and a dense tensor of `shape`."""
    tasks, dtype = TaskGraph(), view.tensor.dtype
    own_kernels = Target(state.engine.info)  # a forced back end's may count on alignment
    ends = [("source", Role.INPUT), ("target", Role.OUTPUT)]
    (view_name, view_role), (dense_name, dense_role) = ends[::-1] if is_output else ends
    view = replace(view, tensor=tasks.tensor(view_name, view.tensor.shape, dtype, view_role))
    dense = Strided(tasks.tensor(dense_name, shape, dtype, dense_role), dense_strides(shape))
    if is_output:
        backwards = [stride < 0 for stride in view.strides]
        source, target = _reversed(dense, shape, backwards), _reversed(view, shape, backwards)
        emit_copy(tasks, "scatter", shape, source, target, own_kernels)
    else:
        emit_copy(tasks, "gather", shape, view, dense, own_kernels)
    return Binding(state.engine.compile(tasks), "download" if is_output else "upload")


def _reversed(view: Strided, shape: tuple[int, ...], backwards: list[bool]) -> Strided:
    """The same cells, walked the other way along the axes marked in `backwards`."""
    axes = list(zip(shape, view.strides, backwards, strict=True))
    offset = view.offset + sum((size - 1) * stride for size, stride, flip in axes if flip)
    return Strided(
        view.tensor, tuple(-stride if flip else stride for _, stride, flip in axes), offset
    )
