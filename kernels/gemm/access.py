"""Finds the direction and width in which each view of a `Gemm` can be read or written."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from graphconv.kernels.common.strided import Strided
from graphconv.kernels.gemm.spec import Gemm, Phase


class Digit(NamedTuple):
    """One factor of a flat index, and what a step of it does to a view's offset."""

    extent: int
    stride: int
    checked: bool = False
    """Whether neighbours can differ in being padding, so that no vector may span it."""


@dataclass(frozen=True)
class Walk:
    """How to go through a matrix with two flat indices, called first and second."""

    along_second: bool
    vector: int
    stride: int
    """Elements between neighbours in that direction."""


@dataclass(frozen=True)
class Walks:
    image: Walk
    """(row, depth)"""
    other: Walk
    """(column, depth)"""
    result: Walk
    """(column, row)"""


def taps_inner(gemm: Gemm) -> bool:
    """Whether terms should count taps fastest: only if no view is channels-last."""
    image_is_planar = gemm.image.channel > min(gemm.image.axes)
    return gemm.channels == 1 or (image_is_planar and gemm.filter.channel != 1)


@lru_cache(maxsize=64)
def walks(gemm: Gemm, operand_vector: int, result_vector: int) -> Walks:
    """Vectors are used where they are contiguous, aligned and all padding or none."""
    image_positions, grid_positions = _position_digits(gemm)
    found = set()
    for phase in gemm.phases:
        if 0 in phase.taps:  # loads nothing, so only its stores may narrow the vectors
            phase = Phase(phase.positions, gemm.taps, (0,) * gemm.rank, 0, phase.grid_offset)
        image_terms, filter_terms = _term_digits(gemm, phase)
        origin = sum(o * s for o, s in zip(phase.origin, gemm.image.axes, strict=True))
        filter_features = [Digit(gemm.features, gemm.filter.outer)]
        grid_features = [Digit(gemm.features, gemm.grid.channel)]
        rows, depth = (image_positions, image_terms)[:: 1 if gemm.gathers else -1]
        weights = (gemm.filter, phase.filter_offset, filter_features, filter_terms)
        grid = (gemm.grid, phase.grid_offset, grid_features, grid_positions)
        other, result = (weights, grid) if gemm.gathers else (grid, weights)
        found.add(
            (
                _walk(gemm, gemm.image, origin, rows, depth, operand_vector),
                _walk(gemm, *other, operand_vector),
                _walk(gemm, *result, 1 if gemm.split_stride % result_vector else result_vector),
            )
        )
    return Walks(*(_common(set(choices)) for choices in zip(*found, strict=True)))


def _common(choices: set[Walk]) -> Walk:
    best = min(choices, key=lambda walk: (walk.stride, walk.along_second, walk.vector))
    return best if len(choices) == 1 else Walk(best.along_second, 1, best.stride)


def _position_digits(gemm: Gemm) -> tuple[list[Digit], list[Digit]]:
    image, grid = [], []
    for i in reversed(range(gemm.rank)):
        extent = gemm.positions[i]
        ragged = any(phase.positions[i] != extent for phase in gemm.phases)
        step = gemm.axes[i].stride * gemm.image.axes[i]
        image.append(Digit(extent, step, ragged or gemm.padded_axes[i]))
        grid.append(Digit(extent, gemm.grid.axes[i], ragged))
    image.append(Digit(gemm.batch, gemm.image.outer))
    grid.append(Digit(gemm.batch, gemm.grid.outer))
    return image, grid


def _term_digits(gemm: Gemm, phase: Phase) -> tuple[list[Digit], list[Digit]]:
    image, weights = [], []
    for i in reversed(range(gemm.rank)):
        step = gemm.axes[i].dilation * gemm.image.axes[i]
        image.append(Digit(phase.taps[i], step, gemm.padded_axes[i]))
        weights.append(Digit(phase.taps[i], gemm.filter.axes[i]))
    where = gemm.rank if taps_inner(gemm) else 0
    image.insert(where, Digit(gemm.channels, gemm.image.channel))
    weights.insert(where, Digit(gemm.channels, gemm.filter.channel))
    return image, weights


def _walk(
    gemm: Gemm, view: Strided, offset: int, first: list[Digit], second: list[Digit], vector: int
) -> Walk:
    first, second = ([d for d in digits if d.extent > 1] for digits in (first, second))
    first_stride, second_stride = (abs(d[0].stride) if d else math.inf for d in (first, second))
    along_second = second_stride <= first_stride
    along, across = (second, first) if along_second else (first, second)
    stride = abs(along[0].stride) if along else 1

    run = 1
    while along and along[0].stride == run and not along[0].checked:
        run, along = run * along[0].extent, along[1:]
    starts = [view.offset + offset, *(digit.stride for digit in along + across)]
    if gemm.groups > 1:
        starts.append(view.group)
    return Walk(along_second, vector if math.gcd(run, *starts) % vector == 0 else 1, stride)
