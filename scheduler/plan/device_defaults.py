"""What OpenCL does not report about a GPU, by family.

A family is a path such as ("amd", "rdna"). Each figure comes from the longest start of that path
that gives it. Only NVIDIA's Hopper was measured: the other rates are estimates. Intel's and AMD's
`item_sums` follow their offline compilers.
"""

import re
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeAlias

Family: TypeAlias = tuple[str, ...]


@dataclass(frozen=True)
class GpuDefaults:
    """A compute unit is what runs a whole work-group."""

    reported_per_unit: int = 1
    """What the driver counts as compute units, in one of ours."""
    lanes: int = 64
    """Float32 multiply-adds that a compute unit starts in a clock."""
    unit_bandwidth: float = 14e9
    """Bytes a second to main memory, for each compute unit."""
    clock_mhz: int = 1500
    """For a driver that reports none, or nonsense."""
    launch_s: float = 5e-6
    """What one more node adds to a graph's time."""
    enqueue_s: float = 0.0
    """What a launch takes the host, where that is known to be longer."""
    item_sums: int = 16
    """The 32-bit registers that a work-item of the portable GEMM has for its sums."""


_FAMILIES: dict[Family, dict[str, Any]] = {
    ("nvidia",): {"lanes": 128, "launch_s": 1.5e-6, "enqueue_s": 7e-6, "item_sums": 128},
    ("nvidia", "half-width"): {"lanes": 64},  # P100, Volta, Turing and A100
    ("nvidia", "stacked-memory"): {"unit_bandwidth": 29e9},  # Hopper and B200
    ("amd",): {"item_sums": 64},
    ("amd", "rdna"): {"lanes": 128},  # ROCm counts pairs of compute units
    ("intel",): {"reported_per_unit": 16, "lanes": 128, "unit_bandwidth": 10e9},
    ("intel", "gen9"): {"reported_per_unit": 8, "lanes": 64},
    ("intel", "arc"): {"unit_bandwidth": 16e9},
    ("intel", "xe2"): {"reported_per_unit": 8, "unit_bandwidth": 16e9},
    ("apple",): {"lanes": 128, "unit_bandwidth": 9e9, "clock_mhz": 1300},
    ("mali",): {"lanes": 32, "unit_bandwidth": 3e9, "clock_mhz": 800, "launch_s": 20e-6},
    ("adreno",): {"lanes": 256, "unit_bandwidth": 10e9, "clock_mhz": 700, "launch_s": 20e-6},
}
_PATTERNS: dict[Family, str] = {
    ("nvidia",): r"nvidia",
    ("amd", "rdna"): r"^gfx1\d\w\w\b",
    ("amd",): r"^gfx\d|\bamd\b|advanced micro devices",
    ("intel", "xe2"): r"\barc\b.*\b(b\d\d0?|1[34]0v)\b",
    ("intel", "arc"): r"\barc\b.*\ba\d\d0?m?\b",
    ("intel", "gen9"): r"\b(u?hd|iris.* (plus|pro)) graphics p?[56]\d\d\b",
    ("intel",): r"intel",
    ("apple",): r"apple",
    ("mali",): r"mali|immortalis",
    ("adreno",): r"adreno|qualcomm",
}
"""Searched in turn, in the device's name followed by its vendor's."""


def family_of(name: str, vendor: str, compute_capability: tuple[int, int] | None) -> Family:
    if compute_capability in ((9, 0), (10, 0)):
        return "nvidia", "stacked-memory"
    if compute_capability in ((6, 0), (7, 0), (7, 2), (7, 5), (8, 0)):
        return "nvidia", "half-width"
    text = f"{name} {vendor}".lower()
    return next((family for family, pattern in _PATTERNS.items() if re.search(pattern, text)), ())


@cache
def defaults_of(family: Family) -> GpuDefaults:
    inherited = defaults_of(family[:-1]) if family else GpuDefaults()
    return replace(inherited, **_FAMILIES.get(family, {}))
