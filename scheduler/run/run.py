"""One call on its way through the device: its operands, its commands and its results."""

import threading
from collections.abc import Callable, Sequence
from operator import itemgetter, methodcaller
from typing import TYPE_CHECKING, Any, NamedTuple

import pyopencl as cl
from pyopencl.array import Array

from graphconv.scheduler.run.memory.allocations import Allocation, Lease, Need
from graphconv.scheduler.run.memory.pool import INLINE_BYTES
from graphconv.scheduler.run.memory.results import Operand, lend_to_device
from graphconv.scheduler.run.queues import Queue
from graphconv.scheduler.run.transfers import HostOutput, Transfer
from graphconv.scheduler.run.work import Work
from graphconv.scheduler.threads.promise import Promise

if TYPE_CHECKING:
    from graphconv.scheduler.run.engine import Engine
    from graphconv.scheduler.run.streams import Stream

STATUS = cl.event_info.COMMAND_EXECUTION_STATUS
"""pyopencl's properties wrap `get_info` in Python, which triples its cost."""
_status, _event = methodcaller("get_info", STATUS), itemgetter(1)


class Timing(NamedTuple):
    """When a command ran, by the device's clock."""

    role: str
    """"node", "upload" or "download"."""
    name: str
    queue: int
    start_ns: int
    end_ns: int


