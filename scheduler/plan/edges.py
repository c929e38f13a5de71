"""Derives a task graph's edges from what its nodes read and write.

Nodes are numbered in program order, so every edge leads to a higher number. A set of nodes is an
integer with one bit for each.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from graphconv.scheduler.plan.tasks import Node, Part

Predecessors: TypeAlias = list[dict[int, tuple[str, ...]]]
"""For each node, the nodes that it must follow and the tensors that make it so."""


def members(bits: int) -> Iterator[int]:
    """The positions of the set bits, highest first."""
    while bits:
        position = bits.bit_length() - 1
        yield position
        bits ^= 1 << position


class _History:
    """The accesses to one tensor so far, with one bit for each."""

    def __init__(self) -> None:
        self.nodes: list[int] = []
        self.current = 0  # those that no later write covers
        self.writes = 0
        self.by_partition: dict[str, int] = defaultdict(int)
        self.by_index: dict[tuple[str, int], int] = defaultdict(int)

    def record(self, node: int, part: Part, writes: bool) -> list[int]:
        """Add an access, and return the nodes whose accesses it must follow."""
        bit = 1 << len(self.nodes)
        hazards = self.current if writes else self.current & self.writes
        covered = self.current
        for partition, index in part:
            same = self.by_index[partition, index]
            hazards &= same | ~self.by_partition[partition]
            covered &= same
            self.by_partition[partition] |= bit
            self.by_index[partition, index] |= bit
        if writes:
            # Whatever clashes with a covered access also clashes with this one, which follows it.
            self.current &= ~covered
            self.writes |= bit
        self.current |= bit
        self.nodes.append(node)
        return [self.nodes[access] for access in members(hazards)]


def derive_edges(nodes: Sequence[Node], *, honour_parts: bool = True) -> Predecessors:
    """The read-after-write, write-after-read and write-after-write edges."""
    histories: dict[str, _History] = defaultdict(_History)
    predecessors: Predecessors = []
    for number, node in enumerate(nodes):
        causes: dict[int, tuple[str, ...]] = {}
        for access in node.accesses:
            name = access.tensor.name
            part = access.part if honour_parts else ()
            for earlier in histories[name].record(number, part, access.writes):
                names = causes.get(earlier, ())
                if earlier != number and name not in names:
                    causes[earlier] = (*names, name)
        predecessors.append(causes)
    return predecessors


def ancestors_of(predecessors: Sequence[Iterable[int]]) -> list[int]:
    """For each node, the set of nodes with a path to it."""
    ancestors: list[int] = []
    for direct in predecessors:
        reached = 0
        for earlier in direct:
            reached |= ancestors[earlier] | 1 << earlier
        ancestors.append(reached)
    return ancestors


def fewest_links(wanted: int, reached: int, ancestors: Sequence[int]) -> tuple[list[int], int]:
    """The fewest nodes to follow so that `reached` grows to hold `wanted`, and what it grows to."""
    links = []
    while missing := wanted & ~reached:
        latest = missing.bit_length() - 1
        links.append(latest)
        reached |= ancestors[latest] | 1 << latest
    return links, reached
