"""A built kernel's own limits, which can be tighter than its device's."""

import math
from contextlib import suppress
from typing import NamedTuple

import pyopencl as cl

from graphconv.errors import DeviceError
from graphconv.scheduler.device.compiler import BuildError
from graphconv.scheduler.device.driver import is_pocl
from graphconv.scheduler.device.native import make_kernel
from graphconv.scheduler.plan.tasks import Node

USERS_KERNEL = "kernel"
"""The kind of node that no other kernel can replace."""
_LAUNCH_REFUSALS = (cl.status_code.INVALID_WORK_GROUP_SIZE, cl.status_code.OUT_OF_RESOURCES)


class RefusedKernelError(BuildError):
    """The driver cannot build or launch `node`'s kernel. A plan with other kernels may run."""

    def __init__(self, message: str, node: Node, group_limit: int = 0, local_excess: int = 0):
        super().__init__(message)
        self.node = node
        self.group_limit = group_limit
        """If its work-group is the trouble: a size that may do."""
        self.local_excess = local_excess

    def __reduce__(self) -> tuple[object, ...]:
        # Worker pools send exceptions between processes.
        return BuildError, (str(self),)


class SpillError(RefusedKernelError):
    """`node`'s kernel would run, but slowly, since its sums do not fit in registers."""


class KernelLimits(NamedTuple):
    group_size: int
    spare_local_bytes: int
    private_bytes: int = 0
    """What a work-item keeps in memory, and not in registers."""


def limits_of(program: cl.Program, name: str, device: cl.Device) -> KernelLimits | None:
    query = cl.kernel_work_group_info
    try:
        kernel = make_kernel(program, name)
        group_size = kernel.get_work_group_info(query.WORK_GROUP_SIZE, device)
        local_bytes = kernel.get_work_group_info(query.LOCAL_MEM_SIZE, device)
    except cl.Error:
        return None  # binding the kernel reports a wrong name
    private_bytes = 0
    if not is_pocl(device.platform):  # which gives one figure for every kernel
        with suppress(cl.Error):
            private_bytes = kernel.get_work_group_info(query.PRIVATE_MEM_SIZE, device)
    return KernelLimits(group_size, device.local_mem_size - local_bytes, private_bytes)


def check_limits(node: Node, limits: KernelLimits) -> None:
    group, where = math.prod(node.local_size or ()), f"kernel {node.kernel!r} of node {node.name!r}"
    if group > limits.group_size:
        message = f"{where} has work-groups of {group}, but the driver allows {limits.group_size}"
        raise RefusedKernelError(message, node, group_limit=limits.group_size)
    if (excess := -limits.spare_local_bytes) > 0:
        message = f"{where} takes {excess:,} bytes more local memory than the device has"
        raise RefusedKernelError(message, node, local_excess=excess)


def launch_failure(node: Node, error: cl.Error) -> DeviceError:
    message = f"node {node.name!r} failed: {error}"
    return refused_launch(message, node) if error.code in _LAUNCH_REFUSALS else DeviceError(message)


def refused_launch(message: str, node: Node) -> RefusedKernelError:
    """Some drivers find that a work-group's registers do not fit only when it is launched."""
    smaller = 0 if node.kind == USERS_KERNEL else math.prod(node.local_size or ()) // 2
    return RefusedKernelError(message, node, group_limit=smaller)
