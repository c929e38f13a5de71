"""Packs blocks into one range, given which pairs of them may not overlap."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Flags: TypeAlias = NDArray[np.bool_]
Integers: TypeAlias = NDArray[Any]


def extent(offsets: Integers, sizes: Integers) -> int:
    return int((offsets + sizes).max())


def _lowest_gap(starts: Integers, ends: Integers, size: int) -> int:
    """The lowest offset with room for `size` between obstacles that are sorted by their starts."""
    if not len(starts) or starts[0] >= size:
        return 0
    floors = np.maximum.accumulate(ends)
    roomy = (starts[1:] - floors[:-1] >= size).nonzero()[0]
    return int(floors[roomy[0] if len(roomy) else -1])


def _pack_in_order(sizes: Integers, conflicts: Flags, order: Iterable[int]) -> Integers:
    offsets = np.zeros_like(sizes)
    placed = np.zeros(len(sizes), bool)
    for block in order:
        others = (conflicts[block] & placed).nonzero()[0]
        others = others[offsets[others].argsort()]
        starts = offsets[others]
        offsets[block] = _lowest_gap(starts, starts + sizes[others], sizes[block])
        placed[block] = True
    return offsets


def pack(sizes: Integers, conflicts: Flags, lower_bound: int) -> Integers:
    """The tightest first-fit packing among four orders. Blocks are numbered by first use."""
    numbers = np.arange(len(sizes))
    crowding = conflicts.sum(axis=1)
    orders = (
        np.lexsort((numbers, -sizes)),
        np.lexsort((-crowding, -sizes)),
        np.lexsort((-sizes, -crowding)),
        numbers,
    )
    packings = []
    for order in orders:
        packings.append(_pack_in_order(sizes, conflicts, order.tolist()))
        if extent(packings[-1], sizes) <= lower_bound:
            break
    return min(packings, key=lambda offsets: extent(offsets, sizes))


def heaviest_clique(sizes: Integers, conflicts: Flags, seeds: Iterable[Sequence[int]]) -> int:
    """The weight of the heaviest clique found by growing each seed, largest block first.

    No packing is smaller, since the blocks of a clique all conflict. A block conflicts with itself.
    """
    by_size = (-sizes).argsort(kind="stable")
    heaviest = 0
    for seed in seeds:
        candidates: Flags = np.logical_and.reduce(conflicts[seed])
        for block in by_size[candidates[by_size]].tolist():
            if candidates[block]:
                candidates &= conflicts[block]
        heaviest = max(heaviest, int(sizes[candidates].sum()))
    return heaviest


def spread(
    offsets: Integers, sizes: Integers, hard: Flags, soft: Flags, last_use: Integers, limit: int
) -> Integers:
    """Loosen a packing of the `hard` conflicts so that it avoids what `soft` ones `limit` allows.

    Each block in turn moves to the bytes that have been idle longest. It never moves onto a hard
    conflict, so its present place is always open and the result always fits.
    """
    offsets = offsets.copy()
    never = int(last_use.max()) + 1
    for block in range(len(sizes)):
        avoid = hard[block].copy()
        avoid[:block] |= soft[block, :block]
        avoid[block] = False
        others = avoid.nonzero()[0]
        others = others[offsets[others].argsort()]
        starts = offsets[others]
        ends = starts + sizes[others]
        idle_from = np.where(hard[block, others], never, last_use[others])
        # Bisect for the earliest moment such that giving up on blocks idle by then makes room.
        moments = np.concatenate(([-1], np.sort(idle_from[idle_from < never])))
        low, high, probe = 0, len(moments), 0
        while low < high:
            busy = idle_from > moments[probe]
            offset = _lowest_gap(starts[busy], ends[busy], sizes[block])
            if offset + sizes[block] <= limit:
                offsets[block], high = offset, probe
            else:
                low = probe + 1
            probe = (low + high) // 2
    return offsets
