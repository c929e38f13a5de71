"""Every tensor of a run in running order, and the first that went wrong."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from graphconv.api.debugging.comparison import Comparison, compared, default_tolerance
from graphconv.scheduler.plan.schedule import Schedule
from graphconv.scheduler.plan.tasks import Role
from graphconv.scheduler.run.inspection import Culprit, cells_that
from graphconv.scheduler.run.memory.host_copy import HostArray

if TYPE_CHECKING:
    from graphconv.scheduler.dumps import Findings


class Entry(NamedTuple):
    array: HostArray
    role: str
    step: int | None
    """The last to write it, or the first to read an input or constant."""

    @property
    def is_given(self) -> bool:
        return self.role in (Role.INPUT, Role.CONSTANT)


def entries_of(schedule: Schedule, arrays: Mapping[str, HostArray]) -> dict[str, Entry]:
    steps: dict[str, int] = {}
    for index, step in enumerate(schedule.steps):
        for use in step.node.accesses:
            if use.writes or use.tensor.name not in steps:
                steps[use.tensor.name] = index
    tensors = schedule.tasks.tensors.items()
    return {name: Entry(arrays[name], t.role.value, steps.get(name)) for name, t in tensors}


@dataclass(frozen=True)
class BadValue:
    """Where the first NaN or infinity entered a run."""

    tensor: str
    node: str | None
    """The node that made it, or the first to read the input or constant that brought it."""
    layer: str | None


class DebugReport:
    """What `plan.debug` found. Print it, dump it, or compare it with known values."""

    def __init__(
        self,
        title: str,
        schedule: Schedule,
        entries: Mapping[str, Entry],
        culprit: Culprit | None,
        aliases: Mapping[str, str] | None = None,
    ) -> None:
        def running_order(name: str) -> tuple[int, bool]:
            step = entries[name].step
            return len(schedule.steps) if step is None else step, not entries[name].is_given

        self._title, self._schedule, self._culprit = title, schedule, culprit
        self._entries = {name: entries[name] for name in sorted(entries, key=running_order)}
        self._aliases = aliases or {}
        self.tensors: Mapping[str, HostArray] = {k: e.array for k, e in self._entries.items()}
        """Every tensor by name, in running order. Cells that no node wrote are zero."""
        self.first_nonfinite: str | None = culprit.node if culprit else None
        """The first node to write a NaN although it read no NaN, or likewise an infinity."""

    @cached_property
    def first_bad(self) -> BadValue | None:
        """The first cause of a NaN or an infinity: a node, an input or a constant.

        Masks and bounds are infinite on purpose. So a given infinity counts only if an output is
        not finite, and one that is negative only if there is no other cause, or it became a NaN.
        """
        entries, culprit = self._entries, self._culprit
        outputs = (entry.array for entry in entries.values() if entry.role == Role.OUTPUT)
        is_spoiled = any(_has(np.isnan, array) or _has(np.isinf, array) for array in outputs)
        made_at = self._schedule.step_of[culprit.node] if culprit else len(self._schedule.steps)
        mask = None
        for name, (array, _, step) in entries.items():
            if not entries[name].is_given or (step or 0) > made_at:
                continue
            is_infinite = is_spoiled and _has(np.isinf, array)
            if _has(np.isnan, array) or (is_infinite and (array == np.inf).any()):
                return self._bad(name, step)
            mask = mask or (self._bad(name, step) if is_infinite else None)
        if not culprit:
            return mask
        uses = self._schedule.steps[made_at].node.accesses
        read = (entries[use.tensor.name].array for use in uses if not use.writes)
        is_nan = _has(np.isnan, entries[culprit.tensor].array)
        if mask and is_nan and any(_has(np.isinf, array) for array in read):
            return mask
        return self._bad(culprit.tensor, made_at)

    def compare(
        self, reference: Mapping[str, Any], *, tolerance: float | None = None
    ) -> Comparison:
        """Find the first tensor that departs from the array of its name in `reference`.

        `tolerance` is a share of that array's largest magnitude. The default suits the coarsest
        float type that the plan uses.
        """
        if tolerance is None:
            types = {tensor.dtype.name for tensor in self._schedule.tasks.tensors.values()}
            types |= {
                each.roofline.arithmetic for each, _ in self._schedule.layers if each.roofline
            }
            tolerance = default_tolerance(types)
        nodes = {name: self._node(entry.step) for name, entry in self._entries.items()}
        return compared(self.tensors, nodes, self._aliases, reference, tolerance)

    def dump(self, path: str | os.PathLike[str]) -> None:
        """Write the report in the format of the suffix: .html, .txt or .json."""
        from graphconv.scheduler.dumps import dump_findings

        dump_findings(self._findings, path)

    def __str__(self) -> str:
        from graphconv.scheduler.dumps import findings_text

        return findings_text(self._findings)

    def __repr__(self) -> str:
        return f"<graphconv.DebugReport: {len(self.tensors)} tensors. {self._verdict()[0]}>"

    def _repr_html_(self) -> str:
        from graphconv.scheduler.dumps import findings_html

        return findings_html(self._findings)

    def _node(self, step: int | None) -> str | None:
        return None if step is None else self._schedule.steps[step].node.name

    def _bad(self, tensor: str, step: int | None) -> BadValue:
        node = self._node(step)
        return BadValue(tensor, node, None if node is None else self._schedule.layer_of[node].name)

    def _verdict(self) -> list[str]:
        if not (bad := self.first_bad):
            return ["No NaN or infinity arose, and every output is finite."]
        entry = self._entries[bad.tensor]
        what = "a NaN" if _has(np.isnan, entry.array) else "an infinity"
        node = f"node {bad.node!r}" + f" of layer {bad.layer!r}" * (bad.layer != bad.node)
        if not entry.is_given:
            return [f"The first bad value is {what} in {bad.tensor!r}, made by {node}."]
        reader = f", first read by {node}" * (bad.node is not None)
        later = [f"Node {self.first_nonfinite!r} makes more."] * (self.first_nonfinite is not None)
        return [
            f"The first bad value is {what} in the {entry.role} {bad.tensor!r}{reader}.",
            *later,
        ]

    @cached_property
    def _findings(self) -> "Findings":
        from graphconv.scheduler.dumps import Findings

        return Findings(
            self._title,
            self._schedule,
            self.tensors,
            roles={name: entry.role for name, entry in self._entries.items()},
            steps={name: e.step for name, e in self._entries.items() if e.step is not None},
            verdict=self._verdict(),
            first_bad=vars(self.first_bad) if self.first_bad else None,
        )


def _has(test: np.ufunc, array: HostArray) -> bool:
    return bool(cells_that(test, array).any())
