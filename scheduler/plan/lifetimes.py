"""Which of the temporaries that one stage uses may share bytes."""

from collections.abc import Sequence
from functools import cached_property, reduce
from itertools import accumulate
from operator import and_

import numpy as np

from graphconv.scheduler.plan.edges import Predecessors, ancestors_of, fewest_links
from graphconv.scheduler.plan.offsets import Flags, Integers, heaviest_clique
from graphconv.scheduler.plan.stages import Stage

_CLIQUE_SEEDS = 16


class Lifetimes:
    """`users` has the stage's own numbers. The barrier uses whatever an earlier stage wrote."""

    def __init__(
        self, stage: Stage, users: list[list[int]], sizes: Integers, outlives: Flags
    ) -> None:
        self.stage, self.users, self.sizes, self.outlives = stage, users, sizes, outlives
        self.first_use = np.array([numbers[0] for numbers in users], int)
        last = np.array([numbers[-1] for numbers in users], int)
        self.last_use = np.where(outlives, len(stage.nodes) - 1, last)
        changes = [0] * (len(stage.nodes) + 1)
        spans = self.first_use.tolist(), self.last_use.tolist(), sizes.tolist()
        for begin, end, size in zip(*spans, strict=True):
            changes[begin] += size
            changes[end + 1] -= size
        self._live_bytes = list(accumulate(changes))
        self.serial_bound: int = max(self._live_bytes)

    @cached_property
    def serial_conflicts(self) -> Flags:
        """The pairs that are live together even when nodes run one by one."""
        begun: Flags = self.first_use[:, None] <= self.last_use
        return begun & begun.T

    @cached_property
    def concurrent_conflicts(self) -> Flags:
        return self._conflicts(self.stage.edges)

    @cached_property
    def concurrent_bound(self) -> int:
        return self._clique_bytes(self.concurrent_conflicts)

    def lower_bound(self, edges: Predecessors) -> int:
        """A size that no layout can beat while the nodes have only these edges."""
        if edges == self.stage.edges:
            return self.concurrent_bound
        return self._clique_bytes(self._conflicts(edges))

    def with_reuse_edges(self, offsets: Sequence[int]) -> Predecessors:
        """The edges, and the fewest more that put each tensor after those whose bytes it takes."""
        ends = [offset + size for offset, size in zip(offsets, self.sizes.tolist(), strict=True)]
        segment = {bound: index for index, bound in enumerate(sorted({*offsets, *ends}))}
        tenants = [-1] * len(segment)
        user_sets = [sum(1 << user for user in users) for users in self.users]
        must_follow = [0] * len(self.stage.nodes)
        for tensor, users in enumerate(self.users):
            low, high = segment[offsets[tensor]], segment[ends[tensor]]
            evicted = 0
            for tenant in set(tenants[low:high]) - {-1}:
                evicted |= user_sets[tenant]
            tenants[low:high] = [tensor] * (high - low)
            for user in users:
                must_follow[user] |= evicted

        ancestors: list[int] = []
        edges: Predecessors = []
        for direct, wanted in zip(self.stage.edges, must_follow, strict=True):
            _, reached = fewest_links(sum(1 << node for node in direct), 0, ancestors)
            links, reached = fewest_links(wanted, reached, ancestors)
            ancestors.append(reached)
            edges.append(direct | dict.fromkeys(links, ()))
        return edges

    def _conflicts(self, edges: Predecessors) -> Flags:
        """The pairs of which neither has all its users before all the users of the other."""
        ancestors = ancestors_of(edges)
        width = (len(edges) + 7) // 8
        common = b"".join(
            reduce(and_, (ancestors[user] for user in users)).to_bytes(width, "little")
            for users in self.users
        )
        packed = np.frombuffer(common, np.uint8).reshape(-1, width)
        node_precedes = np.unpackbits(packed.T.copy(), axis=0, bitorder="little").view(bool)
        precedes = np.array([node_precedes[users].all(axis=0) for users in self.users])
        precedes[self.outlives] = False
        conflicts: Flags = ~(precedes | precedes.T)
        return conflicts

    def _clique_bytes(self, conflicts: Flags) -> int:
        births = sorted({users[0] for users in self.users}, key=self._live_bytes.__getitem__)
        seeds = [
            ((self.first_use <= moment) & (moment <= self.last_use)).nonzero()[0].tolist()
            for moment in births[-_CLIQUE_SEEDS:]
        ]
        return heaviest_clique(self.sizes, conflicts, seeds)
