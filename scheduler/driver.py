"""What a driver allows beyond the specification, and what it forbids."""

import sys
from dataclasses import dataclass

import pyopencl as cl

_STUB_DRIVER = "580."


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
    stub_sub_buffers: bool = False
    """A sub-buffer is a bare address, and overlapping ones are slow to launch with. So a temporary
    gets one that spans only its first bytes, which never overlaps another."""
    simulated: bool = False
    """It checks every access itself, and only one thread may run its commands."""
    hop_s: float = 0.0
    """The cost of waiting for another queue."""


def driver_of(device: cl.Device) -> Driver:
    platform = device.platform.name
    if "Portable Computing Language" in platform:
        on_cpu = bool(device.type & cl.device_type.CPU)
        # PoCL has a cache of its own. Asking it for a binary compiles again, holding the GIL.
        return Driver(shares_host_memory=on_cpu, concurrent_writes=on_cpu, stores_binaries=False)
    if "NVIDIA" in platform:
        # The specification does not let a kernel go past a sub-buffer's end: only where tested.
        tested = sys.platform == "linux" and device.driver_version.startswith(_STUB_DRIVER)
        return Driver(
            concurrent_writes=True, costly_events=True, stub_sub_buffers=tested, hop_s=23e-6
        )
    if "Oclgrind" in platform:
        return Driver(stores_binaries=False, simulated=True)
    return Driver(costly_events=bool(device.type & cl.device_type.GPU))
