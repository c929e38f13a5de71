"""The memory budget: every allocation of a runtime, leased or idle.

Nothing is ever handed back, and nothing is counted as it goes. An allocation is idle when its
lease is over and no caller holds it, so an exception at any point leaves the pool consistent.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import lru_cache, partial

from graphconv.errors import DeviceError
from graphconv.scheduler.device.driver import Driver
from graphconv.scheduler.plan.device_info import DeviceInfo
from graphconv.scheduler.run.memory.allocations import (
    REFERENCE_COUNT,
    Allocation,
    Kind,
    Lease,
    Need,
    size_class,
)
from graphconv.scheduler.run.memory.constants import Constant, Constants

INLINE_BYTES = 256 << 10
"""The caller's thread allocates on the host, frees or copies no more than this."""
MOST_STAGING_BYTES = 2 << 30
"""Host memory for the copies of a discrete device. A run that is alone may take more."""
_MOST_OF_ONE_SIZE = 128
"""Past this, results that the caller still holds are left to it, so that searches stay short."""
_IDLE_SHARE = 8
_WORKSPACE = Kind.WORKSPACE


class Pool:
    """Only `counts` may be called without the dispatcher's lock."""

    def __init__(self, limit: int, info: DeviceInfo, driver: Driver, constants: Constants) -> None:
        self.limit = limit
        self._constants = constants
        self._staging_kinds = () if driver.shares_host_memory else (Kind.HOST, Kind.PINNED)
        self._device_memory = info.global_bytes
        self._by_need: dict[Need, list[Allocation]] = {}
        self.size_class = lru_cache(4096)(partial(size_class, largest=info.max_allocation_bytes))

    def reuse(
        self, needs: Sequence[Need], queue: object, new: list[Allocation] | None = None
    ) -> list[Allocation] | None:
        """For each need, an allocation of just that size that is free for a run on `queue`.

        Where there is none, one is made and added to `new`. Without `new`, the result is None,
        and the run must have no copies: it may get memory that is still in use on `queue`.
        """
        found = []
        cursors: dict[Need, Iterator[Allocation]] = {}
        for need in needs:
            for allocation in cursors.setdefault(need, iter(self._by_need.get(need, ()))):
                if not allocation.is_reusable:
                    continue
                if not (lease := allocation.lease).is_over:
                    if lease.queue is not queue:
                        continue
                    if need[0] is _WORKSPACE:
                        break
                    if not lease.hands_on or new is not None:
                        continue
                if allocation.has_device_loan:  # as `is_idle`, without the cost of a call
                    if allocation.buffer.get_info(REFERENCE_COUNT) == 1:
                        break
                elif allocation.host_loan is None or allocation.host_loan() is None:
                    break
            else:
                if new is None:
                    return None
                new.append(allocation := Allocation(*need))
            found.append(allocation)
        return found

    def needs_exact_sizes(self, needs: Sequence[Need], constants: Collection[Constant]) -> bool:
        """Whether a run fits only without rounding. Raises if it can never fit."""
        sizes = [size for kind, size in needs if kind not in self._staging_kinds]
        fixed = sum(constant.size for constant in constants)
        if (total := fixed + sum(sizes)) > self.limit:
            raise DeviceError(
                f"this call needs {total:,} bytes for its workspace, operands and result, but "
                f"memory_limit is {self.limit:,}: raise memory_limit, lower workspace_limit, "
                "or pass a smaller batch"
            )
        return fixed + sum(map(self.size_class, sizes)) > self.limit

    def grow(
        self,
        wanted: Sequence[Allocation],
        lease: Lease,
        constants: Collection[Constant],
        constants_in_use: set[Constant],
        *,
        may_block: bool,
    ) -> bool:
        """Make room for `constants` and for the new ones among `wanted`, and add those.

        False if running work leaves no room, or if it would take a wait that is not allowed.
        """
        new = [allocation for allocation in wanted if not allocation.is_reusable]
        if not may_block and (
            sum(a.size for a in new if a.kind is Kind.HOST) > INLINE_BYTES
            or any(a.kind in (Kind.PINNED, _WORKSPACE) for a in new)
        ):
            return False
        needed = set(wanted)
        held = [a for a in self._all() if a not in needed]
        spare = sorted((a for a in held if a.lease.is_over), key=lambda a: a.lease.began)
        busy = [a for a in held if not a.lease.is_over]
        pinned_down = constants_in_use.union(constants)
        spare_constants = [c for c in self._constants.counted() if c not in pinned_down]

        live, staged = self._sizes([*busy, *wanted])
        live += sum(constant.size for constant in pinned_down)
        if live > self.limit or (staged > MOST_STAGING_BYTES and self._sizes(busy)[1]):
            return False
        room = self.limit - live - sum(constant.size for constant in spare_constants)
        idle_room = min(room, max(self._device_memory // _IDLE_SHARE, 2 * live))
        dropped = self._beyond(spare, idle_room, MOST_STAGING_BYTES - staged)
        freed = sum(a.size for a in dropped if a.is_idle())
        if not may_block and (room < 0 or freed > INLINE_BYTES):
            return False
        self._drop(dropped.__contains__)
        while room < 0:
            self._constants.evict(constant := spare_constants.pop(0))
            room += constant.size
        for constant in constants:
            constant.is_counted = True
        for allocation in new:
            allocation.lease = lease
            self._by_need.setdefault((allocation.kind, allocation.size), []).append(allocation)
        return True

    def trim(self, before: float) -> bool:
        """Free what no run has leased since `before`. False if nothing is left."""
        self._drop(lambda a: a.lease.is_over and (a.lease.began < before or not a.is_reusable))
        return bool(self._by_need)

    def counts(self, constants_in_use: set[Constant]) -> tuple[int, int, int]:
        """The live bytes, the pooled bytes, and the host's bytes for a discrete device."""
        allocations = self._all()
        live, live_staging = self._sizes([a for a in allocations if not a.lease.is_over])
        idle, idle_staging = self._sizes([a for a in allocations if a.is_idle()])
        for constant in self._constants.counted():
            if constant in constants_in_use:
                live += constant.size
            else:
                idle += constant.size
        return live, idle, live_staging + idle_staging

    def _all(self) -> list[Allocation]:
        return [allocation for sized in list(self._by_need.values()) for allocation in sized.copy()]

    def _sizes(self, allocations: Sequence[Allocation]) -> tuple[int, int]:
        """The bytes that count towards the limit, and those that only stage copies."""
        staged = sum(a.size for a in allocations if a.kind in self._staging_kinds)
        return sum(a.size for a in allocations) - staged, staged

    def _beyond(self, spare: list[Allocation], room: int, staging_room: int) -> set[Allocation]:
        """Those that must go for the rest to fit, the longest unused first.

        A loan takes room too, since it may come back at any moment.
        """
        rooms, kept, dropped = [room, staging_room], dict.fromkeys(self._by_need, 0), set()
        for allocation in reversed(spare):
            need, side = (allocation.kind, allocation.size), allocation.kind in self._staging_kinds
            is_welcome = kept[need] < _MOST_OF_ONE_SIZE or allocation.is_idle()
            if allocation.is_reusable and is_welcome and allocation.size <= rooms[side]:
                rooms[side] -= allocation.size
                kept[need] += 1
            else:
                dropped.add(allocation)
        return dropped

    def _drop(self, is_unwanted: Callable[[Allocation], bool]) -> None:
        for need, allocations in list(self._by_need.items()):
            if kept := [allocation for allocation in allocations if not is_unwanted(allocation)]:
                self._by_need[need] = kept
            else:
                del self._by_need[need]
