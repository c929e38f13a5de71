"""The warm path: a call on dense device arrays of one queue, whose memory is in the pool.

It does what the dispatcher would, with everything that a plan fixes worked out beforehand, and all
that can wait left until the kernels are under way. Any other call it turns down, untouched.

Each launch evicts Python from the processor's caches, so every step here costs several times what
it does in a loop of its own. In a stream, their sum is the pace of the calls.
"""

from collections.abc import Awaitable, Callable, Sequence
from time import perf_counter
from typing import Any

import pyopencl as cl
from pyopencl.array import Array

from graphconv.errors import DeviceError
from graphconv.scheduler.device.native import is_held_here
from graphconv.scheduler.run.admission import RISK, SHORT_S
from graphconv.scheduler.run.binding import Binding
from graphconv.scheduler.run.engine import Engine
from graphconv.scheduler.run.memory.allocations import Lease
from graphconv.scheduler.run.memory.results import Operand, hand_on, lend_to_device
from graphconv.scheduler.run.run import STATUS, Run
from graphconv.scheduler.run.streams import entered
from graphconv.scheduler.threads.waiting import checkpoint, until_done

_UNSWEPT_LOAD = 1 / 8
_STREAM_TURN_S = 2e-3
"""A stream lets other tasks run this often. No kernel hides the cost of its turns."""


class WarmRun(Run):
    """Has slots for what the warm path uses. An attribute with a default is slow to reach."""

    __slots__ = (
        *("allocations", "arrays", "backlog", "backlog_s", "commands", "due", "engine"),
        *("has_begun", "is_plain", "last", "lease", "load", "may_stay", "queue", "size"),
        *("streams", "work", "written"),
    )

    def __init__(self, engine: Engine, work: Binding, size: int) -> None:
        self.engine, self.work, self.queue = engine, work, engine.queues.private
        self.load, self.size, self.lease = work.load, size, Lease()
        self.is_done = self.has_begun = self.is_plain = self.may_stay = False
        self.backlog = self.backlog_s = self.due = 0.0
        self.error = self.last = None
        self.allocations = self.streams = ()
        self._callbacks, self.arrays, self.commands, self.written = [], [], [], set()


