"""The nodes that run pack.cl and multiply.cl."""

import math
from dataclasses import replace

from graphconv.kernels.common.strided import Strided
from graphconv.kernels.common.structs import Struct
from graphconv.kernels.gemm.cpu.blocks import CpuConfig
from graphconv.kernels.gemm.cpu.launch import cpu_program, described, item_count
from graphconv.kernels.gemm.cpu.panels.blocking import Panels
from graphconv.kernels.gemm.cpu.product import product_of
from graphconv.kernels.gemm.spec import Axis, Gemm
from graphconv.scheduler.plan.tasks import Node, TaskGraph, Tensor, read, write

_PANELS = Struct("gemm/cpu/panels/layout.cl", "Panels")


def emit_panels(
    tasks: TaskGraph, name: str, given: Gemm, panels: Panels, config: CpuConfig
) -> None:
    """`given` has the real operands, where `panels.gemm` may be in words."""
    gemm, core, slices = panels.gemm, panels.core, panels.slices(config)
    vectors = len(gemm.phases) * gemm.groups * panels.vectors * slices * (config.depth + 1)
    size = core.max_lanes + vectors * core.width
    packed = tasks.temporary(f"{name}_filter", (size,), gemm.dtype)
    tasks.add(_packing_node(f"{name}_pack", given, packed, panels, config))

    description = described(gemm, panels.product, core, config)
    row_step = panels.product.rows.digits[0].strides[0]
    is_streamed = (
        gemm.image.channel == 1 and row_step == gemm.channels and math.prod(gemm.taps) == 1
    )
    fields = _PANELS(
        image_bytes=row_step * gemm.dtype.itemsize * is_streamed,
        slices=slices,
        run=panels.run,
        rows_first=gemm.features * math.prod(gemm.taps) > panels.product.rows.count,
    )
    arguments = (
        read(given.image.tensor, given.image.part),
        read(packed),
        write(gemm.grid.tensor, gemm.grid.part),
        *gemm.epilogue.arguments(),
        description,
        fields,
    )
    code = cpu_program("panels/multiply", core, given.dtype, gemm.grid.tensor.dtype, panels.dot)
    code = gemm.epilogue.compiled_into(code, core.width)
    items, time_s = item_count(description), panels.time_s(config)
    tasks.add(Node(name, "gemm", code, "multiply_panels", arguments, (items,), (1,), time_s))


def _packing_node(
    name: str, given: Gemm, packed: Tensor, panels: Panels, config: CpuConfig
) -> Node:
    """It knows nothing of the image but the order of its terms, so plans can share its result."""
    core, slices, gemm = panels.core, panels.slices(config), _filter_alone(panels.gemm)
    one_panel = replace(config, rows=1, columns=core.tile_columns)
    arguments = (
        read(given.filter.tensor, given.filter.part),
        write(packed),
        described(gemm, product_of(gemm, False, core.width), core, one_panel),
        _PANELS(image_bytes=0, slices=slices, run=0, rows_first=0),
    )
    code = cpu_program("panels/pack", core, given.dtype, gemm.dtype, panels.dot)
    items = len(gemm.phases) * gemm.groups * panels.count * slices
    time_s = max(panels.packing_s - panels.target.launch_s, 1e-9)
    return Node(name, "pack", code, "pack_panels", arguments, (items,), (1,), time_s)


def _filter_alone(gemm: Gemm) -> Gemm:
    ones, zeros = (1,) * gemm.rank, (0,) * gemm.rank
    nowhere = Strided(gemm.filter.tensor, (0, 0, int(gemm.image.channel == 1), *zeros))
    phases = (replace(phase, positions=ones, origin=zeros, grid_offset=0) for phase in gemm.phases)
    axes = (Axis(1, dilation=0),) * gemm.rank
    return replace(gemm, batch=1, axes=axes, phases=tuple(phases), image=nowhere, grid=nowhere)
