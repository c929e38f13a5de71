"""Gives an image of few channels one long run of channels for each window, for tensor cores.

x is unfolded along its last axis into lines, and stored so that the lines of successive rows
follow each other. The runs of neighbouring windows then overlap, and the GEMM has one tap.
"""

import math
from dataclasses import replace

from graphconv.kernels.common.divisor import round_up
from graphconv.kernels.common.dtypes import INT8
from graphconv.kernels.common.strided import Strided, dense_strides
from graphconv.kernels.common.target import Target
from graphconv.kernels.common.window import Window
from graphconv.kernels.gemm.backends import TENSOR_CORE_CHANNELS, has_tensor_cores
from graphconv.kernels.gemm.spec import MAX_RANK
from graphconv.kernels.move.unfold import MAX_WINDOW, unfold_node
from graphconv.problem.limits import MAX_EXTENT
from graphconv.scheduler.plan.tasks import Tensor
from graphconv.solvers.builder import Builder
from graphconv.solvers.config import Variant
from graphconv.solvers.convolution import Convolution
from graphconv.solvers.implicit_gemm import emit_implicit_gemm
from graphconv.solvers.implicit_gemm_nhwc.arrangement import Arrangement, can_pad, with_in_place
from graphconv.solvers.implicit_gemm_nhwc.padded import padded_packing
from graphconv.solvers.repack import packed, unpack, with_staged_result

_MOST_CHANNELS = 16
_BLOCK = 64
"""Runs load fastest when they start and end on a multiple of this."""


class Unfolded(Arrangement):
    """`unfold` is the length of a line. `pad` applies to the features."""

    parameter = "unfold"

    def applies(self, conv: Convolution, target: Target) -> list[Variant]:
        if conv.dtype == INT8 or not (has_tensor_cores(conv.dtype, target) and can_pad(conv)):
            return []
        return [{"pad": TENSOR_CORE_CHANNELS, "unfold": line} for line in line_lengths(conv)]

    def applies_in_tf32(self, conv: Convolution) -> list[Variant]:
        if conv.direction == "backward_weights" or not can_pad(conv):
            return []
        return with_in_place(conv, [{"unfold": line} for line in line_lengths(conv)])

    def emit(self, builder: Builder, conv: Convolution) -> None:
        label, line = conv.labels["y"], builder.option("unfold")
        packing = padded_packing(conv, "y", builder.option("pad") or 1)
        if conv.direction == "backward_weights":
            _emit_lines(builder, conv.with_views(y=packed(builder, label, conv.y, packing)), line)
            return
        inner = conv if builder.option("in_place") else with_staged_result(builder, conv, packing)
        _emit_lines(builder, inner, line)
        unpack(builder, label, inner.y, conv.y, packing)


def line_lengths(conv: Convolution) -> list[int]:
    """The shortest that holds a window's row, and the shortest that starts every run on a block."""
    _, down, across = _in_3d(conv).windows
    window = across.taps * conv.channels
    if (
        conv.direction == "backward_data"
        or conv.channels > _MOST_CHANNELS
        or not conv.channels < window <= MAX_WINDOW
        or (down.dilation, across.dilation) != (1, 1)
    ):
        return []
    units = (TENSOR_CORE_CHANNELS, _BLOCK // math.gcd(down.stride, _BLOCK // TENSOR_CORE_CHANNELS))
    lengths = sorted({round_up(window, unit) for unit in units})
    matrix = across.positions * (down.positions * down.stride + down.taps + _BLOCK) * lengths[-1]
    return lengths if max(matrix, conv.x.outer, conv.w.outer) <= MAX_EXTENT else []


def _emit_lines(builder: Builder, conv: Convolution, line: int) -> None:
    """A forward or a backward_weights. y is used as it lies."""
    conv = _in_3d(conv)
    deep, down, across = conv.windows
    whole = _BLOCK // math.gcd(line, _BLOCK)
    filter_rows = run_rows = round_up(down.taps, whole)
    # Rows past the window only add results that a weight gradient drops. In a forward they would
    # let in a NaN from beside the window.
    if conv.direction == "forward" or run_rows * line > round_up(down.taps * line, _BLOCK):
        run_rows = down.taps
    image_rows = round_up((down.positions - 1) * down.stride + run_rows, whole)

    x_shape = (conv.batch, conv.groups, deep.size, across.positions, image_rows, line)
    x = _unfolded(builder, conv, "x", x_shape, (down, across))
    outer, group, depth, position, *_ = dense_strides(x_shape)
    w_shape = (conv.features, conv.groups, deep.taps, 1, filter_rows, line)
    if conv.direction == "forward":
        windows = Window(down.taps, 1, down.taps), Window(across.taps, 1, across.taps)
        w = _unfolded(builder, conv, "w", w_shape, windows)
    else:
        w = builder.temporary(f"{conv.labels['w']}_unfolded", w_shape, conv.w.tensor.dtype)
    w_outer, w_group, w_depth, *_ = dense_strides(w_shape)
    runs = replace(
        conv,
        channels=run_rows * line,
        windows=(deep, *(Window(n, n) for n in conv.positions[1:])),
        x=Strided(x, (outer, group, 1, depth, down.stride * line, position)),
        w=Strided(w, (w_outer, w_group, 1, w_depth, 0, 0)),
    )
    emit_implicit_gemm(builder, runs)
    if conv.direction == "backward_weights":
        by_tap = runs.w.restrided(axes=(w_depth, line, conv.channels))
        builder.copy(f"transpose_{conv.labels['w']}", "transpose", conv.shape("w"), by_tap, conv.w)


def _unfolded(
    builder: Builder,
    conv: Convolution,
    role: str,
    shape: tuple[int, ...],
    windows: tuple[Window, Window],
) -> Tensor:
    view, label = conv.view(role), conv.labels[role]
    key = ("unfolded", view, shape, windows)
    if key not in builder.copies:
        lines = builder.temporary(f"{label}_unfolded", shape, conv.dtype)
        name = f"{builder.prefix}unfold_{label}"
        builder.tasks.add(unfold_node(name, view, conv.channels, windows, lines, builder.target))
        builder.copies[key] = replace(view, tensor=lines)
    return builder.copies[key].tensor


def _in_3d(conv: Convolution) -> Convolution:
    extra = MAX_RANK - conv.rank
    views = {r: conv.view(r).restrided(axes=(0,) * extra + conv.view(r).axes) for r in "xwy"}
    return replace(conv, windows=(Window(1, 1),) * extra + conv.windows).with_views(**views)
