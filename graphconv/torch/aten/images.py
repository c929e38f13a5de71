"""Pools, resizes and padding that repeats cells. Each gradient is its tables, transposed."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from graphconv.graph.tensor import GraphTensor
from graphconv.kernels.common.dtypes import INT32, INT64
from graphconv.kernels.map.sampling import Sampling
from graphconv.kernels.training.taps import Taps
from graphconv.problem.options import Shape
from graphconv.torch.aten.builder import Builder
from graphconv.torch.aten.shapes import padding_by_axis
from graphconv.torch.aten.table import RULES, rule
from graphconv.torch.aten.terms import term

Tables: TypeAlias = dict[int, Taps]
Tabulation: TypeAlias = Callable[..., Tables]
"""Gets the rank of the images, the shapes of the input and the result, and the other arguments."""

_CUBIC_SHARPNESS = -0.75


def _axes(rank: int, old: Shape, new: Shape, *lists: Sequence[Any]) -> list[tuple[Any, ...]]:
    """Each of the last `rank` axes, its two sizes, and its entry of each list."""
    first = len(old) - rank
    entries = ((list(values) * rank)[:rank] for values in lists)
    return list(zip(range(first, len(old)), old[first:], new[first:], *entries, strict=True))


def _max_windows(rank: int, old: Shape, new: Shape, size: Any, stride: Any, *rest: Any) -> Tables:
    axes = _axes(rank, old, new, size, stride or size, *rest[:2])
    return {
        axis: Taps.of(inputs, np.arange(outputs)[:, None] * step + np.arange(taps) * gap - before)
        for axis, inputs, outputs, taps, step, before, gap in axes
    }


def _mean_windows(rank: int, old: Shape, new: Shape, size: Any, stride: Any, *rest: Any) -> Tables:
    padding, _, counts_padding, divisor = rest
    tables: Tables = {}
    for axis, inputs, outputs, taps, step, width in _axes(
        rank, old, new, size, stride or size, padding
    ):
        cells = np.arange(outputs)[:, None] * step + np.arange(taps) - width
        edge = width * counts_padding
        counts = ((cells >= -edge) & (cells < inputs + edge)).sum(1, keepdims=True)
        if divisor:
            counts = np.array(1 if tables else divisor)
        tables[axis] = Taps.of(inputs, cells, 1 / counts)
    return tables


def _adaptive_windows(rank: int, old: Shape, new: Shape, *_: Any) -> Tables:
    tables = {}
    for axis, inputs, outputs in _axes(rank, old, new):
        index = np.arange(outputs)[:, None]
        starts, ends = index * inputs // outputs, -(-(index + 1) * inputs // outputs)
        cells = starts + np.arange((ends - starts).max())
        tables[axis] = Taps.of(inputs, np.where(cells < ends, cells, -1), 1 / (ends - starts))
    return tables


def _borders(mode: Any, rank: int, old: Shape, new: Shape, flat: Sequence[int]) -> Tables:
    tables = {}
    for axis, inputs, outputs, (before, after) in _axes(
        rank, old, new, padding_by_axis(flat, rank)
    ):
        cells = np.pad(np.arange(inputs), (max(before, 0), max(after, 0)), mode)
        tables[axis] = Taps.of(inputs, cells[max(-before, 0) :][:outputs, None])
    return tables


def _resizing(old: Shape, new: Shape, mode: str, aligns: bool, scales: Sequence[float]) -> Tables:
    tables = {}
    for axis, inputs, outputs, scale in _axes(len(old) - 2, old, new, scales or [None]):
        if mode.startswith("nearest"):
            cells, weights = _nearest(inputs, outputs, scale, mode)[None], np.ones((1, 1))
        else:
            keeps_cells = aligns or (inputs == outputs and mode == "linear")
            rule = "align_corners" if aligns else "half_pixel"
            sampling = Sampling(inputs, outputs, rule, None if keeps_cells else scale)
            firsts, weights = sampling.taps(mode, _CUBIC_SHARPNESS)
            cells = firsts + np.arange(len(weights))[:, None]
        tables[axis] = Taps.of(inputs, np.clip(cells, 0, inputs - 1).T, weights.T)
    return tables


def _nearest(inputs: int, outputs: int, scale: float | None, mode: str) -> Any:
    """PyTorch's cells, which the roundings of float32 decide."""
    cells = np.arange(outputs, dtype=np.float32)
    step = np.float32(1 / scale) if scale else np.float32(inputs) / np.float32(outputs)
    if mode == "nearest-exact":
        return np.floor((cells + 0.5) * step)
    return (
        cells // (outputs // inputs) if outputs in (inputs, 2 * inputs) else np.floor(cells * step)
    )


def _transposed(tables: Tables) -> Tables:
    return {axis: table.transposed for axis, table in tables.items()}


def _blend(tabulate: Tabulation, g: Builder, x: GraphTensor, *arguments: Any) -> GraphTensor:
    return g.resample("blend", tabulate(x.shape, g.result.shape, *arguments), x)


