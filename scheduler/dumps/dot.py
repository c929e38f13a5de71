"""A schedule in Graphviz's language, and drawn by Graphviz."""

import shutil
import subprocess

from graphconv.errors import Error
from graphconv.scheduler.dumps import labels
from graphconv.scheduler.dumps.diagram import diagram
from graphconv.scheduler.plan.schedule import Schedule

# Graphviz expands backslash codes and HTML entities even in quoted labels.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "<": "&lt;", ">": "&gt;"})


def _label(*lines: str) -> str:
    return '"' + "\\n".join(labels.printable(line).translate(_ESCAPES) for line in lines) + '"'


def schedule_dot(schedule: Schedule, title: str) -> str:
    boxes, arrows = diagram(schedule)
    statements = [
        f"graph [label={_label(title, labels.summary(schedule))}, labelloc=t, fontname=Helvetica]",
        'node [shape=box, style="filled,rounded", fontname=Helvetica, fontsize=11]',
        "edge [fontname=Helvetica, fontsize=9]",
    ]
    for index, box in enumerate(boxes):
        shape = "" if box.steps else ", shape=ellipse"
        statements.append(f'n{index} [label={_label(*box.lines)}, fillcolor="{box.colour}"{shape}]')
    for source, target, buffers in arrows:
        style = f"label={_label(*buffers)}" if buffers else "style=dashed"
        statements.append(f"n{source} -> n{target} [{style}]")
    return "digraph plan {\n" + "".join(f"  {statement};\n" for statement in statements) + "}\n"


def schedule_svg(schedule: Schedule, title: str) -> str:
    program = shutil.which("dot")
    if program is None:
        raise Error(
            "an .svg dump needs Graphviz's `dot`, which is not on PATH. Install it (`apt install "
            "graphviz`, `brew install graphviz` or `winget install graphviz`), or dump to .html, "
            "which needs nothing"
        )
    source = schedule_dot(schedule, title)
    drawn = subprocess.run([program, "-Tsvg"], input=source, capture_output=True, encoding="utf-8")
    if drawn.returncode:
        reason = drawn.stderr.strip() or f"exit status {drawn.returncode}"
        raise Error(f"Graphviz could not draw the graph ({reason}); dump to .html instead")
    return drawn.stdout
