"""Passes over the task graph, which also see the nodes that solvers add."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import replace

import numpy as np

from graphconv.scheduler.plan.tasks import Access, Node, Role, TaskGraph, Tensor

USER_KIND = "kernel"
_SETUP_BYTES = 16 << 20
"""Setup runs are cut near this size, so that they need less memory than the plan itself."""


def drop_unused_nodes(tasks: TaskGraph) -> TaskGraph:
    """Without the nodes that no output depends on, and the tensors that no node then uses."""
    outputs = _outputs(tasks)
    needed, kept = {tensor.name for tensor in outputs}, []
    for node in reversed(tasks.nodes.values()):
        accesses = node.accesses
        if any(use.writes and use.tensor.name in needed for use in accesses):
            needed.update(use.tensor.name for use in accesses if use.reads)
            kept.append(node)
    return _graph_of(reversed(kept), outputs)


def share_transpose_nodes(tasks: TaskGraph, *, only_of_constants: bool = False) -> TaskGraph:
    """Where solvers make equal copies of one tensor, the first serves them all."""
    writes = Counter(u.tensor.name for n in tasks.nodes.values() for u in n.accesses if u.writes)
    unfinished = writes.copy()
    made: dict[Hashable, Tensor] = {}
    equals: dict[str, Tensor] = {}
    kept = []
    for node in tasks.nodes.values():
        unfinished.subtract(use.tensor.name for use in node.accesses if use.writes)
        node = rebound(node, equals)
        if node.kind == "transpose" and len(node.accesses) == 2:
            source, copy = (use.tensor for use in node.accesses)
            wanted = source.role is Role.CONSTANT or not only_of_constants
            alone = copy.role is Role.TEMPORARY and writes[copy.name] == 1
            if wanted and alone and not unfinished[source.name]:
                values = (v.tobytes() for v in node.arguments if isinstance(v, np.generic))
                key = (source.name, copy.shape, node.program, node.global_size, *values)
                if made.setdefault(key, copy) is not copy:
                    equals[copy.name] = made[key]
                    continue
        kept.append(node)
    return _graph_of(kept, _outputs(tasks)) if equals else tasks


def hoist_constants(tasks: TaskGraph) -> tuple[list[TaskGraph], TaskGraph]:
    """Graphs of the nodes that depend on constants alone, and the graph of all the others.

    The outputs of the former are constants of the latter, whose data `with_constants` fills in.
    """
    hoisted = _constant_nodes(tasks)
    if not hoisted:
        return [], tasks
    rest = [node for name, node in tasks.nodes.items() if name not in hoisted]
    made = {use.tensor.name for node in hoisted.values() for use in node.accesses if use.writes}
    handed = {use.tensor.name: use.tensor for n in rest for use in n.accesses}
    handed = {name: tensor for name, tensor in handed.items() if name in made}
    results = {name: replace(tensor, role=Role.OUTPUT) for name, tensor in handed.items()}
    constants = {name: replace(tensor, role=Role.CONSTANT) for name, tensor in handed.items()}
    setups = [_graph_of(rebound(n, results) for n in batch) for batch in _batches(hoisted.values())]
    return setups, _graph_of((rebound(node, constants) for node in rest), _outputs(tasks))


def with_constants(tasks: TaskGraph, contents: Mapping[str, bytes]) -> TaskGraph:
    filled = {name: replace(tasks.tensors[name], data=data) for name, data in contents.items()}
    tensors = (tasks.tensors | filled).values()
    return _graph_of((rebound(node, filled) for node in tasks.nodes.values()), tensors)


def _constant_nodes(tasks: TaskGraph) -> dict[str, Node]:
    """Those that touch no tensor that can differ between runs, or between two of its readers."""
    users: dict[str, list[Node]] = defaultdict(list)
    varying = {n for n, t in tasks.tensors.items() if t.role in (Role.INPUT, Role.OUTPUT)}
    was_read = set()
    for node in tasks.nodes.values():
        for use in node.accesses:
            name = use.tensor.name
            users[name].append(node)
            if use.writes and (node.kind == USER_KIND or name in was_read):
                varying.add(name)
            elif not use.writes:
                was_read.add(name)
    constant, pending = dict(tasks.nodes), list(varying)
    while pending:
        for node in users.pop(pending.pop(), ()):
            if constant.pop(node.name, None):
                pending += (use.tensor.name for use in node.accesses if use.writes)
    return constant


def _batches(nodes: Collection[Node]) -> list[list[Node]]:
    """Runs of `nodes` between which no temporary passes."""
    last = {use.tensor.name: index for index, node in enumerate(nodes) for use in node.accesses}
    batches: list[list[Node]] = []
    size, open_until = _SETUP_BYTES, -1
    for index, node in enumerate(nodes):
        if size >= _SETUP_BYTES and index > open_until:
            batches.append([])
            size = 0
        batches[-1].append(node)
        for tensor in (use.tensor for use in node.accesses if use.writes):
            size, open_until = size + tensor.nbytes, max(open_until, last[tensor.name])
    return batches


def rebound(node: Node, tensors: Mapping[str, Tensor], name: str | None = None) -> Node:
    """`node`, with `tensors` in place of those that have their keys as names."""
    if name is None and not any(use.tensor.name in tensors for use in node.accesses):
        return node
    arguments = tuple(
        Access(tensors[use.tensor.name], use.reads, use.writes, use.part)
        if isinstance(use, Access) and use.tensor.name in tensors
        else use
        for use in node.arguments
    )
    return replace(node, name=name or node.name, arguments=arguments)


def _outputs(tasks: TaskGraph) -> list[Tensor]:
    return [tensor for tensor in tasks.tensors.values() if tensor.role is Role.OUTPUT]


def _graph_of(nodes: Iterable[Node], first: Iterable[Tensor] = ()) -> TaskGraph:
    """Its tensors are `first`, and those that `nodes` use."""
    tasks = TaskGraph()
    tasks.tensors.update((tensor.name, tensor) for tensor in first)
    for node in nodes:
        tasks.add(node)
        tasks.tensors.update((use.tensor.name, use.tensor) for use in node.accesses)
    return tasks
