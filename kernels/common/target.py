"""What kernels are generated for: a device, its rates, and the overrides that tests use."""

from dataclasses import dataclass
from functools import cached_property

from graphconv.scheduler.plan.device_info import DeviceInfo

_LEAST_CLOCK_MHZ = 100
"""Drivers that do not know the clock report 0, 1 or 5."""


@dataclass(frozen=True)
class Target:
    device: DeviceInfo
    backend: str | None = None
    """A GEMM back end to use wherever it applies. Off NVIDIA, tensor cores are emulated."""
    excluded: frozenset[str] = frozenset()
    """Back ends to leave out, because the driver could not build them."""
    offset_limit: int = 2**31 - 1
    """The most elements that 32-bit offsets may span."""
    emulates_dot_products: bool = False
    """Whether a CPU runs the portable twins of its dot-product instructions."""
    waits_for_host: bool = False
    """Whether the graph's kernels are so short that the host's launches set its pace."""

    @cached_property
    def clock_hz(self) -> float:
        reported = self.device.clock_mhz
        return 1e6 * (reported if reported >= _LEAST_CLOCK_MHZ else self.device.defaults.clock_mhz)

    @cached_property
    def flops(self) -> float:
        """Peak float32 operations a second, without tensor cores."""
        device = self.device
        lanes = device.defaults.lanes if device.is_gpu else 2 * device.vector_width  # two FMA pipes
        return 2 * lanes * device.compute_units * self.clock_hz

    @cached_property
    def bandwidth(self) -> float:
        """Bytes a second to main memory. OpenCL does not report it, so it scales with the cores."""
        if self.device.is_gpu:
            return self.device.defaults.unit_bandwidth * self.device.compute_units
        return min(12e9 * self.device.compute_units, 100e9)

    @property
    def launch_s(self) -> float:
        """What one more node adds to a graph's time."""
        if not self.device.is_gpu:
            return 20e-6
        defaults = self.device.defaults
        return max(defaults.launch_s, defaults.enqueue_s * self.waits_for_host)
