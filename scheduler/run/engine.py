"""One open device, with its programs, memory, queues and threads."""

import threading
from time import perf_counter

import pyopencl as cl
from pyopencl.array import Array

from graphconv.errors import DeviceError
from graphconv.scheduler.device.description import describe
from graphconv.scheduler.device.driver import driver_of
from graphconv.scheduler.device.forks import keep_in_children
from graphconv.scheduler.device.programs import Programs
from graphconv.scheduler.plan.schedule import Schedule, make_schedule
from graphconv.scheduler.plan.tasks import DeviceData, TaskGraph
from graphconv.scheduler.run.admission import Admission
from graphconv.scheduler.run.dispatcher import Dispatcher
from graphconv.scheduler.run.executable import Executable
from graphconv.scheduler.run.memory.allocations import Allocator
from graphconv.scheduler.run.memory.constants import Constants
from graphconv.scheduler.run.memory.host_copy import HostCopier
from graphconv.scheduler.run.memory.pool import Pool
from graphconv.scheduler.run.memory.results import WatchedArray, take_over
from graphconv.scheduler.run.monitor import Monitor
from graphconv.scheduler.run.queues import Queues
from graphconv.scheduler.threads.workers import Workers

IDLE_MEMORY_S = 30.0
"""Memory that no run has used for this long goes back to the driver. It must outlast a slow
training step, or each step would pay page faults."""
_DEFAULT_SHARE_OF_MEMORY = 0.9
_CPU_QUEUES = 2
_CPU_HOP_S = 1e-3
"""One kernel fills every core, so by default only long branches leave the first queue."""


class Engine:
    def __init__(
        self, context: cl.Context, device: cl.Device, queues: int | None, memory_limit: int | None
    ) -> None:
        keep_in_children(self)
        self.context = context
        self.device = device
        self.info = info = describe(device)
        self.driver = driver = driver_of(device)
        self._queue_count = queues or (1 if info.is_gpu else _CPU_QUEUES)
        self._hop_s = driver.hop_s if queues or info.is_gpu else _CPU_HOP_S
        self.upload_queue, self.download_queue = self._queue_count, self._queue_count + 1
        if memory_limit is None:
            memory_limit = int(_DEFAULT_SHARE_OF_MEMORY * info.global_bytes)

        self.array_type = Array if driver.counts_buffer_uses else WatchedArray
        self.programs = Programs(context, device, driver)
        self.queues = Queues(context, device)
        self.copier = HostCopier()
        self.allocator = Allocator(context, device, driver)
        self.constants = Constants(self.allocator)
        self.pool = Pool(memory_limit, info, driver, self.constants)
        self._dispatching, self._tidying = Workers("dispatch"), Workers("tidy")
        only_thread = self._dispatching if driver.simulated else None
        self.monitor = Monitor(info.is_gpu, lambda: self.dispatcher.wake(), only_thread)
        self.admission = Admission(self.monitor, self.pool, self.constants, self._keep_tidy)
        self.dispatcher: Dispatcher = Dispatcher(
            self.monitor, self.admission, self.allocator, self._dispatching
        )

    def schedule(self, tasks: TaskGraph, workspace_limit: int | None = None) -> Schedule:
        largest = self.info.max_allocation_bytes
        return make_schedule(
            tasks,
            alignment=self.info.alignment,
            queues=self._queue_count,
            workspace_limit=largest if workspace_limit is None else min(workspace_limit, largest),
            concurrent_writes=self.driver.concurrent_writes,
            hop_s=self._hop_s,
            prefers_slots=self.driver.costly_overlaps,
        )

    def compile(self, tasks: TaskGraph, workspace_limit: int | None = None) -> Executable:
        """Schedule `tasks` and build its programs. Blocks."""
        for tensor in tasks.tensors.values():
            self.check_allocation(f"{tensor.name} of shape {tensor.shape}", tensor.nbytes)
        schedule = self.schedule(tasks, workspace_limit)
        return Executable(schedule, self.programs, self.constants, self.driver)

    def keep_constant(self, result: Array) -> DeviceData:
        """A finished device result as a constant's `data`, for as long as that is referenced."""
        return self.constants.adopt(take_over(result))

    def check_allocation(self, what: str, size: int) -> None:
        if size > self.info.max_allocation_bytes:
            raise DeviceError(
                f"{what} takes {size:,} bytes, but the largest allocation on {self.info.name} is "
                f"{self.info.max_allocation_bytes:,}: pass the batch in smaller parts"
            )

    def memory_counts(self) -> tuple[int, int, int]:
        return self.pool.counts(self.admission.constants_in_use())

    def shut_down(self) -> list[threading.Thread]:
        """Wait for the runs, and free the memory. Returns the threads to join."""
        self.dispatcher.drain().wait()
        with self.monitor.lock:
            self.pool.trim(before=float("inf"))
            for constant in self.constants.counted():
                self.constants.evict(constant, for_good=True)
        self.queues.forget_idle()
        self.allocator.flush()
        self.programs.clear()
        # These close a cycle, which would keep the context, and its memory, until a collection.
        self.monitor.on_progress = self.admission.on_growth = lambda: None
        pools = [self._dispatching, self._tidying, self.copier.workers, self.programs.workers]
        pools += [self.monitor.watchers, self.monitor.deliverers]
        return [thread for workers in pools for thread in workers.stop()]

    def _keep_tidy(self) -> None:
        if self._tidying.pending < 2:  # the first may be just ending
            self._tidying.offer(self._tidy)

    def _tidy(self) -> None:
        has_memory = True
        while has_memory and self._tidying.pause(IDLE_MEMORY_S / 5):
            with self.monitor.lock:
                if not self.driver.simulated:
                    for queue in list(self.monitor.busy):
                        self.monitor.sweep(queue)
                has_memory = self.pool.trim(before=perf_counter() - IDLE_MEMORY_S)
            if not self.driver.simulated:
                self.allocator.flush()
        self.queues.forget_idle()