class Run(Promise[None]):
    """Done once the device has no more use for its memory, and its results are complete.

    The class holds the defaults, so that a call on plain device arrays sets little.
    """

    arrays: list[Array]
    """The caller's device arrays."""
    new_arrays: list[tuple[int, Operand]]
    """The results on the device, each with the index of its allocation."""
    home: cl.CommandQueue
    """The queue of its new device arrays."""
    is_on_device: bool
    needs: list[Need]
    size = 0
    """The sum of the needs."""
    load: float
    transfers: Sequence[Transfer] = ()
    fills_host_arrays = False
    is_slow_to_start = False
    is_slow_to_finish = False
    reads_revocable = False
    """Whether staging reads host memory that the caller may free once its call has raised."""
    holds_host_arrays = False
    """Whether its commands use such memory until it is done."""
    uploads: dict[str, cl.Event]
    """Those on a queue of their own, by operand. Kernels that do not read one need not wait."""
    late_uploads: "dict[str, Callable[[Run], None]]"
    """Each puts its operand among `uploads`, and is called before its first reader."""
    writers: dict[str, list[cl.Event]]
    """The last kernels that write each operand that is downloaded before the last kernel ends."""
    direct_uploads: Sequence[cl.Event] = ()
    guard: "threading.Lock | None" = None
    """Held around each use of the caller's arrays that a cancelled call must outlast."""

    meanwhile: Callable[[], None] | None = None
    """Work for a blocking caller while the device runs. Such a caller makes even many launches."""

    dependencies: Sequence[cl.Event] = ()
    """The caller's commands that the order of `queue` does not put first."""
    other_queues: Sequence[Queue] = ()
    streams: "tuple[Stream, ...]" = ()
    timings: list[Timing] | None = None
    is_profiled = False

    sole_result: str | None = None
    """The result that the call returns. With None, it returns them all by name."""

    ticket = 0
    has_exact_sizes = False
    lease = Lease()
    allocations: Sequence[Allocation] = ()
    backlog = 0.0
    """The loads of its queue's runs since that was last empty, its own included."""
    backlog_s = 0.0
    """Likewise for their estimates."""
    due = 0.0
    """When it should have ended, by `time.perf_counter` and the estimates."""
    last: cl.Event | None = None
    """Follows all its commands. Set only once enqueueing has ended."""
    has_begun = False
    is_plain = False
    """Whether `last` is its only event, and it has nothing to deliver."""
    may_stay = False
    """Whether its poller need only mark it done, and can leave the rest to a later sweep."""
    is_cancelled = False
    is_awaited = False
    """Whether a thread must see it through, since no caller polls it."""
    enqueued: Promise[None] | None = None
    failure: BaseException | None = None
    """Why it could not be enqueued whole."""

    def __init__(self, engine: "Engine", work: Work) -> None:
        self.is_done, self.error, self._callbacks = False, None, []
        self.engine, self.work, self.queue = engine, work, engine.queues.private
        self.commands: list[tuple[tuple[str, str, int], cl.Event]] = []
        self.buffers: dict[str, Any] = {}
        self.results: dict[str, Any] = {}
        self.written: set[int] = set()
        """The ids of those `events` lists in which its event stands for a write."""

    def take(
        self, operands: Sequence[Operand], arrays: Sequence[Any], on_device: bool | None = None
    ) -> list[tuple[Operand, Any]]:
        """Bind the dense device arrays, and return the other operands, for `add` or `buffers`.

        `arrays` has the inputs first, and None for a new result, which goes `on_device`. By default
        it does if any input is there.
        """
        engine, work = self.engine, self.work
        self.load, self.needs, self.is_slow_to_finish = work.load, [*work.needs], work.has_review
        self.arrays, self.new_arrays = [], []
        unbound, home = [], None
        for operand, array in zip(operands, arrays, strict=True):
            if array is None and on_device and operand.nbytes:
                self.new_arrays.append((len(self.needs), operand))
                self.needs.append(operand.need)
                self.load += operand.load
                continue
            if isinstance(array, Array):
                self.arrays.append(array)
                home = home or array.queue
                if operand.is_output:
                    self.written.add(id(array.events))
                elif on_device is None:
                    on_device = True
                buffer = operand.buffer_of(array)
                if buffer is not None and array.context == engine.context:
                    self.buffers[operand.name] = buffer
                    continue
            unbound.append((operand, array))
        self.is_on_device, self.home = bool(on_device), home or engine.queues.for_arrays
        return unbound

    def profile(self) -> list[Timing]:
        """Time every command. The list is filled when the run ends."""
        self.is_profiled, self.queue, self.timings = True, self.engine.queues.profiled, []
        return self.timings

    def add(self, transfer: Transfer) -> None:
        if not self.transfers:
            self.transfers, self.guard = [], threading.Lock()
            self.uploads, self.late_uploads, self.writers, self._copied_in = {}, {}, {}, 0
        self.transfers.append(transfer)  # type: ignore[attr-defined]
        self.needs += transfer.needs
        self.load += transfer.operand.load * bool(transfer.needs)
        self._copied_in += transfer.copied_in
        self.is_slow_to_start = self._copied_in > INLINE_BYTES
        self.fills_host_arrays |= isinstance(transfer, HostOutput)
        self.is_slow_to_finish |= transfer.is_slow_to_deliver

    def stage(self) -> None:
        """Copy host arrays in, and give each operand that has a transfer its buffer."""
        taken = len(self.work.needs) + len(self.new_arrays)
        for transfer in self.transfers:
            mine = self.allocations[taken : taken + len(transfer.needs)]
            self.buffers[transfer.operand.name] = transfer.stage(self, mine)
            taken += len(mine)

    def enqueue(self) -> None:
        queue = self.queue
        for index, operand in self.new_arrays:
            self.buffers[operand.name] = self.allocations[index].buffer
        self.has_begun = True
        if self.streams and self.dependencies:
            cl.enqueue_barrier(queue.handle, self.dependencies)
        for transfer in self.transfers:
            transfer.before(self)
        if self.transfers and self.uploads and not self.work.overlaps_copies:
            cl.enqueue_barrier(queue.handle, list(self.uploads.values()))
        self.work.enqueue(self)
        for transfer in self.transfers:
            transfer.after(self)
        queue.handle.flush()

        # The device is under way, so the rest costs the caller no time.
        last = self.commands[-1][1]
        self._publish(last)
        kind = self.engine.array_type
        for index, operand in self.new_arrays:
            allocation = self.allocations[index]
            events = [last] if self.streams else []
            self.written.add(id(events))
            self.results[operand.name] = lend_to_device(
                operand, allocation, self.home, events, kind
            )
        self.last = last
        self.engine.monitor.ends[id(last)] = self

    def cut_short(self) -> None:
        """End a run that was not enqueued whole, with a marker after whatever was."""
        queue = self.queue
        tails = [cl.enqueue_marker(other) for other in queue.companions()] if self.has_begun else []
        for marker in tails:
            marker.command_queue.flush()
        last = cl.enqueue_marker(queue.handle, tails or None)
        queue.handle.flush()
        if self.has_begun and self.arrays:
            self._publish(last)
        self.is_cancelled, self.last = True, last

    def note(self, role: str, name: str, event: cl.Event, queue: int = 0) -> None:
        self.commands.append(((role, name, queue), event))

    def copy(self, target: Any, source: Any, size: int, **offsets: int) -> None:
        event = cl.enqueue_copy(self.queue.handle, target, source, byte_count=size, **offsets)  # type: ignore[call-overload]
        self.note("step", "copy", event)

    def fill(self, buffer: cl.Buffer, byte: int, offset: int, size: int) -> None:
        pattern: Any = bytes([byte])
        event = cl.enqueue_fill_buffer(self.queue.handle, buffer, pattern, offset, size)
        self.note("step", "fill", event)

    def has_succeeded(self) -> bool:
        """Whether its commands, and those that it waited for, have all ended well."""
        try:
            return not any(map(_status, [*self.dependencies, *map(_event, self.commands)]))
        except cl.Error:
            return False

    def deliver(self) -> None:
        """Complete the results, unless the call was cancelled. Repeating it does no harm."""
        if self.work.has_review and not self.is_cancelled:
            self.work.review(self)
        if self.guard is not None:
            with self.guard:
                if not self.is_cancelled:
                    for transfer in self.transfers:
                        if transfer.operand.is_output:
                            self.results[transfer.operand.name] = transfer.deliver(self)
        if self.timings is not None and not self.is_cancelled:
            to_ns = self.engine.driver.nanoseconds
            self.timings[:] = [
                Timing(*label, to_ns(event.profile.start), to_ns(event.profile.end))
                for label, event in self.commands
                if label[0] != "step"
            ]

    def finish(self, error: BaseException | None = None) -> None:
        """Return the memory, and wake whoever waits. Repeating it does no harm."""
        if not self.is_done:
            self.error = self.failure or error
        if error is None:
            self.buffers, self.transfers, self.meanwhile = {}, (), None
        elif self.failure is None:
            for stream in self.streams:
                stream.errors.append(error)
        self.end(keeps_arrays=error is not None)
        if self.enqueued is not None:
            self.enqueued.settle()

    def end(self, keeps_arrays: bool = False) -> None:
        """All that `finish` has to do for a plain run that succeeded."""
        self.lease.is_over = True
        self.engine.monitor.ends.pop(id(self.last), None)
        for stream in self.streams:
            stream.runs.pop(self, None)
        if not keeps_arrays:
            # This thread may hold the run for a while yet, and the next call needs that memory.
            self.arrays = []
        self.is_done = True
        if self._callbacks:
            self.settle()

    def wait_for_arrays(self) -> None:
        """After cancelling: block until nothing that has begun uses the caller's host arrays."""
        if self.guard is not None:
            with self.guard:
                uploads = self.direct_uploads
            for upload in uploads:
                upload.wait()

    def culprit(self, symptom: object) -> str:
        """Which command failed, as far as the events tell."""
        named = [(role, name, event) for (role, name, _), event in self.commands]
        suspects = [(role, name) for role, name, event in named if status_of(event) < 0]
        suspects = suspects or [(role, name) for role, name, _ in named if role == "node"][-1:]
        what = "{} {!r}".format(*suspects[0]) if suspects else self.work.description
        if self.engine.driver.launches_without_events and not self.is_profiled and suspects:
            what += f" (or another of {self.work.description}; a profiled run tells which)"
        return f"{what} failed: {symptom}"

    def _publish(self, last: cl.Event) -> None:
        """Add `last` to the arrays' events, and drop those that it makes needless."""
        ends = self.engine.monitor.ends
        for array in self.arrays:
            events, kept = array.events, []
            count = len(events)
            for event in events[:count]:
                if (earlier := ends.get(id(event))) is None:
                    if event.get_info(STATUS):
                        kept.append(event)
                elif earlier.queue is not self.queue:
                    kept.append(event)
                elif id(events) in earlier.written:
                    self.written.add(id(events))
            events[:count] = [*kept, last]  # `add_event` would block on the older ones
        if self.streams:
            for other in self.other_queues:
                cl.enqueue_barrier(other.handle, [last])


def status_of(event: Any) -> int:
    """After some faults, a driver refuses even to tell."""
    try:
        status: int = event.get_info(STATUS)
    except cl.Error as error:
        return error.code
    return status
