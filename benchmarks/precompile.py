"""Fills the caches on disk from several processes, as a driver may compile one program at a time.

The workers run this file, and so never import PyTorch.
"""

import asyncio
import pickle
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import graphconv

Job = tuple[graphconv.Problem, dict[str, Any]]
"""With its options for `graphconv.plan`."""


def precompile(jobs: Sequence[Job], processes: int, **runtime_options: Any) -> None:
    """Errors are left for the caller's own plans to meet."""
    # Neighbours in this order tend to share programs, so each worker takes a run of them.
    ordered = sorted(jobs, key=lambda job: (job[0].dtype.name, job[0].layout, job[0].direction))
    processes = min(processes, len(ordered))

    def work(index: int) -> None:
        share = ordered[index * len(ordered) // processes : (index + 1) * len(ordered) // processes]
        message = pickle.dumps((runtime_options, share))
        subprocess.run([sys.executable, __file__], input=message, check=False)

    if processes > 1:
        with ThreadPoolExecutor(processes) as threads:
            list(threads.map(work, range(processes)))


async def _plan_all(runtime_options: dict[str, Any], jobs: Sequence[Job]) -> None:
    async with graphconv.Runtime(**runtime_options) as runtime:
        plans = (graphconv.plan(problem, runtime=runtime, **options) for problem, options in jobs)
        await asyncio.gather(*plans, return_exceptions=True)


if __name__ == "__main__":
    asyncio.run(_plan_all(*pickle.load(sys.stdin.buffer)))
