"""A result that one thread delivers and others wait for.

A signal handler may raise between any two steps of the main thread. That can leave the lock of a
`concurrent.futures.Future` held for good, so this class has none.
"""

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

T = TypeVar("T")

_SLICE_S = 0.05 if os.name == "nt" else 0
"""On Windows, Ctrl-C does not end a wait for a lock."""


class _ThisThread(threading.local):
    while_waiting: Callable[[], AbstractContextManager[None]] = nullcontext
    """Lets a pool of workers replace one that only waits."""


this_thread = _ThisThread()


class Promise(Generic[T]):
    __slots__ = ("_callbacks", "error", "is_done", "value")

    value: T

    def __init__(self) -> None:
        self.is_done = False
        self.error: BaseException | None = None
        self._callbacks: list[Callable[[], object]] = []

    def settle(self) -> None:
        """Wake the waiters, once `value` or `error` is set. Repeating it does no harm."""
        self.is_done = True
        if self._callbacks:
            for callback in self._callbacks.copy():
                callback()
            self._callbacks.clear()

    def when_done(self, callback: Callable[[], object]) -> None:
        """`callback` runs on any thread, and maybe twice."""
        self._callbacks.append(callback)
        if self.is_done:
            self.settle()

    def wait(self, timeout_s: float | None = None) -> bool:
        """Block. False if the time ran out."""
        if not self.is_done:
            latch: SimpleQueue[None] = SimpleQueue()
            self.when_done(partial(latch.put, None))
            try:
                with this_thread.while_waiting():
                    while timeout_s is None and _SLICE_S and not self.is_done:
                        with suppress(Empty):
                            latch.get(timeout=_SLICE_S)
                    if not self.is_done:
                        latch.get(timeout=timeout_s)
            except Empty:
                return False
        return True

    def exception(self) -> BaseException | None:
        self.wait()
        return self.error

    def result(self) -> T:
        if not self.is_done:
            self.wait()
        if self.error is not None:
            raise self.error
        return self.value
