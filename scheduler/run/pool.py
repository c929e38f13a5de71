"""The memory budget: a pool of blocks, and the line of runs that wait for them."""

import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from graphconv.errors import DeviceError
from graphconv.scheduler.interrupts import uninterrupted
from graphconv.scheduler.run.allocations import Block, Kind, Need

ALWAYS_ADMITTED = 6
"""Runs in flight that keep every stage busy: two host copies, upload, compute and download."""
MOST_ADMITTED = 64
CROWDED_BYTES = 256 << 20
"""Past the first few, runs are admitted only below this: more would gain nothing."""
POOL_FLOOR_BYTES = 1 << 30
"""The pool keeps this much, or twice the most that was ever live."""


@dataclass(eq=False, slots=True)
class Claim:
    """All that one run needs. It is granted whole, so no run holds memory while it waits."""

    needs: Sequence[Need]
    size: int
    """The sum of the needs."""
    constants: Block | None
    on_grant: Callable[[], None] | None = None
    blocks: list[Block] = field(default_factory=list)


class Pool:
    """Keeps `live_bytes + pooled_bytes` within `limit`, and grants claims in order of arrival."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._lock = threading.Lock()
        self._live_bytes = self._pooled_bytes = self._peak_bytes = 0
        self._granted = 0
        self._line: OrderedDict[Claim, None] = OrderedDict()
        self._by_age: OrderedDict[Block, None] = OrderedDict()
        self._by_need: dict[Need, dict[Block, None]] = {}
        self._returned: deque[Block] = deque()
        self._closed = False
        self._drained: list[Future[None]] = []

    def counts(self) -> tuple[int, int, int, int]:
        """Live bytes, pooled bytes, granted claims and waiting claims."""
        with self._lock:
            self._absorb_returns()
            return self._live_bytes, self._pooled_bytes, self._granted, len(self._line)

    def request(self, claim: Claim, on_grant: Callable[[], None] | None = None) -> bool:
        """Grant `claim` now and return True. Otherwise it joins the line, if it has `on_grant`."""
        total = claim.size + (claim.constants.size if claim.constants else 0)
        if total > self.limit:
            raise DeviceError(
                f"this call needs {total:,} bytes for its workspace, operands and result, but "
                f"memory_limit is {self.limit:,}: raise memory_limit, lower workspace_limit, "
                "or pass a smaller batch"
            )
        with self._lock:
            self._absorb_returns()
            if not self._line and self._admit(claim):
                return True
            if on_grant is not None:
                claim.on_grant = on_grant
                self._line[claim] = None
            return False

    def withdraw(self, claim: Claim) -> bool:
        """Leave the line. False if `claim` is not in it."""
        with self._lock:
            if claim not in self._line:
                return False
            del self._line[claim]
            claim.on_grant = None
            calls = self._advance()
        _call_all(calls)
        return True

    def release(self, claim: Claim, reusable: Iterable[Block]) -> None:
        """End a granted claim. Its blocks that are not `reusable` are no longer counted."""
        with self._lock:
            self._granted -= 1
            self._live_bytes -= claim.size
            for block in reusable:
                self._keep(block)
            claim.blocks = []
            if (constants := claim.constants) is not None:
                constants.users -= 1
                if not constants.users:
                    self._live_bytes -= constants.size
                    self._keep(constants)
            self._absorb_returns()
            calls = self._advance()
        _call_all(calls)

    def give_back(self, block: Block) -> None:
        """Take a result's block, or a dead executable's constants. Safe in a finalizer."""
        self._returned.append(block)
        uninterrupted(self._absorb_if_free)

    def _absorb_if_free(self) -> None:
        # A finalizer can run on a thread that already holds the lock.
        if self._lock.acquire(blocking=False):
            try:
                self._absorb_returns()
            finally:
                self._lock.release()

    def clear(self) -> None:
        """Free what is pooled."""
        with self._lock:
            self._trim(0)

    def close(self) -> Future[None]:
        """Pool nothing more. The future is done once no claim is granted or waiting."""
        drained: Future[None] = Future()
        with self._lock:
            self._closed = True
            self._drained.append(drained)
            calls = self._advance()
        _call_all(calls)
        return drained

    def _admit(self, claim: Claim) -> bool:
        constants = claim.constants
        size = claim.size
        if constants is not None and not constants.users:
            size += constants.size
        live = self._live_bytes + size
        crowded = self._granted >= (ALWAYS_ADMITTED if live > CROWDED_BYTES else MOST_ADMITTED)
        if live > self.limit or crowded:
            return False
        self._granted += 1
        self._live_bytes = live
        self._peak_bytes = max(self._peak_bytes, live)
        claim.blocks = [self._take(need) for need in claim.needs]
        if constants is not None:
            constants.users += 1
            if constants in self._by_age:
                self._unpool(constants)
        if live + self._pooled_bytes > self.limit:
            self._trim(self._room())
        return True

    def _advance(self) -> list[Callable[[], None]]:
        """Grant what now fits. Returns what to call once the lock is released."""
        calls: list[Callable[[], None]] = []
        while self._line and self._admit(claim := next(iter(self._line))):
            del self._line[claim]
            assert claim.on_grant is not None
            calls.append(claim.on_grant)
            claim.on_grant = None
        self._trim(self._room())
        if self._drained and not self._granted:
            drained, self._drained = self._drained, []
            calls.append(lambda: _set_all(drained))
        return calls

    def _room(self) -> int:
        if self._closed:
            return 0
        return min(self.limit - self._live_bytes, max(POOL_FLOOR_BYTES, 2 * self._peak_bytes))

    def _take(self, need: Need) -> Block:
        for block in reversed(self._by_need.get(need, {})):  # the latest is warm in the cache
            if block.is_idle():
                self._unpool(block)
                return block
        return Block(*need)

    def _keep(self, block: Block) -> None:
        if block.allocated:
            self._by_age[block] = None
            self._by_need.setdefault((block.kind, block.size), {})[block] = None
            self._pooled_bytes += block.size

    def _unpool(self, block: Block) -> None:
        need = (block.kind, block.size)
        del self._by_age[block]
        del self._by_need[need][block]
        if not self._by_need[need]:
            del self._by_need[need]
        self._pooled_bytes -= block.size

    def _absorb_returns(self) -> None:
        while self._returned:
            block = self._returned.popleft()
            if block.kind is not Kind.CONSTANTS:
                self._keep(block)
            elif block in self._by_age:
                self._unpool(block)
            self._trim(self._room())

    def _trim(self, room: int) -> None:
        while self._pooled_bytes > room:
            oldest = next(iter(self._by_age))
            self._unpool(oldest)
            # Constants outlive the pool's reference, and are uploaded again when next needed.
            oldest.forget_bindings()
            oldest.allocated = False


def _call_all(calls: list[Callable[[], None]]) -> None:
    for call in calls:
        call()


def _set_all(futures: list[Future[None]]) -> None:
    for future in futures:
        future.set_result(None)
