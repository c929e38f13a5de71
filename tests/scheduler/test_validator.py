import random
from collections import Counter
from dataclasses import replace

import pytest

from graphconv.errors import Error
from graphconv.scheduler.plan import schedule as planning
from graphconv.scheduler.plan.queues import assign_queues
from graphconv.scheduler.plan.schedule import Step, minimum_workspace
from graphconv.scheduler.plan.validator import find_fault
from tests.scheduler import brute_force
from tests.scheduler.graphs import UNIT, fork_join, plan, random_graph


def fault_of(schedule, concurrent_writes=False):
    return find_fault(schedule, alignment=UNIT, concurrent_writes=concurrent_writes)


def with_step(schedule, index, **changes):
    steps = list(schedule.steps)
    steps[index] = replace(steps[index], **changes)
    return replace(schedule, steps=tuple(steps))


def with_buffer(schedule, name, **changes):
    buffer = replace(schedule.buffers[name], **changes)
    return replace(schedule, buffers={**schedule.buffers, name: buffer})


@pytest.fixture(scope="module")
def plans():
    """(schedule, concurrent_writes) over random graphs, queue counts and limits."""
    made = []
    for seed in range(400):
        rng = random.Random(seed)
        tasks = random_graph(seed, rng.randint(6, 16))
        least = minimum_workspace(tasks, UNIT)
        concurrent_writes = rng.random() < 0.5
        schedule = plan(
            tasks,
            rng.choice((1, 2, 3, 4, 4)),
            workspace_limit=rng.choice((None, least, least + rng.randrange(8 * UNIT))),
            concurrent_writes=concurrent_writes,
            hop_s=rng.choice((0, 23e-6)),
        )
        made.append((schedule, concurrent_writes))
    return made


def test_the_validator_and_brute_force_accept_every_plan(plans):
    for schedule, concurrent_writes in plans:
        assert fault_of(schedule, concurrent_writes) is None
        assert brute_force.is_safe(schedule, concurrent_writes)


def plant_overlap(schedule, rng):
    if len(schedule.buffers) < 2:
        return None
    moved, other = rng.sample(list(schedule.buffers), 2)
    roomy = replace(schedule, workspace_bytes=2 * schedule.workspace_bytes)
    return with_buffer(roomy, moved, offset=schedule.buffers[other].offset)


def remove_edge(schedule, rng):
    """Deal the queues again as if one edge had been missed."""
    if not schedule.edges:
        return None
    number = {name: index for index, name in enumerate(schedule.tasks.nodes)}
    removed = rng.choice(schedule.edges)
    edges = [{} for _ in number]
    for edge in set(schedule.edges) - {removed}:
        edges[number[edge.target]][number[edge.source]] = edge.buffers
    nodes = list(schedule.tasks.nodes.values())
    dealt = assign_queues(nodes, edges, 4, concurrent_writes=True, hop_s=0)
    steps = tuple(Step(node, *where) for node, where in zip(nodes, dealt, strict=True))
    return replace(schedule, steps=steps, queue_count=4)


def remove_wait(schedule, rng):
    waiting = [index for index, step in enumerate(schedule.steps) if step.waits]
    if not waiting:
        return None
    index = rng.choice(waiting)
    waits = schedule.steps[index].waits
    return with_step(schedule, index, waits=tuple(rng.sample(waits, len(waits) - 1)))


def move_to_another_queue(schedule, rng):
    wider = replace(schedule, queue_count=schedule.queue_count + 1)
    index = rng.randrange(len(schedule.steps))
    return with_step(wider, index, queue=rng.randrange(wider.queue_count))


def swap_two_nodes(schedule, rng):
    index = rng.randrange(len(schedule.steps) - 1)
    first, second = (step.node for step in schedule.steps[index : index + 2])
    return with_step(with_step(schedule, index, node=second), index + 1, node=first)


@pytest.mark.parametrize(
    ("damage", "least_harmless"),
    [
        (plant_overlap, 20),
        (remove_edge, 20),
        (remove_wait, 0),
        (move_to_another_queue, 20),
        (swap_two_nodes, 20),
    ],
)
def test_the_validator_agrees_with_brute_force_on_damaged_plans(plans, damage, least_harmless):
    verdicts = Counter()
    for seed, (schedule, concurrent_writes) in enumerate(plans):
        if damaged := damage(schedule, random.Random(seed)):
            safe = brute_force.is_safe(damaged, concurrent_writes)
            assert (fault_of(damaged, concurrent_writes) is None) == safe, f"seed {seed}"
            verdicts[safe] += 1
    assert verdicts[False] >= 100
    assert verdicts[True] >= least_harmless


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: replace(s, steps=s.steps[:-1]), "once each"),
        (lambda s: with_step(s, 1, node=s.steps[0].node), "once each"),
        (lambda s: with_step(s, 0, queue=2), "queue 2"),
        (lambda s: with_step(s, 0, waits=(1,)), "not enqueued before"),
        (lambda s: with_step(s, 2, waits=()), "'join' may use"),
        (lambda s: replace(s, buffers={}), "must have a buffer"),
        (lambda s: with_buffer(s, "t0.0", size=UNIT - 1), "smaller"),
        (lambda s: with_buffer(s, "t0.0", offset=4), "not aligned"),
        (lambda s: with_buffer(s, "t0.0", offset=2 * UNIT), "outside"),
        (lambda s: with_buffer(s, "t0.0", offset=UNIT), "'t0.0' and 't1.0' share bytes"),
    ],
)
def test_each_fault_is_named(damage, message):
    assert message in fault_of(damage(plan(fork_join())))


def test_a_planner_fault_never_becomes_a_schedule(monkeypatch):
    monkeypatch.setattr(planning, "assign_queues", lambda *_: [(0, ()), (1, ()), (0, ())])
    with pytest.raises(Error, match=r"unsafe plan.*'join' may use 't1\.0'"):
        plan(fork_join())
