"""Plans, profiles and debug reports as HTML.

A fragment has no script and no ids, and its styles reach nothing outside it, so any number can
share a notebook. A page is a fragment and a script. Whatever stands for some steps of a plan lists
them in `data-steps`, within a `data-plan`, and the script links the views by that alone.
"""

from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from itertools import zip_longest

from graphconv.scheduler.dumps import labels, tables, times
from graphconv.scheduler.dumps.cards import Cards
from graphconv.scheduler.dumps.charts import timeline_chart, workspace_map
from graphconv.scheduler.dumps.findings import Findings, findings_table
from graphconv.scheduler.dumps.graph_picture import Overlay, graph_picture
from graphconv.scheduler.dumps.markup import Markup, element, folded, listed
from graphconv.scheduler.plan.ranking import ranking, step_totals_ms
from graphconv.scheduler.plan.schedule import Schedule
from graphconv.scheduler.plan.timeline import RunTimes, critical_path, runs_by_plan

MOST_UNFOLDED = 24
"""A graph of more nodes opens with a box for each layer."""


@cache
def _asset(name: str) -> Markup:
    return Markup(files("graphconv.scheduler.dumps").joinpath(name).read_text(encoding="utf-8"))


def _note(text: str) -> Markup:
    return element("p", text, class_="note")


def _table(table: tables.Table, class_: str = "scroll") -> Markup:
    styles = ["number" if side == ">" else None for side in table.alignments]

    def row(tag: str, cells: Sequence[str], link: tables.Link | None) -> Markup:
        parts = (element(tag, c, class_=style) for c, style in zip(cells, styles, strict=True))
        if not link:
            return element("tr", *parts)
        steps = listed(link.steps) or None
        return element("tr", *parts, class_=link.style, data_plan=link.plan, data_steps=steps)

    head = element("thead", row("th", table.headings, None))
    rows = (row("td", cells, link) for cells, link in zip_longest(table.rows, table.links))
    return element("div", element("table", head, element("tbody", *rows)), class_=class_)


def _plan(schedule: Schedule, overlay: Overlay, legend: str, *more: str, number: int = 0) -> Markup:
    parts: list[str] = []
    if count := len(schedule.steps):
        layers = len(schedule.layers)
        forms = [layers > 1 and count > MOST_UNFOLDED]
        forms += [not forms[0]] * (1 < layers < count)
        pictures = (graph_picture(schedule, overlay, folded=form) for form in forms)
        parts += [
            element("div", element("div", *pictures, class_="canvas"), class_="viewer"),
            _note(f"{legend} A dashed edge only orders the reuse of memory; a dot is a long edge."),
        ]
    parts.append(_note(labels.summary(schedule)))
    if schedule.buffers:
        parts += [element("h3", "Workspace"), workspace_map(schedule)]
    parts += [
        *more,
        folded("Steps", _table(tables.node_table(schedule))),
        folded("Tensors", _table(tables.tensor_table(schedule))),
        *Cards(schedule, overlay).sections(),
    ]
    return element("section", *parts, class_="plan", data_plan=number)


def _fragment(title: str, *children: str) -> str:
    style = element("style", _asset("page.css"))
    return str(element("div", style, element("h2", title), *children, class_="graphconv"))


def schedule_html(schedule: Schedule, title: str) -> str:
    """A fragment, for a notebook."""
    return _fragment(title, _plan(schedule, Overlay(), "Colours are queues."))


def _measured(runs: Sequence[RunTimes], slowest_ms: float) -> Overlay:
    schedule, totals = runs[0].schedule, step_totals_ms(runs)
    path = critical_path(runs[-1]) if schedule.queue_count > 1 else ()
    return Overlay(
        times_ms=[total / len(runs) for total in totals],
        heat=[total / slowest_ms for total in totals],
        critical={schedule.step_of[time.name] for time in path},
    )


def timeline_html(runs: Sequence[RunTimes]) -> str:
    """A fragment, for a notebook."""
    ranked, groups = ranking(runs), runs_by_plan(runs)
    parts = [_note(" ".join([f"{times.timeline_summary(runs)}.", *times.roofline_notes(runs)]))]
    slowest_ms = next((entry.time.time_ms for entry in ranked if entry.steps), 0) or 1
    overlays = [_measured(group, slowest_ms) for group in groups]
    if any(run.nodes or run.copies for run in runs):
        parts += [
            _table(times.ranking_table(ranked), "scroll lead"),
            timeline_chart(runs, overlays),
        ]
    for number, (group, overlay) in enumerate(zip(groups, overlays, strict=True)):
        legend = "Darker is slower." + " The critical path is red." * bool(overlay.critical)
        kernels = folded("Times of kernels and copies", _table(times.time_table(group)))
        plan = _plan(group[0].schedule, overlay, legend, kernels, number=number)
        state = "" if len(groups) == 1 else None
        parts.append(folded(times.runs_heading(group), plan, class_="choice", open=state))
    return _fragment("Profile", *parts)


def findings_html(findings: Findings) -> str:
    """A fragment, for a notebook."""
    spoiled = {step for name, step in findings.steps.items() if findings.extents[name].nonfinite}
    overlay = Overlay(spoiled=spoiled, bad=findings.bad_step)
    style = "verdict bad" if findings.first_bad else "verdict"
    return _fragment(
        findings.title,
        element("p", " ".join(findings.verdict), class_=style),
        _table(findings_table(findings), "scroll lead"),
        _plan(findings.schedule, overlay, "Red has the first bad value, and pink any other."),
    )


def page(title: str, fragment: str) -> str:
    """A document that loads nothing."""
    metadata = Markup(
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        '<link rel="icon" href="data:,">'
    )
    head = element("head", metadata, element("title", title))
    body = element("body", Markup(fragment), element("script", _asset("page.js")))
    return f"<!doctype html>\n{element('html', head, body, lang='en')}\n"
