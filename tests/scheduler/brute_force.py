"""What a safe schedule is, spelled out pair by pair."""

from itertools import combinations, product

import networkx as nx


def execution_order(schedule):
    """Every pair (a, b) of node names such that a has ended when b starts."""
    graph = nx.DiGraph()
    for earlier, later in combinations(schedule.steps, 2):
        if earlier.queue == later.queue:
            graph.add_edge(earlier.node.name, later.node.name)
    for step in schedule.steps:
        graph.add_edges_from((schedule.steps[i].node.name, step.node.name) for i in step.waits)
    return paths(graph)


def paths(graph):
    return set(nx.transitive_closure_dag(graph).edges)


def cells(part):
    """Those of a 3 x 3 tensor, whose axes are the partitions that random graphs use."""
    fixed = dict(part)
    return set(product(*([fixed[name]] if name in fixed else range(3) for name in ("row", "tile"))))


def clashes(tasks):
    """(earlier, later, tensor, whether they touch one cell) where either of two uses writes."""
    for earlier, later in combinations(tasks.nodes.values(), 2):
        for one, other in product(earlier.accesses, later.accesses):
            if one.tensor == other.tensor and (one.writes or other.writes):
                touch = bool(cells(one.part) & cells(other.part))
                yield earlier.name, later.name, one.tensor.name, touch


def share_bytes(one, other):
    return one.offset < other.offset + other.size and other.offset < one.offset + one.size


def one_after_the_other(one, other, order):
    return any(set(product(a.users, b.users)) <= order for a, b in ((one, other), (other, one)))


def reuse_is_ordered(schedule, order):
    pairs = combinations(schedule.buffers.values(), 2)
    return all(one_after_the_other(*pair, order) for pair in pairs if share_bytes(*pair))


def is_safe(schedule, concurrent_writes):
    order = execution_order(schedule)
    for earlier, later, _, touch in clashes(schedule.tasks):
        may_swap = not touch and (concurrent_writes or (later, earlier) in order)
        if (earlier, later) not in order and not may_swap:
            return False
    return reuse_is_ordered(schedule, order)
