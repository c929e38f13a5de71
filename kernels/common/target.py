"""What kernels are generated for: a device, its rates, and the overrides that tests use."""

from dataclasses import dataclass
from functools import cached_property

from graphconv.scheduler.plan.device_info import DeviceInfo

_FALLBACK_CLOCK_MHZ = 1500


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

    @cached_property
    def clock_hz(self) -> float:
        return 1e6 * (self.device.clock_mhz or _FALLBACK_CLOCK_MHZ)

    @cached_property
    def flops(self) -> float:
        """Peak float32 operations a second, without tensor cores."""
        device = self.device
        if not device.is_gpu:
            lanes = 2 * device.vector_width  # two FMA pipes
        else:
            lanes = 128 if (device.compute_capability or (0, 0)) > (8, 0) else 64
        return 2 * lanes * device.compute_units * self.clock_hz

    @cached_property
    def bandwidth(self) -> float:
        """Bytes a second to main memory. OpenCL does not report it, so it scales with the cores."""
        if self.device.is_gpu:
            has_stacked_memory = self.device.compute_capability in ((9, 0), (10, 0))
            return (29e9 if has_stacked_memory else 14e9) * self.device.compute_units
        return min(12e9 * self.device.compute_units, 100e9)

    @property
    def launch_s(self) -> float:
        """What one more node adds to a graph's time."""
        return 1.5e-6 if self.device.is_gpu else 20e-6
