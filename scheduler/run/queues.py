"""An OpenCL queue, with the runs that are on it and those that wait for it."""

from collections import OrderedDict, deque
from time import perf_counter
from typing import TYPE_CHECKING, Any

import pyopencl as cl

if TYPE_CHECKING:
    from graphconv.scheduler.run.run import Run

_MOST_KNOWN = 256


class Queue:
    def __init__(self, handle: cl.CommandQueue, is_usable: bool = True) -> None:
        self.handle = handle
        self.is_usable = is_usable
        """Whether it is in-order and on the runtime's device, so that kernels can go on it."""
        self.runs: deque[Run] = deque()
        """Those that hold memory. They end in this order."""
        self.waiting: OrderedDict[Run, None] = OrderedDict()
        self.is_staging = False
        self.is_watched = False
        self.stand_ins: dict[bool, Queue] = {}
        self._companions: dict[int, cl.CommandQueue] = {0: handle}

    def companion(self, index: int) -> cl.CommandQueue:
        """The queue for a run's branches or copies with that number. 0 is this one."""
        if index not in self._companions:
            handle = self.handle
            made = cl.CommandQueue(handle.context, handle.device, handle.properties)
            self._companions.setdefault(index, made)
        return self._companions[index]

    def account_for(self, run: "Run") -> None:
        """Work out the backlog of `run`, which is the last on this queue."""
        run.backlog, run.backlog_s = run.load, run.work.estimate_s
        run.lease.began = perf_counter()
        run.due = run.lease.began + run.backlog_s
        if len(runs := self.runs) > 1:
            head, tail = runs[0], runs[-2]
            run.backlog += tail.backlog
            run.backlog_s += tail.backlog_s
            run.due += tail.backlog_s - head.backlog_s + head.work.estimate_s

    def companions(self) -> list[cl.CommandQueue]:
        return list(self._companions.values())[1:]


class Queues(dict[int, Queue]):
    """The callers' queues that a runtime has met lately, by their `int_ptr`."""

    def __init__(self, context: cl.Context, device: cl.Device) -> None:
        self._context, self._device = context, device
        self._most_known = _MOST_KNOWN
        self.private = self._new(is_profiled=False)
        """For runs that do not go on a caller's queue. They wait for nothing of the caller's."""
        self.profiled = self._new(is_profiled=True)
        self.for_arrays = cl.CommandQueue(context, device)
        """Given to device arrays that have no other."""

    def __missing__(self, pointer: int) -> Queue:
        if len(self) >= self._most_known:
            self.forget_idle()
            self._most_known = max(_MOST_KNOWN, 2 * len(self))
        # The caller's own handle is void once its `with` block has ended.
        handle = cl.CommandQueue.from_int_ptr(pointer)
        unordered = handle.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
        is_ours = handle.context == self._context and handle.device == self._device
        return self.setdefault(pointer, Queue(handle, is_ours and not unordered))

    def stand_in(self, queue: Queue, is_profiled: bool) -> Queue:
        """For runs that cannot go on `queue`, but may be held up by it."""
        if is_profiled not in queue.stand_ins:
            queue.stand_ins.setdefault(is_profiled, self._new(is_profiled))
        return queue.stand_ins[is_profiled]

    def forget_idle(self) -> None:
        for pointer, queue in list(self.items()):
            if not (queue.runs or queue.waiting):
                self.pop(pointer, None)

    def _new(self, is_profiled: bool) -> Queue:
        properties: Any = cl.command_queue_properties.PROFILING_ENABLE if is_profiled else 0
        return Queue(cl.CommandQueue(self._context, self._device, properties))
