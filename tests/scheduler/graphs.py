"""Task graphs for the scheduler's tests. No kernel in them is ever built."""

import random
from dataclasses import replace
from functools import partial

import numpy as np

from graphconv.scheduler.plan.layers import Layer, Roofline
from graphconv.scheduler.plan.schedule import make_schedule
from graphconv.scheduler.plan.tasks import Node, Program, Role, TaskGraph, read, update, write
from graphconv.scheduler.plan.timeline import NodeTime, RunTimes

BYTE = np.dtype("uint8")
UNIT = 256
PROGRAM = Program("kernel void work() {}\n", (("TILE", "8"),), ("-cl-mad-enable",))


def plan(tasks, queues=4, **options):
    return make_schedule(tasks, alignment=UNIT, queues=queues, **options)


def add(tasks, name, *arguments, kind="gemm", estimate_s=0.0):
    tasks.add(Node(name, kind, PROGRAM, "work", arguments, (64, 2), (8, 1), estimate_s))


def tensor(tasks, name, size=UNIT, role=Role.TEMPORARY):
    return tasks.tensor(name, (size,), BYTE, role)


def with_ends():
    tasks = TaskGraph()
    return tasks, tensor(tasks, "x", role=Role.INPUT), tensor(tasks, "y", role=Role.OUTPUT)


def fork_join(branches=2, length=1, estimate_s=0.0):
    """Chains that start from x and meet in one node, emitted breadth first."""
    tasks, x, y = with_ends()
    heads = [x] * branches
    for depth in range(length):
        for branch, head in enumerate(heads):
            heads[branch] = tensor(tasks, f"t{branch}.{depth}")
            name = f"n{branch}.{depth}"
            add(tasks, name, read(head), write(heads[branch]), estimate_s=estimate_s)
    add(tasks, "join", *map(read, heads), write(y))
    return tasks


def uneven_branches(first_s=1e-3, second_s=3e-3):
    tasks = fork_join()
    for name, estimate_s in (("n0.0", first_s), ("n1.0", second_s), ("join", 1e-3)):
        tasks.nodes[name] = replace(tasks.nodes[name], estimate_s=estimate_s)
    return tasks


def slices(count, size=4 * UNIT):
    """A product into columns, then a scatter into one part of y, for each slice."""
    tasks, x, y = with_ends()
    for index in range(count):
        columns = tensor(tasks, f"columns{index}", size)
        add(tasks, f"gemm{index}", read(x), write(columns))
        add(tasks, f"col2im{index}", read(columns), write(y, (("slice", index),)), kind="col2im")
    return tasks


