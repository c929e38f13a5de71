"""Convolves host arrays above the device's largest allocation, in slices of the batch."""

import math
import mmap
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from graphconv.api.arrays import byte_range
from graphconv.api.planning import bias_gradient_plan, problem_plan
from graphconv.api.plans import Arrays, Signature
from graphconv.api.state import RuntimeState
from graphconv.errors import DeviceError
from graphconv.kernels.common.divisor import ceil_div
from graphconv.kernels.common.dtypes import accumulator
from graphconv.problem.options import Shape
from graphconv.problem.problem import Problem
from graphconv.scheduler.device.host import check_memory
from graphconv.scheduler.plan.tasks import DType
from graphconv.scheduler.run.memory.host_copy import HostArray, owner_of
from graphconv.scheduler.threads.waiting import wait, wait_uninterrupted

_BATCHED = ("x", "y", "dx", "dy")
_SLICES_IN_LIMIT = 8
"""A slice is staged more than once, in and out, and has a workspace."""


def needs_slices(state: RuntimeState, problem: Problem, arrays: Arrays) -> bool:
    """Whether a tensor is too large, every array is on the host, and a batch of one would fit."""
    largest = state.engine.info.max_allocation_bytes
    tensors = (*problem.operands.values(), problem.result[1:])
    if all(math.prod(shape) * dtype.itemsize <= largest for shape, dtype in tensors):
        return False
    if problem.input_shape[0] < 2 or not all(isinstance(a, np.ndarray) for a in arrays.values()):
        return False
    # A broadcast view can have a size that no machine would get through.
    if any(a.nbytes > max(largest, _span(a)) for a in arrays.values()):
        return False
    return _image_bytes(problem) <= largest


def check_results_fit(state: RuntimeState, results: Signature, outs: Arrays) -> None:
    """Refuse a call whose results alone exceed `memory_limit`, before anything is compiled."""
    engine = state.engine
    sizes = [
        math.prod(shape) * dtype.itemsize
        for name, (shape, dtype) in results.items()
        if isinstance(outs.get(name), np.ndarray | None)  # a device `out` may be written in place
    ]
    # Above the largest allocation a higher limit would not help, and planning says so.
    if sum(sizes) > engine.pool.limit and max(sizes) <= engine.info.max_allocation_bytes:
        raise DeviceError(
            f"this call needs {sum(sizes):,} bytes for its result alone, but memory_limit is "
            f"{engine.pool.limit:,}: raise memory_limit, or pass a smaller batch"
        )


async def convolve_in_slices(
    state: RuntimeState,
    problem: Problem,
    inputs: Mapping[str, Any],
    out: Any,
    selection: dict[str, Any],
) -> HostArray:
    name, shape, dtype = problem.result
    engine, batch = state.engine, problem.input_shape[0]
    room = min(engine.info.max_allocation_bytes, engine.pool.limit // _SLICES_IN_LIMIT)
    step = ceil_div(batch, ceil_div(batch, max(room // _image_bytes(problem), 1)))
    starts = range(0, batch, step)
    sums = name not in _BATCHED
    # The slices of a weight gradient stay in the accumulator's type, so that it is rounded once.
    working = accumulator(dtype) if sums else problem.dtype
    # `out` is written last and whole, since the call may be cancelled between two slices.
    parts = _empty((len(starts), *shape), working) if sums else _empty(shape, dtype, like=out)

    for index, start in enumerate(starts):
        rows = slice(start, min(start + step, batch))
        sliced = {key: array[rows] if key in _BATCHED else array for key, array in inputs.items()}
        if working != problem.dtype:
            for key, array in sliced.items():
                sliced[key] = _empty(array.shape, working)
                await _copy(state, sliced[key], array)
        input_shape = (rows.stop - start, *problem.input_shape[1:])
        part = replace(problem, input_shape=input_shape, dtype=working)
        check_results_fit(state, {name: part.result[1:]}, {})
        plan = await problem_plan(state, part, selection)
        await plan._run(list(sliced.values()), {name: parts[index if sums else rows]})
    if sums:
        stacked = parts.reshape(len(starts), -1, 1)
        plan = await bias_gradient_plan(state, stacked.shape, working, "NCHW")
        with np.errstate(over="ignore"):
            parts = (await plan._run([stacked]))["db"].reshape(shape).astype(dtype)
    if out is not None:
        await _copy(state, out, parts)
    return parts


async def _copy(state: RuntimeState, target: HostArray, source: HostArray) -> None:
    """It ends before a cancelled call raises."""
    copied = state.planner.submit(np.copyto, target, source)
    try:
        await wait(copied)
    finally:
        await wait_uninterrupted(copied)


def _span(array: Any) -> int:
    low, high = byte_range(array)
    return high - low


def _image_bytes(problem: Problem) -> int:
    cells = max(math.prod(problem.input_shape[1:]), math.prod(problem.output_shape[1:]))
    return cells * accumulator(problem.dtype).itemsize


def _empty(shape: Shape, dtype: DType, like: HostArray | None = None) -> HostArray:
    """In a temporary file if `like` is mapped, since that may be larger than the memory."""
    try:
        if like is None or not isinstance(owner_of(like), mmap.mmap):
            check_memory(math.prod(shape) * dtype.itemsize)
            return np.empty(shape, dtype)
        with tempfile.TemporaryFile() as file:
            return np.memmap(file, dtype, shape=shape)
    except (MemoryError, OSError) as error:
        raise DeviceError(f"no memory for the result ({error}): pass a smaller batch") from error
