"""Collects the device's times for the runs of one task and of the tasks that it starts."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import NamedTuple

import pyopencl as cl

from graphconv.scheduler.run.run import Timing


class Record(NamedTuple):
    title: str
    plan: object
    """None for `to_device` and `to_host`."""
    device: cl.Device
    timings: Sequence[Timing]
    """Empty while a run in a stream has not ended."""


class Recorder:
    def __init__(self) -> None:
        self.records: list[Record] = []
        self.is_open = True


recorders: ContextVar[tuple[Recorder, ...]] = ContextVar("graphconv_profiles", default=())
"""The blocks that this task is in, or was started in. Some may have ended."""


def open_recorders() -> tuple[Recorder, ...]:
    return tuple(recorder for recorder in recorders.get() if recorder.is_open)
