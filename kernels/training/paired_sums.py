"""Two sums in one pass, and all that a norm works out from them: the nodes of paired_sums.cl."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from graphconv.kernels.common.dtypes import KERNEL_NAMES
from graphconv.kernels.common.expression import (
    Expression,
    Operand,
    apply,
    cast,
)
from graphconv.kernels.common.strided import Strided, gpu_style
from graphconv.kernels.common.target import Target
from graphconv.kernels.map.traversal import Views, renumbered, without_axes
from graphconv.kernels.reduce.teams import Teams, results_like, with_outer_axis
from graphconv.scheduler.plan.tasks import Argument, DType, Node, TaskGraph, write

CENTRE, FIRST_SUM, SECOND_SUM, _CELL_COUNT = range(64, 68)
"""The numbers of the operands that the kernel works out itself."""
_SAMPLED_SHARE = 8
"""The mean of an eighth of the cells is within three standard deviations of the whole's."""


class Result(NamedTuple):
    expression: Expression
    """Of the sums, and of operands that do not vary along the summed axes."""
    destination: Strided


def sums_of(dtype: DType) -> list[Expression]:
    return [Operand(FIRST_SUM, dtype), Operand(SECOND_SUM, dtype)]


def rows_of(stacked: Strided, expressions: Sequence[Expression]) -> list[Result]:
    """`stacked` has a further, first axis for the expressions."""
    apart, first = stacked.strides[0], replace(stacked, strides=stacked.strides[1:])
    return [
        Result(expression, replace(first, offset=first.offset + row * apart))
        for row, expression in enumerate(expressions)
    ]


def emit_paired_sums(
    tasks: TaskGraph,
    name: str,
    shape: Sequence[int],
    axes: Sequence[int],
    terms: Sequence[Expression],
    operands: Sequence[Strided],
    results: Sequence[Result],
    target: Target,
    *,
    split: bool = True,
) -> None:
    """Sum two `terms` of float32 or float64 over `axes` of `shape`, which is not empty.

    Of a single term, the sums are those of its distance from CENTRE and of that distance's square.
    That centre is near the mean, so a large mean costs no precision.

    The destinations have every axis, and the same strides.
    """
    dtype, (sample, *others) = terms[0].dtype, terms
    job = _Job(
        shape, axes, {"BODY": sample, "FIRST": sample, "SECOND": terms[-1]}, operands, results
    )
    if not others:
        apart = apply("subtract", sample, Operand(CENTRE, dtype))
        centred = {"BODY": sample, "FIRST": apart, "SECOND": apply("square", apart)}
        job = replace(job, terms=centred, share=_SAMPLED_SHARE)

    kept = sums_of(dtype) + [Operand(own, dtype) for own in (CENTRE, _CELL_COUNT) if not others]
    leader = job.teams(target)[0].views.tensors[1]

    def first_stage(into: TaskGraph, parts: int) -> tuple[_Job, int]:
        """With the cells from one part's results to the next's."""
        copies = len(kept) * parts
        whole, size = results_like(into, f"{name}_parts", shape, axes, leader, dtype, copies)
        return replace(job, results=rows_of(with_outer_axis(whole, size), kept)), len(kept) * size

    parts = first_stage(TaskGraph(), 1)[0].teams(target)[0].parts() if split else 1
    if parts == 1:
        tasks.add(job.node(name, target))
        return
    first, part_stride = first_stage(tasks, parts)
    tasks.add(first.node(name, target, parts, part_stride))
    planes = [with_outer_axis(view, part_stride) for _, view in first.results]
    tasks.add(job.merging(planes, parts).node(f"{name}_merge", target))


@dataclass(frozen=True)
class _Job:
    shape: Sequence[int]
    axes: Sequence[int]
    terms: dict[str, Expression]
    operands: Sequence[Strided]
    results: Sequence[Result]
    share: int = 0

    def merging(self, planes: Sequence[Strided], parts: int) -> "_Job":
        """Over the parts' own values. Their sums are first moved to a common centre."""
        dtype, count = self.terms["BODY"].dtype, len(self.operands)
        first, second, *rest = (Operand(count + index, dtype) for index in range(len(planes)))
        terms: dict[str, Expression] = {"BODY": first, "FIRST": first, "SECOND": second}
        if rest:
            centre, cells = rest
            apart = apply("subtract", centre, Operand(CENTRE, dtype))
            moved = apply("add", first, apply("multiply", cells, apart))
            gained = apply("multiply", apart, apply("add", first, moved))
            terms = {"BODY": centre, "FIRST": moved, "SECOND": apply("add", second, gained)}
        return _Job(
            [parts, *(1 if axis in self.axes else size for axis, size in enumerate(self.shape))],
            [0],
            terms,
            [*map(with_outer_axis, self.operands), *planes],
            [Result(body, with_outer_axis(view)) for body, view in self.results],
            share=int(bool(rest)),
        )

    def teams(self, target: Target) -> tuple[Teams, dict[str, Expression]]:
        named = self.terms | {
            f"AFTER{index}": cast(body, view.tensor.dtype)
            for index, (body, view) in enumerate(self.results)
        }
        bodies, sources = renumbered(self.shape, list(named.values()), self.operands)
        model = replace(without_axes(self.results[0].destination, self.axes), offset=0)
        teams = Teams.over(self.shape, self.axes, Views([model, *sources], target))
        return teams, dict(zip(named, bodies, strict=True))

    def node(self, name: str, target: Target, parts: int = 1, part_stride: int = 0) -> Node:
        teams, expressions = self.teams(target)
        arguments: list[Argument] = []
        listed = ""
        for index, (_, view) in enumerate(self.results):
            arguments += write(view.tensor, view.part), np.int64(view.offset)
            listed += f"X({index}, {KERNEL_NAMES[view.tensor.dtype]}) "
        is_narrow = gpu_style(target) and teams.views.tensors[1].tensor.dtype.itemsize == 2
        defines: dict[str, int | str] = {
            "SHARE": self.share,
            "COMPENSATES": not is_narrow,
            "EACH_RESULT(X)": listed,
        }
        if is_narrow and not self.share:
            # With whole batches of two operands, a GPU's registers would hold fewer groups.
            defines["BATCH"] = teams.batch // 2
        return teams.node(
            name,
            "paired_sums",
            "training/paired_sums.cl",
            *arguments,
            expressions=expressions,
            total=self.terms["BODY"].dtype,
            parts=parts,
            part_stride=part_stride,
            defines=defines,
        )
