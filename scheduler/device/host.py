"""The process that graphconv is a guest in: its cores, memory, signals and environment."""

import os
import re
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from graphconv.scheduler.device import native

_POCL_THREAD_SETTINGS = (
    "POCL_AFFINITY",
    "POCL_CPU_MAX_CU_COUNT",
    "POCL_CPU_MIN_CU_COUNT",
    "POCL_MAX_COMPUTE_UNITS",
    "POCL_MAX_PTHREAD_COUNT",
    "POCL_PTHREAD_MIN_THREADS",
)
_SET_BY_POCL = "HWLOC_PLUGINS_PATH"
_DRIVER_LIBRARY = re.compile(
    r"llvm|clang|pocl|opencl|intelocl|amdocl|comgr|igdrcl|libigc|cpu_device|oclgrind", re.IGNORECASE
)
"""Matches the files of drivers and of their compilers."""

_starting_pocl = threading.Lock()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def memory_bytes() -> int:
    import psutil  # slow to import

    return psutil.virtual_memory().total + psutil.swap_memory().total


def check_memory(size: int) -> None:
    """A system that overcommits grants any allocation, and kills the process that fills it."""
    if size > memory_bytes():
        raise MemoryError(f"{size:,} bytes are more than this machine has")


@contextmanager
def leaving_host_as_found() -> Iterator[None]:
    """Undo what a driver does to the process while it starts or compiles.

    PoCL and each copy of LLVM take over fifteen signals, once. A handler that the program sets
    meanwhile, on another thread, stays.
    """
    actions = native.signal_actions()
    handlers = {number: signal.getsignal(number) for number in actions}
    had_variable = native.has_native_variable(_SET_BY_POCL)
    try:
        yield
    finally:
        for number, action in native.signal_actions().items():
            changed = native.handler_of(action) != native.handler_of(actions[number])
            if changed and _is_drivers(action):
                if signal.getsignal(number) is handlers[number]:
                    native.set_signal_action(number, actions[number])
                else:
                    native.set_signal_action(number, _as_python_has_it(number, actions, handlers))
        if not had_variable and _SET_BY_POCL not in os.environ:
            os.unsetenv(_SET_BY_POCL)


@contextmanager
def pinning_pocl_threads() -> Iterator[None]:
    """If PoCL starts its threads inside this block, each keeps to a core of its own.

    Linux often wakes two of them on one core, and leaves them there for milliseconds. PoCL pins
    thread i to core i, which is right only if it has a thread for every core and may use them all.
    """
    with _starting_pocl:
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        configured = any(name in os.environ for name in _POCL_THREAD_SETTINGS)
        if configured or allowed != set(range(os.cpu_count() or 1)):
            yield
            return
        try:
            os.environ["POCL_AFFINITY"] = "1"
            yield
        finally:
            os.environ.pop("POCL_AFFINITY", None)


def _is_drivers(action: bytes) -> bool:
    library = os.path.basename(native.library_at(native.handler_of(action)))
    return _DRIVER_LIBRARY.search(library) is not None


def _as_python_has_it(number: int, actions: dict[int, bytes], handlers: dict[int, Any]) -> bytes:
    """Only the main thread may call `signal.signal`, so this copies what that would install."""
    handler = signal.getsignal(number)
    if isinstance(handler, signal.Handlers):
        return native.with_handler(actions[number], int(handler))
    for other, action in [*actions.items(), *native.signal_actions().items()]:
        is_pythons = callable(handlers[other]) or callable(signal.getsignal(other))
        if is_pythons and native.is_in_interpreter(native.handler_of(action)):
            return action
    return actions[number]
