"""The nodes of a widening convolution and the depthwise one after it, as one launch on a CPU."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from graphconv.kernels.common.divisor import ceil_div
from graphconv.kernels.common.dtypes import FLOAT32
from graphconv.kernels.common.expression import Expression, render
from graphconv.kernels.common.source import program
from graphconv.kernels.common.strided import Strided, cpu_width, gpu_style, memory_time_s
from graphconv.kernels.common.structs import Struct
from graphconv.kernels.common.target import Target
from graphconv.kernels.common.window import Window
from graphconv.kernels.fused.numbers import has_few_numbers, padded_numbers
from graphconv.kernels.move.copy import emit_copy
from graphconv.scheduler.plan.tasks import Node, TaskGraph, Tensor, read, write

_JOB = Struct("fused/expansion.cl", "Job")
_TAPS = (3, 5, 7)
_STEM_TAPS = (3,)
_NO_STEM = Window(0, 0, taps=0)
_MOST_CHANNELS = 256
"""A slice of their weights stays in the nearest cache."""
_LARGEST_SIZE = 1 << 20
_RING_BYTES = 64 << 10
_LEAST_ROWS = 4
_TILE_TERMS = 1 << 16
"""What it costs to start a work-item, in multiply-adds."""
_EFFICIENCY = 0.7


@dataclass(frozen=True)
class Expansion:
    samples: int
    channels: int
    """The terms of each of the first convolution's sums."""
    features: int
    windows: tuple[Window, Window]
    expanded: Expression
    """The activation of the first convolution."""
    filtered: Expression
    """That of the depthwise one."""
    stem: tuple[Window, Window] | None = None
    """The first convolution's windows, over a channels-first x. None if it is 1x1."""

    @property
    def flops(self) -> int:
        down, across = self.windows
        terms = down.size * across.size * self.channels
        terms += down.positions * across.positions * down.taps * across.taps
        return 2 * self.samples * self.features * terms

    def suits(self, target: Target) -> bool:
        """Each slice of the features reads x again, so that must be the narrower."""
        return (
            not gpu_style(target)
            and self.expanded.dtype == self.filtered.dtype == FLOAT32
            and self.samples > 0
            and 0 < self.channels <= min(self.features, _MOST_CHANNELS)
            and self.features >= 2 * cpu_width(target, FLOAT32)
            and _are_plain(self.windows, _TAPS)
            and (not self.stem or _are_plain(self.stem, _STEM_TAPS))
            and has_few_numbers(self.expanded, self.filtered)
            and _Blocking(self, target).widest_box > 0
        )


class ExpansionTensors(NamedTuple):
    """All are whole. Weights end in their features, and images but a stem's x in channels."""

    x: Tensor
    first: Tensor
    first_bias: Tensor | None
    second: Tensor
    second_bias: Tensor | None
    y: Tensor


def _are_plain(windows: tuple[Window, Window], taps: tuple[int, ...]) -> bool:
    down, across = windows
    is_square = (down.taps, down.stride) == (across.taps, across.stride)
    return is_square and down.taps in taps and down.stride <= 2 and all(map(_is_plain, windows))


def _is_plain(window: Window) -> bool:
    """Among other things, no window lies wholly in the padding."""
    last = (window.positions - 1) * window.stride - window.padding
    return (
        window.dilation == 1
        and 0 <= window.padding < window.taps
        and last < window.size <= _LARGEST_SIZE
        and min(window.positions, window.size) > 0
    )


