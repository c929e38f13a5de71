"""Undoes what zeros in a packed filter make of a NaN or an infinity. See recompute_nans.cl."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from graphconv.kernels.common.divisor import ceil_div
from graphconv.kernels.common.dtypes import KERNEL_NAMES
from graphconv.kernels.common.source import program
from graphconv.kernels.common.strided import VECTOR_BYTES, Strided, group_size, memory_time_s
from graphconv.kernels.common.structs import Struct
from graphconv.kernels.common.target import Target
from graphconv.kernels.common.window import Window
from graphconv.kernels.epilogue import Epilogue
from graphconv.kernels.gemm.spec import MAX_RANK
from graphconv.kernels.move.columns import view_fields
from graphconv.scheduler.plan.tasks import Node, read, update

MAX_TERMS = 1024
"""The direct sum is not blocked."""

_PACKETS = 4
_JOB = Struct("check/recompute_nans.cl", "Job")


class _Reach(NamedTuple):
    size: int
    positions: int
    taps: int
    scale: int
    dilation: int
    origin: int
    divisor: int


@dataclass(frozen=True)
class Recomputation:
    """The true convolution, whose sums run over `channels` and whose result has `features`."""

    backward: bool
    """Whether the image has the windows' positions, and the result their cells."""
    batch: int
    groups: int
    channels: int
    features: int
    windows: tuple[Window, ...]
    image: Strided
    filter: Strided
    result: Strided
    """Of a 16-bit type, dense and channels-last, with whole packets in each pixel."""
    epilogue: Epilogue
    """It must give NaN for a sum that is NaN."""


def recompute_nans_node(name: str, job: Recomputation, target: Target) -> Node:
    result = job.result
    reaches = [
        _Reach(w.positions, w.size, w.taps, 1, -w.dilation, w.padding, w.stride)
        if job.backward
        else _Reach(w.size, w.positions, w.taps, w.stride, w.dilation, -w.padding, 1)
        for w in (*[Window(1, 1)] * (MAX_RANK - len(job.windows)), *job.windows)
    ]
    cells = job.batch * job.groups * job.features * math.prod(reach.positions for reach in reaches)
    width, group = VECTOR_BYTES // result.tensor.dtype.itemsize, group_size(target)
    fields = _JOB(
        image=view_fields(job.image),
        filter=view_fields(job.filter),
        offset=result.offset,
        packets=cells // width,
        reach=reaches,
        groups=job.groups,
        channels=job.channels,
        features=job.features,
    )
    arguments = (
        *(read(view.tensor, view.part) for view in (job.image, job.filter)),
        update(result.tensor, result.part),
        *job.epilogue.arguments(),
        fields,
    )
    dtype = KERNEL_NAMES[result.tensor.dtype]
    code = program(
        "check/recompute_nans.cl",
        RESULT=dtype,
        WIDTH=width,
        PACKETS=_PACKETS,
        GROUP=group,
        WIDE=False,
    )
    code = job.epilogue.compiled_into(code)
    size = (ceil_div(cells, width * _PACKETS * group) * group,)
    time_s = memory_time_s(cells * result.tensor.dtype.itemsize, target)
    return Node(name, "recompute_nans", code, "recompute_nans", arguments, size, (group,), time_s)
