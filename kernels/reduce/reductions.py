"""Sums, extremes and their positions over any axes: the nodes of reduction.cl."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from graphconv.kernels.common.divisor import ceil_div
from graphconv.kernels.common.dtypes import FLOAT32, INT32, INT64, is_float
from graphconv.kernels.common.expression import (
    Expression,
    Number,
    Operand,
    apply,
    cast,
    operands_of,
    substitute,
    value_type,
)
from graphconv.kernels.common.strided import Strided, dense_strides
from graphconv.kernels.common.target import Target
from graphconv.kernels.map.gather import emit_gather
from graphconv.kernels.map.launch import emit_map
from graphconv.kernels.map.traversal import Counter, Views, renumbered, without_axes
from graphconv.kernels.reduce.teams import Teams, results_like, with_outer_axis
from graphconv.scheduler.plan.tasks import DType, Node, TaskGraph, Tensor, write

_FOLDS = {
    "sum": "ADD",
    "mean": "ADD",
    "prod": "MULTIPLY",
    "max": "LARGER",
    "min": "SMALLER",
    "argmax": "LARGER",
    "argmin": "SMALLER",
}
REDUCTIONS = tuple(_FOLDS)
_SHORT_RUN_BYTES = 512
_FINDERS = 8
"""Finding a position costs a team more than a sum does, so fewer share a row."""
_MOST_ABREAST = 128
_MOST_POSITIONS = 2**31 - 1


def emit_reduction(
    tasks: TaskGraph,
    name: str,
    shape: Sequence[int],
    axes: Sequence[int],
    reduction: str,
    expression: Expression,
    operands: Sequence[Strided],
    destination: Strided,
    target: Target,
    *,
    after: Expression | None = None,
    split: bool = True,
    workspace_limit: int | None = None,
    kind: str = "reduce",
) -> None:
    """Add the nodes that fold `expression` over `axes` of `shape`, in a fixed order.

    Every view has all the axes; the destination's strides on `axes` are ignored. The fold has the
    expression's type, or int64 for a position, which counts through `axes` in C order. `after`
    reads it as operand `len(operands)`, and any operands that do not vary along `axes`.

    Few long folds are split into parts, which need a temporary, unless `split` is false.
    """
    cells = math.prod(shape[axis] for axis in axes)
    finds = reduction.startswith("arg")
    if cells == 0 and reduction not in ("sum", "mean", "prod"):
        raise ValueError(f"{reduction} of no cells has no value")
    if finds and cells > _MOST_POSITIONS:
        raise ValueError(f"{reduction} takes at most {_MOST_POSITIONS} cells, not {cells}")
    if not operands_of(expression):
        raise ValueError("a reduction's input must read an operand")

    own, dtype = len(operands), expression.dtype
    total = _total_type(dtype)
    if reduction in ("sum", "mean", "prod") and not is_float(dtype):
        # Unsigned, since signed overflow is undefined.
        expression = cast(expression, f"u{total.itemsize}")
    value: Expression = Operand(own, _total_type(expression.dtype))
    if finds:
        value = cast(Operand(own, _position_type(total)), INT64)
    else:
        value = cast(value, total)
        value = cast(apply("divide", value, cells) if reduction == "mean" else value, dtype)
    if after is not None:
        wanted = {leaf.index: leaf.dtype for leaf in operands_of(after)}.get(own, value.dtype)
        value = substitute(after, {own: cast(value, wanted)})

    job = _Job(shape, axes, reduction, expression, value, operands, destination, kind)
    if cells == 0:
        _emit_empty(tasks, name, job, target)
    elif 0 not in shape:
        _emit(tasks, name, job, target, workspace_limit if split else 0)


def _total_type(dtype: DType) -> DType:
    if dtype.itemsize >= 4:
        return dtype
    return FLOAT32 if is_float(dtype) else INT32


def _position_type(total: DType) -> DType:
    return np.dtype(f"i{total.itemsize}")


@dataclass(frozen=True)
class _Job:
    shape: Sequence[int]
    axes: Sequence[int]
    reduction: str
    body: Expression
    after: Expression
    """Reads the bare total, or position, as operand `len(operands)`."""
    operands: Sequence[Strided]
    destination: Strided
    kind: str

    @property
    def total(self) -> DType:
        return _total_type(self.body.dtype)

    @property
    def finds(self) -> bool:
        return self.reduction.startswith("arg")

    @property
    def result_shape(self) -> list[int]:
        return [1 if axis in self.axes else size for axis, size in enumerate(self.shape)]

    def first_stage(self, axes: Sequence[int], totals: Strided) -> "_Job":
        bare = Operand(len(self.operands), self.total)
        return replace(self, axes=axes, after=bare, destination=totals)

    def teams(self, target: Target) -> tuple[Teams, dict[str, Expression]]:
        after = cast(self.after, self.destination.tensor.dtype)
        (body, after), sources = renumbered(self.shape, [self.body, after], self.operands)
        counters = []
        if self.finds:
            sizes = [size if axis in self.axes else 1 for axis, size in enumerate(self.shape)]
            steps = zip(sizes, dense_strides(sizes), strict=True)
            counters.append(Counter(tuple(step * (size > 1) for size, step in steps)))
        views = Views([without_axes(self.destination, self.axes), *sources], target, counters)
        teams = Teams.over(self.shape, self.axes, views, in_order=self.finds, skews=True)
        if self.finds:
            teams = replace(teams, least_sharers=_FINDERS)
        return teams, {"BODY": body, "AFTER": after}

    def defines(self) -> dict[str, int | str]:
        fold, total = _FOLDS[self.reduction], self.total
        if fold in ("ADD", "MULTIPLY"):
            neutral = str(int(fold == "MULTIPLY"))
        elif is_float(total):
            neutral = "-INFINITY" if fold == "LARGER" else "INFINITY"
        else:
            limit = f"{value_type(total).upper()}_{'MIN' if fold == 'LARGER' else 'MAX'}"
            neutral = "0" if total.kind == "u" and fold == "LARGER" else limit
        return {
            "FOLD": fold,
            "NEUTRAL": f"((TOTAL){neutral})",
            "ROUNDS": fold == "ADD" and is_float(total),
        }

    def node(
        self,
        name: str,
        target: Target,
        parts: int = 1,
        part_stride: int = 0,
        positions: Tensor | None = None,
    ) -> Node:
        teams, expressions = self.teams(target)
        abreast = 0 if self.finds else teams.abreast(parts, _MOST_ABREAST)
        form = {"FINDS": self.finds + (positions is not None), "ABREAST": abreast and _MOST_ABREAST}
        return teams.node(
            name,
            self.kind,
            "reduce/reduction.cl",
            None if positions is None else write(positions),
            expressions=expressions,
            total=self.total,
            parts=parts,
            part_stride=part_stride,
            abreast=abreast,
            defines=self.defines() | form,
        )


def _emit_empty(tasks: TaskGraph, name: str, job: _Job, target: Target) -> None:
    start = Number(int(job.reduction == "prod"), job.total)
    body = substitute(job.after, {len(job.operands): start})
    where = job.result_shape
    emit_map(tasks, name, where, body, job.operands, job.destination, target, kind=job.kind)


def _emit(tasks: TaskGraph, name: str, job: _Job, target: Target, limit: int | None) -> None:
    teams, _ = job.teams(target)
    leader = teams.views.tensors[1]
    outer = None if job.finds else teams.outer_axes(job.axes, _SHORT_RUN_BYTES)
    for axes in [outer, job.axes] if outer else [job.axes]:
        scratch, size = results_like(TaskGraph(), name, job.shape, axes, leader, job.total)
        first = job.first_stage(axes, scratch).teams(target)[0]
        parts = first.parts()
        if limit is not None:
            # Positions need four temporaries, each of which is aligned.
            room = limit // (4 if job.finds else 1)
            room -= room % target.device.alignment
            parts = min(parts, room // (size * job.total.itemsize))
        if parts > (axes is not outer):
            parts = ceil_div(first.terms, ceil_div(first.terms, parts))
            _emit_split(tasks, name, job, axes, leader, parts, target)
            return
    tasks.add(job.node(name, target))


def _emit_split(
    tasks: TaskGraph,
    name: str,
    job: _Job,
    axes: Sequence[int],
    leader: Strided,
    parts: int,
    target: Target,
) -> None:
    own = len(job.operands)
    totals, size = results_like(tasks, f"{name}_parts", job.shape, axes, leader, job.total, parts)
    positions: Tensor | None = None
    if job.finds:
        positions = tasks.temporary(f"{name}_positions", (parts, size), _position_type(job.total))
    tasks.add(job.first_stage(axes, totals).node(name, target, parts, size, positions))

    # The parts' totals are operand `own`, so the final total moves to the next number.
    last = _position_type(job.total) if job.finds else job.total
    merge = replace(
        job,
        shape=[parts, *job.first_stage(axes, totals).result_shape],
        axes=[0, *(axis + 1 for axis in job.axes)],
        body=Operand(own, job.total),
        after=substitute(job.after, {own: Operand(own + 1, last)}),
        operands=[*map(with_outer_axis, job.operands), with_outer_axis(totals, size)],
        destination=with_outer_axis(job.destination),
    )
    if positions is None:
        _emit(tasks, f"{name}_merge", merge, target, 0)
        return
    best, found = (
        replace(totals, tensor=tasks.temporary(f"{name}_{role}", (size,), last))
        for role in ("best_part", "position")
    )
    merge = replace(merge, after=Operand(own + 1, last), destination=with_outer_axis(best))
    _emit(tasks, f"{name}_merge", merge, target, 0)
    shape, table = job.result_shape, replace(totals, tensor=positions)
    emit_gather(tasks, f"{name}_pick", shape, table, best, found, target, length=parts, stride=size)
    operands = [*job.operands, found]
    emit_map(tasks, f"{name}_store", shape, job.after, operands, job.destination, target)
