"""Runs that give each tensor a buffer of its own, to find the node at fault."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyopencl as cl

from graphconv.errors import DeviceError
from graphconv.scheduler.plan.tasks import Node, Role, Tensor
from graphconv.scheduler.run.allocations import Block, Kind
from graphconv.scheduler.run.engine import Engine
from graphconv.scheduler.run.executable import Executable
from graphconv.scheduler.run.host_copy import HostArray
from graphconv.scheduler.run.work import Work, copy_buffer
from graphconv.scheduler.stream import Stream

POISON = 0xFF
"""NaN in every float type."""
GUARD = 0xA5
"""Not NaN, since a stray store of a value computed from poison could have the same bits."""
_CELLWISE_KINDS = ("add", "cast")
"""Nodes whose every cell comes from the same cell of each operand."""


@dataclass(frozen=True)
class DebugReport:
    """What `plan.debug` found."""

    tensors: Mapping[str, HostArray] = field(repr=False)
    """Every tensor of the graph by name, on the host. Cells that no node wrote are zero."""
    first_nonfinite: str | None
    """The first node to write a NaN although it read no NaN, or likewise an infinity."""


class _IsolatedWork(Work):
    is_slow_to_enqueue = True
    exact_sizes = True

    def __init__(self, executable: Executable, guard_bytes: int) -> None:
        self._executable = executable
        self.constants = executable.constants
        self.description = executable.description
        self._guard_bytes = guard_bytes
        self._written = [
            tensor
            for tensor in executable.schedule.tasks.tensors.values()
            if tensor.role in (Role.TEMPORARY, Role.OUTPUT) and tensor.nbytes
        ]
        self.needs = [(Kind.WORKSPACE, t.nbytes + 2 * guard_bytes) for t in self._written]

    def prepare(self, engine: Engine, blocks: Sequence[Block], buffers: dict[str, Any]) -> None:
        self.buffers = buffers
        self._whole = [block.buffer for block in blocks]
        self._own: dict[str, Any] = dict.fromkeys(self._executable.schedule.tasks.tensors)
        self._own.update(buffers)
        self._own.update(self._executable.constant_buffers(engine.context))
        guard = self._guard_bytes
        for tensor, block in zip(self._written, blocks, strict=True):
            block.forget_bindings()  # here the parent buffer is used too
            self._own[tensor.name] = block.region(guard, tensor.nbytes) if guard else block.buffer


class CheckedWork(_IsolatedWork):
    """Poisons what the graph should write, and afterwards checks the bytes on either side."""

    def __init__(self, engine: Engine, executable: Executable) -> None:
        # A simulator reports any access outside a buffer, but not one that hits a guard.
        super().__init__(executable, 0 if engine.driver.simulated else engine.info.alignment)

    def enqueue(self, engine: Engine, stream: Stream) -> None:
        for tensor, whole in zip(self._written, self._whole, strict=True):
            _fill(stream, whole, GUARD, 0, whole.size)
            _fill(stream, whole, POISON, self._guard_bytes, tensor.nbytes)
        self._executable.enqueue(stream, self._own)
        for tensor in self._written:
            if tensor.role is Role.OUTPUT:
                name = tensor.name
                copy_buffer(stream, self.buffers[name], self._own[name], tensor.nbytes)

    def review(self, engine: Engine, stream: Stream) -> None:
        if not self._guard_bytes:
            return
        queue = stream.queue(engine.download_queue + 1)  # which no other run can hold up
        guard = np.empty(self._guard_bytes, np.uint8)
        for tensor, whole in zip(self._written, self._whole, strict=True):
            ends = {"before the start": 0, "past the end": whole.size - self._guard_bytes}
            for side, offset in ends.items():
                cl.enqueue_copy(queue, guard, whole, src_offset=offset)
                if (guard != GUARD).any():
                    writers = " or ".join(map(repr, self._writers(tensor))) or "of unknown name"
                    raise DeviceError(f"node {writers} wrote {side} of {tensor.name!r}")

    def _writers(self, tensor: Tensor) -> list[str]:
        return [
            step.node.name
            for step in self._executable.schedule.steps
            if any(use.writes and use.tensor.name == tensor.name for use in step.node.accesses)
        ]


class DebugWork(_IsolatedWork):
    """Runs one node at a time, and reads back what each wrote. It needs no output ports."""

    holds_its_queue = True
    report: DebugReport

    def __init__(self, executable: Executable) -> None:
        super().__init__(executable, 0)

    def enqueue(self, engine: Engine, stream: Stream) -> None:
        for whole in self._whole:
            _fill(stream, whole, 0, 0, whole.size)

    def review(self, engine: Engine, stream: Stream) -> None:
        executable = self._executable
        tensors = {
            name: self._read(stream, tensor)
            for name, tensor in executable.schedule.tasks.tensors.items()
        }
        culprit = None
        for launch in executable.launches:
            node = launch.step.node
            operands = [tensors[use.tensor.name] for use in node.accesses if use.reads]
            queue = stream.begin("node", node.name, 0)
            executable.launch(launch, queue, self._own, None, needs_event=False)
            queue.finish()
            for tensor in {use.tensor for use in node.accesses if use.writes}:
                before, after = tensors[tensor.name], self._read(stream, tensor)
                tensors[tensor.name] = after
                if culprit is None and _is_at_fault(node, operands, before, after):
                    culprit = node.name
        self.report = DebugReport(tensors, culprit)

    def _read(self, stream: Stream, tensor: Tensor) -> HostArray:
        content = np.empty(tensor.nbytes, np.uint8)
        if tensor.nbytes:
            cl.enqueue_copy(stream.queue(0), content, self._own[tensor.name])
        return content.view(tensor.dtype).reshape(tensor.shape)


def _fill(stream: Stream, buffer: cl.Buffer, byte: int, offset: int, size: int) -> None:
    queue = stream.begin("step", "fill", 0)
    pattern: Any = np.uint8(byte)
    event = cl.enqueue_fill_buffer(queue, buffer, pattern, offset, size, stream.waits(queue))
    stream.advance(0, event)


def _is_at_fault(
    node: Node, operands: Sequence[HostArray], before: HostArray, after: HostArray
) -> bool:
    """NaN and infinity count apart: an infinity that was read does not excuse inf - inf."""
    is_cellwise = node.kind in _CELLWISE_KINDS and all(a.shape == after.shape for a in operands)
    for test in (np.isnan, np.isinf):
        made = _cells(test, after) & ~_cells(test, before)
        if not made.any():
            continue
        for operand in operands:
            read = _cells(test, operand)
            made &= ~(read if is_cellwise else read.any())
        if made.any():
            return True
    return False


def _cells(test: np.ufunc, array: HostArray) -> HostArray:
    if array.dtype.kind in "iub" or array.dtype.names:
        return np.zeros(array.shape, bool)
    with np.errstate(invalid="ignore"):
        return np.asarray(test(array))
