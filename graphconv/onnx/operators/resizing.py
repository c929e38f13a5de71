"""Resize: one kernel for the usual kinds, and weighted gathers along each axis for the rest."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from graphconv.graph.building.checks import any_shape
from graphconv.kernels.common.dtypes import is_float
from graphconv.kernels.map.sampling import COORDINATES, MODES, ROUNDINGS, Sampling
from graphconv.onnx.builder import Builder, Value
from graphconv.onnx.network import Array
from graphconv.onnx.operators.table import axes_of, operator
from graphconv.problem.limits import check_limit

_CROP = "tf_crop_and_resize"
_KERNEL_SHARPNESS = -0.75
_MOST_WEIGHTS = 1 << 24
"""On one axis."""


@dataclass(frozen=True)
class _Filter:
    mode: str
    rounding: str
    sharpness: float = _KERNEL_SHARPNESS
    antialias: int = 0
    exclude_outside: int = 0

    def taps(self, positions: Array, inputs: int, scale: float) -> tuple[Array, Array]:
        """For each position, the cells that it blends and their weights."""
        stretch = max(1 / scale, 1) if self.antialias else 1
        reach = math.ceil(stretch * (1 if self.mode == "linear" else 2))
        check_limit("weights on an axis", 2 * reach * positions.size, _MOST_WEIGHTS, "use steps")
        cells = np.floor(positions)[:, None] + np.arange(1 - reach, reach + 1)
        gap, a = np.abs(cells - positions[:, None]) / stretch, self.sharpness
        if self.mode == "linear":
            weights = np.maximum(1 - gap, 0)
        else:
            near, far = ((a + 2) * gap - (a + 3)) * gap**2 + 1, a * (gap - 1) * (gap - 2) ** 2
            weights = np.select([gap <= 1, gap < 2], [near, far])
        if self.exclude_outside:
            weights = weights * ((cells >= 0) & (cells < inputs))
        totals = weights.sum(1, keepdims=True)
        return cells, weights / np.where(totals == 0, 1, totals)

    def nearest(self, positions: Array) -> Array:
        half = 0.5 * self.rounding.startswith("round")
        is_down = self.rounding in ("floor", "round_prefer_ceil")
        return np.asarray(np.floor(positions + half) if is_down else np.ceil(positions - half))


@operator(
    "Resize Upsample",
    reads="first scales sizes",
    mode=MODES,
    nearest_mode=ROUNDINGS,
    coordinate_transformation_mode=(*COORDINATES, _CROP, "tf_half_pixel_for_nn"),
    keep_aspect_ratio_policy=("stretch", "not_larger", "not_smaller"),
)
def resize(
    b: Builder,
    x: Value,
    first: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    mode: str,
    coordinate_transformation_mode: str = "asymmetric",
    nearest_mode: str = "floor",
    axes: list[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    cubic_coeff_a: float = _KERNEL_SHARPNESS,
    antialias: int = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
) -> Value:
    """`first` is the region from opset 11 on, and the scales before it."""
    rule, axes = coordinate_transformation_mode, axes_of(axes or range(x.ndim), x.ndim)
    scales = first if b.node.opset < 11 and scales is None else scales
    old = [x.shape[axis] for axis in axes]
    new, factors = _targets(b, old, scales, b.integers(sizes, "sizes"), keep_aspect_ratio_policy)
    targets = dict(zip(axes, zip(new, factors, strict=True), strict=True))
    whole = [targets.get(axis, (size, None)) for axis, size in enumerate(x.shape)]
    shape = any_shape("the result's shape", [size for size, _ in whole])
    if not math.prod(shape):
        return np.zeros(shape, x.dtype)
    moved = [axis for axis in range(x.ndim) if whole[axis] != (x.shape[axis], None)]
    shrinks = {axis for axis in moved if (whole[axis][1] or shape[axis] / x.shape[axis]) < 1}
    is_old = b.node.opset < 11 and bool(shrinks)  # it rounds up where it shrinks
    kind = _Filter(mode, nearest_mode, cubic_coeff_a, antialias * bool(shrinks), exclude_outside)
    is_plain = kind == _Filter(mode, nearest_mode) and (mode == "nearest" or is_float(x.dtype))
    if is_plain and rule in COORDINATES and not is_old and 3 <= x.ndim <= 5:
        for layout, spatial in (("NCHW", range(2, x.ndim)), ("NHWC", range(1, x.ndim - 1))):
            if set(moved) <= set(spatial):
                cells, by = zip(*(whole[axis] for axis in spatial), strict=True)
                if all(by) or not any(by):
                    options = {"coordinates": rule, "rounding": nearest_mode, "layout": layout}
                    return b.resize(x, cells, mode=mode, scale=by[0] and by, **options)
    region = b.known(first, "roi").reshape(2, len(axes)) if rule == _CROP else None
    y = x if mode == "nearest" or is_float(x.dtype) else b.cast(x, np.float64)
    for axis in moved if rule in COORDINATES else axes:
        (size, scale), inputs = whole[axis], x.shape[axis]
        check_limit("cells on a resized axis", size, _MOST_WEIGHTS, "resize it in pieces")
        ends = None if region is None else region[:, axes.index(axis)].astype(float)
        positions = _positions(inputs, size, scale, rule, ends)
        used = _Filter(mode, "ceil") if is_old and axis in shrinks else kind
        y = _resampled(b, y, axis, positions, scale or size / inputs, used)
        if ends is not None and (outside := (positions < 0) | (positions > inputs - 1)).any():
            y = b.where(outside.reshape(-1, *[1] * (x.ndim - 1 - axis)), extrapolation_value, y)
    return b.cast(y, x.dtype)


def _targets(
    b: Builder, old: list[int], scales: Any, sizes: list[int], policy: str
) -> tuple[list[int], list[float | None]]:
    """The new sizes, and the scales where they are not the ratios of the sizes."""
    given: Any = [] if scales is None else b.known(scales, "scales").astype(np.float32).ravel()
    if len(sizes or given) != len(old) or not all(0 < scale < math.inf for scale in given):
        raise ValueError(f"it takes {len(old)} sizes or as many positive scales")
    if not sizes:
        ratios = [_meant(scale) for scale in given]
        sizes = [int(np.float32(n) * scale) for n, scale in zip(old, given, strict=True)]
    elif policy == "stretch":
        return sizes, [None] * len(old)
    else:
        ratios = [(min if policy == "not_larger" else max)(map(Fraction, sizes, old))] * len(old)
        sizes = [math.floor(n * ratios[0] + Fraction(1, 2)) for n in old]
    triples = zip(old, sizes, ratios, strict=True)
    return sizes, [None if n * ratio == size else float(ratio) for n, size, ratio in triples]


def _meant(scale: np.float32) -> Fraction:
    """The float32 nearest to 1/3 stands for 1/3, or cells on a tie would go the wrong way."""
    exact = Fraction(float(scale))
    simple = exact.limit_denominator(1000)
    return simple if np.float32(simple) == scale else exact


def _positions(inputs: int, size: int, scale: float | None, rule: str, ends: Array | None) -> Array:
    if ends is not None:
        shares = np.arange(size) / (size - 1) if size > 1 else np.full(size, 0.5)
        return np.asarray((ends[0] + shares * (ends[1] - ends[0])) * (inputs - 1))
    if rule == "tf_half_pixel_for_nn":
        return Sampling(inputs, size, "half_pixel", scale).positions() + 0.5
    return Sampling(inputs, size, rule, scale).positions()


def _resampled(
    b: Builder, x: Value, axis: int, positions: Array, scale: float, kind: _Filter
) -> Value:
    def at(cells: Array) -> Value:
        return b.take(x, np.clip(cells, 0, x.shape[axis] - 1).astype(np.int64), axis)

    if kind.mode == "nearest":
        return at(kind.nearest(positions))
    cells, weights = kind.taps(positions, x.shape[axis], scale)
    weights = weights.reshape(*weights.shape, *[1] * (x.ndim - 1 - axis)).astype(x.dtype)
    return b.sum(b.multiply(at(cells), weights), axis + 1)