def _blend_backward(
    tabulate: Tabulation, g: Builder, dy: GraphTensor, _: Any, *arguments: Any
) -> GraphTensor:
    return g.resample("blend", _transposed(tabulate(g.result.shape, dy.shape, *arguments)), dy)


def _batched(g: Builder, rank: int, x: GraphTensor) -> GraphTensor:
    return g.shaped(x, (1,) * (rank + 2 - x.ndim) + x.shape)


def _pool_options(rank: int, **lists: Sequence[int]) -> dict[str, Any]:
    return {name: (list(values) * rank)[:rank] for name, values in lists.items() if values}


def _average_pool(rank: int, g: Builder, x: GraphTensor, *arguments: Any) -> GraphTensor:
    size, stride, padding, rounds_up, counts_padding, divisor = arguments
    if divisor:
        return _blend(partial(_mean_windows, rank), g, x, *arguments)
    options = _pool_options(rank, size=size, stride=stride, padding=padding)
    options |= {"ceil_mode": rounds_up, "count_include_pad": counts_padding}
    return g.average_pool(_batched(g, rank, x), **options)


def _positions(g: Builder, tables: Tables, x: GraphTensor) -> GraphTensor:
    """As PyTorch's int64. The gradient reads the narrower ones."""
    positions = g.resample("choose", tables, x)
    indices = g.cast(positions, INT64)
    g.known["positions", indices] = positions
    return indices


def _max_pool(rank: int, g: Builder, x: GraphTensor, *arguments: Any) -> list[GraphTensor]:
    size, stride, padding, dilation, rounds_up = arguments
    options = _pool_options(rank, size=size, stride=stride, padding=padding, dilation=dilation)
    y = g.max_pool(_batched(g, rank, x), ceil_mode=rounds_up, **options)
    return [y, _positions(g, _max_windows(rank, x.shape, g.result.shape, *arguments), x)]


def _adaptive_max_pool(rank: int, g: Builder, x: GraphTensor, _: Any) -> list[GraphTensor]:
    indices = _positions(g, _adaptive_windows(rank, x.shape, g.result.shape), x)
    cells, chosen = (g.reshape(each, (*x.shape[:-rank], -1)) for each in (x, indices))
    return [g.take_along_axis(cells, chosen, -1), indices]


def _route(tabulate: Tabulation, g: Builder, dy: GraphTensor, _: Any, *rest: Any) -> GraphTensor:
    *arguments, indices = rest
    positions = g.known.get(("positions", indices)) or g.store(term(indices).to(INT32))
    tables = _transposed(tabulate(g.result.shape, dy.shape, *arguments))
    return g.resample("route", tables, dy, positions)


def _pad(mode: str, rank: int, g: Builder, x: GraphTensor, flat: Sequence[int]) -> GraphTensor:
    if min(flat) < 0:
        return _blend(partial(_borders, mode, rank), g, x, flat)
    return g.pad(x, padding_by_axis(flat, x.ndim), mode)


for _rank in (1, 2, 3):
    for _name, _mode in (("reflection", "reflect"), ("replication", "edge")):
        RULES[f"{_name}_pad{_rank}d"] = partial(_pad, _mode, _rank)
        _tabulate = partial(_borders, _mode, _rank)
        RULES[f"{_name}_pad{_rank}d_backward"] = partial(_blend_backward, _tabulate)
for _rank in (2, 3):
    _adaptive = partial(_adaptive_windows, _rank)
    RULES[f"avg_pool{_rank}d"] = partial(_average_pool, _rank)
    RULES[f"avg_pool{_rank}d_backward"] = partial(_blend_backward, partial(_mean_windows, _rank))
    RULES[f"_adaptive_avg_pool{_rank}d"] = partial(_blend, _adaptive)
    RULES[f"_adaptive_avg_pool{_rank}d_backward"] = partial(_blend_backward, _adaptive)
    RULES[f"max_pool{_rank}d_with_indices"] = partial(_max_pool, _rank)
    RULES[f"max_pool{_rank}d_with_indices_backward"] = partial(_route, partial(_max_windows, _rank))
    RULES[f"adaptive_max_pool{_rank}d"] = partial(_adaptive_max_pool, _rank)
    RULES[f"adaptive_max_pool{_rank}d_backward"] = partial(_route, _adaptive)


@rule("graphconv.resize")
def _resize(g: Builder, x: GraphTensor, size: Sequence[int], *arguments: Any) -> GraphTensor:
    """The graph's own kernel is faster, where it reads the same cells."""
    mode, aligns, scales = arguments
    axes = _axes(x.ndim - 2, x.shape, g.result.shape, scales or [None])
    if mode == "nearest":
        is_usual = all(
            np.array_equal(_nearest(old, new, by, mode), np.arange(new) * old // new)
            for _, old, new, by in axes
        )
    else:
        is_usual = mode != "nearest-exact" and all(
            by is None or old * by == new for _, old, new, by in axes
        )
    if is_usual:
        return g.resize(x, size, mode=mode, align_corners=aligns)
    return _blend(_resizing, g, x, *arguments)


RULES["graphconv.resize_backward"] = partial(_blend_backward, _resizing)
