"""Times the planning of graphs, and counts the memory that plans hold. For Linux.

shapes   ten batch sizes of ResNet-50 in one Model: each new plan's time once its programs are
         built, how warm calls fare meanwhile, and the memory of them all once each has run.
         The growth of a GPU's memory comes from nvidia-smi, so nothing else may use that GPU.
growth   chains, fans and training graphs at two sizes: time and peak memory, with no device.
"""

import argparse
import asyncio
import ctypes
import functools
import gc
import json
import math
import shutil
import statistics
import subprocess
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from precompile import precompile_graphs

import graphconv
from graphconv.graph.lowering.lower import lower
from graphconv.scheduler.plan.device_info import DeviceInfo
from graphconv.scheduler.plan.schedule import make_schedule

CALL_EVERY_S = 0.01

Figures = dict[str, Any]
Kind = tuple[tuple[int, ...], str]
Call = Callable[[], Awaitable[object]]


class ResNet50:
    """Its random weights are made on first use. A call builds its graph, batch norms included."""

    def __init__(self, dtype: str) -> None:
        self.dtype, self.arrays = dtype, []

    def __call__(self, graph: graphconv.Graph, x: graphconv.GraphTensor) -> None:
        rng, known = np.random.default_rng(0), iter(list(self.arrays))

        def weights(*shape: int) -> graphconv.GraphTensor:
            if (array := next(known, None)) is None:
                array = rng.random(shape, np.float32) / math.sqrt(math.prod(shape[1:]))
                self.arrays.append(array := array.astype(self.dtype))
            return graph.constant(array)

        def layer(x: graphconv.GraphTensor, features: int, taps: int, stride: int = 1) -> Any:
            w = weights(features, x.shape[1], taps, taps)
            y = graph.forward(x, w, stride=stride, padding=taps // 2)
            return graph.batch_norm(y, *(weights(features) for _ in range(4)))

        x = graph.max_pool(graph.relu(layer(x, 64, 7, 2)), 3, stride=2, padding=1)
        for stage, blocks in enumerate((3, 4, 6, 3)):
            for block in range(blocks):
                width, stride = 64 << stage, 2 if stage and not block else 1
                h = graph.relu(layer(graph.relu(layer(x, width, 1)), width, 3, stride))
                shortcut = x if block else layer(x, 4 * width, 1, stride)
                x = graph.relu(layer(h, 4 * width, 1) + shortcut)
        w = graph.transpose(weights(1000, 2048))
        graph.output("y", graph.mean(x, (2, 3)) @ w + weights(1000))


def process_bytes(field: str = "VmRSS") -> int:
    gc.collect()
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def restart_count() -> int:
    """Give back what has been freed, which would hide growth, and forget the peak."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return process_bytes()


def forget_shapes() -> None:
    """Empty every cache of results by arguments, so that shapes are new again. Programs stay."""
    for held in gc.get_objects():
        if type(held) is functools._lru_cache_wrapper and held.__module__.startswith("graphconv."):
            held.cache_clear()


def gpu_bytes(device: DeviceInfo) -> int | None:
    """What all processes hold on NVIDIA's GPUs. OpenCL cannot tell, so for others it is None."""
    if device.compute_capability is None or not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query).split())) << 20


@contextmanager
def full_collections() -> Iterator[list[float]]:
    """The time of each, in ms. Every thread stands still meanwhile."""
    times: list[float] = []

    def note(phase: str, info: dict[str, int]) -> None:
        if info["generation"] == 2:
            times.append(1e3 * time.perf_counter() - (times.pop() if phase == "stop" else 0))

    gc.callbacks.append(note)
    try:
        yield times
    finally:
        gc.callbacks.remove(note)


async def planning_times(model: graphconv.Model, warm: Call, kinds: list[Kind]) -> Figures:
    """A warm call is due every few ms, and its lateness includes the wait for the interpreter."""

    async def call_ms() -> float:
        start = time.perf_counter()
        await warm()
        return 1e3 * (time.perf_counter() - start)

    async def timed_plan(kind: Kind) -> float:
        start = time.perf_counter()
        await model.plan(kind)
        return time.perf_counter() - start

    alone, beside, late = [await call_ms() for _ in range(200)], [], []
    first_s, later_s = await timed_plan(kinds[0]), []
    with full_collections() as pauses:
        for kind in kinds[1:]:
            planning = asyncio.create_task(timed_plan(kind))
            while not planning.done():
                due = time.perf_counter() + CALL_EVERY_S
                await asyncio.sleep(CALL_EVERY_S)
                beside.append(await call_ms())
                late.append(1e3 * (time.perf_counter() - due))
            later_s.append(await planning)
    return {
        "first_plan_s": first_s,
        "later_plan_s": statistics.median(later_s),
        "longest_later_plan_s": max(later_s),
        "warm_call_ms": statistics.median(alone),
        "warm_call_while_planning_ms": statistics.median(beside),
        "longest_warm_call_while_planning_ms": max(beside),
        "lateness_ms": statistics.median(late),
        "longest_lateness_ms": max(late),
        "full_collections": len(pauses),
        "longest_full_collection_ms": max(pauses, default=0),
    }


