"""Keeps a forked child away from its parent's OpenCL objects."""

import os
import re
import weakref

from graphconv.errors import DeviceError
from graphconv.scheduler.device.native import keep_for_ever

_DRIVER_LIBRARY = re.compile(
    rb"/lib(?:pocl|nvidia-opencl|amdocl(?:64)?|igdrcl|intelocl|MesaOpenCL|RusticlOpenCL)\.so"
)
"""The loader, which importing pyopencl maps, maps these only when asked for the platforms."""

_driver_loaded = False
_forked = False
_owners: "weakref.WeakValueDictionary[int, object]" = weakref.WeakValueDictionary()


def is_forked() -> bool:
    """Whether this process was forked from one that had loaded the driver."""
    return _forked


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


def keep_in_children(owner: object) -> None:
    """A forked child never destroys `owner`, and so never releases its OpenCL objects.

    The child shares the parent's connection to a GPU, so it would free what the parent still uses.
    """
    _owners[id(owner)] = owner


def _note_fork() -> None:
    global _forked
    keep_for_ever(list(_owners.values()))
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
