"""The workspace map and the timeline."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice

from graphconv.scheduler.dumps import labels
from graphconv.scheduler.dumps.graph_picture import CHARACTER_WIDTH, Overlay, clipped
from graphconv.scheduler.dumps.markup import Markup, element, lines, listed, svg
from graphconv.scheduler.dumps.trace import lanes, spans
from graphconv.scheduler.plan.schedule import Schedule
from graphconv.scheduler.plan.timeline import RunTimes, runs_by_plan

MOST_SPANS = 50_000
"""A browser labours under more. The trace has them all."""

_LEFT, _TOP, _RIGHT, _BOTTOM = 84.0, 10.0, 40.0, 42.0
_WIDTH = 1000.0
_MAP_HEIGHT = 240.0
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
    steps, index_of = schedule.steps, schedule.step_of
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
        links = {"data_steps": listed(users), "data_go": str(min(users))}
        parts.append(_bar(frame, colour, tooltip, class_="buffer", **links))
    return _chart("The workspace", _MAP_HEIGHT, "steps, in enqueue order", parts)


def _layer_colours(schedule: Schedule, overlay: Overlay) -> list[str]:
    """For each step, that of its layer."""
    return [each for _, steps in schedule.layers for each in [overlay.colour(steps)] * len(steps)]


def timeline_chart(runs: Sequence[RunTimes], overlays: Sequence[Overlay]) -> Markup:
    """A lane for each queue and each direction of copy. Something must have been measured.

    `overlays` go by `runs_by_plan`. Places are percentages, so that a wider track is a zoom.
    """
    groups = runs_by_plan(runs)
    plans = {(group[0].title, group[0].schedule): number for number, group in enumerate(groups)}
    colours = [
        _layer_colours(group[0].schedule, overlay)
        for group, overlay in zip(groups, overlays, strict=True)
    ]
    measured = list(islice(spans(runs), MOST_SPANS))
    origin_ms = min(span.time.start_ms for span in measured)
    length_ms = max(max(span.time.end_ms for span in measured) - origin_ms, 1e-6)

    bars: dict[str, list[Markup]] = {name: [] for name in lanes(measured)}
    for span in measured:
        time, run = span.time, runs[span.run]
        plan = plans[run.title, run.schedule]
        step = None if span.is_copy else run.schedule.step_of[time.name]
        left, width = (time.start_ms - origin_ms) / length_ms, time.duration_ms / length_ms
        colour = _COPY_COLOUR if step is None else colours[plan][step]
        bars[span.lane].append(
            element(
                "div",
                time.name,
                class_="span" + " critical" * (span.critical and run.schedule.queue_count > 1),
                style=f"left:{left:.6%};width:{width:.6%};background:{colour}",
                title=f"{time.name}: {time.duration_ms:.3f} ms, in run {span.run}",
                data_plan=plan,
                data_steps=step,
            )
        )
    ticks = (
        element("span", f"{t:g} ms", style=f"left:{t / length_ms:.2%}") for t in _ticks(length_ms)
    )
    rows = (element("div", *own, class_="lane") for own in bars.values())
    axis = element("div", *ticks, class_="axis")
    track = element("div", *rows, axis, class_="track", data_ms=repr(length_ms))
    names = [element("div", name, class_="lane") for name in bars]
    if len(measured) == MOST_SPANS:
        names.append(element("div", f"first {MOST_SPANS:,}"))
    parts = element("div", *names, class_="names"), element("div", track, class_="pane")
    return element("div", *parts, class_="timeline")
