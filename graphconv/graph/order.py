"""Puts operations in an order that keeps few bytes live. The scheduler never reorders."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from graphconv.graph.dataflow import Dataflow, GraphTensor, Operation

_Weight: TypeAlias = Callable[[Iterable[GraphTensor]], int]
"""The bytes that some values take of the workspace."""


def order_for_memory(flow: Dataflow) -> Dataflow:
    """The order given, unless a depth-first one has a lower peak."""
    weight = _weights(flow)
    given = flow.operations
    orders = (given, _freeing_first(_depth_first(flow, weight), weight))
    return flow.with_operations(min(orders, key=lambda ops: max(_live(ops, weight), default=0)))


def live_bytes(flow: Dataflow) -> list[int]:
    """For each operation, the bytes of the intermediates that are live while it runs."""
    return _live(flow.operations, _weights(flow))


def _weights(flow: Dataflow) -> _Weight:
    elsewhere = flow.fixed_values().union(flow.inputs, flow.outputs.values())
    sizes = defaultdict(int, {v: v.nbytes for v in flow.writers() if v not in elsewhere})
    return lambda values: sum(map(sizes.__getitem__, values))


def _live(operations: Sequence[Operation], weight: _Weight) -> list[int]:
    last = {value: op for op in operations for value in (*op.inputs, *op.outputs)}
    live, moments = 0, []
    for operation in operations:
        live += weight(operation.outputs)
        moments.append(live)
        live -= weight({v for v in (*operation.inputs, *operation.outputs) if last[v] is operation})
    return moments


def _depth_first(flow: Dataflow, weight: _Weight) -> list[Operation]:
    """From the outputs. The branch that needs the most beyond what it leaves behind goes first."""
    writers = flow.writers()
    excess: dict[Operation, int] = {}
    parents: dict[Operation, list[Operation]] = {}
    for operation in flow.operations:
        direct = dict.fromkeys(writers[value] for value in operation.inputs if value in writers)
        parents[operation] = sorted(direct, key=excess.__getitem__, reverse=True)
        held = peak = 0
        for parent in parents[operation]:
            held += weight(parent.outputs)
            peak = max(peak, held + excess[parent])
        excess[operation] = max(peak - weight(operation.outputs), held)

    order: dict[Operation, None] = {}
    roots = [writers[value] for value in flow.outputs.values() if value in writers]
    for root in (*roots, *flow.operations):
        stack = [] if root in order else [(root, iter(parents[root]))]
        while stack:
            operation, waiting = stack[-1]
            if following := next((parent for parent in waiting if parent not in order), None):
                stack.append((following, iter(parents[following])))
            else:
                order[operation] = None
                stack.pop()
    return list(order)


def _freeing_first(operations: Sequence[Operation], weight: _Weight) -> list[Operation]:
    """`operations`, but each that frees at least what it takes runs as soon as it can."""
    written = {value for operation in operations for value in operation.outputs}
    unread: dict[GraphTensor, dict[Operation, None]] = defaultdict(dict)
    missing: Counter[Operation] = Counter()
    for operation in operations:
        for value in written.intersection(operation.inputs):
            unread[value][operation] = None
            missing[operation] += 1

    def pays(operation: Operation) -> bool:
        freed = {value for value in operation.inputs if len(unread[value]) == 1}
        return not missing[operation] and weight(freed) >= weight(operation.outputs)

    order: dict[Operation, None] = {}
    for planned in operations:
        due = [planned]
        while due:
            operation = due.pop()
            if operation in order:
                continue
            order[operation] = None
            affected: list[Operation] = []
            for value in dict.fromkeys(operation.inputs):
                unread[value].pop(operation, None)
                if len(unread[value]) == 1:
                    affected += unread[value]
            for value in operation.outputs:
                missing.subtract(unread[value].keys())
                affected += unread[value]
            due += filter(pays, reversed(affected))
    return list(order)
