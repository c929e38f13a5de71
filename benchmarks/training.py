"""Times a training step, forward and backward, through `torch.compile(backend="graphconv")`.

Our parameters, inputs and gradients are on the host. The peer is eager PyTorch in the faster of its
two memory formats: on a GPU with everything on the device, and with TF32 off. "speed" is its time
over ours, each the best of a few steps. "first" is our first step, which traces and compiles.

Each case has a process. They take their first steps at once, and are then timed one at a time.
The exit status is 1 if a result or its gradients are three times as far from float64's as the
peer's.
"""

import argparse
import copy
import json
import math
import multiprocessing
import os
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import pyopencl as cl
import torch
from training_models import NETWORKS

import graphconv
from graphconv.torch.backend.entry import compile_graph

FORMATS = {"channels_last": torch.channels_last, "contiguous": torch.contiguous_format}
CACHES = ("GRAPHCONV_CACHE_DIR", "POCL_CACHE_DIR", "CUDA_CACHE_PATH")
SPIN_DOWN_S = 0.05
"""OpenMP's threads spin for a while after PyTorch's last call, on the cores that we need."""
PATIENCE_S = 1800
DRAWING = ("mobilenet_v2", "efficientnet_b0", "convnext_tiny")

Figures = dict[str, Any]


def parse_arguments(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--models", nargs="+", default=["resnet50"], choices=NETWORKS)
    add("--dtypes", nargs="+", default=["float32"], choices=["float32", "bfloat16"])
    add("--batch", type=int, help="by default 128 on a GPU, and 16 on a CPU")
    add("--format", default="channels_last", choices=FORMATS, help="of our model and inputs")
    add("--peer-formats", nargs="+", default=list(FORMATS), choices=FORMATS)
    add("--allow", nargs="+", default=[], choices=["winograd", "tf32", "atomics"])
    add("--rounds", type=int, default=3, help="turns for each side; 0 for the first step only")
    add("--no-check", dest="check", action="store_false", help="skip the step in float64")
    add("--cold", action="store_true", help="start with empty caches of compiled kernels")
    add("--nodes", type=int, default=0, metavar="N", help="print a profile, with the N longest")
    add("--json", type=Path, metavar="FILE", help="also write every figure here, as it comes")
    return parser.parse_args(words)


class Trainer:
    def __init__(self, model: Any, x: torch.Tensor, dtype: str) -> None:
        self.model, self.x, self.is_mixed = model, x, dtype == "bfloat16"
        self.parameters, self.forward_ms = list(model.parameters()), 0.0

    def step_ms(self) -> float:
        for parameter in self.parameters:
            parameter.grad = None
        start = time.perf_counter()
        with torch.autocast(self.x.device.type, torch.bfloat16, self.is_mixed):
            self.y = self.model(self.x)
        self.forward_ms = 1e3 * (time.perf_counter() - start)
        self.y.float().square().mean().backward()
        if self.x.is_cuda:
            torch.cuda.synchronize()
        return 1e3 * (time.perf_counter() - start)

    def outcome(self) -> list[torch.Tensor]:
        """A step's result and gradients."""
        torch.manual_seed(1)
        self.step_ms()
        gradients = torch.cat([parameter.grad.flatten() for parameter in self.parameters])
        return [tensor.detach().cpu().double() for tensor in (self.y, gradients)]


def print_profile(trainer: Trainer, count: int) -> None:
    with graphconv.profile() as profile:
        trainer.step_ms()
    times, counts = Counter[str](), Counter[str]()
    for node in profile.nodes:
        times[node.kind] += node.duration_ms
        counts[node.kind] += 1
    print(f"  {len(profile.nodes)} nodes take {profile.kernel_ms:.1f} ms")
    for kind, total in times.most_common(count):
        print(f"  {total:9.2f} ms {counts[kind]:4} x {kind}")
    for layer in profile.layers[:count]:
        print(f"  {layer.time_ms:9.2f} ms {layer.name}")


def errors(ours: Trainer, peer: Trainer, judge: Trainer) -> Figures:
    """Ours and the peer's, for the result and for the gradients, relative to the judge's."""
    wanted = judge.outcome()
    return {
        f"{side}_errors": [
            float((a - b).norm() / b.norm()) for a, b in zip(each.outcome(), wanted, strict=True)
        ]
        for side, each in (("our", ours), ("peer", peer))
    }


def measure(name: str, dtype: str, arguments: argparse.Namespace, ready: Any, turn: Any) -> Figures:
    try:
        device = graphconv.Runtime().device
        where = "cuda" if device.type & cl.device_type.GPU else "cpu"
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = "tf32" in arguments.allow
        torch.manual_seed(0)
        build, shape = NETWORKS[name]
        batch = arguments.batch or (16 if where == "cpu" else 128)
        model, x = build(), torch.randn(batch, *shape)

        def placed(form: str, where: str, kind: str = dtype) -> Trainer:
            options: Any = {"device": where, "memory_format": FORMATS[form]}
            options["dtype"] = torch.float64 if kind == "float64" else torch.float32
            return Trainer(copy.deepcopy(model).to(**options), x.to(**options), kind)

        ours, options = placed(arguments.format, "cpu"), {"allow": arguments.allow}
        ours.model = torch.compile(
            ours.model, fullgraph=True, backend=compile_graph, options=options
        )
        figures = {"model": name, "dtype": dtype, "batch": batch, "device": device.name}
        figures["first_s"] = ours.step_ms() / 1e3
        print(f"{name} {dtype}: first step {figures['first_s']:.1f} s", flush=True)
    finally:
        ready.wait(PATIENCE_S)
    if not arguments.rounds:
        return figures
    with turn:
        sides = {"ours": ours} | {form: placed(form, where) for form in arguments.peer_formats}
        best = dict.fromkeys(sides, math.inf)
        for _ in range(arguments.rounds):
            for side, trainer in sides.items():
                time.sleep(SPIN_DOWN_S)
                # The first may find that idle memory went back during the others' turns, and
                # on many cores the first few wait for OpenMP's threads.
                steps = [trainer.step_ms() for _ in range(2 if where == "cpu" else 8)]
                best[side] = min(best[side], *steps)
        fastest = min(arguments.peer_formats, key=best.__getitem__)
        figures |= {"ms": best["ours"], "forward_ms": ours.forward_ms, "peer_ms": best[fastest]}
        figures |= {"peer_format": fastest, "speed": best[fastest] / best["ours"]}
        print(
            "{model} {dtype}, batch {batch}: speed {speed:.2f}; ours {ms:.1f} ms, of which forward "
            "{forward_ms:.1f}; peer {peer_ms:.1f} ms, {peer_format}".format(**figures),
            flush=True,
        )
        if arguments.nodes:
            print_profile(ours, arguments.nodes)
        # A GPU's generator would draw other masks.
        if arguments.check and (where == "cpu" or name not in DRAWING):
            figures |= errors(ours, sides[fastest], placed("contiguous", where, "float64"))
            print("  errors {our_errors}, the peer's {peer_errors}".format(**figures))
        sys.stdout.flush()
        del sides
        torch.cuda.empty_cache()  # the next case needs the room
    return figures


def main(words: list[str]) -> int:
    arguments, results = parse_arguments(words), []
    cases = [(name, dtype) for name in arguments.models for dtype in arguments.dtypes]
    spawning = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as caches,
        spawning.Manager() as manager,
        ProcessPoolExecutor(len(cases), spawning) as processes,
    ):
        os.environ.update({name: f"{caches}/{name}" for name in CACHES if arguments.cold})
        shared = arguments, manager.Barrier(len(cases)), manager.Lock()
        for done in as_completed([processes.submit(measure, *case, *shared) for case in cases]):
            results.append(done.result())
            if arguments.json:
                arguments.json.write_text(json.dumps(results, indent=1))
    pairs = (zip(r.get("our_errors", ()), r.get("peer_errors", ()), strict=True) for r in results)
    return int(not all(ours <= 3 * theirs for each in pairs for ours, theirs in each))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
