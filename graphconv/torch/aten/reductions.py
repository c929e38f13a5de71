"""Operators that fold axes."""

import math
from functools import partial
from typing import Any

from graphconv.graph.tensor import GraphTensor
from graphconv.kernels.common.dtypes import BOOL
from graphconv.torch.aten.builder import Builder, axes_of
from graphconv.torch.aten.sums import Moments
from graphconv.torch.aten.table import RULES, Unsupported, rule
from graphconv.torch.aten.terms import call, term, wide


def _fold(kind: str, g: Builder, x: GraphTensor, dims: Any = None, *_: Any) -> GraphTensor:
    """In the result's type, which is how `dtype=` and the promotion of integers show."""
    x = g.store(term(x).to(g.result.dtype))
    folded: GraphTensor = getattr(g, kind)(x, axes_of(dims, x.ndim), keepdims=True) if x.ndim else x
    return folded


def _fold_all(kind: str, g: Builder, x: GraphTensor, *_: Any) -> GraphTensor:
    return _fold(kind, g, x)


def _truth(kind: str, g: Builder, x: GraphTensor, dims: Any = None, *_: Any) -> GraphTensor:
    x = g.store(term(x).to(BOOL))
    return x if dims == [] else _fold(kind, g, x, dims)


def _position(kind: str, g: Builder, x: GraphTensor, axis: int | None, _: bool) -> GraphTensor:
    found: GraphTensor = getattr(g, f"arg{kind}")(x, axis if x.ndim else None, keepdims=True)
    return found


def _extreme(kind: str, g: Builder, x: GraphTensor, *arguments: Any) -> list[GraphTensor]:
    return [_fold(kind, g, x, *arguments), _position(kind, g, x, *arguments)]


for _kind, _overload in (("sum", "dim_IntList"), ("mean", "dim"), ("prod", "dim_int")):
    RULES[f"{_kind}.default"] = partial(_fold_all, _kind)
    RULES[f"{_kind}.{_overload}"] = partial(_fold, _kind)
for _kind, _logical in (("max", "any"), ("min", "all")):
    RULES[f"{_kind}.default"] = RULES[f"a{_kind}"] = partial(_fold, _kind)
    RULES[f"{_kind}.dim"] = partial(_extreme, _kind)
    RULES[f"arg{_kind}"] = partial(_position, _kind)
    RULES[_logical] = partial(_truth, _kind)


def _rows(kind: str, g: Builder, x: GraphTensor, axis: int, _: bool) -> GraphTensor:
    rows: GraphTensor = getattr(g, kind)(g.shaped(x, x.shape or (1,)), axis)
    return rows


RULES["_softmax"], RULES["_log_softmax"] = partial(_rows, "softmax"), partial(_rows, "log_softmax")


@rule("var_mean.correction")
def _var_mean(g: Builder, x: GraphTensor, dims: Any, correction: Any, _: bool) -> list[GraphTensor]:
    found = Moments(g, x, axes_of(dims, x.ndim))
    return found.stored(found.corrected(1 if correction is None else correction), found.mean)


rule("var.correction")(lambda g, *arguments: _var_mean(g, *arguments)[0])
rule("std.correction")(lambda g, *arguments: g.sqrt(_var_mean(g, *arguments)[0]))


@rule("linalg_vector_norm")
def _norm(g: Builder, x: GraphTensor, order: float, dims: Any, *_: Any) -> GraphTensor:
    if not x.size or not x.ndim:
        raise Unsupported
    sizes, axes = call("abs", wide(term(x).to(g.result.dtype))), axes_of(dims, x.ndim)
    if math.isinf(order):
        return g.fold("max" if order > 0 else "min", sizes, axes)
    if not order:
        return g.fold("sum", call("not_equal", sizes, 0).to(sizes.dtype), axes)
    powers = sizes * sizes if order == 2 else sizes if order == 1 else call("power", sizes, order)
    total = g.fold("sum", powers, axes)
    return total if order == 1 else g.power(total, 1 / order)
