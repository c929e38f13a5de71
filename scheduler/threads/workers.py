"""Threads that start on demand, end when idle, and are joined at exit.

`ThreadPoolExecutor` refuses work once the main thread has returned, although a service's other
threads may go on for days, and it keeps its threads for good.
"""

import atexit
import queue
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import ParamSpec, TypeVar

from graphconv.errors import DeviceError
from graphconv.scheduler.device.process import is_forked
from graphconv.scheduler.interrupts import uninterrupted

P = ParamSpec("P")
T = TypeVar("T")

IDLE_S = 10.0

_all: "weakref.WeakSet[Workers]" = weakref.WeakSet()
_all_lock = threading.Lock()
_joining = False
_joining_since = 0.0
_joined = False


def is_exiting(for_s: float = 0.0) -> bool:
    """Whether the process has been waiting only for these threads, for at least `for_s`."""
    return _joining and time.monotonic() - _joining_since >= for_s


class Workers:
    """Up to `limit` threads, which take jobs in order."""

    def __init__(self, name: str, limit: int = 1) -> None:
        self._name = f"graphconv-{name}"
        self._limit = limit
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._stopping = False
        self._refusal: Callable[[], Exception] | None = None
        self.pending = 0
        with _all_lock:
            _all.add(self)

    def post(self, job: Callable[[], None]) -> None:
        """Run `job`, which must not raise. It runs here if no thread can be had."""
        if not uninterrupted(lambda: self._hand_over(job)):
            job()

    def submit(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        self.post(partial(self._fulfil, future, partial(function, *args, **kwargs)))
        return future

    def refuse(self, error: Callable[[], Exception]) -> None:
        """From now on, submitted functions that have not started fail with `error()`."""
        self._refusal = error

    def stop(self) -> list[threading.Thread]:
        """From now on, let threads end as soon as they have no job. Returns those to join."""
        with self._lock:
            self._stopping = True
            for _ in self._threads:
                self._jobs.put(None)
            return list(self._threads)

    def _hand_over(self, job: Callable[[], None]) -> bool:
        with self._lock:
            if len(self._threads) < min(self.pending + 1, self._limit) and not _joined:
                self._start_thread()
            if self._threads:
                self.pending += 1
                self._jobs.put(job)
            return bool(self._threads)

    def _start_thread(self) -> None:
        thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
        try:
            thread.start()
        except RuntimeError:  # the system has no thread to spare
            return
        self._threads.append(thread)

    def _serve(self) -> None:
        while True:
            try:
                job = self._jobs.get(timeout=IDLE_S)
            except queue.Empty:
                job = None
            worked = job is not None
            if job is not None:
                job()
                del job
            with self._lock:
                self.pending -= worked
                if (self._stopping or not worked) and self.pending < len(self._threads):
                    self._threads.remove(threading.current_thread())
                    return

    def _fulfil(self, future: Future[T], function: Callable[[], T]) -> None:
        try:
            if _joining:
                raise DeviceError("the process is exiting")
            if self._refusal is not None:
                raise self._refusal()
            result = function()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)


@atexit.register
def _join_all() -> None:
    """A daemon thread that is inside the driver at exit aborts the process."""
    global _joining, _joining_since, _joined
    if is_forked():
        return
    _joining_since, _joining = time.monotonic(), True
    while True:
        with _all_lock:
            pools = list(_all)
        threads = [thread for workers in pools for thread in workers.stop()]
        if not threads:
            break
        for thread in threads:
            thread.join()
    _joining, _joined = False, True
