"""A bounded cache of results that take long to make, each made once however many ask."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Generic, TypeVar

from graphconv.scheduler.workers import Workers

T = TypeVar("T")


class SharedCache(Generic[T]):
    """The work belongs to no caller, so one that gives up does not hurt the others."""

    def __init__(self, workers: Workers, capacity: int) -> None:
        self._workers = workers
        self._capacity = capacity
        self._lock = threading.RLock()
        self._entries: OrderedDict[Hashable, Future[T]] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], T]) -> Future[T]:
        """The result for `key`. A failure is not remembered: the next caller tries again."""
        with self._lock:
            future = self._entries.get(key)
            if future is None or (future.done() and future.exception() is not None):
                future = self._entries[key] = self._workers.submit(make)
                if len(self._entries) > self._capacity:
                    self._entries.popitem(last=False)
            self._entries.move_to_end(key)
            return future

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()

    def __len__(self) -> int:
        return len(self._entries)
