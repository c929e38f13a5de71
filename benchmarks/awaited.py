"""Times a network's convolutions as a caller makes them: one call of `graphconv.forward` or a
sibling for each, on device arrays, each returning a new result.

awaited   each call is awaited before the next, and PyTorch synchronises after each of its own.
stream    the same calls inside one `graphconv.stream()`.
kernels   the sum of `plan.time`, which leaves out the host.

The sides take turns. The median round and the best one are both given, since other users of a
host's cores slow the calls and not the kernels. The exit status is 1 if a result is wrong.
"""

import argparse
import asyncio
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import peer
import pyopencl as cl
import torch
from cases import Case, read_layers
from operands import Operands
from precompile import precompile

import graphconv
from graphconv.problem.accuracy import error_limit

Call = Callable[[], Awaitable[Any]]


def parse_arguments(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("file", nargs="?", default="resnet50", help="a layer file, or a name in layers/")
    add("--batch", type=int, help="replaces each layer's batch size")
    add("--case", type=Case.parse, default="float16,NHWC", metavar="DTYPE,LAYOUT[,ALLOW]")
    add("--device", help="gpu, cpu, an index or part of a name")
    add("--rounds", type=int, default=9)
    return parser.parse_args(words)


def call_for(problem: graphconv.Problem, operands: Operands, case: Case) -> Call:
    names = ("stride", "padding", "dilation", "groups", "transposed", "output_padding")
    usual = graphconv.Problem("forward", (1, 1, *[1] * problem.rank), (1, 1, *[1] * problem.rank))
    options = {n: getattr(problem, n) for n in names if getattr(problem, n) != getattr(usual, n)}
    options |= {"layout": case.layout} | ({"allow": case.allow} if case.allow else {})
    shape = [] if problem.direction == "forward" else [problem.result[1]]
    function = getattr(graphconv, problem.direction)
    return partial(function, *operands.for_us(problem), *shape, **options)


async def awaited_ms(calls: list[Call]) -> float:
    start = time.perf_counter()
    for call in calls:
        await call()
    return 1e3 * (time.perf_counter() - start)


async def stream_ms(calls: list[Call]) -> float:
    start = time.perf_counter()
    async with graphconv.stream():
        for call in calls:
            await call()
    return 1e3 * (time.perf_counter() - start)


def peer_ms(calls: list[Callable[[], object]], device: torch.device) -> float:
    synchronize = torch.cuda.synchronize if device.type == "cuda" else int
    start = time.perf_counter()
    for call in calls:
        call()
        synchronize()
    return 1e3 * (time.perf_counter() - start)


async def count_wrong(calls: dict[graphconv.Problem, Call], operands: Operands, tf32: bool) -> int:
    async with graphconv.stream():
        streamed = [await call() for call in calls.values()]
    wrong = 0
    for (problem, call), early in zip(calls.items(), streamed, strict=True):
        result = operands.to_peer(await call(), problem.layout[0]).clone()
        found = peer.deviation(problem, operands.for_peer(problem), result)
        is_same = torch.equal(result, operands.to_peer(early, problem.layout[0]))
        if not (is_same and found.within(error_limit(problem.dtype, tf32=tf32))):
            print(
                f"WRONG: {found}{'' if is_same else ', and not so in a stream'}; {problem.command}"
            )
            wrong += 1
    return wrong


async def main(words: list[str]) -> int:
    arguments = parse_arguments(words)
    case, tf32 = arguments.case, "tf32" in arguments.case.allow
    layers = [
        layer for layer in read_layers(arguments.file, case, batch=arguments.batch) if layer.count
    ]
    problems = [layer.problem for layer in layers for _ in range(layer.count)]
    distinct = list(dict.fromkeys(problems))
    async with graphconv.Runtime(arguments.device) as runtime:
        is_gpu = bool(runtime.device.type & cl.device_type.GPU)
        device = torch.device("cuda" if is_gpu else "cpu")
        print(f"graphconv on {runtime.device.name.strip()}\n{peer.describe(device)}", flush=True)
        jobs = [(problem, {"allow": case.allow}) for problem in distinct]
        precompile(jobs, min(os.cpu_count() or 1, 16) if is_gpu else 1, device=arguments.device)
        plans = await asyncio.gather(*(graphconv.plan(p, allow=case.allow) for p in distinct))
        operands = Operands(distinct, cl.CommandQueue(runtime.context), device)
        calls = {problem: call_for(problem, operands, case) for problem in distinct}
        wrong = await count_wrong(calls, operands, tf32)

        kernel_ms = {
            problem: await plan.time(*operands.for_us(problem), repeats=30 if is_gpu else 2)
            for problem, plan in zip(distinct, plans, strict=True)
        }
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32
        ours = [calls[problem] for problem in problems]
        theirs = [partial(peer.convolve, p, operands.for_peer(p)) for p in problems]
        rounds = [
            (peer_ms(theirs, device), await awaited_ms(ours), await stream_ms(ours))
            for _ in range(2 + arguments.rounds)
        ]
    kernels = sum(kernel_ms[problem] for problem in problems)
    print(f"{len(problems)} calls, batch {problems[0].input_shape[0]}, {case}")
    print(f"  kernels: {kernels:.2f} ms")
    for name, pick in {"median": statistics.median, "best": min}.items():
        synchronised, awaited, stream = map(pick, zip(*rounds[2:], strict=True))
        speed = synchronised / awaited
        print(f"  {name} round")
        print(f"    awaited: {awaited:.2f} ms, PyTorch {synchronised:.2f} ms, speed {speed:.2f}")
        print(f"    stream:  {stream:.2f} ms, {stream / kernels:.2f} times the kernels")
    return int(wrong > 0)


if __name__ == "__main__":
    # Tuning records would turn the immediate choice into a tuned one.
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ.setdefault("GRAPHCONV_CACHE_DIR", empty_cache)
        sys.exit(asyncio.run(main(sys.argv[1:])))
