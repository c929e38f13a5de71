import networkx as nx
import pytest

from graphconv.scheduler.plan.tasks import TaskGraph, read, update, write
from tests.scheduler import brute_force
from tests.scheduler.graphs import add, fork_join, plan, random_graph, tensor, with_ends


def edges(tasks):
    return {(a, b): buffers for a, b, buffers in plan(tasks).graph.edges(data="buffers")}


def test_each_hazard_gives_an_edge_and_two_reads_give_none():
    tasks, x, y = with_ends()
    t = tensor(tasks, "t")
    add(tasks, "write", read(x), write(t))
    add(tasks, "read", read(t), read(x), write(y))
    add(tasks, "read again", read(t))
    add(tasks, "overwrite", write(t))
    add(tasks, "update", update(t), read(t), update(y))
    assert edges(tasks) == {
        ("write", "read"): ("t",),
        ("write", "read again"): ("t",),
        ("write", "overwrite"): ("t",),
        ("read", "overwrite"): ("t",),
        ("read again", "overwrite"): ("t",),
        ("overwrite", "update"): ("t",),
        ("read", "update"): ("y",),
    }


def test_disjoint_parts_have_no_edges_between_them():
    tasks, x, y = with_ends()
    add(tasks, "zero", write(y))
    for tile in range(4):
        add(tasks, f"tile{tile}", read(x), write(y, (("tile", tile),)))
    add(tasks, "row", read(y, (("row", 0), ("tile", 1))))
    assert set(edges(tasks)) == {
        *(("zero", f"tile{tile}") for tile in range(4)),
        ("zero", "row"),
        ("tile1", "row"),
    }


def test_random_graphs_order_exactly_what_touches_one_cell():
    for seed in range(150):
        tasks = random_graph(seed)
        hazards = {(a, b, name) for a, b, name, touch in brute_force.clashes(tasks) if touch}
        graph = plan(tasks).graph
        assert brute_force.paths(graph) == brute_force.paths(nx.DiGraph([h[:2] for h in hazards]))
        for a, b, buffers in graph.edges(data="buffers"):
            assert buffers
            assert {(a, b, name) for name in buffers} <= hazards


def test_the_graph_is_frozen_and_describes_each_launch():
    graph = plan(fork_join()).graph
    assert graph.nodes["n1.0"] == {
        "kind": "gemm",
        "kernel": "work",
        "queue": 1,
        "global_size": (64, 2),
        "local_size": (8, 1),
    }
    with pytest.raises(nx.NetworkXError):
        graph.add_edge("join", "n0.0")


def test_an_empty_graph_has_an_empty_schedule():
    schedule = plan(TaskGraph(), workspace_limit=0)
    assert (schedule.steps, schedule.workspace_bytes, len(schedule.graph)) == ((), 0, 0)
