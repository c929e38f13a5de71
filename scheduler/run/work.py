"""What a run does between its uploads and its downloads."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import pyopencl as cl

from graphconv.scheduler.run.memory.allocations import Need
from graphconv.scheduler.run.memory.constants import Constant

if TYPE_CHECKING:
    from graphconv.scheduler.run.run import Run

BACKLOG_S = 0.05
_BACKLOG_BYTES = 1 << 30
_BACKLOG_LAUNCHES = 512
"""A driver makes the host wait once its queue holds about twice as many."""
_BACKLOG_RUNS = 64
_COPY_BYTES_PER_S = 20e9


def load_of(seconds: float, launches: int = 1) -> float:
    """The share of a queue's backlog that such work takes."""
    return max(seconds / BACKLOG_S, launches / _BACKLOG_LAUNCHES, 1 / _BACKLOG_RUNS)


def load_of_bytes(size: int) -> float:
    """What a new result or a staged operand adds to that."""
    return size / _BACKLOG_BYTES


class Work:
    description = "a copy"
    needs: Sequence[Need] = ()
    """These come first among a run's allocations."""
    constants: Collection[Constant] = ()
    uploaded_at = -1
    """The count of evictions at which the constants were last seen to be on the device."""
    estimate_s = 0.0
    load = load_of(0)
    is_slow_to_enqueue = False
    overlaps_copies = False
    """Whether `enqueue` itself sees to `run.uploads`, `run.late_uploads` and `run.writers`."""
    has_review = False
    has_exact_sizes = False
    """Whether allocations may not be larger than asked, so that an overrun leaves them."""

    def enqueue(self, run: "Run") -> None:
        """Enqueue on the run's queue, without waiting, and add the last command's event to it."""
        run.note("step", "start", cl.enqueue_marker(run.queue.handle))

    def review(self, run: "Run") -> None:
        """If `has_review`: on a thread that may block, after every command has succeeded."""


class CopyWork(Work):
    """Copies the operand "source" to the operand "target"."""

    def __init__(self, size: int) -> None:
        self._size = size
        self.estimate_s = size / _COPY_BYTES_PER_S
        self.load = load_of(self.estimate_s)

    def enqueue(self, run: "Run") -> None:
        if self._size:
            run.copy(run.buffers["target"], run.buffers["source"], self._size)
        else:
            super().enqueue(run)
