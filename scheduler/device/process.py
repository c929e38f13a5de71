"""What this process may use: its cores, and OpenCL unless it was forked."""

import ctypes
import os
import re
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from graphconv.errors import DeviceError

_POCL_THREAD_SETTINGS = (
    "POCL_AFFINITY",
    "POCL_CPU_MAX_CU_COUNT",
    "POCL_CPU_MIN_CU_COUNT",
    "POCL_MAX_COMPUTE_UNITS",
    "POCL_MAX_PTHREAD_COUNT",
    "POCL_PTHREAD_MIN_THREADS",
)
_DRIVER_LIBRARY = re.compile(
    rb"/lib(?:pocl|nvidia-opencl|amdocl(?:64)?|igdrcl|intelocl|MesaOpenCL|RusticlOpenCL)\.so"
)
"""The loader, which importing pyopencl maps, maps these only when asked for the platforms."""

_starting_driver = threading.Lock()
_driver_loaded = False
_forked = False
_owners: "weakref.WeakSet[object]" = weakref.WeakSet()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def is_forked() -> bool:
    """Whether this process was forked from one that had loaded the driver."""
    return _forked


def fork_copies_locked_pages() -> bool:
    """Linux does from 5.12 on. Elsewhere, a write after a fork may move the parent's page away
    from where the device writes, and later results would be stale.
    """
    version = re.match(r"(\d+)\.(\d+)", os.uname().release) if sys.platform == "linux" else None
    return version is not None and (int(version[1]), int(version[2])) >= (5, 12)


def refuse_if_forked() -> None:
    """Any use of OpenCL in a forked child would hang."""
    if _forked:
        raise DeviceError(
            "OpenCL cannot be used in a process that was forked after its parent had used it. "
            'Start workers with multiprocessing.get_context("spawn"), '
            "or fork before the first graphconv or pyopencl call."
        )


def claim_driver() -> None:
    """Call before anything that loads the driver."""
    global _driver_loaded
    refuse_if_forked()
    _driver_loaded = True


@contextmanager
def pinning_driver_threads() -> Iterator[None]:
    """If PoCL starts its threads inside this block, each keeps to a core of its own.

    Linux often wakes two of them on one core, and leaves them there for milliseconds. PoCL pins
    thread i to core i, which is right only if it has a thread for every core and may use them all.
    """
    with _starting_driver:
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        configured = any(name in os.environ for name in _POCL_THREAD_SETTINGS)
        if configured or allowed != set(range(os.cpu_count() or 1)):
            yield
            return
        os.environ["POCL_AFFINITY"] = "1"
        try:
            with _starting_batch_threads():
                yield
        finally:
            del os.environ["POCL_AFFINITY"]  # a child process may be given fewer cores


@contextmanager
def _starting_batch_threads() -> Iterator[None]:
    """Threads that start inside this block do not preempt the thread that wakes them.

    Otherwise the one that is pinned to the caller's core interrupts it at every enqueue.
    """
    priority = os.sched_param(0)
    switched = False
    with suppress(OSError):  # a sandbox may forbid it
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, priority)
            switched = True
    try:
        yield
    finally:
        if switched:
            os.sched_setscheduler(0, os.SCHED_OTHER, priority)


def keep_for_ever(objects: object) -> None:
    """Never destroy `objects`, not even at exit, when their destructors would wait in vain."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(objects))


def keep_in_children(owner: object) -> None:
    """A forked child never destroys `owner`, and so never releases its OpenCL objects.

    The child shares the parent's connection to a GPU, so it would free what the parent still uses.
    """
    _owners.add(owner)


def _note_fork() -> None:
    global _forked
    keep_for_ever(list(_owners))
    _forked = _forked or _driver_loaded or _is_driver_mapped()


def _is_driver_mapped() -> bool:
    """Whether other code has loaded a driver. Only Linux tells."""
    try:
        with open("/proc/self/maps", "rb") as maps:
            return _DRIVER_LIBRARY.search(maps.read()) is not None
    except OSError:
        return False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
