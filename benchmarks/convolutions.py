"""Times layers beside PyTorch (oneDNN on the CPU, cuDNN on a GPU) and checks every result.

Operands are random and on the device, plans are warm, and each time is the best of a few rounds.
On a CPU both sides time a whole call that returns a new result. On a GPU both time back-to-back
repeats on the device: ours on one queue, PyTorch's as a CUDA graph. "speed" is the peer's time over
ours. "roofline" is the least time that the device's measured peaks allow, over our kernels' time.
The judge is PyTorch in float64. The exit status is 1 if any layer failed.

PyTorch has no such int8 convolution, so there the peer is our own float16, or float32 on a CPU.
"""

import argparse
import asyncio
import dataclasses
import json
import math
import os
import re
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

import peer
import pyopencl as cl
import report
import roofline
import torch
from cases import Case, Layer, read_layers
from operands import Operands
from precompile import Job, precompile

import graphconv
from graphconv.problem.accuracy import error_limit
from graphconv.problem.problem import DIRECTIONS
from graphconv.selection.request import solver_named

FLOAT_TYPES = ["float32", "float16", "bfloat16"]
GPU_TIMING_MS = 8
"""Long enough to hide the one wake-up of the host that our timing includes."""
SPIN_DOWN_S = 0.03
"""OpenMP's threads spin for a while after PyTorch's last call, on the cores that we need."""


