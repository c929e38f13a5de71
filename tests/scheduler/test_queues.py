from dataclasses import replace

import pytest

from graphconv.scheduler.plan.tasks import read, write
from tests.scheduler import brute_force
from tests.scheduler.graphs import (
    add,
    fork_join,
    plan,
    random_graph,
    slices,
    tensor,
    uneven_branches,
    with_ends,
)

HOP_S = 23e-6


def queues_of(schedule, prefix):
    return {step.queue for step in schedule.steps if step.node.name.startswith(prefix)}


@pytest.mark.parametrize("queues", [1, 2, 3, 8])
def test_branches_fan_out_and_each_stays_on_its_queue(queues):
    schedule = plan(fork_join(branches=3, length=4), queues)
    assert schedule.queue_count == min(queues, 3)
    assert [len(queues_of(schedule, f"n{branch}.")) for branch in range(3)] == [1, 1, 1]
    *branches, join = schedule.steps
    assert not any(step.waits for step in branches)
    assert len(join.waits) == schedule.queue_count - 1


@pytest.mark.parametrize(
    ("estimate_s", "length", "queue_count"), [(5e-6, 1, 1), (5e-6, 2, 1), (1e-4, 1, 2)]
)
def test_branches_fan_out_only_if_they_outlast_a_hop(estimate_s, length, queue_count):
    assert plan(fork_join(2, length, estimate_s), hop_s=HOP_S).queue_count == queue_count


@pytest.mark.parametrize("estimates", [(1e-3, 5e-6), (5e-6, 1e-3)])
def test_a_brief_node_beside_a_long_one_is_not_worth_a_hop(estimates):
    tasks = uneven_branches(*estimates)
    assert plan(tasks, hop_s=HOP_S).queue_count == 1
    assert plan(tasks).queue_count == 2


def test_writers_of_one_buffer_share_a_queue_unless_the_driver_allows_more():
    careful = plan(slices(4))
    assert len(queues_of(careful, "col2im")) == 1
    assert len(queues_of(careful, "gemm")) == 4
    assert len(queues_of(plan(slices(4), concurrent_writes=True), "col2im")) == 4


@pytest.mark.parametrize("concurrent_writes", [False, True])
def test_one_part_is_read_while_another_is_written_only_if_allowed(concurrent_writes):
    tasks, x, y = with_ends()
    t = tensor(tasks, "t")
    add(tasks, "first", read(x), write(t, (("row", 0),)))
    add(tasks, "reader", read(t, (("row", 0),)), write(y))
    add(tasks, "second", read(x), write(t, (("row", 1),)))
    order = brute_force.execution_order(plan(tasks, concurrent_writes=concurrent_writes))
    assert (("reader", "second") in order) is not concurrent_writes


def test_no_wait_is_redundant():
    checked = 0
    for seed in range(60):
        schedule = plan(random_graph(seed), queues=3, concurrent_writes=seed % 2 == 0)
        for index, step in enumerate(schedule.steps):
            for wait in step.waits:
                steps = list(schedule.steps)
                steps[index] = replace(step, waits=tuple(set(step.waits) - {wait}))
                order = brute_force.execution_order(replace(schedule, steps=tuple(steps)))
                assert (steps[wait].node.name, step.node.name) not in order
                checked += 1
    assert checked > 100


def test_no_queues_is_refused():
    with pytest.raises(ValueError, match="queues=0"):
        plan(fork_join(), queues=0)
