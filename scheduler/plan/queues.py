"""Deals nodes to in-order queues, and finds the waits between the queues."""

from collections.abc import Iterable, Sequence

from graphconv.scheduler.plan.edges import Predecessors, derive_edges, fewest_links
from graphconv.scheduler.plan.tasks import Node

_SHORTEST_S = 1e-6  # a node with no estimate still keeps its queue busy


def assign_queues(
    nodes: Sequence[Node], edges: Predecessors, queues: int, concurrent_writes: bool, hop_s: float
) -> list[tuple[int, tuple[int, ...]]]:
    """For each node, its queue and the nodes on other queues that it waits for."""
    if queues == 1:
        return [(0, ())] * len(nodes)
    shared_writes = [() if concurrent_writes else _partly_written(node) for node in nodes]
    if not concurrent_writes and any(access.part for node in nodes for access in node.accesses):
        # OpenCL leaves a buffer undefined if one queue writes it while another uses any of it.
        whole = derive_edges(nodes, honour_parts=False)
        edges = [direct | more for direct, more in zip(edges, whole, strict=True)]
    parents = _without_shortcuts(edges)
    durations = [max(node.estimate_s, _SHORTEST_S) for node in nodes]
    chosen = _choose_queues(parents, durations, shared_writes, queues, hop_s)
    return list(zip(chosen, _waits(parents, chosen), strict=True))


def _partly_written(node: Node) -> tuple[str, ...]:
    return tuple(access.tensor.name for access in node.accesses if access.writes and access.part)


def _without_shortcuts(edges: Sequence[Iterable[int]]) -> list[list[int]]:
    """The transitive reduction."""
    ancestors: list[int] = []
    parents = []
    for direct in edges:
        links, reached = fewest_links(sum(1 << node for node in direct), 0, ancestors)
        ancestors.append(reached)
        parents.append(links)
    return parents


def _choose_queues(
    parents: list[list[int]],
    durations: list[float],
    shared_writes: Sequence[tuple[str, ...]],
    queues: int,
    hop_s: float,
) -> list[int]:
    """Simulate the run. A node leaves its parent's queue only if that gains more than a hop."""
    child_counts = [0] * len(parents)
    branch_s = list(durations)  # from each node to the next join
    for node in reversed(range(len(parents))):
        for parent in parents[node]:
            child_counts[parent] += 1
            if len(parents[node]) == 1:
                branch_s[parent] = max(branch_s[parent], durations[parent] + branch_s[node])

    chosen: list[int] = []
    finish_s: list[float] = []
    free_s = [0.0] * min(queues, len(parents))
    writers_queue: dict[str, int] = {}

    def start_s(node: int, queue: int) -> float:
        ready = (finish_s[parent] + hop_s * (chosen[parent] != queue) for parent in parents[node])
        return max(free_s[queue], max(ready, default=0.0))

    for node, direct in enumerate(parents):
        queue = chosen[max(direct, key=finish_s.__getitem__)] if direct else 0
        pinned = [writers_queue[name] for name in shared_writes[node] if name in writers_queue]
        in_chain = len(direct) == 1 and child_counts[direct[0]] == 1
        if pinned:
            queue = pinned[0]
        elif not in_chain:
            starts = [start_s(node, other) for other in range(len(free_s))]
            # What overlaps must pay for the hop back, at the join.
            if min(starts[queue] - min(starts), branch_s[node]) > hop_s:
                queue = starts.index(min(starts))
        for name in shared_writes[node]:
            writers_queue.setdefault(name, queue)
        free_s[queue] = start_s(node, queue) + durations[node]
        finish_s.append(free_s[queue])
        chosen.append(queue)
    return chosen


def _waits(parents: list[list[int]], chosen: list[int]) -> list[tuple[int, ...]]:
    """Only those that neither the queue's order nor another wait implies."""
    finished_before: list[int] = []
    finished_on: dict[int, int] = {}
    waits = []
    for node, (direct, queue) in enumerate(zip(parents, chosen, strict=True)):
        wanted = sum(1 << parent for parent in direct)
        links, finished = fewest_links(wanted, finished_on.get(queue, 0), finished_before)
        finished_before.append(finished)
        finished_on[queue] = finished | 1 << node
        waits.append(tuple(reversed(links)))
    return waits
