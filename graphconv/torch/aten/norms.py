"""Batch, layer, group and weight norms, and their gradients."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from graphconv.graph.tensor import GraphTensor
from graphconv.torch.aten.builder import Builder
from graphconv.torch.aten.sums import Moments, Sums
from graphconv.torch.aten.table import Unsupported, rule
from graphconv.torch.aten.terms import Term, call, wide

Optional: TypeAlias = GraphTensor | None


def _times(value: Term, weight: Optional) -> Term:
    return value if weight is None else value * wide(weight)


def _plus(value: Term, bias: Optional) -> Term:
    return value if bias is None else value + wide(bias)


def _by_channel(g: Builder, x: GraphTensor, *vectors: Optional) -> list[Any]:
    return [None if v is None else g.along(v, 1, x.ndim) for v in vectors]


def _other_axes(x: GraphTensor) -> list[int]:
    return [0, *range(2, x.ndim)]


@rule("_native_batch_norm_legit_no_training")
def _known_batch_norm(g: Builder, x: GraphTensor, *arguments: Any) -> list[Optional]:
    weight, bias, mean, variance, _, eps = arguments
    return [g.batch_norm(x, mean, variance, weight, bias, eps=eps), None, None]


@rule("_native_batch_norm_legit.no_stats")
def _unrecorded_batch_norm(g: Builder, x: GraphTensor, weight: Any, bias: Any, *rest: Any) -> Any:
    return _batch_norm(g, x, weight, bias, None, None, *rest)


@rule("_native_batch_norm_legit_functional")
def _batch_norm(g: Builder, x: GraphTensor, *arguments: Any) -> list[Any]:
    """The result, the batch's mean and reciprocal spread, and the new running statistics."""
    *vectors, is_training, momentum, eps = arguments
    if not is_training:
        return [*_known_batch_norm(g, x, *vectors, momentum, eps), *vectors[2:]]
    weight, bias, *running = _by_channel(g, x, *vectors)
    found = Moments(g, x, _other_axes(x))
    inverse = call("rsqrt", found.variance + eps)
    rows = [found.mean, inverse, scale := _times(inverse, weight)]
    if x.dtype.itemsize == 2:  # one operand fewer, and 32 bits leave room for the cancellation
        rows.append(_plus(0 - found.mean * scale, bias))
    updated = [
        (wide(old) * (1 - momentum) + new * momentum).to(old.dtype)
        for old, new in zip(running, (found.mean, found.corrected(1)), strict=True)
        if old is not None
    ]
    mean, precision, factor, *rest = found.stored(rows, *updated)
    if x.dtype.itemsize == 2:
        return [wide(x) * factor + rest[0], mean, precision, *rest[1:]]
    return [_plus((wide(x) - mean) * factor, bias), mean, precision, *rest]


@rule("native_batch_norm_backward")
def _batch_norm_backward(g: Builder, dy: GraphTensor, x: GraphTensor, *arguments: Any) -> list[Any]:
    weight, *statistics, is_training, eps, _ = arguments
    statistics = [*map(g.unrounded, statistics[2:])] if is_training else statistics[:2]
    weight, mean, spread = _by_channel(g, x, weight, *statistics)
    precision = wide(spread) if is_training else call("rsqrt", wide(spread) + eps)
    # As in the forward pass, 16-bit cells need not be centred one by one.
    is_short = x.dtype.itemsize == 2
    cells = wide(x) if is_short else wide(x) - wide(mean)
    sums = Sums(g, _other_axes(x), wide(dy), wide(dy) * cells)
    total, scale = sums.first, _times(precision, weight)
    for_weight = precision * (sums.second - wide(mean) * total if is_short else sums.second)
    if not is_training:
        return [wide(dy) * g.store(scale), *sums.stored(for_weight, total)]
    tilt, offset = scale * (precision * for_weight) / sums.cells, scale * total / sums.cells
    rows = [scale, tilt, offset - wide(mean) * tilt if is_short else offset]
    factor, slope, shift, *gradients = sums.stored(rows, for_weight, total)
    return [wide(dy) * factor - (cells * slope + shift), *gradients]


