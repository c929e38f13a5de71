"""Two sums in one pass, as a norm needs in either direction: the nodes of paired_sums.cl."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from graphconv.kernels.common.expression import Expression, Operand
from graphconv.kernels.common.strided import Strided
from graphconv.kernels.common.target import Target
from graphconv.kernels.map.traversal import Views, renumbered, without_axes
from graphconv.kernels.reduce.reductions import emit_reduction
from graphconv.kernels.reduce.teams import Teams, results_like
from graphconv.scheduler.plan.tasks import TaskGraph


def emit_paired_sums(
    tasks: TaskGraph,
    name: str,
    shape: Sequence[int],
    axes: Sequence[int],
    expressions: Sequence[Expression],
    operands: Sequence[Strided],
    destination: Strided,
    target: Target,
    *,
    split: bool = True,
) -> None:
    """Sum two `expressions` of float32 or float64 over `axes` of `shape`, which is not empty.

    `destination` has no gaps, and a further, first axis for the two sums.
    """
    dtype, kind = destination.tensor.dtype, "paired_sums"
    (first, second), sources = renumbered(shape, expressions, operands)

    def teams_for(results: Strided) -> Teams:
        return Teams.over(shape, axes, Views([without_axes(results, axes), *sources], target))

    results, plane = replace(destination, strides=destination.strides[1:]), destination.strides[0]
    parts = teams_for(results).parts() if split else 1
    if parts > 1:
        results, plane = results_like(
            tasks, f"{name}_parts", shape, axes, sources[0], dtype, 2 * parts
        )
    node = teams_for(results).node(
        name,
        kind,
        "training/paired_sums.cl",
        np.int64(plane),
        expressions={"BODY": first, "SECOND": second},
        total=dtype,
        parts=parts,
        part_stride=2 * plane,
        defines={},
    )
    tasks.add(node)
    if parts > 1:
        emit_reduction(
            tasks,
            f"{name}_merge",
            shape=[parts, 2, *(1 if axis in axes else size for axis, size in enumerate(shape))],
            axes=[0],
            reduction="sum",
            expression=Operand(0, dtype),
            operands=[replace(results, strides=(2 * plane, plane, *results.strides))],
            destination=replace(destination, strides=(0, *destination.strides)),
            target=target,
            split=False,
            kind=kind,
        )
