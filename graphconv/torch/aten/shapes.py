"""Operators that move cells, and their gradients."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphconv.graph.tensor import GraphTensor
from graphconv.kernels.common.dtypes import BOOL
from graphconv.torch.aten.builder import Builder, axes_of
from graphconv.torch.aten.table import Unsupported, rule
from graphconv.torch.aten.terms import Term, call, term, where

rule("view.default _unsafe_view squeeze unsqueeze")(lambda g, x, *_: x)
rule("expand")(lambda g, x, *_: term(x))
rule("t")(lambda g, x: g.transpose(x))
rule("permute")(lambda g, x, axes: g.transpose(x, axes))
rule("slice.Tensor")(lambda g, x, axis, *bounds: g.cut(x, axis, *bounds))
rule("select.int")(lambda g, x, axis, index: g.cut(x, axis, index, index + 1 or None))


@rule("transpose.int")
def _swap(g: Builder, x: GraphTensor, first: int, second: int) -> GraphTensor:
    axes = list(range(max(x.ndim, 1)))
    axes[first], axes[second] = axes[second], axes[first]
    return g.transpose(x, axes[: x.ndim])


@rule("flip")
def _flip(g: Builder, x: GraphTensor, dims: Sequence[int]) -> GraphTensor:
    axes = axes_of(dims, x.ndim) if dims else []
    return x[tuple(slice(None, None, -1 if axis in axes else 1) for axis in range(x.ndim))]


@rule("split.Tensor unsafe_split.Tensor split_with_sizes unsafe_split_with_sizes")
def _split(g: Builder, x: GraphTensor, _: Any, axis: int) -> list[GraphTensor]:
    ends = itertools.accumulate((kind.shape[axis] for kind in g.results), initial=0)
    return [g.cut(x, axis, *bounds) for bounds in itertools.pairwise(ends)]


@rule("unbind.int")
def _unbind(g: Builder, x: GraphTensor, axis: int) -> list[GraphTensor]:
    return g.split(x, x.shape[axis], axis)


@rule("cat.default")
def _cat(g: Builder, pieces: Sequence[GraphTensor], axis: int) -> GraphTensor:
    return g.concat([g.store(term(x).to(g.result.dtype)) for x in pieces if x.size], axis)


@rule("stack")
def _stack(g: Builder, pieces: Sequence[GraphTensor], axis: int) -> GraphTensor:
    shape = list(g.result.shape)
    shape[axis] = 1
    return _cat(g, [g.shaped(piece, shape) for piece in pieces], axis)


@rule("repeat")
def _repeat(g: Builder, x: GraphTensor, counts: Sequence[int]) -> GraphTensor:
    x = g.shaped(x, (1,) * (len(counts) - x.ndim) + x.shape)
    for axis, count in enumerate(counts):
        if count > 1:
            head, tail = x.shape[:axis], x.shape[axis:]
            x = g.broadcast_to(g.shaped(x, (*head, 1, *tail)), (*head, count, *tail))
            x = g.reshape(x, (*head, -1, *tail[1:]))
    return x


def padding_by_axis(flat: Sequence[int], rank: int) -> list[tuple[int, int]]:
    """PyTorch lists the widths from the last axis back."""
    pairs = list(zip(flat[::2], flat[1::2], strict=True))[::-1]
    return [(0, 0)] * (rank - len(pairs)) + pairs


@rule("constant_pad_nd")
def _pad(g: Builder, x: GraphTensor, flat: Sequence[int], value: float) -> GraphTensor:
    widths = padding_by_axis(flat, x.ndim)
    if min(flat, default=0) < 0:
        x = x[tuple(slice(max(-before, 0), min(after, 0) or None) for before, after in widths)]
    return g.pad(x, np.maximum(widths, 0), value=value) if x.ndim else x


def _placed(g: Builder, x: GraphTensor, axis: int, places: range) -> GraphTensor:
    """Zeros of the result's shape, with x at `places` on `axis`."""
    shape, axis = g.result.shape, axis % len(g.result.shape)
    if not places:
        return g.full(shape, 0, x.dtype)
    before, after = shape[:axis], shape[axis + 1 :]

    def padded(x: GraphTensor, at: int, pair: tuple[int, int]) -> GraphTensor:
        return g.pad(x, [pair if each == at else (0, 0) for each in range(x.ndim)])

    if places.step > 1:
        x = padded(g.shaped(x, (*before, len(places), 1, *after)), axis + 1, (0, places.step - 1))
        x = g.cut(g.reshape(x, (*before, -1, *after)), axis, places[-1] + 1 - places[0])
    x = g.shaped(x, (*before, places[-1] + 1 - places[0], *after))
    return padded(x, axis, (places[0], shape[axis] - 1 - places[-1]))


