"""Schedules, measured runs and debug reports as JSON, DOT, SVG, text and HTML."""

from graphconv.scheduler.dumps.files import dump_findings, dump_schedule, dump_timeline
from graphconv.scheduler.dumps.findings import Findings, findings_text
from graphconv.scheduler.dumps.page import findings_html, schedule_html, timeline_html
from graphconv.scheduler.dumps.tables import Table, schedule_text, table_text
from graphconv.scheduler.dumps.times import timeline_text

__all__ = [
    "Findings",
    "Table",
    "dump_findings",
    "dump_schedule",
    "dump_timeline",
    "findings_html",
    "findings_text",
    "schedule_html",
    "schedule_text",
    "table_text",
    "timeline_html",
    "timeline_text",
]
