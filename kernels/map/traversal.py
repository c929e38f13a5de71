"""The host's half of traversal.cl: which axes walk some views, and how wide their packets are."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from graphconv.kernels.common.divisor import ceil_div, divisor, round_up
from graphconv.kernels.common.dtypes import KERNEL_NAMES
from graphconv.kernels.common.expression import Expression, Operand, operands_of, render, substitute
from graphconv.kernels.common.source import program
from graphconv.kernels.common.strided import (
    VECTOR_BYTES,
    Strided,
    aligned,
    cpu_width,
    gpu_style,
    is_wide,
)
from graphconv.kernels.common.structs import Struct
from graphconv.kernels.common.target import Target
from graphconv.scheduler.plan.tasks import Argument, Program, read, write

MAX_OPERANDS = 8
MAX_NUMBERS = 32
MAX_AXES = 6
"""With no more of these, and 32-bit offsets, the arguments fit any device's 1,024 bytes."""
MOST_GPU_LANES = 8
LEAST_CPU_LANES = 4

_WORDS = {1: "uchar", 2: "ushort", 4: "uint", 8: "uint2", 16: "uint4", 32: "uint8", 64: "uint16"}
_LONG_ROW = 128
"""From this length, a last packet that overlaps wastes little, however wide it is."""


class Axis(NamedTuple):
    length: int
    strides: tuple[int, ...]
    """Of each view, and then of each counter."""

    def every(self, step: int) -> "Axis":
        return Axis(ceil_div(self.length, step), tuple(stride * step for stride in self.strides))


class Counter(NamedTuple):
    """A view with no memory: the kernel wants its offset, such as a coordinate."""

    strides: tuple[int, ...]
    offset: int = 0


def coordinate(rank: int, axis: int, step: int = 1, offset: int = 0) -> Counter:
    return Counter(tuple(step * (i == axis) for i in range(rank)), offset)


def without_axes(view: Strided, axes: Iterable[int]) -> Strided:
    """`view` at index 0 of these axes."""
    dropped = set(axes)
    return replace(view, strides=tuple(s * (i not in dropped) for i, s in enumerate(view.strides)))


def footprint(shape: Sequence[int], view: Strided) -> int:
    """The bytes of a view's distinct cells."""
    cells = math.prod(size for size, stride in zip(shape, view.strides, strict=True) if stride)
    return cells * view.tensor.dtype.itemsize


def renumbered(
    shape: Sequence[int], expressions: Sequence[Expression], operands: Sequence[Strided]
) -> tuple[list[Expression], list[Strided]]:
    """The operands that are read, and the expressions with operand i standing for view i + 1.

    The first expression's largest operand comes first. The operand past the given ones, which is
    the kernel's own value, becomes operand 0. Any further ones keep their numbers.
    """
    leaves = {leaf.index: leaf for e in expressions for leaf in operands_of(e)}
    for index, leaf in leaves.items():
        if index < len(operands) and operands[index].tensor.dtype != leaf.dtype:
            raise ValueError(f"operand {index} is {operands[index].tensor.dtype}, not {leaf.dtype}")
    order = [index for index in leaves if index < len(operands)]
    if first := [leaf.index for leaf in operands_of(expressions[0])]:
        largest = max(first, key=lambda index: footprint(shape, operands[index]))
        order.sort(key=lambda index: index != largest)
    numbers = {len(operands): 0} | {index: view for view, index in enumerate(order, 1)}
    new = {index: Operand(numbers.get(index, index), leaf.dtype) for index, leaf in leaves.items()}
    return [substitute(e, new) for e in expressions], [operands[index] for index in order]