class _Blocking:
    def __init__(self, expansion: Expansion, target: Target) -> None:
        self._expansion, self._cores = expansion, target.device.compute_units
        self.width = width = cpu_width(target, FLOAT32)
        self.pixels = 7 if width == 16 else 4  # with 32 registers, and with 16
        features, (_, across) = expansion.features, expansion.windows
        fitting = (count for count in (3, 2) if count * width <= features)
        self.vectors = min(fitting, key=lambda count: count * ceil_div(features, count * width))
        self.slice = self.vectors * width
        self.slices = ceil_div(features, self.slice)
        pixel_bytes = self.slice * FLOAT32.itemsize
        stem = expansion.stem[1] if expansion.stem else None
        self.lines = expansion.channels // stem.taps if stem else 0
        step, slack = (stem.stride, self.pixels * stem.stride + stem.taps) if stem else (0, 0)
        line_bytes = self.lines * FLOAT32.itemsize
        room = target.device.local_bytes - 2 * pixel_bytes - slack * line_bytes
        column_bytes = pixel_bytes * (across.taps + 1)
        self.ring_columns = min(
            _RING_BYTES // column_bytes, room // (column_bytes + step * line_bytes)
        )
        self.pitch = self.ring_columns * step + slack
        positions = (self.ring_columns - across.taps) // across.stride + 1
        self.widest_box = positions // self.pixels * self.pixels

    def box(self) -> tuple[int, int]:
        """As large as the ring and the cores allow, as neighbours both expand their border."""
        down, across = self._expansion.windows
        strips = ceil_div(across.positions, self.widest_box)
        columns = ceil_div(across.positions, strips * self.pixels) * self.pixels
        bands = range(1, min(max(down.positions // _LEAST_ROWS, 1), 4 * self._cores) + 1)
        return min(((ceil_div(down.positions, n), columns) for n in bands), key=self.core_terms)

    def tiles(self, box: tuple[int, int]) -> int:
        pairs = zip(self._expansion.windows, box, strict=True)
        boxes = math.prod(ceil_div(window.positions, count) for window, count in pairs)
        return self._expansion.samples * boxes * self.slices

    def core_terms(self, box: tuple[int, int]) -> float:
        """The multiply-adds of the busiest core. One wakes late, which costs half a tile."""
        expansion = self._expansion
        pairs = zip(expansion.windows, box, strict=True)
        pixels = math.prod(min((n - 1) * w.stride + w.taps, w.size) for w, n in pairs)
        terms = pixels * expansion.channels + math.prod(box) * expansion.windows[0].taps ** 2
        turns = ceil_div(self.tiles(box), self._cores) + 0.5
        return turns * (terms * self.slice + _TILE_TERMS)


def emit_expansion(
    tasks: TaskGraph, expansion: Expansion, tensors: ExpansionTensors, target: Target
) -> None:
    blocking, (down, across) = _Blocking(expansion, target), expansion.windows
    box, (rows, columns) = blocking.box(), expansion.stem or (_NO_STEM, _NO_STEM)
    job = _JOB(
        down=_axis_fields(down, box[0]),
        across=_axis_fields(across, box[1]),
        height=rows.size,
        width=columns.size,
        top=rows.padding,
        left=columns.padding,
        channels=expansion.channels,
        features=expansion.features,
        slices=blocking.slices,
        has_first_bias=tensors.first_bias is not None,
        has_second_bias=tensors.second_bias is not None,
        first_numbers=padded_numbers(expansion.expanded),
        second_numbers=padded_numbers(expansion.filtered),
    )
    code = program(
        "fused/expansion.cl",
        WIDTH=blocking.width,
        VECTORS=blocking.vectors,
        PIXELS=blocking.pixels,
        TAPS=down.taps,
        STRIDE=down.stride,
        RING_COLUMNS=blocking.ring_columns,
        STEM_TAPS=rows.taps,
        STEM_STRIDE=rows.stride,
        LINES=blocking.lines,
        PITCH=blocking.pitch,
    )
    for name, activation in (("expanded", expansion.expanded), ("filtered", expansion.filtered)):
        code = render(activation, name, (blocking.width,)).prepended_to(code)
    *inputs, y = tensors._replace(first=_packed(tasks, tensors.first, expansion, blocking, target))
    arguments = (*(read(tensor) if tensor else None for tensor in inputs), write(y), job)
    core_flops = _EFFICIENCY * target.flops / target.device.compute_units
    time_s = max(2 * blocking.core_terms(box) / core_flops, memory_time_s(tensors.y.nbytes, target))
    sizes = (blocking.tiles(box),), (1,)
    tasks.add(Node("expansion", "expansion", code, "expand_and_filter", arguments, *sizes, time_s))


def _axis_fields(window: Window, box: int) -> dict[str, int]:
    sizes = {"size": window.size, "padding": window.padding, "positions": window.positions}
    return sizes | {"box": box, "boxes": ceil_div(window.positions, box)}


def _packed(
    tasks: TaskGraph, weights: Tensor, expansion: Expansion, blocking: _Blocking, target: Target
) -> Tensor:
    """Each slice's weights in one run of memory. The last slice ends with the features."""
    channels, features, lanes = expansion.channels, expansion.features, blocking.slice
    panels = tasks.temporary("panels", (blocking.slices, channels, lanes), FLOAT32)
    whole = features // lanes
    runs = [("pack", whole, 0, 0)]
    runs += [("pack_last", 1, features - lanes, whole * channels * lanes)] * bool(features % lanes)
    for name, count, start, offset in runs:
        source = Strided(weights, (lanes, features, 1), start)
        place = Strided(panels, (channels * lanes, lanes, 1), offset)
        emit_copy(tasks, name, (count, channels, lanes), source, place, target)
    return panels
