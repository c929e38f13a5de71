"""Takes a run from the caller's arrays to its results."""

from collections.abc import Coroutine
from typing import Any

from graphconv.api.arrays import check_numeric, native
from graphconv.api.operands import bind_operands
from graphconv.api.recording import Record, open_recorders, recorders
from graphconv.api.state import RuntimeState
from graphconv.scheduler.run import streams
from graphconv.scheduler.run.results import Operand
from graphconv.scheduler.run.run import Run
from graphconv.scheduler.run.transfers import AnyArray
from graphconv.scheduler.run.work import CopyWork


def complete(
    state: RuntimeState,
    run: Run,
    title: str,
    plan: object = None,
    *,
    needs_alignment: bool = False,
    is_observed: bool = True,
) -> Coroutine[Any, Any, Any]:
    """Gives the new results. Streams and profiles apply only if the run `is_observed`."""
    if is_observed and (blocks := streams.entered.get()):
        run.streams = [block for block in blocks if block.is_open]
    profiles = is_observed and recorders.get() and open_recorders()
    if not (run.unbound or profiles):
        return state.engine.dispatcher.execute(run)

    async def bind_and_record() -> Any:
        if await bind_operands(state, run, needs_alignment):
            run.streams = ()
        if not profiles:
            return await state.engine.dispatcher.execute(run)
        timings = run.profile()
        results = await state.engine.dispatcher.execute(run)
        for profile in profiles:
            if profile.is_open:
                profile.records.append(Record(title, plan, state.engine.device, timings))
        return results

    return bind_and_record()


async def copy(state: RuntimeState, array: AnyArray, *, to_device: bool) -> Any:
    """A C-contiguous copy of `array`, in the host's byte order."""
    check_numeric(array.dtype)
    engine, dtype = state.engine, native(array.dtype)
    source = Operand("source", array.shape, dtype)
    target = Operand("target", array.shape, dtype, is_output=True)
    engine.check_allocation(f"an array of shape {array.shape}", source.nbytes)
    run = Run(engine, CopyWork(source.nbytes), [source, target], [array, None], to_device)
    return (await complete(state, run, "to_device" if to_device else "to_host"))["target"]
