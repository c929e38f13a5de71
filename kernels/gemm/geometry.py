"""Passes a `Gemm` to a kernel: the struct, parameters and arguments that geometry.cl declares."""

import math
from functools import cache
from typing import Any

import numpy as np

from graphconv.kernels.common.divisor import divisor
from graphconv.kernels.common.dtypes import KERNEL_NAMES
from graphconv.kernels.common.strided import Strided
from graphconv.kernels.common.structs import Struct
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.backend import GemmConfig
from graphconv.kernels.gemm.spec import MAX_PHASES, MAX_RANK, Gemm, Phase
from graphconv.scheduler.plan.tasks import Argument, DType, read, update, write

_PHASE = Struct("gemm/geometry.cl", "Phase")
_OTHER_ARGUMENT_BYTES = 400
"""The pointers, the tiling and the longest epilogue."""


@cache
def _geometry_struct(phases: int) -> Struct:
    return Struct("gemm/geometry.cl", "Geometry", PHASES=phases)


def most_phases(target: Target) -> int:
    """As many as fit the device's limit on a kernel's arguments."""
    fixed = _geometry_struct(0).dtype.itemsize + _OTHER_ARGUMENT_BYTES
    each = _PHASE.dtype.itemsize
    return max(1, min(MAX_PHASES, (target.device.max_argument_bytes - fixed) // each))


def struct(dtype: DType, *fields: Any) -> np.void:
    """A struct to pass by value, with zeros in its padding."""
    holder = np.zeros(1, dtype)
    holder[0] = fields
    value: np.void = holder[0]
    return value


def per_axis(values: tuple[int, ...] | list[int], unused: int) -> list[int]:
    return [*values, *[unused] * (MAX_RANK - len(values))]


def _view_fields(view: Strided) -> dict[str, Any]:
    return {
        "offset": view.offset,
        "outer": view.outer,
        "group": view.group,
        "channel": view.channel,
        "axis": per_axis(view.axes, 0),
    }


def _phase_fields(phase: Phase) -> dict[str, Any]:
    return {
        "filter_offset": phase.filter_offset,
        "grid_offset": phase.grid_offset,
        "positions": per_axis(phase.positions, 1),
        "origin": per_axis(phase.origin, 0),
        "taps": [divisor(taps) for taps in per_axis(phase.taps, 1)],
        "tap_count": math.prod(phase.taps),
    }


def geometry(gemm: Gemm, splits: int) -> np.void:
    return _geometry_struct(len(gemm.phases))(
        image=_view_fields(gemm.image),
        filter=_view_fields(gemm.filter),
        grid=_view_fields(gemm.grid),
        split_stride=gemm.split_stride,
        phase=[_phase_fields(phase) for phase in gemm.phases],
        batch=gemm.batch,
        groups=gemm.groups,
        features=gemm.features,
        position_count=gemm.position_count,
        splits=splits,
        channels=divisor(gemm.channels),
        positions=[divisor(positions) for positions in per_axis(gemm.positions, 1)],
        size=per_axis([axis.size for axis in gemm.axes], 1),
        stride=per_axis([axis.stride for axis in gemm.axes], 1),
        dilation=per_axis([axis.dilation for axis in gemm.axes], 1),
    )


def gemm_arguments(gemm: Gemm, config: GemmConfig) -> tuple[Argument, ...]:
    """The arguments that GEMM_PARAMETERS declares."""
    store = update if config.atomic else write
    return (
        read(gemm.image.tensor, gemm.image.part),
        read(gemm.other.tensor, gemm.other.part),
        store(gemm.result.tensor, gemm.result.part),
        *gemm.epilogue.arguments(),
        geometry(gemm, config.splits),
    )


def gemm_defines(gemm: Gemm, target: Target, config: GemmConfig) -> dict[str, int | str]:
    """The compile-time parameters of geometry.cl."""
    return {
        "GATHER": gemm.gathers,
        "RANK": gemm.rank,
        "PHASES": len(gemm.phases),
        "INPUT": KERNEL_NAMES[gemm.dtype],
        "RESULT": KERNEL_NAMES[gemm.result.tensor.dtype],
        "OFFSET": "long" if gemm.span > target.offset_limit else "int",
        "ATOMIC": config.atomic,
    }
