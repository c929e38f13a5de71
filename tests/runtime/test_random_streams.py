"""Random chains of calls on queues that are held up, whose results are dropped at random."""

import asyncio
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pyopencl as cl
import pytest
from numpy.testing import assert_array_equal

import graphconv
from graphconv.scheduler.plan.tasks import Node, Program, Role, TaskGraph, read, write
from graphconv.scheduler.run.transfers import SMALL_COPY_BYTES
from tests.support.runtimes import PATIENCE_S, Gate, drained, open_runtime, plan_of

INT32 = np.dtype(np.int32)
SHAPE = (SMALL_COPY_BYTES // 4 + 64,)
"""Copies of this size go on queues of their own."""
MIX = Program("""kernel void mix_in(global const uint *a, global const uint *b, global uint *c) {
    int i = get_global_id(0);
    c[i] = 40503u * a[i] + 3u * b[i] + 1u;
}""")
"""It wraps around, so a wrong operand spoils all that follows, however long the chain."""

GRAPHS = [
    {"y": "ab"},
    {"s": "ab", "t": "sb", "y": "ta"},
    {"s": "ab", "t": "ba", "u": "ss", "v": "tb", "y": "uv"},
]


def tasks_of(graph):
    tasks = TaskGraph()
    tensors = {name: tasks.tensor(name, SHAPE, INT32, Role.INPUT) for name in "ab"}
    for name, (a, b) in graph.items():
        role = Role.OUTPUT if name == "y" else Role.TEMPORARY
        tensors[name] = tasks.tensor(name, SHAPE, INT32, role)
        arguments = (read(tensors[a]), read(tensors[b]), write(tensors[name]))
        tasks.add(Node(name, "step", MIX, "mix_in", arguments, SHAPE, (64,)))
    return tasks


def value_of(graph, a, b):
    values = {"a": a, "b": b}
    for name, (first, second) in graph.items():
        values[name] = 40503 * values[first] + 3 * values[second] + 1
    return values["y"]


class Player:
    """Holds a few device arrays, each with the value that it must have."""

    def __init__(self, seed, plans, queues):
        self.random, self.plans, self.queues = random.Random(seed), plans, queues
        self.runtime, self.queue = next(iter(plans)), queues[0]
        self.held, self.seen, self.timers, self.tasks = [], [], [], []

    async def play(self, steps, is_streamed):
        for _ in range(2):
            value = np.frombuffer(self.random.randbytes(4 * SHAPE[0]), INT32)
            self.held.append((await self.runtime.to_device(value), value))
        moves = {self.call: 40, self.move: 4, self.hold_up: 4, self.keep: 3, self.fill: 2}
        moves |= dict.fromkeys([self.copy, self.reverse, self.cancel, self.trim], 1)
        moves |= dict.fromkeys([self.mix_host, self.fill_host], 1)
        async with graphconv.stream() if is_streamed else nullcontext():
            for move in self.random.choices(list(moves), list(moves.values()), k=steps):
                await asyncio.wait_for(move(), PATIENCE_S)
                while len(self.held) > self.random.randint(2, 6):
                    del self.held[self.random.randrange(len(self.held) - 1)]
        for timer in self.timers:
            timer.join()
        await asyncio.gather(*self.tasks)
        arrays, values = zip(*self.held, *self.seen, strict=True)
        found = [array if isinstance(array, np.ndarray) else array.get() for array in arrays]
        assert_array_equal(found, values)
        return np.array(found).tobytes()

    def pick(self):
        array, value = (
            self.held[-1] if self.random.random() < 0.5 else self.random.choice(self.held)
        )
        if self.random.random() < 0.1:
            array = array.reshape(2, -1).reshape(SHAPE)
        return array.with_queue(self.queue) if self.random.random() < 0.95 else array, value

    async def call(self, first=None, out=None):
        (a, a_value), (b, b_value) = first or self.pick(), self.pick()
        index = self.random.randrange(len(GRAPHS))
        y = await self.plans[self.runtime][index](a, b, out=out)
        self.held.append((y, value_of(GRAPHS[index], a_value, b_value)))

    async def move(self):
        self.queue = self.random.choice(self.queues)
        self.runtime = self.random.choice(list(self.plans))

    async def hold_up(self):
        gate = Gate(self.runtime.context)
        cl.enqueue_marker(self.queue, [gate.event])
        self.timers.append(threading.Timer(self.random.uniform(0, 0.01), gate.release))
        self.timers[-1].start()

    async def keep(self):
        await self.call()
        self.seen.append(self.held.pop())

    async def fill(self):
        await asyncio.gather(*self.tasks)  # they may have yet to read it
        await self.call()
        out, _ = self.held.pop(self.random.randrange(len(self.held)))
        await self.call(out=out.with_queue(self.queue))

    async def copy(self):
        """With a command of the caller's own."""
        (array, value), queue = self.pick(), self.random.choice(self.queues)
        kept = cl.array.Array(queue, SHAPE, INT32)
        array.queue.flush()
        event = cl.enqueue_copy(queue, kept.data, array.data, wait_for=array.events[:])
        array.events.append(event)
        self.seen.append((kept, value))

    async def reverse(self):
        array, value = self.pick()
        await self.call((array[::-1], value[::-1]))

    async def mix_host(self):
        _, value = self.pick()
        await self.call((value, value))

    async def fill_host(self):
        """The chain goes on while this waits."""
        (a, value), out = self.pick(), np.empty(SHAPE, INT32)
        self.tasks.append(asyncio.create_task(self.plans[self.runtime][0](a, a, out=out)))
        self.seen.append((out, value_of(GRAPHS[0], value, value)))
        await asyncio.sleep(0)

    async def cancel(self):
        task = asyncio.create_task(self.plans[self.runtime][2](self.pick()[0], self.pick()[0]))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])

    async def trim(self):
        engine = self.runtime._state.engine
        with engine.monitor.lock:
            stats = self.runtime.stats()
            if self.random.random() < 0.2:
                engine.pool.trim(before=float("inf"))
        assert stats.live_bytes + stats.pooled_bytes <= engine.pool.limit


@pytest.mark.parametrize("staged", [False, True])
async def test_random_streams_give_the_bits_of_the_same_calls_awaited_singly(staged, sized):
    async with open_runtime(staged, queues=4) as roomy:
        tight = open_runtime(staged, device=roomy.context, queues=1, memory_limit=100 * SHAPE[0])
        plans = {r: [plan_of(r, tasks_of(graph)) for graph in GRAPHS] for r in (roomy, tight)}
        queues = [cl.CommandQueue(roomy.context) for _ in range(3)]

        def play(seed, is_streamed):
            return asyncio.run(Player(seed, plans, queues).play(300, is_streamed))

        with tight, ThreadPoolExecutor(3) as threads:
            for seed in range(sized(2, 60)):
                alone = await asyncio.to_thread(play, seed, True)
                streamed, singly, _ = threads.map(
                    play, [seed, seed, seed + 1000], [True, False, True]
                )
                assert alone == streamed == singly
                await drained(roomy)
                await drained(tight)
