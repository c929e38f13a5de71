from itertools import pairwise

import numpy as np
import pytest

from graphconv.scheduler.dumps.diagram import MOST_CONSTANTS, diagram
from graphconv.scheduler.dumps.layout import ROW_CAPACITY, lay_out
from graphconv.scheduler.plan.tasks import Role, TaskGraph, read, update, write
from tests.scheduler.graphs import add, network, plan, random_graph, slices, with_ends

WIDTH = 150


def laid_out(schedule):
    boxes, arrows = diagram(schedule)
    sizes = [(WIDTH - index % 3 * 20, 30 + index % 2 * 20) for index in range(len(boxes))]
    return lay_out(sizes, [arrow[:2] for arrow in arrows])


def test_edges_run_down_and_nothing_in_a_row_overlaps():
    for seed in range(40):
        layout = laid_out(plan(random_graph(seed, node_count=25), queues=1 + seed % 2))
        rows = {}
        for place in {*layout.boxes, *(place for route in layout.routes for place in route)}:
            rows.setdefault(place.y, []).append(place)
            assert place.width / 2 < place.x < layout.width - place.width / 2
            assert 0 < place.y < layout.height - place.height
        for row in rows.values():
            for left, right in pairwise(sorted(row, key=lambda place: place.x)):
                assert left.x + left.width / 2 < right.x - right.width / 2
        below = dict(pairwise(sorted(rows)))
        for route in layout.routes:
            for upper, lower in pairwise(route):
                assert upper.y + upper.height < lower.y == below[upper.y]


@pytest.mark.parametrize(
    ("tasks", "limit"), [(network(200), None), (slices(100), None), (slices(100), 4096)]
)
def test_large_graphs_grow_downwards_only(tasks, limit):
    assert laid_out(plan(tasks, workspace_limit=limit)).width < (ROW_CAPACITY + 1) * WIDTH


def test_only_the_last_writers_point_at_an_output():
    tasks, x, y = with_ends()
    add(tasks, "zero", write(y))
    for tile in range(2):
        add(tasks, f"tile{tile}", read(x), update(y, (("tile", tile),)))
    boxes, arrows = diagram(plan(tasks))
    pairs = {(boxes[arrow.source].lines[0], boxes[arrow.target].lines[0]) for arrow in arrows}
    assert {source for source, target in pairs if target == "y"} == {"tile0", "tile1"}
    assert {target for source, target in pairs if source == "x"} == {"tile0", "tile1"}


@pytest.mark.parametrize(("count", "ovals"), [(MOST_CONSTANTS,) * 2, (MOST_CONSTANTS + 1, 0)])
def test_many_constants_are_left_out(count, ovals):
    tasks = TaskGraph()
    for index in range(count):
        constant = tasks.tensor(f"w{index}", (1,), np.dtype("uint8"), Role.CONSTANT, b"0")
        add(tasks, f"node{index}", read(constant))
    boxes, _ = diagram(plan(tasks))
    assert sum(box.step is None for box in boxes) == ovals
