"""The measured times of a block's calls."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import pyopencl as cl

from graphconv.api.plans import Plan
from graphconv.api.recording import Record, Recorder, open_recorders, recorders
from graphconv.scheduler.plan.ranking import LayerTime, ranking
from graphconv.scheduler.plan.schedule import Schedule, make_schedule
from graphconv.scheduler.plan.tasks import TaskGraph
from graphconv.scheduler.plan.timeline import NodeTime, RunTimes


class Profile:
    """The runs that ended inside a `with graphconv.profile()` block."""

    def __init__(self, records: list[Record]) -> None:
        self._records = records

    @property
    def nodes(self) -> list[NodeTime]:
        """Every kernel that ran, with `.name`, `.kind`, `.queue`, `.start_ms`, `.duration_ms`."""
        return [node for run in self._runs() for node in run.nodes]

    @property
    def layers(self) -> list[LayerTime]:
        """The layers and copies of all plans, the slowest first, each summed over its calls."""
        return [entry.time for entry in ranking(self._runs())]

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
    def plans(self) -> list[Plan]:
        """The plans that ran, each once, in the order of their first runs."""
        return list(dict.fromkeys(r.plan for r in list(self._records) if isinstance(r.plan, Plan)))

    def dump(self, path: str | os.PathLike[str]) -> None:
        """Write a page (.html), a Chrome trace (.json), or every row as text (.txt)."""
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
        records = [record for record in list(self._records) if record.timings]
        origins: dict[cl.Device, int] = {}  # each device has a clock of its own
        for record in records:
            for timing in record.timings:
                origin = origins.get(record.device, timing.start_ns)
                origins[record.device] = min(origin, timing.start_ns)
        return [_run_times(record, origins.get(record.device, 0)) for record in records]


@contextmanager
def profile() -> Iterator[Profile]:
    """Time the calls of this task, and of the tasks that it starts, until the block ends."""
    recorder = Recorder()
    recorders.set((*open_recorders(), recorder))
    try:
        yield Profile(recorder.records)
    finally:
        recorder.is_open = False
        recorders.set(open_recorders())


def _run_times(record: Record, origin_ns: int) -> RunTimes:
    plan = record.plan
    schedule = plan._executable.schedule if isinstance(plan, Plan) else _empty_schedule()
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