def parse_arguments(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("files", nargs="*", default=["resnet50"], help="layer files, or names in layers/")
    add("--batch", type=int, help="replaces each layer's batch size")
    add("--batch-scale", type=int, default=1, help="multiplies each layer's batch size")
    add("--dtype", default="float32", choices=[*FLOAT_TYPES, "int8"])
    add("--against", choices=FLOAT_TYPES, help="the peer is our own plan in this type")
    add("--activation", choices=["silu", "gelu"], help="forward, and the peer is our own with ReLU")
    add("--layout", default="NHWC", choices=["NCHW", "NHWC"])
    add("--allow", nargs="+", default=[], choices=["winograd", "tf32", "atomics"])
    add(
        "--case",
        nargs="+",
        action="extend",
        type=Case.parse,
        metavar="DTYPE,LAYOUT[,ALLOW]",
        help="several cases in one process, in place of --dtype, --layout and --allow",
    )
    add("--directions", nargs="+", default=DIRECTIONS, choices=DIRECTIONS)
    add("--filter", default="", metavar="REGEX", help="only the layers whose names match")
    add("--solver", help="a solver to use in place of the immediate choice")
    add("--backend", help="a GEMM back end to force")
    add("--device", help="gpu, cpu, an index or part of a name")
    add("--rounds", type=int, default=2, help="timings in one turn, to take the best of")
    add("--turns", type=int, help="times that each side gets the device (4 on a CPU, 1 on a GPU)")
    add("--repeats", type=int, help="back-to-back runs in one timing on a GPU (about 8 ms of them)")
    add("--jobs", type=int, help="processes that compile beforehand (on a GPU, one for each core)")
    add("--json", type=Path, metavar="FILE", help="also write every figure here")
    return parser.parse_args(words)


class Bench:
    def __init__(self, runtime: graphconv.Runtime, arguments: argparse.Namespace) -> None:
        self.runtime = runtime
        self.arguments = arguments
        self.is_gpu = bool(runtime.device.type & cl.device_type.GPU)
        self.rounds = arguments.rounds
        self.turns = arguments.turns or (1 if self.is_gpu else 4)
        self.queue = cl.CommandQueue(runtime.context, runtime.device)
        if self.is_gpu and not torch.cuda.is_available():
            sys.exit(f"PyTorch cannot use {runtime.device.name}; try --device cpu")
        self.peer_device = torch.device("cuda" if self.is_gpu else "cpu")
        if not self.is_gpu:
            torch.set_num_threads(runtime.device.max_compute_units)

    def layers(self, file: str, case: Case) -> list[Layer]:
        arguments = self.arguments
        layers = [
            layer
            for layer in read_layers(
                file, case, batch=arguments.batch, batch_scale=arguments.batch_scale
            )
            if layer.problem.direction in arguments.directions
            and re.search(arguments.filter, layer.name)
        ]
        if not arguments.activation:
            return layers
        fused = partial(dataclasses.replace, bias=True, activation=arguments.activation)
        forward = (layer for layer in layers if layer.problem.direction == "forward")
        return [dataclasses.replace(layer, problem=fused(layer.problem)) for layer in forward]

    def own_peer(self, case: Case) -> dict[str, str]:
        """If our own plans stand in for PyTorch, how their problems differ."""
        usual = "float16" if self.is_gpu else "float32"
        changes = {
            "dtype": self.arguments.against or (usual if case.dtype == "int8" else None),
            "activation": self.arguments.activation and "relu",
        }
        return {name: value for name, value in changes.items() if value}

    def wanted_plans(self, layers: list[Layer], case: Case) -> list[Job]:
        """The layers' plans, and then any that are their peers."""
        options = {"solver": self.arguments.solver, "allow": case.allow}
        wanted = [(layer.problem, options) for layer in layers]
        if changes := self.own_peer(case):
            wanted += [
                (dataclasses.replace(layer.problem, **changes), {"allow": case.allow})
                for layer in layers
            ]
        return wanted

    async def compile(self, wanted: list[Job]) -> dict[graphconv.Problem, Any]:
        """Each problem's plan, or the exception that refused it."""
        plans = (graphconv.plan(p, runtime=self.runtime, **options) for p, options in wanted)
        made = await asyncio.gather(*plans, return_exceptions=True)
        return {problem: plan for (problem, _), plan in zip(wanted, made, strict=True)}

    async def run(
        self,
        layers: list[Layer],
        plans: dict[graphconv.Problem, Any],
        case: Case,
        peaks: roofline.Roofline,
    ) -> list[report.Row]:
        problems, tf32 = [layer.problem for layer in layers], "tf32" in case.allow
        operands = Operands(problems, self.queue, self.peer_device)
        if changes := self.own_peer(case):
            twins = {p: dataclasses.replace(p, **changes) for p in problems}
            twin_operands = Operands(list(twins.values()), self.queue, self.peer_device)

        async def time_peer(problem: graphconv.Problem, turn: report.Row) -> float:
            if not changes:
                tensors, repeats = operands.for_peer(problem), turn.repeats
                return peer.time_ms(
                    problem, tensors, tf32=tf32, rounds=self.rounds, repeats=repeats
                )
            twin, timed = twins[problem], dataclasses.replace(turn)
            if isinstance(plans[twin], BaseException):
                raise plans[twin]
            await self.time_ours(timed, twin, plans[twin], twin_operands)
            return timed.ours_ms

        rows = []
        for layer in layers:
            problem, plan = layer.problem, plans[layer.problem]
            if isinstance(plan, graphconv.SolverError) and self.arguments.solver:
                print(f"{layer.name} {problem.direction}: skipped; {str(plan)[:100]}")
                continue
            about = (layer.name, problem.direction, layer.count, problem.command)
            row = report.Row(*about, flops=problem.flops, least_ms=peaks.least_ms(problem))
            try:
                if isinstance(plan, BaseException):
                    raise plan
                await self.measure(row, problem, plan, operands, tf32, time_peer)
            except Exception as error:  # the other layers are still worth their time
                row.failure = f"{type(error).__name__}: {error}"[:600]
            print(report.row_text(row), flush=True)
            rows.append(row)
        return rows

    async def measure(
        self,
        row: report.Row,
        problem: graphconv.Problem,
        plan: Any,
        operands: Operands,
        tf32: bool,
        time_peer: Callable[[graphconv.Problem, report.Row], Awaitable[float]],
    ) -> None:
        row.solver, row.workspace_bytes = plan.solver, plan.workspace_bytes
        tensors, checked, turns = operands.for_peer(problem), None, []
        bound = solver_named(plan.solver).error_bound
        limit = error_limit(problem.dtype, tf32=tf32, solver_bound=bound)
        # The sides take turns, so that a passing load does not fall on one alone.
        for _ in range(self.turns):
            turns.append(turn := dataclasses.replace(row))
            result = await self.time_ours(turn, problem, plan, operands)
            result = operands.to_peer(result, problem.layout[0])
            if checked is None or not torch.equal(result, checked):
                found, checked = peer.deviation(problem, tensors, result), result.clone()
                row.rms = found.rms
                if not found.within(limit):
                    row.failure = f"{found} against a limit of {limit:g}; {problem.command}"
            turn.peer_ms = await time_peer(problem, turn)
        for name in ("ours_ms", "peer_ms", "wall_ms", "device_ms", "repeats"):
            setattr(row, name, min(getattr(turn, name) for turn in turns))

    async def time_ours(
        self, row: report.Row, problem: graphconv.Problem, plan: Any, operands: Operands
    ) -> Any:
        """Returns the result of the last awaited call."""
        inputs = operands.for_us(problem)
        out = operands.poisoned_result(problem) if self.is_gpu else None
        if not self.is_gpu:
            await asyncio.sleep(SPIN_DOWN_S)
        walls = []
        for _ in range(1 + self.rounds):
            result = None  # so that its memory can serve again
            start = time.perf_counter()
            result = await plan(*inputs, out=out)
            walls.append(1e3 * (time.perf_counter() - start))
        row.wall_ms = min(walls[1:])
        row.device_ms = await plan.time(*inputs, repeats=3 if self.is_gpu else 1)
        if self.is_gpu:
            enough = min(max(round(GPU_TIMING_MS / row.device_ms), 3), 200)
            row.repeats = self.arguments.repeats or enough
            timed = partial(plan.time, *inputs, repeats=row.repeats)
            row.device_ms = min([await timed() for _ in range(self.rounds)])
        row.ours_ms = row.device_ms if self.is_gpu else row.wall_ms
        return result


def as_json(row: report.Row) -> dict[str, Any]:
    figures = dataclasses.asdict(row) | {"speed": row.speed, "roofline": row.roofline}
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in figures.items()
    }


