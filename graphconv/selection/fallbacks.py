"""What to plan for next, when a driver refuses one of our kernels."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from graphconv.kernels.common.target import Target
from graphconv.scheduler.device.limits import RefusedKernelError, SpillError, refused_launch
from graphconv.scheduler.plan.tasks import Node

_MMA_KERNELS = ("mma_gemm", "depthwise_bands", "depthwise_diagonals")
_FEWEST_SUMS = 16
"""Of a work-item, in the portable GEMM's smallest tiles."""


class Fallback(NamedTuple):
    target: Target
    change: str
    """Completes "going on ..."."""


def fallback_for(target: Target, error: RefusedKernelError) -> Fallback | None:
    """`target` without the fast path that the kernel is on, or with the limit that it passed."""
    node, device = error.node, target.device
    backend = "wgmma" if node.program.ptx_target else "mma" if node.kernel in _MMA_KERNELS else None
    if backend and backend not in target.excluded:
        without = replace(target, excluded=target.excluded | {backend})
        return Fallback(without, f"without the {backend} back end")
    if isinstance(error, SpillError):
        device = replace(device, item_sums=_tile_registers(node) // 2)
        change = "with smaller tiles"
    elif "DOT_INSTRUCTION" in dict(node.program.defines) and device.cpu_features:
        device = replace(device, cpu_features=())
        change = "without the CPU's dot products"
    elif 0 < error.group_limit < device.max_work_group_size:
        device = replace(device, max_work_group_size=1 << error.group_limit.bit_length() - 1)
        change = f"with work-groups of at most {device.max_work_group_size}"
    elif 0 < error.local_excess < device.local_bytes:
        # A kernel that only just fitted our count would be chosen again after a smaller cut.
        room = min(device.local_bytes - error.local_excess, device.local_bytes * 3 // 4)
        device = replace(device, local_bytes=room)
        change = f"with {room:,} bytes of local memory"
    else:
        return None
    return Fallback(replace(target, device=device), change)


def has_fallback(target: Target, nodes: Iterable[Node]) -> bool:
    """Whether there is another way, should the driver refuse to launch one of `nodes`."""
    kinds = {(node.program, node.local_size): node for node in nodes}
    return any(fallback_for(target, refused_launch("", node)) for node in kinds.values())


def refuse_spills(
    target: Target, nodes: Iterable[Node], private_bytes: Callable[[Node], int]
) -> None:
    """Raises `SpillError` for a portable GEMM that spills as much as its sums take.

    Only where smaller tiles can follow: a tile that is larger than the defaults was asked for.
    """
    for node in nodes:
        if node.kernel != "portable_gemm" or not target.device.is_gpu:
            continue
        sums, dtype = _tile_of(node)
        if sums > _FEWEST_SUMS and _tile_registers(node) <= target.device.defaults.item_sums:
            size = sums * (8 if dtype == "f64" else 4)
            # The totals of a long sum take as much again, and lie in memory by design.
            if (spilled := private_bytes(node) - size) >= size:
                where = f"kernel {node.kernel!r} of node {node.name!r}"
                raise SpillError(f"{where} spills {spilled:,} bytes of each work-item", node)


def _tile_of(node: Node) -> tuple[int, str]:
    defines = dict(node.program.defines)
    return int(defines["ITEM_ROWS"]) * int(defines["ITEM_COLUMNS"]), defines["INPUT"]


def _tile_registers(node: Node) -> int:
    """As `item_sums` counts them. float32 keeps a second set of sums."""
    sums, dtype = _tile_of(node)
    return sums * (2 if dtype in ("f32", "f64") else 1)
