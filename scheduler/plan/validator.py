"""Proves a schedule free of races, from its steps and offsets alone.

It shares no code with the planner and ignores the planner's edges: what is ordered comes from
vector clocks over the queues and waits, as the device would see them.
"""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from graphconv.scheduler.plan.tasks import Access, Role

if TYPE_CHECKING:
    from graphconv.scheduler.plan.schedule import Schedule

_Uses = dict[str, list[tuple[int, Access]]]
"""For each tensor, the steps that use it and how, in program order."""


def find_fault(schedule: Schedule, *, alignment: int, concurrent_writes: bool) -> str | None:
    """Describe one way in which a run could differ from running the nodes in order, if any."""
    if fault := _malformed_step(schedule):
        return fault
    position = {step.node.name: index for index, step in enumerate(schedule.steps)}
    uses: _Uses = defaultdict(list)
    for name, node in schedule.tasks.nodes.items():
        for access in node.accesses:
            uses[access.tensor.name].append((position[name], access))
    clocks = _clocks(schedule)
    return (
        _misplaced_buffer(schedule, uses, alignment)
        or _tensor_race(schedule, uses, clocks, concurrent_writes)
        or _workspace_race(schedule, uses, clocks)
    )


def _malformed_step(schedule: Schedule) -> str | None:
    nodes, steps = schedule.tasks.nodes, schedule.steps
    if len(steps) != len(nodes) or {step.node.name: step.node for step in steps} != nodes:
        return "the steps are not the graph's nodes, once each"
    for index, step in enumerate(steps):
        if not 0 <= step.queue < schedule.queue_count:
            return f"{step.node.name!r} is on queue {step.queue}, which does not exist"
        if not all(0 <= wait < index for wait in step.waits):
            return f"{step.node.name!r} waits for a step that is not enqueued before it"
    return None


def _misplaced_buffer(schedule: Schedule, uses: _Uses, alignment: int) -> str | None:
    temporaries = {name for name in uses if schedule.tasks.tensors[name].role is Role.TEMPORARY}
    if strays := temporaries ^ schedule.buffers.keys():
        return f"{min(strays)!r} must have a buffer exactly if it is a temporary in use"
    for name, buffer in schedule.buffers.items():
        if buffer.size < schedule.tasks.tensors[name].nbytes:
            return f"the buffer of {name!r} is smaller than the tensor"
        if buffer.offset % alignment:
            return f"the buffer of {name!r} is not aligned to {alignment} bytes"
        if buffer.offset < 0 or buffer.offset + buffer.size > schedule.workspace_bytes:
            return f"the buffer of {name!r} lies outside the workspace"
    return None


def _clocks(schedule: Schedule) -> list[list[int]]:
    """For each step and queue, the last step there that has ended when this one starts, or -1."""
    at_start: list[list[int]] = []
    at_end: list[list[int]] = []
    tails = [[-1] * schedule.queue_count] * schedule.queue_count
    for index, step in enumerate(schedule.steps):
        clock = tails[step.queue]
        for wait in step.waits:
            clock = list(map(max, clock, at_end[wait]))
        at_start.append(clock)
        at_end.append([*clock[: step.queue], index, *clock[step.queue + 1 :]])
        tails[step.queue] = at_end[-1]
    return at_start


def _disjoint(accesses: list[Access]) -> NDArray[np.bool_]:
    parts = [dict(access.part) for access in accesses]
    disjoint = np.zeros((len(parts), len(parts)), bool)
    for partition in {partition for part in parts for partition in part}:
        named = np.array([partition in part for part in parts])
        indices = np.array([part.get(partition, 0) for part in parts])
        disjoint |= named[:, None] & named & (indices[:, None] != indices)
    return disjoint


def _tensor_race(
    schedule: Schedule, uses: _Uses, clocks: list[list[int]], concurrent_writes: bool
) -> str | None:
    clock_table = np.array(clocks)
    queues = np.array([step.queue for step in schedule.steps])
    for name, used in uses.items():
        accesses = [access for _, access in used]
        if len(used) == 1 or not any(access.writes for access in accesses):
            continue
        steps = np.array([step for step, _ in used])
        writes = np.array([access.writes for access in accesses])
        # Row: an access. Column: one that is earlier in the program, and must have ended.
        follows = clock_table[steps][:, queues[steps]] >= steps
        clash = (writes[:, None] | writes) & (steps[:, None] != steps) & ~follows
        clash &= np.tri(len(used), dtype=bool)
        if not clash.any():
            continue
        # Disjoint parts may go in either order, and at once where the driver allows that.
        clash &= ~(_disjoint(accesses) & (follows.T | concurrent_writes))
        if clash.any():
            later, earlier = (schedule.steps[steps[i]].node.name for i in np.argwhere(clash)[0])
            return f"{later!r} may use {name!r} before {earlier!r} has finished with it"
    return None


def _workspace_race(schedule: Schedule, uses: _Uses, clocks: list[list[int]]) -> str | None:
    names = list(schedule.buffers)
    if len(names) < 2:
        return None
    integer: Any = np.int64 if schedule.workspace_bytes < 2**63 else object
    starts = np.array([buffer.offset for buffer in schedule.buffers.values()], integer)
    ends = starts + np.array([buffer.size for buffer in schedule.buffers.values()], integer)
    begun = starts[:, None] < ends
    overlap = begun & begun.T
    np.fill_diagonal(overlap, False)
    if not overlap.any():
        return None

    last_use = np.full((len(names), schedule.queue_count), -1)
    ended_before = np.empty_like(last_use)
    for row, name in enumerate(names):
        steps = sorted(step for step, _ in uses[name])
        for step in steps:
            last_use[row, schedule.steps[step].queue] = step
        ended_before[row] = [
            min(column) for column in zip(*(clocks[s] for s in steps), strict=True)
        ]
    precedes = np.ones_like(overlap)
    for queue in range(schedule.queue_count):
        precedes &= last_use[:, queue, None] <= ended_before[:, queue]
    races = np.argwhere(overlap & ~precedes & ~precedes.T)
    if len(races):
        first, second = races[0]
        return f"{names[first]!r} and {names[second]!r} share bytes but may be live at once"
    return None
