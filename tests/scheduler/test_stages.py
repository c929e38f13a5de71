"""Long graphs are planned in stages. Short stages let brute force check every boundary."""

import random
import sys
import tracemalloc

import pytest

from graphconv.errors import WorkspaceError
from graphconv.scheduler.plan import stages
from graphconv.scheduler.plan.schedule import minimum_workspace
from tests.scheduler import brute_force
from tests.scheduler.graphs import UNIT, fork_join, plan, random_graph, slices, training


def test_stages_keep_every_order_under_any_limit(monkeypatch):
    for seed in range(80):
        rng = random.Random(seed)
        monkeypatch.setattr(stages, "STAGE_NODES", rng.choice((1, 2, 3, 5, 8)))
        tasks, concurrent_writes = random_graph(seed, 18), rng.random() < 0.5
        least = minimum_workspace(tasks, UNIT)
        for limit in (None, least, least + rng.randrange(8 * UNIT)):
            schedule = plan(tasks, workspace_limit=limit, concurrent_writes=concurrent_writes)
            assert schedule.lower_bound_bytes <= schedule.workspace_bytes <= (limit or 2**40)
            assert brute_force.is_safe(schedule, concurrent_writes)
            order = brute_force.paths(schedule.graph)
            assert brute_force.reuse_is_ordered(schedule, order)
            assert {(a, b) for a, b, _, touch in brute_force.clashes(tasks) if touch} <= order
        with pytest.raises(WorkspaceError):
            plan(tasks, workspace_limit=least - 1)


def test_stages_cost_no_memory_and_keep_the_edges_of_the_data(monkeypatch):
    whole = plan(training(90), queues=1)
    monkeypatch.setattr(stages, "STAGE_NODES", 7)
    staged = plan(training(90), queues=1)
    assert staged.workspace_bytes == whole.workspace_bytes
    assert {edge for edge in whole.edges if edge.buffers} <= set(staged.edges)
    assert plan(fork_join(1, 50)).workspace_bytes == 2 * UNIT


@pytest.mark.parametrize(
    "make",
    [lambda n: fork_join(1, n), lambda n: slices(n // 2), training],
    ids=["chain", "fan", "training"],
)
def test_planning_takes_calls_and_memory_in_proportion(monkeypatch, make):
    monkeypatch.setattr(stages, "STAGE_NODES", 32)

    def cost(node_count):
        tasks, calls = make(node_count), [0]
        tracemalloc.start()
        sys.setprofile(lambda *_: calls.__setitem__(0, calls[0] + 1))
        try:
            plan(tasks)
        finally:
            sys.setprofile(None)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        return calls[0], peak

    for small, large in zip(cost(128), cost(1024), strict=True):
        assert large < 8 * 1.4 * small
