"""The measured times of runs, as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass

from graphconv.scheduler.plan.schedule import Schedule


@dataclass(frozen=True)
class NodeTime:
    """When a kernel or a copy ran. The runs of one profile share the origin of `start_ms`."""

    name: str
    kind: str
    queue: int
    start_ms: float
    duration_ms: float

    @property
    def end_ms(self) -> float:
        return self.start_ms + self.duration_ms


@dataclass(frozen=True)
class RunTimes:
    """One run of a schedule."""

    title: str
    schedule: Schedule
    nodes: tuple[NodeTime, ...]
    copies: tuple[NodeTime, ...]
    """Of kind "upload" or "download"."""


def runs_by_plan(runs: Sequence[RunTimes]) -> list[list[RunTimes]]:
    groups: dict[tuple[str, Schedule], list[RunTimes]] = {}
    for run in runs:
        groups.setdefault((run.title, run.schedule), []).append(run)
    return list(groups.values())


def critical_path(run: RunTimes) -> list[NodeTime]:
    """The chain of nodes that decided when the run ended, first to last.

    It goes back from the last node to end, each time to whichever ended latest of the node before
    it on its queue and the nodes that it waited for.
    """
    steps = run.schedule.steps
    times = {node.name: node for node in run.nodes}
    blockers: dict[str, list[str]] = {}
    tails: dict[int, list[str]] = {}
    for step in steps:
        awaited = [steps[wait].node.name for wait in step.waits]
        blockers[step.node.name] = tails.get(step.queue, []) + awaited
        tails[step.queue] = [step.node.name]

    path: list[NodeTime] = []
    candidates = list(reversed(run.nodes))  # on a tie, the later step
    while candidates:
        path.append(max(candidates, key=lambda node: node.end_ms))
        candidates = [times[name] for name in blockers.get(path[-1].name, ()) if name in times]
    return path[::-1]
