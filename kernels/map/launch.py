"""An expression of strided operands, cell by cell: the nodes of map.cl."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from graphconv.kernels.common.expression import Expression, Operand, cast
from graphconv.kernels.common.strided import Strided, gpu_style
from graphconv.kernels.common.target import Target
from graphconv.kernels.map.sweep import Sweep
from graphconv.kernels.map.traversal import MAX_AXES, Views, renumbered
from graphconv.kernels.move.copy import emit_copy
from graphconv.scheduler.plan.tasks import TaskGraph

_GPU_BYTES_IN_FLIGHT = 64
"""For each work-item. More would only take registers."""
_MOST_GPU_PACKETS = 4


def emit_map(
    tasks: TaskGraph,
    name: str,
    shape: Sequence[int],
    expression: Expression,
    operands: Sequence[Strided],
    destination: Strided,
    target: Target,
    *,
    kind: str = "map",
) -> None:
    """Add a node that stores `expression`, cast to the destination's type, in each cell of `shape`.

    An operand may be the destination itself, but may not overlap it in any other way.
    """
    if 0 in shape:
        return
    dtype = destination.tensor.dtype
    (body,), sources = renumbered(shape, [cast(expression, dtype)], operands)
    views = Views([destination, *sources], target, raw=isinstance(body, Operand))
    if views.raw:
        inner, *others = views.axes(shape, range(len(shape)))
        transposes = inner.strides[1] > 1 and any(axis.strides[1] == 1 for axis in others)
        if transposes and len(others) < MAX_AXES and destination.tensor != sources[0].tensor:
            emit_copy(tasks, name, shape, sources[0], destination, target, kind=kind)
            return
        body = Operand(1, np.dtype(f"u{dtype.itemsize}"))
    sweep, packets = _shared_out(Sweep.over(shape, views))
    tasks.add(sweep.node(name, kind, "map/map.cl", expressions={"BODY": body}, packets=packets))


def _shared_out(sweep: Sweep) -> tuple[Sweep, int]:
    """With the packets that a GPU's work-item takes.

    Vectors over the channels can be more bytes than the image. A work-item then takes packets that
    share them.
    """
    traversal = sweep.traversal
    _, *sources = traversal.views.tensors

    def packets(fetched: Iterable[Strided]) -> int:
        size = traversal.width * sum(view.tensor.dtype.itemsize for view in fetched)
        return min(max(_GPU_BYTES_IN_FLIGHT // max(size, 1), 1), _MOST_GPU_PACKETS)

    own = packets(sources)
    if not gpu_style(traversal.views.target) or len(traversal.axes) == 1:
        return sweep, own
    second = traversal.axes[1]
    moving = [view for view, stride in zip(sources, second.strides[1:], strict=True) if stride]
    shared = math.gcd(packets(moving), second.length)
    if own < shared <= sweep.waves and len(traversal.axes) < MAX_AXES:
        return sweep.stacked(shared), shared
    return sweep, own
