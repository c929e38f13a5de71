"""Shares the interpreter between a thread that plans and one that makes calls.

A thread that waits for CPython's lock demands it only after 5 ms in which it was never released.
NumPy and file calls release it for less time than a thread needs to wake. So a thread that makes
such calls every few ms keeps the lock for good. A planner does, and so does a busy event loop.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter, sleep

_SLICE_S = 2e-3
_IDLE_S = 3e-3
"""A busy thread, even one in a stream, reaches a checkpoint more often."""
_NAP_S = 20e-6
"""With the system's slack, enough for a waiting thread to wake."""


class _Slice(threading.local):
    ends = 0.0
    last_call = 0.0


_slice = _Slice()
awaited: set[object] = set()
"""While any plan is, calls give way too."""


@contextmanager
def awaiting_planner() -> Iterator[None]:
    """For the task that asks. A planner may never get the lock to say so itself."""
    token = object()
    try:
        awaited.add(token)
        yield
    finally:
        awaited.discard(token)


def give_way() -> None:
    """Call it between steps. It naps once in a slice of time."""
    if perf_counter() > _slice.ends:
        sleep(_NAP_S)
        _slice.ends = perf_counter() + _SLICE_S


def give_way_if_busy() -> None:
    """For calls. A thread that has been idle starts a new slice, so a lone call takes no nap."""
    if (now := perf_counter()) > _slice.last_call + _IDLE_S:
        _slice.ends = now + _SLICE_S
    give_way()
    _slice.last_call = perf_counter()
