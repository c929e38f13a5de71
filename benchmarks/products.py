"""Times Graph.matmul beside PyTorch's on transformer and classifier shapes, and checks it.

"speed" is PyTorch's time over ours, of the kernels alone. A linear layer's weights are constants.
"""

import argparse
import asyncio
import json
import statistics
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import peer
import pyopencl as cl
import torch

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


async def measure(runtime: graphconv.Runtime, case: Case, dtype: str, device: Any) -> dict:
    rng, batch = np.random.default_rng(0), (case.matrices,) * bool(case.matrices)
    sides = (case.columns, case.terms) if case.transposed else (case.terms, case.columns)
    a = rng.standard_normal((*batch, case.rows, case.terms), np.float32).astype(dtype)
    b = rng.standard_normal((*batch, *sides), np.float32).astype(dtype)
    graph, inputs = graphconv.Graph(), [a, b] if batch else [a]
    left = graph.input("a", a.shape, dtype)
    right = graph.input("b", b.shape, dtype) if batch else graph.constant(b)
    if case.transposed:
        right = graph.transpose(right, (0, 2, 1) if batch else None)
    graph.output("y", left @ right)
    plan, operands = await graphconv.plan(graph), [await runtime.to_device(x) for x in inputs]
    got = await runtime.to_host((await plan(*operands))["y"])

    x, y = torch.tensor(a).to(device), torch.tensor(b).to(device)
    y = y.mT if case.transposed else y
    expected = (x.float() @ y.float()).cpu().numpy()
    ms = min([await plan.time(*operands, repeats=10 if x.is_cuda else 2) for _ in range(5)])
    peer_ms = peer.best_ms(lambda: x @ y, device, rounds=8, repeats=10)
    await asyncio.sleep(0 if x.is_cuda else 0.05)  # OpenMP's threads spin for a while
    error = float(np.abs(got - expected).max() / np.abs(expected).max())
    return {"ms": ms, "peer_ms": peer_ms, "speed": peer_ms / ms, "error": error}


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
        for batch in arguments.batches or [1, 32][: 1 + is_gpu]:
            for name, case in CASES.items():
                if arguments.match not in name or (batch > 1 and "batch" in name):
                    continue
                scaled = "matrices" if case.matrices else "rows"
                case = case._replace(**{scaled: batch * getattr(case, scaled)})
                row = await measure(runtime, case, dtype, torch.device(device))
                rows.append(row := {"name": name, "batch": batch, **row})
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
