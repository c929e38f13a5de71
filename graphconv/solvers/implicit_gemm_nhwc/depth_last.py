"""Copies a convolution's operands so that the index which is summed over is contiguous.

That is the channel in a forward, the feature in a backward_data and the batch in a weight gradient.
Tensor cores cannot transpose TF32, so it is the one form in which the copy engine can feed them.
A CPU's dot-product instructions need it too.
"""

import math
from dataclasses import replace
from typing import Any

from graphconv.kernels.common.divisor import round_up
from graphconv.kernels.common.strided import Strided
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.backends import TF32_CHANNELS
from graphconv.kernels.gemm.cpu.dot import dot_product
from graphconv.kernels.gemm.spec import Axis, Form, Gemm, Phase
from graphconv.problem.limits import MAX_EXTENT
from graphconv.solvers.builder import Builder
from graphconv.solvers.config import Variant
from graphconv.solvers.convolution import Convolution
from graphconv.solvers.implicit_gemm import emit_implicit_gemm, merge_variants
from graphconv.solvers.implicit_gemm_nhwc.arrangement import Arrangement, with_in_place
from graphconv.solvers.repack import (
    Packing,
    channels_last,
    has_channels_last,
    packed,
    unpack,
    with_staged_result,
)


class DepthLast(Arrangement):
    parameter = "depth_last"

    def applies(self, conv: Convolution, target: Target) -> list[Variant]:
        return self.applies_in_tf32(conv) if dot_product(conv.dtype, target) else []

    def applies_in_tf32(self, conv: Convolution) -> list[Variant]:
        return with_in_place(conv, _settings(conv))

    def emit(self, builder: Builder, conv: Convolution) -> None:
        _emit_depth_last(builder, conv)


def _settings(conv: Convolution) -> list[Variant]:
    """None if padding could take a sum past the limit."""
    terms = max(conv.channels, conv.features) * math.prod(conv.taps)
    if conv.direction == "backward_weights":
        terms = max(terms, conv.batch * math.prod(conv.positions))
    fits = terms * TF32_CHANNELS <= MAX_EXTENT
    return [{"depth_last": 1, **merge} for merge in merge_variants(conv) if fits]


def _emit_depth_last(builder: Builder, conv: Convolution) -> None:
    if conv.direction != "backward_data" and not has_channels_last(conv, "x"):
        conv = conv.unstrided()  # so that only the cells that are read are copied
    depth = {"forward": "channels", "backward_data": "features"}.get(conv.direction, "batch")
    padding: dict[str, Any] = {depth: round_up(getattr(conv, depth), TF32_CHANNELS)}
    padded = replace(conv, **padding)

    def packing(role: str) -> Packing:
        shapes = conv.shape(role), padded.shape(role)
        if role == "w" and conv.direction != "forward":
            return Packing(*shapes, (1, 2, *range(3, 3 + conv.rank), 0), "crsk")
        if conv.direction == "backward_weights":
            return Packing(*shapes, _batch_last(conv.view(role)), "batch_last")
        return channels_last(role, *shapes)

    views = {
        role: packed(builder, conv.labels[role], conv.view(role), packing(role))
        for role in conv.operand_roles
    }
    result = packing(conv.result_role)
    inner = conv if builder.option("in_place") else with_staged_result(builder, conv, result)
    inner = replace(inner, **padding).with_views(**views)
    if conv.direction == "backward_weights":
        builder.gemm("gemm", _weight_gradient(inner))
    else:
        emit_implicit_gemm(builder, inner)
    unpack(builder, conv.labels[conv.result_role], inner.result, conv.result, result)


def _batch_last(view: Strided) -> tuple[int, ...]:
    """The other indices keep their order, which makes the copy one plain transpose."""
    axes = range(3, 3 + len(view.axes))
    return (*axes, 1, 2, 0) if view.channel == 1 else (1, 2, *axes, 0)


def _weight_gradient(conv: Convolution) -> Gemm:
    """A forward with dy as the filter: the channels are its images, and the images its channels."""
    x, y, w = (v.restrided(outer=v.channel, channel=v.outer) for v in (conv.x, conv.y, conv.w))
    return Gemm(
        Form.GATHER,
        batch=conv.channels,
        groups=conv.groups,
        channels=conv.batch,
        features=conv.features,
        axes=tuple(Axis(window.size, window.dilation, window.stride) for window in conv.windows),
        phases=(Phase(conv.taps, conv.positions, tuple(-win.padding for win in conv.windows)),),
        image=x,
        filter=y,
        grid=w,
    )
