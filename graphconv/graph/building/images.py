"""The methods that resample the spatial axes of images: pools and resizing."""

import math
from collections.abc import Sequence
from typing import Any, TypedDict, TypeVar, Unpack

from graphconv.errors import ProblemError
from graphconv.graph.building import checks
from graphconv.graph.building.core import GraphCore
from graphconv.graph.operations.resampling import Pool, Resize
from graphconv.graph.tensor import GraphTensor
from graphconv.kernels.common.divisor import ceil_div
from graphconv.kernels.common.dtypes import FLOAT64
from graphconv.kernels.map.sampling import COORDINATES, MODES, ROUNDINGS, Sampling
from graphconv.kernels.reduce.pool import PoolAxis
from graphconv.problem import options
from graphconv.problem.keywords import check_keywords, lists_options
from graphconv.problem.limits import MAX_EXTENT, check_limit
from graphconv.problem.options import LayoutName, Padding, PerAxis, Shape, shown

T = TypeVar("T")


class PoolOptions(TypedDict, total=False):
    stride: PerAxis | None
    padding: Padding
    dilation: PerAxis
    ceil_mode: bool
    layout: LayoutName
    name: str | None


_lists_pool_options = lists_options(
    stride=(None, "An integer, or one for each spatial axis; by default, the size"),
    padding=(0, "An integer, or an integer or (before, after) for each axis"),
    layout=("NCHW", '"NCHW" or "NHWC"'),
    ceil_mode=(False, "Whether a last window that starts inside and ends past the padding counts"),
)


class Images(GraphCore):
    @_lists_pool_options
    def max_pool(
        self, x: GraphTensor, size: PerAxis, **options: Unpack[PoolOptions]
    ) -> GraphTensor:
        """The largest cell of each window, or NaN if it holds one."""
        return self._pool("max", x, size, True, options)

    @_lists_pool_options
    def average_pool(
        self,
        x: GraphTensor,
        size: PerAxis,
        *,
        count_include_pad: bool = True,
        **options: Unpack[PoolOptions],
    ) -> GraphTensor:
        """The mean of each window. Padding counts as zeros, if `count_include_pad`."""
        return self._pool("average", x, size, count_include_pad, options)

    def resize(
        self,
        x: GraphTensor,
        size: PerAxis,
        *,
        mode: str = "nearest",
        align_corners: bool | None = False,
        layout: LayoutName = "NCHW",
        coordinates: str | None = None,
        scale: Sequence[float] | None = None,
        rounding: str = "floor",
        name: str | None = None,
    ) -> GraphTensor:
        """x with `size` cells on its spatial axes, by "nearest", "linear" or "cubic".

        `coordinates`, `scale` and `rounding` choose ONNX's ways in place of PyTorch's.
        """
        with self._step(name, "resize") as step:
            x, layout = step.own("x", x), options.single_layout(layout)
            blends = options.one_of("mode", mode, MODES) != "nearest"
            (checks.check_float if blends else checks.check_computable)("resize", "x", x.dtype)
            batch, channels, *cells = _image_shape(x, layout)
            sizes = options.per_axis("size", size, len(cells), 1)
            usual = "half_pixel" if blends else "asymmetric"
            if align_corners is not None and options.flag("align_corners", align_corners):
                usual = "align_corners"
            rule = options.one_of("coordinates", coordinates or usual, COORDINATES)
            axes = zip(cells, sizes, _scales(scale, len(cells)), strict=True)
            samplings = [Sampling(old, new, rule, by) for old, new, by in axes]
            outputs = step.value(options.in_layout((batch, channels, *sizes), layout), x.dtype)
            settings = (
                _spatial(samplings, layout),
                mode,
                options.one_of("rounding", rounding, ROUNDINGS),
            )
            return step.result(Resize(step.name, (x,), outputs, *settings))

    def _pool(
        self, mode: str, x: GraphTensor, size: PerAxis, counts_padding: bool, given: PoolOptions
    ) -> GraphTensor:
        kind = f"{mode}_pool"
        check_keywords(f"Graph.{kind}", given, PoolOptions.__optional_keys__)
        with self._step(given.get("name"), kind) as step:
            x, layout = step.own("x", x), options.single_layout(given.get("layout", "NCHW"))
            (checks.check_computable if mode == "max" else checks.check_float)(kind, "x", x.dtype)
            batch, channels, *cells = _image_shape(x, layout)
            windows = _windows(cells, size, given)
            shape = (batch, channels, *(window.outputs for window in windows))
            outputs = step.value(options.in_layout(shape, layout), x.dtype)
            counts = options.flag("count_include_pad", counts_padding)
            return step.result(
                Pool(step.name, (x,), outputs, _spatial(windows, layout), mode, counts)
            )


def _image_shape(x: GraphTensor, layout: str) -> Shape:
    return options.channels_first(options.tensor_shape("x's shape", x.shape, batched=True), layout)


def _spatial(axes: Sequence[T], layout: str) -> tuple[T | None, ...]:
    return (None, None, *axes) if layout == "NCHW" else (None, *axes, None)


def _scales(scale: Any, rank: int) -> list[float | None]:
    if scale is None:
        return [None] * rank
    given = scale if options.is_sequence(scale) else [scale] * rank
    factors = [checks.number("scale", factor, FLOAT64).value for factor in given]
    if len(factors) != rank or not all(0 < factor < math.inf for factor in factors):
        raise ProblemError(
            f"scale is {shown(scale)}; give a positive number for each of {rank} axes"
        )
    return [*factors]


def _windows(cells: Sequence[int], size: Any, given: PoolOptions) -> list[PoolAxis]:
    rank, stride = len(cells), given.get("stride")
    sizes = options.per_axis("size", size, rank, 1)
    strides = sizes if stride is None else options.per_axis("stride", stride, rank, 1)
    dilations = options.per_axis("dilation", given.get("dilation", 1), rank, 1)
    paddings = options.explicit_padding(given.get("padding", 0), rank)
    rounds_up = options.flag("ceil_mode", given.get("ceil_mode", False))
    check_limit(f"cells of size {sizes}", math.prod(sizes), MAX_EXTENT, "pool in two steps")
    windows = []
    for count, taps, step, gap, (before, after) in zip(
        cells, sizes, strides, dilations, paddings, strict=True
    ):
        span, padded = (taps - 1) * gap + 1, before + count + after
        if max(before, after) >= span or (gap > count and before):
            raise ProblemError(
                f"padding is {paddings}, so a window of size {sizes} could hold nothing else; "
                "use less padding"
            )
        if padded + (step - 1) * rounds_up < span:
            raise ProblemError(
                f"size {sizes} exceeds an input of {tuple(cells)} with padding {paddings}; "
                "use a smaller window, or check the layout"
            )
        check_limit("cells on a padded axis", max(padded, span), MAX_EXTENT, "pool it in pieces")
        outputs = (padded - span) // step + 1
        if rounds_up:
            outputs = min(ceil_div(padded - span, step) + 1, ceil_div(before + count, step))
        taps = min(taps, (padded - 1) // gap + 1)  # those past the padding never count
        windows.append(PoolAxis(outputs, taps, step, gap, before, after))
    return windows
