"""A debug report as a table and as JSON."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from graphconv.scheduler.dumps import labels
from graphconv.scheduler.dumps.tables import Link, Table, table_text
from graphconv.scheduler.plan.schedule import Schedule

VERSION = 1
_SCREEN_ROWS = 30


class Extent(NamedTuple):
    """`min` and `max` are of the finite cells, or None if there are none."""

    min: float | None
    max: float | None
    nans: int
    infinities: int

    @property
    def nonfinite(self) -> int:
        return self.nans + self.infinities


def _extent(array: NDArray[Any]) -> Extent:
    if array.dtype.names or not array.size:
        return Extent(None, None, 0, 0)
    if array.dtype.kind in "iub":
        return Extent(int(array.min()), int(array.max()), 0, 0)
    with np.errstate(invalid="ignore"):
        is_finite, nans = np.isfinite(array), int(np.count_nonzero(np.isnan(array)))
        finite = array if is_finite.all() else array[is_finite]
    infinities = array.size - finite.size - nans
    if not finite.size or array.dtype.kind == "c":
        return Extent(None, None, nans, infinities)
    finite = finite.astype(np.float32) if finite.itemsize < 4 else finite  # many times faster
    return Extent(float(finite.min()), float(finite.max()), nans, infinities)


@dataclass(frozen=True)
class Findings:
    title: str
    schedule: Schedule
    tensors: Mapping[str, NDArray[Any]]
    """In running order."""
    roles: Mapping[str, str]
    steps: Mapping[str, int]
    """The step that completes each tensor, or that first reads an input or constant."""
    verdict: Sequence[str]
    first_bad: Mapping[str, str | None] | None
    """Its `tensor`, `node` and `layer`."""

    @cached_property
    def extents(self) -> dict[str, Extent]:
        return {name: _extent(array) for name, array in self.tensors.items()}

    @property
    def bad_tensor(self) -> str | None:
        return self.first_bad["tensor"] if self.first_bad else None

    @property
    def bad_step(self) -> int | None:
        node = self.first_bad["node"] if self.first_bad else None
        return None if node is None else self.schedule.step_of[node]

    def node(self, tensor: str) -> str | None:
        step = self.steps.get(tensor)
        return None if step is None else self.schedule.steps[step].node.name


def findings_table(findings: Findings) -> Table:
    rows: list[tuple[str, ...]] = []
    links = []
    for name, extent in findings.extents.items():
        array, is_first = findings.tensors[name], name == findings.bad_tensor
        rows.append(
            (
                name,
                findings.roles[name],
                f"{array.dtype.name} {labels.dimensions(array.shape)}",
                findings.node(name) or "",
                *("" if end is None else f"{end:.4g}" for end in (extent.min, extent.max)),
                *(str(count or "") for count in (extent.nans, extent.infinities)),
                "<- first bad" * is_first,
            )
        )
        steps = [findings.steps[name]] if name in findings.steps else []
        links.append(Link(steps, 0, "bad" if is_first else "spoiled" if extent.nonfinite else None))
    headings = ("tensor", "role", "type", "node", "min", "max", "NaN", "inf", "note")
    return Table(headings, "<<<<>>>><", rows, links)


def findings_text(findings: Findings) -> str:
    """A terminal shows the end of a long table, so the verdict is there too."""
    verdict, table = "\n".join(map(labels.printable, findings.verdict)), findings_table(findings)
    sections = [f"{labels.printable(findings.title)}\n{verdict}", table_text(table)]
    return "\n\n".join(sections + [verdict] * (len(table.rows) > _SCREEN_ROWS))


def findings_json(findings: Findings) -> str:
    tensors = [
        {
            "name": name,
            "role": findings.roles[name],
            "dtype": array.dtype.name,
            "shape": array.shape,
            "node": findings.node(name),
            **findings.extents[name]._asdict(),
        }
        for name, array in findings.tensors.items()
    ]
    record = {"version": VERSION, "title": findings.title, "first_bad": findings.first_bad}
    return json.dumps(record | {"tensors": tensors}, indent=1) + "\n"
