"""One convolution in one direction, checked and in normal form."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Never

from graphconv.errors import ProblemError
from graphconv.kernels.common.divisor import ceil_div
from graphconv.kernels.common.dtypes import INT8, INT32
from graphconv.kernels.common.expression import ACTIVATIONS
from graphconv.problem import options
from graphconv.problem.keywords import check_keywords
from graphconv.problem.limits import (
    MAX_ELEMENTS,
    MAX_EXTENT,
    MAX_INT8_TERMS,
    MAX_PIXELS,
    MAX_TILES,
    check_limit,
)
from graphconv.problem.options import (
    Activation,
    Layout,
    LayoutName,
    Padding,
    PerAxis,
    Shape,
    channels_first,
    in_layout,
)
from graphconv.scheduler.plan.tasks import DType

DIRECTIONS = ("forward", "backward_data", "backward_weights")


@dataclass(frozen=True, init=False)
class Problem:
    """The shapes, type and options of a convolution. Equivalent spellings give equal problems.

    `input_shape` is that of x and `weight_shape` that of w, each in its layout's own order,
    whatever the direction. Anything that makes no sense raises `ProblemError`.
    """

    direction: str
    input_shape: Shape
    weight_shape: Shape
    dtype: DType
    stride: Shape
    padding: tuple[tuple[int, int], ...]
    """(before, after) on each spatial axis."""
    dilation: Shape
    groups: int
    transposed: bool
    output_padding: Shape
    layout: tuple[LayoutName, LayoutName, LayoutName]
    """Of x, w and y: each "NCHW" or "NHWC", whatever the rank."""
    bias: bool
    activation: Activation | None

    def __init__(
        self,
        direction: str,
        input_shape: Shape,
        weight_shape: Shape,
        dtype: Any = "float32",
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        transposed: bool = False,
        output_padding: PerAxis = 0,
        layout: Layout = "NCHW",
        bias: bool = False,
        activation: Activation | None = None,
        **unknown: Never,
    ) -> None:
        check_keywords("Problem", unknown, self.__dataclass_fields__.keys())
        input_shape = options.tensor_shape("input_shape", input_shape, batched=True)
        weight_shape = options.tensor_shape("weight_shape", weight_shape, batched=False)
        if len(input_shape) != len(weight_shape):
            raise ProblemError(
                f"input_shape {input_shape} and weight_shape {weight_shape} differ in length; "
                "give both the same spatial axes, and x a batch axis"
            )
        rank = len(input_shape) - 2
        vars(self).update(
            direction=options.one_of("direction", direction, DIRECTIONS),
            input_shape=input_shape,
            weight_shape=weight_shape,
            dtype=options.element_type(dtype),
            stride=options.per_axis("stride", stride, rank, 1),
            dilation=options.per_axis("dilation", dilation, rank, 1),
            groups=options.integer("groups", groups, 1),
            transposed=options.flag("transposed", transposed),
            output_padding=options.per_axis("output_padding", output_padding, rank, 0),
            layout=options.layout_triple(layout),
            bias=options.flag("bias", bias),
            activation=options.one_of("activation", activation, (None, *ACTIVATIONS)),
        )
        vars(self)["padding"] = self._normal_padding(padding)
        self._check_direction()
        self._check_channels()
        self._check_output_padding()
        self._check_extents()
        if self.dtype == INT8:
            self._check_int8()

    @property
    def rank(self) -> int:
        """The number of spatial axes."""
        return len(self.input_shape) - 2

    @cached_property
    def output_shape(self) -> Shape:
        """The shape of y and dy, in their layout's order."""
        return in_layout(self._y, self.layout[2])

    @property
    def flops(self) -> int:
        """Twice the multiply-adds, those with padding included."""
        positions = (self._x if self.transposed else self._y)[2:]
        return 2 * self.input_shape[0] * math.prod(positions) * math.prod(self.weight_shape)

    @property
    def operands(self) -> dict[str, tuple[Shape, DType]]:
        """The shape and type of each operand by name, in the order that a plan takes them."""
        x, w = (self.input_shape, self.dtype), (self.weight_shape, self.dtype)
        if self.direction == "forward":
            bias = {"bias": (self._y[1:2], self.result[2])} if self.bias else {}
            return {"x": x, "w": w, **bias}
        dy = (self.output_shape, self.dtype)
        return {"dy": dy, "w": w} if self.direction == "backward_data" else {"x": x, "dy": dy}

    @property
    def result(self) -> tuple[str, Shape, DType]:
        """The result's name, shape and type."""
        if self.direction == "forward":
            return "y", self.output_shape, INT32 if self.dtype == INT8 else self.dtype
        if self.direction == "backward_data":
            return "dx", self.input_shape, self.dtype
        return "dw", self.weight_shape, self.dtype

    @cached_property
    def command(self) -> str:
        """A driver line that `from_command` turns back into this problem."""
        from graphconv.problem.command import format_command  # which imports this module

        return format_command(self)

    @staticmethod
    def from_command(line: str) -> list["Problem"]:
        """The problems of a driver line, one for each of its directions."""
        from graphconv.problem.command import parse_command

        return parse_command(line)

    @cached_property
    def _x(self) -> Shape:
        return channels_first(self.input_shape, self.layout[0])

    @cached_property
    def _w(self) -> Shape:
        return channels_first(self.weight_shape, self.layout[1])

    @property
    def _windows(self) -> Shape:
        """The cells that the dilated filter spans."""
        return tuple((r - 1) * d + 1 for r, d in zip(self._w[2:], self.dilation, strict=True))

    @cached_property
    def _y(self) -> Shape:
        x, w = self._x, self._w
        paddings = map(sum, self.padding)
        axes = zip(x[2:], self._windows, self.stride, paddings, self.output_padding, strict=True)
        if self.transposed:
            sizes = ((h - 1) * s + window - pad + extra for h, window, s, pad, extra in axes)
            return (x[0], w[1] * self.groups, *sizes)
        return (x[0], w[0], *((h + pad - window) // s + 1 for h, window, s, pad, _ in axes))

    def _normal_padding(self, padding: Padding) -> tuple[tuple[int, int], ...]:
        if not isinstance(padding, str):
            return options.explicit_padding(padding, self.rank)
        if padding == "valid":
            return ((0, 0),) * self.rank
        if padding != "same":
            raise ProblemError(
                f"padding is {options.shown(padding)}; use 'valid', 'same', an integer, "
                "or an integer or (before, after) for each axis"
            )
        if self.transposed:
            raise ProblemError("padding is 'same', but transposed is True; give it in cells")
        totals = (
            max((ceil_div(size, stride) - 1) * stride + window - size, 0)
            for size, stride, window in zip(self._x[2:], self.stride, self._windows, strict=True)
        )
        return tuple((total // 2, total - total // 2) for total in totals)

    def _check_direction(self) -> None:
        if self.direction == "forward":
            return
        if self.dtype == INT8:
            raise ProblemError(
                f"dtype is int8, which runs forward only; cast to float32 for {self.direction}"
            )
        if self.bias:
            raise ProblemError(
                f"bias is True, but {self.direction} takes no bias; leave it out, "
                "and get its gradient from backward_bias"
            )
        if self.activation:
            raise ProblemError(
                f"activation is {self.activation!r}, but {self.direction} applies none; "
                "leave it out, and pass the gradient before the activation as dy"
            )

    def _check_int8(self) -> None:
        if self.activation not in (None, "relu"):
            raise ProblemError(
                f"activation is {self.activation!r}, but int8 takes only 'relu'; "
                "cast the result to a float type first"
            )
        channels, taps = self._w[1], self._w[2:]
        if self.transposed:  # a cell meets only some of the taps
            axes = zip(taps, self.stride, self.dilation, strict=True)
            taps = tuple(ceil_div(count, s // math.gcd(s, d)) for count, s, d in axes)
            channels = self._w[0] // self.groups
        # Taps in the padding add nothing.
        terms = channels * math.prod(map(min, taps, self._x[2:]))
        what = f"int8 terms in one sum over weight_shape {self.weight_shape}"
        remedy = "the sum could leave int32, so cast to float64, or split the channels"
        check_limit(what, terms, MAX_INT8_TERMS, remedy)

    def _check_channels(self) -> None:
        channels, (first, second, *_) = self._x[1], self._w
        x = f"input_shape {self.input_shape} in {self.layout[0]}"
        w = f"weight_shape {self.weight_shape} in {self.layout[1]}"
        if channels % self.groups:
            raise ProblemError(
                f"groups is {self.groups}, which does not divide the {channels} channels of {x}; "
                "use a divisor of both channel counts"
            )
        taken = first if self.transposed else second * self.groups
        if taken != channels:
            form = ("C", "K/groups") if self.transposed else ("K", "C/groups")
            order = in_layout((0, 1, 2), self.layout[1])
            raise ProblemError(
                f"{x} has {channels} channels, but {w} with groups={self.groups} takes {taken}; "
                f"give w as ({', '.join((*form, '...')[i] for i in order)}), or check the layout"
            )
        if first % self.groups:
            raise ProblemError(
                f"groups is {self.groups}, which does not divide the {first} filters of {w}; "
                "use a divisor of both channel counts"
            )

    def _check_output_padding(self) -> None:
        if any(self.output_padding) and not self.transposed:
            raise ProblemError(
                f"output_padding is {self.output_padding}, but transposed is False; "
                "leave it out, or set transposed=True"
            )
        bounds = tuple(map(max, self.stride, self.dilation))
        if any(extra >= bound for extra, bound in zip(self.output_padding, bounds, strict=True)):
            raise ProblemError(
                f"output_padding is {self.output_padding}; keep it below the larger of "
                f"the stride and the dilation on each axis, {bounds}"
            )

    def _check_extents(self) -> None:
        x, w, y = self._x, self._w, self._y
        if min(y[2:]) < 1:
            remedy = "use less padding" if self.transposed else "pad more, or use a smaller filter"
            raise ProblemError(
                f"the output has no cells: an input of {x[2:]} with padding {self.padding} and a "
                f"dilated filter of {self._windows} gives {y[2:]}; {remedy}"
            )
        for size, pair in zip((y if self.transposed else x)[2:], self.padding, strict=True):
            what = f"cells on an axis of {size} with padding {pair}"
            check_limit(what, size + sum(pair), MAX_EXTENT, "convolve the axis in pieces")
        for name, given, shape in (
            ("input_shape", self.input_shape, x),
            ("weight_shape", self.weight_shape, w),
            ("the output's shape", self.output_shape, y),
        ):
            remedy = "convolve it in pieces"
            check_limit(f"channels of {name} {given}", shape[1], MAX_EXTENT, remedy)
            check_limit(f"pixels of {name} {given}", math.prod(shape[2:]), MAX_EXTENT, remedy)
            check_limit(f"elements of {name} {given}", math.prod(shape), MAX_ELEMENTS, remedy)
        pixels = x[0] * max(math.prod(x[2:]), math.prod(y[2:]))
        check_limit(f"pixels in the batch of {x[0]}", pixels, MAX_PIXELS, "use a smaller batch")
        terms = max(w[0] // self.groups, w[1]) * math.prod(w[2:])
        what = f"terms in one sum over weight_shape {self.weight_shape}"
        check_limit(what, terms, MAX_EXTENT, "use a smaller filter")
        if self.direction == ("forward" if self.transposed else "backward_data"):
            axes = zip(self.stride, self.dilation, w[2:], strict=True)
            tiles = math.prod(min(s // math.gcd(s, d), taps) for s, d, taps in axes)
            what = f"tiles for stride {self.stride} and a filter of {w[2:]}"
            if (slices := ceil_div(pixels, MAX_EXTENT)) > 1:
                what, tiles = f"{what}, in {slices} slices of the batch", tiles * slices
            check_limit(what, tiles, MAX_TILES, "use a smaller stride, or split the filter")
