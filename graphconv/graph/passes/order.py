"""Puts operations in an order that keeps few bytes live. The scheduler never reorders."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias

from graphconv.graph.dataflow import Dataflow
from graphconv.graph.operations.operation import Operation
from graphconv.graph.tensor import GraphTensor

_Weight: TypeAlias = Callable[[Iterable[GraphTensor]], int]
"""The bytes that some values take of the workspace."""


def order_for_memory(flow: Dataflow) -> Dataflow:
    """The order given, unless a depth-first one has a lower peak."""
    stored, originals = _without_aliases(flow)
    weight = _weights(stored)
    given, other = stored.operations, _freeing_first(_depth_first(stored, weight), weight)
    if max(_live(given, weight), default=0) <= max(_live(other, weight), default=0):
        return flow
    aliases: dict[GraphTensor, list[Operation]] = defaultdict(list)
    for operation in flow.operations:
        if operation.is_alias:
            aliases[operation.inputs[0]].append(operation)
    order, pending = [], [originals[operation] for operation in reversed(other)]
    pending += (alias for value in (*flow.inputs, *flow.constants) for alias in aliases[value])
    while pending:  # each alias goes right after what it shows
        order.append(operation := pending.pop())
        pending += (alias for value in operation.outputs for alias in aliases[value])
    return flow.with_operations(order)


def live_bytes(flow: Dataflow) -> list[int]:
    """For each operation, the bytes of the intermediates that are live while it runs."""
    stored, _ = _without_aliases(flow)
    live = iter(_live(stored.operations, _weights(stored)))
    return [0 if operation.is_alias else next(live) for operation in flow.operations]


def _without_aliases(flow: Dataflow) -> tuple[Dataflow, dict[Operation, Operation]]:
    """Operations read the values whose memory they read. Each comes with its original."""
    bases: dict[GraphTensor, GraphTensor] = {}
    originals = {}
    for operation in flow.operations:
        inputs = tuple(bases.get(value, value) for value in operation.inputs)
        if operation.is_alias:
            bases[operation.result] = inputs[0]
        else:
            originals[operation.changed(inputs=inputs)] = operation
    outputs = {name: bases.get(value, value) for name, value in flow.outputs.items()}
    return replace(flow, operations=tuple(originals), outputs=outputs), originals


def _weights(flow: Dataflow) -> _Weight:
    elsewhere = flow.fixed.union(flow.outputs.values())
    written = (value for operation in flow.operations for value in operation.outputs)
    sizes = defaultdict(int, {value: value.nbytes for value in written if value not in elsewhere})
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
    writers = {value: operation for operation in flow.operations for value in operation.outputs}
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

    freed: Counter[Operation] = Counter()
    for value, readers in unread.items():
        if len(readers) == 1:
            freed[next(iter(readers))] += weight([value])

    def pays(operation: Operation) -> bool:
        return not missing[operation] and freed[operation] >= weight(operation.outputs)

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
                    freed[affected[-1]] += weight([value])
            for value in operation.outputs:
                missing.subtract(unread[value].keys())
                affected += unread[value]
            due += filter(pays, reversed(affected))
    return list(order)
