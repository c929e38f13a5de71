from itertools import combinations, product

import networkx as nx
import pytest

from graphconv.scheduler.slots import slots_of
from tests.scheduler.graphs import fork_join, plan, random_graph


def ordering(schedule):
    """Every pair of nodes that the queues and their waits order."""
    graph, tails = nx.DiGraph(), {}
    for step in schedule.steps:
        earlier = [schedule.steps[index].node.name for index in step.waits]
        earlier += [tails[step.queue]] if step.queue in tails else []
        graph.add_edges_from((name, step.node.name) for name in earlier)
        tails[step.queue] = step.node.name
    return set(nx.transitive_closure_dag(graph).edges)


@pytest.mark.parametrize("queues", [1, 2, 4])
def test_temporaries_that_share_a_slot_are_never_in_use_together(queues):
    shared = 0
    for seed in range(60):
        schedule = plan(random_graph(seed, 24), queues)
        slots, ordered, buffers = slots_of(schedule), ordering(schedule), schedule.buffers
        assert sorted(name for slot in slots for name in slot.names) == sorted(buffers)
        for slot in slots:
            assert all(buffers[name].size <= slot.size for name in slot.names)
            for first, second in combinations(slot.names, 2):
                assert set(product(buffers[first].users, buffers[second].users)) <= ordered
                shared += 1
    assert shared > 60


@pytest.mark.parametrize(("branches", "slots"), [(1, 2), (3, 6)])
def test_each_chain_takes_turns_in_two_slots(branches, slots):
    assert len(slots_of(plan(fork_join(branches, length=9), queues=4))) == slots
