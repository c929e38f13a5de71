"""Waits for work on other threads: under asyncio, under trio, or with no loop at all.

A coroutine that awaits only the functions of this module can be driven by `run_blocking`.
"""

import asyncio
import threading
import types
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from time import perf_counter
from typing import Any, TypeVar

import anyio
import anyio.lowlevel

from graphconv.scheduler.threads.fairness import awaited, give_way_if_busy
from graphconv.scheduler.threads.promise import Promise

T = TypeVar("T")

_blocking: ContextVar[bool] = ContextVar("graphconv_blocking", default=False)

is_blocking = _blocking.get
"""Whether the current call is driven by `run_blocking`."""


TURN_S = 250e-6
"""Short calls let other tasks run this often. A turn of the loop costs a quarter of such a call."""


class _Turn(threading.local):
    ends = 0.0
    """Stays in the past under trio, where every call is expected to be a checkpoint."""


turn = _Turn()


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


@types.coroutine
def checkpoint() -> Generator[Any, Any, None]:
    """Let other tasks run, and raise if this one is cancelled."""
    if awaited:
        give_way_if_busy()
    if _blocking.get():
        return
    try:
        task = asyncio.current_task()
    except RuntimeError:
        task = None
    if task is not None:
        yield
        turn.ends = perf_counter() + TURN_S
    else:
        yield from anyio.lowlevel.checkpoint().__await__()


async def wait(promise: Promise[T]) -> T:
    """The promise's result. Cancelling the task leaves the work alone."""
    if not promise.is_done:
        await until_done(promise)
    return promise.result()


async def wait_uninterrupted(promise: Promise[Any]) -> None:
    """Return only once `promise` is done. For a caller that is already raising."""
    while not promise.is_done:
        try:
            if _blocking.get():
                promise.wait()
            else:
                with anyio.CancelScope(shield=True):
                    await until_done(promise)
        except (asyncio.CancelledError, KeyboardInterrupt):
            pass  # `asyncio.timeout` and `Task.cancel` pass through a shield
        except BaseException:  # a signal handler's, or the coroutine is being closed
            promise.wait()
            raise


async def until_done(promise: Promise[Any]) -> None:
    """Resumes after the tasks that are already due, even if `promise` is done."""
    if _blocking.get():
        promise.wait()
    elif _in_asyncio():
        loop = asyncio.get_running_loop()
        woken = loop.create_future()
        promise.when_done(partial(_wake, loop.call_soon_threadsafe, partial(_resolve, woken)))
        await woken
    else:
        event = anyio.Event()
        token: Any = anyio.lowlevel.current_token().native_token
        promise.when_done(partial(_wake, token.run_sync_soon, event.set))
        await event.wait()


def _in_asyncio() -> bool:
    try:
        return asyncio.current_task() is not None
    except RuntimeError:
        return False


def _resolve(woken: "asyncio.Future[None]") -> None:
    if not woken.done():
        woken.set_result(None)


def _wake(schedule: Callable[[Callable[[], None]], object], wake: Callable[[], None]) -> None:
    with suppress(RuntimeError):  # the loop has ended, so nobody listens
        schedule(wake)
