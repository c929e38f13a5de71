"""Plans and profiles as tables, and the tables as plain text."""

from collections.abc import Sequence
from typing import NamedTuple

from graphconv.scheduler.dumps import labels
from graphconv.scheduler.dumps.trace import Span, spans
from graphconv.scheduler.plan.schedule import Schedule
from graphconv.scheduler.plan.timeline import RunTimes


class Table(NamedTuple):
    headings: tuple[str, ...]
    alignments: str
    """`<` or `>` for each column."""
    rows: list[tuple[str, ...]]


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
    return Table(headings, "<<<><<<<<", rows)


def tensor_table(schedule: Schedule) -> Table:
    rows: list[tuple[str, ...]] = []
    for name, tensor in schedule.tasks.tensors.items():
        offset = str(schedule.buffers[name].offset) if name in schedule.buffers else ""
        shape = labels.dimensions(tensor.shape)
        rows.append((name, tensor.role, tensor.dtype.name, shape, str(tensor.nbytes), offset))
    return Table(("tensor", "role", "type", "shape", "bytes", "offset"), "<<<<>>", rows)


def runs_by_plan(runs: Sequence[RunTimes]) -> list[list[RunTimes]]:
    groups: dict[tuple[str, Schedule], list[RunTimes]] = {}
    for run in runs:
        groups.setdefault((run.title, run.schedule), []).append(run)
    return list(groups.values())


def time_table(runs: Sequence[RunTimes]) -> Table:
    """The nodes and copies of one plan's runs. Starts are measured from each run's own start."""
    origins = [min((t.start_ms for t in (*run.nodes, *run.copies)), default=0.0) for run in runs]
    samples: dict[tuple[str, str], list[Span]] = {}
    for span in sorted(spans(runs), key=lambda span: (span.run, span.time.start_ms)):
        samples.setdefault((span.time.name, span.time.kind), []).append(span)
    kernel_ms = sum(time.duration_ms for run in runs for time in run.nodes)
    rows: list[tuple[str, ...]] = []
    for (name, kind), group in samples.items():
        total_ms = sum(span.time.duration_ms for span in group)
        # A copy may go in several pieces. Its start in a run is that of the first.
        starts = {span.run: span.time.start_ms - origins[span.run] for span in reversed(group)}
        is_kernel = not group[0].is_copy
        rows.append(
            (
                name,
                kind,
                ",".join(map(str, sorted({span.time.queue for span in group}))) * is_kernel,
                f"{sum(starts.values()) / len(starts):.3f}",
                f"{total_ms / len(starts):.3f}",
                f"{total_ms / kernel_ms:.0%}" if is_kernel and kernel_ms else "",
                "*" if 2 * sum(span.critical for span in group) >= len(group) else "",
            )
        )
    headings = ("node", "kind", "queue", "start ms", "time ms", "share", "critical")
    return Table(headings, "<<>>>><", rows)


def runs_heading(runs: Sequence[RunTimes]) -> str:
    return runs[0].title + (f" (mean of {len(runs)} runs)" if len(runs) > 1 else "")


def timeline_summary(runs: Sequence[RunTimes]) -> str:
    nodes = [time for run in runs for time in run.nodes]
    copies = [time for run in runs for time in run.copies]
    text = labels.counted(len(runs), "run")
    if nodes:
        span_ms = max(time.end_ms for time in nodes) - min(time.start_ms for time in nodes)
        kernel_ms = sum(time.duration_ms for time in nodes)
        text += f", kernels {kernel_ms:.3f} ms in a span of {span_ms:.3f} ms"
    if copies:
        text += f", copies {sum(time.duration_ms for time in copies):.3f} ms"
    return text


def _table_text(table: Table) -> str:
    rows = [[labels.printable(cell) for cell in row] for row in (table.headings, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    formats = [f"{side}{width}" for side, width in zip(table.alignments, widths, strict=True)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in rows)


def schedule_text(schedule: Schedule, title: str) -> str:
    tables = [node_table(schedule), tensor_table(schedule)]
    heading = f"{labels.printable(title)}\n{labels.summary(schedule)}"
    return "\n\n".join([heading, *(_table_text(table) for table in tables if table.rows)])


def timeline_text(runs: Sequence[RunTimes]) -> str:
    sections = (
        f"{labels.printable(runs_heading(group))}\n{_table_text(time_table(group))}"
        for group in runs_by_plan(runs)
    )
    return "\n\n".join([timeline_summary(runs), *sections])
