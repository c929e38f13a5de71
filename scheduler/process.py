"""What this process may use: its cores, and OpenCL unless it was forked."""

import ctypes
import os

from graphconv.errors import DeviceError

_driver_loaded = False
_forked = False


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def is_forked() -> bool:
    """Whether this process was forked from one that had loaded the driver."""
    return _forked


def refuse_if_forked() -> None:
    """Any use of OpenCL in a forked child would hang."""
    if _forked:
        raise DeviceError(
            "OpenCL cannot be used in a process that was forked after its parent had used it. "
            'Start workers with multiprocessing.get_context("spawn"), '
            "or fork before the first graphconv call."
        )


def claim_driver() -> None:
    """Call before anything that loads the driver."""
    global _driver_loaded
    refuse_if_forked()
    _driver_loaded = True


def keep_for_ever(objects: object) -> None:
    """Never destroy `objects`, not even at exit, when their destructors would wait in vain."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(objects))


def _note_fork() -> None:
    global _forked
    _forked = _driver_loaded


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
