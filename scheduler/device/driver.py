"""What a driver allows beyond the specification, and what it forbids."""

from dataclasses import dataclass

import pyopencl as cl


@dataclass(frozen=True)
class Driver:
    shares_host_memory: bool = False
    """Kernels work on host memory in place, at any address, with no map and no copy."""
    concurrent_writes: bool = False
    """Two queues may write disjoint cells of one buffer at once."""
    stores_binaries: bool = True
    """Whether keeping compiled programs on disk saves time."""
    compiles_at_launch: bool = False
    """It generates code at the first launch with each work-group size, and stops every queue."""
    costly_events: bool = False
    """An event costs device time, so launches that nothing waits for go without."""
    counts_buffer_uses: bool = False
    """A buffer's reference count includes the commands that still have to use it."""
    simulated: bool = False
    """It checks every access itself, and only one thread may run its commands."""
    hop_s: float = 0.0
    """The cost of waiting for another queue."""


def is_pocl(platform: cl.Platform) -> bool:
    return "Portable Computing Language" in platform.name


def driver_of(device: cl.Device) -> Driver:
    platform = device.platform
    if is_pocl(platform):
        on_cpu = bool(device.type & cl.device_type.CPU)
        # PoCL has a cache of its own. Asking it for a binary compiles again, holding the GIL.
        return Driver(
            shares_host_memory=on_cpu,
            concurrent_writes=on_cpu,
            stores_binaries=False,
            compiles_at_launch=on_cpu,
            counts_buffer_uses=on_cpu,
        )
    if "NVIDIA" in platform.name:
        return Driver(concurrent_writes=True, costly_events=True, hop_s=23e-6)
    if "Oclgrind" in platform.name:
        return Driver(stores_binaries=False, simulated=True)
    return Driver(costly_events=bool(device.type & cl.device_type.GPU))
