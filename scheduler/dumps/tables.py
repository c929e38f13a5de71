"""Plans as tables, and tables as plain text."""

from collections.abc import Sequence
from typing import NamedTuple

from graphconv.scheduler.dumps import labels
from graphconv.scheduler.plan.schedule import Schedule


class Link(NamedTuple):
    """What a row selects on a page."""

    steps: Sequence[int]
    plan: int | None = None
    style: str | None = None


class Table(NamedTuple):
    headings: tuple[str, ...]
    alignments: str
    """`<` or `>` for each column."""
    rows: list[tuple[str, ...]]
    links: Sequence[Link] = ()


def node_table(schedule: Schedule) -> Table:
    rows: list[tuple[str, ...]] = [
        (
            step.node.name,
            step.node.kind,
            step.node.kernel,
            str(step.queue),
            labels.dimensions(step.node.global_size),
            labels.dimensions(step.node.local_size),
            ", ".join(labels.region(access) for access in step.node.accesses if access.reads),
            ", ".join(labels.region(access) for access in step.node.accesses if access.writes),
            ", ".join(schedule.steps[wait].node.name for wait in step.waits),
        )
        for step in schedule.steps
    ]
    headings = (
        "node",
        "kind",
        "kernel",
        "queue",
        "global",
        "local",
        "reads",
        "writes",
        "waits for",
    )
    return Table(headings, "<<<><<<<<", rows, [Link([step]) for step in range(len(rows))])


def layer_table(schedule: Schedule) -> Table:
    """It leaves out the nodes that name no layer."""
    rows: list[tuple[str, ...]] = [
        (
            layer.name,
            f"{layer.operation} {layer.geometry}",
            labels.solver(layer),
            str(len(steps)),
            ", ".join(layer.fused),
        )
        for layer, steps in schedule.layers
        if schedule.steps[steps[0]].node.layer
    ]
    return Table(("layer", "operation", "solver", "nodes", "fused"), "<<<><", rows)


def tensor_table(schedule: Schedule) -> Table:
    rows: list[tuple[str, ...]] = []
    for name, tensor in schedule.tasks.tensors.items():
        offset = str(schedule.buffers[name].offset) if name in schedule.buffers else ""
        shape = labels.dimensions(tensor.shape)
        rows.append((name, tensor.role, tensor.dtype.name, shape, str(tensor.nbytes), offset))
    return Table(("tensor", "role", "type", "shape", "bytes", "offset"), "<<<<>>", rows)


def table_text(table: Table) -> str:
    rows = [[labels.printable(cell) for cell in row] for row in (table.headings, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    formats = [f"{side}{width}" for side, width in zip(table.alignments, widths, strict=True)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in rows)


def schedule_text(schedule: Schedule, title: str) -> str:
    tables = [layer_table(schedule), node_table(schedule), tensor_table(schedule)]
    heading = f"{labels.printable(title)}\n{labels.summary(schedule)}"
    return "\n\n".join([heading, *(table_text(table) for table in tables if table.rows)])