@dataclass(frozen=True)
class Views:
    """What one kernel walks. The destination is view 0."""

    tensors: Sequence[Strided]
    target: Target
    counters: Sequence[Counter] = ()
    pitch: int = 0
    """Divides whatever the kernel itself adds to the offset of view 1."""
    raw: bool = False
    """Whether the cells of views 0 and 1 only move, so that their types do not matter."""

    @property
    def columns(self) -> list[Strided | Counter]:
        return [*self.tensors, *self.counters]

    def axes(
        self, shape: Sequence[int], chosen: Iterable[int], leader: int | None = 0
    ) -> list[Axis]:
        """As few axes as walk the `chosen` ones, but at least one. The innermost comes first.

        Their order is that of the `leader` view's memory, or with None that of the shape.
        """
        columns = self.columns
        axes = [Axis(shape[i], tuple(c.strides[i] for c in columns)) for i in chosen][::-1]
        if leader is not None:
            axes.sort(key=lambda axis: abs(axis.strides[leader]) or math.inf)
        merged: list[Axis] = []
        for axis in axes:
            if axis.length == 1:
                continue
            if merged and merged[-1].every(merged[-1].length).strides == axis.strides:
                merged[-1] = merged[-1]._replace(length=merged[-1].length * axis.length)
            else:
                merged.append(axis)
        return merged or [self.unit]

    @property
    def unit(self) -> Axis:
        return Axis(1, (0,) * len(self.columns))

    def width(self, lane: Axis, axes: Sequence[Axis], leader: int, *, ragged: bool = True) -> int:
        """The lanes in a packet along `lane`, which is one of `axes`."""
        dtypes = [view.tensor.dtype for view in self.tensors]
        if not gpu_style(self.target):
            register = cpu_width(self.target, *dtypes)
            for width in (min(2 * register, 16), register, LEAST_CPU_LANES):
                overlaps = ragged and lane.length >= (_LONG_ROW if width > register else width)
                if overlaps or lane.length % width == 0:
                    return width
            return 1
        width = self._most_gpu_lanes(lane, leader)
        while width > 1 and (lane.length % width or not self.packs(leader, lane, axes, width)):
            width //= 2
        return width

    def skewed_width(self, lane: Axis, axes: Sequence[Axis], leader: int) -> int:
        """The lanes of aligned packets that cover unaligned rows along `lane`, or 0 if none can.

        Every view's rows must start equally far into a packet.
        """
        moving = [view for view in range(len(self.tensors)) if lane.strides[view]]
        if leader not in moving or any(lane.strides[view] != 1 for view in moving):
            return 0
        width = self._most_gpu_lanes(lane, leader)
        starts = [[view.offset for view in self.tensors], *(axis.strides for axis in axes)]
        gaps = (start[view] - start[leader] for start in starts for view in moving)
        return width if aligned(width, *gaps) else 0

    def _most_gpu_lanes(self, lane: Axis, leader: int) -> int:
        sizes = [view.tensor.dtype.itemsize for view in self.tensors]
        widest = max((s for s, step in zip(sizes, lane.strides, strict=False) if step), default=1)
        return min(VECTOR_BYTES // sizes[leader], 2 * VECTOR_BYTES // widest, MOST_GPU_LANES)

    def packs(self, view: int, lane: Axis, axes: Sequence[Axis], width: int) -> bool:
        """Whether one access can take `width` of a view's cells."""
        others = (axis.strides[view] for axis in axes if axis is not lane)
        offsets = (self.tensors[view].offset, self.pitch * (view == 1), *others)
        return lane.strides[view] == 1 and (not gpu_style(self.target) or aligned(width, *offsets))


@cache
def _struct(slots: int, rank: int, numbers: int, wide: bool) -> Struct:
    lengths = {"SLOTS": slots, "RANK": rank, "NUMBERS": numbers}
    return Struct("map/traversal.cl", "Traversal", index_t="long" if wide else "int", **lengths)


@dataclass(frozen=True)
class Traversal:
    views: Views
    axes: Sequence[Axis]
    """The first varies fastest."""
    lane: Axis
    """That one of `axes` along which packets lie."""
    width: int
    parts: int = 1
    """The length of an axis that shares the others' cells out, and so adds none."""
    skewed: bool = False
    stacked: bool = False

    def count(self, axis: Axis) -> int:
        """The steps along an axis."""
        if axis is not self.lane:
            return axis.length
        return ceil_div(axis.length + (self.width - 1) * self.skewed, self.width)

    def packets(self, axes: Iterable[Axis]) -> int:
        return math.prod(map(self.count, axes))

    def launch(
        self,
        path: str,
        count: int,
        expressions: Mapping[str, Expression] | None = None,
        **defines: int | str,
    ) -> tuple[Program, tuple[Argument, ...]]:
        """A program, and the arguments for its VIEW_PARAMETERS. `count` goes to the kernel."""
        destination, *sources = tensors = self.views.tensors
        source, numbers = "", list[int]()
        for name, expression in (expressions or {}).items():
            width = 1 if gpu_style(self.views.target) else self.width
            function = render(expression, name.lower(), (width,))
            views = [operand.index for operand in function.operands]
            values = "".join(f"lanes{v}.part, " if v else "own.part, " for v in views)
            call = f"{name.lower()}_{width}({values}walk->numbers + {len(numbers)})"
            defines[f"{name}_CALL(part)"] = call
            defines[f"{name}_READS(X)"] = " ".join(f"X({v})" for v in views if 0 < v < len(tensors))
            source += function.source
            numbers += function.numbers
        numbers += [0] * (round_up(len(numbers) + 1, 2) - len(numbers))
        cells = self.packets(self.axes) * self.width // self.parts
        extents = (count, cells, *(view.tensor.size for view in tensors))
        starts = (column.offset for column in self.views.columns)
        strides = (stride for axis in self._steps() for stride in axis.strides)
        wide = is_wide(max(map(abs, (*extents, *starts, *strides))), self.views.target)
        defines |= {
            "EACH_VIEW(X)": " ".join(map(self._described, range(len(tensors)))),
            "EACH_SOURCE(X)": " ".join(f"X({view})" for view in range(1, len(tensors))),
            "VIEWS": len(self.lane.strides) + 1,
            "SLOTS": round_up(len(self.lane.strides) + 1, 2),
            "RANK": len(self.axes),
            "MOVES(i)": self._moves(),
            "NUMBERS": len(numbers),
            "WIDTH": self.width,
            "RAGGED": not gpu_style(self.views.target) and self.width > 1,
            "ROUNDS_BFLOAT": (self.views.target.device.compute_capability or (0, 0)) >= (8, 0),
            "SKEWED": self.skewed,
            "STACKED": self.stacked,
            "RESTRICT": "" if any(v.tensor == destination.tensor for v in sources) else "restrict",
            "WIDE": wide,
        }
        code = program(path, **defines)
        arguments: tuple[Argument, ...] = (
            write(destination.tensor, destination.part),
            *(read(view.tensor, view.part) for view in sources),
            self._argument(count, numbers, wide),
        )
        return replace(code, body=source + code.body), arguments

    def _moves(self) -> str:
        """Zero strides save work, but each pattern is a program: only the stable ones count."""
        tensors = len(self.views.tensors)
        text = ""
        for i, axis in enumerate([self.lane, *self.axes], -1):
            strides = (*axis.strides, axis is self.lane)
            is_known = axis is self.lane and self.width > 1
            is_known |= self.stacked and axis is self.axes[-1]
            bits = (
                v for v, stride in enumerate(strides) if stride or (v < tensors and not is_known)
            )
            text += f"(i) == {i} ? {sum(1 << v for v in bits)} : "
        return f"({text}0)"

    def _described(self, view: int) -> str:
        dtype = self.views.tensors[view].tensor.dtype
        name = f"u{8 * dtype.itemsize}" if self.views.raw and view < 2 else KERNEL_NAMES[dtype]
        is_skewed = self.skewed and self.lane.strides[view] == 1
        if self.width == 1 or is_skewed or self.views.packs(view, self.lane, self.axes, self.width):
            lie = "CONTIGUOUS"
        else:
            lie = "SCATTERED" if self.lane.strides[view] else "SAME"
        words = _WORDS[dtype.itemsize * self.width] if gpu_style(self.views.target) else "void"
        return f"X({view}, {name}, {lie}, {words})"

    def _steps(self) -> list[Axis]:
        """The axes as the kernel has them: by packets, and with the counter of lanes."""
        return [
            Axis(axis.length, (*axis.strides, axis is self.lane))
            .every(self.width if axis is self.lane else 1)
            ._replace(length=self.count(axis))
            for axis in self.axes
        ]

    def _argument(self, count: int, numbers: list[int], wide: bool) -> np.void:
        slots = round_up(len(self.lane.strides) + 1, 2)

        def filled(values: Sequence[int]) -> list[int]:
            return [*values, *[0] * (slots - len(values))]

        return _struct(slots, len(self.axes), len(numbers), wide)(
            start=filled([column.offset for column in self.views.columns]),
            lane_stride=filled([*self.lane.strides, 1]),
            size=filled([view.tensor.size for view in self.views.tensors]),
            lane_count=self.lane.length,
            count=count,
            axis=[
                {"count": length, "stride": filled(strides), "radix": divisor(min(length, 2**30))}
                for length, strides in self._steps()
            ],
            numbers=numbers,
        )


def padded(axes: Sequence[Axis], rank: int) -> list[Axis]:
    """At least `rank` axes. Shapes that differ in which axes merge then share a program."""
    return [*axes, *(Axis(1, (0,) * len(axes[0].strides)) for _ in range(rank - len(axes)))]
