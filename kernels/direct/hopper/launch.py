"""The nodes of gather.cl and correlate.cl."""

from dataclasses import replace
from typing import Any

from graphconv.kernels.common.divisor import divisor
from graphconv.kernels.common.dtypes import KERNEL_NAMES
from graphconv.kernels.common.source import program
from graphconv.kernels.common.structs import Struct
from graphconv.kernels.common.target import Target
from graphconv.kernels.direct.hopper.search import estimate_s
from graphconv.kernels.direct.hopper.strips import GROUP, Strips, first_cell, lead
from graphconv.kernels.direct.spec import Direct, emit_in_parts
from graphconv.scheduler.plan.tasks import Node, TaskGraph

_JOB = Struct("direct/hopper/ring.cl", "Job")


def emit_strips(tasks: TaskGraph, name: str, strips: Strips, target: Target) -> None:
    """Add a `depthwise` node, and a `reduce` if a weight gradient is split."""

    def node_of(job: Direct) -> Node:
        return _node(name, replace(strips, job=job), target)

    parts = strips.chunks if strips.job.correlates else 1
    emit_in_parts(tasks, name, strips.job, parts, node_of, target)


def _planes(strips: Strips) -> dict[str, dict[str, Any]]:
    job, (_, y, x) = strips.job, strips.job.axes
    source = {
        "offset": job.source.offset,
        "image": job.source.outer,
        "row": y.source,
        "column": x.source,
        "rows": y.size,
        "columns": x.size,
        "first_row": first_cell(y),
        "first_column": first_cell(x),
        "strip_rows": strips.rows * y.down // y.up,
        "pitch": divisor(strips.pitch * x.down // x.up),
    }
    grid = {
        "offset": job.grid.offset,
        "image": job.grid.outer,
        "row": y.grid,
        "column": x.grid,
        "rows": y.positions,
        "columns": x.positions,
        "first_row": 0,
        "first_column": 0,
        "strip_rows": strips.rows,
        "pitch": divisor(strips.pitch),
    }
    return {"source": source, "grid": grid}


def _node(name: str, strips: Strips, target: Target) -> Node:
    job, (_, y, x) = strips.job, strips.job.axes
    fields = _JOB(
        **_planes(strips),
        filter=job.filter.offset,
        filter_channel=job.filter.group,
        filter_row=y.filter,
        filter_column=x.filter,
        strips=divisor(strips.strips),
        blocks=divisor(strips.blocks),
        tiles=job.batch * strips.strips,
        channels=job.groups,
        first_turn=strips.first_turn,
        turns=strips.turns,
        zero=0,
        steps=strips.steps,
        part_stride=job.weights,
    )
    code = program(
        f"direct/hopper/{'correlate' if job.correlates else 'gather'}.cl",
        INPUT=KERNEL_NAMES[job.dtype],
        PTX_INPUT=f'"{KERNEL_NAMES[job.dtype]}"',
        RESULT=KERNEL_NAMES[job.result.tensor.dtype],
        GROUP=GROUP,
        PIXELS=strips.pixels,
        MAY_ADD=job.epilogue.addend is not None,
        SLOTS=strips.slots,
        TAPS=x.taps,
        UP=x.up,
        DOWN=x.down,
        LEAD_Y=lead(y),
        LEAD_X=lead(x),
        EMULATED=not target.device.compute_capability,
    )
    kernel = "depthwise_diagonals" if job.correlates else "depthwise_bands"
    sizes = (strips.blocks * strips.chunks * GROUP,), (GROUP,)
    code, time_s = job.epilogue.compiled_into(code), estimate_s(strips, target)
    return Node(name, "depthwise", code, kernel, (*job.arguments(), fields), *sizes, time_s)
