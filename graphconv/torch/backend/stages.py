"""A pass as plain data: what the host does, and which tensors cross to the device and back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from torch.fx.node import map_aggregate

from graphconv.graph.tensor import GraphTensor
from graphconv.kernels.common.expression import Expression
from graphconv.torch.aten.builder import Kind


@dataclass(frozen=True)
class Slot:
    """The place of a host value in the list of one call. The inputs come first."""

    index: int


class HostStep(NamedTuple):
    function: Callable[..., Any]
    arguments: Sequence[Any]
    named: Mapping[str, Any]
    result: Slot

    @property
    def reads(self) -> list[Slot]:
        found: list[Any] = []
        map_aggregate((self.arguments, self.named), found.append)
        return [each for each in found if isinstance(each, Slot)]

    def run(self, slots: list[Any]) -> None:
        given: Any = map_aggregate(
            (self.arguments, self.named), lambda a: slots[a.index] if isinstance(a, Slot) else a
        )
        slots[self.result.index] = self.function(*given[0], **given[1])


class Transfer(NamedTuple):
    tensor: GraphTensor
    slot: Slot
    kind: Kind
    is_shared: bool = True
    """Whether it may lie in one array with others."""
    step: Expression | None = None
    """If `tensor` is not the host's cells, but this of them."""


@dataclass(eq=False)
class Stage:
    """Its steps run on the host, and then its operations as one plan."""

    first_operation: int
    """In the graph of all passes. Its own end where the next stage's begin."""
    steps: list[HostStep] = field(default_factory=list)
    uploads: list[Transfer] = field(default_factory=list)
    downloads: list[Transfer] = field(default_factory=list)


@dataclass
class Pass:
    TICKET: ClassVar[object] = object()
    """An output that is saved for the backward pass, and stays on the device."""

    title: str
    slots: int
    stages: list[Stage] = field(default_factory=list)
    outputs: Sequence[Any] = ()
    """Slots, numbers and tickets."""

    def new_slot(self) -> Slot:
        self.slots += 1
        return Slot(self.slots - 1)
