"""Lays a graph's temporaries out in one workspace, and orders the reuse of its bytes."""

from collections.abc import Sequence
from functools import cached_property, reduce
from itertools import accumulate
from operator import and_

import numpy as np

from graphconv.errors import WorkspaceError
from graphconv.scheduler.plan.edges import Predecessors, ancestors_of, derive_edges, fewest_links
from graphconv.scheduler.plan.offsets import Flags, Integers, extent, heaviest_clique, pack, spread
from graphconv.scheduler.plan.tasks import Role, TaskGraph, Tensor

_CLIQUE_SEEDS = 16


class WorkspacePlanner:
    """Temporaries that some node uses are numbered in order of first use."""

    def __init__(self, tasks: TaskGraph, alignment: int) -> None:
        self.nodes = list(tasks.nodes.values())
        users: dict[str, dict[int, None]] = {}
        for number, node in enumerate(self.nodes):
            for access in node.accesses:
                if access.tensor.role is Role.TEMPORARY:
                    users.setdefault(access.tensor.name, {})[number] = None
        self.tensors: list[Tensor] = [tasks.tensors[name] for name in users]
        self.users = [list(numbers) for numbers in users.values()]

        # An empty tensor takes one unit, because a sub-buffer cannot be empty.
        units = (max(-(-tensor.nbytes // alignment), 1) for tensor in self.tensors)
        self.padded = [count * alignment for count in units]
        self.total = sum(self.padded)
        changes = [0] * (len(self.nodes) + 1)
        for numbers, size in zip(self.users, self.padded, strict=True):
            changes[numbers[0]] += size
            changes[numbers[-1] + 1] -= size
        self._live_bytes = list(accumulate(changes))
        self._peak = max(self._live_bytes)

    @cached_property
    def edges(self) -> Predecessors:
        """Those that the reads and writes call for."""
        return derive_edges(self.nodes)

    def minimum_bytes(self) -> int:
        return self.total if self._all_live_at_once else extent(self._tightest, self._sizes)

    def place(self, limit: int | None, *, serial: bool) -> list[int]:
        """An offset for each temporary. `serial`: no two nodes will run at once anyway."""
        if self._all_live_at_once:
            self._require(self.total, limit)
            return [0, *accumulate(self.padded)][:-1]
        if not serial and (limit is None or self._concurrent_fits(limit)):
            offsets = self._concurrent
        else:
            self._require(self.minimum_bytes(), limit)
            offsets = self._tightest
            if limit is not None and not serial:
                conflicts = self._serial_conflicts, self._concurrent_conflicts
                offsets = spread(offsets, self._sizes, *conflicts, self._last_use, limit)
        return [int(offset) for offset in offsets]

    def with_reuse_edges(self, offsets: Sequence[int]) -> Predecessors:
        """`edges`, and the fewest more that put each tensor after those whose bytes it takes."""
        if self._all_live_at_once:
            return self.edges
        ends = [offset + size for offset, size in zip(offsets, self.padded, strict=True)]
        segment = {bound: index for index, bound in enumerate(sorted({*offsets, *ends}))}
        tenants = [-1] * len(segment)
        user_sets = [sum(1 << user for user in users) for users in self.users]
        must_follow = [0] * len(self.nodes)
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
        for direct, wanted in zip(self.edges, must_follow, strict=True):
            _, reached = fewest_links(sum(1 << node for node in direct), 0, ancestors)
            links, reached = fewest_links(wanted, reached, ancestors)
            ancestors.append(reached)
            edges.append(direct | dict.fromkeys(links, ()))
        return edges

    def lower_bound(self, edges: Predecessors) -> int:
        """A size that no layout can beat while the nodes have only these edges."""
        if self._all_live_at_once:
            return self.total
        if edges == self.edges:
            return self._concurrent_bound
        return self._clique_bytes(self._conflicts(edges))

    @property
    def _all_live_at_once(self) -> bool:
        """True of most single operations, which then need no search."""
        return self._peak == self.total

    @staticmethod
    def _require(required: int, limit: int | None) -> None:
        if limit is not None and required > limit:
            raise WorkspaceError(
                f"the temporaries do not fit workspace_limit={limit}; "
                f"raise it to at least {required} bytes",
                required,
            )

    @cached_property
    def _sizes(self) -> Integers:
        # Absurd shapes must reach their refusal without overflowing on the way.
        return np.array(self.padded, np.int64 if self.total < 2**62 else object)

    @cached_property
    def _first_use(self) -> Integers:
        return np.array([users[0] for users in self.users])

    @cached_property
    def _last_use(self) -> Integers:
        return np.array([users[-1] for users in self.users])

    @cached_property
    def _serial_conflicts(self) -> Flags:
        """The pairs that are live together even when nodes run one by one."""
        begun: Flags = self._first_use[:, None] <= self._last_use
        return begun & begun.T

    def _conflicts(self, edges: Predecessors) -> Flags:
        """The pairs of which neither has all its users before all the users of the other."""
        ancestors = ancestors_of(edges)
        width = (len(self.nodes) + 7) // 8
        common = b"".join(
            reduce(and_, (ancestors[user] for user in users)).to_bytes(width, "little")
            for users in self.users
        )
        packed = np.frombuffer(common, np.uint8).reshape(-1, width)
        node_precedes = np.unpackbits(packed.T.copy(), axis=0, bitorder="little").view(bool)
        precedes = np.array([node_precedes[users].all(axis=0) for users in self.users])
        conflicts: Flags = ~(precedes | precedes.T)
        return conflicts

    def _clique_bytes(self, conflicts: Flags) -> int:
        births = sorted({users[0] for users in self.users}, key=self._live_bytes.__getitem__)
        seeds = [
            ((self._first_use <= moment) & (moment <= self._last_use)).nonzero()[0].tolist()
            for moment in births[-_CLIQUE_SEEDS:]
        ]
        return heaviest_clique(self._sizes, conflicts, seeds)

    @cached_property
    def _concurrent_conflicts(self) -> Flags:
        return self._conflicts(self.edges)

    @cached_property
    def _concurrent_bound(self) -> int:
        return self._clique_bytes(self._concurrent_conflicts)

    @cached_property
    def _concurrent(self) -> Integers:
        """A layout that needs no reuse edge."""
        return pack(self._sizes, self._concurrent_conflicts, self._concurrent_bound)

    def _concurrent_fits(self, limit: int) -> bool:
        return self._concurrent_bound <= limit and extent(self._concurrent, self._sizes) <= limit

    @cached_property
    def _tightest(self) -> Integers:
        serial = pack(self._sizes, self._serial_conflicts, self._peak)
        size = extent(serial, self._sizes)
        # Packing is a heuristic, so more conflicts now and then give a smaller result.
        if size > self._peak and self._concurrent_fits(size - 1):
            return self._concurrent
        return serial
