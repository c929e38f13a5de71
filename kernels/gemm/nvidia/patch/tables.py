"""The `Job` of patch.cl, and the tables that it points into."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphconv.kernels.common.divisor import ceil_div, divisor
from graphconv.kernels.common.structs import Struct
from graphconv.kernels.gemm.nvidia.patch.layout import (
    Integers,
    Shape,
    four_axes,
    position_counts,
    tile_counts,
    view_strides,
)
from graphconv.kernels.gemm.nvidia.patch.sizes import SLOT, STACK, PatchConfig, Sizes
from graphconv.kernels.gemm.spec import Gemm, Phase

_JOB = Struct("gemm/nvidia/patch/patch.cl", "Job")
_SLOT_WORDS = 4


def coordinate_shifts(extents: Shape) -> list[int]:
    """The first bit of each axis in a word of coordinates, and then of the slot."""
    return [0, *itertools.accumulate(extent.bit_length() + 1 for extent in extents)]


class _Tables:
    def __init__(self, slots: int) -> None:
        self.words = np.zeros(slots * _SLOT_WORDS, np.uint32)
        self._used = 0

    def add(self, *columns: Any) -> int:
        """A table of structs with these fields. Returns its first slot."""
        words, first = np.column_stack(columns).ravel(), self._used
        self.words[first * _SLOT_WORDS :][: words.size] = words.astype(np.uint32)
        self._used += ceil_div(words.size, _SLOT_WORDS)
        return first

    def window(
        self, cells: Integers, slots: Integers, extents: Shape, strides: Shape
    ) -> dict[str, Any]:
        """Adds the table of a window's cells, and returns the fields that describe it."""
        *shifts, slot_shift = bits = coordinate_shifts(extents)
        guards = sum(1 << end - 1 for end in bits[1:])
        words = np.dot([1 << shift for shift in shifts], cells) + guards + (slots << slot_shift)
        return {
            "table": self.add(np.dot(strides, cells), words),
            "cells": divisor(len(words)),
            "extent": extents,
            "shift": shifts,
            "guards": guards,
            "slot_shift": slot_shift,
        }


def _tile_strides(gemm: Gemm, config: PatchConfig, cells: Sequence[int], strides: Shape) -> Shape:
    """A single tile may be far larger than its tensor."""
    steps = zip(tile_counts(gemm, config.tile), cells, strides, strict=True)
    return tuple(count * stride if tiles > 1 else 0 for tiles, count, stride in steps)


def _image_window(tables: _Tables, gemm: Gemm, config: PatchConfig, sizes: Sizes) -> dict[str, Any]:
    view, patch, strides = gemm.image, sizes.patch, view_strides(gemm.image)
    cells, firsts = patch.cells(), [reach.first for reach in patch.reaches]
    steps = [count * reach.stride for count, reach in zip(patch.tile, patch.reaches, strict=True)]
    return tables.window(cells, patch.slots_of(cells), patch.extents, strides) | {
        "offset": view.offset + int(np.dot(firsts, strides)),
        "set_stride": config.groups * view.group,
        "tile_stride": _tile_strides(gemm, config, steps, strides),
        "first_cell": firsts,
        "tile_cells": steps,
        "size": [reach.size for reach in patch.reaches],
        "channels": config.groups * gemm.channels,
        "channel_stride": view.channel,
        "first_slot": 0,
        "plane_slots": sizes.image_plane_slots,
        "planes": divisor(sizes.image_planes),
    }


def _grid_window(tables: _Tables, gemm: Gemm, config: PatchConfig, sizes: Sizes) -> dict[str, Any]:
    view, strides, positions = gemm.grid, view_strides(gemm.grid), sizes.patch.positions()
    return tables.window(positions, np.arange(positions.shape[1]), config.tile, strides) | {
        "offset": view.offset + (0 if gemm.gathers else gemm.phases[0].grid_offset),
        "set_stride": config.groups * view.group,
        "tile_stride": _tile_strides(gemm, config, config.tile, strides),
        "first_cell": (0,) * len(strides),
        "tile_cells": config.tile,
        "size": position_counts(gemm),
        "channels": config.groups * gemm.features,
        "channel_stride": view.channel,
        "first_slot": sizes.image_planes * sizes.image_plane_slots,
        "plane_slots": sizes.grid_plane_slots,
        "planes": divisor(sizes.grid_planes),
    }


