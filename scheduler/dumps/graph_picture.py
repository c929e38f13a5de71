"""Draws a schedule's graph as inline SVG, without Graphviz."""

from collections.abc import Container
from itertools import pairwise

from graphconv.scheduler.dumps.diagram import Arrow, Box, diagram
from graphconv.scheduler.dumps.labels import printable
from graphconv.scheduler.dumps.layout import Place, lay_out
from graphconv.scheduler.dumps.markup import Markup, element, lines, svg
from graphconv.scheduler.plan.schedule import Schedule

CHARACTER_WIDTH = 6.7  # of page.css's 11-pixel monospace type
_LINE_HEIGHT = 14
_PADDING = 8
_LONGEST_LINE = 44
_HEAD = 6


def clipped(text: str, length: int) -> str:
    """`text` without its middle, if it is too long. Names tend to differ at their ends."""
    text = printable(text)
    if len(text) <= length:
        return text
    tail = (length - 1) // 2
    return f"{text[: length - 1 - tail]}…{text[len(text) - tail :]}"


def graph_picture(schedule: Schedule, critical: Container[str] = ()) -> Markup:
    """`critical` names the nodes to outline."""
    boxes, arrows = diagram(schedule)
    sizes = [
        (
            max(len(clipped(line, _LONGEST_LINE)) for line in box.lines) * CHARACTER_WIDTH
            + _PADDING * (4 if box.step is None else 2),
            len(box.lines) * _LINE_HEIGHT + _PADDING,
        )
        for box in boxes
    ]
    layout = lay_out(sizes, [(arrow.source, arrow.target) for arrow in arrows])
    return svg(
        layout.width,
        layout.height,
        "The task graph",
        *(_arrow(arrow, route, boxes) for arrow, route in zip(arrows, layout.routes, strict=True)),
        *(
            _box(box, place, box.step is not None and box.lines[0] in critical)
            for box, place in zip(boxes, layout.boxes, strict=True)
        ),
        class_="graph",
    )


def _box(box: Box, place: Place, critical: bool) -> Markup:
    outline = element(
        "rect",
        x=place.x - place.width / 2,
        y=place.y,
        width=place.width,
        height=place.height,
        rx=place.height / 2 if box.step is None else 5,
        fill=box.colour,
    )
    texts = (
        element(
            "text",
            clipped(line, _LONGEST_LINE),
            x=place.x,
            y=place.y + (row + 1) * _LINE_HEIGHT + 1,
            class_=None if row else "name",
        )
        for row, line in enumerate(box.lines)
    )
    style = "tensor" if box.step is None else "node critical" if critical else "node"
    tooltip = element("title", lines(*box.lines))
    return element("g", tooltip, outline, *texts, class_=style, data_step=box.step)


def _port(place: Place, towards: Place) -> float:
    """Where an edge meets a box: nearer the side that it heads for, so that edges stay apart."""
    reach = place.width / 3
    return place.x + max(-reach, min((towards.x - place.x) / 6, reach))


def _arrow(arrow: Arrow, route: list[Place], boxes: list[Box]) -> Markup:
    first, last = route[0], route[-1]
    path = f"M{_port(first, route[1]):.0f} {first.y + first.height:.0f}"
    for upper, lower in pairwise(route):
        start_x, end_x = _port(upper, lower), _port(lower, upper)
        start_y, end_y = upper.y + upper.row_height, lower.y - _HEAD * (lower is last)
        middle = (start_y + end_y) / 2
        path += f"V{start_y:.0f}C{start_x:.0f} {middle:.0f} {end_x:.0f} {middle:.0f}"
        path += f" {end_x:.0f} {end_y:.0f}"
    head = f"M{_port(last, route[-2]):.0f} {last.y:.0f}l-3.5 -{_HEAD}h7z"
    return element(
        "g",
        element("title", ", ".join(arrow.buffers) or "reuse of memory"),
        element("path", d=path, class_="line"),
        element("path", d=head, class_="head"),
        class_="edge" if arrow.buffers else "edge reuse",
        data_from=boxes[arrow.source].step,
        data_to=boxes[arrow.target].step,
    )
