"""Cells picked by a tensor of indices: the nodes of gather.cl."""

from collections.abc import Sequence

from graphconv.kernels.common.strided import Strided
from graphconv.kernels.common.structs import Struct
from graphconv.kernels.common.target import Target
from graphconv.kernels.map.sweep import Sweep
from graphconv.kernels.map.traversal import Views, footprint
from graphconv.scheduler.plan.tasks import TaskGraph

_JOB = Struct("map/gather.cl", "Job")


def emit_gather(
    tasks: TaskGraph,
    name: str,
    shape: Sequence[int],
    source: Strided,
    indices: Strided,
    destination: Strided,
    target: Target,
    *,
    length: int,
    stride: int,
    kind: str = "gather",
) -> None:
    """All three views have the result's `shape`. The indexed axis has this `length` and `stride`.

    For `take`, the source has stride 0 on the indices' axes, and the indices on all others.
    An index outside [-length, length) gives zero.
    """
    if 0 in shape:
        return
    if indices.tensor.dtype.kind not in "iu":
        raise ValueError(f"indices must be integers, not {indices.tensor.dtype}")
    sweep = Sweep.over(shape, Views([destination, source, indices], target, pitch=stride, raw=True))
    job, read_bytes = _JOB(length=length, stride=stride), footprint(shape, destination)
    tasks.add(sweep.node(name, kind, "map/gather.cl", job, read_bytes=read_bytes))
