"""Proves a schedule free of races, from its steps and offsets alone.

It shares no code with the planner and ignores the planner's edges: what is ordered comes from
vector clocks over the queues and waits, as the device would see them.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from dataclasses import replace
from itertools import combinations, groupby
from operator import itemgetter
from typing import TYPE_CHECKING

from graphconv.scheduler.plan.tasks import Access, Part, Role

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


class _Latest:
    """The last step on each queue among some accesses, for any part that they may touch."""

    def __init__(self) -> None:
        self._steps: dict[frozenset[str], dict[frozenset[tuple[str, int]], dict[int, int]]] = {}
        """By the partitions that an access names, and by each subset of its part."""

    def add(self, part: Part, queue: int, step: int) -> None:
        table = self._steps.setdefault(frozenset(dict(part)), {})
        for count in range(len(part) + 1):
            for subset in combinations(part, count):
                steps = table.setdefault(frozenset(subset), {})
                steps[queue] = max(step, steps.get(queue, step))

    def unfinished(self, part: Part, clock: list[int]) -> int | None:
        """A step that may touch `part` and need not have ended at `clock`."""
        for partitions, table in self._steps.items():
            shared = frozenset(pair for pair in part if pair[0] in partitions)
            for queue, step in table.get(shared, {}).items():
                if step > clock[queue]:
                    return step
        return None


def _tensor_race(
    schedule: Schedule, uses: _Uses, clocks: list[list[int]], concurrent_writes: bool
) -> str | None:
    for name, used in uses.items():
        if len(used) == 1 or not any(access.writes for _, access in used):
            continue
        race = _unordered(schedule, used, clocks)
        if not race and not concurrent_writes and any(access.part for _, access in used):
            # Disjoint parts may go in either order, but not at once.
            whole = [(step, replace(access, part=())) for step, access in used]
            race = _unordered(schedule, sorted(whole, key=itemgetter(0)), clocks)
        if race:
            later, earlier = (schedule.steps[step].node.name for step in race)
            return f"{later!r} may use {name!r} before {earlier!r} has finished with it"
    return None


def _unordered(
    schedule: Schedule, used: list[tuple[int, Access]], clocks: list[list[int]]
) -> tuple[int, int] | None:
    """A step, and one before it in `used` that touches the same cells but need not have ended."""
    everything, writes = _Latest(), _Latest()
    for step, group in groupby(used, key=itemgetter(0)):
        accesses, queue = [access for _, access in group], schedule.steps[step].queue
        for access in accesses:
            clashing = everything if access.writes else writes
            if (earlier := clashing.unfinished(access.part, clocks[step])) is not None:
                return step, earlier
        for access in accesses:
            everything.add(access.part, queue, step)
            if access.writes:
                writes.add(access.part, queue, step)
    return None


def _workspace_race(schedule: Schedule, uses: _Uses, clocks: list[list[int]]) -> str | None:
    """Each buffer must follow the last tenants of its bytes, and so follows those before them."""
    steps = {name: sorted(step for step, _ in uses[name]) for name in schedule.buffers}
    last_uses: dict[str, dict[int, int]] = {}
    bounds = [0]
    tenants: list[str | None] = [None]  # of the bytes from each bound to the next
    for name in sorted(steps, key=lambda name: steps[name][0]):
        buffer = schedule.buffers[name]
        start, end = buffer.offset, buffer.offset + max(buffer.size, 1)
        first, past = bisect_right(bounds, start) - 1, bisect_left(bounds, end)
        ended = [min(column) for column in zip(*(clocks[s] for s in steps[name]), strict=True)]
        for tenant in tenants[first:past]:
            if tenant is not None and any(s > ended[q] for q, s in last_uses[tenant].items()):
                return f"{tenant!r} and {name!r} share bytes but may be live at once"
        last_uses[name] = {schedule.steps[step].queue: step for step in steps[name]}
        low, high = bisect_left(bounds, start), bisect_right(bounds, end)
        tenants[low:high] = [name, tenants[high - 1]]
        bounds[low:high] = [start, end]
    return None
