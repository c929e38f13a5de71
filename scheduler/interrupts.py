"""Keeps the exceptions of signal handlers, Ctrl-C's among them, out of the runtime's bookkeeping.

Changing a handler takes a system call. So a program's own handlers are wrapped once and stay so,
and only SIGINT's is swapped for each step: asyncio and trio look for theirs, and for the default.
"""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

# The public functions convert to and from enums, which takes longer than the calls themselves.
_signals: Any = sys.modules.get("_signal", signal)
_SIGINT = int(signal.SIGINT)
_OTHERS = sorted(int(number) for number in signal.valid_signals() if number != _SIGINT)

_checked: list[object] = []
"""The handlers of `_OTHERS` when last wrapped."""
_deferring = False
_arrived: list[Callable[[], object]] = []


class _Deferrable:
    """A signal handler that waits for the step under way to end."""

    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.__wrapped__ = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _deferring:
            _arrived.append(partial(self.__wrapped__, number, frame))
        else:
            self.__wrapped__(number, frame)


def in_asyncio() -> bool:
    try:
        return asyncio.current_task() is not None
    except RuntimeError:
        return False


def uninterrupted(step: Callable[[], T]) -> T:
    """Run a short `step` whole. A signal that arrives meanwhile is handled after it.

    An exception in the middle could leave memory claimed for ever, and `close` waiting for it.
    Every method of a `Future` needs this too: it could leave the future's lock held.
    """
    global _deferring
    if _deferring or threading.current_thread() is not threading.main_thread():
        return step()
    if [*map(_signals.getsignal, _OTHERS)] != _checked:
        _wrap_others()
    swapped = _signals.getsignal(_SIGINT)
    if not _may_raise(swapped):
        swapped = None
    try:
        _deferring = True
        if swapped is not None:
            _signals.signal(_SIGINT, _Deferrable(swapped))
            if _is_programs_own(swapped):
                swapped = None
        return step()
    finally:
        try:
            if swapped is not None:
                _signals.signal(_SIGINT, swapped)
        finally:
            _deferring = False
            if _arrived:
                _handle_arrived()


def _wrap_others() -> None:
    for number in _OTHERS:
        if _may_raise(handler := _signals.getsignal(number)):
            _signals.signal(number, _Deferrable(handler))
    _checked[:] = map(_signals.getsignal, _OTHERS)


def _may_raise(handler: Any) -> bool:
    if type(handler) is partial and (runner := _runner_of(handler)) is not None:
        return bool(getattr(runner, "_interrupt_count", 1))  # the first Ctrl-C only cancels
    if not callable(handler) or type(handler) is _Deferrable:
        return False
    return getattr(handler, "__module__", None) != "asyncio.unix_events"  # it only wakes the loop


def _is_programs_own(handler: Any) -> bool:
    """Whether SIGINT's `handler` is sure to be neither the default nor an event loop's."""
    if handler is signal.default_int_handler or _runner_of(handler) is not None:
        return False
    # trio's is there for asyncio's tasks too if trio is their loop's guest.
    return in_asyncio() and not str(getattr(handler, "__module__", "")).startswith("trio.")


def _runner_of(handler: object) -> asyncio.Runner | None:
    owner = getattr(handler.func, "__self__", None) if type(handler) is partial else None
    return owner if isinstance(owner, asyncio.Runner) else None


def _handle_arrived() -> None:
    """Each is handled, even if one before it raises."""
    try:
        _arrived.pop(0)()
    finally:
        if _arrived:
            _handle_arrived()


def _forget_step() -> None:
    """Another thread may fork while the main one is in a step, which the child never ends."""
    global _deferring
    _deferring = False
    _arrived.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_step)
