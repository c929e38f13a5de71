"""How an operand that kernels cannot use as it is gets to a buffer, or back from one."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from graphconv.scheduler.run.memory.allocations import Allocation, Kind, Need
from graphconv.scheduler.run.memory.host_copy import HostArray
from graphconv.scheduler.run.memory.results import Operand, lend_to_host, memory_of
from graphconv.scheduler.threads.workers import nap

if TYPE_CHECKING:
    from graphconv.scheduler.run.binding import Binding
    from graphconv.scheduler.run.run import Run

AnyArray: TypeAlias = HostArray | Array

SMALL_COPY_BYTES = 64 << 10
"""A copy this small takes less time than waiting for another queue, or than lending memory."""
_BORROWED = cl.mem_flags.READ_ONLY | cl.mem_flags.USE_HOST_PTR


class Transfer:
    needs: Sequence[Need] = ()
    copied_in = 0
    """The bytes that the host copies before the kernels."""
    is_slow_to_deliver = False

    def __init__(self, operand: Operand, array: Any) -> None:
        self.operand = operand
        self.array = array

    def leave_caller(self) -> None:
        """Do what needs the caller's thread, as another will start the run."""

    def stage(self, run: "Run", allocations: Sequence[Allocation]) -> Any:
        """Take an allocation for each need. Returns the kernels' buffer."""
        return allocations[-1].buffer

    def before(self, run: "Run") -> None:
        """Enqueue what must precede the kernels."""

    def after(self, run: "Run") -> None:
        """Enqueue what must follow them."""

    def deliver(self, run: "Run") -> Any:
        """An output's result, once the kernels have ended."""
        return self.array

    def _view(self, allocation: Allocation) -> HostArray:
        return np.ndarray(self.operand.shape, self.operand.dtype, allocation.host)

    def _upload(self, run: "Run", source: HostArray, index: int) -> cl.Event:
        queue, name = run.queue.companion(index), self.operand.name
        event = cl.enqueue_copy(queue, run.buffers[name], source, is_blocking=False)
        run.note("upload", name, event, index)
        if index:
            queue.flush()
            run.uploads[name] = event
        return event

    def _download(self, run: "Run", target: HostArray) -> None:
        """A slow one has a queue of its own, and is awaited here."""
        index, name = run.engine.download_queue * self.is_slow_to_deliver, self.operand.name
        queue, since = run.queue.companion(index), perf_counter()
        event = cl.enqueue_copy(queue, target, run.buffers[name], is_blocking=False)
        run.note("download", name, event, index)
        if index:
            queue.flush()
            # NVIDIA's own wait spins, and holds up other threads' uploads.
            while event.command_execution_status > cl.command_execution_status.RUNNING:
                nap(perf_counter() - since)
            event.wait()


class BorrowedInput(Transfer):
    """The kernels read the caller's host array in place."""

    def stage(self, run: "Run", allocations: Sequence[Allocation]) -> Any:
        # bfloat16 has no buffer protocol.
        array = self.array if self.array.dtype.kind in "fiu" else _as_bytes(self.array)
        return cl.Buffer(run.engine.context, _BORROWED, 0, array)


class StagedInput(Transfer):
    """Copied to host memory that the device shares, or through pinned memory to its own."""

    def __init__(self, operand: Operand, array: HostArray, is_shared: bool) -> None:
        self.operand, self.array, self.copied_in = operand, array, operand.nbytes
        size = operand.nbytes
        self.needs = [(Kind.HOST, size)] if is_shared else [(Kind.PINNED, size), operand.need]

    def stage(self, run: "Run", allocations: Sequence[Allocation]) -> Any:
        self._staging = allocations[0]
        run.engine.copier.copy(self._view(self._staging), self.array)
        return allocations[-1].buffer

    def before(self, run: "Run") -> None:
        if self._staging.kind is Kind.PINNED:
            size = self.operand.nbytes
            index = run.engine.upload_queue if size > SMALL_COPY_BYTES else 0
            self._upload(run, self._staging.host[:size], index)


class PinnedInput(Transfer):
    """Uploaded from the caller's own memory, on a queue that no kernel can hold up."""

    def __init__(self, operand: Operand, array: HostArray) -> None:
        self.operand, self.array, self.needs = operand, array, [operand.need]

    def before(self, run: "Run") -> None:
        event = self._upload(run, _as_bytes(self.array), run.engine.upload_queue)
        run.direct_uploads = [*run.direct_uploads, event]


class Portion(NamedTuple):
    """The bytes of a `LateArray` from the previous portion's end to this one's."""

    end: int
    write: Callable[[], object]


class LateArray(NamedTuple):
    """The pinned bytes of a discrete device's input, which are yet to be written."""

    memory: HostArray
    portions: Sequence[Portion]
    """They are written on the caller's thread."""