def _terms(gemm: Gemm, phase: Phase, group: int, sizes: Sizes) -> Integers:
    """Each term's first slot, its offset in the filter and its channels, in the filter's order."""
    chunks, patch = ceil_div(gemm.channels, SLOT), sizes.patch
    count = math.prod(phase.taps) * chunks
    *taps, chunk = np.indices((*four_axes(1, phase.taps, 1), chunks)).reshape(5, count)
    dilations = four_axes(1, tuple(axis.dilation for axis in gemm.axes), 1)
    steps = zip(taps, dilations, four_axes(0, phase.origin, 0), patch.reaches, strict=True)
    cells = np.array([tap * step + origin - reach.first for tap, step, origin, reach in steps])
    slots = patch.slots_of(cells) + (group * chunks + chunk) * sizes.image_plane_slots
    view = gemm.filter
    offsets = np.dot(view_strides(view), taps) + SLOT * chunk * view.channel
    offsets += phase.filter_offset + group * view.group
    return np.column_stack([slots, offsets, np.minimum(gemm.channels - SLOT * chunk, SLOT)])


def _gather_fields(
    tables: _Tables, gemm: Gemm, config: PatchConfig, sizes: Sizes
) -> dict[str, int]:
    zero_slot = sizes.image_planes * sizes.image_plane_slots
    passes, slices, first = [], [], 0
    fours: list[int] = []
    for group, phase in itertools.product(range(config.groups), gemm.phases):
        terms = _terms(gemm, phase, group, sizes)
        pairs = np.vstack([terms, *[[zero_slot, 0, 0]] * (len(terms) % 2)]).reshape(-1, 2, 3)
        # The distance to a slice's second term cannot be negative.
        slices.append(
            np.where((pairs[:, 0, 0] > pairs[:, 1, 0])[:, None, None], pairs[:, ::-1], pairs)
        )
        start = phase.grid_offset + group * gemm.grid.group
        positions = four_axes(gemm.batch, phase.positions, 1)
        counts = (first, len(fours) // 4, len(pairs))
        passes.append((*counts, start, group * gemm.features, *positions, 0, 0, 0))
        low, high = slices[-1][:, :, 0].T
        fours += [*(low + (high - low << 16)), *[0] * (-len(pairs) % 4)]
        first += len(pairs)
    _, offsets, channels = np.concatenate(slices).transpose(2, 0, 1)
    return {
        "zero_slot": zero_slot,
        "term_table": tables.add(offsets.ravel(), channels.ravel()),
        "pass_table": tables.add(passes),
        "passes": len(passes),
        "slice_table": tables.add(fours),
    }


def _correlate_fields(
    tables: _Tables, gemm: Gemm, config: PatchConfig, sizes: Sizes
) -> dict[str, int]:
    stacks = []
    for group in range(config.groups):
        terms = _terms(gemm, gemm.phases[0], group, sizes)
        terms = np.vstack([terms, *[[terms[0, 0], 0, 0]] * (-len(terms) % STACK)])
        grid_slot = group * gemm.features // SLOT * sizes.grid_plane_slots
        stacks.append(np.column_stack([terms, np.full(len(terms), grid_slot)]))
    return {
        "zero_slot": 0,  # a dropped row's cells are multiplied by zero, so they must be finite
        "term_table": tables.add(np.concatenate(stacks)),
        "pass_table": 0,
        "passes": ceil_div(sizes.terms // STACK, sizes.row_tiles),
        "slice_table": 0,
    }


def job_and_tables(
    gemm: Gemm, config: PatchConfig, sizes: Sizes, teams: int
) -> tuple[np.void, bytes]:
    tables, patch = _Tables(sizes.table_slots), sizes.patch
    job = _JOB(
        image=_image_window(tables, gemm, config, sizes),
        grid=_grid_window(tables, gemm, config, sizes),
        filter_offset=gemm.filter.offset,
        filter_set_stride=config.groups * gemm.filter.group,
        split_stride=gemm.split_stride,
        filter_feature_stride=gemm.filter.outer,
        filter_channel_stride=gemm.filter.channel,
        features=gemm.features,
        column_tiles=divisor(ceil_div(gemm.features, config.columns)),
        row_tiles=divisor(sizes.row_tiles),
        sets=divisor(gemm.groups // config.groups),
        tiles=[divisor(count) for count in tile_counts(gemm, config.tile)],
        worker_items=divisor(128 * config.warp_groups),
        tile_count=sizes.tiles,
        teams=teams,
        workers=config.workers,
        stages=config.stages,
        table_slots=sizes.table_slots,
        filter_slots=sizes.filter_slots,
        stage_slots=sizes.stage_slots,
        block_table=tables.add(patch.block_starts()),
        blocks=patch.block_count,
        run_slots=patch.run_slots,
        terms=divisor(sizes.terms),
        **(_gather_fields if gemm.gathers else _correlate_fields)(tables, gemm, config, sizes),
    )
    return job, tables.words.tobytes()
