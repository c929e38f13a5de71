"""A profile as tables: the ranking of its layers, and each plan's kernels in order."""

from collections.abc import Sequence

from graphconv.scheduler.dumps import labels
from graphconv.scheduler.dumps.tables import Link, Table, table_text
from graphconv.scheduler.dumps.trace import Span, spans
from graphconv.scheduler.plan.ranking import Ranked, ranking
from graphconv.scheduler.plan.timeline import RunTimes, runs_by_plan

TOP_ROWS = 15


def _rate(value: float | None) -> str:
    return "" if value is None else f"{value:.{int(value < 100)}f}"


def ranking_table(ranked: Sequence[Ranked]) -> Table:
    rows: list[tuple[str, ...]] = [
        (
            time.name,
            f"{time.time_ms:.3f}",
            f"{time.share:.1%}",
            str(time.calls),
            f"{time.operation} {time.geometry}".rstrip(),
            (time.solver or "") + " (measured)" * time.measured,
            _rate(time.gflops),
            _rate(time.gb_per_s),
            "" if time.roofline is None else f"{time.roofline:.0%}",
        )
        for time, _, _ in ranked
    ]
    headings = ("layer", "total ms", "share", "calls", "operation", "solver")
    links = [Link(steps, plan) for _, plan, steps in ranked]
    return Table((*headings, "GFLOP/s", "GB/s", "roofline"), "<>>><<>>>", rows, links)


def roofline_notes(runs: Sequence[RunTimes]) -> list[str]:
    """One for each device."""
    peaks: dict[tuple[str, float], dict[str, float]] = {}
    for schedule in dict.fromkeys(run.schedule for run in runs):
        for layer, _ in schedule.layers:
            if peak := layer.roofline:
                rates = peaks.setdefault((peak.device, peak.bytes_per_s), {})
                rates.update({peak.arithmetic: peak.flops_per_s} if layer.flops else {})
    return [
        f"The roofline is estimated, not measured: {bandwidth / 1e9:,.0f} GB/s"
        + "".join(f", {rate / 1e9:,.0f} GFLOP/s in {name}" for name, rate in rates.items())
        + f" for {device}."
        for (device, bandwidth), rates in peaks.items()
    ]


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


def timeline_text(runs: Sequence[RunTimes], *, whole: bool = False) -> str:
    """The top of the ranking. The kernels follow if they are few and say more, or with `whole`."""
    ranked, groups = ranking(runs), runs_by_plan(runs)
    shown = ranked if whole else ranked[:TOP_ROWS]
    sections = [timeline_summary(runs)]
    if shown:
        lines = [table_text(ranking_table(shown))]
        if rest := [entry.time for entry in ranked[len(shown) :]]:
            time_ms, share = sum(t.time_ms for t in rest), sum(t.share for t in rest)
            lines.append(f"and {len(rest)} more, with {time_ms:.3f} ms ({share:.1%})")
        sections.append("\n".join(lines + list(map(labels.printable, roofline_notes(runs)))))
    counts = [len(entry.steps) for entry in ranked]
    if whole or (sum(counts) <= TOP_ROWS and max(counts, default=0) > 1):
        sections += (
            f"{labels.printable(runs_heading(group))}\n{table_text(time_table(group))}"
            for group in groups
        )
    return "\n\n".join(sections)
