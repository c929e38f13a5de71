"""Times a graph's operations other than products, beside PyTorch's on the same device.

    python benchmarks/operations.py --dtype float16 --json operations.json

They run on tensors past the caches, and are judged by their share of the measured copy
bandwidth, counting each input and the result once. A shared CPU's bandwidth changes from second to
second, so the copy is timed in turns with each operation, and the median turn is reported.
They also run, and are checked, at batch 1.
"""

import argparse
import json
import math
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import operation_cases
import peer
import pyopencl as cl
import pyopencl.array as cl_array
import roofline
import torch
from operation_cases import CASES, Case

import graphconv

ROUNDS = 3
CPU_TURNS = 7
_TOLERANCES = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}
"""Of the worst cell, as a share of the largest."""


class Bench:
    """Both sides read views of the same random numbers."""

    def __init__(self, queue: cl.CommandQueue, device: torch.device, dtype: str, size: int) -> None:
        self.queue, self.device, self.dtype = queue, device, dtype
        self.repeats = 5 if device.type == "cuda" else 1
        self.copy = roofline.Copy(device)
        self.turns = 1 if device.type == "cuda" else CPU_TURNS
        self.spin_down_s = 0 if device.type == "cuda" else 0.05
        """OpenMP's threads hold the cores for a while after PyTorch has returned."""
        self.theirs = [peer.random(size, dtype, device) for _ in range(2)]
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        hosts = (flat.view(torch.uint8).cpu().numpy() for flat in self.theirs)
        self.ours = [cl.Buffer(queue.context, flags, hostbuf=host) for host in hosts]

    def measure(self, case: Case, cells: int, *, checks: bool) -> dict[str, Any]:
        shapes = list(enumerate(case.sized(cells)))
        dtype = ml_dtypes.bfloat16 if self.dtype == "bfloat16" else self.dtype
        ours = [cl_array.Array(self.queue, s, dtype, data=self.ours[i > 0]) for i, s in shapes]
        theirs = [self.theirs[i > 0][: math.prod(s)].view(s) for i, s in shapes]
        plan = graphconv.sync.plan(case.graph(cells, self.dtype))
        result = plan(*ours)["y"]
        moved = result.nbytes + sum(array.nbytes for array in ours)
        if checks:
            wanted = case.theirs(torch, *(tensor.double() for tensor in theirs))
            found = torch.from_numpy(result.get().astype(np.float32)).to(self.device)
            error = ((found - wanted).abs().max() / wanted.abs().max()).item()
            if not error <= _TOLERANCES[self.dtype]:
                raise SystemExit(f"{case.name}: a cell is off by {error:.2g} of the largest")
        del result

        def best_ms() -> float:
            time.sleep(self.spin_down_s)
            return min(plan.time(*ours, repeats=self.repeats) for _ in range(ROUNDS))

        times = {"ms": best_ms()} if checks else self._beside_the_copy(best_ms, moved)
        peer_ms = peer.best_ms(
            lambda: case.theirs(torch, *theirs), self.device, ROUNDS, self.repeats
        )
        return {**times, "peer_ms": peer_ms, "bytes": moved, "launches": len(plan.graph)}

    def _beside_the_copy(self, best_ms: Callable[[], float], moved: int) -> dict[str, Any]:
        turns = [(self.copy.bandwidth(ROUNDS), best_ms()) for _ in range(self.turns)]
        shares = [1e3 * moved / ms / bandwidth for bandwidth, ms in turns]
        share = statistics.median_low(shares)
        bandwidth, ms = turns[shares.index(share)]
        return {"ms": ms, "bandwidth": bandwidth, "share": share, "shares": shares}


def _compile(cases: Sequence[Case], jobs: int, *settings: object) -> None:
    """Fills the caches on disk, as a driver may compile one program at a time in a process."""
    command = [sys.executable, operation_cases.__file__, *map(str, settings)]
    shares = ([case.name for case in cases[i::jobs]] for i in range(min(jobs, len(cases))))
    for worker in [subprocess.Popen([*command, *share]) for share in shares]:
        worker.wait()


def _arguments(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--dtype", nargs="+", choices=_TOLERANCES, default=["float32"])
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    parser.add_argument("--megabytes", type=float, help="of a large tensor: 256; 96 on a CPU")
    parser.add_argument("--jobs", type=int, default=1, help="processes that compile first")
    parser.add_argument("--json", type=Path)
    return parser.parse_args(words)


def main(words: Sequence[str] | None = None) -> None:
    options, rows = _arguments(words), []
    with graphconv.Runtime() as runtime:
        queue = graphconv.sync.to_device(np.zeros(1)).queue
        is_gpu = bool(runtime.device.type & cl.device_type.GPU)
        device = torch.device("cuda" if is_gpu else "cpu")
        cases = [case for case in CASES if re.search(options.only, case.name)]
        print(f"{runtime.device.name}; {peer.describe(device)}")
        for dtype in options.dtype:
            megabytes = options.megabytes or (256 if is_gpu else 96)
            cells = int(megabytes * 2**20) // getattr(torch, dtype).itemsize
            if options.jobs > 1:
                _compile(cases, options.jobs, dtype, cells)
            size = max(math.prod(shape) for case in cases for shape in case.sized(cells))
            bench = Bench(queue, device, dtype, size)
            print(
                f"\n{dtype:26}{'ms':>9}{'copy GB/s':>11}{'of copy':>9}{'x peer':>8}"
                f"{'us at 1':>9}{'x peer':>8}"
            )
            for case in cases:
                row = bench.measure(case, cells, checks=False)
                row["small"] = small = bench.measure(case, 0, checks=True)
                print(
                    f"{case.name:26}{row['ms']:9.3f}{row['bandwidth'] / 1e9:11,.1f}"
                    f"{row['share']:9.0%}{row['peer_ms'] / row['ms']:8.2f}"
                    f"{1e3 * small['ms']:9.1f}{small['peer_ms'] / small['ms']:8.2f}",
                    flush=True,
                )
                rows.append({"name": case.name, "dtype": dtype, **row})
                if options.json:
                    options.json.write_text(json.dumps({"rows": rows}))


if __name__ == "__main__":
    main()
