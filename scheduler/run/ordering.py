"""Orders a run against the caller's own commands, through its device arrays' queues and events."""

import pyopencl as cl

from graphconv.errors import DeviceError
from graphconv.scheduler.run.queues import Queue
from graphconv.scheduler.run.run import Run, status_of


def follow_callers(run: Run) -> None:
    """Choose the run's queue, and find what must come before it that is not on that queue."""
    queues = run.engine.queues
    handles = (run.home, *(array.queue for array in run.arrays))
    named = dict.fromkeys(queues[handle.int_ptr] for handle in handles if handle is not None)
    if (own := next(iter(named))).is_usable and not run.is_profiled:
        run.queue = own
    run.other_queues = [queue for queue in named if queue is not run.queue]
    implied: list[tuple[list[cl.Event], cl.Event]] = []
    dependencies = []
    try:
        for array in run.arrays:
            for event in array.events[:]:
                if not (status := status_of(event)):
                    implied.append((array.events, event))
                elif status < 0:
                    raise DeviceError(
                        f"a command in a device array's .events failed (status {status}), "
                        "so its content cannot be trusted: make the array again"
                    )
                else:
                    is_here, may_write = _origin(run, event, array.events)
                    if may_write:
                        run.written.add(id(array.events))  # its event will stand for that write
                    # Readers do not wait for each other, or one whose queue is held up would stop
                    # all that share its weights.
                    if is_here or id(array.events) in run.written:
                        implied.append((array.events, event))
                        dependencies += [] if is_here else [event]
        for other in run.other_queues:  # a caller's own kernel adds no event to an array
            dependencies.append(cl.enqueue_marker(other.handle))
            other.handle.flush()
    except cl.Error as error:
        raise DeviceError(f"following the queue of a device array failed: {error}") from error
    run.dependencies, run.implied = dependencies, implied


def _origin(run: Run, event: cl.Event, events: list[cl.Event]) -> tuple[bool, bool]:
    """Whether an unfinished event is on the run's queue, and whether it may write its array."""
    queue: Queue | None = run.queue
    if (earlier := run.queue.run_of(event)) is None:
        if (owner := event.command_queue) is None:
            return False, True
        owner.flush()  # or a wait on another queue may never end
        queue = run.engine.queues.get(owner.int_ptr)
        earlier = None if queue is None else queue.run_of(event)
    return queue is run.queue, earlier is None or id(events) in earlier.written
