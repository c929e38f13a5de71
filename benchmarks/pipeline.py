"""Measures the runtime around the kernels: overlap, event-loop stalls, warm and cold calls."""

import argparse
import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import numpy as np
import pyopencl as cl

import graphconv
from graphconv.api.timing import time_plan
from graphconv.problem.accuracy import deviation, error_limit
from graphconv.problem.reference import reference

SECTIONS = ("stream", "ticker", "warm", "cold")
CONCURRENCY = 8
GPU_STREAMS = ((128, 56, 64, "float16"), (32, 28, 512, "float32"))
"""One that the copies bound, and one whose kernel takes about as long as they do."""
CPU_STREAMS = ((16, 56, 64, "float32"),)

FIRST_CALL = """
import time
started = time.perf_counter()
import numpy as np, graphconv
imported = time.perf_counter()
with graphconv.Runtime():
    opened = time.perf_counter()
    x, w = np.ones((1, 56, 56, 64), "f4"), np.ones((64, 3, 3, 64), "f4")
    y = graphconv.sync.forward(x, w, padding=1, layout="NHWC")
    done = time.perf_counter()
assert y[0, 1, 1, 0] == 576
print(f"import {imported - started:.2f} s, open {opened - imported:.2f} s, "
      f"first call {done - opened:.2f} s")
"""


def layer(batch: int, size: int, channels: int, dtype: str) -> tuple[graphconv.Problem, Any, Any]:
    """A 3x3 channels-last convolution, with random operands."""
    shapes = (batch, size, size, channels), (channels, 3, 3, channels)
    random = np.random.default_rng(0)
    x, w = (random.standard_normal(shape, np.float32).astype(dtype) for shape in shapes)
    return graphconv.Problem("forward", *shapes, dtype, padding=1, layout="NHWC"), x, w


def check(x: Any, w: Any, y: Any) -> None:
    """Compare the last image with the float64 reference."""
    problem = graphconv.Problem("forward", x[-1:].shape, w.shape, x.dtype, padding=1, layout="NHWC")
    if not deviation(y[-1:], reference(problem, x[-1:], w)).within(error_limit(x.dtype)):
        sys.exit("a timed result is wrong")


