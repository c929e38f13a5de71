"""Schedules and measured runs as JSON, DOT, SVG, text and HTML."""

from graphconv.scheduler.dumps.files import dump_schedule, dump_timeline
from graphconv.scheduler.dumps.page import schedule_html, timeline_html
from graphconv.scheduler.dumps.tables import schedule_text, timeline_text

__all__ = [
    "dump_schedule",
    "dump_timeline",
    "schedule_html",
    "schedule_text",
    "timeline_html",
    "timeline_text",
]
