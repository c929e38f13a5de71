"""Plans and profiles as HTML.

A fragment has no script and no ids, and its styles reach nothing outside it, so any number can
share a notebook. A page is a fragment and a script that adds selection, search and an overview.
"""

import json
from collections.abc import Container, Sequence
from functools import cache
from importlib.resources import files

from graphconv.scheduler.dumps import labels, tables
from graphconv.scheduler.dumps.charts import timeline_chart, workspace_map
from graphconv.scheduler.dumps.graph_picture import graph_picture
from graphconv.scheduler.dumps.markup import Markup, element, lines
from graphconv.scheduler.dumps.record import plain, type_name
from graphconv.scheduler.plan.schedule import Schedule, Step
from graphconv.scheduler.plan.tasks import Access, Argument, Program
from graphconv.scheduler.plan.timeline import RunTimes, critical_path


@cache
def _asset(name: str) -> Markup:
    return Markup(files("graphconv.scheduler.dumps").joinpath(name).read_text(encoding="utf-8"))


def _note(text: str) -> Markup:
    return element("p", text, class_="note")


def _folded(heading: str, *children: str, **attributes: str | int) -> Markup:
    return element("details", element("summary", heading), *children, **attributes)


def _table(table: tables.Table) -> Markup:
    def row(tag: str, cells: Sequence[str]) -> Markup:
        styles = ("number" if side == ">" else None for side in table.alignments)
        pairs = zip(cells, styles, strict=True)
        return element("tr", *(element(tag, cell, class_=style) for cell, style in pairs))

    rows = (row("td", cells) for cells in table.rows)
    return element("div", element("table", row("th", table.headings), *rows), class_="scroll")


def _argument(schedule: Schedule, argument: Argument) -> Markup:
    if argument is None:
        return element("li", "null")
    if isinstance(argument, Access):
        tensor = argument.tensor
        buffer = schedule.buffers.get(tensor.name)
        where = f"at offset {buffer.offset}" if buffer else tensor.role
        return element(
            "li",
            f"{labels.access_mode(argument)} ",
            element("b", labels.region(argument)),
            f": {labels.tensor_type(tensor)}, {where}",
        )
    value = plain(argument)
    if not isinstance(value, dict):
        return element("li", f"{type_name(argument)} {value}")
    fields = (f"{name}: {json.dumps(item)}".replace('"', "") for name, item in value.items())
    return element("li", _folded("struct", element("pre", lines(*fields))))


def _node_card(schedule: Schedule, index: int, step: Step, program: int) -> Markup:
    node = step.node
    facts = {
        "kind": node.kind,
        "kernel": f"{node.kernel}, in program {program}",
        "step": f"{index}, on queue {step.queue}",
        "waits for": ", ".join(schedule.steps[wait].node.name for wait in step.waits),
        "global size": labels.dimensions(node.global_size),
        "local size": labels.dimensions(node.local_size),
        "estimate": f"{node.estimate_s * 1e3:.3f} ms" if node.estimate_s else "",
        "build options": " ".join(node.program.options),
        "PTX target": node.program.ptx_target,
    }
    terms = (
        element(tag, text)
        for name, value in facts.items()
        if value
        for tag, text in (("dt", name), ("dd", value))
    )
    arguments = element("ol", *(_argument(schedule, item) for item in node.arguments), start=0)
    body = element("div", element("dl", *terms), element("h4", "Arguments"), arguments)
    return _folded(node.name, body, class_="card", data_step=index, data_program=program)


def _source(number: int, program: Program) -> Markup:
    text = element("pre", lines(*program.source.expandtabs(4).splitlines()))
    return _folded(f"Source of program {number}", text, class_="source", data_program=number)


def _plan(schedule: Schedule, critical: Container[str] = ()) -> Markup:
    programs: dict[Program, int] = {}
    cards = [
        _node_card(schedule, index, step, programs.setdefault(step.node.program, len(programs)))
        for index, step in enumerate(schedule.steps)
    ]
    parts = [_note(labels.summary(schedule))]
    if schedule.steps:
        canvas = element("div", graph_picture(schedule, critical), class_="canvas")
        parts += [
            element("div", canvas, class_="viewer"),
            _note("Colours are queues. A dashed edge only orders the reuse of memory."),
        ]
    if schedule.buffers:
        parts += [element("h3", "Workspace"), workspace_map(schedule)]
    parts += [
        _folded("Steps", _table(tables.node_table(schedule))),
        _folded("Tensors", _table(tables.tensor_table(schedule))),
        _folded("Launches and arguments", *cards),
        _folded("Programs", *(_source(number, program) for program, number in programs.items())),
    ]
    return element("section", *parts, class_="plan")


def _fragment(title: str, *children: str) -> str:
    style = element("style", _asset("page.css"))
    return str(element("div", style, element("h2", title), *children, class_="graphconv"))


def schedule_html(schedule: Schedule, title: str) -> str:
    """A fragment, for a notebook."""
    return _fragment(title, _plan(schedule))


def timeline_html(runs: Sequence[RunTimes]) -> str:
    """A fragment, for a notebook."""
    parts = [_note(tables.timeline_summary(runs))]
    if any(run.nodes or run.copies for run in runs):
        parts += [timeline_chart(runs), _note("Each run's critical path is outlined in red.")]
    for group in tables.runs_by_plan(runs):
        critical = {time.name for time in critical_path(group[-1])}
        parts += [
            element("h3", tables.runs_heading(group)),
            _table(tables.time_table(group)),
            _plan(group[-1].schedule, critical),
        ]
    return _fragment("Profile", *parts)


def page(title: str, fragment: str) -> str:
    """A document that loads nothing."""
    metadata = Markup(
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        '<link rel="icon" href="data:,">'
    )
    head = element("head", metadata, element("title", title))
    body = element("body", Markup(fragment), element("script", _asset("page.js")))
    return f"<!doctype html>\n{element('html', head, body, lang='en')}\n"
