"""A bounded cache of results that take long to make, each made once however many ask."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Generic, TypeVar

from graphconv.scheduler.interrupts import uninterrupted
from graphconv.scheduler.threads.workers import Workers

T = TypeVar("T")


class SharedCache(Generic[T]):
    """The work belongs to no caller, so one that gives up does not hurt the others."""

    def __init__(self, workers: Workers, capacity: int) -> None:
        self._workers = workers
        self._capacity = capacity
        self._lock = threading.RLock()
        self._entries: OrderedDict[Hashable, Future[T]] = OrderedDict()
        self.shortcuts: dict[Hashable, T] = {}
        """Finished results, under keys of the caller's own, for paths that count microseconds.

        It is replaced whenever an entry goes, so take it before waiting for what to put in it.
        """

    def get(self, key: Hashable, make: Callable[[], T]) -> Future[T]:
        """The result for `key`. A failure is not remembered: the next caller tries again."""
        return uninterrupted(lambda: self._get(key, make))

    def _get(self, key: Hashable, make: Callable[[], T]) -> Future[T]:
        with self._lock:
            future = self._entries.get(key)
            if future is not None and not _failed(future):
                self._entries.move_to_end(key)
                return future
            future = self._entries[key] = self._workers.submit(make)
            if len(self._entries) > self._capacity:
                self._entries.popitem(last=False)
                self.shortcuts = {}
        future.add_done_callback(lambda done: self._forget_failure(key, done))
        return future

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self.shortcuts = {}

    def __len__(self) -> int:
        return len(self._entries)

    def _forget_failure(self, key: Hashable, future: Future[T]) -> None:
        """An exception holds the frames that it passed through, and so the callers' arrays."""
        with self._lock:
            if _failed(future) and self._entries.get(key) is future:
                del self._entries[key]


def _failed(future: Future[T]) -> bool:
    return future.done() and future.exception() is not None
