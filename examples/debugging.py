"""A float16 convolution returns infinities. Find the node at fault, and dump its graph.

python examples/debugging.py [FOLDER]
"""

import argparse
import asyncio
from pathlib import Path

import numpy as np

import graphconv


async def main(folder: Path) -> None:
    x = np.full((2, 16, 12, 12), 255, np.float16)  # pixels that nobody normalised
    w = np.full((8, 16, 3, 3), 2, np.float16)
    problem = graphconv.Problem("forward", x.shape, w.shape, "float16", padding=1)
    plan = await graphconv.plan(problem, solver="implicit_gemm_nhwc")
    print(plan, end="\n\n")

    report = await plan.debug(x, w)
    print(report)
    culprit = report.first_nonfinite
    print(
        f"\nThe infinities arise in node {culprit!r}, of kind {plan.graph.nodes[culprit]['kind']}."
    )
    scaled = await plan.debug(x / 255, w)
    print(f"With x scaled to [0, 1], the node at fault is {scaled.first_nonfinite}.")

    with graphconv.profile() as profile:
        await plan(x / 255, w)
    folder.mkdir(parents=True, exist_ok=True)
    plan.dump(folder / "graph.html")
    plan.dump(folder / "graph.json")
    profile.dump(folder / "timeline.html")
    report.dump(folder / "report.html")
    print(f"Open graph.html, timeline.html and report.html in {folder} with a browser.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, default="dumps", help="where to dump")
    asyncio.run(main(parser.parse_args().folder))
