"""Packs blocks into one range, given which pairs of them may not overlap."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Flags: TypeAlias = NDArray[np.bool_]
Integers: TypeAlias = NDArray[Any]


def extent(offsets: Integers, sizes: Integers) -> int:
    return int((offsets + sizes).max(initial=0))


def _lowest_gap(starts: Integers, ends: Integers, size: int) -> int:
    """The lowest offset with room for `size` between obstacles that are sorted by their starts."""
    if not len(starts) or starts[0] >= size:
        return 0
    floors = np.maximum.accumulate(ends)
    roomy = (starts[1:] - floors[:-1] >= size).nonzero()[0]
    return int(floors[roomy[0] if len(roomy) else -1])


def _pack_in_order(sizes: Integers, conflicts: Flags, given: Integers, order: Integers) -> Integers:
    offsets, placed = given.copy(), given >= 0
    for block in order[~placed[order]].tolist():
        others = (conflicts[block] & placed).nonzero()[0]
        others = others[offsets[others].argsort()]
        starts = offsets[others]
        offsets[block] = _lowest_gap(starts, starts + sizes[others], sizes[block])
        placed[block] = True
    return offsets


def pack(sizes: Integers, conflicts: Flags, given: Integers, lower_bound: int) -> Integers:
    """The tightest first-fit packing among four orders. Blocks are numbered by first use.

    A block keeps its `given` offset unless that is negative. The last blocks need no row in
    `conflicts` if they all keep theirs.
    """
    numbers = np.arange(len(conflicts))
    crowding, largest_first = conflicts.sum(axis=1), -sizes[: len(conflicts)]
    orders = (
        np.lexsort((numbers, largest_first)),
        np.lexsort((-crowding, largest_first)),
        np.lexsort((largest_first, -crowding)),
        numbers,
    )
    packings = []
    for order in orders:
        packings.append(_pack_in_order(sizes, conflicts, given, order))
        if extent(packings[-1], sizes) <= lower_bound:
            break
    return min(packings, key=lambda offsets: extent(offsets, sizes))


def in_slots(sizes: Sequence[int], spans: Sequence[range]) -> tuple[list[int], dict[int, int]]:
    """Each block's offset, and each slot's size by its offset. Slots do not overlap.

    Blocks whose spans are apart take turns in a slot, and the largest of them sets its size.
    """
    offsets, end = [0] * len(sizes), 0
    slots: dict[int, int] = {}
    taken: dict[int, int] = {}  # for each slot, a bit for each moment
    for block in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        moments = (1 << spans[block].stop) - (1 << spans[block].start)
        offset = offsets[block] = next((at for at in taken if not taken[at] & moments), end)
        if offset == end:
            slots[offset], end = sizes[block], end + sizes[block]
        taken[offset] = taken.get(offset, 0) | moments
    return offsets, slots


def merged_ranges(offsets: Integers, sizes: Integers) -> tuple[Integers, Integers]:
    """The offsets and sizes of the runs that blocks form, none of which overlap."""
    starts, ends = np.sort(offsets), np.sort(offsets + sizes)
    gaps = starts[1:] != ends[:-1]
    starts, ends = np.append(starts[:1], starts[1:][gaps]), np.append(ends[:-1][gaps], ends[-1:])
    return starts, ends - starts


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
    offsets: Integers,
    sizes: Integers,
    hard: Flags,
    soft: Flags,
    last_use: Integers,
    movable: Iterable[int],
    limit: int,
) -> Integers:
    """Loosen a packing of the `hard` conflicts so that it avoids what `soft` ones `limit` allows.

    Each `movable` block in turn moves to the bytes that have been idle longest, but never onto a
    hard conflict, so its present place is always open and the result always fits.
    """
    offsets = offsets.copy()
    never = int(last_use.max(initial=0)) + 1
    for block in movable:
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
