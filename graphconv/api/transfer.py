"""Copies an array to the device, or from it."""

from typing import Any

from graphconv.api.arrays import native
from graphconv.api.operands import input_port, output_port
from graphconv.api.profiling import Record, active_profiles, add_record
from graphconv.api.state import RuntimeState
from graphconv.errors import ProblemError
from graphconv.scheduler.plan.tasks import Role, Tensor
from graphconv.scheduler.run.run import Run
from graphconv.scheduler.run.transfers import AnyArray
from graphconv.scheduler.run.work import CopyWork


async def transfer(state: RuntimeState, array: AnyArray, *, to_device: bool) -> Any:
    """A C-contiguous copy of `array`, in the host's byte order."""
    if array.dtype.hasobject or array.dtype.kind in "SUT":
        raise ProblemError(f"array is of type {array.dtype}; only numbers can go to a device")
    engine, dtype = state.engine, native(array.dtype)
    source = Tensor("source", array.shape, dtype, Role.INPUT)
    target = Tensor("target", array.shape, dtype, Role.OUTPUT)
    engine.check_allocation(f"an array of shape {array.shape}", source.nbytes)
    inputs = [await input_port(state, source, array, borrow=True)]
    outputs = [await output_port(state, target, None, engine.array_queue if to_device else None)]
    profiles = active_profiles()
    run = Run(engine, CopyWork(source.nbytes), inputs, outputs, profiled=bool(profiles))
    results, timings = await run.result()
    title = "to_device" if to_device else "to_host"
    add_record(profiles, Record(title, None, engine.device, timings))
    return results[0]
