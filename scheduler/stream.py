"""The commands of one run: what each must follow, and how to tell when all have ended."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeAlias

import pyopencl as cl

from graphconv.errors import DeviceError
from graphconv.scheduler.lanes import Lane
from graphconv.scheduler.threads.workers import is_exiting

Frontier: TypeAlias = list[tuple[cl.CommandQueue | None, cl.Event]]
"""Events, each with its queue, or with None if it is the caller's."""

_LONGEST_NAP_S = 1e-3
_EXIT_GRACE_S = 2.0
_MOST_SUSPECTS = 8


class Command(NamedTuple):
    role: str
    """"node", "upload", "download", or "step" for the runtime's own commands."""
    name: str
    queue: int
    event: cl.Event


class Timing(NamedTuple):
    """When a command ran, by the device's clock."""

    role: str
    name: str
    queue: int
    start_ns: int
    end_ns: int


class Stream:
    def __init__(self, lane: Lane, profiled: bool, foreign: Sequence[cl.Event]) -> None:
        self.lane = lane
        self.profiled = profiled
        self._foreign = foreign
        self.commands: list[Command] = []
        self.frontier: Frontier = [(None, e) for e in foreign]
        """What the next command must follow."""
        self.doing = ("step", "start")
        """The role and name of the command that is being enqueued."""
        self._eventless: dict[str, None] = {}
        """The nodes that were launched without an event."""
        self._open_queues: set[int] = set()
        """The queues whose last command has no event."""

    def queue(self, index: int) -> cl.CommandQueue:
        return self.lane.queue(index, self.profiled)

    def waits(self, queue: cl.CommandQueue, after: Frontier | None = None) -> list[cl.Event] | None:
        """The wait list for a command on `queue` that follows `after`, or else the frontier."""
        events = []
        for other, event in after or self.frontier:
            if other is not queue:
                if other is not None:
                    other.flush()  # or a wait on another queue may never end
                events.append(event)
        return events or None

    def begin(self, role: str, name: str, index: int) -> cl.CommandQueue:
        self.doing = (role, name)
        return self.queue(index)

    def record(self, index: int, event: cl.Event | None) -> None:
        """Note the command just enqueued. One with no event must get a successor that has one."""
        if event is None:
            self._eventless[self.doing[1]] = None
            self._open_queues.add(index)
        else:
            self.commands.append(Command(*self.doing, index, event))
            self._open_queues.discard(index)

    def add(self, index: int, event: cl.Event | None) -> None:
        """Record a command that follows nothing in the frontier."""
        self.record(index, event)
        if event is not None:
            self.frontier.append((self.queue(index), event))

    def advance(self, index: int, event: cl.Event | None) -> None:
        """Record a command that follows the whole frontier."""
        self.frontier = []
        self.add(index, event)

    def cut_short(self) -> list[cl.Event]:
        """After a failed enqueue: events for what was enqueued, as far as any can be had."""
        with suppress(cl.Error):
            for index in list(self._open_queues):
                marker = cl.enqueue_marker(self.queue(index))
                self.commands.append(Command("step", "join", index, marker))
                self._open_queues.remove(index)
        return [command.event for command in self.commands]

    def seal(self) -> cl.Event:
        """Submit everything, and return an event that follows it all."""
        if len(self.frontier) != 1 or self.frontier[0][0] is None:
            queue = self.begin("step", "join", 0)
            self.advance(0, cl.enqueue_marker(queue, self.waits(queue)))
        last_queue, event = self.frontier[0]
        assert last_queue is not None
        last_queue.flush()
        return event

    def wait_for_callers(self, fault: Callable[[], str | None]) -> None:
        """Wait for the caller's own commands. Polls, so that exit or a fault can end the wait."""
        if self.lane.is_stuck:
            raise DeviceError(fault())
        nap_s = 20e-6
        for event in self._foreign:
            while (status := event.command_execution_status) > 0:
                if is_exiting(for_s=_EXIT_GRACE_S):
                    raise DeviceError("the process is exiting")
                if reason := fault():
                    raise DeviceError(reason)
                time.sleep(nap_s)
                nap_s = min(1.5 * nap_s, _LONGEST_NAP_S)
            if status < 0:
                raise DeviceError(f"a command that an operand waits for failed (status {status})")

    def settle(self) -> str | None:
        """Wait for every command. Returns what went wrong with the first that failed."""
        failure = culprit = None
        try:
            for index in self._open_queues:
                self.queue(index).finish()
            if self.commands and self.commands[-1].event.command_execution_status > 0:
                wait_for_event(self.commands[-1].event)
        except cl.Error as error:
            failure = f"waiting for {self._suspects(self._last_node())} failed: {error}"
        for role, name, _, event in self.commands:
            try:
                # A copy's event that is dropped without its own wait() waits holding the GIL.
                if event.command_execution_status or isinstance(event, cl.NannyEvent):
                    wait_for_event(event)
            except cl.Error as error:
                culprit = culprit or f"{self._suspects(f'{role} {name!r}')} failed: {error}"
        return culprit or failure

    def timings(self) -> list[Timing]:
        return [
            Timing(role, name, queue, event.profile.start, event.profile.end)
            for role, name, queue, event in self.commands
            if role != "step"
        ]

    def _last_node(self) -> str:
        nodes = [command.name for command in self.commands if command.role == "node"]
        return f"node {nodes[-1]!r}" if nodes else "{} {!r}".format(*self.doing)

    def _suspects(self, named: str) -> str:
        """A node without an event can only be seen to fail through a later command."""
        others = ", ".join(map(repr, list(self._eventless)[:_MOST_SUSPECTS]))
        more = ", ..." if len(self._eventless) > _MOST_SUSPECTS else ""
        return f"{named} (or {others}{more}; a profiled run tells which)" if others else named


def wait_for_event(event: cl.Event) -> None:
    event.wait()
