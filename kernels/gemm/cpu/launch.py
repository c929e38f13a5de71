"""The nodes that run cpu/gemm.cl and cpu/groups.cl, and the structs that cpu/index.cl declares."""

import math
from functools import cache
from typing import Any

import numpy as np

from graphconv.kernels.common.divisor import ceil_div
from graphconv.kernels.common.dtypes import BFLOAT16, FLOAT32, FLOAT64, KERNEL_NAMES, accumulator
from graphconv.kernels.common.source import program
from graphconv.kernels.common.structs import Struct
from graphconv.kernels.gemm.cpu.blocks import FOLD_SLICES, Core, CpuConfig, layout_of
from graphconv.kernels.gemm.cpu.dot import DotProduct, in_words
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
from graphconv.kernels.gemm.spec import MAX_PHASES, MAX_RANK, Gemm, Phase
from graphconv.scheduler.plan.tasks import Argument, DType, Node, Program, read, update, write

_DIGITS = MAX_RANK + 1
_UNIT_DIGIT = Digit(Extent.ONE, 1, (0, 0, 0))


_PRODUCT = Struct("gemm/cpu/index.cl", "Product", PHASES=MAX_PHASES)


@cache
def cpu_program(
    name: str, core: Core, dtype: DType, result: DType, dot: DotProduct | None = None, **more: int
) -> Program:
    instruction = {"DOT_INSTRUCTION": f'"{dot.instruction}"'} if dot and dot.instruction else {}
    return program(
        f"gemm/cpu/{name}.cl",
        INPUT=dot.word if dot else KERNEL_NAMES[dtype],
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
        SHORT_SUMS=dtype == FLOAT32,
        READS_IN_PLACE=dtype == (BFLOAT16 if dot else accumulator(dtype)),
        ADDS_ATOMICALLY=result == FLOAT32,
        **instruction,
        **more,
    )


def _three(values: tuple[int, ...], unused: int) -> tuple[int, ...]:
    return values + (unused,) * (MAX_RANK - len(values))


def _index_fields(index: Index, *sides: int) -> dict[str, Any]:
    digits = index.digits + (_UNIT_DIGIT,) * (_DIGITS - len(index.digits))
    return {
        "stride": [[digit.strides[view] for digit in digits] for view in sides],
        "step": [digit.step for digit in digits],
        "axis": [digit.axis for digit in digits],
        "extent": [digit.extent for digit in digits],
    }


def _operand_fields(gemm: Gemm, operand: Operand) -> dict[str, Any]:
    view = views(gemm)[operand.view]
    return {
        "group_stride": view.group,
        "size": view.tensor.size,
        "padded": operand.view == IMAGE and gemm.padded,
        "along_depth": operand.along_depth,
        "step": operand.step,
        "in_place": operand.in_place,
        "prefetched": operand.prefetched,
    }


def _phase_fields(gemm: Gemm, product: Product, phase: Phase) -> dict[str, Any]:
    corner = sum(cell * stride for cell, stride in zip(phase.origin, gemm.image.axes, strict=True))
    offsets = (
        gemm.image.offset + corner,
        gemm.filter.offset + phase.filter_offset,
        gemm.grid.offset + phase.grid_offset,
    )
    return {
        "left_offset": offsets[product.left.view],
        "right_offset": offsets[product.right.view],
        "result_offset": offsets[product.result_view],
        "origin": _three(phase.origin, 0),
        "extent": _three(phase.positions, 1) + _three(phase.taps, 1),
    }


def described(
    gemm: Gemm, product: Product, core: Core, config: CpuConfig, **places: int
) -> np.void:
    """The kernels' `Product`. `places` stand in for cpu/gemm.cl's layout of the local memory."""
    left, right, result = product.left.view, product.right.view, product.result_view
    layout = layout_of(product, core, config.columns, config.depth, config.splits)
    names = ("strip_stride", "line_stride", "scratch_at", "sums_at")
    places = places or {name: getattr(layout, name) for name in names}
    phases = [_phase_fields(gemm, product, phase) for phase in gemm.phases]
    return _PRODUCT(
        rows=_index_fields(product.rows, left, result),
        columns=_index_fields(product.columns, right, result),
        depth=_index_fields(product.depth, left, right),
        left=_operand_fields(gemm, product.left),
        right=_operand_fields(gemm, product.right),
        phase=phases + phases[:1] * (MAX_PHASES - len(phases)),
        result_group_stride=gemm.result.group,
        split_stride=gemm.split_stride,
        extent=(1, gemm.batch, gemm.channels, gemm.features),
        size=_three(tuple(axis.size for axis in gemm.axes), 1),
        groups=ceil_div(gemm.groups, config.groups or 1),
        phases=len(phases),
        splits=config.splits,
        row_blocks=max(ceil_div(product.rows.count, config.rows), 1),
        column_blocks=max(ceil_div(product.columns.count, config.columns), 1),
        block_rows=config.rows,
        block_columns=config.columns,
        block_depth=config.depth,
        band_rows=core.band_rows,
        bias_by_row=config.transposed,
        atomic=config.atomic,
        **places,
    )


def item_count(description: np.void) -> int:
    counts = ("phases", "groups", "column_blocks", "row_blocks", "splits")
    return math.prod(int(description[name]) for name in counts)


def gemm_node(
    name: str,
    gemm: Gemm,
    product: Product,
    core: Core,
    config: CpuConfig,
    estimate_s: float,
    dot: DotProduct | None = None,
) -> Node:
    """With `dot`, the product is that of `gemm` in words."""
    operands, dtypes = views(gemm), (gemm.dtype, gemm.result.tensor.dtype)
    gemm = (dot and in_words(gemm, dot.channels)) or gemm
    left, right = product.left.view, product.right.view
    description = described(gemm, product, core, config)
    store = update if config.atomic else write
    matrices = (
        *(read(operands[view].tensor, operands[view].part) for view in (left, right)),
        store(gemm.result.tensor, gemm.result.part),
    )
    extras = gemm.epilogue.arguments()
    arguments: tuple[Argument, ...]
    if config.groups:
        core = packet_core(gemm, core)
        code = cpu_program("groups", core, *dtypes, RUN=RUN, SPAN=SPAN)
        kernel = "gather_groups_cpu" if gemm.gathers else "correlate_groups_cpu"
        counts = np.int32(gemm.groups), np.int32(config.groups)
        arguments = (*matrices, *(extras if gemm.gathers else ()), description, *counts)
    else:
        code, kernel = cpu_program("gemm", core, *dtypes, dot), "gemm_cpu"
        arguments = (*matrices, *extras, description)
    code = gemm.epilogue.compiled_into(code, core.width)
    return Node(name, "gemm", code, kernel, arguments, (item_count(description),), (1,), estimate_s)
