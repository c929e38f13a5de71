"""Runs of layers that have a kernel of their own. Only `passes/blocks.py` makes them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from graphconv.graph.operations.operation import Arrangement, Computation, Site
from graphconv.graph.strides import Order, Strides, strides_in
from graphconv.kernels.common.strided import Strided
from graphconv.kernels.common.window import Window
from graphconv.kernels.fused.expansion import Expansion, ExpansionTensors, emit_expansion
from graphconv.kernels.fused.gate import Gate, GateTensors, emit_gate
from graphconv.scheduler.plan.tasks import TaskGraph

if TYPE_CHECKING:
    from graphconv.graph.passes.layouts import Layouts


@dataclass(frozen=True, eq=False)
class Block(Computation):
    roles: tuple[str, ...]
    """What the kernel calls each input."""
    orders: tuple[Order, ...]
    """How it needs each input, and then the result."""

    @property
    def prefix(self) -> str:
        return f"{self.name}."

    def wishes(self, wanted: Strides | None) -> Sequence[Strides | None]:
        return [None] * len(self.inputs)

    def arranged(self, layouts: Layouts) -> Arrangement:
        *inputs, result = self.orders
        return Arrangement(self, tuple(inputs), (strides_in(self.result.shape, result),))

    def _tensors(self, roles: Iterable[str], views: Sequence[Strided]) -> list[Any]:
        """In the order of `roles`, with None for those that it lacks. The result is "y"."""
        given = {role: view.tensor for role, view in zip((*self.roles, "y"), views, strict=True)}
        return [given.get(role) for role in roles]


@dataclass(frozen=True, eq=False)
class SqueezeAndExcite(Block):
    gate: Gate

    def summary(self) -> tuple[str, str]:
        gate = self.gate
        sizes = f"{gate.channels}->{gate.units}->{gate.channels}"
        return "squeeze and excite", f"{sizes} on {gate.samples}x{gate.positions}"

    def add_nodes(
        self, tasks: TaskGraph, inputs: list[Strided], outputs: list[Strided], site: Site
    ) -> None:
        tensors = GateTensors(*self._tensors(GateTensors._fields, inputs + outputs))
        emit_gate(tasks, self.gate, tensors, site.target)


@dataclass(frozen=True, eq=False)
class ExpandAndFilter(Block):
    expansion: Expansion

    def summary(self) -> tuple[str, str]:
        both, (down, across) = self.expansion, self.expansion.windows
        rows, columns = both.stem or (Window(down.size, down.size), across)
        first, second = (
            f"{w.taps}x{w.taps}" + f"/{w.stride}" * (w.stride > 1) for w in (rows, down)
        )
        channels = f"{both.channels // rows.taps**2}->{both.features}"
        image = f"{both.samples}x{rows.size}x{columns.size}"
        return "conv, depthwise", f"{first} {channels}, {second} on {image}"

    @property
    def flops(self) -> int:
        return self.expansion.flops

    def add_nodes(
        self, tasks: TaskGraph, inputs: list[Strided], outputs: list[Strided], site: Site
    ) -> None:
        tensors = ExpansionTensors(*self._tensors(ExpansionTensors._fields, inputs + outputs))
        emit_expansion(tasks, self.expansion, tensors, site.target)
