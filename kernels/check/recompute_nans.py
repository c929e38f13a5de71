"""Undoes what zeros in a packed filter make of a NaN or an infinity. See recompute_nans.cl."""

import math
from dataclasses import dataclass

import numpy as np

from graphconv.kernels.common.divisor import ceil_div
from graphconv.kernels.common.dtypes import KERNEL_NAMES
from graphconv.kernels.common.source import program
from graphconv.kernels.common.strided import VECTOR_BYTES, group_size, memory_time_s
from graphconv.kernels.common.target import Target
from graphconv.kernels.common.window import Window
from graphconv.kernels.gemm.geometry import struct
from graphconv.kernels.gemm.spec import MAX_RANK, View
from graphconv.kernels.map.elementwise import Epilogue
from graphconv.kernels.move.columns import VIEW, view_fields
from graphconv.scheduler.plan.tasks import Node, read, update

MAX_TERMS = 1024
"""The direct sum is not blocked."""

_PACKETS = 4
_REACH = np.dtype(
    [
        (name, "i4")
        for name in ("size", "positions", "taps", "scale", "dilation", "origin", "divisor")
    ]
)
_JOB = np.dtype(
    [
        *((name, VIEW) for name in ("image", "filter")),
        *((name, "i8") for name in ("offset", "packets")),
        ("reach", _REACH, (MAX_RANK,)),
        *((name, "i4") for name in ("groups", "channels", "features")),
        *((name, "i4") for name in ("has_bias", "has_addend", "relu")),
    ],
    align=True,
)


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
    image: View
    filter: View
    result: View
    """Of a 16-bit type, dense and channels-last, with whole packets in each pixel."""
    epilogue: Epilogue


def recompute_nans_node(name: str, job: Recomputation, target: Target) -> Node:
    result, bias, addend = job.result, job.epilogue.bias, job.epilogue.addend
    reaches = [
        (w.positions, w.size, w.taps, 1, -w.dilation, w.padding, w.stride)
        if job.backward
        else (w.size, w.positions, w.taps, w.stride, w.dilation, -w.padding, 1)
        for w in (*[Window(1, 1)] * (MAX_RANK - len(job.windows)), *job.windows)
    ]
    cells = job.batch * job.groups * job.features * math.prod(reach[1] for reach in reaches)
    width, group = VECTOR_BYTES // result.tensor.dtype.itemsize, group_size(target)
    fields = struct(
        _JOB,
        *(view_fields(job.image), view_fields(job.filter), result.offset, cells // width, reaches),
        *(job.groups, job.channels, job.features),
        *(bias is not None, addend is not None, job.epilogue.relu),
    )
    arguments = (
        *(read(view.tensor, view.part) for view in (job.image, job.filter)),
        update(result.tensor, result.part),
        read(bias.tensor) if bias else None,
        read(addend) if addend else None,
        fields,
    )
    dtype = KERNEL_NAMES[result.tensor.dtype]
    code = program(
        "check/recompute_nans.cl",
        TYPE=dtype,
        WIDTH=width,
        PACKETS=_PACKETS,
        GROUP=group,
        WIDE=False,
    )
    size = (ceil_div(cells, width * _PACKETS * group) * group,)
    time_s = memory_time_s(cells * result.tensor.dtype.itemsize, target)
    return Node(name, "recompute_nans", code, "recompute_nans", arguments, size, (group,), time_s)
