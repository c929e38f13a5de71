"""Convolutions and matrix products."""

from collections.abc import Sequence
from typing import Any

from graphconv.graph.tensor import GraphTensor
from graphconv.torch.aten.builder import Builder
from graphconv.torch.aten.table import rule
from graphconv.torch.aten.terms import Term, call, wide
from graphconv.torch.operators import Geometry


def _options(x: GraphTensor, *arguments: Any) -> dict[str, Any]:
    """ATen's geometry, whose lists may have one entry for all axes, and for both sides."""
    stride, padding, dilation, transposed, extra, groups = arguments
    rank = x.ndim - 2
    stride, dilation, extra = ((list(v) * rank)[:rank] for v in (stride, dilation, extra))
    extra = extra if transposed else [0] * rank
    padding = (list(padding) * 2 * rank)[: 2 * rank]
    return Geometry(stride, padding, dilation, transposed, extra, groups).options


@rule("convolution graphconv.convolution")
def _convolution(g: Builder, x: GraphTensor, w: GraphTensor, bias: Any, *geometry: Any) -> Any:
    return g.forward(x, w, bias, **_options(x, *geometry))


@rule("convolution_backward")
def _gradients(g: Builder, dy: GraphTensor, x: GraphTensor, w: GraphTensor, *rest: Any) -> Any:
    _, *geometry, needs = rest
    options = _options(x, *geometry)
    # The weights' gradient comes first, so that dy is free once the other has read it.
    dw = g.backward_weights(x, dy, w.shape, **options) if needs[1] else None
    db = g.backward_bias(dy) if needs[2] else None
    return [g.backward_data(dy, w, x.shape, **options) if needs[0] else None, dw, db]


@rule("graphconv.convolution_backward")
def _needed_gradients(
    g: Builder, x: Any, w: Any, dy: Any, needs: Sequence[bool], *rest: Any
) -> Any:
    return [found for found in _gradients(g, dy, x, w, None, *rest, needs) if found is not None]


rule("mm.default bmm.default mv dot vdot")(lambda g, a, b: g.matmul(a, b))


@rule("addmm.default baddbmm.default addmv")
def _biased_product(g: Builder, bias: Any, a: Any, b: Any, beta: float, alpha: float) -> Term:
    product = g.matmul(a, b)
    if alpha == beta == 1:
        return call("add", product, bias)
    return wide(product) * alpha + wide(bias) * beta if beta else wide(product) * alpha
