"""An executable as a flat list of launches, whose kernels keep their arguments between runs."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import pyopencl as cl

from graphconv.errors import DeviceError
from graphconv.scheduler.device import native
from graphconv.scheduler.device.forks import keep_in_children
from graphconv.scheduler.device.limits import launch_failure
from graphconv.scheduler.device.native import make_kernel
from graphconv.scheduler.plan.tasks import Access, Node, Role
from graphconv.scheduler.run.executable import Executable
from graphconv.scheduler.run.memory.allocations import Allocation, Kind
from graphconv.scheduler.run.run import Run
from graphconv.scheduler.run.work import BACKLOG_S, Work, load_of

_Argument: TypeAlias = tuple[Callable[[int, Any], None], int]
"""A kernel's `set_arg`, and an index."""

_MANY_LAUNCHES = 256
_LAUNCH_S = 6e-6
_MOST_VIEWS_OF_OTHERS = 1024


class Launch(NamedTuple):
    label: tuple[str, str, int]
    """The role, the node's name and its queue, as `Run.commands` has them."""
    kernel: cl.Kernel
    global_size: tuple[int, ...]
    local_size: tuple[int, ...] | None
    eventless: tuple[object, ...] | None = None
    """How to launch it without an event, where that pays."""


class Binding(Work):
    """One thread at a time may use it. For a plan's own, the dispatcher's lock sees to that."""

    overlaps_copies = True

    def __init__(self, executable: Executable, role: str = "node") -> None:
        keep_in_children(self)
        self.executable = executable
        schedule = executable.schedule
        nodes = [step.node for step in schedule.steps]
        self.description = executable.description
        self.needs = [(Kind.WORKSPACE, schedule.workspace_bytes)] * bool(schedule.workspace_bytes)
        self.constants = set(executable.constants.values())
        self.estimate_s = sum(max(node.estimate_s, _LAUNCH_S) for node in nodes)
        # A user's kernel may take any time.
        doubt_s = 0 if all(node.estimate_s for node in nodes) else BACKLOG_S / 8
        self.load = load_of(self.estimate_s + doubt_s, len(nodes))
        self.is_slow_to_enqueue = len(nodes) > _MANY_LAUNCHES
        self._launcher: Any = native.eventless_launcher(may_block=self.is_slow_to_enqueue)
        self._saves_events = executable.driver.launches_without_events and bool(self._launcher)

        self.launches: list[Launch] = []
        self.operands: dict[str, list[_Argument]] = {}
        """Where each tensor that a call brings goes."""
        self._internals: dict[str, list[_Argument]] = {}
        self._queue_pointer = native.pointer()
        for count, step in enumerate(schedule.steps, 1):
            node = step.node
            kernel = self._kernel(node)
            launch = Launch(
                (role, node.name, step.queue), kernel, node.global_size, node.local_size
            )
            self.launches.append(self.without_event(launch) if count < len(nodes) else launch)
        self._awaited = {index for step in schedule.steps for index in step.waits}
        self._is_serial = schedule.queue_count == 1 and bool(nodes)
        self._bound_to: object = None

    def enqueue(self, run: Run) -> None:
        _set(self.operands, run.buffers)
        has_copies = run.transfers and (run.uploads or run.late_uploads or run.writers)
        self.enqueue_bound(run, needs_events=run.is_profiled or bool(has_copies))

    def enqueue_bound(self, run: Run, needs_events: bool = False) -> None:
        """With the operands set already."""
        if self._internals:
            workspace = run.allocations[0] if self.needs else None
            state = (workspace and workspace.views.token, self.uploaded_at)
            if state != self._bound_to:
                self._bound_to = None
                _set(self._internals, self._internal_buffers(workspace))
                self._bound_to = state
        if self._is_serial and not needs_events:
            self.launch(self.launches, run.queue.handle, run.commands)
        else:
            self.launch_across_queues(run)

    def without_event(self, launch: Launch) -> Launch:
        """The same launch, with no event if that pays."""
        if not self._saves_events:
            return launch
        eventless = native.eventless_launch(self._queue_pointer, *launch[1:4])
        return Launch(*launch[:4], eventless)

    def bind(self, buffers: Mapping[str, Any]) -> None:
        """Give every tensor a buffer of the caller's choice."""
        self._bound_to = None
        _set(self.operands | self._internals, buffers)

    def launch(
        self,
        launches: Sequence[Launch],
        queue: cl.CommandQueue,
        commands: list[Any],
        waits: list[cl.Event] | None = None,
    ) -> None:
        """In order on one queue. Those that get an event are added to `commands`."""
        launcher, self._queue_pointer.value = self._launcher, queue.int_ptr
        for label, kernel, global_size, local_size, eventless in launches:
            try:
                if eventless is None:
                    event = cl.enqueue_nd_range_kernel(
                        queue, kernel, global_size, local_size, None, waits
                    )
                    commands.append((label, event))
                elif status := launcher(*eventless):
                    raise native.launch_error(status)
            except cl.Error as error:
                raise launch_failure(
                    self.executable.schedule.tasks.nodes[label[1]], error
                ) from error

    def launch_across_queues(self, run: Run) -> None:
        """Branches start after what is on the run's queue, and join it again."""
        steps, main = self.executable.schedule.steps, run.queue.handle
        queues = [run.queue.companion(n) for n in range(self.executable.schedule.queue_count)]
        tails = {step.queue: index for index, step in enumerate(steps)}
        if len(queues) > 1:
            start = cl.enqueue_marker(main)
            main.flush()
            for queue in queues[1:]:
                cl.enqueue_barrier(queue, [start])
        events: dict[int, cl.Event] = {}
        uploads, late, writers = (
            (run.uploads, run.late_uploads, run.writers) if run.transfers else ({}, {}, {})
        )
        first_reads, last_writes = self._operand_ends
        for index, (step, launch) in enumerate(zip(steps, self.launches, strict=True)):
            queue, waits = queues[step.queue], [events[n] for n in step.waits]
            for name in first_reads.get(index, ()):
                if name in late:
                    queue.flush()  # so that the device works meanwhile
                    late.pop(name)(run)
                if name in uploads:
                    waits.append(uploads[name])
            written = [writers[name] for name in last_writes.get(index, ()) if name in writers]
            is_awaited = index in self._awaited or tails[step.queue] == index or written
            if is_awaited or waits or run.is_profiled:
                launch = Launch(*launch[:4])
            self.launch([launch], queue, run.commands, waits or None)
            if is_awaited:
                events[index] = run.commands[-1][1]
                for others in written:
                    others.append(events[index])
                queue.flush()  # or a wait on another queue may never end
        ends = [events[i] for queue, i in tails.items() if queue and i not in self._awaited]
        if ends or not steps:
            run.note("step", "join", cl.enqueue_marker(main, ends or None))

    @cached_property
    def _operand_ends(self) -> tuple[dict[int, list[str]], dict[int, list[str]]]:
        """By step: the inputs that it is the first of its queue to read, and likewise the outputs
        that it is the last to write. The queue's order does the rest."""
        firsts: dict[tuple[str, int], int] = {}
        lasts: dict[tuple[str, int], int] = {}
        for index, step in enumerate(self.executable.schedule.steps):
            for use in step.node.accesses:
                if use.tensor.role is Role.INPUT:
                    firsts.setdefault((use.tensor.name, step.queue), index)
                elif use.writes and use.tensor.role is Role.OUTPUT:
                    lasts[use.tensor.name, step.queue] = index
        return _names_by_step(firsts), _names_by_step(lasts)

    def _internal_buffers(self, workspace: Allocation | None) -> dict[str, Any]:
        schedule = self.executable.schedule
        buffers = self.executable.constant_buffers()
        if workspace is not None:
            for name, place in schedule.buffers.items():
                if place.size:
                    buffers[name] = workspace.views.region(*schedule.region(name))
            if len(workspace.views) > _MOST_VIEWS_OF_OTHERS + 2 * len(schedule.buffers):
                workspace.is_reusable = False
        return buffers

    def _kernel(self, node: Node) -> cl.Kernel:
        """A kernel for `node` alone, with every argument set but its buffers."""
        where = f"kernel {node.kernel!r} of node {node.name!r}"
        try:
            kernel = make_kernel(self.executable.programs[node.program], node.kernel)
            expected = kernel.num_args
        except cl.Error as error:
            raise DeviceError(f"cannot find {where} in its source: {error}") from error
        if expected != len(node.arguments):
            raise DeviceError(f"{where} takes {expected} arguments, but got {len(node.arguments)}")
        for index, argument in enumerate(node.arguments):
            if isinstance(argument, Access) and argument.tensor.nbytes:
                is_operand = argument.tensor.role in (Role.INPUT, Role.OUTPUT)
                arguments = self.operands if is_operand else self._internals
                arguments.setdefault(argument.tensor.name, []).append((kernel.set_arg, index))
                continue
            is_null = argument is None or isinstance(argument, Access)
            try:
                kernel.set_arg(index, native.NULL_POINTER if is_null else argument.tobytes())  # type: ignore[union-attr]
            except cl.Error as error:
                raise DeviceError(f"{where} refuses its argument {index}: {error}") from error
        return kernel


def _set(arguments: Mapping[str, Sequence[_Argument]], buffers: Mapping[str, Any]) -> None:
    for name, places in arguments.items():
        for set_arg, index in places:
            set_arg(index, buffers[name])


def _names_by_step(steps: Mapping[tuple[str, int], int]) -> dict[int, list[str]]:
    names: dict[int, list[str]] = {}
    for (name, _), index in steps.items():
        names.setdefault(index, []).append(name)
    return names
