"""Sees runs through to their end: polled by their callers, or else by a thread for each queue."""

import threading
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

import pyopencl as cl

from graphconv.errors import DeviceError
from graphconv.scheduler.device.native import keep_for_ever
from graphconv.scheduler.run.memory.allocations import Allocation
from graphconv.scheduler.run.queues import Queue
from graphconv.scheduler.run.run import STATUS, Run, status_of
from graphconv.scheduler.threads.waiting import checkpoint, turn, until_done
from graphconv.scheduler.threads.workers import Workers, is_exiting, nap

GPU_POLL_S = 5e-3
CPU_POLL_S = 200e-6
"""A caller polls for a run that should end this soon. On a CPU, that takes the kernels' core."""
SPIN_S = 200e-6
"""How long a poller keeps the event loop's turn."""
MOST_DELIVERIES = 6
_EXIT_GRACE_S = 2.0
_LONGEST_WATCH_S = 0.01


class Monitor:
    """`only_thread` is for a driver that lets no second thread wait."""

    def __init__(
        self, is_gpu: bool, on_progress: Callable[[], None], only_thread: Workers | None
    ) -> None:
        self.lock = threading.RLock()
        """Over the queues' runs, the pool, and the arguments of the plans' kernels."""
        self.is_held_long = False
        """Whether an event loop should keep away from the lock."""
        self.busy: dict[Queue, None] = {}
        self.ends: dict[int, Run] = {}
        """The runs in flight, by the id of their last event."""
        self.delivering: dict[Run, None] = {}
        self.is_needed = False
        """Whether something waits for any run to end. Then `on_progress` hears of each."""
        self.fault: str | None = None
        """Why the context can no longer be trusted."""
        self.poll_s = 0.0 if only_thread else GPU_POLL_S if is_gpu else CPU_POLL_S
        self.spin_s = SPIN_S
        self.watchers = only_thread or Workers("watch", 16)
        self.deliverers = only_thread or Workers("deliver", MOST_DELIVERIES)
        self._must_wait = only_thread is not None
        self.on_progress = on_progress

    def check_health(self) -> None:
        if self.fault is not None:
            raise DeviceError(
                f"this runtime must be reopened: close it and make a new Runtime. {self.fault}"
            )

    def runs(self) -> list[Run]:
        """Those that hold memory. It needs no lock."""
        queued = [run for queue in list(self.busy) for run in list(queue.runs)]
        return [run for run in {*queued, *self.delivering} if not run.is_done]

    def enter(self, run: Run, allocations: list[Allocation]) -> None:
        """Under the lock. In this order, what is leased has a run that some sweep will finish."""
        lease, queue, run.allocations = run.lease, run.queue, allocations
        self.busy[queue], lease.queue = None, queue
        queue.runs.append(run)
        lease.is_over = False
        for allocation in allocations:
            allocation.lease = lease

    async def poll(
        self, run: Run, expected_s: float, *, spins: bool = True, may_keep_turn: bool = False
    ) -> bool:
        """Poll between turns of the loop, if the end is near. True if the run is done."""
        last: Any = run.last
        if last is None or run.is_slow_to_finish or expected_s >= self.poll_s:
            return False
        now = perf_counter()
        deadline, keeps_turn = now + self.poll_s, may_keep_turn and now + expected_s < turn.ends
        while True:
            if not keeps_turn:
                await checkpoint()
            keeps_turn = False
            pause = perf_counter() + self.spin_s * spins
            try:
                while (status := last.get_info(STATUS)) > 0 and perf_counter() < pause:
                    pass
            except cl.Error:
                return False
            if status <= 0:
                break
            if pause > deadline:
                return False
        if run.may_stay and not (status or self.is_needed):
            run.lease.is_over = run.is_done = True
            run.arrays = []
        elif not self.is_held_long:
            with self.lock:
                self.sweep(run.queue, run)
            if self.is_needed:
                self.on_progress()
        return run.is_done

    async def wait_for(self, run: Run) -> None:
        if not (run.is_done or await self.poll(run, max(run.due - perf_counter(), 0))):
            self.watch(run)
            await until_done(run)

    def watch(self, run: Run) -> None:
        """Have a thread see `run` through."""
        run.is_awaited = True
        self.watch_queue(run.queue)

    def watch_queue(self, queue: Queue) -> None:
        self.watchers.post(partial(self._watch, queue))

    def sweep(self, queue: Queue, own: Run | None = None) -> None:
        """Under the lock: finish the runs that have ended, up to one that needs a thread.

        Only its `own` caller fills a run's host arrays, so that an error there reaches no other.
        A run leaves its queue last, so if an exception cuts this short, the next sweep repeats it.
        """
        runs = queue.runs
        while runs:
            run = runs[0]
            try:
                if run.last is None or (not run.is_done and run.last.get_info(STATUS)):
                    return
            except cl.Error:
                return
            if run.is_plain:
                run.end()
            elif run.is_slow_to_finish or (run.fills_host_arrays and run is not own):
                return
            elif run.is_done:
                run.finish()
            elif not run.has_succeeded():
                return
            else:
                run.finish(self._try_delivery(run))
            runs.popleft()
        if not queue.waiting:
            self.busy.pop(queue, None)

    def fail(self, reason: str, culprit: Run) -> None:
        """Under the lock: the context is spoilt, and commands behind a failed one may never end."""
        self.fault = self.fault or f"Earlier, {reason}"
        for queue in list(self.busy):
            while queue.runs:
                run = queue.runs.popleft()
                run.is_cancelled = True
                for allocation in run.allocations:
                    allocation.is_reusable = False
                if any(status_of(event) > 0 for _, event in run.commands):
                    keep_for_ever(run)
                why = reason if run is culprit else self.fault
                run.finish(DeviceError(f"{why}. The runtime must be reopened."))

    def _watch(self, queue: Queue) -> None:
        with self.lock:
            if queue.is_watched:
                return
            queue.is_watched = True
        self._keep_watching(queue, None, 0.0)

    def _keep_watching(self, queue: Queue, head: Run | None, since: float) -> None:
        while True:
            with self.lock:
                ended = self._take_ended(queue)
                runs = queue.runs
                is_wanted = self.is_needed or any(run.is_awaited for run in runs)
                queue.is_watched = bool(runs) and is_wanted and runs[0].last is not None
                first = runs[0] if queue.is_watched else None
            while ended:
                self.deliverers.post(partial(self._deliver, ended.pop(0)))
            if self.is_needed:
                self.on_progress()
            if first is None:
                return
            if first is not head:
                head, since = first, perf_counter()
            try:
                self._wait_a_while(head, since)
            except (cl.Error, DeviceError) as error:
                with self.lock:
                    is_ours = isinstance(error, DeviceError)
                    self.fail(str(error) if is_ours else head.culprit(error), head)
            # Queues that their owners hold up must not keep every thread.
            resume = partial(self._keep_watching, queue, head, since)
            if self.watchers.is_crowded and self.watchers.offer(resume):
                return

    def _take_ended(self, queue: Queue) -> list[Run]:
        """Sweep, and also deal with what a sweep leaves. Returns the runs to deliver."""
        ended: list[Run] = []
        runs = queue.runs
        while True:
            self.sweep(queue)
            if not runs or (queue.is_staging and len(runs) == 1):
                return ended
            run = runs[0]
            if run.last is None:  # an exception ended its enqueueing on the caller's thread
                self.cut_short(run)
                continue
            statuses = [status_of(run.last), *(status_of(event) for _, event in run.commands)]
            if failed := [status for status in map(status_of, run.dependencies) if status < 0]:
                self.fail(f"a command that an operand waits for failed (status {failed[0]})", run)
            elif min(statuses) < 0:
                self.fail(run.culprit(f"status {min(statuses)}"), run)
            elif max(statuses) > 0:
                return ended
            elif run.is_slow_to_finish:
                self.delivering[run] = None
                ended.append(runs.popleft())
            else:
                run.finish(self._try_delivery(run))
                runs.popleft()

    def close_off(self, run: Run) -> None:
        """Under the lock, for a run whose start has failed or been interrupted.

        What comes next on its queue must follow its branches, and count it in the backlog.
        """
        if (runs := run.queue.runs) and runs[-1] is run:
            run.queue.account_for(run)
            if run.last is None:
                self.cut_short(run)

    def cut_short(self, run: Run) -> None:
        try:
            run.cut_short()
        except cl.Error as error:
            self.fail(f"enqueueing {run.work.description} failed: {error}", run)

    def _wait_a_while(self, run: Run, since: float) -> None:
        """A thread inside the driver cannot be called off, so block only once kernels run."""
        assert run.last is not None
        first = next((event for label, event in run.commands if label[0] == "node"), run.last)
        until = perf_counter() + (0 if self.watchers.is_crowded else _LONGEST_WATCH_S)
        while status_of(first) > cl.command_execution_status.RUNNING and not self._must_wait:
            now = perf_counter()
            patience_s = _EXIT_GRACE_S + 4 * run.work.estimate_s
            if now - since > patience_s and is_exiting(for_s=_EXIT_GRACE_S):
                raise DeviceError("the process is exiting")
            nap(now - since)
            if now > until:
                return
        if status_of(run.last) > 0 <= status_of(first):
            run.last.wait()
        elif any(status_of(event) > 0 for _, event in run.commands):
            nap(perf_counter() - since)

    def _deliver(self, run: Run) -> None:
        error = self._try_delivery(run)
        with self.lock:
            run.finish(error)
            del self.delivering[run]
        if self.is_needed:
            self.on_progress()

    def _try_delivery(self, run: Run) -> Exception | None:
        try:
            run.deliver()
        except (cl.Error, MemoryError) as error:
            failure = DeviceError(f"reading the results of {run.work.description} failed: {error}")
            failure.__cause__ = error
            return failure
        except Exception as error:
            return error
        return None
