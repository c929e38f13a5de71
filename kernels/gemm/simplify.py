"""Rewrites a `Gemm` with as few axes as its strides allow. The sums stay the same."""

from dataclasses import replace
from typing import NamedTuple

from graphconv.kernels.common.strided import MAX_MERGED
from graphconv.kernels.gemm.spec import Axis, Gemm, Phase


class _Line(NamedTuple):
    """All that a `Gemm` says about one axis. The tuples have an entry for each phase."""

    axis: Axis
    image: int
    filter: int
    grid: int
    positions: tuple[int, ...]
    taps: tuple[int, ...]
    origin: tuple[int, ...]
    pointwise: bool = False
    """Position i reads cell i and no other, so the axis is like a batch."""


def simplified(gemm: Gemm) -> Gemm:
    """Drop unit axes, and merge neighbouring pointwise axes and the batch."""
    live = [all(phase.taps) for phase in gemm.phases]
    offset, lines = gemm.image.offset, list[_Line]()
    for i in range(gemm.rank):
        line, skipped = _line(gemm, i, live)
        offset += skipped
        if line.pointwise and line.axis.size == 1:
            continue
        if lines and lines[-1].pointwise and _continues(line, *_repeats(lines[-1])):
            line = _resized(line, line.axis.size * lines.pop().axis.size)
        lines.append(line)

    batch, image_outer, grid_outer = gemm.batch, gemm.image.outer, gemm.grid.outer
    if not lines:
        ones, zeros = (1,) * len(live), (0,) * len(live)
        lines.append(_Line(Axis(1), image_outer, 0, grid_outer, ones, ones, zeros, True))
    if _continues(lines[0], batch, image_outer, grid_outer):
        lines[0] = _resized(lines[0], lines[0].axis.size * batch)
        batch, image_outer, grid_outer = 1, image_outer * batch, grid_outer * batch

    axes, image, weights, grid, *per_phase, _ = zip(*lines, strict=True)
    positions, taps, origins = (zip(*field, strict=True) for field in per_phase)
    phases = tuple(
        Phase(fields[0], fields[1], fields[2], phase.filter_offset, phase.grid_offset)
        if has_taps
        else Phase(fields[0], (0,) * len(lines), fields[2], 0, phase.grid_offset)
        for phase, has_taps, *fields in zip(
            gemm.phases, live, positions, taps, origins, strict=True
        )
    )
    return replace(
        gemm,
        batch=batch,
        axes=axes,
        phases=phases,
        image=replace(gemm.image.restrided(outer=image_outer, axes=image), offset=offset),
        filter=gemm.filter.restrided(axes=weights),
        grid=gemm.grid.restrided(outer=grid_outer, axes=grid),
    )


def _line(gemm: Gemm, i: int, live: list[bool]) -> tuple[_Line, int]:
    """Axis `i` in normal form, and what that adds to the image's offset."""
    axis, image, grid = gemm.axes[i], gemm.image.axes[i], gemm.grid.axes[i]
    # A phase with no taps reads nothing, so it may borrow any other phase's window.
    model = gemm.phases[live.index(True)] if any(live) else gemm.phases[0]
    windows = [phase if used else model for phase, used in zip(gemm.phases, live, strict=True)]
    positions = tuple(phase.positions[i] for phase in gemm.phases)
    taps = tuple(phase.taps[i] for phase in windows)
    origin = tuple(phase.origin[i] for phase in windows)
    stride = axis.stride if max(positions) > 1 else 1
    if max(taps) > 1:
        normal = Axis(axis.size, stride, axis.dilation)
        return _Line(normal, image, gemm.filter.axes[i], grid, positions, taps, origin), 0
    count, first = positions[0], origin[0]
    if len({*positions}) == len({*origin}) == 1 and 0 <= first < axis.size - (count - 1) * stride:
        zeros = (0,) * len(live)
        line = _Line(Axis(count), image * stride, 0, grid, positions, taps, zeros, True)
        return line, first * image
    return _Line(Axis(axis.size, stride), image, 0, grid, positions, taps, origin), 0


def _repeats(line: _Line) -> tuple[int, int, int]:
    return line.axis.size, line.image, line.grid


def _continues(inner: _Line, count: int, image: int, grid: int) -> bool:
    """Whether `count` repeats of `inner`, these strides apart, are one longer axis."""
    size = inner.axis.size
    return (
        inner.pointwise
        and (image, grid) == (size * inner.image, size * inner.grid)
        and size * count <= MAX_MERGED
    )


def _resized(line: _Line, size: int) -> _Line:
    return line._replace(axis=Axis(size), positions=(size,) * len(line.positions))
