"""What a run does between its uploads and its downloads."""

import time
from collections.abc import Sequence
from typing import Any

import pyopencl as cl

from graphconv.scheduler.blocks import Block, Kind, Need
from graphconv.scheduler.engine import Engine
from graphconv.scheduler.executable import Executable
from graphconv.scheduler.stream import Stream, wait_for_event

_MANY_LAUNCHES = 256


class Work:
    """The state of one run's own commands. Subclasses override the steps that they have."""

    needs: Sequence[Need] = ()
    constants: Block | None = None
    estimate_s = float("inf")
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
        if size := executable.schedule.workspace_bytes:
            self.needs = [(Kind.WORKSPACE, size)]

    def prepare(self, engine: Engine, blocks: Sequence[Block], buffers: dict[str, Any]) -> None:
        self.buffers = buffers
        buffers.update(self.executable.constant_buffers(engine.context))
        if blocks:
            buffers.update(self.executable.workspace_buffers(blocks[0]))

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
    """Repeats a graph on one queue, behind a gate that opens when all of it is enqueued."""

    holds_its_queue = True

    def __init__(self, executable: Executable, repeats: int) -> None:
        super().__init__(executable)
        self.is_slow_to_enqueue = True
        self.estimate_s = float("inf")
        self._repeats = repeats
        self._gate: cl.UserEvent | None = None
        self._first = self._last = 0
        self.wall_ms = 0.0
        """From opening the gate to the end of the last repeat, by the host's clock."""
        self.event_ms = 0.0
        """From the first start to the last end, if the run is profiled."""

    def enqueue(self, engine: Engine, stream: Stream) -> None:
        self._first = len(stream.commands)
        self._gate = cl.UserEvent(engine.context)
        stream.frontier.append((None, self._gate))
        for _ in range(self._repeats):
            self.executable.enqueue_in_order(stream, self.buffers)
        self._last = len(stream.commands)

    def attend(self, engine: Engine, stream: Stream) -> None:
        if self._gate is None:
            return
        try:
            for command in stream.commands[: self._first]:
                wait_for_event(command.event)
        finally:
            started = time.perf_counter()
            self._gate.set_status(cl.command_execution_status.COMPLETE)
        if self._last > self._first:
            wait_for_event(stream.commands[self._last - 1].event)
            self.wall_ms = 1e3 * (time.perf_counter() - started)

    def review(self, engine: Engine, stream: Stream) -> None:
        if stream.profiled and (timed := stream.commands[self._first : self._last]):
            self.event_ms = 1e-6 * (timed[-1].event.profile.end - timed[0].event.profile.start)


def copy_buffer(stream: Stream, target: cl.Buffer, source: cl.Buffer, size: int) -> None:
    queue = stream.begin("step", "copy", 0)
    event = cl.enqueue_copy(queue, target, source, byte_count=size, wait_for=stream.waits(queue))
    stream.advance(0, event)
