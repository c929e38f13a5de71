"""What the nodes of a plan compute, in the words of the plan's author."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


class Roofline(NamedTuple):
    """A device's peaks, estimated from its description. Nothing here is measured."""

    device: str
    arithmetic: str
    """A type's name, or "tf32"."""
    flops_per_s: float
    bytes_per_s: float


@dataclass(frozen=True)
class Layer:
    """An operation and all that was fused into it. Its nodes follow one another."""

    name: str
    operation: str
    geometry: str = ""
    solver: str | None = None
    measured: bool = False
    """Whether the solver won a `find`, and not the best estimate."""
    fused: tuple[str, ...] = ()
    """The names of the other layers that it computes."""
    members: tuple[str, ...] = ()
    """The names of the graph's operations that it computes. A layer may have several."""
    flops: int = 0
    """Twice the multiply-adds of a convolution or product. Other arithmetic is not counted."""
    moved_bytes: int = 0
    """If each operand and result crosses memory once."""
    roofline: Roofline | None = None
    details: Mapping[str, str] = field(default_factory=dict)

    @property
    def least_s(self) -> float | None:
        if not (peak := self.roofline):
            return None
        return max(self.flops / peak.flops_per_s, self.moved_bytes / peak.bytes_per_s)