class Replay:
    def __init__(
        self, engine: Engine, binding: Binding, operands: Sequence[Operand], fills_outs: bool
    ) -> None:
        """With `fills_outs`, calls bring an array for every output. Otherwise they bring none."""
        self._engine, self._monitor, self._binding = engine, engine.monitor, binding
        self._spare: WarmRun | None = None
        """Made for the next call while the last one's kernels ran."""
        given = [operand for operand in operands if fills_outs or not operand.is_output]
        new = operands[len(given) :]
        self._given = [(n, o, binding.operands.get(o.name, ())) for n, o in enumerate(given)]
        self._new = [
            (n, o, binding.operands.get(o.name, ())) for n, o in enumerate(new, len(binding.needs))
        ]
        needs = [*binding.needs, *(operand.need for operand in new)]
        self._needs = [(kind, engine.pool.size_class(size)) for kind, size in needs]
        self._size = sum(size for _, size in needs)
        self._is_large = binding.estimate_s > SHORT_S or 2 * RISK * self._size > engine.pool.limit
        self.is_possible = bool(
            operands
            and not (operands[0].is_output or binding.is_slow_to_enqueue or engine.driver.simulated)
            and all(operand.nbytes for operand in new)
        )

    async def call(
        self,
        arrays: list[Any],
        sole_result: str | None,
        otherwise: Callable[[list[Any], str | None], Awaitable[Any]],
    ) -> Any:
        """As `Dispatcher.execute`. The first of `arrays` is on the device."""
        monitor = self._monitor
        run, self._spare = self._spare, None
        if run is None:
            run = WarmRun(self._engine, self._binding, self._size)
        results = None
        try:
            if not (monitor.is_held_long or is_held_here(monitor.lock)):
                with monitor.lock:
                    try:
                        if self._admit(run, arrays):
                            results = self._start(run, arrays[0].queue)
                    except BaseException:
                        monitor.close_off(run)
                        raise
            if results is None:
                if run.has_begun:
                    await monitor.wait_for(run)
            elif run.streams:
                if (now := perf_counter()) > run.streams[-1].next_turn:
                    await checkpoint()
                    run.streams[-1].next_turn = now + _STREAM_TURN_S
            elif run.backlog > run.load or not await monitor.poll(
                run, self._binding.estimate_s, may_keep_turn=True
            ):
                monitor.watch(run)
                await until_done(run)
            if run.error is not None:
                raise run.error
        except BaseException as error:
            run.is_cancelled = True
            await self._engine.dispatcher.abandon(run, error)
            raise
        if results is None:
            return await otherwise(arrays, sole_result)
        return results if sole_result is None else results[sole_result]

    def _admit(self, run: WarmRun, arrays: list[Any]) -> bool:
        """Under the lock: set the given operands, and lease the memory. False to turn it down."""
        engine, monitor, home = self._engine, self._monitor, arrays[0].queue
        if home is None or monitor.is_needed or monitor.fault:
            return False
        queue = run.queue = engine.queues[home.int_ptr]
        if not (queue.is_usable and engine.constants.holds(self._binding)):
            return False
        try:
            for index, operand, arguments in self._given:
                array = arrays[index]
                buffer = operand.buffer_of(array)
                if buffer is None or array.queue is not home:
                    return False
                events = array.events
                if operand.is_output:
                    run.written.add(id(events))
                for event in events:
                    if (earlier := monitor.ends.get(id(event))) is None:
                        if event.get_info(STATUS):
                            return False
                    elif earlier.queue is not queue:
                        return False
                    elif id(events) in earlier.written:
                        run.written.add(id(events))
                for set_arg, position in arguments:
                    set_arg(position, buffer)
        except cl.Error:
            return False  # the dispatcher explains it
        for stream in entered.get():
            if stream.is_open:
                run.streams += (stream,)
        if (allocations := engine.pool.reuse(self._needs, queue)) is None:
            monitor.sweep(queue)
            if (allocations := engine.pool.reuse(self._needs, queue)) is None:
                return False
        for index, operand, _ in self._new:
            if allocations[index].lease.is_over:  # or the backlog holds that memory already
                run.load += operand.load
        # A lone call sweeps once its kernels run, and a stream several runs at a time.
        is_crowded = len(runs := queue.runs) > 1 and (
            not run.streams or run.load + runs[-1].backlog - runs[0].backlog > _UNSWEPT_LOAD
        )
        if is_crowded or self._is_large:
            monitor.sweep(queue)
            if engine.admission.is_full(run) or not engine.admission.may_risk(run):
                return False
        run.arrays = arrays
        monitor.enter(run, allocations)
        for stream in run.streams:
            stream.runs[run] = None
        return True

    def _start(self, run: WarmRun, home: cl.CommandQueue) -> dict[str, Array] | None:
        """Under the lock: enqueue it, and make its results. None if that fails."""
        engine, queue, allocations = self._engine, run.queue, run.allocations
        run.has_begun = True
        try:
            for index, _, arguments in self._new:
                for set_arg, position in arguments:
                    set_arg(position, allocations[index].buffer)
            self._binding.enqueue_bound(run)
            queue.handle.flush()
        except (cl.Error, DeviceError) as error:
            engine.dispatcher.give_up(run, error)
            self._monitor.close_off(run)
            return None

        # The device is under way, so the rest costs a lone caller no time.
        last, results = run.commands[-1][1], {}
        for array in run.arrays:
            array.events[:] = (last,)  # each of the others has ended, or is on this queue
        for index, operand, _ in self._new:
            events = [last] if run.streams else []
            run.written.add(id(events))
            results[operand.name] = lend_to_device(
                operand, allocations[index], home, events, engine.array_type
            )
        run.last = last
        self._monitor.ends[id(last)] = run
        if run.streams:
            run.arrays = hand_on(run.lease, run.arrays)
        elif queue.runs[0] is not run:
            self._monitor.sweep(queue)
        if queue.runs:
            queue.account_for(run)
        if len(run.commands) == 1:
            run.is_plain, run.may_stay = True, bool(results) and not run.streams
        self._spare = WarmRun(engine, self._binding, self._size)
        return results
