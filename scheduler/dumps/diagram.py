"""What a picture of a schedule holds, whoever lays it out."""

from collections import Counter
from typing import NamedTuple

from graphconv.scheduler.dumps import labels
from graphconv.scheduler.plan.layers import Layer
from graphconv.scheduler.plan.schedule import Schedule
from graphconv.scheduler.plan.tasks import Role, Tensor

MOST_OVALS = 8
"""A network's weights or gradients would crowd out its nodes, so past this none is drawn."""


class Box(NamedTuple):
    """A node, a layer, or a tensor that enters or leaves the graph, which has no steps."""

    lines: list[str]
    steps: range = range(0)
    colour: str = "#ffffff"


class Arrow(NamedTuple):
    source: int
    target: int
    buffers: tuple[str, ...]


def main_step(schedule: Schedule, steps: range) -> int:
    """Of a layer's steps, the one that does most: its GEMM if it has any."""
    nodes = {index: schedule.steps[index].node for index in steps}
    return max(steps, key=lambda index: (nodes[index].kind == "gemm", nodes[index].estimate_s))


def _layer_lines(layer: Layer) -> list[str]:
    notes = [labels.solver(layer), f"+{len(layer.fused)} fused" * bool(layer.fused)]
    lines = [f"{layer.operation} {layer.geometry}".rstrip(), ", ".join(filter(None, notes))]
    return list(filter(None, lines))


def _step_boxes(schedule: Schedule, folded: bool) -> list[Box]:
    boxes = []
    for layer, steps in schedule.layers:
        if folded:
            name = layer.name + f" ({len(steps)} nodes)" * (len(steps) > 1)
            colour = labels.queue_colour(schedule.steps[steps[-1]].queue)
            boxes.append(Box([name, *_layer_lines(layer)], steps, colour))
            continue
        main = main_step(schedule, steps)
        for index in steps:
            node, queue = schedule.steps[index].node, schedule.steps[index].queue
            said = _layer_lines(layer) if index == main and node.layer else []
            lines = [node.name, *said, f"{node.kernel}, queue {queue}", *labels.results(node)]
            boxes.append(Box(lines, range(index, index + 1), labels.queue_colour(queue)))
    return boxes


def diagram(schedule: Schedule, *, folded: bool = False) -> tuple[list[Box], list[Arrow]]:
    """Boxes in topological order, and arrows between their indices. Folded, a layer is one box."""
    boxes: list[Box] = []
    arrows: dict[tuple[int, int], dict[str, None]] = {}
    node_boxes: dict[str, int] = {}
    input_boxes: dict[str, int] = {}
    writers: dict[str, dict[int, None]] = {}
    counts = Counter(tensor.role for tensor in schedule.tasks.tensors.values())
    drawn = {role for role in Role if counts[role] <= MOST_OVALS}

    def add(box: Box) -> int:
        boxes.append(box)
        return len(boxes) - 1

    def add_tensor(tensor: Tensor) -> int:
        return add(Box([tensor.name, labels.tensor_type(tensor)]))

    def link(source: int, target: int, *buffers: str) -> None:
        if source != target:
            arrows.setdefault((source, target), {}).update(dict.fromkeys(buffers))

    for box in _step_boxes(schedule, folded):
        nodes = [schedule.steps[index].node for index in box.steps]
        ends = [use for node in nodes for use in node.accesses if use.tensor.role in drawn]
        given = [use.tensor for use in ends if use.tensor.role in (Role.INPUT, Role.CONSTANT)]
        for tensor in given:
            if tensor.name not in input_boxes:
                input_boxes[tensor.name] = add_tensor(tensor)
        own = add(box)
        node_boxes.update((node.name, own) for node in nodes)
        for tensor in given:
            link(input_boxes[tensor.name], own, tensor.name)
        for use in ends:
            if use.writes and use.tensor.role is Role.OUTPUT:
                writers.setdefault(use.tensor.name, {})[own] = None

    for edge in schedule.edges:
        link(node_boxes[edge.source], node_boxes[edge.target], *edge.buffers)
    # A write that another node builds on reaches the output by way of that node.
    passed_on = {
        (source, name)
        for (source, target), names in arrows.items()
        for name in names
        if target in writers.get(name, ())
    }
    for name, sources in writers.items():
        output = add_tensor(schedule.tasks.tensors[name])
        for source in sources:
            if (source, name) not in passed_on:
                link(source, output, name)
    return boxes, [Arrow(*ends, tuple(names)) for ends, names in arrows.items()]
