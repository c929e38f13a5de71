"""What to plan for next, when a driver refuses one of our kernels."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from graphconv.kernels.common.target import Target
from graphconv.scheduler.device.limits import RefusedKernelError, refused_launch
from graphconv.scheduler.plan.tasks import Node


class Fallback(NamedTuple):
    target: Target
    change: str
    """Completes "going on ..."."""


def fallback_for(target: Target, error: RefusedKernelError) -> Fallback | None:
    """`target` without the fast path that the kernel is on, or with the limit that it passed."""
    node, device = error.node, target.device
    backend = "wgmma" if node.program.ptx_target else "mma" if node.kernel == "mma_gemm" else None
    if backend and backend not in target.excluded:
        without = replace(target, excluded=target.excluded | {backend})
        return Fallback(without, f"without the {backend} back end")
    if "DOT_INSTRUCTION" in dict(node.program.defines) and device.cpu_features:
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
