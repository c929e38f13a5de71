"""Lets each operation choose how its values lie. A choice costs copies at worst, never a result."""

from collections.abc import Hashable, Iterable
from typing import Any

from graphconv.graph.dataflow import Dataflow
from graphconv.graph.lowering.choices import Choices
from graphconv.graph.operations.operation import Arrangement
from graphconv.graph.strides import Strides, natural, order_of, strides_in
from graphconv.graph.tensor import GraphTensor
from graphconv.scheduler.threads.fairness import give_way


class Layouts:
    """What an operation knows when it is arranged."""

    def __init__(
        self, flow: Dataflow, choices: Choices, may_move: bool, trusts_records: bool
    ) -> None:
        self.choices, self.fixed = choices, flow.fixed
        self.may_move = may_move
        """Whether a convolution may leave its declared layouts."""
        self.trusts_records = trusts_records
        """Whether layouts that were measured go before those that were not."""
        self.strides = {value: _contiguous(value) for value in (*flow.inputs, *flow.constants)}
        """Of the values so far."""
        self.wanted = _wanted(flow)
        """Of the values whose readers all have a wish."""
        self.decided: dict[Hashable, Any] = {}
        """For operations to keep what took long to decide."""

    def leader(self, values: Iterable[GraphTensor]) -> GraphTensor | None:
        """The one whose order is best followed: the largest, and of equals one that has moved."""

        def weight(value: GraphTensor) -> tuple[bool, bool, int, bool]:
            strides = self.strides[value]
            repeats = any(n > 1 and not s for n, s in zip(value.shape, strides, strict=True))
            has_moved = order_of(strides) != natural(value.ndim)
            return value not in self.fixed, not repeats, value.size, has_moved

        return max(values, key=weight, default=None)


def arrange(
    flow: Dataflow, choices: Choices, *, may_move: bool, trusts_records: bool = True
) -> list[Arrangement]:
    layouts, arrangements = Layouts(flow, choices, may_move, trusts_records), []
    for operation in flow.operations:
        give_way()
        arrangements.append(arrangement := operation.arranged(layouts))
        layouts.strides.update(zip(operation.outputs, arrangement.outputs, strict=True))
    return arrangements


def _contiguous(value: GraphTensor) -> Strides:
    return strides_in(value.shape, natural(value.ndim))


def _wanted(flow: Dataflow) -> dict[GraphTensor, Strides]:
    wishes: dict[GraphTensor, Strides | None] = {v: _contiguous(v) for v in flow.outputs.values()}
    for operation in reversed(flow.operations):
        own = operation.wishes(wishes.get(operation.outputs[0]))
        for value, wish in zip(operation.inputs, own, strict=True):
            if wish is None or value not in wishes:
                wishes[value] = wish
    return {value: wish for value, wish in wishes.items() if wish is not None}
