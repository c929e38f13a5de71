"""Measured runs in Chrome's trace format, which Perfetto opens."""

import json
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from graphconv.scheduler.dumps.diagram import main_step
from graphconv.scheduler.dumps.labels import lane, region, tensor_type
from graphconv.scheduler.dumps.record import layer_fields, plain
from graphconv.scheduler.plan.schedule import Schedule
from graphconv.scheduler.plan.timeline import NodeTime, RunTimes, critical_path

VERSION = 1


class Span(NamedTuple):
    """A kernel or a copy, in its place among all the runs."""

    run: int
    time: NodeTime
    lane: str
    is_copy: bool
    critical: bool


def spans(runs: Sequence[RunTimes]) -> Iterator[Span]:
    for number, run in enumerate(runs):
        critical = {time.name for time in critical_path(run)}
        for time in run.nodes:
            yield Span(number, time, lane(time, is_copy=False), False, time.name in critical)
        for time in run.copies:
            yield Span(number, time, lane(time, is_copy=True), True, False)


def lanes(measured: Sequence[Span]) -> list[str]:
    """Those in use, in the order that data passes through them."""
    queues = sorted({(span.time.queue, span.lane) for span in measured if not span.is_copy})
    copies = {span.lane for span in measured if span.is_copy}
    return [*copies & {"upload"}, *(name for _, name in queues), *sorted(copies - {"upload"})]


def _node_facts(schedule: Schedule) -> dict[str, dict[str, Any]]:
    """A layer's counts go to its main node alone, so that sums over events come out right."""
    facts = {}
    for layer, steps in schedule.layers:
        nodes, fields = [schedule.steps[index].node for index in steps], layer_fields(layer)
        main = schedule.steps[main_step(schedule, steps)].node
        fields = {"layer": fields.pop("name"), **fields}
        for node in nodes:
            facts[node.name] = {
                **fields,
                **({} if node is main else {"flops": 0, "bytes": 0}),
                "reads": {region(a): tensor_type(a.tensor) for a in node.accesses if a.reads},
                "writes": {region(a): tensor_type(a.tensor) for a in node.accesses if a.writes},
            }
    return facts


def chrome_trace(runs: Sequence[RunTimes]) -> str:
    facts = cache(_node_facts)
    measured = list(spans(runs))
    threads = {name: number for number, name in enumerate(lanes(measured), 1)}
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "thread_name", "pid": 1, "tid": thread, "args": {"name": name}}
        for name, thread in threads.items()
    ]
    events += [
        {
            "ph": "X",
            "name": span.time.name,
            "cat": span.time.kind,
            "pid": 1,
            "tid": threads[span.lane],
            "ts": span.time.start_ms * 1e3,
            "dur": span.time.duration_ms * 1e3,
            "args": {"run": span.run, "plan": runs[span.run].title, "critical": span.critical}
            | ({} if span.is_copy else facts(runs[span.run].schedule)[span.time.name]),
        }
        for span in measured
    ]
    trace = {"traceEvents": events, "displayTimeUnit": "ms", "otherData": {"version": VERSION}}
    return json.dumps(trace, default=plain) + "\n"
