"""Decides when a run may start: once the device's backlog is short, and its memory can be had."""

from collections.abc import Callable
from time import perf_counter

from graphconv.scheduler.run.allocations import Lease
from graphconv.scheduler.run.constants import Constant, Constants
from graphconv.scheduler.run.monitor import MOST_DELIVERIES, Monitor
from graphconv.scheduler.run.pool import Pool
from graphconv.scheduler.run.run import Run
from graphconv.scheduler.run.work import BACKLOG_S, Work

_SHORT_S = 1e-3


class Admission:
    def __init__(
        self, monitor: Monitor, pool: Pool, constants: Constants, on_growth: Callable[[], None]
    ) -> None:
        self._monitor = monitor
        self.pool = pool
        self._constants = constants
        self._on_growth = on_growth

    def is_full(self, run: Run) -> bool:
        """Whether `run` would only wait on the device, where it could not be cancelled.

        A queue always takes two runs, so that the device does not idle between them.
        """
        monitor, queue, estimate_s = self._monitor, run.queue, run.work.estimate_s
        if len(runs := queue.runs) > 1:
            try:
                if run.load + runs[-1].backlog - runs[0].backlog > 1:
                    return True
            except IndexError:  # they have just ended
                return False
            # A caller may hold its queue up, and must not take all the memory with it.
            size = sum([size for _, size in run.needs])
            if run.arrays and 2 * size * len(runs) > self.pool.limit:
                return True
        if run.is_slow_to_finish and len(monitor.delivering) >= MOST_DELIVERIES:
            return True
        if estimate_s > _SHORT_S and len(monitor.busy) > (queue in monitor.busy):
            # An overdue run may be held up by its caller, and then it keeps no device busy.
            now = perf_counter()
            ahead = [
                r.work.estimate_s for r in monitor.runs() if r.queue is not queue and r.due > now
            ]
            return len(ahead) > 1 and sum(ahead) > BACKLOG_S
        return False

    def admit(self, run: Run, *, may_block: bool) -> bool:
        """Under the lock: lease the memory, and put `run` on its queue. False if it must wait."""
        queue, work, now = run.queue, run.work, perf_counter()
        runs = queue.runs
        has_company = runs or self._monitor.busy or self._monitor.delivering
        if has_company and not may_block and self.is_full(run):
            return False
        lease = run.lease = Lease(queue, now)
        allocations = self.pool.reuse(run.needs, queue, run.has_exact_sizes)
        lacks_constants = work.constants and work.uploaded_at != self._constants.evictions
        for allocation in allocations:
            if not allocation.is_reusable:
                run.has_new_memory = True
        if run.has_new_memory or lacks_constants:
            if lacks_constants and not may_block:
                return False
            in_use = self.constants_in_use()
            if not self.pool.grow(allocations, lease, work.constants, in_use, may_block=may_block):
                return False
            self._on_growth()
        run.backlog, run.backlog_s = run.load, work.estimate_s
        run.due = now + work.estimate_s
        if runs:
            head, tail = runs[0], runs[-1]
            run.backlog += tail.backlog
            run.backlog_s += tail.backlog_s
            run.due += tail.backlog_s - head.backlog_s + head.work.estimate_s
        # In this order, whatever is leased belongs to a run that some sweep will finish.
        run.allocations = allocations
        self._monitor.busy[queue] = None
        runs.append(run)
        lease.is_over = False
        for allocation in allocations:
            allocation.lease = lease
        return True

    def upload_constants(self, work: Work) -> None:
        if work.constants and work.uploaded_at != self._constants.evictions:
            self._constants.upload(work.constants)
            work.uploaded_at = self._constants.evictions

    def constants_in_use(self) -> set[Constant]:
        works = {run.work for run in self._monitor.runs()}
        return {constant for work in works for constant in work.constants}
