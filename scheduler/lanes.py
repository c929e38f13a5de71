"""Lanes: sets of in-order queues, each with the thread that waits for them.

Runs on a lane finish in about the order that they were enqueued, so one thread can wait for each
in turn. A run that follows a caller's queue may be held up for any time, so it gets another lane.
"""

import threading
from collections.abc import Hashable
from typing import Any

import pyopencl as cl

from graphconv.scheduler.threads.workers import Workers

MAX_LANES = 8


class Lane:
    def __init__(self, context: cl.Context, device: cl.Device, waiter: Workers | None) -> None:
        self._context = context
        self._device = device
        self._queues: dict[tuple[int, bool], cl.CommandQueue] = {}
        self.waiter = waiter or Workers("wait")
        self.key: Hashable = None
        self.runs = 0
        self.is_stuck = False
        """A run was given up whose commands may never end, and so neither may those behind it."""

    def queue(self, index: int, profiled: bool) -> cl.CommandQueue:
        """Profiling slows every enqueue, so it has queues of its own."""
        queue = self._queues.get((index, profiled))
        if queue is None:
            properties: Any = cl.command_queue_properties.PROFILING_ENABLE if profiled else 0
            made = cl.CommandQueue(self._context, self._device, properties)
            queue = self._queues.setdefault((index, profiled), made)
        return queue


class Lanes:
    """`only_waiter` is for a driver that lets no second thread wait."""

    def __init__(self, context: cl.Context, device: cl.Device, only_waiter: Workers | None) -> None:
        self._arguments = (context, device, only_waiter)
        self._lock = threading.Lock()
        self._lanes: list[Lane] = []
        self._private: list[Lane] = []

    @property
    def waiters(self) -> list[Workers]:
        return [lane.waiter for lane in self._lanes + self._private]

    def enter(self, key: Hashable) -> Lane:
        """The lane of the runs that wait for the same things as `key`, or else an idle one."""
        with self._lock:
            idle = None
            for lane in self._lanes:
                if lane.runs and lane.key == key:
                    break
                if idle is None and not lane.runs:
                    idle = lane
            else:
                lane = idle or self._another()
                if not lane.runs:
                    lane.key = key
            lane.runs += 1
            return lane

    def enter_alone(self) -> Lane:
        """A lane for one run that holds its queue back."""
        with self._lock:
            lane = next((lane for lane in self._private if not lane.runs), None)
            if lane is None:
                lane = Lane(*self._arguments)
                self._private.append(lane)
            lane.runs += 1
            return lane

    def leave(self, lane: Lane) -> None:
        with self._lock:
            lane.runs -= 1

    def _another(self) -> Lane:
        if len(self._lanes) == MAX_LANES:
            return min(self._lanes, key=lambda lane: lane.runs)
        self._lanes.append(Lane(*self._arguments))
        return self._lanes[-1]
