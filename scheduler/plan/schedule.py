"""Turns a task graph into a schedule: edges, workspace offsets, queues and waits."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from types import MappingProxyType
from typing import TYPE_CHECKING

from graphconv.errors import Error
from graphconv.scheduler.plan.layers import Layer
from graphconv.scheduler.plan.queues import assign_queues
from graphconv.scheduler.plan.stages import Stage, joined_edges
from graphconv.scheduler.plan.tasks import Node, TaskGraph
from graphconv.scheduler.plan.validator import find_fault
from graphconv.scheduler.plan.workspace import WorkspacePlanner

if TYPE_CHECKING:
    import networkx as nx


@dataclass(frozen=True)
class Step:
    """One launch, and where it is enqueued."""

    node: Node
    queue: int
    waits: tuple[int, ...]
    """Indices of earlier steps on other queues."""


@dataclass(frozen=True)
class Buffer:
    """A temporary's bytes in the workspace, and the nodes that use them."""

    offset: int
    size: int
    users: tuple[str, ...]


@dataclass(frozen=True)
class Edge:
    source: str
    target: str
    buffers: tuple[str, ...]
    """Empty if the edge only orders the reuse of memory."""


@dataclass(frozen=True, eq=False)
class Schedule:
    """All that a run needs besides the device."""

    tasks: TaskGraph = field(repr=False)
    steps: tuple[Step, ...] = field(repr=False)
    """In enqueue order."""
    edges: tuple[Edge, ...] = field(repr=False)
    buffers: Mapping[str, Buffer] = field(repr=False)
    """For each temporary that some node uses."""
    workspace_bytes: int
    lower_bound_bytes: int
    """No layout for these edges is smaller."""
    queue_count: int
    """The queues in use, numbered from 0. At least one."""
    slots: Mapping[int, int] = field(default_factory=dict, repr=False)
    """If the temporaries take turns in slots that do not overlap: their sizes, by offset."""

    def region(self, name: str) -> tuple[int, int]:
        """The offset and size of a temporary's sub-buffer."""
        place = self.buffers[name]
        return place.offset, self.slots.get(place.offset, max(place.size, 1))

    @cached_property
    def step_of(self) -> Mapping[str, int]:
        """Each node's index in `steps`."""
        return {step.node.name: index for index, step in enumerate(self.steps)}

    @cached_property
    def layers(self) -> tuple[tuple[Layer, range], ...]:
        """In order, each with its steps. A node that names no layer is one by itself."""
        layers, start = [], 0
        nodes = (step.node for step in self.steps)
        for _, group in groupby(nodes, lambda node: node.layer or node.name):
            first, *others = group
            steps = range(start, start := start + 1 + len(others))
            layers.append((first.layer() if first.layer else Layer(first.name, first.kind), steps))
        return tuple(layers)

    @cached_property
    def layer_of(self) -> Mapping[str, Layer]:
        """Each node's layer."""
        return {self.steps[i].node.name: layer for layer, steps in self.layers for i in steps}

    @cached_property
    def graph(self) -> nx.DiGraph[str]:
        """Frozen. Node ids are node names."""
        import networkx as nx  # slow to import, and a run does not need it

        graph: nx.DiGraph[str] = nx.DiGraph()
        for step in self.steps:
            graph.add_node(
                step.node.name,
                kind=step.node.kind,
                kernel=step.node.kernel,
                queue=step.queue,
                global_size=step.node.global_size,
                local_size=step.node.local_size,
            )
        for edge in self.edges:
            graph.add_edge(edge.source, edge.target, buffers=edge.buffers)
        nx.freeze(graph)
        return graph


def minimum_workspace(tasks: TaskGraph, alignment: int) -> int:
    """The least `workspace_limit` that `make_schedule` accepts."""
    return WorkspacePlanner(tasks, alignment).minimum_bytes()


def make_schedule(
    tasks: TaskGraph,
    *,
    alignment: int,
    queues: int,
    workspace_limit: int | None = None,
    concurrent_writes: bool = False,
    hop_s: float = 0.0,
    prefers_slots: bool = False,
) -> Schedule:
    """Plan and validate a run on at most `queues` queues, or raise `WorkspaceError`.

    With `concurrent_writes`, disjoint parts of one buffer may be used from different queues at
    once. `hop_s` is the cost of waiting for another queue: shorter branches do not fan out.
    `prefers_slots` spends some more bytes, on one queue, so that no two sub-buffers overlap.
    """
    if queues < 1 or alignment < 1:
        raise ValueError(f"queues={queues} and alignment={alignment} must both be at least 1")
    planner = WorkspacePlanner(tasks, alignment)
    nodes = planner.nodes
    slotted = planner.place_in_slots(workspace_limit) if prefers_slots and queues == 1 else None
    offsets, slots = slotted or (planner.place(workspace_limit, serial=queues == 1), {})
    edges = planner.with_reuse_edges(offsets)
    steps: list[Step] = []
    tails: dict[int, int] = {}
    for stage, within in zip(planner.stages, edges, strict=True):
        assigned = assign_queues(stage.nodes, within, queues, concurrent_writes, hop_s)
        steps += _stage_steps(stage, assigned, tails)
        tails = {queue: stage.start + number for number, (queue, _) in enumerate(assigned)}
    buffers = {
        tensor.name: Buffer(offset, tensor.nbytes, tuple(nodes[user].name for user in users))
        for tensor, offset, users in zip(planner.tensors, offsets, planner.users, strict=True)
    }
    schedule = Schedule(
        tasks=tasks,
        steps=tuple(steps),
        edges=tuple(
            Edge(nodes[source].name, node.name, direct[source])
            for node, direct in zip(nodes, joined_edges(planner.stages, edges), strict=True)
            for source in sorted(direct)
        ),
        buffers=MappingProxyType(buffers),
        workspace_bytes=max(map(sum, zip(offsets, planner.padded, strict=True)), default=0),
        lower_bound_bytes=planner.lower_bound(edges),
        queue_count=1 + max((step.queue for step in steps), default=0),
        slots=slots,
    )
    if fault := find_fault(schedule, alignment=alignment, concurrent_writes=concurrent_writes):
        raise Error(f"the scheduler made an unsafe plan, which is a bug in graphconv: {fault}")
    return schedule


def _stage_steps(
    stage: Stage, assigned: Sequence[tuple[int, tuple[int, ...]]], tails: dict[int, int]
) -> list[Step]:
    """The barrier waits for `tails`: the last step of the stage before on each queue."""
    start = stage.start
    steps = [
        Step(node, queue, tuple(start + wait for wait in waits))
        for node, (queue, waits) in zip(stage.nodes, assigned, strict=True)
    ]
    waits = sorted(index for queue, index in tails.items() if queue != steps[0].queue)
    steps[0] = Step(steps[0].node, steps[0].queue, tuple(waits))
    return steps