class LateInput(Transfer):
    """Each portion crosses while the host writes the next, and while earlier kernels run."""

    def __init__(self, operand: Operand, array: LateArray) -> None:
        self.operand, self.array, self.needs = operand, array, [operand.need]
        self._is_written = False

    def leave_caller(self) -> None:
        for portion in self.array.portions:
            portion.write()
        self._is_written = True

    def before(self, run: "Run") -> None:
        if run.work.overlaps_copies:
            run.late_uploads[self.operand.name] = self._send
        else:
            self._send(run)

    def _send(self, run: "Run") -> None:
        index, name, start = run.engine.upload_queue, self.operand.name, 0
        queue, target = run.queue.companion(index), run.buffers[name]
        for end, write in self.array.portions:
            if not self._is_written:
                write()
            source = self.array.memory[start:end]
            event = cl.enqueue_copy(queue, target, source, dst_offset=start, is_blocking=False)
            run.note("upload", name, event, index)
            run.direct_uploads = [*run.direct_uploads, event]
            queue.flush()
            run.uploads[name], start = event, end


class HostOutput(Transfer):
    """The device writes to memory of ours, which becomes the result or is copied to it."""

    def __init__(
        self, operand: Operand, out: HostArray | None, is_shared: bool, is_unified: bool
    ) -> None:
        self.operand, self.array = operand, out
        size = operand.nbytes
        is_large = size > SMALL_COPY_BYTES
        self._lends = is_large and out is None
        self.is_slow_to_deliver = is_large and not (is_shared and self._lends)
        self.needs = [(Kind.HOST, size)] * (is_shared or self._lends)
        self._is_shared = is_shared
        if not is_shared:
            self.needs += [(Kind.PINNED, size)] * (not (is_unified and self._lends))
            self.needs += [operand.need]

    def stage(self, run: "Run", allocations: Sequence[Allocation]) -> Any:
        self._result, self._staging = allocations[0], allocations[max(len(allocations) - 2, 0)]
        return allocations[-1].buffer

    def after(self, run: "Run") -> None:
        if not (self._is_shared or self.is_slow_to_deliver):
            self._download(run, self._staging.host[: self.operand.nbytes])

    def deliver(self, run: "Run") -> Any:
        staging = self._staging
        if self.is_slow_to_deliver and not self._is_shared:
            self._download(run, staging.host[: self.operand.nbytes])
        result = lend_to_host(self.operand, self._result) if self._lends else self.array
        if result is None:
            return self._view(staging).copy()
        if not self._lends or staging is not self._result:
            run.engine.copier.copy(result, self._view(staging))
        return result


class PinnedOutput(Transfer):
    """Downloaded once the kernels have ended, so that a call cancelled earlier leaves it alone."""

    is_slow_to_deliver = True

    def __init__(self, operand: Operand, out: HostArray) -> None:
        self.operand, self.array, self.needs = operand, out, [operand.need]

    def deliver(self, run: "Run") -> Any:
        self._download(run, _as_bytes(self.array))
        return self.array


class EarlyOutput(Transfer):
    """A pinned `out` that is downloaded as soon as it is written, beside the later kernels."""

    def __init__(self, operand: Operand, out: HostArray) -> None:
        self.operand, self.array, self.needs = operand, out, [operand.need]

    def before(self, run: "Run") -> None:
        run.writers[self.operand.name] = []

    def after(self, run: "Run") -> None:
        index, name = run.engine.download_queue, self.operand.name
        queue, waits = run.queue.companion(index), run.writers[name] or None
        target, source = _as_bytes(self.array), run.buffers[name]
        event = cl.enqueue_copy(queue, target, source, wait_for=waits, is_blocking=False)
        run.commands.insert(-1, (("download", name, index), event))  # the last is the kernels' end
        queue.flush()


class DeviceView(Transfer):
    """A device array that starts inside its buffer, or is strided and has a `mover`.

    That copies from its tensor "source" to its tensor "target".
    """

    def __init__(self, operand: Operand, array: Array, mover: "Binding | None") -> None:
        self.operand, self.array, self.needs = operand, array, [operand.need]
        self._mover = mover

    def before(self, run: "Run") -> None:
        if not self.operand.is_output:
            self._move(run, run.buffers[self.operand.name], memory_of(self.array), "src_offset")

    def after(self, run: "Run") -> None:
        if self.operand.is_output:
            self._move(run, memory_of(self.array), run.buffers[self.operand.name], "dst_offset")

    def _move(self, run: "Run", target: Any, source: Any, offset_name: str) -> None:
        if (mover := self._mover) is None:
            run.copy(target, source, self.operand.nbytes, **{offset_name: int(self.array.offset)})
        else:
            mover.bind({"source": source, "target": target})
            mover.launch(mover.launches, run.queue.handle, run.commands)


def _as_bytes(array: HostArray) -> HostArray:
    return array.reshape(-1).view(np.uint8)
