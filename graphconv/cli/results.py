"""What running a driver line gave."""

import math
from dataclasses import dataclass
from typing import Any

from graphconv.cli.status import Status
from graphconv.cli.verification import Verdict

_STATUS_NAMES = {
    Status.PASSED: "ok",
    Status.FAILED: "failed",
    Status.BAD_ARGUMENTS: "refused",
    Status.DEVICE_ERROR: "failed",
}


@dataclass(frozen=True)
class Timing:
    """The means over a line's iterations."""

    kernel_ms: float
    wall_ms: float

    def billions_per_second(self, amount: int) -> float:
        return amount / self.kernel_ms / 1e6 if self.kernel_ms else 0.0


@dataclass(frozen=True)
class Result:
    """One direction. A dry run has no timing, and no verdict."""

    command: str
    """A short line that runs this direction."""
    direction: str
    solver: str
    workspace_bytes: int
    flops: int
    timing: Timing | None = None
    verdict: Verdict | None = None

    @property
    def failed(self) -> bool:
        return self.verdict is not None and not self.verdict.passed

    def as_json(self) -> dict[str, Any]:
        rms = self.verdict.rms if self.verdict else math.nan
        return {
            "direction": self.direction,
            "solver": self.solver,
            "time_ms": self.timing and self.timing.kernel_ms,
            "gflops": self.timing and self.timing.billions_per_second(self.flops),
            "workspace_bytes": self.workspace_bytes,
            "rms": rms if math.isfinite(rms) else None,
        }


@dataclass(frozen=True)
class Outcome:
    """One line."""

    status: Status
    message: str = ""
    results: tuple[Result, ...] = ()

    @property
    def status_name(self) -> str:
        return _STATUS_NAMES[self.status]

    def as_json(self, command: str, count: int) -> dict[str, Any]:
        return {
            "command": command,
            "count": count,
            "status": self.status_name,
            "message": self.message,
            "results": [result.as_json() for result in self.results],
        }
