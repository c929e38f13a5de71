"""Takes a run from the caller's arrays to its results."""

from collections.abc import Sequence
from typing import Any

from graphconv.api.arrays import check_numeric, common_context, native
from graphconv.api.operands import bind_operands
from graphconv.api.recording import Record, open_recorders, recorders
from graphconv.api.state import RuntimeState
from graphconv.scheduler.run import streams
from graphconv.scheduler.run.memory.results import Operand
from graphconv.scheduler.run.run import Run
from graphconv.scheduler.run.transfers import AnyArray
from graphconv.scheduler.run.work import CopyWork


async def complete(
    state: RuntimeState,
    run: Run,
    operands: Sequence[Operand],
    arrays: Sequence[Any],
    *,
    on_device: bool | None = None,
    record_as: tuple[str, object] | None,
) -> Any:
    """The new results. Streams and profiles apply only to a run with a title and plan to record."""
    unbound = run.take(operands, arrays, on_device)
    if unbound and len({array.context for array in run.arrays}) > 1:
        common_context((o.name, array) for o, array in zip(operands, arrays, strict=True))
    uses_host = bool(unbound) and await bind_operands(state, run, unbound)
    if record_as is None:
        return await state.engine.dispatcher.execute(run)
    if not uses_host and (blocks := streams.entered.get()):
        run.streams = tuple(block for block in blocks if block.is_open)
    profiles = recorders.get() and open_recorders()
    timings = run.profile() if profiles else []
    results = await state.engine.dispatcher.execute(run)
    for profile in profiles:
        if profile.is_open:
            profile.records.append(Record(*record_as, state.engine.device, timings))
    return results


async def copy(state: RuntimeState, array: AnyArray, *, to_device: bool) -> Any:
    """A C-contiguous copy of `array`, in the host's byte order."""
    check_numeric(array.dtype)
    engine, dtype = state.engine, native(array.dtype)
    source = Operand("source", array.shape, dtype)
    target = Operand("target", array.shape, dtype, is_output=True)
    engine.check_allocation(f"an array of shape {array.shape}", source.nbytes)
    run, title = Run(engine, CopyWork(source.nbytes)), "to_device" if to_device else "to_host"
    run.sole_result = target.name
    return await complete(
        state, run, [source, target], [array, None], on_device=to_device, record_as=(title, None)
    )
