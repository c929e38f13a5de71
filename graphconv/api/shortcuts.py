"""One look-up from a call's arguments to its plan. A hit implies that every check has passed."""

import logging
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from pyopencl.array import Array

from graphconv.api.arrays import as_array
from graphconv.api.current import current_runtime
from graphconv.api.planning import log_problem, logger, read_config, read_disabled
from graphconv.api.plans import Plan
from graphconv.api.spelling import spelling
from graphconv.api.state import RuntimeState
from graphconv.scheduler.device.forks import refuse_if_forked
from graphconv.scheduler.run.memory.results import WatchedArray
from graphconv.tuning.records import generation

MAX_SHORTCUTS = 4096


def look_up(
    function: str,
    names: Sequence[str],
    operands: list[Any],
    arguments: tuple[object, ...],
    runtime: object,
    outs: Iterable[object],
) -> tuple[Plan | None, Hashable]:
    """The plan that such a call had before, and its key. `operands` are turned into arrays."""
    try:
        # Unlike a tuple of the values, this tells 1, 1.0 and True apart.
        spelled: object = repr(arguments)
    except Exception:
        spelled = object()
    key: tuple[object, ...] = function, spelled, read_disabled(), read_config(), generation()
    context = None
    for array in operands:
        kind = type(array)
        if kind is WatchedArray or kind is Array:
            context = array.context
        elif kind is not np.ndarray:
            index = next(index for index, other in enumerate(operands) if other is array)
            array = operands[index] = as_array(names[index], array)
            context = getattr(array, "context", context)
        key += type(array) is np.ndarray, array.shape, array.dtype
    if context is None:
        context = next((out.context for out in outs if isinstance(out, Array)), None)
    state = current_runtime(runtime, context)._state
    if state is None or (known := state.plans.shortcuts.get(key)) is None:
        return None, key
    refuse_if_forked()
    if logger.isEnabledFor(logging.DEBUG):
        for problem in known[1]:
            log_problem(problem)
    return known[0], key


def shortcuts_for(state: RuntimeState, arguments: tuple[object, ...]) -> dict[Hashable, Any]:
    """Where a call may put its plan and problems. Take it before waiting for the plan.

    An argument such as an iterator has a `repr` that does not say what it holds.
    """
    values = [list(a.values()) if isinstance(a, Mapping) else a for a in arguments]
    if state.closed or any(spelling(value) != spelling(value) for value in values):
        return {}
    if len(state.plans.shortcuts) >= MAX_SHORTCUTS:
        state.plans.shortcuts.clear()
    return state.plans.shortcuts
