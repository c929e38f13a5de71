"""One open device, with its programs, memory, queues and threads."""

import threading
from concurrent.futures import Future

import pyopencl as cl

from graphconv.errors import DeviceError
from graphconv.scheduler.device.description import describe
from graphconv.scheduler.device.driver import driver_of
from graphconv.scheduler.device.process import keep_in_children
from graphconv.scheduler.device.programs import Programs
from graphconv.scheduler.lanes import Lanes
from graphconv.scheduler.plan.schedule import Schedule, make_schedule
from graphconv.scheduler.plan.tasks import TaskGraph
from graphconv.scheduler.run.allocations import Allocator
from graphconv.scheduler.run.executable import Executable
from graphconv.scheduler.run.host_copy import HostCopier
from graphconv.scheduler.run.pool import Pool
from graphconv.scheduler.threads.workers import Workers

_DEFAULT_SHARE_OF_MEMORY = 0.9
_GPU_QUEUES = 4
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
        self.info = describe(device)
        self.driver = driver_of(device)
        self.queues = queues or (_GPU_QUEUES if self.info.is_gpu else _CPU_QUEUES)
        self._hop_s = self.driver.hop_s if queues or self.info.is_gpu else _CPU_HOP_S
        if memory_limit is None:
            memory_limit = int(_DEFAULT_SHARE_OF_MEMORY * self.info.global_bytes)
        self.pool = Pool(memory_limit)
        self.allocator = Allocator(context, device, self.driver)
        self.programs = Programs(context, device, self.driver)
        self.copier = HostCopier()
        self.stager = Workers("stage")
        """Allocates, copies in and enqueues for the runs that would hold up the event loop."""
        self.lanes = Lanes(context, device, self.stager if self.driver.simulated else None)
        self.array_queue = cl.CommandQueue(context, device)
        """Given to device arrays that have no other, for the caller's own commands."""
        self.upload_queue, self.download_queue = self.queues, self.queues + 1
        self.listeners: set[int] = set()
        """The ids of the runs that are being awaited. Only a run that is alone may cut corners."""
        self.fault: str | None = None
        """Why the context can no longer be trusted."""

    def schedule(self, tasks: TaskGraph, workspace_limit: int | None = None) -> Schedule:
        largest = self.info.max_allocation_bytes
        return make_schedule(
            tasks,
            alignment=self.info.alignment,
            queues=self.queues,
            workspace_limit=largest if workspace_limit is None else min(workspace_limit, largest),
            concurrent_writes=self.driver.concurrent_writes,
            hop_s=self._hop_s,
        )

    def compile(self, tasks: TaskGraph, workspace_limit: int | None = None) -> Executable:
        """Schedule `tasks` and build its programs. Blocks."""
        for tensor in tasks.tensors.values():
            self.check_allocation(f"{tensor.name} of shape {tensor.shape}", tensor.nbytes)
        schedule = self.schedule(tasks, workspace_limit)
        return Executable(schedule, self.programs, self.pool, self.driver, workspace_limit)

    def check_allocation(self, what: str, size: int) -> None:
        if size > self.info.max_allocation_bytes:
            raise DeviceError(
                f"{what} takes {size:,} bytes, but the largest allocation on {self.info.name} is "
                f"{self.info.max_allocation_bytes:,}: pass the batch in smaller parts"
            )

    def check_health(self) -> None:
        if self.fault is not None:
            raise DeviceError(
                f"this runtime must be reopened: close it and make a new Runtime. {self.fault}"
            )

    def close(self) -> Future[None]:
        """Free memory as runs end. The future is done when the last one has."""
        return self.pool.close()

    def stop_threads(self) -> list[threading.Thread]:
        pools = [self.stager, self.copier.workers, self.programs.workers, *self.lanes.waiters]
        return [thread for workers in pools for thread in workers.stop()]
