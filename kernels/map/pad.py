"""Borders around a tensor: the nodes of pad.cl."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from graphconv.kernels.common.expression import Number, Operand
from graphconv.kernels.common.strided import Strided
from graphconv.kernels.common.structs import Struct
from graphconv.kernels.common.target import Target
from graphconv.kernels.map.launch import emit_map
from graphconv.kernels.map.sweep import Sweep
from graphconv.kernels.map.traversal import Views, coordinate, footprint, without_axes
from graphconv.scheduler.plan.tasks import TaskGraph

MODES = ("constant", "reflect", "edge", "wrap")


@cache
def _job(axes: int) -> Struct:
    return Struct("map/pad.cl", "Job", AXES=axes)


def emit_pad(
    tasks: TaskGraph,
    name: str,
    source_shape: Sequence[int],
    widths: Sequence[tuple[int, int]],
    source: Strided,
    destination: Strided,
    target: Target,
    *,
    mode: str = "constant",
    value: float = 0,
    kind: str = "pad",
) -> None:
    """`widths` is the cells before and after on each axis, as for `numpy.pad`."""
    if mode not in MODES:
        raise ValueError(f"the padding mode is {mode!r}; use one of {', '.join(MODES)}")
    shape = [size + sum(pair) for size, pair in zip(source_shape, widths, strict=True)]
    axes = [axis for axis, pair in enumerate(widths) if any(pair)]
    fill = Number(value, source.tensor.dtype)
    if 0 in source_shape and 0 not in shape and mode != "constant":
        raise ValueError(f"an empty axis has no cells to {mode}")
    if not axes or 0 in (*source_shape, *shape):
        body = fill if axes else Operand(0, fill.dtype)
        emit_map(tasks, name, shape, body, [source], destination, target, kind=kind)
        return
    strides = [source.strides[axis] for axis in axes]
    views = Views(
        [destination, without_axes(source, axes)],
        target,
        [coordinate(len(shape), axis, offset=-widths[axis][0]) for axis in axes],
        pitch=math.gcd(*strides),
        raw=True,
    )
    sweep = Sweep.over(shape, views)
    job = _job(len(axes))(
        size=[source_shape[axis] for axis in axes],
        stride=strides,
        fill=np.array(fill.value, fill.dtype).view(f"u{fill.dtype.itemsize}"),
    )
    defines = {"AXES": len(axes), "MODE": MODES.index(mode), "ACROSS": sweep.counter_of_lanes}
    read_bytes = footprint(source_shape, source)
    tasks.add(sweep.node(name, kind, "map/pad.cl", job, read_bytes=read_bytes, defines=defines))
