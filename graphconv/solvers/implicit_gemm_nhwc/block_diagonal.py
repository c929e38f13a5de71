"""Joins small groups into ones that fill a tensor core's tile, with a block-diagonal filter."""

import math
from dataclasses import replace

from graphconv.kernels.check.recompute_nans import MAX_TERMS, Recomputation, recompute_nans_node
from graphconv.kernels.common.dtypes import INT8
from graphconv.kernels.common.strided import Strided, dense
from graphconv.kernels.common.target import Target
from graphconv.kernels.epilogue import Epilogue
from graphconv.kernels.gemm.backends import TENSOR_CORE_CHANNELS, has_tensor_cores
from graphconv.kernels.move.copy import emit_copy
from graphconv.kernels.move.strided_sum import emit_fill
from graphconv.solvers.builder import Builder
from graphconv.solvers.chains import keeps_nan
from graphconv.solvers.config import Variant
from graphconv.solvers.convolution import Convolution
from graphconv.solvers.implicit_gemm import emit_implicit_gemm, merge_variants
from graphconv.solvers.implicit_gemm_nhwc.arrangement import Arrangement
from graphconv.solvers.implicit_gemm_nhwc.padded import padded_packing, with_packed_operands
from graphconv.solvers.repack import unpack, with_staged_result

_JOINED_CHANNELS = 64
_MOST_JOINED_CHANNELS = 256


class BlockDiagonal(Arrangement):
    """`join` groups become one."""

    parameter = "join"

    def applies(self, conv: Convolution, target: Target) -> list[Variant]:
        if conv.dtype == INT8 or not has_tensor_cores(conv.dtype, target):
            return []
        merges = merge_variants(conv)
        return [{"join": count, **merge} for count in join_counts(conv) for merge in merges]

    def emit(self, builder: Builder, conv: Convolution) -> None:
        images = [role for role in conv.operand_roles if role != "w"]
        inner, count = with_packed_operands(builder, conv, images), builder.option("join")
        if conv.direction == "backward_weights":
            _emit_joined(builder, inner, count)
            return
        packing = padded_packing(conv, conv.result_role)
        inner = with_staged_result(builder, inner, packing)
        _emit_joined(builder, inner, count)
        unpack(builder, conv.labels[conv.result_role], inner.result, conv.result, packing)


def join_counts(conv: Convolution) -> list[int]:
    """The most groups that can be joined, if any can."""
    fewer, more = sorted((conv.channels, conv.features))
    if more * math.prod(conv.taps) > MAX_TERMS:
        return []
    most = min(_JOINED_CHANNELS // fewer, _MOST_JOINED_CHANNELS // more)
    return [
        count
        for count in range(most, 1, -1)
        if conv.groups % count == 0 and count * math.gcd(fewer, more) % TENSOR_CORE_CHANNELS == 0
    ][:1]


def _emit_joined(builder: Builder, conv: Convolution, count: int) -> None:
    """x and y are dense and channels-last. w is used as it lies."""
    x, y = (
        view.restrided(group=count * channels * (conv.groups > count))
        for view, channels in ((conv.x, conv.channels), (conv.y, conv.features))
    )
    sizes = conv.groups // count, count * conv.channels, count * conv.features
    joined = replace(conv, groups=sizes[0], channels=sizes[1], features=sizes[2], x=x, y=y)
    label = conv.labels["w"]
    if conv.direction == "backward_weights":
        blocks = _blocks(builder, joined, label)
        emit_implicit_gemm(builder, replace(joined, w=blocks))
        shape, own, diagonal = _diagonal(conv, blocks, count)
        emit_copy(
            builder.tasks, f"{builder.prefix}unjoin_{label}", shape, diagonal, own, builder.target
        )
        return

    epilogue = conv.epilogue
    if epilogue.chain and not keeps_nan(epilogue.chain):
        # It would hide the cells that must be computed again, so it gets a node of its own.
        plain = replace(epilogue, chain=None, frame=None)
        _emit_joined(builder, replace(conv, epilogue=plain), count)
        builder.map_result(conv, Epilogue(chain=epilogue.chain, frame=epilogue.frame))
        return

    key = ("joined", conv.w, conv.shape("w"), count)
    if key not in builder.copies:
        builder.copies[key] = blocks = _blocks(builder, joined, label)
        shape, own, diagonal = _diagonal(conv, blocks, count)
        name, whole = f"{builder.prefix}join_{label}", blocks.tensor
        emit_fill(builder.tasks, f"{name}_zero", whole.shape, dense(whole), builder.target)
        emit_copy(builder.tasks, name, shape, own, diagonal, builder.target)
    emit_implicit_gemm(builder, replace(joined, w=builder.copies[key]))
    builder.tasks.add(
        recompute_nans_node(builder.prefix + "recompute_nans", _recomputation(conv), builder.target)
    )


def _blocks(builder: Builder, joined: Convolution, label: str) -> Strided:
    order = (1, 0, *range(3, 3 + joined.rank), 2)
    return builder.temporary_view(
        f"{label}_joined", joined.shape("w"), order, joined.w.tensor.dtype
    )


def _diagonal(
    conv: Convolution, blocks: Strided, count: int
) -> tuple[tuple[int, ...], Strided, Strided]:
    """[joined group, group in it, k, c, *taps], as a shape and as views of w and of `blocks`."""
    w = conv.w
    step = conv.features * blocks.outer + conv.channels
    return (
        (conv.groups // count, count, conv.features, conv.channels, *conv.taps),
        Strided(
            w.tensor, (count * w.group, w.group, w.outer, w.channel, *w.axes), w.offset, w.part
        ),
        Strided(blocks.tensor, (blocks.group, step, blocks.outer, 1, *blocks.axes)),
    )


def _recomputation(conv: Convolution) -> Recomputation:
    """The zeros turn another group's NaN or infinity into NaN, and into nothing else."""
    backward, image, w = conv.direction == "backward_data", conv.x, conv.w
    channels, features = conv.channels, conv.features
    if backward:
        image, w = conv.y, w.restrided(outer=w.channel, channel=w.outer)
        channels, features = features, channels
    sizes = (conv.batch, conv.groups, channels, features, conv.windows)
    return Recomputation(backward, *sizes, image, w, conv.result, conv.epilogue)
