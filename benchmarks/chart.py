"""Draws the JSON files of convolutions.py: a row for each case, a dot for each layer and direction.

    python benchmarks/chart.py gpu.json cpu.json --output docs/images/speed.png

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


def labelled_cases(paths: list[Path]) -> list[tuple[str, dict[str, Any]]]:
    cases = []
    for path in paths:
        record = json.loads(path.read_text())
        device = record["device"].partition(" (")[0]
        for case in record["cases"]:
            options = " ".join([case["dtype"], case["layout"], *case["allow"]])
            cases.append((f"{device}\n{case['layers']}, {options}", case))
    return cases


def draw(cases: list[tuple[str, dict[str, Any]]]) -> Figure:
    figure = Figure(figsize=(9, 1.2 + 0.55 * len(cases)), layout="constrained")
    axes = figure.subplots()
    for direction, lane in LANES.items():
        points = [
            (row["speed"], index + lane)
            for index, (_, case) in enumerate(cases)
            for row in case["rows"]
            if row["direction"] == direction and row["count"] and not row["failure"]
        ]
        if points:
            speeds, heights = zip(*points, strict=True)
            axes.scatter(speeds, heights, s=14, alpha=0.6, c=COLOURS[direction], label=direction)
    totals = [case["totals"]["all"]["speed"] for _, case in cases]
    axes.scatter(totals, range(len(cases)), marker="|", s=700, c="black", label="total")
    axes.axvline(1, color="grey", linewidth=0.8, zorder=0)
    axes.set_xscale("log")
    axes.set_xticks(TICKS, [f"{tick:g}" for tick in TICKS])
    axes.minorticks_off()
    axes.set_yticks(range(len(cases)), [label for label, _ in cases], fontsize=9)
    axes.invert_yaxis()
    axes.set_xlabel("Speed, as a multiple of cuDNN's or oneDNN's")
    figure.legend(loc="outside upper right", ncols=4, frameon=False, markerscale=0.8)
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--output", type=Path, required=True)
    arguments = parser.parse_args()
    draw(labelled_cases(arguments.files)).savefig(arguments.output, dpi=110)
