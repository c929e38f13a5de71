"""Threads that start on demand, end when idle, and are joined at exit.

`ThreadPoolExecutor` refuses work once the main thread has returned, although a service's other
threads may go on for days, and it keeps its threads for good.
"""

import atexit
import logging
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import ParamSpec, TypeVar

from graphconv.errors import DeviceError
from graphconv.scheduler.device.forks import is_forked
from graphconv.scheduler.device.native import is_held_here
from graphconv.scheduler.threads.promise import Promise, this_thread

logger = logging.getLogger("graphconv")

P = ParamSpec("P")
T = TypeVar("T")

IDLE_S = 10.0
_MOST_THREADS = 256

_all: "weakref.WeakSet[Workers]" = weakref.WeakSet()
_lock = threading.RLock()
_joining_since: float | None = None
_joined = False


def is_exiting(for_s: float = 0.0) -> bool:
    """Whether the process has been waiting only for these threads, for at least `for_s`."""
    since = _joining_since
    return since is not None and time.monotonic() - since >= for_s


def nap(waited_s: float) -> None:
    """Sleep between polls, for a time that is small beside the whole wait."""
    time.sleep(min(max(waited_s / 32, 20e-6), 1e-3))


def is_posting() -> bool:
    """Whether a signal handler has interrupted this thread while it holds every pool up."""
    return is_held_here(_lock)


class Workers:
    """Up to `limit` threads, which take jobs in order.

    If `elastic`, one that waits for a promise does not count, so that it holds up no other job.
    """

    def __init__(self, name: str, limit: int = 1, *, elastic: bool = False) -> None:
        self._name = f"graphconv-{name}"
        self._limit = limit
        self._elastic = elastic
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._alarm: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._stopping = False
        self._refusal: Callable[[], Exception] | None = None
        self.pending = 0
        """The jobs that have not ended."""
        with _lock:
            _all.add(self)

    @property
    def is_crowded(self) -> bool:
        """Whether a job waits for a thread."""
        return self.pending > self._limit

    def post(self, job: Callable[[], None]) -> None:
        """Run `job`, which must not raise. It runs here if no thread can be had."""
        if not self.offer(job):
            job()

    def offer(self, job: Callable[[], None]) -> bool:
        """As `post`, but False if no thread can be had."""
        with _lock:
            self._hire(self.pending + 1)
            if not self._threads:
                return False
            self.pending += 1
            self._jobs.put(job)
            return True

    def submit(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Promise[T]:
        promise: Promise[T] = Promise()
        self.post(partial(self._fulfil, promise, partial(function, *args, **kwargs)))
        return promise

    def pause(self, seconds: float) -> bool:
        """Sleep inside a job. False if the job should end instead."""
        try:
            self._alarm.get(timeout=seconds)
        except queue.Empty:
            return not self._stopping
        return False

    def refuse(self, error: Callable[[], Exception]) -> None:
        """From now on, submitted functions that have not started fail with `error()`."""
        self._refusal = error

    def stop(self) -> list[threading.Thread]:
        """From now on, let threads end as soon as they have no job. Returns those to join."""
        with _lock:
            self._stopping = True
            for _ in range(self.pending):
                self._alarm.put(None)
            for _ in self._threads:
                self._jobs.put(None)
            return list(self._threads)

    def _hire(self, jobs: int) -> None:
        if len(self._threads) < min(jobs, self._limit, _MOST_THREADS) and not _joined:
            thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
            try:
                thread.start()
            except RuntimeError:  # the system has no thread to spare
                return
            self._threads.append(thread)

    def _serve(self) -> None:
        me = threading.current_thread()
        with _lock:
            if me not in self._threads:  # a signal handler raised while it was being started
                return
        if self._elastic:
            this_thread.while_waiting = self._standing_aside
        while True:
            try:
                job = self._jobs.get(timeout=IDLE_S)
            except queue.Empty:
                job = None
            worked = job is not None
            if job is not None:
                try:
                    job()
                except Exception:
                    logger.exception("a job of %s failed", self._name)
                del job
            with _lock:
                self.pending -= worked
                is_idle = (self._stopping or not worked) and self.pending < len(self._threads)
                if is_idle or len(self._threads) > self._limit:
                    self._threads.remove(me)
                    return

    @contextmanager
    def _standing_aside(self) -> Iterator[None]:
        with _lock:
            self._limit += 1
            self._hire(self.pending)
        try:
            yield
        finally:
            with _lock:
                self._limit -= 1

    def _fulfil(self, promise: Promise[T], function: Callable[[], T]) -> None:
        try:
            if is_exiting():
                raise DeviceError("the process is exiting")
            if self._refusal is not None:
                raise self._refusal()
            promise.value = function()
        except BaseException as error:
            promise.error = error
        promise.settle()


@atexit.register
def _join_all() -> None:
    """A daemon thread that is inside the driver at exit aborts the process."""
    global _joining_since, _joined
    if is_forked():
        return
    _joining_since = time.monotonic()
    while True:
        with _lock:
            threads = [thread for workers in list(_all) for thread in workers.stop()]
        if not threads:
            break
        for thread in threads:
            thread.join()
    _joining_since, _joined = None, True
