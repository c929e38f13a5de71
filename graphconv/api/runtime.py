"""A device, opened for convolutions."""

import os
import threading
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import pyopencl as cl
from pyopencl.array import Array

from graphconv.api.arrays import as_array, check_numeric, common_context
from graphconv.api.running import copy
from graphconv.api.state import RuntimeState, closed_error
from graphconv.errors import DeviceError, ProblemError
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.backends import BACKENDS
from graphconv.problem.options import one_of, shown
from graphconv.scheduler.device.choice import DeviceSpec, candidates, open_device
from graphconv.scheduler.device.forks import is_forked, refuse_if_forked
from graphconv.scheduler.device.native import is_held_here
from graphconv.scheduler.run.engine import Engine
from graphconv.scheduler.run.memory.host_copy import HostArray
from graphconv.scheduler.threads.promise import Promise
from graphconv.scheduler.threads.waiting import run_blocking, wait
from graphconv.scheduler.threads.workers import Workers, is_posting

MAX_QUEUES = 64

entered: ContextVar[tuple["Runtime", ...]] = ContextVar("graphconv_runtimes", default=())
"""The runtimes whose `with` blocks this task is in, innermost last."""


@dataclass(frozen=True)
class RuntimeStats:
    live_bytes: int
    """Held by runs in flight."""
    pooled_bytes: int
    """Kept for later runs."""
    runs_in_flight: int
    runs_waiting: int
    """In line for memory."""
    programs_built: int
    staging_bytes: int = 0
    """Host memory for the copies of a device that has its own. The limit does not count it."""
    snapshot_bytes: int = 0
    """Host memory for the constants of graphs. The limit does not count it either."""


