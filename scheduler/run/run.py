"""One run, from its claim on memory to its results.

Once submitted, a run needs nothing from the event loop. The runtime's threads carry it through and
hold its memory until the device is done. A cancelled caller therefore releases nothing early.
"""

import threading
import time
from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import pyopencl as cl
from pyopencl.array import Array

from graphconv.errors import DeviceError
from graphconv.scheduler.dependencies import follow_callers
from graphconv.scheduler.device.process import keep_for_ever
from graphconv.scheduler.interrupts import uninterrupted
from graphconv.scheduler.run.allocations import Kind, rounded_up
from graphconv.scheduler.run.engine import Engine
from graphconv.scheduler.run.pool import Claim
from graphconv.scheduler.run.transfers import AnyArray, Port
from graphconv.scheduler.run.work import Work
from graphconv.scheduler.stream import Stream, Timing
from graphconv.scheduler.threads.waiting import block_until_done, wait, wait_uninterrupted
from graphconv.scheduler.threads.workers import is_exiting

INLINE_BYTES = 256 << 10
"""A run that allocates and copies no more than this starts on the caller's thread."""
POLL_S = 200e-6
"""The caller's thread polls this long for a short run: waking a thread and a loop costs more."""


class Outcome(NamedTuple):
    results: list[AnyArray]
    """One for each output port."""
    timings: list[Timing]
    """Empty unless the run was profiled."""


_NO_OUTCOME = Outcome([], [])


