"""Which operators PyTorch is to break into simpler ones, and which it must leave whole."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions
from torch.fx import GraphModule
from torch.nn import functional

from graphconv.graph.strides import inverse

_WITH_GRADIENTS = """elu softplus mish glu binary_cross_entropy mse_loss smooth_l1_loss huber_loss
    soft_margin_loss _prelu_kernel"""
_ALONE = """addcmul addcdiv lerp celu threshold nan_to_num logsumexp xlogy tril triu roll
    log_sigmoid_forward log_sigmoid_backward binary_cross_entropy_with_logits nll_loss_forward
    nll_loss_backward nll_loss2d_forward nll_loss2d_backward _softmax_backward_data
    _log_softmax_backward_data _safe_softmax pixel_shuffle pixel_unshuffle channel_shuffle
    _weight_norm_interface logit"""


@cache
def decompositions() -> dict[Any, Any]:
    names = [name + end for name in _WITH_GRADIENTS.split() for end in ("", "_backward")]
    table = get_decompositions([getattr(torch.ops.aten, name) for name in names + _ALONE.split()])
    return {**table, torch.ops.aten.native_dropout.default: _dropout}


def _dropout(x: Tensor, odds: float, is_training: bool | None) -> tuple[Tensor, Tensor]:
    """It draws as eager PyTorch does, in the order of memory, so one seed gives the same mask."""
    if is_training is False or odds in (0, 1):
        keeps = is_training is False or odds == 0
        return x * int(keeps), torch.full_like(x, keeps, dtype=torch.bool)
    order = x.dim_order()
    cells = x.new_empty([x.shape[axis] for axis in order], dtype=torch.bool)
    mask = torch.ops.aten.bernoulli.p(cells, 1 - odds).permute(inverse(order))
    return torch.ops.aten.native_dropout_backward(x, mask, 1 / (1 - odds)), mask


def keep_whole(module: GraphModule) -> None:
    """Tracing would turn these functions into indexing, whose gradients scatter."""
    whole: dict[Any, Any] = {
        functional.interpolate: _interpolate,
        functional.adaptive_avg_pool2d: _adaptive_average_2d,
        functional.adaptive_avg_pool3d: _adaptive_average_3d,
    }
    for part in module.modules():
        if isinstance(part, GraphModule):
            for node in part.graph.nodes:
                node.target = whole.get(node.target, node.target)
            part.recompile()


def _adaptive_average_2d(input: Tensor, output_size: Any) -> Tensor:
    is_global = output_size in (1, (1, 1), [1, 1])
    return (
        input.mean((-2, -1), True)
        if is_global
        else functional.adaptive_avg_pool2d(input, output_size)
    )


def _adaptive_average_3d(input: Tensor, output_size: Any) -> Tensor:
    is_global = output_size in (1, (1, 1, 1), [1, 1, 1])
    return (
        input.mean((-3, -2, -1), True)
        if is_global
        else functional.adaptive_avg_pool3d(input, output_size)
    )


_MODES = {"nearest": "nearest", "nearest-exact": "nearest-exact", "bicubic": "cubic"}
_MODES |= dict.fromkeys(("linear", "bilinear", "trilinear"), "linear")


def _interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """PyTorch's own result is only asked for its shape and type, so it is never computed."""
    arguments = size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
    theirs: Tensor = functional.interpolate(input, *arguments)
    if mode not in _MODES or antialias or not input.is_floating_point():
        return theirs
    scales = [] if scale_factor is None or recompute_scale_factor else scale_factor
    scales = scales if isinstance(scales, list | tuple) else [scales] * (input.dim() - 2)
    settings = _MODES[mode], bool(align_corners), [float(scale) for scale in scales]
    resized: Tensor = _resize(input.to(theirs.dtype), list(theirs.shape[2:]), *settings)
    return resized


def _resized_like(x: Tensor, size: Sequence[int], *_: Any) -> Tensor:
    form = torch._prims_common.suggest_memory_format(x)
    return torch.empty((*x.shape[:2], *size), dtype=x.dtype, device=x.device, memory_format=form)


@torch.library.custom_op("graphconv::resize", mutates_args=())
def _resize(
    x: Tensor, size: Sequence[int], mode: str, aligns: bool, scales: Sequence[float]
) -> Tensor:
    """These two bodies run only where a graph is left to PyTorch."""
    operator, settings = _upsampling(x, mode, aligns, scales, "")
    return _resized_like(x, size).copy_(operator(x, size, *settings))


@torch.library.custom_op("graphconv::resize_backward", mutates_args=())
def _resize_backward(
    dy: Tensor, size: Sequence[int], mode: str, aligns: bool, scales: Sequence[float]
) -> Tensor:
    operator, settings = _upsampling(dy, mode, aligns, scales, "_backward")
    dx = _resized_like(dy, size)
    return dx.copy_(operator(dy, dy.shape[2:], dx.shape, *settings))


def _upsampling(x: Tensor, mode: str, aligns: bool, scales: Sequence[float], end: str) -> Any:
    rank = x.dim() - 2
    stem = {"nearest": "upsample_nearest", "nearest-exact": "_upsample_nearest_exact"}.get(mode)
    name = stem or f"upsample_{('', 'bi', 'tri')[rank - 1]}{mode}"
    operator = getattr(torch.ops.aten, f"{name}{rank}d{end}").default
    return operator, [*scales] if stem else [aligns, *scales]


def _note_arguments(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.arguments = list(inputs[0].shape[2:]), *inputs[2:]


for _operator, _gradient in ((_resize, _resize_backward), (_resize_backward, _resize)):
    _operator.register_fake(_resized_like)
    _operator.register_autograd(
        lambda ctx, dy, gradient=_gradient: (gradient(dy, *ctx.arguments), None, None, None, None),
        setup_context=_note_arguments,
    )
