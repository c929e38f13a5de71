"""Minimal filtering algorithms for one axis, built by Cook-Toom in exact fractions."""

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from functools import cache, cached_property
from typing import NamedTuple, TypeAlias

Matrix: TypeAlias = tuple[tuple[Fraction, ...], ...]

_POINTS = tuple(map(Fraction, ("0", "1", "-1", "2", "-2", "1/2", "-1/2", "4")))
"""Powers of two near one keep the coefficients exact and the cancellation small."""


class _HashedOnce(tuple[tuple[Fraction, ...], ...]):
    """Matrices are cache keys for every slice of a batch, and fractions are slow to hash."""

    @cached_property
    def _hash(self) -> int:
        return tuple.__hash__(self)

    def __hash__(self) -> int:
        return self._hash


class Filtering(NamedTuple):
    """output @ ((filter @ g) * (data @ d)) is the correlation of the cells d with the taps g."""

    output: Matrix
    filter: Matrix
    data: Matrix

    @property
    def points(self) -> int:
        return len(self.data)


@cache
def filtering(outputs: int, taps: int, spacing: int = 1) -> Filtering:
    """F(outputs, taps): output i is the sum over r of d[i + r * spacing] * g[r].

    With a spacing, the outputs and cells of each residue form a plain problem of their own, so
    no more distinct points are needed than without.
    """
    cells = outputs + (taps - 1) * spacing
    columns: list[tuple[Fraction, ...]] = []
    filters: list[tuple[Fraction, ...]] = []
    data: list[tuple[Fraction, ...]] = []
    for residue in range(min(spacing, outputs)):
        for column, weights, row in _products(len(range(residue, outputs, spacing)), taps):
            columns.append(_spread(column, residue, spacing, outputs))
            filters.append(tuple(weights))
            data.append(_spread(row, residue, spacing, cells))
    return Filtering(*map(_HashedOnce, (zip(*columns, strict=True), filters, data)))


@cache
def mirrored(matrix: Matrix) -> Matrix:
    """The matrix for the same taps in reverse order."""
    return _HashedOnce(row[::-1] for row in matrix)


def _products(outputs: int, taps: int) -> Iterable[tuple[Sequence[Fraction], ...]]:
    """For each point: its weights in the outputs, and the weights of taps and cells in it.

    Correlation is the transpose of multiplying two polynomials, which are evaluated at each point
    and interpolated. The last point is infinity, where only the leading coefficients count.
    """
    count = outputs + taps - 2
    if count > len(_POINTS):
        raise ValueError(f"F({outputs}, {taps}) needs more than {len(_POINTS) + 1} points")
    points = _POINTS[:count]
    for point in points:
        others = [other for other in points if other != point]
        scale = math.prod((point - other for other in others), start=Fraction(1))
        yield (
            [point**i for i in range(outputs)],
            [point**r / scale for r in range(taps)],
            [*_with_roots(others), Fraction(0)],
        )
    yield _leading(outputs), _leading(taps), _with_roots(points)


def _with_roots(roots: Iterable[Fraction]) -> list[Fraction]:
    """The coefficients of the product of every (x - root), the constant first."""
    product = [Fraction(1)]
    for root in roots:
        pairs = zip([Fraction(0), *product], [*product, Fraction(0)], strict=True)
        product = [raised - root * kept for raised, kept in pairs]
    return product


def _leading(count: int) -> list[Fraction]:
    return [Fraction(i == count - 1) for i in range(count)]


def _spread(values: Sequence[Fraction], first: int, step: int, size: int) -> tuple[Fraction, ...]:
    row = [Fraction(0)] * size
    row[first::step] = values
    return tuple(row)
