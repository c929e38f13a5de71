"""Times a plan's kernels back to back on the device, apart from the host's cost of a launch."""

import math
import sys
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import pyopencl as cl

from graphconv.scheduler.run.binding import Binding
from graphconv.scheduler.run.executable import Executable
from graphconv.scheduler.run.memory.allocations import Kind
from graphconv.scheduler.run.run import Run, status_of
from graphconv.scheduler.run.work import Work

_MOST_QUEUED_LAUNCHES = 500
"""A driver's queue of commands that have not started may be finite."""
_STEPS_PER_LAUNCH = 3000
_LEAST_STEPS = 150_000
"""A step of the delay kernel takes about 5 ns on a GPU."""
_LONGER_DELAYS = (1, 4, 16)
_LONGEST_BLINK_S = 100e-6


class TimedWork(Work):
    """Repeats a graph on a queue of its own, on a thread that may block.

    On a GPU a profiling queue slows the launches. So there the host's clock is used, and a `delay`
    kernel, whose last argument is its count of steps, holds the queue until all is enqueued.
    """

    has_review = True
    elapsed_ms = 0.0
    """For one repeat."""

    def __init__(self, executable: Executable, repeats: int, delay: Executable | None) -> None:
        self._executable, self._repeats, self._delay = executable, repeats, delay
        self.description = executable.description
        self.constants = set(executable.constants.values())
        size = executable.schedule.workspace_bytes
        self.needs = [(Kind.DEVICE, size)] * bool(size)

    def review(self, run: Run) -> None:
        executable, binding = self._executable, Binding(self._executable)
        buffers = executable.constant_buffers()
        if self.needs:
            views = run.engine.allocator.views(run.allocations[0].buffer)
            for name in executable.schedule.buffers:
                buffers[name] = views.region(*executable.schedule.region(name))
        binding.bind(buffers | run.buffers)
        at_once = max(_MOST_QUEUED_LAUNCHES // max(len(binding.launches), 1), 1)
        for done in range(0, self._repeats * bool(binding.launches), at_once):
            if not run.is_cancelled:
                count = min(at_once, self._repeats - done)
                self.elapsed_ms += self._time_ms(run, binding, count) / self._repeats

    def _time_ms(self, run: Run, binding: Binding, count: int) -> float:
        if self._delay is not None:
            for factor in _LONGER_DELAYS:
                steps = factor * (_LEAST_STEPS + _STEPS_PER_LAUNCH * count * len(binding.launches))
                if (elapsed_ms := self._by_host(run, binding, count, steps)) is not None:
                    return elapsed_ms
        # The host keeps up with a CPU. On a GPU it read its clock too late every time.
        queue = _new_queue(run, cl.command_queue_properties.PROFILING_ENABLE)
        launches = [launch._replace(eventless=None) for launch in binding.launches] * count
        events = _launch(binding, launches, queue)
        queue.finish()
        return 1e-6 * run.engine.driver.nanoseconds(
            events[-1].profile.end - events[0].profile.start
        )

    def _by_host(self, run: Run, binding: Binding, count: int, steps: int) -> float | None:
        assert self._delay is not None
        delay, queue = Binding(self._delay), _new_queue(run, 0)
        delay.launches[0].kernel.set_arg(2, steps.to_bytes(4, sys.byteorder))
        once = list(map(binding.without_event, binding.launches))
        try:
            (start,) = _launch(delay, delay.launches, queue)
            end = _launch(binding, [*once * (count - 1), *binding.launches], queue)[-1]
            queue.flush()
            # A thread that slept in a wait could wake late, and so report too short a time.
            earliest, latest = _watch(start)
            is_ahead = latest - earliest < _LONGEST_BLINK_S
            return 1e3 * (_watch(end)[1] - earliest) if is_ahead else None
        finally:
            queue.finish()


def _new_queue(run: Run, properties: Any) -> cl.CommandQueue:
    return cl.CommandQueue(run.engine.context, run.engine.device, properties)


def _launch(binding: Binding, launches: Sequence[Any], queue: cl.CommandQueue) -> list[cl.Event]:
    commands: list[Any] = []
    try:
        binding.launch(launches, queue, commands)
    except BaseException:
        queue.finish()  # the run's memory is about to be used again
        raise
    return [event for _, event in commands]


def _watch(event: cl.Event) -> tuple[float, float]:
    """Poll until `event` ends. Returns a time before that and one after."""
    before = -math.inf
    while True:
        now = perf_counter()
        if status_of(event) <= 0:
            return before, perf_counter()
        before = now