class Run:
    def __init__(
        self,
        engine: Engine,
        work: Work,
        inputs: Sequence[Port],
        outputs: Sequence[Port],
        *,
        profiled: bool,
    ) -> None:
        self._engine = engine
        self._work = work
        self._ports = [*inputs, *outputs]
        self._outputs = outputs
        self._profiled = profiled
        self._arrays = [port.array for port in self._ports if isinstance(port.array, Array)]
        self._claim = self._make_claim()
        self._foreign: Sequence[cl.Event] = ()
        self._lane_key: Hashable = None
        self._stream: Stream | None = None
        self._error: BaseException | None = None
        self._outcome = _NO_OUTCOME
        self._future: Future[Outcome] | None = None
        """None for a run that succeeds on the caller's thread, where a future only costs time."""
        self._lock = threading.Lock()
        """Orders cancellation against the steps that touch the caller's arrays."""
        self._cancelled = False
        self._must_wait = False
        """Whether a use of the caller's host memory must end before a cancelled call raises."""

    async def result(self) -> Outcome:
        # No call may come before `discard`: a signal handler could raise there.
        listeners, key = self._engine.listeners, id(self)
        try:
            listeners.add(key)
            uninterrupted(self._submit)
            if self._future is None:
                return self._outcome
            return await wait(self._future, in_turn=len(listeners) > 1)
        except BaseException as error:
            if self._future is not None and uninterrupted(self._cancel):
                if isinstance(error, GeneratorExit):
                    block_until_done(self._future)
                else:
                    await wait_uninterrupted(self._future)
            raise
        finally:
            listeners.discard(key)

    def _make_claim(self) -> Claim:
        work, engine = self._work, self._engine
        needs = (*[need for port in self._ports for need in port.needs], *work.needs)
        if not work.exact_sizes:
            claim = Claim(*rounded_up(needs, engine.info.max_allocation_bytes), work.constants)
            if claim.size + (work.constants.size if work.constants else 0) <= engine.pool.limit:
                return claim
        return Claim(needs, sum(size for _, size in needs), work.constants)

    def _submit(self) -> None:
        pool = self._engine.pool
        if self._arrays:
            self._foreign, self._lane_key = follow_callers(self._arrays)
        granted = pool.request(self._claim)
        if granted and self._is_light():
            self._start(inline=True)
            return
        self._future = Future()
        if granted or pool.request(self._claim, self._hand_over):
            self._hand_over()

    def _hand_over(self) -> None:
        self._engine.stager.post(self._start)

    def _is_light(self) -> bool:
        engine, claim = self._engine, self._claim
        if engine.stager.pending or engine.driver.simulated or self._work.is_slow_to_enqueue:
            return False
        if claim.constants is not None and not claim.constants.allocated:
            return False
        size = sum(port.host_bytes for port in self._ports)
        for block in claim.blocks:
            if not block.allocated:
                size += INLINE_BYTES + 1 if block.kind is Kind.PINNED else block.size
        return size <= INLINE_BYTES

    def _cancel(self) -> bool:
        """Stop what has not begun. True if the caller must wait for the run to end."""
        if self._future is None or self._future.done():
            return False
        self._engine.pool.withdraw(self._claim)
        with self._lock:
            self._cancelled = True
            return self._must_wait

    def _start(self, inline: bool = False) -> None:
        ended = False
        try:
            if is_exiting():
                raise DeviceError("the process is exiting")
            self._engine.check_health()
            with self._lock:
                self._must_wait = not self._cancelled and any(p.revocable for p in self._ports)
            if not self._cancelled:
                self._prepare()
            with self._lock:
                if self._must_wait:
                    self._must_wait = any(p.revocable and p.is_read_in_place for p in self._ports)
                last = None if self._cancelled else self._enqueue()
            ended = inline and last is not None and self._poll(last)
        except BaseException as error:
            self._fail(error)
        if self._stream is None or ended:
            self._finish()
        else:
            self._future = self._future or Future()
            self._stream.lane.waiter.post(self._finish)

    def _prepare(self) -> None:
        engine, blocks = self._engine, self._claim.blocks
        for block in blocks:
            if not block.allocated:
                engine.allocator.allocate(block)
        taken = 0
        for port in self._ports:
            port.prepare(engine, blocks[taken : taken + len(port.needs)])
            taken += len(port.needs)
        buffers = {port.tensor.name: port.buffer for port in self._ports}
        self._work.prepare(engine, blocks[taken:], buffers)

    def _enqueue(self) -> cl.Event:
        engine = self._engine
        lanes = engine.lanes
        lane = lanes.enter_alone() if self._work.holds_its_queue else lanes.enter(self._lane_key)
        stream = self._stream = Stream(lane, self._profiled, self._foreign)
        try:
            for port in self._ports:
                port.before(engine, stream)
            self._work.enqueue(engine, stream)
            for port in self._outputs:
                port.after(engine, stream)
            # Before the downloads, or runs that share weights could not overlap them.
            if self._arrays:
                used = stream.seal()
                for array in self._arrays:
                    array.events.append(used)  # `add_event` would block on the older ones
            for port in self._outputs:
                port.download(engine, stream)
            return stream.seal()
        except BaseException:
            events = stream.cut_short()
            for array in self._arrays:
                array.events.extend(events)
            raise

    def _poll(self, event: cl.Event) -> bool:
        if self._work.estimate_s > POLL_S or len(self._engine.listeners) > 1:
            return False
        deadline = time.perf_counter() + POLL_S
        while event.command_execution_status > 0:
            if time.perf_counter() > deadline:
                return False
        return True

    def _finish(self) -> None:
        settled = self._stream is None
        try:
            if self._stream is not None:
                settled = self._settle(self._stream)
                if self._error is None:
                    self._outcome = self._deliver(self._stream)
        except BaseException as error:
            self._fail(error)
        self._release(settled)
        if self._error is not None:
            self._future = self._future or Future()
            self._future.set_exception(self._error)
        elif self._future is not None:
            self._future.set_result(self._outcome)

    def _settle(self, stream: Stream) -> bool:
        """Wait for the device. False if it may still use the memory, or has spoilt it."""
        engine, failure = self._engine, None
        try:
            stream.wait_for_callers(lambda: engine.fault)
        except DeviceError as error:
            # Some drivers never end a command that waits for a failed one, so do not wait.
            stream.lane.is_stuck = True
            keep_for_ever((stream, self._ports, self._claim.blocks, self._work))
            failure = str(error)
        else:
            try:
                self._work.attend(engine, stream)
            except cl.Error as error:
                failure = str(error)
            failure = stream.settle() or failure
        if failure is not None:
            engine.fault = engine.fault or f"Earlier, {failure}"
            self._fail(DeviceError(f"{failure}. The runtime must be reopened."))
        return failure is None

    def _deliver(self, stream: Stream) -> Outcome:
        self._engine.check_health()
        if not self._cancelled:
            self._work.review(self._engine, stream)
        with self._lock:
            if self._cancelled:
                return _NO_OUTCOME
            self._must_wait = True
        results = [port.deliver(self._engine) for port in self._outputs]
        return Outcome(results, stream.timings() if self._profiled else [])

    def _release(self, settled: bool) -> None:
        engine, stream = self._engine, self._stream
        lent = [port.lent for port in self._outputs]
        reusable = [block for block in self._claim.blocks if settled and block not in lent]
        if stream is not None:
            engine.lanes.leave(stream.lane)
        self._ports, self._outputs, self._arrays, self._stream = [], [], [], None
        self._work.buffers = {}
        engine.pool.release(self._claim, reusable)

    def _fail(self, error: BaseException) -> None:
        if isinstance(error, cl.Error | MemoryError):
            cause, error = error, DeviceError(f"{self._activity()} failed: {error}")
            error.__cause__ = cause
            self._engine.pool.clear()  # the cause may be a lack of memory
        self._error = self._error or error

    def _activity(self) -> str:
        if self._stream is not None:
            return "{} {!r}".format(*self._stream.doing)
        return f"allocating {self._claim.size:,} bytes for {self._work.description}"
