"""How each input gets from the caller to a buffer, and each output back."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from graphconv.scheduler.plan.tasks import Tensor
from graphconv.scheduler.run.allocations import Block, Kind, Need
from graphconv.scheduler.run.engine import Engine
from graphconv.scheduler.run.executable import Executable
from graphconv.scheduler.run.host_copy import HostArray, is_revocable
from graphconv.scheduler.run.results import (
    is_worth_locking,
    lend_to_device,
    lend_to_host,
    locked_room,
)
from graphconv.scheduler.stream import Stream

AnyArray: TypeAlias = HostArray | Array

SMALL_COPY_BYTES = 64 << 10
"""A copy this small takes less time than waiting for another queue, or than lending a block."""
_BORROWED = cl.mem_flags.READ_ONLY | cl.mem_flags.USE_HOST_PTR


class Port:
    """One tensor of one run. The base class serves where there is nothing to move."""

    needs: Sequence[Need] = ()
    host_bytes = 0
    """What the host must copy."""
    revocable = False
    """Whether the caller can free the array's memory although the run still refers to it."""
    is_read_in_place = False
    buffer: Any = None
    lent: Block | None = None
    """The block that went to the caller as a result."""

    def __init__(self, tensor: Tensor, array: AnyArray | None = None) -> None:
        self.tensor = tensor
        self.array: Any = array

    def prepare(self, engine: Engine, blocks: Sequence[Block]) -> None:
        """Take a block for each need, and set `buffer`."""

    def before(self, engine: Engine, stream: Stream) -> None:
        """Enqueue what must precede the graph."""

    def after(self, engine: Engine, stream: Stream) -> None:
        """Enqueue what must follow the graph on the device."""

    def download(self, engine: Engine, stream: Stream) -> None:
        """Enqueue the copy to the host, which touches none of the caller's device arrays."""

    def deliver(self, engine: Engine) -> AnyArray:
        """An output's result, once the device is done."""
        array: AnyArray = self.array
        return array

    def _view(self, block: Block) -> HostArray:
        return np.ndarray(self.tensor.shape, self.tensor.dtype, block.host)

    def _copy_queue(self, dedicated: int) -> int:
        return dedicated if self.tensor.nbytes > SMALL_COPY_BYTES else 0


class BorrowedInput(Port):
    """The kernels read the caller's host array in place."""

    is_read_in_place = True

    def prepare(self, engine: Engine, blocks: Sequence[Block]) -> None:
        array = self.array
        if array.dtype.kind not in "fiu":  # bfloat16 has no buffer protocol
            array = array.reshape(-1).view(np.uint8)
        self.buffer = cl.Buffer(engine.context, _BORROWED, 0, array)


class RevocableInput(BorrowedInput):
    """Borrowed from an owner that may free it, so a call that is given up waits for the kernels."""

    revocable = True


class StagedInput(Port):
    """Copied to host memory that the device shares, or through pinned memory to its own."""

    def __init__(self, engine: Engine, tensor: Tensor, array: HostArray) -> None:
        super().__init__(tensor, array)
        self.host_bytes = tensor.nbytes
        self.revocable = is_revocable(array)
        self.needs = [(kind, tensor.nbytes) for kind in _staging_kinds(engine)]

    def prepare(self, engine: Engine, blocks: Sequence[Block]) -> None:
        self._staging, self.buffer = blocks[0], blocks[-1].buffer
        engine.copier.copy(self._view(self._staging), self.array)

    def before(self, engine: Engine, stream: Stream) -> None:
        if self._staging.kind is Kind.PINNED:
            index = self._copy_queue(engine.upload_queue)
            queue = stream.begin("upload", self.tensor.name, index)
            source = self._staging.host[: self.tensor.nbytes]
            stream.add(index, cl.enqueue_copy(queue, self.buffer, source, is_blocking=False))


