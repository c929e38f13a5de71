"""The warm path: a call on dense device arrays of one queue, whose memory is in the pool.

It does what the dispatcher would, with everything that a plan fixes worked out beforehand, and all
that can wait left until the kernels are under way. Any other call it turns down, untouched.
"""

from collections.abc import Awaitable, Callable, Sequence
from operator import attrgetter
from time import perf_counter
from typing import Any

import pyopencl as cl

from graphconv.errors import DeviceError
from graphconv.scheduler.device.native import is_held_here
from graphconv.scheduler.run import streams
from graphconv.scheduler.run.admission import RISK, SHORT_S
from graphconv.scheduler.run.binding import Binding
from graphconv.scheduler.run.engine import Engine
from graphconv.scheduler.run.memory.allocations import Lease
from graphconv.scheduler.run.memory.results import Operand
from graphconv.scheduler.run.run import STATUS, Run
from graphconv.scheduler.threads.waiting import checkpoint, until_done

_STREAM_TURN_S = 1e-3
"""A stream lets other tasks run this often. No kernel hides the cost of its turns."""

_is_open = attrgetter("is_open")


class Replay:
    def __init__(
        self, engine: Engine, binding: Binding, operands: Sequence[Operand], fills_outs: bool
    ) -> None:
        """With `fills_outs`, calls bring an array for every output. Otherwise they bring none."""
        self._engine, self._monitor, self._binding = engine, engine.monitor, binding
        self._spare: Run | None = None
        """Made for the next call while the last one's kernels ran."""
        self._given = [(n, o) for n, o in enumerate(operands) if fills_outs or not o.is_output]
        self._new = operands[len(self._given) :]
        needs = [*binding.needs, *(operand.need for operand in self._new)]
        self._needs = [(kind, engine.pool.size_class(size)) for kind, size in needs]
        self._places = [(n, operand) for n, operand in enumerate(self._new, len(binding.needs))]
        self._load = binding.load + sum(operand.load for operand in self._new)
        self._size = sum(size for _, size in needs)
        self._is_large = binding.estimate_s > SHORT_S or 2 * RISK * self._size > engine.pool.limit
        self.is_possible = bool(
            operands
            and not (operands[0].is_output or binding.is_slow_to_enqueue or engine.driver.simulated)
            and all(operand.nbytes for operand in self._new)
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
        run = run or self._new_run()
        try:
            if not (monitor.is_held_long or is_held_here(monitor.lock)):
                with monitor.lock:
                    self._start(run, arrays)
            if not run.has_begun:
                pass
            elif run.streams and run.failure is None:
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
        if not run.has_begun:
            return await otherwise(arrays, sole_result)
        results, run.results = run.results, {}
        return results if sole_result is None else results[sole_result]

    def _new_run(self) -> Run:
        run = Run(self._engine, self._binding)
        run.load, run.size, run.lease = self._load, self._size, Lease()
        run.new_arrays = self._places
        return run

    def _start(self, run: Run, arrays: list[Any]) -> None:
        """Under the lock. The run `has_begun` unless it is turned down."""
        engine, monitor, binding, home = self._engine, self._monitor, self._binding, arrays[0].queue
        if home is None or monitor.is_needed or monitor.fault:
            return
        queue = run.queue = engine.queues[home.int_ptr]
        if not queue.is_usable or (binding.constants and not engine.constants.holds(binding)):
            return
        run.arrays, run.home = arrays, home
        for index, operand in self._given:
            array = arrays[index]
            buffer = run.buffers[operand.name] = operand.buffer_of(array)
            if buffer is None or array.queue is not home:
                return
            if operand.is_output:
                run.written.add(id(array.events))
            for event in array.events:
                earlier = monitor.ends.get(id(event))
                if event.get_info(STATUS) if earlier is None else earlier.queue is not queue:
                    return
        if blocks := streams.entered.get():
            run.streams = tuple(filter(_is_open, blocks))
        # A lone call leaves this until its kernels run. In a stream, the last result may be free.
        sweeps_first = len(queue.runs) > 1 or self._is_large or run.streams
        if sweeps_first:
            monitor.sweep(queue)
        if (len(queue.runs) > 1 or self._is_large) and (
            engine.admission.is_full(run) or not engine.admission.may_risk(run)
        ):
            return
        allocations = engine.pool.reuse(self._needs, queue)
        if allocations is None:
            return
        monitor.enter(run, allocations)
        for stream in run.streams:
            stream.runs[run] = None
        try:
            run.enqueue()
        except (cl.Error, DeviceError) as error:
            engine.dispatcher.give_up(run, error)
        if not sweeps_first and queue.runs and queue.runs[0] is not run:
            monitor.sweep(queue)
        if queue.runs:
            queue.account_for(run)
        run.may_stay = bool(run.results) and len(run.commands) == 1 and not run.streams
        self._spare = self._new_run()