def network(node_count, seed=0):
    """Residual and multi-branch blocks, whose tensors shrink from stage to stage."""
    rng = random.Random(seed)
    tasks, head, y = with_ends()

    def layer(kind, size, *inputs):
        name = f"{kind}{len(tasks.nodes)}"
        result = tensor(tasks, f"{name}.out", size)
        add(tasks, name, *map(read, inputs), write(result), kind=kind, estimate_s=size * 1e-10)
        return result

    while len(tasks.nodes) < node_count - 1:
        size = 3136 * 1024 >> 4 * len(tasks.nodes) // node_count
        ends = []
        for _ in range(rng.choice((1, 1, 2, 4))):
            ends.append(head)
            for _ in range(rng.randint(1, 3)):
                ends[-1] = layer("gemm", size // rng.choice((1, 2, 4)), ends[-1])
        head = layer("add", size, head, *ends) if len(ends) == 1 else layer("concat", size, *ends)
    add(tasks, "store", read(head), write(y), kind="cast")
    return tasks


def training(node_count):
    """A chain forward, and then back with a weight gradient from each saved activation."""
    tasks, x, y = with_ends()
    saved = [x]
    for layer in range(node_count // 3):
        saved.append(tensor(tasks, f"h{layer}"))
        add(tasks, f"forward{layer}", read(saved[-2]), write(saved[-1]))
    gradient = saved.pop()
    for layer, activation in reversed(list(enumerate(saved))):
        weights = tensor(tasks, f"dw{layer}", role=Role.OUTPUT)
        add(tasks, f"weights{layer}", read(activation), read(gradient), write(weights))
        before = tensor(tasks, f"d{layer}") if layer else y
        add(tasks, f"data{layer}", read(gradient), write(before))
        gradient = before
    return tasks


def in_layers(tasks, size, **fields):
    """Each `size` nodes become a layer of 1 GFLOP and 1 MB, which takes 0.5 ms at the least."""
    nodes = list(tasks.nodes.values())
    for start in range(0, len(nodes), size):
        layer = Layer(
            f"layer{start // size}",
            "conv",
            "3x3 8->8 on 1x4x4",
            "direct",
            flops=10**9,
            moved_bytes=10**6,
            roofline=Roofline("model", "float32", 2e12, 1e10),
        )
        describe = partial(replace, layer, **fields)
        for node in nodes[start : start + size]:
            tasks.nodes[node.name] = replace(node, layer=describe)
    return tasks


def random_graph(seed, node_count=12):
    """Any mix of reads, writes and updates, of whole tensors and of parts in two partitions."""
    rng = random.Random(seed)
    tasks, x, y = with_ends()
    pool = [x, y]

    def part():
        return tuple((name, rng.randrange(3)) for name in ("row", "tile") if rng.random() < 0.3)

    for index in range(node_count):
        accesses = [read(rng.choice([*pool[-5:], x]), part()) for _ in range(rng.randint(0, 2))]
        for output in range(rng.choice((1, 1, 2))):
            if rng.random() < 0.6:
                pool.append(tensor(tasks, f"t{index}.{output}", rng.randint(1, 8 * UNIT)))
                accesses.append(write(pool[-1], part()))
            else:
                accesses.append(rng.choice((write, update))(rng.choice(pool[1:]), part()))
        add(tasks, f"n{index}", *accesses, estimate_s=rng.choice((0, 1e-5, 1e-3)))
    return tasks


def simulated_run(schedule, title="plan", start_ms=0.0, durations_ms=()):
    """Times as if each node took its estimate, between a 1 ms upload and a 1 ms download."""
    free_ms = [start_ms + 1] * schedule.queue_count
    times = []
    for step in schedule.steps:
        begin_ms = max([free_ms[step.queue], *(times[wait].end_ms for wait in step.waits)])
        node = step.node
        duration_ms = dict(durations_ms).get(node.name, node.estimate_s * 1e3)
        times.append(NodeTime(node.name, node.kind, step.queue, begin_ms, duration_ms))
        free_ms[step.queue] = times[-1].end_ms
    copies = NodeTime("x", "upload", 0, start_ms, 1), NodeTime("y", "download", 0, max(free_ms), 1)
    return RunTimes(title, schedule, tuple(times), copies)


HOSTILE = 'a"b\' <script>document.title="ran"</script>\n\\N &lt; ]]> --> \0\ud800\\'
HOSTILE_SHOWN = 'a"b\' <script>document.title="ran"</script>\\n\\N &lt; ]]> --> \\x00\\ud800\\'


def hostile():
    """A graph with markup in every name that a user can choose."""
    tasks = TaskGraph()
    x = tensor(tasks, f"x{HOSTILE}", role=Role.INPUT)
    y = tensor(tasks, f"y{HOSTILE}", role=Role.OUTPUT)
    t = tensor(tasks, HOSTILE)
    program = Program(f"// </pre>{HOSTILE}", options=(HOSTILE,))
    add(tasks, "first", read(x), write(t), estimate_s=1e-3)
    arguments = read(t), write(y, ((HOSTILE, 0),))
    tasks.add(Node(HOSTILE, HOSTILE, program, HOSTILE, arguments, (1,), None, 1e-3))
    words = {"name": HOSTILE, "operation": HOSTILE, "fused": (HOSTILE,), "details": {"x": HOSTILE}}
    tasks.nodes[HOSTILE] = replace(tasks.nodes[HOSTILE], layer=partial(Layer, **words))
    return tasks
