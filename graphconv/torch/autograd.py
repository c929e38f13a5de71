"""A convolution and its gradients. Each one's derivative is made of the two, to any order."""

from typing import Any, TypeAlias

import torch
from torch import Tensor

from graphconv import sync
from graphconv.torch.tensors import as_array, as_tensor, is_channels_last, layout_of
from graphconv.torch.tracing import refuse_tracers

Geometry: TypeAlias = dict[str, Any]
"""The options of graphconv's functions, but for the layout."""
Gradients: TypeAlias = tuple[Tensor | None, Tensor | None, Tensor | None]
Needs: TypeAlias = tuple[bool, bool, bool]


def convolve(x: Tensor, w: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    y: Tensor = _Convolution.apply(x, w, bias, geometry)  # type: ignore[no-untyped-call]
    return y


def _gradients(x: Tensor, w: Tensor, dy: Tensor, geometry: Geometry, needs: Needs) -> Gradients:
    if not any(needs):
        return None, None, None
    refuse_tracers(dy)  # a backward pass can be traced on its own
    found: Gradients = _Gradients.apply(x, w, dy, geometry, needs)  # type: ignore[no-untyped-call]
    return found


def _output_layout(x: Tensor, w: Tensor) -> str:
    """PyTorch's rule. It runs 1D as 2D on a contiguous x, and float64 in 3D in one format."""
    if x.dtype == torch.float64 and x.dim() == 5:
        return "NCHW"
    deciding = (w.unsqueeze(2),) if x.dim() == 3 else (x, w)
    return "NHWC" if any(map(is_channels_last, deciding)) else "NCHW"


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, w: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
        output = _output_layout(x, w)
        layout = (layout_of(x, output), layout_of(w, output), output)
        operands = (*map(as_array, (x, w), layout), None if bias is None else as_array(bias))
        return as_tensor(sync.forward(*operands, layout=layout, **geometry), output)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, w, _, ctx.geometry = inputs
        ctx.save_for_backward(x, w)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, w = ctx.saved_tensors
        return *_gradients(x, w, dy, ctx.geometry, ctx.needs_input_grad[:3]), None


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, w: Tensor, dy: Tensor, geometry: Geometry, needs: Needs) -> Gradients:
        output = _output_layout(x, w)
        layout = (layout_of(x, output), layout_of(w, output), layout_of(dy, output))
        operands = map(as_array, (x, w, dy), layout)
        dx, dw, db = sync.backward(*operands, needs=needs, layout=layout, **geometry)
        return (
            None if dx is None else as_tensor(dx, layout[0], like=x),
            None if dw is None else as_tensor(dw, layout[1], like=w),
            None if db is None else as_tensor(db),
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Gradients) -> None:
        x, w, dy, ctx.geometry, _ = inputs
        ctx.save_for_backward(x, w, dy)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(
        ctx: Any, ddx: Tensor | None, ddw: Tensor | None, ddb: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        """dx is bilinear in dy and w, and dw in x and dy."""
        (x, w, dy), geometry = ctx.saved_tensors, ctx.geometry
        wants_x, wants_w, wants_dy = ctx.needs_input_grad[:3]
        needs = (wants_x and ddw is not None, wants_w and ddx is not None, False)
        # In the place of a missing one, x or w gives only the shape.
        operands = (x.detach() if ddx is None else ddx, w.detach() if ddw is None else ddw)
        for_x, for_w, _ = _gradients(*operands, dy, geometry, needs)
        terms = []
        if wants_dy and ddx is not None:
            terms.append(convolve(ddx, w, None, geometry))
        if wants_dy and ddw is not None:
            terms.append(convolve(x, ddw, None, geometry))
        if wants_dy and ddb is not None:
            terms.append(ddb.reshape(-1, *[1] * (dy.dim() - 2)).expand_as(dy))
        return for_x, for_w, sum(terms[1:], terms[0]) if terms else None, None, None
