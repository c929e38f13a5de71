"""Nearest, linear and cubic resizing: the nodes of resize.cl."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphconv.kernels.common.divisor import ceil_div, round_up
from graphconv.kernels.common.dtypes import FLOAT32, INT32, accumulator, is_float
from graphconv.kernels.common.expression import Operand, value_type
from graphconv.kernels.common.strided import Strided, cpu_width, gpu_style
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
    slides, slide_rows, slide_stride = -1, 1, 0
    if across >= 0 and not moves:
        growing = (i for i, s in enumerate(resized.values()) if s.outputs > s.inputs)
        slides = max((i for i in growing if i != across), default=-1)
    if slides >= 0:
        axis = list(resized)[slides]
        most = _SLIDE_ROWS
        if gpu_style(target):
            most = min(max(sweep.waves, 1), _GPU_SLIDE_BYTES // dtype.itemsize)
        slide_rows = ceil_div(shape[axis], ceil_div(shape[axis], most))
        slide_stride = destination.strides[axis]
        sweep = sweep.every(len(views.tensors) + slides, slide_rows)
    first_steps = sweep.traversal.axes[0].strides[len(views.tensors) :]
    windowed = (
        not gpu_style(target)
        and across >= 0
        and strides[across] == 1
        and sizes[across] >= width
        and _span(firsts[rows[across]], width) + taps <= width
    )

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
        rows=slide_rows,
        read_bytes=footprint(source_shape, source),
        defines={
            "AXES": len(resized),
            "TAPS": taps,
            "BLENDS": taps ** (len(resized) - (across >= 0) - (slides >= 0)),
            "ACROSS": across,
            "SLIDES": slides,
            "NEIGHBOURS": across >= 0 and strides[across] == 1,
            "WINDOWED": windowed,
            "ROWS_SHARE_BLENDS": not any(s for i, s in enumerate(first_steps) if i != across),
            "REAL": value_type(real),
            "VALUE_BITS": max(8 * dtype.itemsize, 32),
        },
    )
    tasks.add(node)


def _span(firsts: NDArray[np.int32], width: int) -> int:
    """The most that a packet's last lane lies past its first. The table never decreases."""
    return int((firsts[width - 1 :] - firsts[: len(firsts) - width + 1]).max())
