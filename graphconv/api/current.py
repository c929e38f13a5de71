"""Decides which runtime a call uses, and copies arrays through it."""

import threading
from collections import OrderedDict
from typing import Any

import pyopencl as cl
from pyopencl.array import Array

from graphconv.api.arrays import common_context
from graphconv.api.runtime import Runtime, entered
from graphconv.errors import ProblemError
from graphconv.problem.options import shown
from graphconv.scheduler.device.forks import refuse_if_forked
from graphconv.scheduler.run.memory.host_copy import HostArray

MAX_KEPT = 8

_lock = threading.Lock()
_chosen_default: Runtime | None = None
_kept: OrderedDict[cl.Context | None, Runtime] = OrderedDict()
"""The runtimes made here: for callers' contexts, and under None for the default device."""


def set_default_runtime(runtime: Runtime | None) -> None:
    """Use `runtime` for the calls that have no other. None restores the built-in default."""
    global _chosen_default
    _chosen_default = None if runtime is None else _checked(runtime)


def current_runtime(given: object = None, context: cl.Context | None = None) -> Runtime:
    """The runtime for a call with the option `runtime=given`, and device arrays in `context`."""
    if given is not None:
        return given if isinstance(given, Runtime) else _checked(given)
    if stack := entered.get():
        return stack[-1]
    if context is None and _chosen_default is not None:
        return _chosen_default
    refuse_if_forked()
    if context is not None:
        for default in (_chosen_default, _kept.get(None)):
            state = None if default is None or default._is_spent else default._state
            if default is not None and state is not None and state.engine.context == context:
                return default
    with _lock:
        runtime = _kept.get(context)
        # The caller never saw this runtime, so cannot be the one to reopen it.
        if runtime is None or runtime._is_spent:
            runtime = _kept[context] = Runtime(context)
            if len(_kept) > MAX_KEPT:
                del _kept[next(key for key in _kept if key is not None)]
        _kept.move_to_end(context)
        return runtime


async def to_device(array: Any, *, runtime: Runtime | None = None) -> Array:
    """A C-contiguous copy of `array` on the device."""
    return await current_runtime(runtime, common_context([("array", array)])).to_device(array)


async def to_host(array: Array, *, runtime: Runtime | None = None) -> HostArray:
    """A C-contiguous NumPy copy of `array`."""
    return await current_runtime(runtime, common_context([("array", array)])).to_host(array)


def _checked(runtime: object) -> Runtime:
    if not isinstance(runtime, Runtime):
        raise ProblemError(f"runtime is {shown(runtime)}; pass a graphconv.Runtime, or None")
    return runtime
