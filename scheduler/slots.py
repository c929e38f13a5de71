"""Shares whole buffers among temporaries, for drivers whose sub-buffers are not views."""

from bisect import bisect
from dataclasses import dataclass
from operator import le
from typing import NamedTuple, TypeAlias

from graphconv.scheduler.plan.schedule import Schedule

Progress: TypeAlias = tuple[int, ...]
"""For each queue, the index of a step on it, or -1."""


class _Life(NamedTuple):
    first_step: int
    after: Progress
    """What has ended before any user of the temporary starts."""
    until: Progress
    """Its last users."""
    name: str

    def precedes(self, other: "_Life") -> bool:
        return all(map(le, self.until, other.after))


@dataclass
class Slot:
    size: int
    lives: list[_Life]
    """Each precedes the next."""

    @property
    def names(self) -> list[str]:
        return [life.name for life in self.lives]

    def admit(self, life: _Life) -> bool:
        at = bisect(self.lives, life)
        fits = (at == 0 or self.lives[at - 1].precedes(life)) and (
            at == len(self.lives) or life.precedes(self.lives[at])
        )
        if fits:
            self.lives.insert(at, life)
        return fits


def slots_of(schedule: Schedule) -> list[Slot]:
    """Temporaries share a slot if the queues and their waits keep their uses apart."""
    slots: list[Slot] = []
    for life in sorted(_lives(schedule), key=lambda life: -schedule.buffers[life.name].size):
        if not any(slot.admit(life) for slot in slots):
            slots.append(Slot(max(schedule.buffers[life.name].size, 1), [life]))
    return slots


def _lives(schedule: Schedule) -> list[_Life]:
    steps, queues = schedule.steps, range(schedule.queue_count)
    indices = {step.node.name: index for index, step in enumerate(steps)}
    ended = _ended_before(schedule)
    lives = []
    for name, buffer in schedule.buffers.items():
        users = sorted(indices[user] for user in buffer.users)
        last = {steps[index].queue: index for index in users}
        after = tuple(min(ended[index][queue] for index in users) for queue in queues)
        lives.append(_Life(users[0], after, tuple(last.get(queue, -1) for queue in queues), name))
    return lives


def _ended_before(schedule: Schedule) -> list[Progress]:
    """For each step, what is sure to have ended when it starts."""
    before: list[Progress] = []
    tails: dict[int, int] = {}
    for index, step in enumerate(schedule.steps):
        ended = [-1] * schedule.queue_count
        for earlier in (*step.waits, *([tails[step.queue]] if step.queue in tails else [])):
            queue = schedule.steps[earlier].queue
            ended = [*map(max, ended, before[earlier])]
            ended[queue] = max(ended[queue], earlier)
        before.append(tuple(ended))
        tails[step.queue] = index
    return before
