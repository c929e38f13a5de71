"""Waits for work on other threads: under asyncio, under trio, or with no loop at all.

A coroutine that awaits only the functions of this module can be driven by `run_blocking`.
"""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, TypeVar

import anyio
import anyio.lowlevel

from graphconv.scheduler.interrupts import in_asyncio, uninterrupted

T = TypeVar("T")

_blocking: ContextVar[bool] = ContextVar("graphconv_blocking", default=False)


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` on this thread, whether or not a loop is running on it."""
    was_blocking = _blocking.get()
    try:
        _blocking.set(True)
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    finally:
        _blocking.set(was_blocking)
    coroutine.close()
    raise RuntimeError("a blocking call tried to wait through an event loop")


def is_blocking() -> bool:
    """Whether the current call is driven by `run_blocking`."""
    return _blocking.get()


async def checkpoint() -> None:
    """Let other tasks run, and raise if this one is cancelled."""
    if _blocking.get():
        return
    if in_asyncio():
        await asyncio.sleep(0)
    else:
        await anyio.lowlevel.checkpoint()


async def wait(future: Future[T], *, in_turn: bool = False) -> T:
    """The future's result. Cancelling the task leaves the future alone.

    `in_turn` resumes after the tasks that are already due, even if the future is done.
    """
    if in_turn or not uninterrupted(future.done):
        await _until_done(future)
    return uninterrupted(future.result)


async def wait_uninterrupted(future: Future[Any]) -> None:
    """Return only once `future` is done. For a caller that is already raising."""
    while not uninterrupted(future.done):
        try:
            if _blocking.get():
                block_until_done(future)
            else:
                with anyio.CancelScope(shield=True):
                    await _until_done(future)
        except (asyncio.CancelledError, KeyboardInterrupt):
            pass  # `asyncio.timeout` and `Task.cancel` pass through a shield
        except BaseException:  # a signal handler's, or the coroutine is being closed
            block_until_done(future)
            raise


def block_until_done(future: Future[Any]) -> None:
    """Ctrl-C may end this at any moment, which the future's own waits do not survive."""
    latch = threading.Lock()
    latch.acquire()
    uninterrupted(lambda: future.add_done_callback(lambda _: latch.release()))
    latch.acquire()


async def _until_done(future: Future[Any]) -> None:
    if _blocking.get():
        block_until_done(future)
    elif in_asyncio():
        loop = asyncio.get_running_loop()
        woken = loop.create_future()
        _wake_when_done(future, loop.call_soon_threadsafe, lambda: _resolve(woken))
        await woken
    else:
        event = anyio.Event()
        token: Any = anyio.lowlevel.current_token().native_token
        _wake_when_done(future, token.run_sync_soon, event.set)
        await event.wait()


def _resolve(woken: "asyncio.Future[None]") -> None:
    if not woken.done():
        woken.set_result(None)


def _wake_when_done(
    future: Future[Any], schedule: Callable[[Callable[[], None]], object], wake: Callable[[], None]
) -> None:
    def notify(_: Future[Any]) -> None:
        with suppress(RuntimeError):  # the loop has ended, so nobody listens
            schedule(wake)

    uninterrupted(lambda: future.add_done_callback(notify))
