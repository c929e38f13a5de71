"""What the runtime relies on in a driver: queues, sub-buffers, copies and reference counts."""

import asyncio

import numpy as np
import pyopencl as cl

import graphconv
from graphconv.api.plans import Plan
from graphconv.cli.data import Array
from graphconv.cli.selftest.bench import Bench, Check, WrongResultError, compare

_CELLS = 20_000
"""Enough for the copies to take queues of their own."""
_BRANCHES, _DEPTH = 4, 3
_BLEND = """
kernel void blend(global const float *a, global const float *b, global float *y, float step) {
    const size_t i = get_global_id(0);
    y[i] = a[get_global_size(0) - 1 - i] + b[i] + step;
}
"""


def running_checks(is_simulated: bool) -> dict[str, Check]:
    checks: dict[str, Check] = {
        "runtime/shared-workspace": _shared_workspace,
        "runtime/queues": _queues,
        "runtime/concurrent-calls": _concurrent_calls,
        "runtime/pinned-arrays": _pinned_arrays,
    }
    if not is_simulated:  # only one thread may run a simulator's commands
        checks |= {"runtime/stream": _stream, "runtime/dropped-result": _dropped_result}
    return checks


async def _branches(
    bench: Bench, runtime: graphconv.Runtime, branches: int = 1, depth: int = 1
) -> Plan:
    """Chains of `blend` side by side, joined by more of it."""
    graph = graphconv.Graph()

    def blend(
        a: graphconv.GraphTensor, b: graphconv.GraphTensor, step: int
    ) -> graphconv.GraphTensor:
        sizes, steps = (_CELLS,), [np.float32(step)]
        return graph.kernel(
            _BLEND,
            "blend",
            inputs=[a, b],
            outputs=[(sizes, a.dtype)],
            global_size=sizes,
            scalars=steps,
        )[0]

    total = x = graph.input("x", (_CELLS,))
    for branch in range(branches):
        value = x
        for _ in range(depth):
            value = blend(value, x, branch)
        total = blend(total, value, 0)
    graph.output("y", total)
    return await bench.plan(graph, runtime=runtime)


def _expected(x: Array, branches: int = 1, depth: int = 1) -> Array:
    total = x
    for branch in range(branches):
        value = x
        for _ in range(depth):
            value = value[::-1] + x + branch
        total = total[::-1] + value
    return total


async def _shared_workspace(bench: Bench) -> None:
    plan = await _branches(bench, bench.runtime(), 2, _DEPTH)
    if plan.workspace_bytes >= sum(buffer.size for buffer in plan.buffers.values()):
        raise WrongResultError("the temporaries share no memory")
    for _ in range(2):
        x = bench.integers((_CELLS,))
        compare("y", (await plan(x))["y"], _expected(x, 2, _DEPTH))


async def _queues(bench: Bench) -> None:
    plan = await _branches(bench, bench.runtime(queues=_BRANCHES), _BRANCHES, _DEPTH)
    if plan._executable.schedule.queue_count < 2:
        raise WrongResultError("the branches share one queue")
    for _ in range(1 if bench.is_simulated else 10):
        x = bench.integers((_CELLS,))
        compare("y", (await plan(x))["y"], _expected(x, _BRANCHES, _DEPTH))


async def _concurrent_calls(bench: Bench) -> None:
    """The second round takes the memory that the first gave back."""
    plan = await _branches(bench, bench.runtime())
    for _ in range(2):
        inputs = [bench.integers((_CELLS,))[::step] for step in (1, -1) * 2]
        for x, results in zip(inputs, await asyncio.gather(*map(plan, inputs)), strict=True):
            compare("y", results["y"], _expected(x))


async def _pinned_arrays(bench: Bench) -> None:
    runtime = bench.runtime()
    plan, (x, y) = await _branches(bench, runtime), runtime.empty_pinned((2, _CELLS))
    for _ in range(2):
        x[:], y[:] = bench.integers((_CELLS,)), np.nan
        await plan(x, out={"y": y})
        compare("y", y, _expected(x))


async def _stream(bench: Bench) -> None:
    runtime, expected = bench.runtime(), bench.integers((_CELLS,))
    plan, x = await _branches(bench, runtime), await runtime.to_device(expected)
    async with graphconv.stream():
        for _ in range(8):
            x, expected = (await plan(x))["y"], _expected(expected)
    compare("y", await runtime.to_host(x), expected)


async def _dropped_result(bench: Bench) -> None:
    """A result's memory must not be used again while a caller's command has yet to read it."""
    runtime, first, second = bench.runtime(), bench.integers((_CELLS,)), bench.integers((_CELLS,))
    plan, seen = await _branches(bench, runtime), np.empty(_CELLS, np.float32)
    inputs = [await runtime.to_device(array) for array in (first, second)]
    queue, gate = cl.CommandQueue(runtime.context, runtime.device), cl.UserEvent(runtime.context)
    y = (await plan(inputs[0]))["y"]
    copied = cl.enqueue_copy(queue, seen, y.data, wait_for=[gate], is_blocking=False)
    del y
    try:
        await plan(inputs[1])
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    copied.wait()
    compare("y", seen, _expected(first))
