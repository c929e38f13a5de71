"""The node that runs correlate.cl."""

from graphconv.kernels.common.structs import Struct
from graphconv.kernels.gemm.cpu.blocks import CpuConfig
from graphconv.kernels.gemm.cpu.in_place.blocking import InPlace
from graphconv.kernels.gemm.cpu.launch import cpu_program, described, item_count
from graphconv.kernels.gemm.cpu.product import views
from graphconv.scheduler.plan.tasks import Argument, Node, read, update, write

_TILING = Struct("gemm/cpu/in_place/correlate.cl", "Tiling")


def in_place_node(name: str, in_place: InPlace, config: CpuConfig) -> Node:
    gemm, product, core = in_place.gemm, in_place.product, in_place.core
    description = described(gemm, product, core, config, **in_place.layout)
    operands = (views(gemm)[operand.view] for operand in (product.left, product.right))
    arguments: tuple[Argument, ...] = (
        *(read(view.tensor, view.part) for view in operands),
        (update if config.atomic else write)(gemm.filter.tensor, gemm.filter.part),
        description,
        _TILING(by_tap=in_place.by_tap, row_step=in_place.row_step, copies=in_place.copies),
    )
    dtypes, stride = (gemm.dtype, gemm.filter.tensor.dtype), in_place.layout["strip_stride"]
    code = cpu_program("in_place/correlate", core, *dtypes, STRIP_STRIDE=stride)
    items, time_s = item_count(description), in_place.time_s(config)
    return Node(name, "gemm", code, "correlate_in_place", arguments, (items,), (1,), time_s)
