"""Starts runs: on the caller's thread if that is quick, or else from a line that a thread serves.

Once in line, a run needs nothing from the event loop. A signal handler may raise between any two
steps of the caller's thread, so that thread only ever leaves states which the others can finish.
"""

import itertools
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import nullcontext
from time import perf_counter
from typing import Any

import pyopencl as cl

from graphconv.errors import DeviceError
from graphconv.scheduler.device.native import is_held_here
from graphconv.scheduler.run.admission import Admission
from graphconv.scheduler.run.memory.allocations import Allocator
from graphconv.scheduler.run.monitor import Monitor
from graphconv.scheduler.run.ordering import follow_callers, leave_callers_queue
from graphconv.scheduler.run.run import Run, status_of
from graphconv.scheduler.threads.promise import Promise
from graphconv.scheduler.threads.waiting import checkpoint, until_done, wait_uninterrupted
from graphconv.scheduler.threads.workers import Workers, is_exiting, nap

_MARKER_S = 50e-6
"""Long enough for a marker on an idle queue."""


class Dispatcher:
    def __init__(
        self, monitor: Monitor, admission: Admission, allocator: Allocator, thread: Workers
    ) -> None:
        self._monitor = monitor
        self._admission = admission
        self._allocator = allocator
        self._thread = thread
        self._tickets = itertools.count()
        self._arrivals: deque[Run] = deque()
        self._abandoned: deque[Run] = deque()
        self._following: dict[Run, float] = {}
        """The runs that wait for their callers' commands, and since when. They hold no memory."""
        self._is_following = False
        self._is_starved = False
        """Whether the first in line waits for memory, which no later run may then take."""
        self._drained: Promise[None] | None = None

    async def execute(self, run: Run) -> Any:
        """The new results, once `run` is done, or in a stream once it is enqueued."""
        monitor, meanwhile = self._monitor, run.meanwhile
        try:
            run.size = sum([size for _, size in run.needs])
            if run.arrays:
                follow_callers(run)
            if run.streams:
                await self._enqueue_in_stream(run)
            elif not self._start_here(run):
                for transfer in run.transfers:
                    transfer.leave_caller()
                leave_callers_queue(run)
                run.is_awaited = True
                self._join_line(run)
                if meanwhile:
                    meanwhile()
                await until_done(run)
            else:
                if meanwhile:
                    meanwhile()
                # Behind other runs, a thread keeps the calls in order.
                if run.backlog > run.load or not await monitor.poll(run, run.work.estimate_s):
                    monitor.watch(run)
                    await until_done(run)
            if run.error is not None:
                raise run.error
            results, run.results = run.results, {}
            return results if run.sole_result is None else results[run.sole_result]
        except BaseException as error:
            run.is_cancelled = True  # before any call, where a second exception could come
            await self.abandon(run, error)
            raise

    async def abandon(self, run: Run, error: BaseException) -> None:
        """For a cancelled run. Nothing may touch the caller's host arrays once its call raises."""
        if not run.is_done:
            self._abandoned.append(run)
            self.wake()
        if run.holds_host_arrays:
            ended: Promise[None] = run
        elif run.guard is not None and (run.guard.locked() or run.direct_uploads):
            ended = self._monitor.watchers.submit(run.wait_for_arrays)
        else:
            return
        if isinstance(error, GeneratorExit):
            ended.wait()
        else:
            await wait_uninterrupted(ended)

    def wake(self) -> None:
        self._thread.post(self._serve_line)

    def counts(self) -> tuple[int, int]:
        """The runs in flight, and those in line."""
        lines = [self._arrivals, *(queue.waiting for queue in list(self._monitor.busy))]
        waiting = {run for line in lines for run in list(line) if not run.is_cancelled}
        following = [run for run in list(self._following) if not run.is_cancelled]
        flying = {*following, *self._monitor.runs()}
        return len(flying), len(waiting - flying)

    def drain(self) -> Promise[None]:
        """Done once no run is left."""
        self._drained = Promise()
        self.wake()
        return self._drained

    async def _enqueue_in_stream(self, run: Run) -> None:
        monitor, queue = self._monitor, run.queue
        for stream in run.streams:
            stream.runs[run] = None
        while not self._start_here(run):
            head = next(iter(list(queue.runs)[:1]), None)
            is_held_back = head is not None and not queue.waiting and self._admission.is_full(run)
            if not (
                head
                and is_held_back
                and await monitor.poll(head, head.work.estimate_s, spins=False)
            ):
                run.enqueued = Promise()
                self._join_line(run)
                await until_done(run.enqueued)
                break
        else:
            await checkpoint()
        if run.failure is not None:
            raise run.failure

    def _start_here(self, run: Run) -> bool:
        monitor, queue = self._monitor, run.queue
        if is_held_here(monitor.lock):
            raise DeviceError("a signal handler cannot call a runtime whose call it interrupted")
        private = run.engine.queues.private
        if (
            queue.waiting
            or (private.waiting and not run.streams)
            or not (queue is private or run.is_profiled or self._admission.may_risk(run))
            or queue.is_staging
            or self._arrivals
            or self._is_starved
            or monitor.is_held_long
            or not monitor.poll_s
            or run.is_slow_to_start
            or (run.work.is_slow_to_enqueue and not run.meanwhile)
            or (run.dependencies and not run.streams and not _end_at_once(run.dependencies))
        ):
            return False
        with monitor.lock:
            if queue.runs:
                monitor.sweep(queue)
            if monitor.fault or queue.is_staging or not self._admission.admit(run, may_block=False):
                return False
            try:
                monitor.is_held_long = run.meanwhile is not None
                self._prepare(run)
                run.enqueue()
            except (cl.Error, MemoryError, DeviceError) as error:
                self.give_up(run, error)
            except BaseException:
                monitor.close_off(run)
                raise
            finally:
                monitor.is_held_long = False
        return True

    def _join_line(self, run: Run) -> None:
        is_tight = self._admission.pool.needs_exact_sizes(run.needs, run.work.constants)
        run.has_exact_sizes = is_tight or run.work.has_exact_sizes
        run.ticket = next(self._tickets)
        self._arrivals.append(run)
        self.wake()

    def _serve_line(self) -> None:
        monitor = self._monitor
        while True:
            with monitor.lock:
                monitor.is_needed = True  # first, so that no run ends unheard
                self._sort_arrivals()
                run = self._next_in_line()
                if run is None:
                    has_line = any(queue.waiting for queue in monitor.busy)
                    monitor.is_needed = has_line or self._drained is not None
                    unwatched = [q for q in monitor.busy if q.runs and not q.is_watched]
                    must_follow = bool(self._following) and not self._is_following
                    self._is_following |= must_follow
                    is_empty = not (has_line or self._following or monitor.runs())
                    break
            self._start(run)
        for queue in unwatched:
            if monitor.is_needed or any(run.is_awaited for run in list(queue.runs)):
                monitor.watch_queue(queue)
        if must_follow:
            monitor.watchers.post(self._follow)
        if is_empty and self._drained is not None:
            self._drained.value = None
            self._drained.settle()

    def _sort_arrivals(self) -> None:
        monitor = self._monitor
        while self._arrivals:
            run = self._arrivals[0]
            if run.is_done:
                pass
            elif not run.streams and any(map(status_of, run.dependencies)):
                self._following[run] = perf_counter()
            else:
                monitor.busy[run.queue] = run.queue.waiting[run] = None
            self._arrivals.popleft()
        while self._abandoned:
            run = self._abandoned.popleft()
            if run in run.queue.runs:
                run.is_awaited = True
            elif run not in monitor.delivering:
                run.queue.waiting.pop(run, None)
                self._following.pop(run, None)
                run.finish()

    def _next_in_line(self) -> Run | None:
        """The earliest run whose queue has room, if its memory can be had. It then holds that."""
        monitor, self._is_starved = self._monitor, False
        for queue in list(monitor.busy):
            while queue.waiting and (refusal := self._refusal()):
                queue.waiting.popitem(last=False)[0].finish(refusal)
            monitor.sweep(queue)
        heads = [next(iter(queue.waiting)) for queue in monitor.busy if queue.waiting]
        for run in sorted(heads, key=lambda run: run.ticket):
            if self._admission.is_full(run):
                continue
            try:
                self._is_starved = not self._admission.admit(run, may_block=True)
            except (cl.Error, MemoryError) as error:
                del run.queue.waiting[run]
                run.finish(DeviceError(f"making room for a call failed: {error}"))
                return self._next_in_line()
            if self._is_starved:
                break
            run.queue.is_staging = True
            del run.queue.waiting[run]
            return run
        return None

    def _refusal(self) -> DeviceError | None:
        try:
            self._monitor.check_health()
        except DeviceError as error:
            return error
        return DeviceError("the process is exiting") if is_exiting() else None

    def _start(self, run: Run) -> None:
        monitor, failure = self._monitor, None
        try:
            with run.guard if run.guard and run.reads_revocable else nullcontext():
                if not run.is_cancelled:
                    self._prepare(run)
        except Exception as error:
            failure = error
        run.guard = run.guard or threading.Lock()
        with monitor.lock, run.guard:
            monitor.is_held_long = run.work.is_slow_to_enqueue or not monitor.poll_s
            try:
                if failure is None and not run.is_cancelled:
                    run.enqueue()
            except Exception as error:
                failure = error
            if failure is not None:
                self.give_up(run, failure)
            elif run.last is None:
                monitor.cut_short(run)
            monitor.is_held_long = run.queue.is_staging = False
        if run.enqueued is not None:
            run.enqueued.settle()
        if run.is_awaited:
            monitor.watch_queue(run.queue)

    def _prepare(self, run: Run) -> None:
        for allocation in run.allocations:
            if not allocation.is_reusable:
                self._allocator.allocate(allocation)
        run.engine.constants.upload(run.work)
        run.stage()

    def give_up(self, run: Run, error: Exception) -> None:
        if isinstance(error, cl.Error | MemoryError):
            doing = "a copy for" if run.has_begun else f"allocating {run.size:,} bytes for"
            cause, error = error, DeviceError(f"{doing} {run.work.description} failed: {error}")
            error.__cause__ = cause
        self._admission.pool.trim(before=float("inf"))  # the cause may be a lack of memory
        run.failure = error
        self._monitor.cut_short(run)

    def _follow(self) -> None:
        """Poll the callers' commands, which may never end, and put their runs in line."""
        monitor = self._monitor
        while True:
            with monitor.lock:
                count, refusal = len(self._following), self._refusal()
                for run in list(self._following):
                    statuses = [status_of(event) for event in run.dependencies]
                    if min(statuses) < 0:
                        reason = (
                            f"a command that an operand waits for failed (status {min(statuses)})"
                        )
                        run.finish(DeviceError(reason))
                    elif refusal is not None:
                        run.finish(refusal)
                    elif max(statuses) > 0:
                        continue
                    else:
                        run.dependencies = ()
                        self._arrivals.append(run)
                    del self._following[run]
                has_moved = count != len(self._following)
                newest = max(self._following.values(), default=None)
                self._is_following = newest is not None
            if has_moved:
                self.wake()
            if newest is None:
                return
            nap(perf_counter() - newest)
            if monitor.watchers.is_crowded and monitor.watchers.offer(self._follow):
                return


def _end_at_once(events: Sequence[cl.Event]) -> bool:
    deadline = perf_counter() + _MARKER_S
    for event in events:
        while (status := status_of(event)) != 0:
            if status < 0 or perf_counter() > deadline:
                return False
    return True
