"""Keeps Ctrl-C out of the runtime's bookkeeping."""

import asyncio
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

# The public functions convert to and from enums, which takes longer than the calls themselves.
_signals: Any = sys.modules.get("_signal", signal)


def in_asyncio() -> bool:
    try:
        return asyncio.current_task() is not None
    except RuntimeError:
        return False


def uninterrupted(step: Callable[[], T]) -> T:
    """Run a short `step` whole. A Ctrl-C that arrives meanwhile takes effect after it.

    Raised in the middle, it could leave memory claimed for ever, and `close` waiting for it.
    Every method of a `Future` needs this too: it could leave the future's lock held.
    """
    handler = _signals.getsignal(signal.SIGINT)
    # asyncio's own handlers do not raise: they wake the loop.
    may_raise = handler is signal.default_int_handler or (callable(handler) and not in_asyncio())
    if not may_raise or threading.current_thread() is not threading.main_thread():
        return step()
    arrived: list[tuple[Any, ...]] = []
    _signals.signal(signal.SIGINT, lambda *details: arrived.append(details))
    try:
        return step()
    finally:
        _signals.signal(signal.SIGINT, handler)
        if arrived:
            handler(*arrived[0])
