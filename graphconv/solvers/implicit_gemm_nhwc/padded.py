"""Channels-last copies, with channels padded as the kernels like them."""

import math
from collections.abc import Sequence
from dataclasses import replace

from graphconv.kernels.common.divisor import round_up
from graphconv.kernels.common.dtypes import FLOAT16, INT8
from graphconv.kernels.common.strided import Strided
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.backends import INT8_CHANNELS, TENSOR_CORE_CHANNELS, has_tensor_cores
from graphconv.kernels.gemm.cpu.dot import dot_product
from graphconv.scheduler.plan.tasks import Tensor
from graphconv.solvers.builder import Builder
from graphconv.solvers.config import Variant
from graphconv.solvers.convolution import Convolution
from graphconv.solvers.implicit_gemm import emit_implicit_gemm, merge_variants
from graphconv.solvers.implicit_gemm_nhwc.arrangement import Arrangement, can_pad
from graphconv.solvers.repack import (
    Packing,
    channels_last,
    packed,
    unpack,
    with_staged_result,
)

_DOT_CHANNELS = 4


class Padded(Arrangement):
    """Channels and features are padded with zeros to a multiple of `pad`, if that is not zero."""

    parameter = "pad"

    def applies(self, conv: Convolution, target: Target) -> list[Variant]:
        pads = _multiples(conv, target) if can_pad(conv) else [0]
        return [{"pad": pad, **merge} for pad in pads for merge in merge_variants(conv)]

    def emit(self, builder: Builder, conv: Convolution) -> None:
        pad = builder.option("pad") or 1
        inner = with_packed_operands(builder, conv, conv.operand_roles, pad)
        packing = padded_packing(conv, conv.result_role, pad)
        inner = with_staged_result(builder, inner, packing)
        epilogue = inner.epilogue
        if epilogue.bias:
            epilogue = replace(epilogue, bias=_padded_bias(builder, epilogue.bias, packing))
        emit_implicit_gemm(builder, replace(_padded(inner, pad), epilogue=epilogue))
        unpack(builder, conv.labels[conv.result_role], inner.result, conv.result, packing)


def padded_packing(conv: Convolution, role: str, pad: int = 1) -> Packing:
    return channels_last(role, conv.shape(role), _padded(conv, pad).shape(role))


def with_packed_operands(
    builder: Builder, conv: Convolution, roles: Sequence[str], pad: int = 1
) -> Convolution:
    """`conv` with these operands channels-last. Its counts stay as they are."""
    if conv.direction != "backward_data" and not padded_packing(conv, "x", pad).found_in(conv.x):
        conv = conv.unstrided()  # so that only the cells that are read are copied
    views = {
        role: packed(builder, conv.labels[role], conv.view(role), padded_packing(conv, role, pad))
        for role in roles
    }
    return conv.with_views(**views)


def _multiples(conv: Convolution, target: Target) -> list[int]:
    if conv.dtype == INT8:
        return (
            [INT8_CHANNELS, _DOT_CHANNELS] if has_tensor_cores(FLOAT16, target) else [_DOT_CHANNELS]
        )
    if has_tensor_cores(conv.dtype, target):
        is_ragged = math.gcd(conv.channels, conv.features) % TENSOR_CORE_CHANNELS
        return [TENSOR_CORE_CHANNELS, 0] if is_ragged else [0]
    dot = dot_product(conv.dtype, target)
    return [dot.channels, 0] if dot and conv.channels % dot.channels else [0]


def _padded(conv: Convolution, pad: int) -> Convolution:
    channels, features = round_up(conv.channels, pad), round_up(conv.features, pad)
    return replace(conv, channels=channels, features=features)


def _padded_bias(builder: Builder, bias: Tensor, result: Packing) -> Tensor:
    (groups, count), padded = result.shape[1:3], result.padded[2]
    if count == padded:
        return bias
    copy = builder.temporary("bias_padded", (groups, padded), bias.dtype)
    source, destination = Strided(bias, (0, count, 1)), Strided(copy, (0, padded, 1))
    zeros = [(0, 0), (0, 0), (0, padded - count)]
    builder.copy("pad_bias", "copy", (1, groups, count), source, destination, zeros)
    return copy
