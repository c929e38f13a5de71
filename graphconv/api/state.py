"""What an open runtime holds."""

import logging
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import pyopencl as cl

from graphconv.errors import DeviceError, ProblemError
from graphconv.graph.snapshots import Snapshot
from graphconv.kernels.common.target import Target
from graphconv.scheduler.device.forks import refuse_if_forked
from graphconv.scheduler.device.programs import RetargetError
from graphconv.scheduler.plan.tasks import DeviceData
from graphconv.scheduler.run.engine import Engine
from graphconv.scheduler.threads.shared_cache import SharedCache
from graphconv.scheduler.threads.workers import Workers

logger = logging.getLogger("graphconv")

T = TypeVar("T")

MAX_PLANS = 1024
_PLANNERS = 4
_RETARGETED_BACKEND = "wgmma"


class RuntimeState:
    def __init__(self, engine: Engine, backend: str | None) -> None:
        self.engine = engine
        self.target = Target(engine.info, backend=backend)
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

    def with_fallback(self, build: Callable[[Target], T]) -> T:
        """`build(target)`, and again without wgmma if the driver refuses to be retargeted."""
        target = self.target
        try:
            return build(target)
        except RetargetError as error:
            if self.closed:  # the build may have been refused, and not by the driver
                raise closed_error() from error
            if _RETARGETED_BACKEND in target.excluded:
                raise
            if target is self.target:
                logger.warning("going on without the %s back end: %s", _RETARGETED_BACKEND, error)
                self.target = replace(target, excluded=target.excluded | {_RETARGETED_BACKEND})
        return build(self.target)

    def shut_down(self) -> list[threading.Thread]:
        """Wait for the runs, and free everything. Returns the threads to join."""
        threads = self.engine.shut_down()
        self.plans.clear()
        return threads + self.planner.stop()


def closed_error() -> DeviceError:
    return DeviceError("this runtime is closed: make a new Runtime, and new plans on it")
