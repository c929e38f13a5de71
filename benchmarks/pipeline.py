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
from typing import Any

import numpy as np
import pyopencl as cl

import graphconv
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


async def streamed_ms(call: Callable[[int], Awaitable[object]], count: int, tasks: int) -> float:
    """Wall time for each of `count` calls, with `tasks` of them under way. The best of three."""

    async def worker(task: int) -> None:
        for _ in range(count // tasks):
            await call(task)

    times = []
    for _ in range(4):
        started = time.perf_counter()
        await asyncio.gather(*map(worker, range(tasks)))
        times.append(1e3 * (time.perf_counter() - started) / (count // tasks * tasks))
    return min(times[1:])


def link_ms(runtime: graphconv.Runtime, x: Any, y: Any, directions: str) -> float:
    """Bare pyopencl copies, back to back: "up" from x, "down" to y, or both at once."""
    up, down = (cl.CommandQueue(runtime.context) for _ in range(2))
    source, target = (cl.Buffer(runtime.context, 0, array.nbytes) for array in (y, x))
    times = []
    for _ in range(4):
        started, copies = time.perf_counter(), []
        for _ in range(16):
            if "up" in directions:
                copies.append(cl.enqueue_copy(up, target, x, is_blocking=False))
            if "down" in directions:
                copies.append(cl.enqueue_copy(down, y, source, is_blocking=False))
        up.flush()
        down.flush()
        cl.wait_for_events(copies)
        times.append(1e3 * (time.perf_counter() - started) / 16)
    return min(times[1:])


async def stream(
    runtime: graphconv.Runtime, sizes: tuple[int, int, int, str], count: int, trace: str | None
) -> None:
    problem, x, w = layer(*sizes)
    plan, w_there = await graphconv.plan(problem), await runtime.to_device(w)
    pinned = runtime.empty_pinned(x.shape, x.dtype)
    pinned[...] = x
    outs = [runtime.empty_pinned(problem.output_shape, x.dtype) for _ in range(CONCURRENCY)]
    alone = {
        "upload": link_ms(runtime, pinned, outs[0], "up"),
        "compute": await plan.time(x, w, repeats=count),
        "download": link_ms(runtime, pinned, outs[0], "down"),
    }
    longest, duplex = max(alone.values()), link_ms(runtime, pinned, outs[0], "up and down")
    print(f"stream: {x.shape} {x.dtype}, {x.nbytes / 1e6:.0f} MB in and out, {CONCURRENCY} tasks")
    for name, ms in (alone | {"both copies at once": duplex}).items():
        print(f"  {name}, bare: {ms:.2f} ms, {ms / longest:.2f} times the longest stage")
    calls = {
        "pinned arrays": lambda task: plan(pinned, w_there, out=outs[task]),
        "ordinary arrays": lambda _: plan(x, w),
    }
    for name, call in calls.items():
        together, one_by_one = [await streamed_ms(call, count, n) for n in (CONCURRENCY, 1)]
        print(
            f"  {name}: {together:.2f} ms, {together / longest:.2f} times the longest stage; "
            f"{one_by_one:.2f} ms one call at a time"
        )
        for y in await asyncio.gather(*map(call, range(CONCURRENCY))):
            check(x, w, y)
    if trace:
        with graphconv.profile() as profile:
            await streamed_ms(calls["pinned arrays"], 2 * CONCURRENCY, CONCURRENCY)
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
    queue = cl.CommandQueue(runtime.context)
    empty = cl.Kernel(cl.Program(runtime.context, "kernel void empty() {}").build(), "empty")

    async def bare() -> None:
        cl.enqueue_nd_range_kernel(queue, empty, (1,), (1,)).wait()

    calls = {
        "pyopencl, an empty kernel": bare,
        "forward, device arrays": lambda: graphconv.forward(*there, padding=1, layout="NHWC"),
        "forward, host arrays": lambda: graphconv.forward(x, w, padding=1, layout="NHWC"),
        "plan, device arrays": lambda: plan(*there),
        "plan, host arrays": lambda: plan(x, w),
    }
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(10):  # in turns, so that a passing load does not fall on one alone
        for name, call in calls.items():
            for _ in range(300):
                started = time.perf_counter()
                y = await call()
                times[name].append(1e6 * (time.perf_counter() - started))
            if y is not None:
                check(x, w, await runtime.to_host(y))
    print(f"warm: {1e3 * await plan.time(*there, repeats=100):.1f} us on the device")
    least = statistics.median(next(iter(times.values())))
    for name, readings in times.items():
        median, ninth = statistics.quantiles(readings, n=10)[4::4]
        print(f"  {name}: median {median:.0f} us ({median / least:.1f} times), 90% {ninth:.0f} us")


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
