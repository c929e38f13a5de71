"""Finds what a run must wait for before it touches the caller's device arrays."""

from collections.abc import Hashable, Sequence
from contextlib import suppress

import pyopencl as cl
from pyopencl.array import Array

from graphconv.errors import DeviceError


def follow_callers(arrays: Sequence[Array]) -> tuple[list[cl.Event], Hashable]:
    """The events to wait for, and a key that runs share if they wait for the same things.

    A caller's own kernel adds no event to an array, so a marker follows each array's queue.
    """
    try:
        events = [event for array in arrays for event in _unfinished(array.events)]
        for event in events:
            if (owner := event.command_queue) is not None:
                owner.flush()
        has_events = bool(events)
        queues = {array.queue.int_ptr: array.queue for array in arrays if array.queue is not None}
        for queue in queues.values():
            events.append(cl.enqueue_marker(queue))
            queue.flush()
    except cl.Error as error:
        raise DeviceError(f"following the queue of a device array failed: {error}") from error
    return events, (has_events, *queues)


def _unfinished(events: list[cl.Event]) -> list[cl.Event]:
    """Drops the others from `events`, or a weight's list would grow with every call."""
    unfinished = []
    for event in list(events):
        status = event.command_execution_status
        if status < 0:
            raise DeviceError(
                f"a command in a device array's .events failed (status {status}), "
                "so its content cannot be trusted: make the array again"
            )
        if status > 0:
            unfinished.append(event)
        else:
            with suppress(ValueError):  # another thread was first
                events.remove(event)
    return unfinished
