"""Pinned arrays for bundles, which a discrete device reads and writes with no further copy."""

import itertools
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from graphconv.api.state import RuntimeState
from graphconv.scheduler.run.memory.host_copy import HostArray, LastingMemory
from graphconv.scheduler.run.transfers import Portion
from graphconv.torch.backend.packing import Bundle

_PORTION_BYTES = 16 << 20
_MOST_BYTES = 4 << 30
_MOST_BLOCKS = 256


@dataclass(eq=False)
class Block:
    memory: HostArray
    loan: "weakref.ref[LastingMemory] | None" = None
    _tensors: "weakref.WeakKeyDictionary[Bundle, list[Tensor]]" = field(
        default_factory=weakref.WeakKeyDictionary
    )

    @property
    def is_idle(self) -> bool:
        return self.loan is None or self.loan() is None

    def portions(self, bundle: Bundle, sources: Sequence[Tensor]) -> list[Portion]:
        """They copy `sources` here. Only a lone, large tensor has several."""
        targets, kind = self._views(bundle), bundle.members[0].kind
        if len(sources) > 1 or (count := len(self.memory) // _PORTION_BYTES) < 2:
            return [Portion(len(self.memory), partial(_copy, targets, sources))]
        axis = next(axis for axis in kind.order if kind.shape[axis] > 1)
        to, of = (each[0].detach().chunk(count, axis) for each in (targets, sources))
        ends = itertools.accumulate(chunk.nbytes for chunk in to)
        copies = (partial(_copy, [a], [b]) for a, b in zip(to, of, strict=True))
        return list(map(Portion, ends, copies))

    def _views(self, bundle: Bundle) -> list[Tensor]:
        """For writing. They are made once, and do not count as a loan."""
        if bundle not in self._tensors:
            with torch.inference_mode(False):  # or only such calls could write to them
                self._tensors[bundle] = bundle.tensors(self.memory)
        return self._tensors[bundle]


class Staging:
    """Pinning is slow, so blocks are reused. One that gradients view is, once they have gone."""

    def __init__(self, state: RuntimeState) -> None:
        self._allocator = state.engine.allocator
        self._blocks: list[Block] = []
        """The longest unused first."""
        self._lock = threading.Lock()

    def lend(self, size: int) -> tuple[Block, HostArray]:
        """The block is taken for as long as the array, or any view of it, lives."""
        with self._lock:
            blocks = self._blocks
            block = next((b for b in reversed(blocks) if len(b.memory) == size and b.is_idle), None)
            if block:
                blocks.remove(block)
            while not block and not self._has_room(size) and (idle := self._oldest_idle()):
                blocks.remove(idle)
            if block or self._has_room(size):
                blocks.append(block := block or Block(self._allocator.empty_pinned(size)))
            else:
                block = Block(np.empty(size, np.uint8))
            memory = LastingMemory(block.memory, block.memory.ctypes.data, size)
            block.loan = weakref.ref(memory)
        return block, np.asarray(memory)

    def _has_room(self, size: int) -> bool:
        held = sum(len(block.memory) for block in self._blocks)
        return held + size <= _MOST_BYTES and len(self._blocks) < _MOST_BLOCKS

    def _oldest_idle(self) -> Block | None:
        return next((block for block in self._blocks if block.is_idle), None)


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    with torch.no_grad():
        torch._foreach_copy_(list(targets), list(sources))
