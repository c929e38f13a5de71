"""Shares the copies that solvers make for themselves, which no operation shows."""

import marshal
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import replace

import numpy as np

from graphconv.scheduler.plan.tasks import Access, Node, Role, TaskGraph, Tensor


def share_scratch(tasks: TaskGraph, scratch: Collection[str]) -> TaskGraph:
    """Where nodes each fill one of `scratch` in the same way, the first serves all the readers."""
    writers = Counter(u.tensor.name for n in tasks.nodes.values() for u in n.accesses if u.writes)
    versions: Counter[str] = Counter()
    made: dict[Hashable, Tensor] = {}
    equals: dict[str, Tensor] = {}
    kept = []
    for node in tasks.nodes.values():
        node = rebound(node, equals)
        written = [use.tensor for use in node.accesses if use.writes]
        if len(written) == 1 and (copy := written[0]).name in scratch and writers[copy.name] == 1:
            read = (
                (use.tensor.name, versions[use.tensor.name]) for use in node.accesses if use.reads
            )
            key = (node.program, launch_bytes(node), copy.shape, copy.dtype, *read)
            if made.setdefault(key, copy) is not copy:
                equals[copy.name] = made[key]
                continue
        versions.update(tensor.name for tensor in written)
        kept.append(node)
    return graph_of(kept, tasks.tensors.values()) if equals else tasks


def launch_bytes(node: Node) -> bytes:
    """All that a node does, but for its program and which tensors it takes."""
    values = [
        value.tobytes() if isinstance(value, np.generic) else value and (value.reads, value.writes)
        for value in node.arguments
    ]
    return marshal.dumps((node.kernel, repr((node.global_size, node.local_size)), values), 2)


def rebound(node: Node, tensors: Mapping[str, Tensor]) -> Node:
    """`node`, with `tensors` in place of those that have their keys as names."""
    if not any(use.tensor.name in tensors for use in node.accesses):
        return node
    arguments = tuple(
        Access(tensors[use.tensor.name], use.reads, use.writes, use.part)
        if isinstance(use, Access) and use.tensor.name in tensors
        else use
        for use in node.arguments
    )
    return replace(node, arguments=arguments)


def graph_of(nodes: Iterable[Node], known: Iterable[Tensor] = ()) -> TaskGraph:
    """Its tensors are the outputs among `known`, and what `nodes` use. The callers' come first."""
    tasks = TaskGraph()
    tasks.nodes.update((node.name, node) for node in nodes)
    used = {use.tensor.name: use.tensor for node in tasks.nodes.values() for use in node.accesses}
    for tensor in known:
        if tensor.role is Role.OUTPUT or (tensor.role is Role.INPUT and tensor.name in used):
            tasks.tensors[tensor.name] = tensor
    tasks.tensors.update(used)
    return tasks
