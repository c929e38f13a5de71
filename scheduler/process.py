"""What this process may use: its cores, and OpenCL unless it was forked."""

import os

from graphconv.errors import DeviceError

_driver_loaded = False
_forked = False


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def is_forked() -> bool:
    """Whether this process was forked from one that had loaded the driver."""
    return _forked


def claim_driver() -> None:
    """Call before any use of OpenCL. In a forked child that use would hang."""
    global _driver_loaded
    if _forked:
        raise DeviceError(
            "OpenCL cannot be used in a process that was forked after its parent had used it. "
            'Start workers with multiprocessing.get_context("spawn"), '
            "or fork before the first graphconv call."
        )
    _driver_loaded = True


def _note_fork() -> None:
    global _forked
    _forked = _driver_loaded


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
