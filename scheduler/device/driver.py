"""What a driver allows beyond the specification, and what it forbids."""

from dataclasses import dataclass

import pyopencl as cl

from graphconv.scheduler.device.process import fork_copies_locked_pages


@dataclass(frozen=True)
class Driver:
    shares_host_memory: bool = False
    """Kernels work on host memory in place, at any address, with no map and no copy."""
    concurrent_writes: bool = False
    """Two queues may write disjoint cells of one buffer at once."""
    stores_binaries: bool = True
    """Whether keeping compiled programs on disk saves time."""
    costly_events: bool = False
    """An event costs device time, so launches that nothing waits for go without."""
    copies_sub_buffers: bool = False
    """Each sub-buffer has memory of its own, and the driver copies between those that overlap."""
    counts_buffer_uses: bool = False
    """A buffer's reference count includes the commands that still have to use it."""
    locks_host_memory: bool = False
    """Copies into ordinary memory run at full speed while a buffer wraps it, and survive a fork."""
    simulated: bool = False
    """It checks every access itself, and only one thread may run its commands."""
    hop_s: float = 0.0
    """The cost of waiting for another queue."""


def driver_of(device: cl.Device) -> Driver:
    platform = device.platform.name
    if "Portable Computing Language" in platform:
        on_cpu = bool(device.type & cl.device_type.CPU)
        # PoCL has a cache of its own. Asking it for a binary compiles again, holding the GIL.
        return Driver(
            shares_host_memory=on_cpu,
            concurrent_writes=on_cpu,
            stores_binaries=False,
            counts_buffer_uses=on_cpu,
        )
    if "NVIDIA" in platform:
        return Driver(
            concurrent_writes=True,
            costly_events=True,
            copies_sub_buffers=True,
            locks_host_memory=fork_copies_locked_pages(),
            hop_s=23e-6,
        )
    if "Oclgrind" in platform:
        return Driver(stores_binaries=False, simulated=True)
    return Driver(costly_events=bool(device.type & cl.device_type.GPU))
