"""Times Graph.matmul beside PyTorch's on transformer and classifier shapes, and checks it.

"speed" is PyTorch's time over ours, of the kernels alone. A linear layer's weights are constants.
"""

import argparse
import asyncio
import json
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

import peer
import pyopencl as cl
import torch
from precompile import precompile_graphs

import graphconv

ERROR_LIMITS = {"float32": 1e-5, "float16": 2e-3}


class Case(NamedTuple):
    matrices: int
    """0 for a linear layer."""
    rows: int
    terms: int
    columns: int
    transposed: bool = True
    """Whether the right matrix is stored by columns."""


CASES = {
    "classifier, batch 1": Case(0, 1, 2048, 1000),
    "classifier, batch 32": Case(0, 32, 2048, 1000),
    "ViT-B qkv": Case(0, 197, 768, 2304),
    "ViT-B expand": Case(0, 197, 768, 3072),
    "ViT-B reduce": Case(0, 197, 3072, 768),
    "ViT-B scores": Case(12, 197, 64, 197),
    "ViT-B values": Case(12, 197, 197, 64, False),
    "BERT scores": Case(12, 512, 64, 512),
    "BERT values": Case(12, 512, 512, 64, False),
    "Whisper-tiny expand": Case(0, 1500, 384, 1536),
    "ConvNeXt-T expand": Case(0, 3136, 96, 384),
    "ConvNeXt-T reduce": Case(0, 49, 3072, 768),
}


def shapes(case: Case) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of the two sides, as they are stored."""
    batch = (case.matrices,) * bool(case.matrices)
    sides = (case.columns, case.terms) if case.transposed else (case.terms, case.columns)
    return (*batch, case.rows, case.terms), (*batch, *sides)


def graph_of(case: Case, dtype: str, b: torch.Tensor) -> graphconv.Graph:
    graph = graphconv.Graph()
    left = graph.input("a", shapes(case)[0], dtype)
    right = graph.input("b", b.shape, dtype) if case.matrices else graph.constant(b.cpu().numpy())
    if case.transposed:
        right = graph.transpose(right, (0, 2, 1) if case.matrices else None)
    graph.output("y", left @ right)
    return graph


async def measure(
    runtime: graphconv.Runtime, case: Case, graph: graphconv.Graph, b: torch.Tensor
) -> dict:
    a, device = torch.randn(shapes(case)[0], dtype=b.dtype, device=b.device), b.device
    plan, inputs = await graphconv.plan(graph), [a, b] if case.matrices else [a]
    operands = [await runtime.to_device(x.cpu().numpy()) for x in inputs]
    got = torch.from_numpy(await runtime.to_host((await plan(*operands))["y"])).to(device)

    b = b.mT if case.transposed else b
    expected = a.float() @ b.float()
    error = ((got - expected).abs().max() / expected.abs().max()).item()
    await asyncio.sleep(0 if a.is_cuda else 0.05)  # OpenMP's threads spin for a while
    ms = min([await plan.time(*operands, repeats=10 if a.is_cuda else 2) for _ in range(5)])
    peer_ms = peer.best_ms(lambda: a @ b, device, rounds=8, repeats=10)
    solution = plan.operations[0].solution
    figures = {"ms": ms, "peer_ms": peer_ms, "speed": peer_ms / ms, "error": error}
    return figures | {"solution": f"{solution.solver} {solution.config}"}


async def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="gpu, cpu, an index or part of a name")
    parser.add_argument("--batches", nargs="+", type=int, help="by default 1, and on a GPU 32 too")
    parser.add_argument("--match", default="", help="only the cases with this in their names")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure here")
    arguments, rows = parser.parse_args(words), []
    async with graphconv.Runtime(arguments.device) as runtime:
        is_gpu = bool(runtime.device.type & cl.device_type.GPU)
        dtype, device = ("float16", "cuda") if is_gpu else ("float32", "cpu")
        torch.set_num_threads(1 if is_gpu else runtime.device.max_compute_units)
        jobs = []
        for batch in arguments.batches or [1, 32][: 1 + is_gpu]:
            for name, case in CASES.items():
                if arguments.match not in name or (batch > 1 and "batch" in name):
                    continue
                scaled = "matrices" if case.matrices else "rows"
                case = case._replace(**{scaled: batch * getattr(case, scaled)})
                b = torch.randn(shapes(case)[1], dtype=getattr(torch, dtype), device=device)
                jobs.append((name, batch, case, graph_of(case, dtype, b), b))
        await precompile_graphs([job[3] for job in jobs], runtime, device=arguments.device)
        for name, batch, *job in jobs:
            rows.append(row := {"name": name, "batch": batch, **await measure(runtime, *job)})
            row["wrong"] = not row["error"] <= ERROR_LIMITS[dtype]
            times = f"{row['ms']:8.4f} ms, PyTorch {row['peer_ms']:8.4f} ms"
            verdict = f"speed {row['speed']:.2f}{' WRONG' * row['wrong']}"
            print(f"{name:<21} x{batch:<3} {times}, {verdict}", flush=True)
    print(f"geometric mean {statistics.geometric_mean(row['speed'] for row in rows):.2f}")
    if arguments.json:
        arguments.json.write_text(json.dumps(rows, indent=1))
    return int(any(row["wrong"] for row in rows))


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
