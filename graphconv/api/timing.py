"""Measures a plan's time on the device, apart from the host's cost of enqueueing it."""

from typing import Any

import numpy as np

from graphconv.api.plans import Arrays, Plan
from graphconv.api.state import RuntimeState
from graphconv.kernels.common.source import program
from graphconv.scheduler.plan.tasks import Node, TaskGraph
from graphconv.scheduler.run.executable import Executable
from graphconv.scheduler.run.work import TimedWork
from graphconv.scheduler.threads.waiting import wait

MOST_QUEUED_LAUNCHES = 500
"""A driver's queue of commands that have not started may be finite."""
_STEPS_PER_LAUNCH = 1500
_LEAST_STEPS = 100_000
"""A step of the delay kernel takes about 10 ns on a GPU."""
_LONGER_DELAYS = (1, 4, 16)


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
    takes the device's own times, as is the default on a CPU. On a GPU a profiling queue slows the
    launches, so the host's clock is used.
    """
    if repeats < 1:
        raise ValueError(f"repeats is {repeats}; use at least 1")
    inputs, _, outs = await plan._accept(operands, named, out)
    if event_clock is None:
        event_clock = not plan._state.engine.info.is_gpu
    at_once = max(MOST_QUEUED_LAUNCHES // max(len(plan._executable.launches), 1), 1)
    total_ms = 0.0
    for done in range(0, repeats, at_once):
        total_ms += await _measure(plan, inputs, outs, min(at_once, repeats - done), event_clock)
    return total_ms / repeats


async def _measure(plan: Plan, inputs: Arrays, outs: Arrays, count: int, by_events: bool) -> float:
    async def attempt(delay: Executable | None, profiled: bool) -> TimedWork:
        work = TimedWork(plan._executable, count, delay)
        await (await plan._prepare_run(work, inputs, outs, profiled=profiled)).result()
        return work

    state, launches = plan._state, count * len(plan._executable.launches)
    if by_events and not (state.engine.info.is_gpu or state.engine.driver.costly_events):
        return (await attempt(None, profiled=True)).elapsed_ms  # the host keeps up with a CPU
    for factor in _LONGER_DELAYS:
        delay = await _delay(state, factor * (_LEAST_STEPS + _STEPS_PER_LAUNCH * launches))
        work = await attempt(delay, profiled=by_events)
        if work.was_ahead:
            return work.elapsed_ms
    # The host read its clock too late every time, but the device's is right whatever happens.
    return (work if by_events else await attempt(delay, profiled=True)).elapsed_ms


async def _delay(state: RuntimeState, least_steps: int) -> Executable:
    steps = 1 << least_steps.bit_length()

    def build() -> Executable:
        tasks, arguments = TaskGraph(), (None, np.uint32(1), np.uint32(steps))
        tasks.add(Node("delay", "delay", program("check/delay.cl"), "delay", arguments, (1,), (1,)))
        return state.engine.compile(tasks)

    delay: Executable = await wait(state.plans.get(("delay", steps), build))
    return delay
