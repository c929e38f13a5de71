"""A model's plans: those that it keeps, and those that tasks are waiting for."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from typing import TypeAlias

from graphconv.api.plans import Plan
from graphconv.api.state import RuntimeState
from graphconv.scheduler.threads.promise import Promise
from graphconv.scheduler.threads.waiting import wait
from graphconv.scheduler.threads.workers import Workers
from graphconv.tuning.records import generation

Key: TypeAlias = tuple[RuntimeState, int, Hashable]
"""The runtime, the generation of tuning records, and all else that a plan depends on."""


@dataclass
class _Order:
    promise: Promise[Plan] | None = None
    askers: set[object] = field(default_factory=set)


class PlanCache:
    """Tasks share the making of a plan. It is skipped if all have left before its turn comes."""

    def __init__(self, capacity: int) -> None:
        # Not the runtime's planner: a model's `build` may block, or need that planner itself.
        self.workers = Workers("model", elastic=True)
        self.workers.stop()  # so that no idle thread outlives the runtime
        self._capacity = capacity
        self._lock = threading.RLock()
        self._kept: OrderedDict[Key, Plan] = OrderedDict()
        self._orders: dict[Key, _Order] = {}

    def kept(self, key: Key) -> Plan | None:
        with self._lock:
            if (plan := self._kept.get(key)) is not None:
                self._kept.move_to_end(key)
            return plan

    async def made(self, key: Key, make: Callable[[], Plan]) -> Plan:
        """A failure is not remembered: the next task tries again."""
        asker = object()
        with self._lock:
            if (plan := self.kept(key)) is not None:
                return plan
            order = self._orders.setdefault(key, _Order())
            order.askers.add(asker)
            if (promise := order.promise) is None or promise.is_done:
                promise = order.promise = self.workers.submit(self._make, key, make)
        try:
            return await wait(promise)
        finally:
            order.askers.discard(asker)

    def _make(self, key: Key, make: Callable[[], Plan]) -> Plan:
        with self._lock:
            if not self._orders[key].askers:
                del self._orders[key]
                raise CancelledError
        try:
            key[0].check_usable()
            self._keep(key, plan := make())
            return plan
        finally:
            with self._lock:
                del self._orders[key]

    def _keep(self, key: Key, plan: Plan) -> None:
        """Plans that no call can ask for again go now, as the new one holds what they shared."""
        with self._lock:
            for old in [old for old in self._kept if old[0].closed or old[1] != generation()]:
                del self._kept[old]
            self._kept[key] = plan
            if len(self._kept) > self._capacity:
                self._kept.popitem(last=False)
