"""Draws the JSON files of convolutions.py: a row for each case, a dot for each layer and direction.

    python benchmarks/chart.py gpu.json cpu.json --output speed.png

It needs matplotlib.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

LANES = {"forward": -0.22, "backward_data": 0.0, "backward_weights": 0.22}
COLOURS = {"forward": "#0072b2", "backward_data": "#e69f00", "backward_weights": "#009e73"}
TICKS = [0.25, 0.5, 1, 2, 4]
TOTAL_TICKS = [0.5, 0.75, 1, 1.25, 1.5]


def labelled_cases(paths: list[Path]) -> list[tuple[str, dict[str, Any]]]:
    cases = []
    for path in paths:
        record = json.loads(path.read_text())
        device = record["device"].partition(" (")[0]
        for case in record["cases"]:
            options = " ".join([case["dtype"], case["layout"], *case["allow"]])
            cases.append((f"{device}\n{case['layers']}, {options}", case))
    return cases


def speeds_of(case: dict[str, Any], direction: str, totals_only: bool) -> list[float]:
    if totals_only:
        return [case["totals"][direction]["speed"]] if direction in case["totals"] else []
    rows = (row for row in case["rows"] if row["count"] and not row["failure"])
    return [row["speed"] for row in rows if row["direction"] == direction]


def draw(cases: list[tuple[str, dict[str, Any]]], totals_only: bool = False) -> Figure:
    figure = Figure(figsize=(9, 1.2 + 0.55 * len(cases)), layout="constrained")
    axes = figure.subplots()
    style = {"s": 40} if totals_only else {"s": 14, "alpha": 0.6}
    for direction, lane in LANES.items():
        points = [
            (speed, index + lane)
            for index, (_, case) in enumerate(cases)
            for speed in speeds_of(case, direction, totals_only)
        ]
        if points:
            speeds, heights = zip(*points, strict=True)
            axes.scatter(speeds, heights, c=COLOURS[direction], label=direction, **style)
    totals = [case["totals"]["all"]["speed"] for _, case in cases]
    axes.scatter(totals, range(len(cases)), marker="|", s=700, c="black", label="total")
    if totals_only:
        worst = [case["worst"]["speed"] for _, case in cases]
        axes.scatter(worst, range(len(cases)), marker="x", c="grey", label="worst layer")
    axes.axvline(1, color="grey", linewidth=0.8, zorder=0)
    axes.set_xscale("log")
    ticks = TOTAL_TICKS if totals_only else TICKS
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    axes.set_yticks(range(len(cases)), [label for label, _ in cases], fontsize=9)
    axes.invert_yaxis()
    axes.set_xlabel("Speed, as a multiple of cuDNN's or oneDNN's")
    figure.legend(loc="outside upper right", ncols=5, frameon=False, markerscale=0.8)
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument(
        "--totals", action="store_true", help="draw only each direction's total and the worst layer"
    )
    arguments = parser.parse_args()
    draw(labelled_cases(arguments.files), arguments.totals).savefig(arguments.output, dpi=110)
