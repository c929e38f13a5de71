"""What an open runtime holds."""

import logging
import threading
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import pyopencl as cl

from graphconv.errors import DeviceError, ProblemError
from graphconv.graph.snapshots import Snapshot
from graphconv.kernels.common.target import Target
from graphconv.scheduler.device.forks import refuse_if_forked
from graphconv.scheduler.device.limits import RefusedKernelError
from graphconv.scheduler.plan.tasks import DeviceData
from graphconv.scheduler.run.engine import Engine
from graphconv.scheduler.threads.shared_cache import SharedCache
from graphconv.scheduler.threads.workers import Workers
from graphconv.selection.fallbacks import fallback_for

logger = logging.getLogger("graphconv")

T = TypeVar("T")

MAX_PLANS = 1024
_PLANNERS = 4


class RuntimeState:
    def __init__(self, engine: Engine, backend: str | None) -> None:
        self.engine = engine
        self.target = Target(engine.info, backend=backend)
        self._target_lock = threading.Lock()
        self.planner = Workers("plan", _PLANNERS, elastic=True)
        """For work that selects, schedules and waits for builds."""
        self.plans: SharedCache[Any] = SharedCache(self.planner, MAX_PLANS)
        self.derived: WeakValueDictionary[bytes, DeviceData] = WeakValueDictionary()
        """The constants that graphs have computed, by their recipes."""
        self.snapshots: WeakValueDictionary[int, Snapshot] = WeakValueDictionary()
        """The host's copies of the constants of the graphs that were planned here."""
        self.closed = False

    def check_usable(self) -> None:
        refuse_if_forked()
        if self.closed:
            raise closed_error()
        if self.engine.monitor.fault is not None:
            self.engine.monitor.check_health()

    def check_context(self, context: cl.Context | None) -> None:
        if context is not None and context != self.engine.context:
            raise ProblemError(
                "the device arrays are in another OpenCL context than the runtime's; "
                "use Runtime(array.context), or copy them through the host with runtime.to_device"
            )

    def close(self) -> None:
        """Refuse new calls, and the plans and builds that have not started."""
        self.closed = True
        self.plans.shortcuts = {}
        self.planner.refuse(closed_error)
        self.engine.programs.workers.refuse(closed_error)

    def with_fallback(
        self, build: Callable[[Target], T], refused: RefusedKernelError | None = None
    ) -> T:
        """`build(target)`, and again with less while the driver refuses one of its kernels.

        `refused` is a refusal that has happened already. Later plans start from what worked.
        """
        start = target = self.target
        warnings, error = [], refused
        if refused is not None and fallback_for(target, refused) is None:
            error = None  # another call has given that up already
        while True:
            if error is not None:
                if self.closed:  # the build may have been refused, and not by the driver
                    raise closed_error() from error
                if (fallback := fallback_for(target, error)) is None:
                    raise error
                target = fallback.target
                warnings.append((fallback.change, str(error)))
            try:
                made = build(target)
                break
            except RefusedKernelError as another:
                error = another
        with self._target_lock:
            if self.target is start:
                self.target = target
                for change, reason in warnings:
                    logger.warning("going on %s: %s", change, reason)
        return made

    def shut_down(self) -> list[threading.Thread]:
        """Wait for the runs, and free everything. Returns the threads to join."""
        threads = self.engine.shut_down()
        self.plans.clear()
        return threads + self.planner.stop()


def closed_error() -> DeviceError:
    return DeviceError("this runtime is closed: make a new Runtime, and new plans on it")
