"""Takes the nodes that depend on constants alone out of a task graph, to be run once."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from graphconv.graph.lowering.sharing import graph_of, launch_bytes, rebound
from graphconv.scheduler.plan.tasks import Node, Program, Role, TaskGraph

_SETUP_BYTES = 16 << 20
"""Setup runs are cut near this size, so that they need less memory than the plan itself."""


@dataclass(frozen=True)
class Setup:
    """How to make the derived constants of a task graph: those that have no data yet."""

    recipes: Mapping[str, bytes] = field(default_factory=dict)
    """For each, a digest of all that it is made from. Equal digests give equal contents."""
    nodes: tuple[Node, ...] = ()

    def graphs(self, wanted: Collection[str]) -> list[TaskGraph]:
        """Their outputs are the constants `wanted`."""
        needed, kept = set(wanted), []
        for node in reversed(self.nodes):
            if any(use.writes and use.tensor.name in needed for use in node.accesses):
                needed.update(use.tensor.name for use in node.accesses)
                kept.append(node)
        tensors = {use.tensor.name: use.tensor for node in kept for use in node.accesses}
        results = {name: replace(tensors[name], role=Role.OUTPUT) for name in wanted}
        return [graph_of(rebound(n, results) for n in batch) for batch in _batches(kept[::-1])]


def hoist_constants(
    tasks: TaskGraph, sources: Mapping[str, int], impure: Collection[str]
) -> tuple[Setup, TaskGraph]:
    """`sources` identifies the contents of constants. The nodes in `impure` stay."""
    hoisted = _constant_nodes(tasks, impure)
    recipes = _recipes(hoisted.values(), sources)
    rest = [node for name, node in tasks.nodes.items() if name not in hoisted]
    used = {u.tensor.name: u.tensor for n in rest for u in n.accesses if u.tensor.name in recipes}
    first = {recipes[name]: replace(t, role=Role.CONSTANT) for name, t in reversed(used.items())}
    constants = {name: first[recipes[name]] for name in used}
    setup = Setup({tensor.name: recipe for recipe, tensor in first.items()}, (*hoisted.values(),))
    return setup, graph_of((rebound(node, constants) for node in rest), tasks.tensors.values())


def with_constants(tasks: TaskGraph, contents: Mapping[str, Any]) -> TaskGraph:
    if not contents:
        return tasks
    filled = {name: replace(tasks.tensors[name], data=data) for name, data in contents.items()}
    return graph_of(
        (rebound(node, filled) for node in tasks.nodes.values()), tasks.tensors.values()
    )


def _constant_nodes(tasks: TaskGraph, impure: Collection[str]) -> dict[str, Node]:
    """Those that touch no tensor that can differ between runs, or between two of its readers."""
    users: dict[str, list[Node]] = defaultdict(list)
    varying = {n for n, t in tasks.tensors.items() if t.role in (Role.INPUT, Role.OUTPUT)}
    was_read = set()
    for node in tasks.nodes.values():
        for use in node.accesses:
            name = use.tensor.name
            users[name].append(node)
            if use.writes and (node.name in impure or name in was_read):
                varying.add(name)
            elif not use.writes:
                was_read.add(name)
    constant, pending = dict(tasks.nodes), list(varying)
    while pending:
        for node in users.pop(pending.pop(), ()):
            if constant.pop(node.name, None):
                pending += (use.tensor.name for use in node.accesses if use.writes)
    return constant


def _recipes(nodes: Collection[Node], sources: Mapping[str, int]) -> dict[str, bytes]:
    """For each tensor that `nodes` write, a digest of its writers and of all that they read."""
    recipes: dict[str, bytes] = {}
    for node in nodes:
        effect = node.effect and f"{node.kernel} {node.effect}".encode()
        digest = hashlib.sha256(effect or _program_digest(node.program) + launch_bytes(node))
        for tensor in (use.tensor for use in node.accesses):
            origin: object = recipes.get(tensor.name) or sources.get(tensor.name, tensor.data)
            digest.update(repr((origin, tensor.shape, tensor.dtype.char)).encode())
        for index, use in enumerate(node.accesses):
            if use.writes:
                recipes[use.tensor.name] = digest.digest() + str(index).encode()
    return recipes


@lru_cache(maxsize=256)
def _program_digest(program: Program) -> bytes:
    return hashlib.sha256(repr((program.source, program.options)).encode()).digest()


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
