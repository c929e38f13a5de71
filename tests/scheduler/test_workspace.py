from itertools import combinations

import networkx as nx
import pytest

from graphconv.errors import WorkspaceError
from graphconv.scheduler.plan.schedule import make_schedule, minimum_workspace
from graphconv.scheduler.plan.tasks import read, write
from tests.scheduler import brute_force
from tests.scheduler.graphs import (
    UNIT,
    add,
    fork_join,
    network,
    plan,
    random_graph,
    slices,
    tensor,
    with_ends,
)


def reuse_edges(schedule):
    return {(edge.source, edge.target) for edge in schedule.edges if not edge.buffers}


def test_a_chain_needs_room_for_two_tensors():
    schedule = plan(fork_join(branches=1, length=9))
    assert schedule.workspace_bytes == schedule.lower_bound_bytes == 2 * UNIT
    assert schedule.buffers["t0.3"].users == ("n0.3", "n0.4")
    assert not reuse_edges(schedule)


def test_independent_branches_share_no_bytes_unless_there_is_one_queue():
    assert plan(slices(5, UNIT)).workspace_bytes == 5 * UNIT
    assert plan(slices(5, UNIT), queues=1).workspace_bytes == UNIT


def test_offsets_are_aligned_and_only_temporaries_in_use_take_room():
    tasks, _, y = with_ends()
    tensor(tasks, "unused")
    used = [tensor(tasks, f"t{size}", size) for size in (0, 1, 513)]
    add(tasks, "fill", *map(write, used), write(y))
    schedule = make_schedule(tasks, alignment=512, queues=2)
    layout = {name: (buffer.offset, buffer.size) for name, buffer in schedule.buffers.items()}
    assert layout == {"t0": (0, 0), "t1": (512, 1), "t513": (1024, 513)}
    assert schedule.workspace_bytes == 2048


@pytest.mark.parametrize("room", range(1, 8))
def test_as_many_slices_overlap_as_the_limit_has_room_for(room):
    schedule = plan(slices(6, UNIT), workspace_limit=room * UNIT + 100, concurrent_writes=True)
    assert schedule.workspace_bytes == min(room, 6) * UNIT
    assert reuse_edges(schedule) == {(f"col2im{i}", f"gemm{i + room}") for i in range(6 - room)}
    assert schedule.queue_count == min(room, 4)


def test_a_limit_leaves_branches_alone_where_they_fit():
    tasks, x, y = with_ends()
    middle = tensor(tasks, "middle")
    for stage, size, source, result in (("big", 8 * UNIT, x, middle), ("small", UNIT, middle, y)):
        for index in range(3):
            scratch = tensor(tasks, f"{stage}{index}.out", size)
            add(tasks, f"{stage}{index}", read(source), write(scratch))
            add(tasks, f"{stage}{index}.store", read(scratch), write(result, (("row", index),)))
    schedule = plan(tasks, workspace_limit=minimum_workspace(tasks, UNIT))
    assert reuse_edges(schedule) == {("big0.store", "big1"), ("big1.store", "big2")}


@pytest.mark.parametrize("queues", [1, 3])
def test_the_minimum_is_the_least_limit_that_fits(queues):
    for tasks in (fork_join(), slices(3), *map(random_graph, range(100))):
        least = minimum_workspace(tasks, UNIT)
        assert least <= plan(tasks, queues).workspace_bytes
        assert plan(tasks, queues, workspace_limit=least).workspace_bytes <= least
        with pytest.raises(WorkspaceError, match=f"at least {least} bytes") as refusal:
            plan(tasks, queues, workspace_limit=least - 1)
        assert refusal.value.required_bytes == least


def test_bytes_are_shared_only_along_paths_of_the_graph_under_any_limit():
    for seed in range(60):
        tasks = random_graph(seed, node_count=16)
        least, most = minimum_workspace(tasks, UNIT), plan(tasks).workspace_bytes
        for limit in (least, (least + most) // 2, most):
            schedule = plan(tasks, workspace_limit=limit)
            assert schedule.lower_bound_bytes <= schedule.workspace_bytes <= limit
            assert brute_force.reuse_is_ordered(schedule, brute_force.paths(schedule.graph))
        assert not reuse_edges(schedule)


def test_the_lower_bound_never_exceeds_the_heaviest_clique():
    for seed in range(60):
        schedule = plan(random_graph(seed))
        order = brute_force.paths(schedule.graph)
        conflicts = nx.Graph()
        for name, buffer in schedule.buffers.items():
            conflicts.add_node(name, weight=-(-buffer.size // UNIT) * UNIT)
        for (a, one), (b, other) in combinations(schedule.buffers.items(), 2):
            if not brute_force.one_after_the_other(one, other, order):
                conflicts.add_edge(a, b)
        _, heaviest = nx.max_weight_clique(conflicts)
        assert 0.8 * heaviest <= schedule.lower_bound_bytes <= heaviest


@pytest.mark.parametrize(("node_count", "seeds"), [(30, 20), (200, 10), (2000, 1)])
def test_networks_come_within_a_tenth_of_the_lower_bound(node_count, seeds):
    for seed in range(seeds):
        schedule = plan(network(node_count, seed))
        assert schedule.workspace_bytes <= 1.1 * schedule.lower_bound_bytes


def test_sizes_beyond_64_bits_do_not_overflow():
    tasks = slices(4, 2**70)
    assert minimum_workspace(tasks, UNIT) == 2**70
    assert plan(tasks).workspace_bytes == 2**72
    assert plan(tasks, workspace_limit=2**71).workspace_bytes == 2**71


@pytest.mark.parametrize("seed", range(5))
def test_slots_are_safe_and_never_overlap(seed):
    schedule = plan(network(60, seed), queues=1, prefers_slots=True)
    regions = sorted(set(map(schedule.region, schedule.buffers)))
    assert len(regions) == len(schedule.slots) < len(schedule.buffers)
    assert [offset + size for offset, size in regions] == [
        *(offset for offset, _ in regions[1:]),
        schedule.workspace_bytes,
    ]
    assert all(schedule.region(name)[1] >= each.size for name, each in schedule.buffers.items())
    assert brute_force.is_safe(schedule, concurrent_writes=False)


@pytest.mark.parametrize(("small", "limit", "units"), [(2, None, 6), (2, 5, 4), (4, None, 4)])
def test_slots_give_way_to_a_limit_and_to_much_waste(small, limit, units):
    tasks, _, y = with_ends()
    add(tasks, "large", write(tensor(tasks, "large", 4 * UNIT)))
    parts = (tensor(tasks, f"t{i}", 4 // small * UNIT) for i in range(small))
    add(tasks, "small", *map(write, parts), write(y))
    schedule = plan(tasks, queues=1, prefers_slots=True, workspace_limit=limit and limit * UNIT)
    assert schedule.workspace_bytes == units * UNIT
