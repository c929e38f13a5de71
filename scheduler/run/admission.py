"""Decides when a run may start: once the device's backlog is short, and its memory can be had."""

from collections.abc import Callable
from time import perf_counter

from graphconv.scheduler.run.memory.allocations import Allocation, Lease
from graphconv.scheduler.run.memory.constants import Constant, Constants
from graphconv.scheduler.run.memory.pool import Pool
from graphconv.scheduler.run.monitor import MOST_DELIVERIES, Monitor
from graphconv.scheduler.run.run import Run
from graphconv.scheduler.run.work import BACKLOG_S

SHORT_S = 1e-3
RISK = 16
"""Outside a stream, the runs on a caller's queue hold at most one such part of the limit."""


class Admission:
    def __init__(
        self, monitor: Monitor, pool: Pool, constants: Constants, on_growth: Callable[[], None]
    ) -> None:
        self._monitor = monitor
        self.pool = pool
        self._constants = constants
        self.on_growth = on_growth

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
            if run.streams and 2 * run.size * len(runs) > self.pool.limit:
                return True
        if run.is_slow_to_finish and len(monitor.delivering) >= MOST_DELIVERIES:
            return True
        if estimate_s > SHORT_S and len(monitor.busy) > (queue in monitor.busy):
            # An overdue run may be held up by its caller, and then it keeps no device busy.
            now = perf_counter()
            ahead = [
                r.work.estimate_s for r in monitor.runs() if r.queue is not queue and r.due > now
            ]
            return len(ahead) > 1 and sum(ahead) > BACKLOG_S
        return False

    def may_risk(self, run: Run) -> bool:
        """Whether `run` may hold its memory on a caller's queue, which may be held up for good."""
        return bool(run.streams) or RISK * run.size * (len(run.queue.runs) + 1) <= self.pool.limit

    def admit(self, run: Run, *, may_block: bool) -> bool:
        """Under the lock: lease the memory, and put `run` on its queue. False if it must wait."""
        pool, work, run.lease = self.pool, run.work, Lease()
        lacks_constants = not self._constants.holds(work)
        if not may_block and (lacks_constants or self.is_full(run)):
            return False
        needs, new = run.needs, list[Allocation]()
        if not run.has_exact_sizes:
            needs = [(kind, pool.size_class(size)) for kind, size in needs]
        allocations = pool.reuse(needs, run.queue, new) or []
        if new or lacks_constants:
            in_use = self.constants_in_use()
            if not pool.grow(allocations, run.lease, work.constants, in_use, may_block=may_block):
                return False
            self.on_growth()
        self._monitor.enter(run, allocations)
        run.queue.account_for(run)
        return True

    def constants_in_use(self) -> set[Constant]:
        works = {run.work for run in self._monitor.runs()}
        return {constant for work in works for constant in work.constants}
