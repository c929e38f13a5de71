"""Collects the device's times for the runs of one task and of the tasks that it starts."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import pyopencl as cl

from graphconv.scheduler.plan.schedule import Schedule, make_schedule
from graphconv.scheduler.plan.tasks import TaskGraph
from graphconv.scheduler.plan.timeline import NodeTime, RunTimes
from graphconv.scheduler.stream import Timing

if TYPE_CHECKING:
    from graphconv.api.plans import Plan


class Record(NamedTuple):
    title: str
    plan: "Plan | None"
    """None for `to_device` and `to_host`."""
    device: cl.Device
    timings: Sequence[Timing]


class Profile:
    """The runs that ended inside a `with graphconv.profile()` block."""

    def __init__(self) -> None:
        self._records: list[Record] = []
        self._collecting = True

    @property
    def nodes(self) -> list[NodeTime]:
        """Every kernel that ran, with `.name`, `.kind`, `.queue`, `.start_ms`, `.duration_ms`."""
        return [node for run in self._runs() for node in run.nodes]

    @property
    def kernel_ms(self) -> float:
        """The sum of the nodes' times."""
        return sum((node.duration_ms for node in self.nodes), 0.0)

    @property
    def span_ms(self) -> float:
        """From the first node's start to the last one's end."""
        nodes = self.nodes
        return max(n.end_ms for n in nodes) - min(n.start_ms for n in nodes) if nodes else 0.0

    @property
    def plans(self) -> "list[Plan]":
        """The plans that ran, each once, in the order of their first runs."""
        return list(dict.fromkeys(r.plan for r in list(self._records) if r.plan is not None))

    def dump(self, path: str | os.PathLike[str]) -> None:
        """Write a Chrome trace (.json), or a page with the timeline (.html)."""
        from graphconv.scheduler.dumps import dump_timeline

        dump_timeline(self._runs(), path)

    def __str__(self) -> str:
        from graphconv.scheduler.dumps import timeline_text

        return timeline_text(self._runs())

    def __repr__(self) -> str:
        return f"<graphconv.Profile: {len(self.nodes)} nodes, {self.kernel_ms:.3f} ms>"

    def _repr_html_(self) -> str:
        from graphconv.scheduler.dumps import timeline_html

        return timeline_html(self._runs())

    def _runs(self) -> list[RunTimes]:
        records = list(self._records)
        origins: dict[cl.Device, int] = {}  # each device has a clock of its own
        for record in records:
            for timing in record.timings:
                origin = origins.get(record.device, timing.start_ns)
                origins[record.device] = min(origin, timing.start_ns)
        return [_run_times(record, origins.get(record.device, 0)) for record in records]


_active: ContextVar[tuple[Profile, ...]] = ContextVar("graphconv_profiles", default=())


@contextmanager
def profile() -> Iterator[Profile]:
    """Time the calls of this task, and of the tasks that it starts, until the block ends."""
    collected = Profile()
    _active.set((*active_profiles(), collected))
    try:
        yield collected
    finally:
        collected._collecting = False
        _active.set(active_profiles())


def active_profiles() -> tuple[Profile, ...]:
    profiles = _active.get()
    return profiles and tuple(profile for profile in profiles if profile._collecting)


def add_record(profiles: Sequence[Profile], record: Record) -> None:
    for profile in profiles:
        if profile._collecting:
            profile._records.append(record)


def _run_times(record: Record, origin_ns: int) -> RunTimes:
    schedule = _empty_schedule() if record.plan is None else record.plan._executable.schedule
    nodes: list[NodeTime] = []
    copies: list[NodeTime] = []
    for role, name, queue, start_ns, end_ns in record.timings:
        kind, times = (schedule.tasks.nodes[name].kind, nodes) if role == "node" else (role, copies)
        start_ms, duration_ms = 1e-6 * (start_ns - origin_ns), 1e-6 * (end_ns - start_ns)
        times.append(NodeTime(name, kind, queue, start_ms, duration_ms))
    return RunTimes(record.title, schedule, tuple(nodes), tuple(copies))


@cache
def _empty_schedule() -> Schedule:
    return make_schedule(TaskGraph(), alignment=1, queues=1)
