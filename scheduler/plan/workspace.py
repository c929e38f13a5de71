"""Lays a graph's temporaries out in one workspace, and orders the reuse of its bytes."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from graphconv.errors import WorkspaceError
from graphconv.scheduler.plan.edges import Predecessors
from graphconv.scheduler.plan.lifetimes import Lifetimes
from graphconv.scheduler.plan.offsets import (
    Flags,
    Integers,
    extent,
    in_slots,
    merged_ranges,
    pack,
    spread,
)
from graphconv.scheduler.plan.stages import stages_of
from graphconv.scheduler.plan.tasks import Role, TaskGraph, Tensor

_MOST_SLOT_WASTE_BYTES = 256 << 20


class _Tenants(NamedTuple):
    """The temporaries that are live in one stage."""

    stage_number: int
    used: Integers
    lifetimes: Lifetimes
    """Of those in `used`."""
    idle: Integers
    """Those that only stages before and after it use."""
    idle_bytes: int


class WorkspacePlanner:
    """Temporaries that some node uses are numbered in order of first use.

    Stages are laid out in turn, each around what the earlier ones have left in the workspace.
    """

    def __init__(self, tasks: TaskGraph, alignment: int) -> None:
        self.nodes = list(tasks.nodes.values())
        self.stages = stages_of(self.nodes)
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
        self._peak = max(accumulate(changes))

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
            offsets = self._tightest if limit is None or serial else self._spread(limit)
        return [int(offset) for offset in offsets]

    def place_in_slots(self, limit: int | None) -> tuple[list[int], dict[int, int]] | None:
        """As `in_slots`, for nodes that run one by one. None if that takes too much more room."""
        if self._all_live_at_once or len(self.stages) > 1:
            return None
        offsets, slots = in_slots(self.padded, [range(u[0], u[-1] + 1) for u in self.users])
        size, most = sum(slots.values()), self._peak + min(self._peak // 2, _MOST_SLOT_WASTE_BYTES)
        return (offsets, slots) if size <= most and (limit is None or size <= limit) else None

    def with_reuse_edges(self, offsets: Sequence[int]) -> list[Predecessors]:
        """For each stage, its edges and those that order the reuse of bytes."""
        edges = [stage.edges for stage in self.stages]
        for number, used, lifetimes, *_ in () if self._all_live_at_once else self._tenants:
            edges[number] = lifetimes.with_reuse_edges([offsets[i] for i in used.tolist()])
        return edges

    def lower_bound(self, edges: Sequence[Predecessors]) -> int:
        """A size that no layout can beat while the stages have only these edges."""
        if self._all_live_at_once:
            return self.total
        return max(
            each.idle_bytes + each.lifetimes.lower_bound(edges[each.stage_number])
            for each in self._tenants
        )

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
    def _tenants(self) -> list[_Tenants]:
        """Of each stage that uses a temporary."""
        length = len(self.stages[0].nodes)
        by_stage: list[dict[int, dict[int, None]]] = [defaultdict(dict) for _ in self.stages]
        for tensor, users in enumerate(self.users):
            for user in users:
                number, own = divmod(user, length)
                if users[0] < number * length:
                    by_stage[number][tensor][0] = None
                by_stage[number][tensor][own] = None
        first, last = (np.array([users[end] for users in self.users]) // length for end in (0, -1))
        tenants = []
        for number, (stage, within) in enumerate(zip(self.stages, by_stage, strict=True)):
            if within:
                used, own_users = np.array(list(within)), list(map(list, within.values()))
                lifetimes = Lifetimes(stage, own_users, self._sizes[used], last[used] > number)
                is_idle = (first < number) & (number < last)
                is_idle[used] = False
                idle = is_idle.nonzero()[0]
                tenants.append(
                    _Tenants(number, used, lifetimes, idle, int(self._sizes[idle].sum()))
                )
        return tenants

    def _among_idle(
        self, tenants: _Tenants, offsets: Integers, conflicts: Flags
    ) -> tuple[Integers, Integers, Flags]:
        """A stage's offsets, sizes and conflicts, and after them the runs of idle temporaries."""
        used, idle = tenants.used, tenants.idle
        if not len(idle):
            return offsets[used], self._sizes[used], conflicts
        starts, sizes = merged_ranges(offsets[idle], self._sizes[idle])
        conflicts = np.pad(conflicts, ((0, 0), (0, len(sizes))), constant_values=True)
        return np.append(offsets[used], starts), np.append(self._sizes[used], sizes), conflicts

    def _packed(self, *, serial: bool) -> Integers:
        offsets, reached = np.full_like(self._sizes, -1), self._peak
        for tenants in self._tenants:
            lifetimes, used = tenants.lifetimes, tenants.used
            conflicts = lifetimes.serial_conflicts if serial else lifetimes.concurrent_conflicts
            bound = lifetimes.serial_bound if serial else lifetimes.concurrent_bound
            given, sizes, conflicts = self._among_idle(tenants, offsets, conflicts)
            packed = pack(sizes, conflicts, given, max(tenants.idle_bytes + bound, reached))
            offsets[used], reached = packed[: len(used)], max(reached, extent(packed, sizes))
        return offsets

    def _spread(self, limit: int) -> Integers:
        """The tightest layout, in which what one stage has to itself moves into the spare room."""
        offsets = self._tightest.copy()
        for tenants in self._tenants:
            lifetimes, used = tenants.lifetimes, tenants.used
            given, sizes, hard = self._among_idle(tenants, offsets, lifetimes.serial_conflicts)
            last_use = np.pad(lifetimes.last_use, (0, len(sizes) - len(used)))
            inherited = [self.users[i][0] < lifetimes.stage.start for i in used.tolist()]
            movable = (~(lifetimes.outlives | inherited)).nonzero()[0].tolist()
            soft = lifetimes.concurrent_conflicts
            offsets[used] = spread(given, sizes, hard, soft, last_use, movable, limit)[: len(used)]
        return offsets

    @cached_property
    def _concurrent(self) -> Integers:
        """A layout that needs no reuse edge."""
        return self._packed(serial=False)

    def _concurrent_fits(self, limit: int) -> bool:
        bounds = (each.idle_bytes + each.lifetimes.concurrent_bound for each in self._tenants)
        return max(bounds) <= limit and extent(self._concurrent, self._sizes) <= limit

    @cached_property
    def _tightest(self) -> Integers:
        serial = self._packed(serial=True)
        size = extent(serial, self._sizes)
        # Packing is a heuristic, so more conflicts now and then give a smaller result.
        if size > self._peak and self._concurrent_fits(size - 1):
            return self._concurrent
        return serial
