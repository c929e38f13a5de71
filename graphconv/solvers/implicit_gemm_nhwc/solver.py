"""The implicit GEMM on channels-last copies, with channels padded as the kernels like them."""

import math
from collections.abc import Sequence
from dataclasses import replace

from graphconv.kernels.common.divisor import round_up
from graphconv.kernels.common.dtypes import INT8
from graphconv.kernels.common.strided import Strided
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.backends import TENSOR_CORE_CHANNELS, has_tensor_cores
from graphconv.kernels.move.copy import emit_copy
from graphconv.problem.limits import MAX_EXTENT
from graphconv.scheduler.plan.tasks import Tensor
from graphconv.solvers.builder import Builder
from graphconv.solvers.config import Variant
from graphconv.solvers.convolution import Convolution
from graphconv.solvers.implicit_gemm import ImplicitGemmSolver, emit_implicit_gemm, merge_variants
from graphconv.solvers.implicit_gemm_nhwc.block_diagonal import emit_block_diagonal, join_counts
from graphconv.solvers.implicit_gemm_nhwc.depth_last import can_put_depth_last, emit_depth_last
from graphconv.solvers.implicit_gemm_nhwc.unfolding import emit_unfolded, line_lengths
from graphconv.solvers.phases import axis_tiles
from graphconv.solvers.repack import (
    Packing,
    channels_last,
    has_channels_last,
    packed,
    unpack,
    with_staged_result,
)

_INT8_CHANNELS = 4


class ImplicitGemmNhwc(ImplicitGemmSolver):
    """Its parameters, besides `merge`:

    pad          channels and features are padded with zeros to a multiple of this
    unfold       x and w are unfolded into lines of this length: see unfolding.py
    join         this many groups become one: see block_diagonal.py
    depth_last   the copies are contiguous along the reduction: see depth_last.py
    in_place     with `unfold` or `depth_last`, the result is written as it lies
    """

    name = "implicit_gemm_nhwc"
    number = 1001
    aliases = (
        "ConvAsmImplicitGemmGTCDynamicFwdXdlopsNHWC",
        "ConvAsmImplicitGemmGTCDynamicBwdXdlopsNHWC",
        "ConvAsmImplicitGemmGTCDynamicWrwXdlopsNHWC",
    )

    def needs_workspace(self, conv: Convolution) -> bool:
        return not all(has_channels_last(conv, role) for role in "xwy")

    def is_redundant(self, conv: Convolution, target: Target) -> bool:
        repacks = conv.dtype == INT8 or has_tensor_cores(conv.dtype, target)
        return not (repacks or self.needs_workspace(conv))

    def variants(self, conv: Convolution, target: Target) -> Sequence[Variant]:
        pads, lines, joins = [0], [], []
        if max(conv.channels, conv.features) * math.prod(conv.taps) * 8 > MAX_EXTENT:
            pass  # padding could take a sum past the limit
        elif conv.dtype == INT8:
            pads = [_INT8_CHANNELS]
        elif has_tensor_cores(conv.dtype, target):
            lines, joins = line_lengths(conv), join_counts(conv)
            if math.gcd(conv.channels, conv.features) % TENSOR_CORE_CHANNELS:
                pads = [TENSOR_CORE_CHANNELS, 0]
        return [
            *({"pad": TENSOR_CORE_CHANNELS, "unfold": line} for line in lines),
            *({"pad": pad, **merge} for pad in pads for merge in merge_variants(conv)),
            *({"join": count, **merge} for count in joins for merge in merge_variants(conv)),
        ]

    def tf32_variants(self, conv: Convolution) -> Sequence[Variant]:
        if not can_put_depth_last(conv):
            return []
        if conv.direction == "backward_weights":
            return [{"depth_last": 1}]
        forms = [{"unfold": line} for line in line_lengths(conv)]
        forms += [{"depth_last": 1, **merge} for merge in merge_variants(conv)]
        if has_channels_last(conv, conv.result_role):
            return forms
        return [*forms, *({**form, "in_place": 1} for form in forms)]

    def emit(self, builder: Builder, conv: Convolution) -> None:
        if conv.direction == "backward_data" and not all(map(axis_tiles, conv.windows)):
            builder.fill_result(conv)  # every window lies in the padding
            return
        if builder.option("depth_last"):
            emit_depth_last(builder, conv)
            return
        pad = builder.option("pad") or 1
        channels, features = round_up(conv.channels, pad), round_up(conv.features, pad)

        def packing(role: str) -> Packing:
            padded = replace(conv, channels=channels, features=features)
            return channels_last(role, conv.shape(role), padded.shape(role))

        if builder.option("unfold"):
            _emit_unfolded(builder, conv, packing("y"))
            return
        if conv.direction != "backward_data" and not packing("x").found_in(conv.x):
            conv = conv.unstrided()  # so that only the cells that are read are copied
        join = builder.option("join")
        views = {
            role: packed(builder, conv.labels[role], conv.view(role), packing(role))
            for role in conv.operand_roles
            if not (join and role == "w")
        }
        if join and conv.direction == "backward_weights":
            emit_block_diagonal(builder, conv.with_views(**views), join)
            return
        result = packing(conv.result_role)
        inner = with_staged_result(builder, conv, result).with_views(**views)
        if join:
            emit_block_diagonal(builder, inner, join)
        else:
            epilogue = inner.epilogue
            if epilogue.bias:
                epilogue = replace(epilogue, bias=_padded_bias(builder, epilogue.bias, result))
            emit_implicit_gemm(
                builder, replace(inner, channels=channels, features=features, epilogue=epilogue)
            )
        unpack(builder, conv.labels[conv.result_role], inner.result, conv.result, result)


def _emit_unfolded(builder: Builder, conv: Convolution, y_packing: Packing) -> None:
    label, line = conv.labels["y"], builder.option("unfold")
    if conv.direction == "backward_weights":
        emit_unfolded(builder, conv.with_views(y=packed(builder, label, conv.y, y_packing)), line)
        return
    inner = conv if builder.option("in_place") else with_staged_result(builder, conv, y_packing)
    emit_unfolded(builder, inner, line)
    unpack(builder, label, inner.y, conv.y, y_packing)


def _padded_bias(builder: Builder, bias: Tensor, result: Packing) -> Tensor:
    (groups, count), padded = result.shape[1:3], result.padded[2]
    if count == padded:
        return bias
    copy = builder.temporary("bias_padded", (groups, padded), bias.dtype)
    views = Strided(bias, (count, 1)), Strided(copy, (padded, 1))
    where = (builder.tasks, builder.prefix + "pad_bias", (groups, count), *views, builder.target)
    emit_copy(*where, padding=[(0, 0), (0, padded - count)])
    return copy