@rule("slice_backward")
def _slice_backward(g: Builder, dy: GraphTensor, shape: Any, axis: int, *bounds: Any) -> Any:
    return _placed(g, dy, axis, range(shape[axis])[slice(*bounds)])


@rule("select_backward")
def _select_backward(g: Builder, dy: GraphTensor, shape: Any, axis: int, index: int) -> Any:
    return _slice_backward(g, dy, shape, axis, index, index + 1 or None)


@rule("slice_scatter")
def _slice_scatter(g: Builder, x: GraphTensor, new: GraphTensor, axis: int, *bounds: Any) -> Term:
    axis, mask = axis % x.ndim, np.zeros(x.shape[axis], BOOL)
    mask[slice(*bounds)] = True
    placed = term(_slice_backward(g, new, x.shape, axis, *bounds)).to(x.dtype)
    return where(g.along(g.constant(mask), axis, x.ndim), placed, x)


@rule("select_scatter")
def _select_scatter(g: Builder, x: GraphTensor, new: GraphTensor, axis: int, index: int) -> Term:
    return _slice_scatter(g, x, new, axis, index, index + 1 or None)


@rule("index_select")
def _take(g: Builder, x: GraphTensor, axis: int, indices: GraphTensor, low: int = 0) -> GraphTensor:
    x = g.shaped(x, x.shape or (1,))
    taken = g.take(x, indices, axis)
    g.check_indices(indices, low, x.shape[axis])
    return taken


rule("embedding")(lambda g, table, indices, *_: _take(g, table, 0, indices))


@rule("index.Tensor")
def _index(g: Builder, x: GraphTensor, indices: Sequence[GraphTensor | None]) -> GraphTensor:
    (axis, chosen), *others = [(i, each) for i, each in enumerate(indices) if each is not None]
    if others or chosen.dtype.kind != "i":
        raise Unsupported
    return _take(g, x, axis, chosen, -x.shape[axis])


@rule("gather.default")
def _gather(g: Builder, x: GraphTensor, axis: int, indices: GraphTensor, _: bool) -> GraphTensor:
    x, indices = (g.shaped(each, each.shape or (1,)) for each in (x, indices))
    axis %= x.ndim
    x = x[tuple(slice(None if i == axis else size) for i, size in enumerate(indices.shape))]
    taken = g.take_along_axis(x, indices, axis)
    g.check_indices(indices, 0, x.shape[axis])
    return taken


def _hits(g: Builder, x: GraphTensor, axis: int, indices: GraphTensor, new: Any) -> Term:
    """Where a scatter writes, if it has one index for each line, as losses and extremes do."""
    if not x.ndim:
        raise Unsupported
    axis %= x.ndim
    lines = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    if indices.shape != lines or getattr(new, "shape", lines) != lines:
        raise Unsupported
    g.check_indices(indices, 0, x.shape[axis])
    cells = g.constant(np.arange(x.shape[axis], dtype=indices.dtype))
    return call("equal", g.along(cells, axis, x.ndim), indices)


@rule("scatter.value scatter.src")
def _scatter(g: Builder, x: GraphTensor, axis: int, indices: GraphTensor, new: Any) -> Term:
    return where(_hits(g, x, axis, indices, new), new, x)


@rule("scatter_add.default")
def _scatter_add(g: Builder, x: GraphTensor, axis: int, indices: GraphTensor, new: Any) -> Term:
    return where(_hits(g, x, axis, indices, new), term(x) + new, x)