async def streamed_ms(call: Callable[[], Awaitable[object]], count: int, tasks: int) -> float:
    """Wall time for each of `count` calls, with `tasks` of them under way. The best of three."""

    async def worker() -> None:
        for _ in range(count // tasks):
            await call()

    times = []
    for _ in range(4):
        started = time.perf_counter()
        await asyncio.gather(*(worker() for _ in range(tasks)))
        times.append(1e3 * (time.perf_counter() - started) / (count // tasks * tasks))
    return min(times[1:])


def overlap(profile: graphconv.Profile) -> float:
    """The device's time in kernels and copies, over the time in which it did any."""
    spans = [span for run in profile._runs() for span in (*run.nodes, *run.copies)]
    busy_ms = end_ms = 0.0
    for span in sorted(spans, key=lambda span: span.start_ms):
        busy_ms += max(span.end_ms - max(span.start_ms, end_ms), 0)
        end_ms = max(end_ms, span.end_ms)
    return sum(span.duration_ms for span in spans) / busy_ms


async def stream(
    runtime: graphconv.Runtime, sizes: tuple[int, int, int, str], count: int, trace: str | None
) -> None:
    problem, x, w = layer(*sizes)
    plan = await graphconv.plan(problem)
    x_there, w_there = await runtime.to_device(x), await runtime.to_device(w)
    y_there = await plan(x_there, w_there)
    timed = partial(streamed_ms, count=count, tasks=CONCURRENCY)
    alone = {
        "upload": await timed(lambda: asyncio.gather(*map(runtime.to_device, (x, w)))),
        "compute": await time_plan(plan, x_there, w_there, repeats=count),
        "download": await timed(lambda: runtime.to_host(y_there)),
    }
    together = await timed(lambda: plan(x, w))
    one_by_one = await streamed_ms(lambda: plan(x, w), count, tasks=1)
    with graphconv.profile() as profile:  # results are dropped, as a stream's are
        await streamed_ms(lambda: plan(x, w), 2 * CONCURRENCY, CONCURRENCY)
    for y in await asyncio.gather(*(plan(x, w) for _ in range(CONCURRENCY))):
        check(x, w, y)
    print(f"stream: {x.shape} {x.dtype}, {x.nbytes / 1e6:.0f} MB in and out, {CONCURRENCY} tasks")
    moved = {"upload": x.nbytes + w.nbytes, "download": y_there.nbytes}
    for name, ms in alone.items():
        rate = f" ({moved[name] / ms / 1e6:.1f} GB/s)" if name in moved else ""
        print(f"  {name} alone: {ms:.2f} ms{rate}")
    print(f"  one call at a time: {one_by_one:.2f} ms")
    print(f"  together: {together:.2f} ms, {together / max(alone.values()):.2f} times the longest")
    print(f"  commands under way on the busy device: {overlap(profile):.2f} on average")
    if trace:
        profile.dump(trace)


async def longest_gap(name: str, work: Awaitable[Any]) -> Any:
    """Await `work` beside a 1 ms ticker, and print the ticker's longest gap."""
    task, longest = asyncio.ensure_future(work), 0.0
    started = last = time.perf_counter()
    while not task.done():
        await asyncio.sleep(0.001)
        now = time.perf_counter()
        longest, last = max(longest, now - last), now
    print(f"  {name} ({1e3 * (last - started):.0f} ms): longest gap {1e3 * longest:.1f} ms")
    return task.result()


async def ticker(runtime: graphconv.Runtime, is_gpu: bool) -> None:
    problem, x, w = layer(64, 56, 512, "float32") if is_gpu else layer(16, 56, 256, "float32")
    large = np.ones(256 << 20, np.uint8)
    print("ticker:")
    plan = await longest_gap("compile", graphconv.plan(problem))
    await longest_gap("first launch", plan(x, w))
    there = await longest_gap("upload", runtime.to_device(large))
    await longest_gap("download", runtime.to_host(there))
    operands = await runtime.to_device(x), await runtime.to_device(w)
    check(x, w, await runtime.to_host(await longest_gap("long kernel", plan(*operands))))


async def warm(runtime: graphconv.Runtime) -> None:
    problem, x, w = layer(1, 8, 4, "float32")
    plan = await graphconv.plan(problem)
    there = await runtime.to_device(x), await runtime.to_device(w)
    print(f"warm: {1e3 * await warm_device_ms(plan, there):.1f} us on the device")
    for name, call in {
        "forward, host arrays": lambda: graphconv.forward(x, w, padding=1, layout="NHWC"),
        "forward, device arrays": lambda: graphconv.forward(*there, padding=1, layout="NHWC"),
        "plan, host arrays": lambda: plan(x, w),
        "plan, device arrays": lambda: plan(*there),
    }.items():
        times = []
        for _ in range(2000):
            started = time.perf_counter()
            y = await call()
            times.append(1e6 * (time.perf_counter() - started))
        check(x, w, await runtime.to_host(y))
        deciles = statistics.quantiles(times, n=10)
        print(f"  {name}: median {deciles[4]:.0f} us, 90th percentile {deciles[8]:.0f} us")


async def warm_device_ms(plan: graphconv.Plan, operands: tuple[Any, ...]) -> float:
    await plan(*operands)
    return await time_plan(plan, *operands, repeats=100)


def cold() -> None:
    print("cold:", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | empty_caches(folder)
        for name in ("empty caches", "a later process"):
            print(f"  {name}: ", end="", flush=True)
            subprocess.run([sys.executable, "-c", FIRST_CALL], env=environment, check=True)


def empty_caches(folder: str) -> dict[str, str]:
    names = ("GRAPHCONV_CACHE_DIR", "POCL_CACHE_DIR", "CUDA_CACHE_PATH", "XDG_CACHE_HOME")
    return {name: os.path.join(folder, name) for name in names}


async def measure(sections: list[str], trace: str | None) -> None:
    async with graphconv.Runtime() as runtime:
        print(runtime.device.name)
        is_gpu = bool(runtime.device.type & cl.device_type.GPU)
        if "ticker" in sections:  # first, while nothing is compiled
            await ticker(runtime, is_gpu)
        if "stream" in sections:
            for sizes in GPU_STREAMS if is_gpu else CPU_STREAMS:
                await stream(runtime, sizes, 64 if is_gpu else 16, trace)
        if "warm" in sections:
            await warm(runtime)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--trace", metavar="FILE", help="write the last stream's Chrome trace")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(empty_caches(folder))  # so that the ticker sees a real compile
        asyncio.run(measure(arguments.only, arguments.trace))
    if "cold" in arguments.only:
        cold()


if __name__ == "__main__":
    main()