def _normalized(
    g: Builder, x: GraphTensor, axes: Sequence[int], weight: Optional, bias: Optional, eps: float
) -> list[GraphTensor]:
    found = Moments(g, x, axes)
    mean, precision = found.stored([found.mean, call("rsqrt", found.variance + eps)])
    y = _plus(_times((wide(x) - mean) * precision, weight), bias)
    return [g.store(y.to(x.dtype)), mean, precision]


def _normalized_backward(
    g: Builder,
    dy: GraphTensor,
    x: GraphTensor,
    statistics: Sequence[GraphTensor],
    weight: Optional,
    axes: Sequence[int],
    shared: Sequence[int],
) -> list[GraphTensor]:
    """The statistics are over `axes`, and each parameter serves all of the `shared` ones."""
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    mean, precision = (wide(g.shaped(g.unrounded(each), shape)) for each in statistics)
    normal, scaled = (wide(x) - mean) * precision, _times(wide(dy), weight)
    within = Sums(g, axes, scaled, scaled * normal)
    shift, slope = within.stored([within.first / within.cells, within.second / within.cells])
    dx = (scaled - (normal * slope + shift)) * precision
    across = Sums(g, shared, wide(dy), wide(dy) * normal)
    return [g.store(dx.to(x.dtype)), *across.stored(across.second, across.first)]


@rule("native_layer_norm")
def _layer_norm(g: Builder, x: GraphTensor, shape: Sequence[int], *arguments: Any) -> list[Any]:
    weight, bias, eps = arguments
    axes = range(x.ndim - len(shape), x.ndim)
    # The result alone takes one kernel, and the others run only if a gradient reads them.
    y, *statistics = _normalized(g, x, axes, weight, bias, eps)
    return [
        g.layer_norm(x, weight, bias, axis=tuple(axes), eps=eps) if eps >= 0 else y,
        *statistics,
    ]


@rule("native_layer_norm_backward")
def _layer_norm_backward(
    g: Builder, dy: GraphTensor, x: GraphTensor, shape: Sequence[int], *arguments: Any
) -> list[GraphTensor]:
    *statistics, weight, _, _ = arguments
    outer = x.ndim - len(shape)
    return _normalized_backward(g, dy, x, statistics, weight, range(outer, x.ndim), range(outer))


def _grouped(g: Builder, groups: int, *tensors: Optional) -> list[Any]:
    """As (images, groups, channels of a group, cells). A parameter has one image and one cell."""

    def regrouped(x: GraphTensor) -> GraphTensor:
        images, channels = (1, x.size) if x.ndim == 1 else x.shape[:2]
        return g.reshape(x, (images, groups, channels // groups, -1))

    return [None if x is None else regrouped(x) for x in tensors]


@rule("native_group_norm")
def _group_norm(g: Builder, x: GraphTensor, weight: Any, bias: Any, *rest: Any) -> list[Any]:
    *_, groups, eps = rest
    x, weight, bias = _grouped(g, groups, x, weight, bias)
    return _normalized(g, x, (2, 3), weight, bias, eps)


@rule("native_group_norm_backward")
def _group_norm_backward(g: Builder, dy: GraphTensor, x: GraphTensor, *arguments: Any) -> list[Any]:
    mean, precision, weight, *_, groups, _ = arguments
    dy, x, weight = _grouped(g, groups, dy, x, weight)
    return _normalized_backward(g, dy, x, (mean, precision), weight, (2, 3), (0, 3))


@rule("_weight_norm_interface_backward")
def _weight_norm_backward(g: Builder, dw: GraphTensor, v: GraphTensor, *rest: Any) -> list[Any]:
    gain, length, kept = rest
    axes = [axis for axis in range(v.ndim) if axis != kept]
    if not axes:
        raise Unsupported
    direction = wide(v) / wide(length)
    along = g.fold("sum", wide(dw) * direction, axes)
    return [(wide(dw) - direction * along) * (wide(gain) / wide(length)), along]
