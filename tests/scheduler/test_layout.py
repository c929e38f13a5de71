import sys
from itertools import pairwise

import numpy as np
import pytest

from graphconv.scheduler.dumps import timeline_html
from graphconv.scheduler.dumps.diagram import MOST_OVALS, diagram
from graphconv.scheduler.dumps.layout import ROW_CAPACITY, lay_out
from graphconv.scheduler.plan.tasks import Role, TaskGraph, read, update, write
from tests.scheduler.graphs import (
    add,
    fork_join,
    in_layers,
    network,
    plan,
    random_graph,
    simulated_run,
    slices,
    training,
    with_ends,
)
from tests.support.markers import long

WIDTH = 150


def laid_out(schedule):
    boxes, arrows = diagram(schedule)
    sizes = [(WIDTH - index % 3 * 20, 30 + index % 2 * 20) for index in range(len(boxes))]
    return lay_out(sizes, [arrow[:2] for arrow in arrows])


def test_edges_run_down_and_nothing_in_a_row_overlaps():
    for seed in range(40):
        layout = laid_out(plan(random_graph(seed, node_count=25), queues=1 + seed % 2))
        rows, routes = {}, list(filter(None, layout.routes))
        for place in {*layout.boxes, *(place for route in routes for place in route)}:
            rows.setdefault(place.y, []).append(place)
            assert place.width / 2 < place.x < layout.width - place.width / 2
            assert 0 < place.y < layout.height - place.height
        for row in rows.values():
            for left, right in pairwise(sorted(row, key=lambda place: place.x)):
                assert left.x + left.width / 2 < right.x - right.width / 2
        below = dict(pairwise(sorted(rows)))
        for route in routes:
            for upper, lower in pairwise(route):
                assert upper.y + upper.height < lower.y == below[upper.y]


@pytest.mark.parametrize(
    ("tasks", "limit"), [(network(200), None), (slices(100), None), (slices(100), 4096)]
)
def test_large_graphs_grow_downwards_only(tasks, limit):
    assert laid_out(plan(tasks, workspace_limit=limit)).width < (ROW_CAPACITY + 1) * WIDTH


@pytest.mark.parametrize(
    "make", [training, *(pytest.param(make, marks=long) for make in (fork_join, network))]
)
def test_a_page_takes_work_and_bytes_in_proportion_to_its_nodes(make):
    def cost(nodes):
        runs, lines = [simulated_run(plan(in_layers(make(nodes), 2), queues=1))], [0]

        def count(*_):
            lines[0] += 1
            return count

        earlier = sys.gettrace()
        sys.settrace(count)
        try:
            size = len(timeline_html(runs))
        finally:
            sys.settrace(earlier)
        return np.array([lines[0], size]) / len(runs[0].nodes)

    assert (cost(600) < 1.15 * cost(120)).all()


def test_a_folded_graph_has_a_box_for_each_layer_and_no_edges_within_one():
    boxes, arrows = diagram(plan(in_layers(slices(2), 2, fused=("a", "b"))), folded=True)
    assert [box.lines[0] for box in boxes] == ["x", "layer0 (2 nodes)", "layer1 (2 nodes)", "y"]
    assert boxes[1].lines[1:] == ["conv 3x3 8->8 on 1x4x4", "direct (estimated), +2 fused"]
    assert [arrow[:2] for arrow in arrows] == [(0, 1), (0, 2), (1, 3), (2, 3)]


def test_only_the_last_writers_point_at_an_output():
    tasks, x, y = with_ends()
    add(tasks, "zero", write(y))
    for tile in range(2):
        add(tasks, f"tile{tile}", read(x), update(y, (("tile", tile),)))
    boxes, arrows = diagram(plan(tasks))
    pairs = {(boxes[arrow.source].lines[0], boxes[arrow.target].lines[0]) for arrow in arrows}
    assert {source for source, target in pairs if target == "y"} == {"tile0", "tile1"}
    assert {target for source, target in pairs if source == "x"} == {"tile0", "tile1"}


@pytest.mark.parametrize(("count", "ovals"), [(MOST_OVALS,) * 2, (MOST_OVALS + 1, 0)])
def test_many_constants_are_left_out(count, ovals):
    tasks = TaskGraph()
    for index in range(count):
        constant = tasks.tensor(f"w{index}", (1,), np.dtype("uint8"), Role.CONSTANT, b"0")
        add(tasks, f"node{index}", read(constant))
    boxes, _ = diagram(plan(tasks))
    assert sum(not box.steps for box in boxes) == ovals
