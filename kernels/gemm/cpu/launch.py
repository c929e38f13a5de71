"""The nodes that run cpu/gemm.cl and cpu/groups.cl, and the structs that cpu/index.cl declares."""

from functools import cache
from typing import Any

import numpy as np

from graphconv.kernels.common.divisor import ceil_div
from graphconv.kernels.common.dtypes import FLOAT32, FLOAT64, KERNEL_NAMES, accumulator
from graphconv.kernels.common.source import program
from graphconv.kernels.gemm.cpu.blocks import FOLD_SLICES, Core, CpuConfig, layout_of
from graphconv.kernels.gemm.cpu.groups import RUN, SPAN, packet_core
from graphconv.kernels.gemm.cpu.product import (
    IMAGE,
    TILE_ROWS,
    Digit,
    Extent,
    Index,
    Operand,
    Product,
    views,
)
from graphconv.kernels.gemm.geometry import struct
from graphconv.kernels.gemm.spec import MAX_PHASES, MAX_RANK, Gemm, Phase
from graphconv.scheduler.plan.tasks import Argument, DType, Node, Program, read, update, write

_DIGITS = MAX_RANK + 1
_UNIT_DIGIT = Digit(Extent.ONE, 1, (0, 0, 0))


def _fields(kind: str | DType, names: str) -> list[tuple[str, str | DType]]:
    return [(name, kind) for name in names.split()]


_INDEX = np.dtype(
    [("stride", "i8", (2, _DIGITS)), ("step", "i4", _DIGITS), *_fields("4i1", "axis extent")],
    align=True,
)
_OPERAND = np.dtype(
    [
        *_fields("i8", "group_stride size"),
        *_fields("i1", "padded along_depth step in_place prefetched"),
    ],
    align=True,
)
_PHASE = np.dtype([("offset", "i8", 3), ("origin", "i4", 3), ("extent", "i4", 6)], align=True)
_PRODUCT = np.dtype(
    [
        *_fields(_INDEX, "rows columns depth"),
        *_fields(_OPERAND, "left right"),
        ("phase", _PHASE, (MAX_PHASES,)),
        *_fields("i8", "result_group_stride split_stride"),
        ("extent", "i4", 4),
        ("size", "i4", MAX_RANK),
        *_fields("i4", "groups phases splits row_blocks column_blocks block_rows"),
        *_fields("i2", "block_columns block_depth band_rows strip_stride line_stride"),
        *_fields("i4", "scratch_at sums_at"),
        *_fields("i1", "has_bias bias_by_row has_addend relu atomic"),
    ],
    align=True,
)


@cache
def _program(name: str, core: Core, dtype: DType, result: DType, **more: int) -> Program:
    return program(
        f"gemm/cpu/{name}.cl",
        INPUT=KERNEL_NAMES[dtype],
        RESULT=KERNEL_NAMES[result],
        MASK="long" if dtype == FLOAT64 else "int",
        WIDTH=core.width,
        TILE_ROWS=TILE_ROWS,
        TILE_VECTORS=core.tile_vectors,
        MAX_LANES=core.max_lanes,
        PHASES=MAX_PHASES,
        OFFSET="long",
        RANK=MAX_RANK,
        LOCAL_VECTORS=core.local_vectors,
        FOLD_SLICES=FOLD_SLICES,
        READS_IN_PLACE=dtype == accumulator(dtype),
        ADDS_ATOMICALLY=result == FLOAT32,
        **more,
    )


def _three(values: tuple[int, ...], unused: int) -> tuple[int, ...]:
    return values + (unused,) * (MAX_RANK - len(values))


def _index_fields(index: Index, *sides: int) -> tuple[Any, ...]:
    digits = index.digits + (_UNIT_DIGIT,) * (_DIGITS - len(index.digits))
    return (
        [[digit.strides[view] for digit in digits] for view in sides],
        [digit.step for digit in digits],
        [digit.axis for digit in digits],
        [digit.extent for digit in digits],
    )


def _operand_fields(gemm: Gemm, operand: Operand) -> tuple[Any, ...]:
    view = views(gemm)[operand.view]
    padded = operand.view == IMAGE and gemm.padded
    way = (operand.along_depth, operand.step, operand.in_place, operand.prefetched)
    return view.group, view.tensor.size, padded, *way


def _phase_fields(gemm: Gemm, product: Product, phase: Phase) -> tuple[Any, ...]:
    corner = sum(cell * stride for cell, stride in zip(phase.origin, gemm.image.axes, strict=True))
    offsets = (
        gemm.image.offset + corner,
        gemm.filter.offset + phase.filter_offset,
        gemm.grid.offset + phase.grid_offset,
    )
    return (
        [offsets[view] for view in (product.left.view, product.right.view, product.result_view)],
        _three(phase.origin, 0),
        _three(phase.positions, 1) + _three(phase.taps, 1),
    )


def gemm_node(
    name: str, gemm: Gemm, product: Product, core: Core, config: CpuConfig, estimate_s: float
) -> Node:
    left, right, result = product.left.view, product.right.view, product.result_view
    layout = layout_of(product, core, config.columns, config.depth, config.splits)
    row_blocks = max(ceil_div(product.rows.count, config.rows), 1)
    column_blocks = max(ceil_div(product.columns.count, config.columns), 1)
    phases = [_phase_fields(gemm, product, phase) for phase in gemm.phases]
    group_blocks = ceil_div(gemm.groups, config.groups or 1)
    description = struct(
        _PRODUCT,
        _index_fields(product.rows, left, result),
        _index_fields(product.columns, right, result),
        _index_fields(product.depth, left, right),
        _operand_fields(gemm, product.left),
        _operand_fields(gemm, product.right),
        phases + phases[:1] * (MAX_PHASES - len(phases)),
        *(gemm.result.group, gemm.split_stride),
        (1, gemm.batch, gemm.channels, gemm.features),
        _three(tuple(axis.size for axis in gemm.axes), 1),
        *(group_blocks, len(phases), config.splits, row_blocks, column_blocks),
        *(config.rows, config.columns, config.depth, core.band_rows),
        *(layout.strip_stride, layout.line_stride, layout.scratch_at, layout.sums_at),
        *(gemm.bias is not None, config.transposed, gemm.addend is not None, gemm.relu),
        config.atomic,
    )
    store = update if config.atomic else write
    matrices = (
        *(read(views(gemm)[view].tensor, views(gemm)[view].part) for view in (left, right)),
        store(gemm.result.tensor, gemm.result.part),
    )
    extras = [None if tensor is None else read(tensor) for tensor in (gemm.bias, gemm.addend)]
    dtypes = gemm.dtype, gemm.result.tensor.dtype
    arguments: tuple[Argument, ...]
    if config.groups:
        code = _program("groups", packet_core(gemm, core), *dtypes, RUN=RUN, SPAN=SPAN)
        kernel = "gather_groups_cpu" if gemm.gathers else "correlate_groups_cpu"
        counts = np.int32(gemm.groups), np.int32(config.groups)
        arguments = (*matrices, *(extras if gemm.gathers else ()), description, *counts)
    else:
        code, kernel = _program("gemm", core, *dtypes), "gemm_cpu"
        arguments = (*matrices, *extras, description)
    items = len(phases) * group_blocks * column_blocks * row_blocks * config.splits
    return Node(name, "gemm", code, kernel, arguments, (items,), (1,), estimate_s)
