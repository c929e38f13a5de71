"""Rows of the benchmark, their totals, and both as text."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass
class Row:
    layer: str
    direction: str
    count: int
    command: str
    flops: int
    least_ms: float
    """What the device's measured arithmetic and bandwidth allow."""
    solver: str = ""
    workspace_bytes: int = 0
    ours_ms: float = math.nan
    """Timed as `peer_ms` is: the awaited call on a CPU, back-to-back runs on a GPU."""
    peer_ms: float = math.nan
    device_ms: float = math.nan
    wall_ms: float = math.nan
    repeats: int = 1
    rms: float = math.nan
    failure: str = ""

    @property
    def speed(self) -> float:
        """Ours as a multiple of the peer's."""
        return self.peer_ms / self.ours_ms

    @property
    def roofline(self) -> float:
        """The share of it that our kernels reach."""
        return self.least_ms / self.device_ms


HEADER = (
    f"{'layer':<34}{'direction':<17}{'n':>2} {'solver':<21}{'ours ms':>9}{'peer ms':>9}"
    f"{'speed':>7}{'GFLOP/s':>9}{'roofline':>9}{'device ms':>10}{'wall ms':>9}{'rms':>9}"
)


def row_text(row: Row) -> str:
    text = f"{row.layer:<34}{row.direction:<17}{row.count:>2} {row.solver:<21}"
    if not math.isnan(row.speed):
        text += (
            f"{row.ours_ms:9.3f}{row.peer_ms:9.3f}{row.speed:7.2f}"
            f"{row.flops / row.ours_ms / 1e6:9.0f}{row.roofline:9.0%}"
            f"{row.device_ms:10.3f}{row.wall_ms:9.3f}{row.rms:9.1e}"
        )
    return f"{text}  FAILED: {row.failure}" if row.failure else text


def summarise(rows: Sequence[Row]) -> dict[str, Any]:
    """Totals of the rows that passed, weighted by count."""
    passed = [row for row in rows if not row.failure]
    counted = [row for row in passed if row.count]
    groups = {
        direction: [row for row in counted if row.direction == direction]
        for direction in dict.fromkeys(row.direction for row in counted)
    }
    summary: dict[str, Any] = {"failed": len(rows) - len(passed)}
    if counted:
        worst = min(passed, key=lambda row: row.speed)
        summary |= {
            "totals": {name: _total(group) for name, group in (groups | {"all": counted}).items()},
            "geometric_mean": statistics.geometric_mean(row.speed for row in counted),
            "worst": {"layer": worst.layer, "direction": worst.direction, "speed": worst.speed},
        }
    return summary


def _total(rows: Sequence[Row]) -> dict[str, float]:
    total = {
        name: sum(row.count * getattr(row, name) for row in rows)
        for name in ("ours_ms", "peer_ms", "device_ms", "wall_ms", "least_ms")
    }
    return total | {
        "speed": total["peer_ms"] / total["ours_ms"],
        "geometric_mean": statistics.geometric_mean(row.speed for row in rows),
        "roofline": total["least_ms"] / total["device_ms"],
    }


def summary_text(summary: dict[str, Any]) -> str:
    lines = [
        f"{'total':<34}{name:<41}{total['ours_ms']:9.3f}{total['peer_ms']:9.3f}"
        f"{total['speed']:7.2f}{'':9}{total['roofline']:9.0%}"
        f"{total['device_ms']:10.3f}{total['wall_ms']:9.3f}"
        for name, total in summary.get("totals", {}).items()
    ]
    if worst := summary.get("worst"):
        means = (f"{name} {t['geometric_mean']:.2f}" for name, t in summary["totals"].items())
        lines.append(
            f"geometric mean: {', '.join(means)}; "
            f"worst {worst['speed']:.2f} ({worst['layer']} {worst['direction']})"
        )
    if summary["failed"]:
        lines.append(f"{summary['failed']} FAILED, and are missing from the totals")
    return "\n".join(lines)
