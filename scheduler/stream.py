"""The commands of one run: what each must follow, and how to tell when all have ended."""

import time
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import pyopencl as cl

from graphconv.errors import DeviceError
from graphconv.scheduler.lanes import Lane
from graphconv.scheduler.workers import is_exiting

Frontier: TypeAlias = list[tuple[cl.CommandQueue | None, cl.Event]]
"""Events, each with its queue, or with None if it is the caller's."""

_LONGEST_NAP_S = 1e-3
_EXIT_GRACE_S = 2.0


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

    def add(self, index: int, event: cl.Event) -> None:
        """Record the command just enqueued, which follows nothing in the frontier."""
        self.commands.append(Command(*self.doing, index, event))
        self.frontier.append((self.queue(index), event))

    def advance(self, index: int, event: cl.Event) -> None:
        """Record the command just enqueued, which follows the whole frontier."""
        self.frontier = []
        self.add(index, event)

    def seal(self) -> cl.Event:
        """Submit everything, and return an event that follows it all."""
        if len(self.frontier) != 1 or self.frontier[0][0] is None:
            queue = self.begin("step", "join", 0)
            self.advance(0, cl.enqueue_marker(queue, self.waits(queue)))
        last_queue, event = self.frontier[0]
        assert last_queue is not None
        last_queue.flush()
        return event

    def wait_for_callers(self) -> None:
        """Wait for the caller's own commands. Polls, so that exit need not wait for them."""
        nap_s, deadline = 20e-6, None
        for event in self._foreign:
            while (status := event.command_execution_status) > 0:
                if is_exiting():
                    deadline = deadline or time.monotonic() + _EXIT_GRACE_S
                    if time.monotonic() > deadline:
                        raise DeviceError("the process is exiting")
                time.sleep(nap_s)
                nap_s = min(1.5 * nap_s, _LONGEST_NAP_S)
            if status < 0:
                raise DeviceError(f"a command that an operand waits for failed (status {status})")

    def settle(self) -> str | None:
        """Wait for every command. Returns what went wrong with the first that failed."""
        failure = None
        if self.commands and self.commands[-1].event.command_execution_status > 0:
            try:
                wait_for_event(self.commands[-1].event)
            except cl.Error as error:
                failure = f"waiting for {self._node_names()} failed: {error}"
        culprit = None
        for role, name, _, event in self.commands:
            try:
                # A copy's event that is dropped without its own wait() waits holding the GIL.
                if event.command_execution_status or isinstance(event, cl.NannyEvent):
                    wait_for_event(event)
            except cl.Error as error:
                culprit = culprit or f"{role} {name!r} failed: {error}"
        return culprit or failure

    def timings(self) -> list[Timing]:
        return [
            Timing(role, name, queue, event.profile.start, event.profile.end)
            for role, name, queue, event in self.commands
            if role != "step"
        ]

    def _node_names(self) -> str:
        nodes = [command for command in self.commands if command.role == "node"] or self.commands
        more = f" and the {len(nodes) - 1} before it" if len(nodes) > 1 else ""
        return f"{nodes[-1].role} {nodes[-1].name!r}{more}"


def wait_for_event(event: cl.Event) -> None:
    event.wait()
