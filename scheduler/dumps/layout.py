"""Lays a directed acyclic graph out in rows, with its edges running down between the boxes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

ROW_CAPACITY = 6
LONGEST_ROUTE = 16
"""In rows. Longer edges would cost a place in each row, and the eye could not follow them."""
_ROW_GAP = 26
_COLUMN_GAP = 18
_MARGIN = 14
_SWEEPS = 6


@dataclass(eq=False)
class Place:
    """A box, or a point of no width where long edges cross a row. `x` is its centre."""

    width: float = 0.0
    height: float = 0.0
    x: float = 0.0
    y: float = 0.0
    row_height: float = 0.0
    above: list["Place"] = field(default_factory=list, repr=False)
    below: list["Place"] = field(default_factory=list, repr=False)


class Layout(NamedTuple):
    boxes: list[Place]
    routes: list[list[Place] | None]
    """For each edge, the places that it visits, both ends included. None if it is too long."""
    width: float
    height: float


def lay_out(sizes: Sequence[tuple[float, float]], edges: Sequence[tuple[int, int]]) -> Layout:
    """Boxes are in topological order, each with a (width, height)."""
    boxes = [Place(*size) for size in sizes]
    row_of = _assign_rows(len(boxes), edges)
    rows: list[list[Place]] = [[] for _ in range(max(row_of, default=-1) + 1)]
    for box, number in zip(boxes, row_of, strict=True):
        rows[number].append(box)
    routes = _route(boxes, edges, row_of, rows)
    rows = [row for row in rows if row]
    _arrange(rows)

    places = [place for row in rows for place in row]
    left = min((place.x - place.width / 2 for place in places), default=0.0)
    for place in places:
        place.x += _MARGIN - left
    top = bottom = float(_MARGIN)
    for row in rows:
        height = max(place.height for place in row)
        for place in row:
            place.y, place.row_height = top, height
        # Edges that travel far sideways need more room to be told apart.
        reach = max((abs(end.x - place.x) for place in row for end in place.below), default=0.0)
        bottom = top + height
        top = bottom + _ROW_GAP + min(reach / 16, _ROW_GAP)
    right = max((place.x + place.width / 2 for place in places), default=0.0)
    return Layout(boxes, routes, right + _MARGIN, bottom + _MARGIN)


def _assign_rows(count: int, edges: Sequence[tuple[int, int]]) -> list[int]:
    """The highest row with room, after which boxes sink if that shortens their edges."""
    parents: list[list[int]] = [[] for _ in range(count)]
    children: list[list[int]] = [[] for _ in range(count)]
    for source, target in edges:
        parents[target].append(source)
        children[source].append(target)
    row_of: list[int] = []
    filled: Counter[int] = Counter()
    skips: dict[int, int] = {}  # from a full row, past others that are full
    for box in range(count):
        row = max((row_of[parent] + 1 for parent in parents[box]), default=0)
        passed = []
        while filled[row] >= ROW_CAPACITY:
            passed.append(row)
            row = skips.get(row, row + 1)
        skips.update(dict.fromkeys(passed, row))
        row_of.append(row)
        filled[row] += 1

    # Side inputs, such as weights and the nodes that pack them, belong next to their consumer.
    is_side: list[bool] = []
    for box in range(count):
        feeds = (is_side[parent] and len(children[parent]) == 1 for parent in parents[box])
        is_side.append(bool(children[box]) and all(feeds))
    for box in reversed(range(count)):
        if is_side[box]:
            filled[row_of[box]] -= 1
            near = range(min(row_of[child] for child in children[box]) - 1, row_of[box], -1)
            free = (row for row in near[:LONGEST_ROUTE] if filled[row] < ROW_CAPACITY)
            row_of[box] = next(free, row_of[box])
            filled[row_of[box]] += 1
    return row_of


def _route(
    boxes: list[Place], edges: Sequence[tuple[int, int]], row_of: list[int], rows: list[list[Place]]
) -> list[list[Place] | None]:
    """Add a place wherever an edge crosses a row. Edges with a common end share theirs."""
    fan_out = Counter(source for source, _ in edges)
    fan_in = Counter(target for _, target in edges)
    crossings: dict[tuple[int, int], Place] = {}
    links: dict[tuple[Place, Place], None] = {}
    routes: list[list[Place] | None] = []
    for source, target in edges:
        if row_of[target] - row_of[source] > LONGEST_ROUTE:
            routes.append(None)
            continue
        shared_end = target if fan_in[target] > fan_out[source] else source
        route = [boxes[source]]
        for row in range(row_of[source] + 1, row_of[target]):
            if (shared_end, row) not in crossings:
                crossings[shared_end, row] = Place()
                rows[row].append(crossings[shared_end, row])
            route.append(crossings[shared_end, row])
        route.append(boxes[target])
        links.update(dict.fromkeys(pairwise(route)))
        routes.append(route)
    for upper, lower in links:
        upper.below.append(lower)
        lower.above.append(upper)
    return routes


def _arrange(rows: list[list[Place]]) -> None:
    """Sweep down and up, drawing each place towards its neighbours in the row before."""
    widest = max((sum(place.width + _COLUMN_GAP for place in row) for row in rows), default=0.0)
    for row in rows:
        _settle(row, [0.0] * len(row), widest / 2)
    for sweep in range(_SWEEPS + 1):
        downwards = sweep % 2 == 0
        for row in rows if downwards else reversed(rows):
            wishes = {place: _wish(place, downwards) for place in row}
            row.sort(key=wishes.__getitem__)
            _settle(row, [wishes[place] for place in row], widest / 2)


def _wish(place: Place, downwards: bool) -> float:
    neighbours = place.above if downwards else place.below
    return fmean([other.x for other in neighbours]) if neighbours else place.x


def _settle(row: list[Place], wishes: list[float], bound: float) -> None:
    """Move the places as near to `wishes` as their order and widths allow.

    They stay within `bound` of the axis, or a long graph would drift sideways.
    """
    packed = [0.0]
    for left, right in pairwise(row):
        packed.append(packed[-1] + (left.width + right.width) / 2 + _COLUMN_GAP)
    # Places that would collide move as one block, by the mean of the shifts that they wish for.
    blocks: list[tuple[float, int]] = []
    for wish, position in zip(wishes, packed, strict=True):
        total, count = wish - position, 1
        while blocks and blocks[-1][0] / blocks[-1][1] > total / count:
            more_total, more_count = blocks.pop()
            total, count = total + more_total, count + more_count
        blocks.append((total, count))
    shifts = [total / count for total, count in blocks for _ in range(count)]
    least, most = row[0].width / 2 - bound, bound - packed[-1] - row[-1].width / 2
    for place, position, shift in zip(row, packed, shifts, strict=True):
        place.x = position + min(max(shift, least), most)
