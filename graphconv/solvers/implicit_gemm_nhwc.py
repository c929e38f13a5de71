"""The implicit GEMM on channels-last copies, with channels padded as the kernels like them."""

import math
from collections.abc import Sequence
from dataclasses import replace

from graphconv.kernels.copy import emit_copy
from graphconv.kernels.divisor import round_up
from graphconv.kernels.dtypes import INT8
from graphconv.kernels.gemm.backends import TENSOR_CORE_CHANNELS, has_tensor_cores
from graphconv.kernels.strided import Strided
from graphconv.kernels.target import Target
from graphconv.kernels.window import Window
from graphconv.problem.limits import MAX_EXTENT
from graphconv.scheduler.tasks import Tensor
from graphconv.solvers.builder import Builder
from graphconv.solvers.config import Variant
from graphconv.solvers.convolution import Convolution
from graphconv.solvers.implicit_gemm import emit_implicit_gemm, merge_variants
from graphconv.solvers.repack import Packing, channels_last, packed, staged, unpack
from graphconv.solvers.solver import Algorithm, Solver

_INT8_CHANNELS = 4
_MOST_FOLDED_CHANNELS = 16


class ImplicitGemmNhwc(Solver):
    """Its parameters, besides `merge`:

    pad    channels and features are padded with zeros to a multiple of this
    fold   the last axis's taps become channels; x's channels are padded to this many
    """

    name = "implicit_gemm_nhwc"
    number = 1001
    algorithm = Algorithm.IMPLICIT_GEMM
    aliases = (
        "ConvAsmImplicitGemmGTCDynamicFwdXdlopsNHWC",
        "ConvAsmImplicitGemmGTCDynamicBwdXdlopsNHWC",
        "ConvAsmImplicitGemmGTCDynamicWrwXdlopsNHWC",
    )

    def variants(self, conv: Convolution, target: Target) -> Sequence[Variant]:
        pads, folds = [0], []
        if max(conv.channels, conv.features) * math.prod(conv.taps) * 8 > MAX_EXTENT:
            pass  # padding could take a sum past the limit
        elif conv.dtype == INT8:
            pads = [_INT8_CHANNELS]
        elif has_tensor_cores(conv.dtype, target):
            folds = _fold_channels(conv)
            if math.gcd(conv.channels, conv.features) % TENSOR_CORE_CHANNELS:
                pads = [TENSOR_CORE_CHANNELS, 0]
        return [
            *({"pad": TENSOR_CORE_CHANNELS, "fold": channels} for channels in folds),
            *({"pad": pad, **merge} for pad in pads for merge in merge_variants(conv)),
        ]

    def emit(self, builder: Builder, conv: Convolution) -> None:
        pad, fold = builder.option("pad") or 1, builder.option("fold")
        channels, features = fold or round_up(conv.channels, pad), round_up(conv.features, pad)
        whole = conv.shape("x")
        in_place = channels == conv.channels and channels_last("x", whole, whole).found_in(conv.x)
        if conv.direction != "backward_data" and not in_place:
            conv = conv.unstrided()  # so that only the cells that are read are copied
        inner = replace(conv, channels=channels, features=features)
        packings = {
            role: channels_last(role, conv.shape(role), inner.shape(role)) for role in "xwy"
        }
        if fold:
            inner = _folded(inner, packings)

        role, label = conv.result_role, conv.labels[conv.result_role]
        views = {
            operand: packed(builder, conv.labels[operand], conv.view(operand), packings[operand])
            for operand in conv.operand_roles
        }
        views[role] = stage = staged(builder, label, conv.result, packings[role])
        if conv.addend and stage.tensor is not conv.result.tensor:
            addend = replace(conv.result, tensor=conv.addend, part=())
            inner = replace(inner, addend=packed(builder, "addend", addend, packings[role]).tensor)
        if conv.bias:
            inner = replace(inner, bias=_padded_bias(builder, conv.bias, packings[role]))
        if fold:
            *axes, step = views["x"].axes
            views["x"] = replace(views["x"], axes=(*axes, step * conv.windows[-1].stride))
        emit_implicit_gemm(builder, inner.with_views(**views))
        unpack(builder, label, stage, conv.result, packings[role])


def _fold_channels(conv: Convolution) -> list[int]:
    """Channel counts with which every window along the last axis starts on 16 bytes."""
    last = conv.windows[-1]
    if (
        conv.direction == "backward_data"
        or conv.channels > _MOST_FOLDED_CHANNELS
        or last.taps == 1
        or last.dilation > 1
    ):
        return []
    unit = TENSOR_CORE_CHANNELS // math.gcd(last.stride, TENSOR_CORE_CHANNELS)
    tight, whole = (round_up(conv.channels, n) for n in (unit, TENSOR_CORE_CHANNELS))
    # Some kernels load whole vectors only. A forward cannot fill one with a further tap of zeros,
    # which would let a NaN beside the window in.
    ragged = conv.direction == "forward" and tight * last.taps % TENSOR_CORE_CHANNELS
    return [tight, whole] if ragged else [tight]


def _folded(conv: Convolution, packings: dict[str, Packing]) -> Convolution:
    """`conv` with the last axis's taps as channels. Changes the packings of x and w to match.

    A row of x gets explicit zeros, so each window is one run of it, and the runs overlap.
    """
    *outer_windows, last = conv.windows
    cells = TENSOR_CORE_CHANNELS // math.gcd(conv.channels, TENSOR_CORE_CHANNELS)
    stored_taps = round_up(last.taps, cells)
    reach = max((last.positions - 1) * last.stride + stored_taps, last.padding + last.size)
    x, w = packings["x"], packings["w"]
    order = (0, 1, *range(3, 3 + conv.rank), 2)
    packings["x"] = Packing(x.shape, (*x.padded[:-1], round_up(reach, cells)), order, last.padding)
    packings["w"] = replace(w, padded=(*w.padded[:-1], stored_taps))
    taps = last.taps if conv.direction == "forward" else stored_taps
    windows = (*outer_windows, Window(last.positions, last.positions))
    return replace(conv, channels=conv.channels * taps, windows=windows)


def _padded_bias(builder: Builder, bias: Tensor, result: Packing) -> Tensor:
    (groups, count), padded = result.shape[1:3], result.padded[2]
    if count == padded:
        return bias
    copy = builder.temporary("bias_padded", (groups, padded), bias.dtype)
    views = Strided(bias, (count, 1)), Strided(copy, (padded, 1))
    where = (builder.tasks, builder.prefix + "pad_bias", (groups, count), *views, builder.target)
    emit_copy(*where, padding=[(0, 0), (0, padded - count)])
    return copy
