"""What a driver allows beyond the specification, and what it forbids."""

from dataclasses import dataclass
from fractions import Fraction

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
    """An event costs device time, and a launch may take the host longer than its kernel runs."""
    launches_without_events: bool = False
    """Launches that nothing waits for bypass pyopencl, which always asks for an event."""
    costly_overlaps: bool = False
    """A launch takes the host longer for each sub-buffer that overlaps one of its arguments."""
    counts_buffer_uses: bool = False
    """A buffer's reference count includes the commands that still have to use it."""
    simulated: bool = False
    """It checks every access itself, and only one thread may run its commands."""
    hop_s: float = 0.0
    """The cost of waiting for another queue."""
    reports_kernel_limits: bool = True
    """A built kernel launches with no more work-items and local memory than the driver says."""
    tick_ns: Fraction = Fraction(1)
    """The unit of an event's times."""
    build_options: tuple[str, ...] = ()
    """For every program. The kernels' sources say what each macro does."""

    def nanoseconds(self, ticks: int) -> int:
        return ticks * self.tick_ns.numerator // self.tick_ns.denominator


def is_pocl(platform: cl.Platform) -> bool:
    return "Portable Computing Language" in platform.name


def is_nvidia(platform: cl.Platform) -> bool:
    return "NVIDIA" in platform.name


def is_llvmpipe(device: cl.Device) -> bool:
    """Mesa's simulation of a GPU on the CPU."""
    return device.name.startswith("llvmpipe")


def driver_of(device: cl.Device) -> Driver:
    platform, on_cpu = device.platform, bool(device.type & cl.device_type.CPU)
    if is_pocl(platform):
        # PoCL has a cache of its own. Asking it for a binary compiles again, holding the GIL.
        return Driver(
            shares_host_memory=on_cpu,
            concurrent_writes=on_cpu,
            stores_binaries=False,
            compiles_at_launch=on_cpu,
            counts_buffer_uses=on_cpu,
        )
    if is_nvidia(platform):
        # It reports 256 work-items for any kernel, and less local memory than it has.
        return Driver(
            concurrent_writes=True,
            costly_events=True,
            launches_without_events=True,
            costly_overlaps=True,
            hop_s=23e-6,
            reports_kernel_limits=False,
        )
    if "Oclgrind" in platform.name:
        return Driver(stores_binaries=False, simulated=True)
    if on_cpu and platform.name.startswith("Intel(R) OpenCL"):
        return Driver(
            shares_host_memory=True, concurrent_writes=True, build_options=("-DVECTORISES_ITEMS",)
        )
    is_apple_silicon = platform.name == "Apple" and device.name.startswith("Apple") and not on_cpu
    is_mesa = "Mesa" in platform.vendor
    emulates_fma = is_mesa or "QUALCOMM" in platform.vendor.upper()
    return Driver(
        costly_events=not on_cpu,
        # Mesa 22 reports 32 work-items for any kernel.
        reports_kernel_limits=not (is_mesa and device.driver_version.startswith("22.")),
        tick_ns=Fraction(125, 3) if is_apple_silicon else Fraction(1),
        build_options=("-DEMULATES_FMA",) * emulates_fma,
    )
