"""Where a profile's time went: one ranking of the layers and copies of all its plans."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from graphconv.scheduler.plan.layers import Layer
from graphconv.scheduler.plan.timeline import RunTimes, runs_by_plan


@dataclass(frozen=True)
class LayerTime:
    """An entry of `profile.layers`: a layer, an upload or a download, over all its calls."""

    name: str
    operation: str
    geometry: str
    solver: str | None
    measured: bool
    """Whether the solver won a `find`."""
    fused: tuple[str, ...] = field(repr=False)
    plan: str = field(repr=False)
    """Its plan's title."""
    calls: int
    time_ms: float
    share: float
    """Of the time of all kernels and copies, from 0 to 1."""
    gflops: float | None
    gb_per_s: float | None
    roofline: float | None
    """The least time that the device's estimated peaks allow, over the time taken."""


class Ranked(NamedTuple):
    time: LayerTime
    plan: int
    """Its place in `runs_by_plan`."""
    steps: range


def step_totals_ms(runs: Sequence[RunTimes]) -> list[float]:
    """For each step of one plan, over all of `runs`."""
    totals: defaultdict[str, float] = defaultdict(float)
    for run in runs:
        for node in run.nodes:
            totals[node.name] += node.duration_ms
    return [totals[step.node.name] for step in runs[0].schedule.steps]


def ranking(runs: Sequence[RunTimes]) -> list[Ranked]:
    """The slowest first."""
    whole_ms = sum(time.duration_ms for run in runs for time in (*run.nodes, *run.copies))
    ranked = []
    for number, group in enumerate(runs_by_plan(runs)):
        totals = step_totals_ms(group)
        for layer, steps in group[0].schedule.layers:
            time_ms = sum(totals[step] for step in steps)
            time = _layer_time(layer, group[0].title, len(group), time_ms, whole_ms)
            ranked.append(Ranked(time, number, steps))
        ranked += (Ranked(time, number, range(0)) for time in _copies(group, whole_ms))
    return sorted(ranked, key=lambda entry: -entry.time.time_ms)


def _copies(runs: Sequence[RunTimes], whole_ms: float) -> list[LayerTime]:
    """A copy may go in several pieces, and only some calls may need it."""
    totals: defaultdict[tuple[str, str], float] = defaultdict(float)
    calls: Counter[tuple[str, str]] = Counter()
    for run in runs:
        calls.update({(copy.name, copy.kind) for copy in run.copies})
        for copy in run.copies:
            totals[copy.name, copy.kind] += copy.duration_ms
    sizes = {name: tensor.nbytes for name, tensor in runs[0].schedule.tasks.tensors.items()}
    times = []
    for (name, kind), time_ms in totals.items():
        layer = Layer(name, kind, moved_bytes=sizes.get(name, 0))
        times.append(_layer_time(layer, runs[0].title, calls[name, kind], time_ms, whole_ms))
    return times


def _layer_time(layer: Layer, plan: str, calls: int, time_ms: float, whole_ms: float) -> LayerTime:
    def per_second(amount: float | None) -> float | None:
        return 1e3 * calls * amount / time_ms if amount and time_ms else None

    return LayerTime(
        name=layer.name,
        operation=layer.operation,
        geometry=layer.geometry,
        solver=layer.solver,
        measured=layer.measured,
        fused=layer.fused,
        plan=plan,
        calls=calls,
        time_ms=time_ms,
        share=time_ms / whole_ms if whole_ms else 0.0,
        gflops=per_second(layer.flops / 1e9),
        gb_per_s=per_second(layer.moved_bytes / 1e9),
        roofline=per_second(layer.least_s),
    )
