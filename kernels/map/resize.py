"""Nearest, linear and cubic resizing: the nodes of resize.cl."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from graphconv.kernels.common.divisor import ceil_div, round_up
from graphconv.kernels.common.dtypes import FLOAT32, INT32, accumulator, is_float
from graphconv.kernels.common.expression import Operand, value_type
from graphconv.kernels.common.strided import Strided, aligned, cpu_width, gpu_style
from graphconv.kernels.common.structs import Struct
from graphconv.kernels.common.target import Target
from graphconv.kernels.map.launch import emit_map
from graphconv.kernels.map.sampling import MODES, Sampling
from graphconv.kernels.map.sweep import Sweep
from graphconv.kernels.map.traversal import Views, coordinate, footprint, without_axes
from graphconv.scheduler.plan.tasks import Access, Role, TaskGraph, read

__all__ = ["Sampling", "emit_resize"]

_TABLE_ALIGNMENT = 16
_SLIDE_ROWS = 20
_USUAL_SLIDE_ROWS = 16
"""Sizes a CPU's work-items. The true length would make a program for each."""
_CACHED_BYTES = 2**24
_LONG_ROW_BYTES = 1024
_GPU_SLIDE_BYTES = 40
"""Of one column. A longer walk saves instructions, but scatters a warp's stores."""
_MOST_CELLS = 2**31 - 8


@cache
def _job(axes: int) -> Struct:
    return Struct("map/resize.cl", "Job", AXES=axes)


def emit_resize(
    tasks: TaskGraph,
    name: str,
    source_shape: Sequence[int],
    samplings: Sequence[Sampling | None],
    source: Strided,
    destination: Strided,
    target: Target,
    *,
    mode: str = "nearest",
    rounding: str = "floor",
    sharpness: float = -0.75,
    kind: str = "resize",
) -> None:
    """`samplings` has None for each axis that stays. `rounding` is for "nearest" alone."""
    dtype, moves = source.tensor.dtype, mode == "nearest"
    if mode not in MODES:
        raise ValueError(f"the resizing mode is {mode!r}; use one of {', '.join(MODES)}")
    if not moves and not is_float(dtype):
        raise ValueError(f"{mode} resizing does not take {dtype}; cast to a float type first")
    resized = {axis: s for axis, s in enumerate(samplings) if s is not None and not s.keeps_cells}
    shape = [resized[i].outputs if i in resized else size for i, size in enumerate(source_shape)]
    if not resized or 0 in shape:
        emit_map(tasks, name, shape, Operand(0, dtype), [source], destination, target, kind=kind)
        return
    if not all(0 < s.inputs <= _MOST_CELLS for s in resized.values()):
        raise ValueError(f"an axis to resize must have 1 to {_MOST_CELLS} cells")

    starts = np.cumsum([0, *(round_up(s.outputs, _TABLE_ALIGNMENT) for s in resized.values())])
    taps = 2 ** MODES.index(mode)
    real = FLOAT32 if moves else accumulator(dtype)
    firsts, weights = np.zeros(starts[-1], INT32), np.zeros((taps, starts[-1]), real)
    rows = [slice(at, at + s.outputs) for at, s in zip(starts, resized.values(), strict=False)]
    for part, each in zip(rows, resized.values(), strict=True):
        if moves:
            firsts[part] = each.nearest(rounding)
        else:
            firsts[part], weights[:, part] = each.taps(mode, sharpness)

    sizes, strides = [source_shape[i] for i in resized], [source.strides[i] for i in resized]
    views = Views(
        [destination, without_axes(source, resized)],
        target,
        [
            coordinate(len(shape), i, offset=int(p.start))
            for i, p in zip(resized, rows, strict=True)
        ],
        pitch=math.gcd(*strides),
        raw=moves,
    )
    sweep = Sweep.over(shape, views)
    if sweep.counter_of_lanes >= 0 and not gpu_style(target):
        sweep = Sweep.over(shape, views, most_lanes=cpu_width(target, dtype))
    across, width = sweep.counter_of_lanes, sweep.traversal.width
    first_steps = sweep.traversal.axes[0].strides[len(views.tensors) :]
    rows_share_blends = not any(s for i, s in enumerate(first_steps) if i != across)
    neighbours = across >= 0 and strides[across] == 1
    fits = neighbours and sizes[across] >= width
    windowed = fits and not gpu_style(target) and _span(firsts[rows[across]], width) + taps <= width
    other_strides = (s for i, s in enumerate(source.strides) if i != list(resized)[across])
    in_words = (
        fits
        and gpu_style(target)
        and target.device.compute_capability is not None
        and (dtype.itemsize, width) == (2, 8)
        and aligned(2, source.offset, sizes[across], *other_strides)
        and _lie_in_words(firsts[rows[across]].reshape(-1, width), taps)
    )

    growing = [
        i
        for i, s in enumerate(resized.values())
        if s.outputs > s.inputs and not (moves or i == across or first_steps[i])
    ]
    slides, slide_rows, slide_stride = -1, 1, 0
    most, takes_runs = _walk(sweep, taps, len(resized)) if growing else _Walk(0)
    if most:
        slides = growing[0 if gpu_style(target) and across < 0 else -1]
        axis = list(resized)[slides]
        slide_rows = ceil_div(shape[axis], ceil_div(shape[axis], most))
        slide_stride = destination.strides[axis]
        sweep = sweep.every(len(views.tensors) + slides, slide_rows)

    def constant(role: str, table: NDArray[Any]) -> Access:
        data = table.tobytes()
        return read(tasks.tensor(f"{name}_{role}", table.shape, table.dtype, Role.CONSTANT, data))

    node = sweep.node(
        name,
        kind,
        "map/resize.cl",
        constant("firsts", firsts),
        None if moves else constant("weights", weights),
        _job(len(resized))(
            size=sizes,
            stride=strides,
            rows=starts[-1],
            slide_rows=slide_rows,
            slide_end=rows[slides].stop,
            slide_stride=slide_stride,
        ),
        packets=4 if moves else 1 if slides >= 0 else 2,
        rows=_USUAL_SLIDE_ROWS if slides >= 0 else 1,
        read_bytes=footprint(source_shape, source),
        defines={
            "AXES": len(resized),
            "TAPS": taps,
            "BLENDS": taps ** (len(resized) - (across >= 0) - (slides >= 0)),
            "ACROSS": across,
            "SLIDES": slides,
            "NEIGHBOURS": neighbours,
            "WINDOWED": windowed,
            "WORDS": in_words,
            "SLIDES_RUNS": takes_runs and rows_share_blends,
            "ROWS_SHARE_BLENDS": rows_share_blends,
            "REAL": value_type(real),
            "VALUE_BITS": max(8 * dtype.itemsize, 32),
        },
    )
    tasks.add(node)


