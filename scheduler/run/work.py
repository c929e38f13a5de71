"""What a run does between its uploads and its downloads."""

import math
import time
from collections.abc import Sequence
from typing import Any

import pyopencl as cl

from graphconv.scheduler.run.allocations import Block, Need
from graphconv.scheduler.run.engine import Engine
from graphconv.scheduler.run.executable import Executable
from graphconv.scheduler.stream import Stream

_MANY_LAUNCHES = 256
_LONGEST_BLINK_S = 100e-6


class Work:
    """The state of one run's own commands. Subclasses override the steps that they have."""

    needs: Sequence[Need] = ()
    constants: Block | None = None
    estimate_s = math.inf
    is_slow_to_enqueue = False
    exact_sizes = False
    """Whether blocks may not be larger than asked, so that an overrun leaves them."""
    holds_its_queue = False
    description = "a copy"

    def prepare(self, engine: Engine, blocks: Sequence[Block], buffers: dict[str, Any]) -> None:
        """Take a block for each need. `buffers` has the inputs and outputs."""
        self.buffers = buffers

    def enqueue(self, engine: Engine, stream: Stream) -> None:
        """Must not wait for the device."""

    def attend(self, engine: Engine, stream: Stream) -> None:
        """On the waiting thread, before it waits. Called even if `enqueue` failed."""

    def review(self, engine: Engine, stream: Stream) -> None:
        """On the waiting thread, after every command has succeeded."""


class GraphWork(Work):
    """Runs an executable, with its temporaries in one workspace."""

    def __init__(self, executable: Executable) -> None:
        self.executable = executable
        self.constants = executable.constants
        self.description = executable.description
        self.estimate_s = executable.estimate_s
        self.is_slow_to_enqueue = len(executable.launches) > _MANY_LAUNCHES
        self.needs = executable.needs

    def prepare(self, engine: Engine, blocks: Sequence[Block], buffers: dict[str, Any]) -> None:
        self.buffers = buffers
        buffers.update(self.executable.constant_buffers(engine.context))
        buffers.update(self.executable.workspace_buffers(blocks))

    def enqueue(self, engine: Engine, stream: Stream) -> None:
        self.executable.enqueue(stream, self.buffers)


class CopyWork(Work):
    """Copies the tensor "source" to the tensor "target"."""

    def __init__(self, size: int) -> None:
        self._size = size

    def enqueue(self, engine: Engine, stream: Stream) -> None:
        if self._size:
            copy_buffer(stream, self.buffers["target"], self.buffers["source"], self._size)


class TimedWork(GraphWork):
    """Repeats a graph on one queue, after a `delay` that gives the host time to enqueue it all.

    A profiled run is timed by its events, and any other, which needs the delay, by the host.
    Without the delay, every launch has an event.
    """

    holds_its_queue = True

    def __init__(
        self, executable: Executable, repeats: int, delay: Executable | None = None
    ) -> None:
        super().__init__(executable)
        self.is_slow_to_enqueue = True
        self._repeats = repeats
        self._delay = delay
        self._events: list[cl.Event] = []
        self.was_ahead = False
        """Whether the host was done enqueueing, and was watching, when the delay ended."""
        self.elapsed_ms = 0.0

    def enqueue(self, engine: Engine, stream: Stream) -> None:
        first = len(stream.commands)
        if self._delay is not None:
            self._delay.enqueue_in_order(stream, {}, "step")
        every_event = self._delay is None
        self.executable.enqueue_in_order(stream, self.buffers, "node", self._repeats, every_event)
        self._events = [command.event for command in stream.commands[first:]]

    def attend(self, engine: Engine, stream: Stream) -> None:
        if self._delay is None or not self._events:
            return
        if stream.profiled:
            self.was_ahead = self._events[0].command_execution_status > 0
            return
        # A thread that slept in a wait could wake late, and so report too short a time.
        earliest, latest = _watch(self._events[0])
        self.was_ahead = latest - earliest < _LONGEST_BLINK_S
        if self.was_ahead:
            self.elapsed_ms = 1e3 * (_watch(self._events[-1])[1] - earliest)

    def review(self, engine: Engine, stream: Stream) -> None:
        if stream.profiled and self._events:
            first = self._events[0].profile
            start_ns = first.start if self._delay is None else first.end
            self.elapsed_ms = 1e-6 * (self._events[-1].profile.end - start_ns)


def _watch(event: cl.Event) -> tuple[float, float]:
    """Poll until `event` ends. Returns a time before that and one after."""
    before = -math.inf
    while True:
        now = time.perf_counter()
        if event.command_execution_status <= 0:
            return before, time.perf_counter()
        before = now


def copy_buffer(stream: Stream, target: cl.Buffer, source: cl.Buffer, size: int) -> None:
    queue = stream.begin("step", "copy", 0)
    event = cl.enqueue_copy(queue, target, source, byte_count=size, wait_for=stream.waits(queue))
    stream.advance(0, event)
