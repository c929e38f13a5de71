"""Maximum and average pooling: the nodes of pool.cl, or of a reduction where windows are large."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from graphconv.kernels.common.dtypes import BOOL, accumulator, is_float
from graphconv.kernels.common.expression import Expression, Operand, apply, cast, value_type
from graphconv.kernels.common.strided import Strided, aligned, cpu_width, dense_strides, gpu_style
from graphconv.kernels.common.structs import Struct
from graphconv.kernels.common.target import Target
from graphconv.kernels.map.launch import emit_map
from graphconv.kernels.map.pad import emit_pad
from graphconv.kernels.map.sweep import Sweep
from graphconv.kernels.map.traversal import Counter, Views, coordinate, footprint, without_axes
from graphconv.kernels.reduce.reductions import emit_reduction
from graphconv.kernels.reduce.teams import results_like
from graphconv.scheduler.plan.tasks import DType, Role, TaskGraph

_JOB = Struct("reduce/pool.cl", "Job")
_AXES = 3
_MOST_UNROLLED_TAPS = 27
_MOST_TAPS_PER_ITEM = 1024
_MOST_CELLS = 2**30
_STRIP_ROWS = 4
_PREFETCH_BYTES = 2048
_CACHED_STRIP_BYTES = 16384
_GPU_SINGLE_LOADS = 2
"""Lanes that load cell by cell. With more, a warp's load would span many cache lines."""


