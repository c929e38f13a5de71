"""Holds a run's tensors against arrays that are known to be right."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from graphconv.api.arrays import as_array
from graphconv.errors import ProblemError
from graphconv.problem.options import shown
from graphconv.scheduler.run.memory.host_copy import HostArray

_TOLERANCES = {"bfloat16": 1e-1, "float16": 2e-2, "tf32": 2e-2, "float32": 1e-4, "float64": 1e-10}
"""Rounding errors add up through a network, so these are far above those of one convolution."""


class _Difference(NamedTuple):
    error: float
    departs: bool
    worst: str


@dataclass(frozen=True)
class Comparison:
    """What `report.compare` found."""

    first: str | None
    """The first tensor to depart, by its name in the reference, or None if all agree."""
    node: str | None
    """The node that completes it."""
    tolerance: float
    errors: Mapping[str, float] = field(repr=False)
    """In running order: the largest difference, over the reference's largest magnitude."""
    unknown: tuple[str, ...]
    """The names in the reference that the report lacks."""
    _rows: list[tuple[str, ...]] = field(repr=False, compare=False)

    def __str__(self) -> str:
        from graphconv.scheduler.dumps import Table, table_text

        table = Table(("tensor", "node", "error", "worst cell", "note"), "<<><<", self._rows)
        lines = [table_text(table), ""]
        if self.unknown:
            lines.append(f"Not in the report ({len(self.unknown)}): {shown(list(self.unknown))}")
        if self.first is None:
            lines.append(f"All {len(self.errors)} agree within {self.tolerance:g}.")
        else:
            where = "" if self.node is None else f", at node {self.node!r}"
            error = f"{self.errors[self.first]:.3g} with a tolerance of {self.tolerance:g}"
            lines.append(f"The first to depart is {self.first!r}{where}: by {error}.")
        return "\n".join(lines)


def default_tolerance(types: Collection[str]) -> float:
    return max(_TOLERANCES.get(name, 0.0) for name in (*types, "float64"))


def compared(
    tensors: Mapping[str, HostArray],
    nodes: Mapping[str, str | None],
    aliases: Mapping[str, str],
    reference: Mapping[str, Any],
    tolerance: float,
) -> Comparison:
    """`aliases` gives other names for some of `tensors`, which go before their own."""
    if not isinstance(reference, Mapping):
        raise ProblemError(f"reference is a {type(reference).__name__}; pass arrays by name")
    if (
        isinstance(tolerance, bool)
        or not isinstance(tolerance, Real)
        or not 0 <= tolerance < math.inf
    ):
        raise ProblemError(f"tolerance is {shown(tolerance)}; use a finite number from 0")
    places = {name: place for place, name in enumerate(tensors)}
    own = {name: key for name in reference if (key := aliases.get(name, name)) in places}
    if not own:
        raise ProblemError(
            f"none of the reference's names {shown(list(reference))} is a tensor of the report, "
            f"whose names are {shown(list(tensors))}"
        )
    first, errors = None, {}
    rows: list[tuple[str, ...]] = []
    for name in sorted(own, key=lambda name: places[own[name]]):
        expected = _numbers(f"reference[{name!r}]", reference[name])
        errors[name], departs, worst = _difference(tensors[own[name]], expected, tolerance)
        first = name if departs and first is None else first
        mark = "<- first to depart" if name == first else "departs" * departs
        rows.append((name, nodes[own[name]] or "", f"{errors[name]:.2e}", worst * departs, mark))
    unknown = tuple(name for name in reference if name not in own)
    node = None if first is None else nodes[own[first]]
    return Comparison(first, node, float(tolerance), errors, unknown, rows)


def _numbers(name: str, given: Any) -> HostArray:
    array = as_array(name, given)
    host: HostArray = array if isinstance(array, np.ndarray) else array.get()
    if not np.can_cast(host.dtype, np.float64, "same_kind"):
        raise ProblemError(f"{name} has the type {host.dtype}; pass real numbers")
    return host


def _difference(found: HostArray, expected: HostArray, tolerance: float) -> _Difference:
    """Integers must be equal. A NaN or an infinity agrees only with its like."""
    if found.shape != expected.shape:
        return _Difference(math.inf, True, f"the shape is {found.shape}, not {expected.shape}")
    with np.errstate(invalid="ignore", over="ignore"):
        got, wanted = (array.astype(np.float64).reshape(-1) for array in (found, expected))
        is_exact = found.dtype.kind in "iub"
        differs = (found != expected).reshape(-1) if is_exact else got != wanted
        differs &= ~(np.isnan(got) & np.isnan(wanted))
        if not differs.any():
            return _Difference(0.0, False, "")
        # Two large integers may be one float.
        gaps = np.where(differs, np.maximum(np.abs(got - wanted), is_exact), 0)
        gaps[np.isnan(gaps)] = np.inf
        worst = int(gaps.argmax())
        error = float(gaps[worst] / (np.abs(wanted[np.isfinite(wanted)]).max(initial=0) or 1))
    index = [int(each) for each in np.unravel_index(worst, found.shape)]
    text = f"{index} is {got[worst]:.7g}, not {wanted[worst]:.7g}"
    return _Difference(error, is_exact or error > tolerance, text)
