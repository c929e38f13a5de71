"""Draws a schedule's graph as inline SVG, without Graphviz."""

from collections.abc import Sequence, Set
from itertools import pairwise
from typing import NamedTuple

from graphconv.scheduler.dumps.diagram import Arrow, Box, diagram
from graphconv.scheduler.dumps.labels import heat_colour, printable
from graphconv.scheduler.dumps.layout import Place, lay_out
from graphconv.scheduler.dumps.markup import Markup, element, lines, listed, svg
from graphconv.scheduler.plan.schedule import Schedule

CHARACTER_WIDTH = 6.7  # of page.css's 11-pixel monospace type
_LINE_HEIGHT = 14
_PADDING = 8
_LONGEST_LINE = 48
_MOST_FAR_ENDS = 12
_HEALTHY, _SPOILED, _BAD = "#eef1f5", "#fcdcdc", "#ff8f8f"
_HEAD = 6


def clipped(text: str, length: int) -> str:
    """`text` without its middle, if it is too long. Names tend to differ at their ends."""
    text = printable(text)
    if len(text) <= length:
        return text
    tail = (length - 1) // 2
    return f"{text[: length - 1 - tail]}…{text[len(text) - tail :]}"


class Overlay(NamedTuple):
    """What a profile or a debug report knows of each step."""

    times_ms: Sequence[float] = ()
    heat: Sequence[float] = ()
    """Its time over that of the profile's slowest layer."""
    critical: Set[int] = frozenset()
    spoiled: Set[int] | None = None
    """Those with a NaN or an infinity."""
    bad: int | None = None

    def painted(self, box: Box) -> Box:
        if box.steps and self.times_ms:
            name = f"{box.lines[0]}  {sum(self.times_ms[step] for step in box.steps):.3f} ms"
            return box._replace(lines=[name, *box.lines[1:]], colour=self.colour(box.steps))
        if box.steps and self.spoiled is not None:
            colour = _HEALTHY if self.spoiled.isdisjoint(box.steps) else _SPOILED
            return box._replace(colour=_BAD if self.bad in box.steps else colour)
        return box

    def colour(self, steps: range) -> str:
        return heat_colour(sum(self.heat[step] for step in steps))

    def style(self, steps: range) -> str:
        is_bad = self.bad is not None and self.bad in steps
        return " critical" * (not self.critical.isdisjoint(steps)) + " bad" * is_bad


def graph_picture(schedule: Schedule, overlay: Overlay, *, folded: bool) -> Markup:
    boxes, arrows = diagram(schedule, folded=folded)
    names = [box.lines[0] for box in boxes]
    boxes = list(map(overlay.painted, boxes))
    sizes = [
        (
            max(len(clipped(line, _LONGEST_LINE)) for line in box.lines) * CHARACTER_WIDTH
            + _PADDING * (2 if box.steps else 4),
            len(box.lines) * _LINE_HEIGHT + _PADDING,
        )
        for box in boxes
    ]
    layout = lay_out(sizes, [(arrow.source, arrow.target) for arrow in arrows])
    parts = []
    far_ends: dict[tuple[int, bool], list[int]] = {}
    for arrow, route in zip(arrows, layout.routes, strict=True):
        if route:
            parts.append(_arrow(arrow, route, boxes))
        elif arrow.buffers:
            far_ends.setdefault((arrow.source, True), []).append(arrow.target)
            far_ends.setdefault((arrow.target, False), []).append(arrow.source)
    for box, place in zip(boxes, layout.boxes, strict=True):
        parts.append(_box(box, place, "node" + overlay.style(box.steps) if box.steps else "tensor"))
    for (own, leaves), ends in far_ends.items():
        tooltip = [f"{'to' if leaves else 'from'} {names[end]}" for end in ends]
        parts.append(_dot(layout.boxes[own], leaves, tooltip, boxes[ends[0]].steps))
    style = "graph folded" if folded else "graph"
    return svg(layout.width, layout.height, "The task graph", *parts, class_=style)


def _dot(place: Place, leaves: bool, tooltip: Sequence[str], steps: range) -> Markup:
    """Stands for the edges at one side of a box that are too long to draw."""
    x, y = place.x + place.width / 2 - 12, place.y + place.height * leaves
    title = element(
        "title", lines(*tooltip[:_MOST_FAR_ENDS], *["…"] * (len(tooltip) > _MOST_FAR_ENDS))
    )
    return element("circle", title, cx=x, cy=y, r=4.5, class_="far", data_go=listed(steps) or None)


def _box(box: Box, place: Place, style: str) -> Markup:
    outline = element(
        "rect",
        x=place.x - place.width / 2,
        y=place.y,
        width=place.width,
        height=place.height,
        rx=5 if box.steps else place.height / 2,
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
    tooltip = element("title", lines(*box.lines))
    return element(
        "g", tooltip, outline, *texts, class_=style, data_steps=listed(box.steps) or None
    )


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
        data_steps=listed([*boxes[arrow.source].steps[-1:], *boxes[arrow.target].steps[:1]]),
    )
