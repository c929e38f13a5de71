"""Turns a workspace's layout into whole buffers, for drivers whose sub-buffers are not views."""

from collections.abc import Mapping
from dataclasses import dataclass

from graphconv.scheduler.schedule import Buffer


@dataclass
class Slot:
    """A buffer for temporaries that the layout gives the common bytes from `start` to `end`."""

    size: int
    start: int
    end: int
    names: list[str]


def slots_of(buffers: Mapping[str, Buffer]) -> list[Slot]:
    """Temporaries that share a byte are never in use together, so they can share a buffer."""
    slots: list[Slot] = []
    for name, place in sorted(buffers.items(), key=lambda item: -item[1].size):
        start, end = place.offset, place.offset + place.size
        slot = next((s for s in slots if max(s.start, start) < min(s.end, end)), None)
        if slot is None:
            slots.append(Slot(max(place.size, 1), start, end, [name]))
        else:
            slot.start, slot.end = max(slot.start, start), min(slot.end, end)
            slot.names.append(name)
    return slots
