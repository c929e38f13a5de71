"""A schedule with its kernels built and their values set: what a run enqueues."""

import ctypes
import threading
import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pyopencl as cl

from graphconv.errors import DeviceError
from graphconv.scheduler.bare_launch import BareLaunch, is_available
from graphconv.scheduler.device.compiler import BuildError
from graphconv.scheduler.device.driver import Driver
from graphconv.scheduler.device.process import keep_in_children
from graphconv.scheduler.device.programs import Programs, RetargetError, make_kernel
from graphconv.scheduler.plan.schedule import Schedule, Step
from graphconv.scheduler.plan.tasks import Access, Node, Role
from graphconv.scheduler.run.allocations import Block, Kind, Need
from graphconv.scheduler.run.pool import Pool
from graphconv.scheduler.slots import slots_of
from graphconv.scheduler.stream import Stream

Buffers: TypeAlias = Mapping[str, Any]
"""What a kernel takes for each tensor: a buffer, a shared pointer, or None if it is empty."""

NULL_POINTER = bytes(ctypes.sizeof(ctypes.c_void_p))
"""As a kernel's argument. Only the newest pyopencl takes None."""
_BINDINGS_PER_WORKSPACE = 128


@dataclass(frozen=True, slots=True)
class Launch:
    step: Step
    kernel: cl.Kernel
    buffers: tuple[tuple[int, str], ...]
    """The index and the tensor of each buffer argument."""
    bare: BareLaunch | None
    """How to launch it without an event, where that pays."""


class Executable:
    """Making one builds its programs, and so blocks. Any number of runs may share it."""

    def __init__(
        self, schedule: Schedule, programs: Programs, pool: Pool, driver: Driver, limit: int | None
    ) -> None:
        keep_in_children(self)
        self.schedule = schedule
        self._slots = slots_of(schedule) if driver.copies_sub_buffers else []
        if limit is not None and sum(slot.size for slot in self._slots) > limit:
            self._slots = []
        self.needs: list[Need] = [(Kind.DEVICE, slot.size) for slot in self._slots]
        if schedule.workspace_bytes and not self._slots:
            self.needs = [(Kind.WORKSPACE, schedule.workspace_bytes)]
        self.launches = _build(schedule, programs, driver.costly_events and is_available())
        self.estimate_s = sum(step.node.estimate_s for step in schedule.steps)
        names = [repr(step.node.name) for step in schedule.steps]
        more = f" and {len(names) - 8} more" if len(names) > 8 else ""
        self.description = f"node{'s' * (len(names) != 1)} {', '.join(names[:8])}{more}"
        # A kernel's arguments are captured when it is enqueued, so runs need only take turns.
        self._lock = threading.Lock()
        self._key = object()
        awaited = {index for step in schedule.steps for index in step.waits}
        tails = {step.queue: index for index, step in enumerate(schedule.steps)}
        self._ends = sorted(set(tails.values()) - awaited)
        self._needs_event = awaited | set(tails.values())
        self._constant_data = {
            name: tensor.data
            for name, tensor in schedule.tasks.tensors.items()
            if tensor.role is Role.CONSTANT
        }
        for name, data in self._constant_data.items():
            if data is None and schedule.tasks.tensors[name].nbytes:
                raise ValueError(f"the constant {name!r} has no data")
        self.constants: Block | None = None
        if self._constant_data:
            size = sum(len(data or b"") for data in self._constant_data.values())
            self.constants = Block(Kind.CONSTANTS, size)
            weakref.finalize(self, pool.give_back, self.constants).atexit = False

    def constant_buffers(self, context: cl.Context) -> Buffers:
        """Uploads them unless the pool has kept them. The caller's claim must hold them."""
        block = self.constants
        if block is None:
            return {}
        if not block.allocated:
            flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
            block.parts[self._key] = {
                name: cl.Buffer(context, flags, hostbuf=data) if data else None
                for name, data in self._constant_data.items()
            }
            block.allocated = True
        return block.parts[self._key]

    def workspace_buffers(self, blocks: Sequence[Block]) -> Buffers:
        """Each temporary's buffer, given a block for each of `needs`."""
        if not self._slots:
            return self._sub_buffers(blocks[0]) if blocks else {}
        pairs = zip(self._slots, blocks, strict=True)
        return {name: block.buffer for slot, block in pairs for name in slot.names}

    def _sub_buffers(self, workspace: Block) -> Buffers:
        """They stay with the block, for the next run."""
        parts = workspace.parts.get(self._key)
        if parts is None:
            if len(workspace.parts) >= _BINDINGS_PER_WORKSPACE:
                workspace.forget_bindings()
            parts = workspace.parts[self._key] = {
                name: workspace.region(place.offset, max(place.size, 1))
                for name, place in self.schedule.buffers.items()
            }
        return parts

    def enqueue(self, stream: Stream, buffers: Buffers) -> None:
        """Enqueue every node on its queue, after the stream's frontier."""
        if not self.launches:
            return
        done: dict[int, tuple[cl.CommandQueue | None, cl.Event]] = {}
        started = set()
        for index, launch in enumerate(self.launches):
            step = launch.step
            queue = stream.begin("node", step.node.name, step.queue)
            waits = None
            if step.queue not in started:
                started.add(step.queue)
                waits = stream.waits(queue)
            if step.waits:
                waits = (waits or []) + (stream.waits(queue, [done[i] for i in step.waits]) or [])
            needed = stream.profiled or index in self._needs_event
            event = self.launch(launch, queue, buffers, waits, needs_event=needed)
            stream.record(step.queue, event)
            if event is not None:
                done[index] = (queue, event)
        stream.frontier = [done[index] for index in self._ends]

    def enqueue_in_order(
        self,
        stream: Stream,
        buffers: Buffers,
        role: str,
        repeats: int = 1,
        every_event: bool = False,
    ) -> None:
        """Enqueue every node on the first queue, after the frontier. The last gets an event."""
        launches = self.launches * repeats
        for count, launch in enumerate(launches, 1):
            queue = stream.begin(role, launch.step.node.name, 0)
            needed = every_event or count == len(launches)
            event = self.launch(launch, queue, buffers, stream.waits(queue), needs_event=needed)
            stream.advance(0, event)

    def launch(
        self,
        launch: Launch,
        queue: cl.CommandQueue,
        buffers: Buffers,
        waits: list[cl.Event] | None,
        *,
        needs_event: bool,
    ) -> cl.Event | None:
        kernel, node = launch.kernel, launch.step.node
        with self._lock:
            for index, name in launch.buffers:
                buffer = buffers[name]
                kernel.set_arg(index, NULL_POINTER if buffer is None else buffer)
            if launch.bare is not None and not needs_event:
                launch.bare.enqueue(queue, waits)
                return None
            return cl.enqueue_nd_range_kernel(
                queue, kernel, node.global_size, node.local_size, None, waits
            )


