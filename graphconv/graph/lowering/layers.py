"""Sorts nodes into layers, and describes a layer when a dump or a profile first asks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from graphconv.graph.lowering.choices import Choices
from graphconv.graph.operations.operation import Computation, Operation
from graphconv.graph.operations.product import Product
from graphconv.graph.planned import PlannedOperation
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.cpu.dot import dot_product
from graphconv.scheduler.plan.layers import Layer, Roofline

_TENSOR_FLOPS = {
    (7, 0): 1024,
    (8, 0): 2048,
    (8, 6): 1024,
    (9, 0): 4096,
    (10, 0): 8192,
    (12, 0): 1024,
}
"""Dense float16 operations of one multiprocessor in a cycle, from each architecture on."""
_TENSOR_FACTORS = {"tf32": 0.5, "float16": 1, "bfloat16": 1, "int8": 2}
_FAST_FLOAT64 = ((6, 0), (7, 0), (8, 0), (9, 0), (10, 0))


@dataclass(eq=False)
class _Parts:
    """The operations of one layer. Nodes hold its `describe`."""

    name: str
    operations: list[Operation]
    planned: PlannedOperation | None
    layer_names: Mapping[str, str]
    target: Target
    copied_bytes: int = 0
    """By views and concatenations. A computation's copies only get it ready."""

    def describe(self) -> Layer:
        operations, planned, target = self.operations, self.planned, self.target
        main = max(operations, key=lambda operation: operation.moved_bytes)
        kind, geometry = main.summary()
        members = tuple(name for each in operations for name in (*each.fused, each.name))
        layers = dict.fromkeys(self.layer_names.get(name, name) for name in members)
        computed = sum(each.moved_bytes for each in operations if isinstance(each, Computation))
        arithmetic, details = "float32", {"result": main.outputs[0].dtype.name}
        if planned:
            problem, config = planned.problem, planned.solution.config
            arithmetic = "tf32" if "tf32=1" in config else problem.dtype.name
            details = {
                "arithmetic": arithmetic,
                "layouts": ", ".join(map(" ".join, zip("xwy", problem.layout, strict=True))),
                "configuration": config,
                "command": problem.command,
            }
        peak = _peak(target, arithmetic)
        return Layer(
            self.name or (planned.name if planned else kind),
            kind,
            geometry,
            solver=planned.solver if planned else None,
            measured=bool(planned and planned.measured),
            fused=tuple(name for name in layers if name != self.name),
            members=members,
            flops=sum(each.flops for each in operations),
            moved_bytes=computed + self.copied_bytes,
            roofline=Roofline(target.device.name, arithmetic, peak, target.bandwidth),
            details=details,
        )


class Layers:
    """A convolution or product is a layer. So is a run of other operations under one name."""

    def __init__(self, names: Mapping[str, str], choices: Choices) -> None:
        self._names, self._choices = names, choices
        self._latest: dict[bool, _Parts] = {}

    def of(
        self, owner: Operation, work: Computation, limit: int | None, is_hoisted: bool
    ) -> Callable[[], Layer]:
        """For the nodes of `work`, which is `owner` or a copy that it needs."""
        parts = self._latest.get(is_hoisted)
        if not parts or parts.operations[-1] is not owner:
            name = self._names.get(owner.name, owner.name)
            planned = self._choices.planned(owner, limit) if isinstance(owner, Product) else None
            if planned or not parts or parts.planned or parts.name != name:
                parts = _Parts(name, [], planned, self._names, self._choices.target)
                self._latest[is_hoisted] = parts
            parts.operations.append(owner)
        if not isinstance(owner, Computation):
            parts.copied_bytes += work.moved_bytes
        return parts.describe


def _peak(target: Target, arithmetic: str) -> float:
    """Operations a second, with any tensor cores or dot-product instructions."""
    device = target.device
    capability = device.compute_capability or (0, 0)
    if arithmetic == "float64":
        return target.flops / (2 if not device.is_gpu or capability in _FAST_FLOAT64 else 32)
    rates = [rate for since, rate in _TENSOR_FLOPS.items() if since <= capability]
    if rates and arithmetic in (_TENSOR_FACTORS if capability >= (8, 0) else ("float16",)):
        return rates[-1] * _TENSOR_FACTORS[arithmetic] * device.compute_units * target.clock_hz
    dot = None if arithmetic == "tf32" else dot_product(np.dtype(arithmetic), target)
    return target.flops * (dot.channels if dot and dot.instruction else 1)
