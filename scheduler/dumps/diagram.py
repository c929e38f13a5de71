"""What a picture of a schedule holds, whoever lays it out."""

from typing import NamedTuple

from graphconv.scheduler.dumps import labels
from graphconv.scheduler.plan.schedule import Schedule
from graphconv.scheduler.plan.tasks import Role, Tensor

MOST_CONSTANTS = 8
"""A network's weights would crowd out its nodes, so with more than this none is drawn."""


class Box(NamedTuple):
    """A node, or a tensor that enters or leaves the graph."""

    lines: list[str]
    step: int | None = None
    colour: str = "#ffffff"


class Arrow(NamedTuple):
    source: int
    target: int
    buffers: tuple[str, ...]


def diagram(schedule: Schedule) -> tuple[list[Box], list[Arrow]]:
    """Boxes in topological order, and arrows between their indices."""
    boxes: list[Box] = []
    arrows: list[Arrow] = []
    node_boxes: dict[str, int] = {}
    input_boxes: dict[str, int] = {}
    writers: dict[str, list[int]] = {}
    constants = sum(tensor.role is Role.CONSTANT for tensor in schedule.tasks.tensors.values())
    drawn = (Role.INPUT,) if constants > MOST_CONSTANTS else (Role.INPUT, Role.CONSTANT)

    def add(box: Box) -> int:
        boxes.append(box)
        return len(boxes) - 1

    def add_tensor(tensor: Tensor) -> int:
        return add(Box([tensor.name, labels.tensor_type(tensor)]))

    for index, step in enumerate(schedule.steps):
        node = step.node
        tensors = {access.tensor.name: access.tensor for access in node.accesses}
        given = [name for name in tensors if tensors[name].role in drawn]
        for name in given:
            if name not in input_boxes:
                input_boxes[name] = add_tensor(tensors[name])
        lines = [node.name, f"{node.kernel}, queue {step.queue}", *labels.results(node)]
        box = node_boxes[node.name] = add(Box(lines, index, labels.queue_colour(step.queue)))
        arrows += [Arrow(input_boxes[name], box, (name,)) for name in given]
        for name in dict.fromkeys(access.tensor.name for access in node.accesses if access.writes):
            if tensors[name].role is Role.OUTPUT:
                writers.setdefault(name, []).append(box)

    for edge in schedule.edges:
        arrows.append(Arrow(node_boxes[edge.source], node_boxes[edge.target], edge.buffers))
    # A write that another node builds on reaches the output by way of that node.
    passed_on = {
        (arrow.source, name)
        for arrow in arrows
        for name in arrow.buffers
        if arrow.target in writers.get(name, ())
    }
    for name, sources in writers.items():
        box = add_tensor(schedule.tasks.tensors[name])
        arrows += [Arrow(at, box, (name,)) for at in sources if (at, name) not in passed_on]
    return boxes, arrows
