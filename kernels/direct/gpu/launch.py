"""The nodes of gather.cl and correlate.cl."""

from dataclasses import replace

from graphconv.kernels.common.divisor import divisor
from graphconv.kernels.common.dtypes import BFLOAT16, FLOAT32, KERNEL_NAMES, accumulator
from graphconv.kernels.common.source import program
from graphconv.kernels.common.strided import Strided
from graphconv.kernels.common.structs import Struct
from graphconv.kernels.common.target import Target
from graphconv.kernels.direct.gpu.shares import Shares, estimate_s, resident_spread, shares_of
from graphconv.kernels.direct.gpu.tiling import Shape, Tiling, channel_stride, tilings
from graphconv.kernels.direct.spec import Direct, emit_in_parts
from graphconv.scheduler.plan.tasks import Node, Program, TaskGraph

_JOB = Struct("direct/gpu/tiles.cl", "Job")
_WORDS = {1: "uchar", 2: "ushort", 4: "uint", 8: "uint2", 16: "uint4"}
_PASS_BYTES = 112
"""Of each work-item's sums."""
_LARGE_TAPS = 49
"""From here on, a span does not fit the registers."""


def default_spread(job: Direct, target: Target) -> int:
    return resident_spread(tilings(job, target)[0])


def emit_tiled(
    tasks: TaskGraph, name: str, job: Direct, target: Target, spread: int, wish: Shape
) -> None:
    """Add a `depthwise` node, and a `reduce` if `spread` splits a weight gradient."""
    tiling = min(
        tilings(job, target, wish),
        key=lambda tiling: estimate_s(tiling, shares_of(tiling, target, spread), target),
    )
    shares = shares_of(tiling, target, spread)

    def node_of(job: Direct) -> Node:
        return _node(name, replace(tiling, job=job), shares, target)

    emit_in_parts(tasks, name, job, shares.chunks if job.correlates else 1, node_of, target)


def _view(view: Strided, channel: int) -> dict[str, int]:
    return {"offset": view.offset, "image": view.outer, "channel": channel, "term": view.channel}


def _node(name: str, tiling: Tiling, shares: Shares, target: Target) -> Node:
    job = tiling.job
    tap_blocks = tiling.tap_blocks if job.correlates else 1
    fields = _JOB(
        source=_view(job.source, job.source.group),
        grid=_view(job.grid, channel_stride(job.grid, job.features)),
        filter=_view(job.filter, job.filter.outer if job.features > 1 else job.filter.group),
        part_stride=job.weights,
        axis=[sweep.axis.fields for sweep in tiling.sweeps],
        sweep=[
            {
                "spacing": divisor(sweep.residues),
                "tiles": divisor(sweep.tiles),
                "cell_step": sweep.cell_step,
                "tap_blocks": sweep.tap_blocks,
            }
            for sweep in tiling.sweeps
        ],
        multiplier=divisor(job.features),
        tap_blocks=divisor(tap_blocks),
        blocks=divisor(shares.blocks),
        block=divisor(shares.block),
        workers=divisor(shares.workers),
        channels=tiling.channels,
        terms=job.channels,
        tiles=tiling.tiles,
        steps=shares.steps,
        rows=tiling.sweeps[1].length,
    )
    kernel = "depthwise_weights" if job.correlates else "depthwise"
    sizes = (tap_blocks * shares.blocks * shares.chunks * tiling.group,), (tiling.group,)
    code, time_s = _program(tiling, target), estimate_s(tiling, shares, target)
    return Node(name, "depthwise", code, kernel, (*job.arguments(), fields), *sizes, time_s)


def _program(tiling: Tiling, target: Target) -> Program:
    job, (_, y, x) = tiling.job, tiling.sweeps
    source_cells = tiling.source_width * (tiling.source_pack or 1)
    grid_cells = tiling.width * (tiling.grid_pack or 1)
    is_large = tiling.taps >= _LARGE_TAPS and tiling.channels_last and y.length > 1
    if job.correlates:
        passed = min(_PASS_BYTES // accumulator(job.dtype).itemsize, tiling.taps * tiling.width)
        own = {"MOST_CHANNELS": tiling.most_channels, "PASS": passed}
    else:
        rounds = (target.device.compute_capability or (0, 0)) >= (8, 0)
        own = {
            "LOOPED": tiling.looped,
            "RAGGED": tiling.ragged,
            "SKIPS": is_large,
            "STAGED": tiling.most_channels * tiling.staged,
            "ROUNDS_BFLOAT": rounds and job.grid.tensor.dtype == BFLOAT16,
        }
    code = program(
        f"direct/gpu/{'correlate' if job.correlates else 'gather'}.cl",
        INPUT=KERNEL_NAMES[job.dtype],
        RESULT=KERNEL_NAMES[job.result.tensor.dtype],
        GRID=KERNEL_NAMES[job.grid.tensor.dtype],
        GROUP=tiling.group,
        WIDE=_is_wide(tiling, target),
        CHANNELS_LAST=tiling.channels_last,
        WIDTH=tiling.width,
        ROWS=1 if tiling.rolls else y.length,
        RUN=x.length,
        TAPS_Y=y.taps,
        TAPS_X=x.taps,
        UP_Y=y.up,
        UP_X=x.up,
        DOWN_Y=y.down,
        DOWN_X=x.down,
        LEAD_Y=y.lead(),
        LEAD_X=x.lead(tiling.source_pack),
        ROLLS=tiling.rolls,
        PHASED=tiling.phased,
        SOURCE_WIDTH=tiling.source_width,
        SOURCE_PACK=tiling.source_pack,
        GRID_PACK=tiling.grid_pack,
        SOURCE_WORDS=_WORDS[source_cells * job.dtype.itemsize],
        GRID_WORDS=_WORDS[grid_cells * job.grid.tensor.dtype.itemsize],
        AHEAD=3 if is_large else 1 if tiling.rolls else y.span(),
        SHORT_SUMS=job.dtype == FLOAT32,
        **own,
    )
    return job.epilogue.compiled_into(code)


def _is_wide(tiling: Tiling, target: Target) -> bool:
    """Whether an offset, or the number of a cell inside or outside its tensor, may need 64 bits."""
    job = tiling.job
    reach = max(view.tensor.size for view in (job.source, job.filter, job.grid))
    for sweep in tiling.sweeps:
        axis = sweep.axis
        positions = axis.positions + (sweep.length + 1) * sweep.spacing
        taps = axis.taps + 2 * sweep.taps * axis.period
        cells = positions * axis.down + taps * axis.dilation + abs(axis.padding) + axis.size
        reach = max(reach, cells, axis.period**2)
    return reach > target.offset_limit
