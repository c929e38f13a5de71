"""A bounded cache of results that take long to make, each made once however many ask."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, Generic, TypeVar

from graphconv.scheduler.threads.promise import Promise
from graphconv.scheduler.threads.workers import Workers

T = TypeVar("T")


class SharedCache(Generic[T]):
    """The work belongs to no caller, so one that gives up does not hurt the others."""

    def __init__(self, workers: Workers, capacity: int) -> None:
        self._workers = workers
        self._capacity = capacity
        self._lock = threading.RLock()
        self._entries: OrderedDict[Hashable, Promise[T]] = OrderedDict()
        self.shortcuts: dict[Hashable, T] = {}
        """Finished results, under keys of the caller's own, for paths that count microseconds.

        It is replaced whenever an entry goes, so take it before waiting for what to put in it.
        """

    def get(self, key: Hashable, make: Callable[[], T]) -> Promise[T]:
        """The result for `key`. A failure is not remembered: the next caller tries again."""
        with self._lock:
            entries = self._entries
            promise = entries.get(key)
            if promise is not None and promise.error is None:
                entries.move_to_end(key)
                return promise
            while len(entries) >= self._capacity:
                self.shortcuts = {}
                entries.popitem(last=False)
            promise = entries[key] = self._workers.submit(make)
        promise.when_done(partial(self._forget_failure, key, promise))
        return promise

    def forget(self, is_unwanted: Callable[[Any], bool]) -> None:
        """Drop the entries with such keys."""
        with self._lock:
            for key in list(filter(is_unwanted, self._entries)):
                self.shortcuts = {}
                del self._entries[key]

    def clear(self) -> None:
        self._entries, self.shortcuts = OrderedDict(), {}

    def __len__(self) -> int:
        return len(self._entries)

    def _forget_failure(self, key: Hashable, promise: Promise[T]) -> None:
        """An exception holds the frames that it passed through, and so the callers' arrays."""
        if promise.error is not None:
            with self._lock:
                if self._entries.get(key) is promise:
                    self._entries.pop(key, None)
