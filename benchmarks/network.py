"""Times whole graphs, in float32 on a CPU and in float16 on a GPU.

resnet18  beside eager PyTorch in the faster of its two memory formats, batch norm folded on both
          sides. "wall" is one call until its logits are complete. "device" is the kernels back to
          back: ours on one queue, PyTorch's as a CUDA graph. "speed" is PyTorch's time over ours.
queues    four queues against one, on Inception blocks.
planning  writing and planning a graph of 2,000 nodes, once its programs are compiled.

Inputs and results stay on the device, and each time is the best of a few. The exit status is 1 if
a result is wrong.
"""

import argparse
import asyncio
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import network_models as models
import numpy as np
import peer
import pyopencl as cl
import torch

import graphconv

PARTS = ["resnet18", "queues", "planning"]
FORMATS = {"channels_last": torch.channels_last, "contiguous": torch.contiguous_format}
ERROR_LIMITS = {"float32": 1e-4, "float16": 1e-2}
"""Of any logit, over the largest. The judge is PyTorch on the CPU in float32."""
SPIN_DOWN_S = 0.03
"""OpenMP's threads spin for a while after PyTorch's last call, on the cores that we need."""
PLANNED_NODES = 2000

Figures = dict[str, Any]


def parse_arguments(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--parts", nargs="+", default=PARTS, choices=PARTS)
    add("--batches", nargs="+", type=int, default=[1, 32])
    add("--pretrained", action="store_true", help="download real weights, in place of random ones")
    add("--allow", nargs="+", default=[], choices=["winograd", "tf32", "atomics"])
    add("--device", help="gpu, cpu, an index or part of a name")
    add("--rounds", type=int, default=3, help="turns that each side gets")
    add("--nodes", action="store_true", help="also print the time of each of ResNet-18's nodes")
    add("--json", type=Path, metavar="FILE", help="also write every figure here")
    return parser.parse_args(words)


async def wall_ms(plan: graphconv.Plan, operand: Any, calls: int) -> float:
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        await plan(operand)
        times.append(time.perf_counter() - start)
    return 1e3 * min(times)


def peer_wall_ms(model: models.EagerResNet18, images: torch.Tensor, calls: int) -> float:
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        model(images)
        if images.is_cuda:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1e3 * min(times)


class Bench:
    def __init__(self, runtime: graphconv.Runtime, arguments: argparse.Namespace) -> None:
        self.runtime, self.arguments = runtime, arguments
        self.is_gpu = bool(runtime.device.type & cl.device_type.GPU)
        self.dtype = "float16" if self.is_gpu else "float32"
        self.peer_device = torch.device("cuda" if self.is_gpu else "cpu")
        if self.is_gpu and not torch.cuda.is_available():
            sys.exit(f"PyTorch cannot use {runtime.device.name}; try --device cpu")
        if not self.is_gpu:
            torch.set_num_threads(runtime.device.max_compute_units)
        torch.backends.cudnn.benchmark = True

    def random(self, *shape: int) -> np.ndarray:
        return np.random.default_rng(2).standard_normal(shape, np.float32).astype(self.dtype)

    async def resnet18(self) -> list[Figures]:
        arguments = self.arguments
        layers = {
            name: (w.astype(self.dtype), bias.astype(self.dtype))
            for name, (w, bias) in models.resnet18_layers(arguments.pretrained).items()
        }
        graphs = (models.resnet18(layers, n, self.dtype) for n in arguments.batches)
        plans = await asyncio.gather(*(graphconv.plan(g, allow=arguments.allow) for g in graphs))
        like = torch.empty(0, dtype=getattr(torch, self.dtype), device=self.peer_device)
        peers = {name: models.EagerResNet18(layers, like, form) for name, form in FORMATS.items()}
        judge = models.EagerResNet18(layers, torch.empty(0), torch.contiguous_format)
        rows = []
        for batch, plan in zip(arguments.batches, plans, strict=True):
            images = self.random(batch, 3, 224, 224)
            ours = await self.runtime.to_device(images)
            row = await self.race(plan, ours, peers, torch.tensor(images).to(like))
            with graphconv.profile() as profile:
                logits = (await plan(ours))["logits"]
            got = (await self.runtime.to_host(logits)).reshape(batch, -1)
            expected = judge(torch.tensor(images).float()).numpy()
            error = float(np.abs(got - expected).max() / np.abs(expected).max())
            row |= {"batch": batch, "error": error, "wrong": not error <= ERROR_LIMITS[self.dtype]}
            row |= {"nodes": len(profile.nodes), "workspace_bytes": plan.workspace_bytes}
            rows.append(row)
            print(
                f"  batch {batch}: error {error:.1e}{' WRONG' * row['wrong']}, {row['nodes']} nodes"
            )
            for clock in ("wall", "device"):
                mine, theirs = row[f"{clock}_ms"], row[f"peer_{clock}_ms"]
                speed = row[f"{clock}_speed"] = theirs / mine
                print(f"    {clock:<6} {mine:9.3f} ms, PyTorch {theirs:9.3f} ms, speed {speed:.2f}")
            print(f"    awaited over kernels: {row['wall_ms'] / row['device_ms']:.2f}")
            if arguments.nodes:
                print("\n".join(f"{n.duration_ms:13.3f} ms  {n.name}" for n in profile.nodes))
        return rows

    async def race(
        self, plan: graphconv.Plan, ours: Any, peers: dict[str, Any], images: torch.Tensor
    ) -> Figures:
        """The sides take turns, so that a passing load does not fall on one alone."""
        calls = 10 if self.is_gpu else max(5 // len(images), 1)
        theirs = {name: images.contiguous(memory_format=form) for name, form in FORMATS.items()}
        walls: dict[str, list[float]] = {name: [] for name in ("ours", *peers)}
        for _ in range(1 + self.arguments.rounds):  # the first warms up
            for name, model in peers.items():
                walls[name].append(peer_wall_ms(model, theirs[name], calls))
            await asyncio.sleep(0 if self.is_gpu else SPIN_DOWN_S)
            walls["ours"].append(await wall_ms(plan, ours, calls))
        best = {name: min(times[1:]) for name, times in walls.items()}
        form = min(peers, key=best.__getitem__)
        row = {"wall_ms": best["ours"], "peer_wall_ms": best[form], "peer_format": form}
        timings, repeats = (2, calls) if self.is_gpu else (calls * self.arguments.rounds, 1)
        times = [await plan.time(ours, repeats=repeats) for _ in range(timings)]
        row["device_ms"] = min(times)
        row["peer_device_ms"] = best[form]
        if self.is_gpu:
            row["peer_device_ms"] = min(
                peer.graph_replay_ms(lambda name=name: peers[name](theirs[name]), 2, 5)
                for name in peers
            )
        return row

    async def queues(self) -> list[Figures]:
        rows = []
        one, four = (graphconv.Runtime(self.runtime.context, queues=count) for count in (1, 4))
        async with one, four:
            for batch in self.arguments.batches:
                shape = (batch, 256, 28, 28)
                graph = models.branching(4 if self.is_gpu else 1, shape, self.dtype)
                x = await self.runtime.to_device(self.random(*shape))
                row: Figures = {"batch": batch}
                results = []
                for label, runtime in (("one", one), ("four", four)):
                    plan = await graphconv.plan(graph, runtime=runtime)
                    results.append(await runtime.to_host((await plan(x))["y"]))
                    calls = self.arguments.rounds * (10 if self.is_gpu else 2)
                    row[f"{label}_ms"] = await wall_ms(plan, x, calls)
                row["wrong"] = not np.array_equal(*results)
                row["gain"] = row["one_ms"] / row["four_ms"]
                rows.append(row)
                print(
                    f"  batch {batch}: one queue {row['one_ms']:.3f} ms, four {row['four_ms']:.3f} "
                    f"ms, gain {row['gain']:.2f}{', results differ: WRONG' * row['wrong']}"
                )
        return rows

    async def planning(self) -> list[Figures]:
        shape = (1, 64, 8, 8)
        few, more = [await graphconv.plan(models.branching(n, shape, self.dtype)) for n in (2, 3)]
        blocks = -(-PLANNED_NODES // (len(more.graph) - len(few.graph)))
        start = time.perf_counter()
        graph = models.branching(blocks, shape, self.dtype)
        written = time.perf_counter()
        plan = await graphconv.plan(graph)
        row = {"plan_s": time.perf_counter() - written, "write_s": written - start}
        row["nodes"] = len(plan.graph)
        print(
            f"  {row['nodes']} nodes: {row['plan_s']:.2f} s, after {row['write_s']:.2f} s to write"
        )
        return [row]


async def main(words: list[str]) -> int:
    arguments = parse_arguments(words)
    async with graphconv.Runtime(arguments.device) as runtime:
        bench = Bench(runtime, arguments)
        record: Figures = {"version": 1, "device": runtime.device.name.strip()}
        record |= {"peer": peer.describe(bench.peer_device), "dtype": bench.dtype}
        print(f"graphconv on {record['device']}, {bench.dtype}\n{record['peer']}")
        for part in arguments.parts:
            print(part, flush=True)
            start = time.perf_counter()
            record[part] = await getattr(bench, part)()
            print(f"  (took {time.perf_counter() - start:.1f} s)", flush=True)
            if arguments.json:  # after each part, in case a later one never ends
                arguments.json.write_text(json.dumps(record, indent=1))
    return int(any(row.get("wrong") for part in arguments.parts for row in record[part]))


if __name__ == "__main__":
    # Tuning records would turn the immediate choice into a tuned one.
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ.setdefault("GRAPHCONV_CACHE_DIR", empty_cache)
        sys.exit(asyncio.run(main(sys.argv[1:])))
