"""Times one awaited call of ONNX models, beside a peer.

On a CPU   float32 and host arrays, beside ONNX Runtime on the same cores.
On a GPU   float16 inside, from and to float32 device arrays, beside torch.compile with freezing and
           CUDA graphs.

The models are exported from transformers with random weights; the text detector is PP-OCR's. All
are compiled first, in parallel processes. Then the sides take turns, and a side's time is the best
of its turns' medians. "speed" is the peer's time over ours. "error" is against ONNX Runtime in
float32, over the largest value. The exit status is 1 if a result is wrong.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections import Counter
from importlib import metadata
from pathlib import Path
from typing import Any

import model_runners as runners
from model_runners import Case, Ours, Peer

CLASSIFIERS = ["resnet50", "mobilenet_v2", "efficientnet_b0", "convnext_t"]
ERROR_LIMITS = {"float32": 1e-4, "float16": 1e-2}
SPIN_DOWN_S = 0.1
"""ONNX Runtime's threads spin for a while after a call, on the cores that we need."""


def parse_arguments(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--models", nargs="+", choices=[*CLASSIFIERS, "text_detector"])
    add("--batches", nargs="+", type=int, help="by default 1 and 16 on a CPU, 1 and 32 on a GPU")
    add("--allow", nargs="+", default=[], choices=["winograd", "tf32", "atomics"])
    add("--device", help="gpu, cpu, an index or part of a name")
    add("--rounds", type=int, default=3, help="turns that each side gets")
    add("--no-peer", action="store_true", help="time graphconv alone")
    add("--patience", type=float, metavar="S", help="drop the peers that are not ready by then")
    add("--folder", type=Path, help="keep the exported models here, and use those that are")
    add("--nodes", type=int, default=0, metavar="N", help="print the N slowest nodes of each")
    add("--json", type=Path, metavar="FILE", help="also write every figure and node here")
    return parser.parse_args(words)


def prepared(
    pools: list[Any], cases: list[Case], sides: list[type], deadline: float | None
) -> dict[tuple[type, Case], Any]:
    """The worker of each side that is ready. Given two workers or more, none has both sides."""
    shares = [pools[index :: len(sides)] or pools for index in range(len(sides))]
    workers = {
        (side, case): share[index % len(share)]
        for side, share in zip(sides, shares, strict=True)
        for index, case in enumerate(cases)
    }
    jobs = {key: pool.apply_async(runners.prepare, key) for key, pool in workers.items()}
    dropped = []
    for (side, case), job in jobs.items():
        if side is Ours:
            job.get()
            continue
        try:
            job.get(deadline and max(deadline - time.monotonic(), 0))
        except Exception as error:
            print(f"no peer for {case.model} at {case.batch}: {error!r:.2000}", flush=True)
            dropped.append(workers[side, case])
    for pool in dropped:
        pool.terminate()
    return {key: pool for key, pool in workers.items() if pool not in dropped}


def race(case: Case, workers: dict[tuple[type, Case], Any], rounds: int) -> dict[str, Any]:
    times: dict[type, list[float]] = {side: [] for side in (Peer, Ours) if (side, case) in workers}
    for _ in range(rounds):
        for side, found in times.items():
            time.sleep(0 if case.is_gpu else SPIN_DOWN_S)
            seconds = 0.05 if case.is_gpu else 0.2
            found.append(workers[side, case].apply(runners.median_ms, (side, case, seconds)))
    row = {"model": case.model, "batch": case.batch, "ms": min(times[Ours])}
    if Peer in times:
        row |= {"peer_ms": min(times[Peer]), "speed": min(times[Peer]) / min(times[Ours])}
    return row | workers[Ours, case].apply(runners.details, (case,))


def show(row: dict[str, Any], slowest: int) -> None:
    peer = f", peer {row['peer_ms']:8.3f} ms, speed {row['speed']:.2f}" if "speed" in row else ""
    print(
        f"{row['model']:<16}{row['batch']:>3} {row['ms']:8.3f} ms{peer}; {len(row['nodes'])} "
        f"kernels, {row['kernels_ms']:.3f} ms; error {row['error']:.1e}{' WRONG' * row['wrong']}",
        flush=True,
    )
    if slowest:
        kinds: Counter[str] = Counter()
        for _, kind, duration_ms, _ in row["nodes"]:
            kinds[kind] += duration_ms
        print("    " + ", ".join(f"{kind} {ms:.3f}" for kind, ms in kinds.most_common()))
    for name, _, duration_ms, problem in sorted(row["nodes"], key=lambda n: -n[2])[:slowest]:
        print(f"    {duration_ms:8.3f} ms  {name[-50:]}  {problem}")


def main(words: list[str], stack: contextlib.ExitStack) -> int:
    arguments, start = parse_arguments(words), time.monotonic()
    temporary = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    # Tuning records would turn the immediate choice into a tuned one.
    os.environ.setdefault("GRAPHCONV_CACHE_DIR", str(temporary))
    (folder := arguments.folder or temporary).mkdir(parents=True, exist_ok=True)
    processes = multiprocessing.get_context("spawn")
    pools = [stack.enter_context(processes.Pool(1))]
    name, is_gpu, cores = pools[0].apply(runners.describe, (arguments.device,))
    cases = [
        Case(model, batch, folder, arguments.device, tuple(arguments.allow), is_gpu, cores)
        for model in arguments.models or CLASSIFIERS + ["text_detector"] * (not is_gpu)
        for batch in arguments.batches or [1, 32 if is_gpu else 16]
    ]
    sides: list[type] = [Ours] if arguments.no_peer else [Ours, Peer]
    count = min(len(cases) * len(sides), max(os.cpu_count() or 1, len(sides)))
    pools += [stack.enter_context(processes.Pool(1)) for _ in range(count - 1)]
    peer, dtype = ("torch", "float16") if is_gpu else ("onnxruntime", "float32")
    record: dict[str, Any] = {"version": 1, "device": name, "dtype": dtype, "models": []}
    record["peer"] = None if arguments.no_peer else f"{peer} {metadata.version(peer)}"
    print(f"graphconv on {name}, {dtype}; peer: {record['peer']}", flush=True)
    workers = prepared(pools, cases, sides, arguments.patience and start + arguments.patience)
    print(f"compiled in {time.monotonic() - start:.0f} s", flush=True)
    for case in cases:
        record["models"].append(row := race(case, workers, arguments.rounds))
        row["wrong"] = not row["error"] <= ERROR_LIMITS[dtype]
        show(row, arguments.nodes)
        if arguments.json:  # after each, in case a later one never ends
            arguments.json.write_text(json.dumps(record))
    if speeds := [row["speed"] for row in record["models"] if "speed" in row]:
        mean = statistics.geometric_mean(speeds)
        print(f"speed over {len(speeds)}: geometric mean {mean:.2f}, lowest {min(speeds):.2f}")
    return int(any(row["wrong"] for row in record["models"]))


if __name__ == "__main__":
    with contextlib.ExitStack() as resources:
        sys.exit(main(sys.argv[1:], resources))
