"""Runs that give each tensor a buffer of its own, to find the node at fault."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from graphconv.errors import DeviceError
from graphconv.scheduler.plan.tasks import Node, Role, Tensor
from graphconv.scheduler.run.binding import Binding
from graphconv.scheduler.run.engine import Engine
from graphconv.scheduler.run.executable import Executable
from graphconv.scheduler.run.memory.allocations import Kind
from graphconv.scheduler.run.memory.host_copy import HostArray
from graphconv.scheduler.run.run import Run
from graphconv.scheduler.run.work import Work

POISON = 0xFF
"""NaN in every float type."""
GUARD = 0xA5
"""Not NaN, since a stray store of a value computed from poison could have the same bits."""
_CELLWISE_KINDS = ("add", "cast")
"""Nodes whose every cell comes from the same cell of each operand."""


class Culprit(NamedTuple):
    """The first node to write a NaN although it read no NaN, or likewise an infinity."""

    node: str
    tensor: str


class _IsolatedWork(Work):
    is_slow_to_enqueue = True
    has_review = True
    has_exact_sizes = True

    def __init__(self, executable: Executable, guard_bytes: int) -> None:
        self._executable = executable
        self.constants = set(executable.constants.values())
        self.description = executable.description
        self._guard_bytes = guard_bytes
        self._written = [
            tensor
            for tensor in executable.schedule.tasks.tensors.values()
            if tensor.role in (Role.TEMPORARY, Role.OUTPUT) and tensor.nbytes
        ]
        self.needs = [(Kind.DEVICE, t.nbytes + 2 * guard_bytes) for t in self._written]

    def _bind(self, run: Run) -> Binding:
        self._whole = [allocation.buffer for allocation in run.allocations[: len(self.needs)]]
        self._own = self._executable.constant_buffers() | run.buffers
        guard = self._guard_bytes
        for tensor, whole in zip(self._written, self._whole, strict=True):
            self._own[tensor.name] = whole.get_sub_region(guard, tensor.nbytes) if guard else whole
        binding = Binding(self._executable)
        binding.bind(self._own)
        return binding


class CheckedWork(_IsolatedWork):
    """Poisons what the graph should write, and afterwards checks the bytes on either side."""

    def __init__(self, engine: Engine, executable: Executable) -> None:
        # A simulator reports any access outside a buffer, but not one that hits a guard.
        super().__init__(executable, 0 if engine.driver.simulated else engine.info.alignment)

    def enqueue(self, run: Run) -> None:
        binding = self._bind(run)
        for tensor, whole in zip(self._written, self._whole, strict=True):
            run.fill(whole, GUARD, 0, whole.size)
            run.fill(whole, POISON, self._guard_bytes, tensor.nbytes)
        binding.launch_across_queues(run)
        for tensor in self._written:
            if tensor.role is Role.OUTPUT:
                run.copy(run.buffers[tensor.name], self._own[tensor.name], tensor.nbytes)

    def review(self, run: Run) -> None:
        if not self._guard_bytes:
            return
        queue = run.queue.companion(run.engine.download_queue)  # which no kernel can hold up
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


class PoisonedWork(Work):
    """Runs a binding from NaN, so that it cannot pass on what an earlier run left behind."""

    is_slow_to_enqueue = True

    def __init__(self, executable: Executable) -> None:
        self._binding = binding = Binding(executable)
        self.description, self.needs = binding.description, binding.needs
        self.constants = binding.constants

    def enqueue(self, run: Run) -> None:
        for tensor in self._binding.executable.schedule.tasks.tensors.values():
            if tensor.role is Role.OUTPUT and tensor.nbytes:
                run.fill(run.buffers[tensor.name], POISON, 0, tensor.nbytes)
        for allocation, (_, size) in zip(run.allocations, self.needs, strict=False):
            run.fill(allocation.buffer, POISON, 0, size)
        self._binding.enqueue(run)


class DebugWork(_IsolatedWork):
    """Runs one node at a time, and reads back what each wrote. It needs no outputs."""

    tensors: Mapping[str, HostArray]
    culprit: Culprit | None

    def __init__(
        self, executable: Executable, known: Mapping[str, HostArray] | None = None
    ) -> None:
        """The constants in `known` are taken from there, and not read back."""
        super().__init__(executable, 0)
        self._known = known or {}

    def enqueue(self, run: Run) -> None:
        super().enqueue(run)
        for allocation in run.allocations[: len(self.needs)]:
            run.fill(allocation.buffer, 0, 0, allocation.size)

    def review(self, run: Run) -> None:
        binding, schedule = self._bind(run), self._executable.schedule
        queue = cl.CommandQueue(run.engine.context, run.engine.device)
        tensors = {
            name: self._known[name] if name in self._known else self._read(queue, tensor)
            for name, tensor in schedule.tasks.tensors.items()
        }
        culprit = None
        for step, launch in zip(schedule.steps, binding.launches, strict=True):
            node = step.node
            operands = [tensors[use.tensor.name] for use in node.accesses if use.reads]
            binding.launch([launch], queue, [])
            try:
                queue.finish()
            except cl.Error as error:
                raise DeviceError(f"node {node.name!r} failed: {error}") from error
            for tensor in dict.fromkeys(use.tensor for use in node.accesses if use.writes):
                before, after = tensors[tensor.name], self._read(queue, tensor)
                tensors[tensor.name] = after
                if culprit is None and _is_at_fault(node, operands, before, after):
                    culprit = Culprit(node.name, tensor.name)
        self.tensors, self.culprit = tensors, culprit

    def _read(self, queue: cl.CommandQueue, tensor: Tensor) -> HostArray:
        content = np.empty(tensor.nbytes, np.uint8)
        if tensor.nbytes:
            cl.enqueue_copy(queue, content, self._own[tensor.name])
        return content.view(tensor.dtype).reshape(tensor.shape)


def _is_at_fault(
    node: Node, operands: Sequence[HostArray], before: HostArray, after: HostArray
) -> bool:
    """NaN and infinity count apart: an infinity that was read does not excuse inf - inf."""
    is_cellwise = node.kind in _CELLWISE_KINDS and all(a.shape == after.shape for a in operands)
    for test in (np.isnan, np.isinf):
        made = cells_that(test, after) & ~cells_that(test, before)
        if not made.any():
            continue
        for operand in operands:
            read = cells_that(test, operand)
            made &= ~(read if is_cellwise else read.any())
        if made.any():
            return True
    return False


def cells_that(test: np.ufunc, array: HostArray) -> HostArray:
    if array.dtype.kind in "iub" or array.dtype.names:
        return np.zeros(array.shape, bool)
    with np.errstate(invalid="ignore"):
        return np.asarray(test(array))
