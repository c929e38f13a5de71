"""The words and figures that every dump shares."""

from collections.abc import Iterable

from graphconv.scheduler.plan.layers import Layer
from graphconv.scheduler.plan.schedule import Schedule
from graphconv.scheduler.plan.tasks import Access, Node, Tensor
from graphconv.scheduler.plan.timeline import NodeTime

_QUEUE_COLOURS = ("#cfe3fb", "#fde2c0", "#cdeccf", "#e6d7f7", "#fbf1b5", "#c8eeee", "#f9d3e3")
_COLD, _HOT = (255, 251, 235), (249, 125, 50)


def printable(text: str) -> str:
    """`text` on one line, with control characters spelled as Python spells them."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def queue_colour(queue: int) -> str:
    return _QUEUE_COLOURS[queue % len(_QUEUE_COLOURS)]


def heat_colour(heat: float) -> str:
    """From cream at 0 to orange at 1. The root keeps the many small times apart."""
    weight = min(heat, 1) ** 0.6
    return "#" + "".join(
        f"{round(a + (b - a) * weight):02x}" for a, b in zip(_COLD, _HOT, strict=True)
    )


def solver(layer: Layer) -> str:
    return (
        f"{layer.solver} ({'measured' if layer.measured else 'estimated'})" if layer.solver else ""
    )


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def byte_size(count: int) -> str:
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >> power:
            return f"{count / 2**power:.1f} {unit}"
    return f"{count} B"


def dimensions(sizes: Iterable[int] | None) -> str:
    return "auto" if sizes is None else "x".join(map(str, sizes)) or "scalar"


def tensor_type(tensor: Tensor) -> str:
    return f"{tensor.dtype.name} {dimensions(tensor.shape)}"


def region(access: Access) -> str:
    """A tensor's name and part, such as `dx[tile 2]`."""
    return access.tensor.name + "".join(f"[{name} {index}]" for name, index in access.part)


def access_mode(access: Access) -> str:
    if not access.writes:
        return "read"
    return "update" if access.reads else "write"


def results(node: Node) -> list[str]:
    """One line for each tensor that `node` writes."""
    written = (access for access in node.accesses if access.writes)
    return list(dict.fromkeys(f"{region(use)}: {tensor_type(use.tensor)}" for use in written))


def summary(schedule: Schedule) -> str:
    text = f"{counted(len(schedule.steps), 'node')} on {counted(schedule.queue_count, 'queue')}"
    if not schedule.buffers:
        return f"{text}, no workspace"
    total = sum(buffer.size for buffer in schedule.buffers.values())
    return (
        f"{text}, workspace {byte_size(schedule.workspace_bytes)} "
        f"(lower bound {byte_size(schedule.lower_bound_bytes)}, "
        f"{counted(len(schedule.buffers), 'buffer')} of {byte_size(total)} in all)"
    )


def lane(time: NodeTime, *, is_copy: bool) -> str:
    """The row of a timeline that `time` belongs on."""
    return time.kind if is_copy else f"queue {time.queue}"
