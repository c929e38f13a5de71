"""The workspace map and the timeline, as inline SVG."""

import math
from collections.abc import Iterator, Sequence

from graphconv.scheduler.dumps import labels
from graphconv.scheduler.dumps.graph_picture import CHARACTER_WIDTH, clipped
from graphconv.scheduler.dumps.markup import Markup, element, lines, svg
from graphconv.scheduler.dumps.trace import lanes, spans
from graphconv.scheduler.plan.schedule import Schedule
from graphconv.scheduler.plan.timeline import RunTimes

_LEFT, _TOP, _RIGHT, _BOTTOM = 84.0, 10.0, 40.0, 42.0
_WIDTH = 1000.0
_MAP_HEIGHT = 240.0
_LANE_HEIGHT = 30.0
_NAMED_STEPS = 12
_COPY_COLOUR = "#e3e6ea"


def _ticks(end: float, least_step: float = 0.0) -> Iterator[float]:
    """Up to eleven round values from zero to `end`."""
    power = 10.0 ** math.floor(math.log10(end / 10))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if end <= 10 * power * factor)
    step = max(step, least_step)
    return (index * step for index in range(int(end / step) + 1))


def _bar(
    frame: tuple[float, float, float, float],
    colour: str,
    tooltip: Sequence[str],
    **attributes: str | None,
) -> Markup:
    """A rectangle that shows the first line of its tooltip if there is room."""
    x, y, width, height = frame
    size = {"width": max(width, 1.0), "height": max(height, 1.0)}
    parts = [element("title", lines(*tooltip)), element("rect", x=x, y=y, **size, fill=colour)]
    room = int((width - 4) / CHARACTER_WIDTH)
    if height >= 12 and room >= min(len(tooltip[0]), 7):
        name = clipped(tooltip[0], max(room, 1))
        parts.append(element("text", name, x=x + width / 2, y=y + height / 2 + 4))
    return element("g", *parts, **attributes)


def _left_label(text: str, y: float) -> Markup:
    return element("text", text, x=_LEFT - 8, y=y + 4, class_="left")


def _chart(label: str, height: float, axis: str, parts: Sequence[Markup]) -> Markup:
    frame = element("rect", x=_LEFT, y=_TOP, width=_WIDTH, height=height, class_="frame")
    caption = element("text", axis, x=_LEFT + _WIDTH / 2, y=_TOP + height + 35)
    size = _LEFT + _WIDTH + _RIGHT, _TOP + height + _BOTTOM
    return svg(*size, label, frame, *parts, caption, class_="chart")


def workspace_map(schedule: Schedule) -> Markup:
    """Each temporary from its first step to its last, at its offset. There must be one."""
    steps = schedule.steps
    index_of = {step.node.name: index for index, step in enumerate(steps)}
    step_width = _WIDTH / len(steps)
    scale = _MAP_HEIGHT / schedule.workspace_bytes
    floor = _TOP + _MAP_HEIGHT

    offsets = (schedule.workspace_bytes * quarter // 4 for quarter in range(5))
    parts = [_left_label(labels.byte_size(offset), floor - offset * scale) for offset in offsets]
    if len(steps) <= _NAMED_STEPS:
        room = int(step_width / CHARACTER_WIDTH) - 1
        marks = {index: clipped(name, room) for name, index in index_of.items()}
    else:
        marks = {int(tick): str(int(tick)) for tick in _ticks(len(steps) - 1, least_step=1)}
    for index, text in marks.items():
        parts.append(element("text", text, x=_LEFT + (index + 0.5) * step_width, y=floor + 16))

    for name, buffer in schedule.buffers.items():
        users = [index_of[user] for user in buffer.users]
        frame = (
            _LEFT + min(users) * step_width,
            floor - (buffer.offset + buffer.size) * scale,
            (max(users) - min(users) + 1) * step_width,
            buffer.size * scale,
        )
        tooltip = (
            name,
            labels.tensor_type(schedule.tasks.tensors[name]),
            f"{labels.byte_size(buffer.size)} at offset {buffer.offset}",
            f"from {buffer.users[0]} to {buffer.users[-1]}",
        )
        colour = labels.queue_colour(steps[min(users)].queue)
        used_by = " ".join(map(str, users))
        parts.append(_bar(frame, colour, tooltip, class_="buffer", data_users=used_by))
    return _chart("The workspace", _MAP_HEIGHT, "steps, in enqueue order", parts)


def timeline_chart(runs: Sequence[RunTimes]) -> Markup:
    """A lane for each queue and each direction of copy. Something must have been measured."""
    measured = list(spans(runs))
    tops = {name: _TOP + row * _LANE_HEIGHT for row, name in enumerate(lanes(measured))}
    origin_ms = min(span.time.start_ms for span in measured)
    length_ms = max(max(span.time.end_ms for span in measured) - origin_ms, 1e-6)
    scale = _WIDTH / length_ms
    height = len(tops) * _LANE_HEIGHT

    parts = [_left_label(name, top + _LANE_HEIGHT / 2) for name, top in tops.items()]
    for tick in _ticks(length_ms):
        x = _LEFT + tick * scale
        parts.append(element("path", d=f"M{x:.1f} {_TOP}v{height}", class_="grid"))
        parts.append(element("text", f"{tick:g}", x=x, y=_TOP + height + 16))
    for span in measured:
        time = span.time
        x = _LEFT + (time.start_ms - origin_ms) * scale
        frame = x, tops[span.lane] + 4, time.duration_ms * scale, _LANE_HEIGHT - 8
        tooltip = (
            time.name,
            f"{time.kind}, {time.duration_ms:.3f} ms",
            f"run {span.run}: {runs[span.run].title}",
        )
        colour = _COPY_COLOUR if span.is_copy else labels.queue_colour(time.queue)
        parts.append(_bar(frame, colour, tooltip, class_="span" + " critical" * span.critical))
    return _chart("The timeline", height, "milliseconds", parts)