async def main(words: list[str]) -> int:
    arguments = parse_arguments(words)
    cases = arguments.case or [Case(arguments.dtype, arguments.layout, tuple(arguments.allow))]
    async with graphconv.Runtime(arguments.device, backend=arguments.backend) as runtime:
        bench = Bench(runtime, arguments)
        device = runtime.device
        record: dict[str, Any] = {
            "version": 1,
            "device": f"{device.name.strip()} ({device.max_compute_units} compute units)",
            "peer": peer.describe(bench.peer_device),
            "cases": [],
        }
        print(f"graphconv on {record['device']}\n{record['peer']}", flush=True)
        jobs = [
            (file, case, bench.layers(file, case)) for file in arguments.files for case in cases
        ]
        if not (jobs := [job for job in jobs if job[2]]):
            sys.exit(f"no layer's name matches {arguments.filter!r}")
        start = time.perf_counter()
        wanted = [bench.wanted_plans(layers, case) for _, case, layers in jobs]
        processes = arguments.jobs or (min(os.cpu_count() or 1, 16) if bench.is_gpu else 1)
        everything = [job for case_jobs in wanted for job in case_jobs]
        precompile(everything, processes, device=arguments.device, backend=arguments.backend)
        plans = await asyncio.gather(*map(bench.compile, wanted))
        print(f"Planned and compiled in {time.perf_counter() - start:.1f} s")
        for (file, case, layers), case_plans in zip(jobs, plans, strict=True):
            batch = layers[0].problem.input_shape[0]
            peaks = roofline.measure(device, bench.peer_device, case.dtype, "tf32" in case.allow)
            own = " ".join(bench.own_peer(case).values()) or None
            title = f"{Path(file).stem}, batch {batch}, {case}" + f", against our {own}" * bool(own)
            print(f"\n{title}; peaks of {peaks}\n{report.HEADER}", flush=True)
            start = time.perf_counter()
            rows = await bench.run(layers, case_plans, case, peaks)
            case_plans.clear()
            summary = report.summarise(rows)
            print(report.summary_text(summary))
            print(f"Measured in {time.perf_counter() - start:.1f} s", flush=True)
            about = {"layers": Path(file).stem, "batch": batch, **dataclasses.asdict(case)}
            about |= {"against": own, "peaks": dataclasses.asdict(peaks)}
            record["cases"].append(about | summary | {"rows": [as_json(row) for row in rows]})
            if arguments.json:  # after each case, in case a later one never ends
                arguments.json.write_text(json.dumps(record, indent=1))
    return int(any(case["failed"] for case in record["cases"]))


if __name__ == "__main__":
    # Tuning records would turn the immediate choice into a tuned one.
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ.setdefault("GRAPHCONV_CACHE_DIR", empty_cache)
        sys.exit(asyncio.run(main(sys.argv[1:])))