class HostOutput(Port):
    """The device writes to memory of ours, which becomes the result or is copied to it."""

    def __init__(self, engine: Engine, tensor: Tensor, out: HostArray | None) -> None:
        super().__init__(tensor, out)
        kinds, size = _staging_kinds(engine), tensor.nbytes
        self._lends = out is None and size > SMALL_COPY_BYTES
        if not self._lends:
            self.host_bytes = size
        elif engine.driver.locks_host_memory and is_worth_locking(size):
            kinds = (Kind.LOCKED, Kind.DEVICE)
            self.host_bytes = size if size > locked_room() else 0
        elif Kind.PINNED in kinds:
            # Pinned memory is scarce, and a forked child cannot read it.
            self.host_bytes, kinds = size, (Kind.PINNED, Kind.HOST, Kind.DEVICE)
        self.needs = [(kind, size) for kind in kinds]

    def prepare(self, engine: Engine, blocks: Sequence[Block]) -> None:
        self._staging, self.buffer = blocks[0], blocks[-1].buffer
        self._result = blocks[(len(blocks) - 1) // 2]

    def download(self, engine: Engine, stream: Stream) -> None:
        if self._staging.kind is not Kind.HOST:
            index = self._copy_queue(engine.download_queue)
            queue = stream.begin("download", self.tensor.name, index)
            target, waits = self._staging.host[: self.tensor.nbytes], stream.waits(queue)
            event = cl.enqueue_copy(queue, target, self.buffer, wait_for=waits, is_blocking=False)
            stream.advance(index, event)

    def deliver(self, engine: Engine) -> AnyArray:
        result: HostArray | None = self.array
        if self._result.kind is Kind.LOCKED and self.tensor.nbytes > locked_room():
            result = np.empty(self.tensor.shape, self.tensor.dtype)
        elif self._lends:
            self.lent = self._result
            result = lend_to_host(engine.pool, self._result, self.tensor)
        if result is None:
            return self._view(self._staging).copy()
        if self.lent is not self._staging:
            engine.copier.copy(result, self._view(self._staging))
        return result


class DeviceOperand(Port):
    """A C-contiguous device array at the start of its buffer, used in place."""

    def prepare(self, engine: Engine, blocks: Sequence[Block]) -> None:
        self.buffer = self.array.base_data


class StridedOperand(Port):
    """A device array that `mover` copies, from its tensor "source" to its tensor "target"."""

    def __init__(self, tensor: Tensor, array: Array, mover: Executable, is_output: bool) -> None:
        super().__init__(tensor, array)
        self.needs = [(Kind.DEVICE, tensor.nbytes)]
        self._mover = mover
        self._is_output = is_output

    def prepare(self, engine: Engine, blocks: Sequence[Block]) -> None:
        self.buffer = blocks[0].buffer

    def before(self, engine: Engine, stream: Stream) -> None:
        if not self._is_output:
            ends = {"source": self.array.base_data, "target": self.buffer}
            self._mover.enqueue_in_order(stream, ends, "upload")

    def after(self, engine: Engine, stream: Stream) -> None:
        if self._is_output:
            ends = {"source": self.buffer, "target": self.array.base_data}
            self._mover.enqueue_in_order(stream, ends, "download")


class DeviceResult(Port):
    """A new device array, with `queue` as its own."""

    def __init__(self, tensor: Tensor, queue: cl.CommandQueue) -> None:
        super().__init__(tensor)
        self.needs = [(Kind.DEVICE, tensor.nbytes)]
        self._queue = queue

    def prepare(self, engine: Engine, blocks: Sequence[Block]) -> None:
        self._block, self.buffer = blocks[0], blocks[0].buffer

    def deliver(self, engine: Engine) -> AnyArray:
        self.lent = self._block
        return lend_to_device(engine, self._block, self.tensor, self._queue)


def _staging_kinds(engine: Engine) -> tuple[Kind, ...]:
    return (Kind.HOST,) if engine.driver.shares_host_memory else (Kind.PINNED, Kind.DEVICE)
