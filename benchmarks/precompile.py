"""Fills the caches on disk from several processes, as a driver may compile one program at a time.

The workers run this file, and so never import PyTorch.
"""

import asyncio
import os
import pickle
import subprocess
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import graphconv
from graphconv.graph.lowering.lower import lower
from graphconv.scheduler.plan.tasks import Program
from graphconv.scheduler.threads.waiting import wait

Job = tuple[graphconv.Problem, dict[str, Any]]
"""With its options for `graphconv.plan`."""


def precompile(jobs: Sequence[Job], processes: int, **runtime_options: Any) -> None:
    """Errors are left for the caller's own plans to meet."""
    # Neighbours in this order tend to share programs, so each worker takes a run of them.
    ordered = sorted(jobs, key=lambda job: (job[0].dtype.name, job[0].layout, job[0].direction))
    _share_out(ordered, processes, runtime_options)


async def precompile_graphs(
    graphs: Iterable[graphconv.Graph], runtime: graphconv.Runtime, **runtime_options: Any
) -> None:
    """On a GPU. `runtime_options` are those that opened `runtime`."""
    target = (await runtime._ready()).target
    if target.device.is_gpu:
        lowered = (lower(graph._flow(), target) for graph in graphs)
        nodes = (n for each in lowered for n in (*each.tasks.nodes.values(), *each.setup.nodes))
        programs = list(dict.fromkeys(node.program for node in nodes))
        _share_out(programs, min(os.cpu_count() or 1, 12), runtime_options)


def _share_out(jobs: Sequence[Job | Program], processes: int, options: dict[str, Any]) -> None:
    processes = min(processes, len(jobs))

    def work(index: int) -> None:
        share = jobs[index * len(jobs) // processes : (index + 1) * len(jobs) // processes]
        message = pickle.dumps((options, share))
        subprocess.run([sys.executable, __file__], input=message, check=False)

    if processes > 1:
        with ThreadPoolExecutor(processes) as threads:
            list(threads.map(work, range(processes)))


async def _build_all(runtime_options: dict[str, Any], jobs: Sequence[Job | Program]) -> None:
    async with graphconv.Runtime(**runtime_options) as runtime:
        programs = (await runtime._ready()).engine.programs
        builds = (
            wait(programs.get(job))
            if isinstance(job, Program)
            else graphconv.plan(job[0], runtime=runtime, **job[1])
            for job in jobs
        )
        await asyncio.gather(*builds, return_exceptions=True)


if __name__ == "__main__":
    asyncio.run(_build_all(*pickle.load(sys.stdin.buffer)))