class Runtime:
    """A device, with its compiled plans, its memory pool and its queues.

    `device` picks by kind ("gpu", "cpu"), by position in `devices()`, by name, or as a pyopencl
    Device or Context. `queues` is the most that one plan spreads over. `memory_limit` bounds, in
    bytes, what runs in flight and the pool hold together. `backend` forces a family of kernels.

    Inside `with` or `async with`, calls use this runtime, and it is closed when the last such
    block ends. Any number of tasks, threads and event loops may share one.
    """

    def __init__(
        self,
        device: DeviceSpec = None,
        queues: int | None = None,
        memory_limit: int | None = None,
        *,
        backend: str | None = None,
    ) -> None:
        refuse_if_forked()
        self._queues = _count("queues", queues, 1, MAX_QUEUES)
        self._memory_limit = _count("memory_limit", memory_limit, 0, 2**63)
        origin = "backend"
        if backend is None:
            origin, backend = "GRAPHCONV_BACKEND", os.environ.get("GRAPHCONV_BACKEND") or None
        self._backend: str | None = one_of(origin, backend, (*BACKENDS, None))
        self._given_context = device if isinstance(device, cl.Context) else None
        self._candidates = None if device is None else candidates(device)
        self._lock = threading.RLock()
        self._opener = Workers("open")
        self._opening: Promise[RuntimeState] | None = None
        self._state: RuntimeState | None = None
        self._closing: Promise[list[threading.Thread]] | None = None
        self._blocks = 0
        """The `with` blocks that are open, in any task or thread."""

    @property
    def context(self) -> cl.Context:
        """pyopencl's context, for your own queues and arrays. Reading it opens the device."""
        return self._opened().engine.context

    @property
    def device(self) -> cl.Device:
        """pyopencl's device. Reading it opens the device."""
        return self._opened().engine.device

    def stats(self) -> RuntimeStats:
        """The memory, the runs and the compiled programs at this moment."""
        refuse_if_forked()
        if self._state is None:
            return RuntimeStats(0, 0, 0, 0, 0)
        engine = self._state.engine
        live, pooled, staging = engine.memory_counts()
        snapshots = (reference() for reference in self._state.snapshots.valuerefs())
        held = sum(len(snapshot.data) for snapshot in snapshots if snapshot)
        return RuntimeStats(
            live, pooled, *engine.dispatcher.counts(), engine.programs.built, staging, held
        )

    def empty_pinned(
        self, shape: int | Sequence[int], dtype: npt.DTypeLike = "float32"
    ) -> HostArray:
        """An array that the device reads or fills with no staging copy, as an operand or `out`."""
        try:
            cells = np.broadcast_to(np.empty((), dtype), shape)
        except (TypeError, ValueError) as error:
            raise ProblemError(
                f"shape {shown(shape)} and dtype {shown(dtype)} describe no array: {error}"
            ) from error
        check_numeric(cells.dtype)
        state = self._opened()
        state.check_usable()
        state.engine.check_allocation(f"an array of shape {cells.shape}", cells.nbytes)
        return np.ndarray(
            cells.shape, cells.dtype, state.engine.allocator.empty_pinned(cells.nbytes)
        )

    async def to_device(self, array: Any) -> Array:
        """A C-contiguous copy of `array` on the device."""
        result: Array = await self._transfer(array, to_device=True)
        return result

    async def to_host(self, array: Array) -> HostArray:
        """A C-contiguous NumPy copy of `array`."""
        result: HostArray = await self._transfer(array, to_device=False)
        return result

    def close(self) -> None:
        """Refuse new calls, wait for the runs in flight, and free the memory and the threads."""
        run_blocking(self.aclose())

    async def aclose(self) -> None:
        """As `close`. If it is cancelled, the runtime still closes, in the background."""
        if is_forked():
            return
        closing, state = self._start_closing(), self._state
        if is_posting() or (state is not None and is_held_here(state.engine.monitor.lock)):
            return  # this is a signal handler, and closing waits for the step that it interrupted
        for thread in await wait(closing):
            thread.join()

    def __enter__(self) -> Self:
        return run_blocking(self.__aenter__())

    def __exit__(self, *_: object) -> None:
        run_blocking(self.__aexit__())

    async def __aenter__(self) -> Self:
        await self._ready()
        self._enter_block()
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._leave_block():
            await self.aclose()

    def __repr__(self) -> str:
        name = "not open yet" if self._state is None else self._state.engine.info.name
        return f"<graphconv.Runtime: {'closed' if self._closing else name}>"

    @property
    def _target(self) -> Target:
        return self._opened().target

    @property
    def _is_spent(self) -> bool:
        broken = self._state is not None and self._state.engine.monitor.fault is not None
        return broken or self._closing is not None

    def _enter_block(self) -> None:
        with self._lock:
            self._blocks += 1
        entered.set((*entered.get(), self))

    def _leave_block(self) -> bool:
        """True if it was the last."""
        stack = entered.get()
        if self in stack:
            innermost = max(index for index, runtime in enumerate(stack) if runtime is self)
            entered.set(stack[:innermost] + stack[innermost + 1 :])
        if is_forked():  # a thread of the parent's may hold the lock
            return False
        with self._lock:
            self._blocks = max(self._blocks - 1, 0)
            return not self._blocks

    def _opened(self) -> RuntimeState:
        return self._state or run_blocking(self._ready())

    async def _ready(self, context: cl.Context | None = None) -> RuntimeState:
        """The state, if calls can be made on it with device arrays from `context`."""
        state = self._state
        if state is None:
            refuse_if_forked()
            state = await wait(self._start_opening())
        else:
            state.check_usable()
        state.check_context(context)
        return state

    def _start_opening(self) -> Promise[RuntimeState]:
        with self._lock:
            if self._closing is not None:
                raise closed_error()
            if self._opening is None or self._opening.error is not None:
                self._opening = self._opener.submit(self._open)
            return self._opening

    def _open(self) -> RuntimeState:
        try:
            context, device = open_device(self._candidates or candidates(None), self._given_context)
            engine = Engine(context, device, self._queues, self._memory_limit)
        except cl.Error as error:
            raise DeviceError(f"opening the device failed: {error}") from error
        # The solvers load here, which holds up neither `import graphconv` nor an event loop.
        import_module("graphconv.tuning.search")
        state = RuntimeState(engine, self._backend)
        with self._lock:
            if self._closing is not None:
                state.close()
            self._state = state
        return state

    def _start_closing(self) -> Promise[list[threading.Thread]]:
        with self._lock:
            if self._closing is None:
                if self._state is not None:
                    self._state.close()
                closing: Promise[list[threading.Thread]] = Promise()
                self._opener.post(partial(self._shut_down, closing))
                self._closing = closing
            return self._closing

    def _shut_down(self, closing: Promise[list[threading.Thread]]) -> None:
        """Runs on the opener's thread, and so after any opening."""
        if self._state is not None:
            for thread in self._state.shut_down():
                thread.join()
        closing.value = self._opener.stop()
        closing.settle()

    async def _transfer(self, value: Any, *, to_device: bool) -> Any:
        array = as_array("array", value)
        state = await self._ready(common_context([("array", array)]))
        return await copy(state, array, to_device=to_device)


def _count(name: str, value: object, least: int, most: int) -> int | None:
    if value is None:
        return None
    whole = int(value) if isinstance(value, int | np.integer) else None
    if whole is not None and not isinstance(value, bool) and least <= whole <= most:
        return whole
    raise ProblemError(f"{name} is {shown(value)}; use None, or an integer from {least} to {most}")
