"""Writes a dump in the format that the file's suffix names."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from graphconv.errors import Error, ProblemError
from graphconv.scheduler.dumps.dot import schedule_dot, schedule_svg
from graphconv.scheduler.dumps.findings import Findings, findings_json, findings_text
from graphconv.scheduler.dumps.page import findings_html, page, schedule_html, timeline_html
from graphconv.scheduler.dumps.record import schedule_json
from graphconv.scheduler.dumps.tables import schedule_text
from graphconv.scheduler.dumps.times import timeline_text
from graphconv.scheduler.dumps.trace import chrome_trace
from graphconv.scheduler.plan.schedule import Schedule
from graphconv.scheduler.plan.timeline import RunTimes


def dump_schedule(schedule: Schedule, path: str | os.PathLike[str], *, title: str) -> None:
    formats = {
        ".json": lambda: schedule_json(schedule, title),
        ".dot": lambda: schedule_dot(schedule, title),
        ".txt": lambda: schedule_text(schedule, title) + "\n",
        ".svg": lambda: schedule_svg(schedule, title),
        ".html": lambda: page(title, schedule_html(schedule, title)),
    }
    _write(path, formats)


def dump_timeline(runs: Sequence[RunTimes], path: str | os.PathLike[str]) -> None:
    formats = {
        ".json": lambda: chrome_trace(runs),
        ".txt": lambda: timeline_text(runs, whole=True) + "\n",
        ".html": lambda: page("Profile", timeline_html(runs)),
    }
    _write(path, formats)


def dump_findings(findings: Findings, path: str | os.PathLike[str]) -> None:
    formats = {
        ".json": lambda: findings_json(findings),
        ".txt": lambda: findings_text(findings) + "\n",
        ".html": lambda: page(findings.title, findings_html(findings)),
    }
    _write(path, formats)


def _write(path: str | os.PathLike[str], formats: Mapping[str, Callable[[], str]]) -> None:
    suffixes = ", ".join(formats)
    if not isinstance(path, str | os.PathLike):
        raise ProblemError(f"cannot dump to {path!r}: give a path that ends in one of {suffixes}")
    file = Path(path)
    if file.suffix.lower() not in formats:
        raise ProblemError(f"cannot dump to {str(file)!r}: the name must end in one of {suffixes}")
    # Rendered first, so that a failure leaves an older dump as it was.
    text = formats[file.suffix.lower()]()
    try:
        file.write_text(text, encoding="utf-8")
    except OSError as error:
        raise Error(f"cannot dump to {str(file)!r}: {error.strerror or error}") from error
