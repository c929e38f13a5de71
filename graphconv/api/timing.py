"""Measures a plan's time on the device, apart from the host's cost of enqueueing it."""

from typing import Any

from graphconv.api.plans import Plan
from graphconv.scheduler.work import TimedWork

MOST_GATED_LAUNCHES = 1000
"""A driver's queue of commands that cannot start yet may be finite."""


async def time_plan(
    plan: Plan,
    /,
    *operands: Any,
    repeats: int = 10,
    out: Any = None,
    event_clock: bool | None = None,
    **named: Any,
) -> float:
    """Milliseconds for one of `repeats` runs of the whole graph, back to back on one queue.

    Copies are not counted, but a first launch is, so run the plan once beforehand. `event_clock`
    takes the device's own times, as is the default on a CPU. On a GPU that would slow each launch,
    so the host's clock is used, which adds one wake-up to the total.
    """
    if repeats < 1:
        raise ValueError(f"repeats is {repeats}; use at least 1")
    inputs, _, outs = await plan._accept(operands, named, out)
    if event_clock is None:
        event_clock = not plan._state.engine.info.is_gpu
    per_gate = max(MOST_GATED_LAUNCHES // max(len(plan._executable.launches), 1), 1)
    total_ms = 0.0
    for done in range(0, repeats, per_gate):
        work = TimedWork(plan._executable, min(per_gate, repeats - done))
        await (await plan._prepare_run(work, inputs, outs, profiled=event_clock)).result()
        total_ms += work.event_ms if event_clock else work.wall_ms
    return total_ms / repeats
