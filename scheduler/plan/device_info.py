"""A device as plain data, so that its graphs can be built and tested without it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DeviceInfo:
    name: str
    vendor: str
    driver: str
    is_gpu: bool
    compute_units: int
    clock_mhz: int
    vector_width: int
    """Floats in one native vector register."""
    max_work_group_size: int
    local_bytes: int
    global_bytes: int
    max_allocation_bytes: int
    alignment: int
    """Of sub-buffers, in bytes."""
    has_float64: bool
    compute_capability: tuple[int, int] | None = None
    """NVIDIA's architecture number; None for other vendors."""
    cpu_features: tuple[str, ...] = ()
    """The dot-product extensions that its kernels can reach, by Linux's names."""