class _Walk(NamedTuple):
    most_rows: int
    """0 where each cell is better worked out by itself."""
    takes_runs: bool = False


def _walk(sweep: Sweep, taps: int, axes: int) -> _Walk:
    """How a work-item goes down an axis that grows."""
    views, has_columns = sweep.traversal.views, sweep.counter_of_lanes >= 0
    itemsize = views.tensors[0].tensor.dtype.itemsize
    if gpu_style(views.target):
        most = _GPU_SLIDE_BYTES // itemsize if has_columns else 4 * taps
        return _Walk(min(most, 2 * sweep.waves + 1))
    is_long = sweep.traversal.lane.length * itemsize >= _LONG_ROW_BYTES
    if not has_columns:
        # Many channels share the cost of a pixel's tables, and four loads cost less than a ring.
        return _Walk(0) if is_long and taps**axes <= 4 else _Walk(_SLIDE_ROWS, takes_runs=True)
    if math.prod(sweep.shape) * itemsize <= _CACHED_BYTES:
        return _Walk(_SLIDE_ROWS)
    # Main memory keeps up with a few short rows at once, and otherwise wants them in order.
    return _Walk(_SLIDE_ROWS, takes_runs=True) if is_long else _Walk(_SLIDE_ROWS // 2)


def _span(firsts: NDArray[np.int32], width: int) -> int:
    """The most that a packet's last lane lies past its first. The table never decreases."""
    return int((firsts[width - 1 :] - firsts[: len(firsts) - width + 1]).max())


def _lie_in_words(packets: NDArray[np.int32], taps: int) -> bool:
    """Whether each packet's taps are among as many cells as it has lanes, from an even one."""
    starts = np.maximum(packets[:, 0], 0) & ~1
    return bool((packets[:, -1] + taps - starts <= packets.shape[1]).all())