async def shapes(runtime: graphconv.Runtime, dtype: str, batches: list[int]) -> Figures:
    build, engine = ResNet50(dtype), (await runtime._ready()).engine
    kinds = [((batch, 3, 224, 224), dtype) for batch in batches]
    images = np.ones((max(batches), 3, 224, 224), dtype)
    small = graphconv.Model(lambda graph, x: graph.output("y", graph.relu(x)))
    warm = functools.partial(small, np.ones((1, 8, 8, 8), dtype))

    async def run_all(model: graphconv.Model) -> None:
        for batch in batches:
            await model(images[:batch])

    await precompile_graphs((graphconv.Model(build)._graph((("x", *k),)) for k in kinds), runtime)
    await run_all(graphconv.Model(build))  # builds the programs
    await warm()
    forget_shapes()
    gc.collect()
    with engine.monitor.lock:
        engine.pool.trim(before=math.inf)
    engine.allocator.flush()

    gpu_before, before, counted = gpu_bytes(engine.info), restart_count(), vars(runtime.stats())
    model = graphconv.Model(build)
    figures = await planning_times(model, warm, kinds)
    await run_all(model)
    grown = {"host_growth": process_bytes() - before}
    stats = {k[:-6]: v - counted[k] for k, v in vars(runtime.stats()).items() if "_bytes" in k}
    if gpu_before is not None:
        grown["gpu_growth"] = (gpu_bytes(engine.info) or 0) - gpu_before
    sees_device = gpu_before is not None or engine.info.has_unified_memory
    explained = sum(stats.values()) if sees_device else stats["staging"] + stats["snapshot"]
    weights = {
        "weights": sum(array.nbytes for array in build.arrays),
        "weights_on_device": sum(constant.size for constant in engine.constants.counted()),
    }
    figures |= {f"{name}_mb": size / 1e6 for name, size in (weights | grown | stats).items()}
    return figures | {"share_counted": explained / sum(grown.values())}


def _start() -> tuple[graphconv.Graph, graphconv.GraphTensor, Callable[[], graphconv.GraphTensor]]:
    graph, rng = graphconv.Graph(), np.random.default_rng(0)
    x = graph.input("x", (1, 8, 8, 16))
    return graph, x, lambda: graph.constant(rng.random((16, 1, 1, 16), np.float32))


def chain(nodes: int) -> graphconv.Graph:
    graph, x, weights = _start()
    for _ in range(nodes):
        x = graph.relu(graph.forward(x, weights(), layout="NHWC"))
    graph.output("y", x)
    return graph


def fan(nodes: int) -> graphconv.Graph:
    """Half of the branches are outputs, and the rest are joined."""
    graph, x, weights = _start()
    branches = [graph.forward(x, weights(), layout="NHWC") for _ in range(nodes)]
    for number, branch in enumerate(branches[::2]):
        graph.output(f"y{number}", branch)
    graph.output("joined", graph.concat(branches[1::2], 0))
    return graph


def training(nodes: int) -> graphconv.Graph:
    graph, x, weights = _start()
    saved = []
    for _ in range(nodes // 3):
        saved.append((x, w := weights()))
        x = graph.relu(graph.forward(x, w, layout="NHWC"))
    for number, (before, w) in enumerate(reversed(saved)):
        graph.output(f"dw{number}", graph.backward_weights(before, x, w.shape, layout="NHWC"))
        x = graph.relu_backward(graph.backward_data(x, w, x.shape, layout="NHWC"), before)
    graph.output("dx", x)
    return graph


def growth(target: Any, sizes: list[int]) -> list[Figures]:
    def planned(write: Callable[[int], graphconv.Graph], size: int) -> int:
        tasks = lower(write(size)._flow(), target).tasks
        return len(make_schedule(tasks, alignment=target.device.alignment, queues=4).steps)

    rows = []
    for write in (chain, fan, training):
        planned(write, 9)
        for size in sizes:
            before, start = restart_count(), time.process_time()
            row = {"graph": write.__name__, "nodes": planned(write, size)}
            row["s"] = time.process_time() - start
            rows.append(row | {"peak_mb": (process_bytes("VmHWM") - before) / 1e6})
    return rows


def show(figures: Figures, separator: str) -> None:
    words = (f"{k} {v:.3g}" if isinstance(v, float) else f"{k} {v}" for k, v in figures.items())
    print(separator.join(words))


async def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "--parts", nargs="+", choices=["shapes", "growth"], default=["shapes", "growth"]
    )
    parser.add_argument("--dtype", default="float32")
    parser.add_argument(
        "--batches", nargs="+", type=int, default=[1, 2, 3, 4, 6, 8, 12, 16, 24, 32]
    )
    parser.add_argument("--nodes", nargs="+", type=int, default=[2000, 20000])
    parser.add_argument("--json", type=Path)
    arguments, record = parser.parse_args(words), {}
    async with graphconv.Runtime() as runtime:
        if "shapes" in arguments.parts:
            record["shapes"] = await shapes(runtime, arguments.dtype, arguments.batches)
            show(record["shapes"], "\n")
        if "growth" in arguments.parts:
            target = (await runtime._ready()).target
            record["growth"] = growth(target, arguments.nodes)
            for row in record["growth"]:
                show(row, ", ")
    if arguments.json:
        arguments.json.write_text(json.dumps(record, indent=1))


if __name__ == "__main__":
    asyncio.run(main())
