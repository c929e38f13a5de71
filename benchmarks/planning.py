"""Times the planning of graphs, and counts the memory that plans hold. For Linux.

shapes   ten batch sizes of ResNet-50 in one Model: each new plan's time once its programs are
         built, the longest that a warm call takes meanwhile, and the memory of them all.
growth   chains, fans and training graphs at two sizes: time and peak memory, with no device.
"""

import argparse
import asyncio
import ctypes
import functools
import gc
import json
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from precompile import precompile_graphs

import graphconv
from graphconv.graph.lowering.lower import lower
from graphconv.scheduler.plan.schedule import make_schedule

Figures = dict[str, Any]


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


async def shapes(runtime: graphconv.Runtime, dtype: str, batches: list[int]) -> Figures:
    build, small = ResNet50(dtype), np.ones((1, 8, 8, 8), dtype)
    kinds = [((batch, 3, 224, 224), dtype) for batch in batches]
    await precompile_graphs((graphconv.Model(build)._graph((("x", *k),)) for k in kinds), runtime)
    for kind in kinds:  # builds the programs
        await graphconv.Model(build).plan(kind)
    warm = graphconv.Model(lambda graph, x: graph.output("y", graph.relu(x)))

    async def call_ms() -> float:
        start = time.perf_counter()
        await warm(small)
        return 1e3 * (time.perf_counter() - start)

    alone = [await call_ms() for _ in range(200)][1:]
    forget_shapes()
    before, counted = restart_count(), vars(runtime.stats())
    model, plan_s, beside = graphconv.Model(build), [], []
    for number, kind in enumerate(kinds):
        start, planning = time.perf_counter(), asyncio.create_task(model.plan(kind))
        while number % 2 and not (await asyncio.wait([planning], timeout=0.01))[0]:
            beside.append(await call_ms())
        await planning
        plan_s.append(time.perf_counter() - start)
    grown, stats = process_bytes() - before, vars(runtime.stats())
    return {
        "first_plan_s": plan_s[0],
        "later_plan_s": statistics.median(plan_s[1:]),
        "longest_later_plan_s": max(plan_s[1:]),
        "warm_call_ms": statistics.median(alone),
        "warm_call_while_planning_ms": statistics.median(beside),
        "longest_warm_call_while_planning_ms": max(beside),
        "weights_mb": sum(array.nbytes for array in build.arrays) / 1e6,
        "process_growth_mb": grown / 1e6,
        **{
            f"{k[:-6]}_mb": (v - counted[k]) / 1e6 for k, v in stats.items() if k.endswith("_bytes")
        },
    }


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
