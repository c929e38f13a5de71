"""One way to run a problem."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class Solution:
    """A solver and its configuration. Pass it as `solver=` to run exactly this."""

    solver: str
    id: int
    """The solver's fixed number."""
    config: str
    """In the text form that GRAPHCONV_CONFIG takes."""
    workspace_bytes: int
    """The least `workspace_limit` that it runs under. Given more, a plan may overlap more."""
    time_ms: float
    measured: bool = False
    """Whether `time_ms` was timed on the device, and not estimated."""


Allow: TypeAlias = str | Iterable[str] | None
SolverChoice: TypeAlias = str | int | Solution | None
