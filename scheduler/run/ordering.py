"""Orders a run against the caller's own commands, through its device arrays' queues and events."""

import pyopencl as cl

from graphconv.errors import DeviceError
from graphconv.scheduler.run.queues import Queue
from graphconv.scheduler.run.run import Run, status_of


def follow_callers(run: Run) -> None:
    """Choose the run's queue, and find what must come before it that is not on that queue."""
    queues, ends = run.engine.queues, run.engine.monitor.ends
    handles = (run.home, *(array.queue for array in run.arrays))
    named = dict.fromkeys(queues[handle.int_ptr] for handle in handles if handle is not None)
    if (own := next(iter(named))).is_usable and not run.is_profiled:
        run.queue = own
    elif run.streams:  # it may be held up, so it cannot go on a queue that others share
        run.queue = queues.stand_in(own, run.is_profiled)
    run.other_queues = [queue for queue in named if queue is not run.queue]
    dependencies = []
    try:
        for array in run.arrays:
            key = id(array.events)
            for event in array.events[:]:
                if (earlier := ends.get(id(event))) is None:
                    if _is_pending_elsewhere(event, run.queue):
                        dependencies.append(event)
                # Readers do not wait for each other, or one whose queue is held up would stop all
                # that share its weights.
                elif earlier.queue is not run.queue and (
                    key in earlier.written or key in run.written
                ):
                    dependencies.append(event)
        run.dependencies = dependencies + [_marker(queue) for queue in run.other_queues]
    except cl.Error as error:
        raise _failure(error) from error


def leave_callers_queue(run: Run) -> None:
    """For a run that starts later: it must follow what is on that queue now, and nothing more."""
    private = run.engine.queues.private
    if run.queue is not private and not run.is_profiled:
        try:
            run.dependencies, run.queue = [*run.dependencies, _marker(run.queue)], private
        except cl.Error as error:
            raise _failure(error) from error


def _is_pending_elsewhere(event: cl.Event, queue: Queue) -> bool:
    if (status := status_of(event)) < 0:
        raise DeviceError(
            f"a command in a device array's .events failed (status {status}), "
            "so its content cannot be trusted: make the array again"
        )
    if not status or (owner := event.command_queue) is None:
        return bool(status)
    owner.flush()  # or a wait on another queue may never end
    return owner != queue.handle


def _marker(queue: Queue) -> cl.Event:
    """A caller's own kernel adds no event to an array, so only a marker can follow it."""
    marker = cl.enqueue_marker(queue.handle)
    queue.handle.flush()
    return marker


def _failure(error: cl.Error) -> DeviceError:
    return DeviceError(f"following the queue of a device array failed: {error}")