def _build(schedule: Schedule, programs: Programs, bare: bool) -> list[Launch]:
    builds = [programs.get(step.node.program) for step in schedule.steps]
    launches = []
    # Making a kernel is slow, and a launch sets its buffers, so nodes alike in all else share one.
    kernels: dict[Hashable, cl.Kernel] = {}
    for step, build in zip(schedule.steps, builds, strict=True):
        node = step.node
        try:
            program = build.result()
        except BuildError as error:
            kind = RetargetError if node.program.ptx_target else BuildError
            raise kind(f"node {node.name!r} failed to build: {error}") from error
        buffers = tuple(
            (index, argument.tensor.name)
            for index, argument in enumerate(node.arguments)
            if isinstance(argument, Access)
        )
        values = (v.tobytes() if isinstance(v, np.generic) else v is None for v in node.arguments)
        key = (node.program, node.kernel, *values)
        if key not in kernels:
            kernels[key] = _kernel_with_values(program, node)
        eventless = BareLaunch(kernels[key], node.global_size, node.local_size) if bare else None
        launches.append(Launch(step, kernels[key], buffers, eventless))
    return launches


def _kernel_with_values(program: cl.Program, node: Node) -> cl.Kernel:
    where = f"kernel {node.kernel!r} of node {node.name!r}"
    try:
        kernel = make_kernel(program, node.kernel)
        expected = kernel.num_args
    except cl.Error as error:
        raise DeviceError(f"cannot find {where} in its source: {error}") from error
    if expected != len(node.arguments):
        raise DeviceError(f"{where} takes {expected} arguments, but got {len(node.arguments)}")
    for index, argument in enumerate(node.arguments):
        if not isinstance(argument, Access):
            try:
                kernel.set_arg(index, NULL_POINTER if argument is None else argument.tobytes())
            except cl.Error as error:
                raise DeviceError(f"{where} refuses its argument {index}: {error}") from error
    return kernel
