"""Passes a `Gemm` to a kernel: the struct, parameters and arguments that geometry.cl declares."""

import math
from functools import cache
from typing import Any

import numpy as np

from graphconv.kernels.common.divisor import DIVISOR, divisor
from graphconv.kernels.common.dtypes import KERNEL_NAMES
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.backend import GemmConfig
from graphconv.kernels.gemm.spec import MAX_RANK, Gemm, Phase, View
from graphconv.scheduler.plan.tasks import Argument, DType, read, update, write

_VIEW = np.dtype(
    [*((name, "i8") for name in ("offset", "outer", "group", "channel")), ("axis", "i8", MAX_RANK)],
    align=True,
)
_PHASE = np.dtype(
    [
        ("filter_offset", "i8"),
        ("grid_offset", "i8"),
        ("positions", "i4", MAX_RANK),
        ("origin", "i4", MAX_RANK),
        ("taps", DIVISOR, MAX_RANK),
        ("tap_count", "i4"),
    ],
    align=True,
)


@cache
def _geometry_type(phases: int) -> DType:
    return np.dtype(
        [
            *((name, _VIEW) for name in ("image", "filter", "grid")),
            ("split_stride", "i8"),
            ("phase", _PHASE, (phases,)),
            *((name, "i4") for name in ("batch", "groups", "features", "position_count")),
            *((name, "i4") for name in ("splits", "has_bias", "has_addend", "relu")),
            ("channels", DIVISOR),
            ("positions", DIVISOR, MAX_RANK),
            *((name, "i4", MAX_RANK) for name in ("size", "stride", "dilation")),
        ],
        align=True,
    )


def struct(dtype: DType, *fields: Any) -> np.void:
    """A struct to pass by value, with zeros in its padding."""
    holder = np.zeros(1, dtype)
    holder[0] = fields
    value: np.void = holder[0]
    return value


def per_axis(values: tuple[int, ...] | list[int], unused: int) -> list[int]:
    return [*values, *[unused] * (MAX_RANK - len(values))]


def _view_fields(view: View) -> tuple[Any, ...]:
    return view.offset, view.outer, view.group, view.channel, per_axis(view.axes, 0)


def _phase_fields(phase: Phase) -> tuple[Any, ...]:
    return (
        phase.filter_offset,
        phase.grid_offset,
        per_axis(phase.positions, 1),
        per_axis(phase.origin, 0),
        [divisor(taps) for taps in per_axis(phase.taps, 1)],
        math.prod(phase.taps),
    )


def geometry(gemm: Gemm, splits: int) -> np.void:
    return struct(
        _geometry_type(len(gemm.phases)),
        *map(_view_fields, (gemm.image, gemm.filter, gemm.grid)),
        gemm.split_stride,
        [_phase_fields(phase) for phase in gemm.phases],
        *(gemm.batch, gemm.groups, gemm.features, gemm.position_count),
        *(splits, gemm.bias is not None, gemm.addend is not None, gemm.relu),
        divisor(gemm.channels),
        [divisor(positions) for positions in per_axis(gemm.positions, 1)],
        per_axis([axis.size for axis in gemm.axes], 1),
        per_axis([axis.stride for axis in gemm.axes], 1),
        per_axis([axis.dilation for axis in gemm.axes], 1),
    )


def gemm_arguments(gemm: Gemm, config: GemmConfig) -> tuple[Argument, ...]:
    """The arguments that GEMM_PARAMETERS declares."""
    store = update if config.atomic else write
    return (
        read(gemm.image.tensor, gemm.image.part),
        read(gemm.other.tensor, gemm.other.part),
        store(gemm.result.tensor, gemm.result.part),
        None if gemm.bias is None else read(gemm.bias),
        None if gemm.addend is None else read(gemm.addend),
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