class PoolAxis(NamedTuple):
    """Tap t of output p is cell `p * stride + t * dilation - before`.

    In ceil mode the last window passes the padding, and a mean never counts those taps.
    """

    outputs: int
    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def reach(self) -> int:
        """The cell after the last window's last tap."""
        return (self.outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1 - self.before

    def within(self, size: int) -> "PoolAxis":
        """Without the taps that lie past the padding in every window."""
        most = (self.before + size + self.after - 1) // self.dilation + 1
        return self._replace(taps=min(self.taps, most))

    def counted(self, size: int, count_padding: bool) -> tuple[int, int]:
        return (-self.before, size + self.after) if count_padding else (0, size)


def emit_pool(
    tasks: TaskGraph,
    name: str,
    source_shape: Sequence[int],
    axes: Sequence[PoolAxis | None],
    source: Strided,
    destination: Strided,
    target: Target,
    *,
    mode: str = "max",
    count_padding: bool = True,
    split: bool = True,
    kind: str | None = None,
) -> None:
    """`axes` has None for each axis that stays, and up to three others.

    Very large windows use temporaries, unless `split` is false.
    """
    dtype, kind = source.tensor.dtype, kind or f"{mode}_pool"
    pooled = {i: w.within(source_shape[i]) for i, w in enumerate(axes) if w is not None}
    if mode not in ("max", "average") or (mode == "average" and not is_float(dtype)):
        raise ValueError(f"there is no {mode} pooling of {dtype}")
    if len(pooled) > _AXES:
        raise ValueError(f"pooling takes at most {_AXES} axes, not {len(pooled)}")
    for axis, window in pooled.items():
        cells = window.before + max(source_shape[axis] + window.after, window.reach)
        if not source_shape[axis] or cells > _MOST_CELLS:
            raise ValueError(f"an axis to pool must have 1 to {_MOST_CELLS} cells with its padding")
    job = _Pool(source_shape, pooled, source, destination, mode == "average", count_padding, kind)
    if not pooled or 0 in job.shape:
        emit_map(
            tasks, name, job.shape, Operand(0, dtype), [source], destination, target, kind=kind
        )
    elif job.suits_a_reduction(split):
        _emit_reduction(tasks, name, job, target, split)
    else:
        _emit_windows(tasks, name, job, target)


class _Pool(NamedTuple):
    source_shape: Sequence[int]
    windows: Mapping[int, PoolAxis]
    source: Strided
    destination: Strided
    average: bool
    count_padding: bool
    kind: str

    @property
    def shape(self) -> list[int]:
        sizes = enumerate(self.source_shape)
        return [self.windows[i].outputs if i in self.windows else size for i, size in sizes]

    @property
    def taps(self) -> int:
        return math.prod(window.taps for window in self.windows.values())

    @property
    def padding(self) -> list[tuple[int, int]]:
        """What the windows reach outside the source."""
        return [
            (w.before, max(w.reach - size, 0)) if (w := self.windows.get(axis)) else (0, 0)
            for axis, size in enumerate(self.source_shape)
        ]

    @property
    def counts_every_tap(self) -> bool:
        return all(
            low <= -window.before and window.reach <= high
            for axis, window in self.windows.items()
            for low, high in [window.counted(self.source_shape[axis], self.count_padding)]
        )

    def loads_vectors(self, order: Sequence[int], width: int, target: Target) -> bool:
        """Whether lanes along the last axis of `order` can take whole vectors from its rows."""
        source, axis = self.source, order[-1]
        window = self.windows[axis]
        if self.taps > _MOST_UNROLLED_TAPS or window.stride > 2 or source.strides[axis] != 1:
            return False
        if not gpu_style(target):
            return min(source.strides) >= 0
        others = (stride for i, stride in enumerate(source.strides) if i != axis)
        is_inside = window.outputs * window.stride <= self.source_shape[axis]
        return is_inside and window.dilation <= 2 and aligned(width, source.offset, *others)

    def suits_a_reduction(self, split: bool) -> bool:
        """Its teams share a window, but know no padding."""
        is_padded = any(map(any, self.padding))
        if self.taps > _MOST_TAPS_PER_ITEM:
            return split or not is_padded
        overlaps = any(w.outputs > 1 and w.stride < w.taps for w in self.windows.values())
        return self.taps > _MOST_UNROLLED_TAPS and not is_padded and not overlaps


def _lowest(dtype: DType) -> float:
    return -math.inf if is_float(dtype) else 0 if dtype == BOOL else int(np.iinfo(dtype).min)


def _lowest_in_c(dtype: DType, *, finite: bool) -> str:
    real = value_type(dtype)
    if not is_float(dtype):
        return "0" if real.startswith("u") else f"{real.upper()}_MIN"
    return "(-INFINITY)" if not finite else "(-FLT_MAX)" if real == "float" else "(-DBL_MAX)"


def _strip_rows(down: PoolAxis, sweep: Sweep, loads_vectors: bool) -> int:
    """A longer strip shares more, but takes a GPU's registers, and work-items that it may lack."""
    if down.dilation > 1 or down.stride > down.taps:
        return 1
    rows = _STRIP_ROWS
    if gpu_style(sweep.traversal.views.target):
        shares_little = down.stride == down.taps or (down.stride > 1 and loads_vectors)
        rows = 1 if shares_little or not sweep.waves else rows // min(down.stride, 2)
    return rows if down.outputs >= rows else 1


def _bytes_ahead(strip_bytes: int) -> int:
    """A CPU prefetches the next strip if its cache has room, and otherwise along the rows."""
    return _PREFETCH_BYTES + (strip_bytes if abs(strip_bytes) <= _CACHED_STRIP_BYTES else 0)


def _emit_windows(tasks: TaskGraph, name: str, job: _Pool, target: Target) -> None:
    source, shape, dtype = job.source, job.shape, job.source.tensor.dtype

    def sweep_with(order: list[int], most_lanes: int = 16) -> Sweep:
        counters = [Counter((0,) * len(shape))] * (_AXES - len(order)) + [
            coordinate(len(shape), i, job.windows[i].stride, -job.windows[i].before) for i in order
        ]
        pitch = math.gcd(*(source.strides[axis] for axis in order))
        views = Views([job.destination, without_axes(source, order)], target, counters, pitch)
        return Sweep.over(shape, views, most_lanes=most_lanes)

    order = sorted(job.windows, key=lambda axis: -abs(source.strides[axis]))
    sweep = sweep_with(order)
    if is_across := sweep.counter_of_lanes >= 0:
        order.append(order.pop(sweep.counter_of_lanes - _AXES))
        if not gpu_style(target):
            sweep = sweep_with(order, cpu_width(target, dtype))
        elif not job.loads_vectors(order, sweep.traversal.width, target):
            sweep = sweep_with(order, _GPU_SINGLE_LOADS)

    loads_vectors = is_across and job.loads_vectors(order, sweep.traversal.width, target)
    down = job.windows[order[-2]] if len(order) > 1 else PoolAxis(1, 1)
    unrolls = job.taps <= _MOST_UNROLLED_TAPS
    rows = _strip_rows(down, sweep, loads_vectors) if unrolls else 1
    row_strides = [view.strides[order[-2]] if rows > 1 else 0 for view in (job.destination, source)]
    if rows > 1:
        sweep = sweep.every(len(sweep.traversal.views.tensors) + _AXES - 2, rows)

    fields = [{"stride": 0, "size": 1, "taps": 1, "dilation": 1, "low": 0, "high": 1}] * _AXES
    for axis in order:
        window, size = job.windows[axis], job.source_shape[axis]
        low, high = window.counted(size, job.count_padding)
        sizes = {"size": size, "taps": window.taps, "dilation": window.dilation}
        fields = [*fields[1:], {"stride": source.strides[axis], "low": low, "high": high, **sizes}]
    last = job.windows[order[-1]]
    real = value_type(dtype)
    has_max_nan = real == "float" and (target.device.compute_capability or (0, 0)) >= (8, 0)
    prefetches_columns = unrolls and not is_across and not gpu_style(target)
    node = sweep.node(
        name,
        job.kind,
        "reduce/pool.cl",
        _JOB(
            axis=fields,
            source_size=source.tensor.size,
            row_stride=row_strides[0],
            ahead=[
                _bytes_ahead(rows * step * stride * dtype.itemsize)
                for step, stride in zip((1, down.stride), row_strides, strict=True)
            ],
            last_row=(down.outputs - 1) * down.stride - down.before,
        ),
        packets=2 if job.taps * sweep.traversal.width <= 16 and rows == 1 else 1,
        rows=rows,
        read_bytes=footprint(job.source_shape, source),
        defines={
            "AVERAGE": job.average,
            "SAME_COUNT": job.average and job.counts_every_tap,
            "LOWEST": _lowest_in_c(dtype, finite=job.average),
            "REAL": real,
            "MASK": "long" if dtype.itemsize == 8 else "int",
            "AXES": len(order),
            **{f"TAPS{i}": axis["taps"] * unrolls for i, axis in enumerate(fields)},
            "ROWS": rows,
            "ROW_STEP": down.stride if rows > 1 else 1,
            "NEW_COLUMNS": min(last.stride, last.taps) if prefetches_columns else 1,
            "STEP": last.stride * is_across,
            "DILATION": last.dilation * is_across,
            "WHOLE_VECTORS": loads_vectors,
            "BEFORE": last.before * (loads_vectors and gpu_style(target)),
            "HAS_MAX_NAN": has_max_nan,
        },
    )
    tasks.add(node)


def _emit_reduction(tasks: TaskGraph, name: str, job: _Pool, target: Target, split: bool) -> None:
    """The taps become axes of an overlapping view, of a padded copy if need be."""
    source, windows, dtype = job.source, job.windows, job.source.tensor.dtype
    taps = [window.taps for window in windows.values()]
    reduction, after = "mean" if job.average else "max", None
    body: Expression = Operand(0, dtype)
    counts: list[Strided] = []
    if any(map(any, job.padding)):
        sizes = [size + sum(pair) for size, pair in zip(job.source_shape, job.padding, strict=True)]
        padded, _ = results_like(tasks, f"{name}_padded", sizes, [], source, dtype)
        fill = 0 if job.average else _lowest(dtype)
        emit_pad(
            tasks, f"{name}_pad", job.source_shape, job.padding, source, padded, target, value=fill
        )
        source = padded
        if job.average:
            total = accumulator(dtype)
            reduction, body = "sum", cast(body, total)
            after = apply("divide", Operand(2, total), Operand(1, total))
            counts.append(_counts(tasks, f"{name}_counts", job, total))
    steps = [s * (windows[i].stride if i in windows else 1) for i, s in enumerate(source.strides)]
    steps += [source.strides[axis] * window.dilation for axis, window in windows.items()]
    counts, destination = (
        [replace(view, strides=(*view.strides, *[0] * len(taps))) for view in views]
        for views in (counts, [job.destination])
    )
    emit_reduction(
        tasks,
        name,
        shape=[*job.shape, *taps],
        axes=range(len(job.shape), len(steps)),
        reduction=reduction,
        expression=body,
        operands=[replace(source, strides=tuple(steps)), *counts],
        destination=destination[0],
        target=target,
        after=after,
        split=split,
        kind=job.kind,
    )


def _counts(tasks: TaskGraph, name: str, job: _Pool, dtype: DType) -> Strided:
    """A constant with the taps that each window's mean counts."""
    each = []
    for axis, window in job.windows.items():
        starts = np.arange(window.outputs) * window.stride - window.before
        low, high = (
            np.clip(-((starts - edge) // window.dilation), 0, window.taps)
            for edge in window.counted(job.source_shape[axis], job.count_padding)
        )
        each.append(high - low)
    table = reduce(np.multiply.outer, each).astype(dtype)
    strides = dict(zip(job.windows, dense_strides(table.shape), strict=True))
    tensor = tasks.tensor(name, table.shape, dtype, Role.CONSTANT, table.tobytes())
    return Strided(tensor, tuple(strides.get(axis, 0) for axis in range(len(job.shape))))
