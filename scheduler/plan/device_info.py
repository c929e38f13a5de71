"""A device as plain data, so that its graphs can be built and tested without it."""

from dataclasses import dataclass, replace
from functools import cached_property

from graphconv.scheduler.plan.device_defaults import Family, GpuDefaults, defaults_of, family_of


@dataclass(frozen=True)
class DeviceInfo:
    name: str
    vendor: str
    driver: str
    is_gpu: bool
    compute_units: int
    """A CPU's cores, or the parts of a GPU that each run whole work-groups."""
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
    """NVIDIA's architecture number; None under other drivers."""
    cpu_features: tuple[str, ...] = ()
    """The dot-product extensions that its kernels can reach, by Linux's names."""
    max_argument_bytes: int = 4096
    """Of all the arguments of one kernel."""
    has_unified_memory: bool = False
    """Whether its buffers lie in the host's memory."""
    item_sums: int | None = None
    """In place of its family's figure, once a kernel has spilled with that."""

    @cached_property
    def family(self) -> Family:
        return family_of(self.name, self.vendor, self.compute_capability) if self.is_gpu else ()

    @cached_property
    def defaults(self) -> GpuDefaults:
        usual = defaults_of(self.family)
        return replace(usual, item_sums=self.item_sums) if self.item_sums else usual
