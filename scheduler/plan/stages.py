"""Cuts a long task graph into stages that run one after another.

Planning compares the nodes of a stage pair by pair, so its cost is linear in the number of stages.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

from graphconv.scheduler.plan.edges import Predecessors, derive_edges
from graphconv.scheduler.plan.tasks import Node

STAGE_NODES = 1024


class Stage:
    """Its nodes are numbered from 0. Past the first stage, node 0 is a barrier.

    It follows every node of the stage before, and every other node of its own follows it.
    """

    def __init__(self, start: int, nodes: Sequence[Node]) -> None:
        self.start, self.nodes = start, nodes

    @cached_property
    def edges(self) -> Predecessors:
        """Those that the reads and writes call for, and those from the barrier."""
        edges = derive_edges(self.nodes)
        if self.start:
            edges[1:] = [direct or {0: ()} for direct in edges[1:]]
        return edges


def stages_of(nodes: Sequence[Node]) -> list[Stage]:
    starts = range(0, len(nodes), STAGE_NODES)
    return [Stage(start, nodes[start : start + STAGE_NODES]) for start in starts]


def joined_edges(
    stages: Sequence[Stage], edges: Sequence[Predecessors]
) -> Iterator[dict[int, tuple[str, ...]]]:
    """Each node's predecessors in the whole graph, given those within its stage.

    The barriers order the rest. A reader still gets an edge from the last writer, for the dumps.
    """
    writers: dict[str, int] = {}
    ends: list[int] = []
    for stage, within in zip(stages, edges, strict=True):
        start = stage.start
        for number, (node, direct) in enumerate(zip(stage.nodes, within, strict=True)):
            causes = {start + source: names for source, names in direct.items()}
            if number == 0:
                causes = dict.fromkeys(ends, ())
            for name in dict.fromkeys(use.tensor.name for use in node.accesses if use.reads):
                if (writer := writers.get(name, start)) < start:
                    causes[writer] = (*causes.get(writer, ()), name)
            writers.update((use.tensor.name, start + number) for use in node.accesses if use.writes)
            yield causes
        followed = set[int]().union(*within)
        ends = [start + number for number in range(len(within)) if number not in followed]
