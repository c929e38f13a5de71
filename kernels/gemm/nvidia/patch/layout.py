"""Where the cells that a tile of positions reads lie in a plane of local memory.

On a strided axis the cells are sorted by their residue, so that neighbouring positions always read
neighbouring slots. The tensor cores take a block of 64 positions as eight runs of eight slots,
evenly spaced. Runs go down the patch where the tile's sides are multiples of eight. Otherwise they
follow each other, and the rows that fall into the halo are dropped.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from graphconv.kernels.common.divisor import ceil_div
from graphconv.kernels.common.strided import Strided, dense_strides
from graphconv.kernels.gemm.spec import MAX_RANK, Axis, Gemm, Phase

Integers: TypeAlias = NDArray[np.int64]
Shape: TypeAlias = tuple[int, ...]

RUN = 8
BLOCK = 64


def four_axes(outer: int, values: Shape, unused: int) -> Shape:
    """The batch, then three spatial axes."""
    return (outer, *(unused,) * (MAX_RANK - len(values)), *values)


def view_strides(view: Strided) -> Shape:
    return four_axes(view.outer, view.axes, 0)


@dataclass(frozen=True)
class Reach:
    """The cells that the taps of all phases read for position 0 of one axis."""

    size: int
    stride: int
    first: int
    span: int
    """From the first to the last."""
    shifts: tuple[tuple[int, int], ...]
    """For each residue of the stride that is read, the most positions that a tap looks ahead."""

    @staticmethod
    def of(axis: Axis, cells: set[int]) -> "Reach":
        first = min(cells)
        shifts = {(c - first) % axis.stride: (c - first) // axis.stride for c in sorted(cells)}
        return Reach(axis.size, axis.stride, first, max(cells) - first, (*sorted(shifts.items()),))


@lru_cache(maxsize=64)
def reaches(batch: int, axes: tuple[Axis, ...], phases: tuple[Phase, ...]) -> tuple[Reach, ...]:
    live = [phase for phase in phases if all(phase.taps)]
    spatial = [
        Reach.of(a, {p.origin[i] + t * a.dilation for p in live for t in range(p.taps[i])} or {0})
        for i, a in enumerate(axes)
    ]
    unit = Reach.of(Axis(1), {0})
    return (Reach.of(Axis(batch), {0}), *(unit,) * (MAX_RANK - len(axes)), *spatial)


@dataclass(frozen=True)
class Patch:
    reaches: tuple[Reach, ...]
    tile: Shape

    @cached_property
    def sides(self) -> Shape:
        """Of the slots of one residue."""
        return tuple(n + r.span // r.stride for n, r in zip(self.tile, self.reaches, strict=True))

    @cached_property
    def extents(self) -> Shape:
        """In cells of the image."""
        pairs = zip(self.tile, self.reaches, strict=True)
        return tuple((n - 1) * r.stride + r.span + 1 for n, r in pairs)

    @cached_property
    def cell_count(self) -> int:
        pairs = zip(self.tile, self.reaches, strict=True)
        return math.prod(sum(n + shift for _, shift in r.shifts) for n, r in pairs)

    @property
    def runs_down(self) -> bool:
        return self.tile[-1] % RUN == self.tile[-2] % RUN == 0

    @property
    def run_slots(self) -> int:
        return self.sides[-1] if self.runs_down else RUN

    @cached_property
    def position_slots(self) -> int:
        """That the blocks span for one tap."""
        end = 1 + sum(
            (n - 1) * s for n, s in zip(self.tile, dense_strides(self.sides), strict=True)
        )
        return end if self.runs_down else BLOCK * ceil_div(end, BLOCK)

    @cached_property
    def block_count(self) -> int:
        return (math.prod(self.tile) if self.runs_down else self.position_slots) // BLOCK

    @cached_property
    def slots(self) -> int:
        """That any tap of any block reads."""
        residues = math.prod(len(reach.shifts) for reach in self.reaches)
        return residues * math.prod(self.sides) + (0 if self.runs_down else BLOCK - 1)

    def slots_of(self, cells: Integers) -> Integers:
        """For coordinates [axis, cell] that count from the patch's first."""
        residue, slot = np.zeros((2, cells.shape[1]), np.int64)
        for reach, side, along in zip(self.reaches, self.sides, cells, strict=True):
            read = [residue for residue, _ in reach.shifts]
            residue = residue * len(read) + np.searchsorted(read, along % reach.stride)
            slot = slot * side + along // reach.stride
        slots: Integers = residue * math.prod(self.sides) + slot
        return slots

    def cells(self) -> Integers:
        """The coordinates of those that some position reads, in the order of memory."""
        axes = [
            np.sort(np.concatenate([r + reach.stride * np.arange(n + s) for r, s in reach.shifts]))
            for n, reach in zip(self.tile, self.reaches, strict=True)
        ]
        return np.array(np.meshgrid(*axes, indexing="ij")).reshape(len(axes), -1)

    def block_starts(self) -> Integers:
        if not self.runs_down:
            return BLOCK * np.arange(self.block_count)
        *outer, height, width = self.tile
        corners = np.indices((*outer, height // RUN, width // RUN)).reshape(len(self.tile), -1)
        corners[-2:] *= RUN
        starts: Integers = np.dot(dense_strides(self.sides), corners)
        return starts

    def positions(self) -> Integers:
        """The coordinates of each row of each block. Those of a dropped row lie past the tile."""
        rows = np.arange(BLOCK)
        slots = (self.block_starts()[:, None] + rows // RUN * self.run_slots + rows % RUN).ravel()
        sides = (self.sides[0] + BLOCK, *self.sides[1:])
        found: Integers = np.minimum(np.unravel_index(slots, sides), np.array(self.tile)[:, None])
        return found


@lru_cache(maxsize=1024)
def _patch(reaches: tuple[Reach, ...], tile: Shape) -> Patch:
    return Patch(reaches, tile)


def patch_of(gemm: Gemm, tile: Shape) -> Patch:
    return _patch(reaches(gemm.batch, gemm.axes, gemm.phases), tile)


def position_counts(gemm: Gemm) -> Shape:
    return four_axes(gemm.batch, gemm.positions, 1)


def tile_counts(gemm: Gemm, tile: Shape) -> Shape:
    return tuple(map(ceil_div, position_counts(gemm), tile))


def likely_tiles(gemm: Gemm) -> list[Shape]:
    """Of about 1 to 16 blocks. Images are joined only where they are small."""
    batch, depth, height, width = position_counts(gemm)
    halo = reaches(gemm.batch, gemm.axes, gemm.phases)[-1]

    def even(count: int, most: int) -> int:
        return ceil_div(count, ceil_div(count, max(most, 1)))

    faces = set()
    if height == 1:
        faces |= {(1, min(BLOCK << shift, width)) for shift in range(5)}
    else:
        sides = ((8, 8), (8, 16), (16, 8), (8, 32), (16, 16), (16, 32))
        faces |= {(h, w) for h, w in sides if h < height + RUN and w < width + RUN}
        for part in {even(width, 62), even(width, 126)}:
            extra = halo.span // halo.stride
            lines = ((BLOCK * blocks + extra) // (part + extra) for blocks in (1, 2, 3, 4, 8))
            faces |= {(even(height, count), part) for count in lines}
    tiles = {(1, even(depth, planes), *face) for face in faces for planes in (1, 2, 4)}
    whole = [tile for tile in tiles if tile_counts(gemm, tile)[1:] == (1, 1, 1)]
    tiles |= {(images, *tile[1:]) for tile in whole for images in (2, 4) if images <= batch}
    return sorted(tile for tile in tiles if math.prod(tile) <= 16 * BLOCK)
