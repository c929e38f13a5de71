"""Small exact problems, hand-made graphs, and ways to hold a stage of a run."""

import subprocess
import sys
import textwrap
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import anyio
import numpy as np
import pyopencl as cl
import pytest

import graphconv
from graphconv.api.planning import build_plan
from graphconv.api.plans import PlanData
from graphconv.problem.reference import reference
from graphconv.scheduler.device.description import describe
from graphconv.scheduler.device.driver import driver_of
from graphconv.scheduler.plan.tasks import Node, Program, Role, TaskGraph, read, write
from graphconv.scheduler.run import engine

PATIENCE_S = 90
"""Only a hang takes this long."""

FLOAT32 = np.dtype(np.float32)
ARITHMETIC = Program(
    """
    typedef struct { float scale; int shift; } Step;
    kernel void step_by(global const float *a, global const float *b, global float *c, Step s) {
        int i = get_global_id(0);
        c[i + s.shift] = s.scale * a[i] + (b ? b[i] : 0.0f);
    }
    """
)
STEP = np.dtype([("scale", "f4"), ("shift", "i4")])


def integers(shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


@dataclass
class Case:
    """A 3x3 convolution with padding 1. Batches and seeds share their programs."""

    x: np.ndarray
    w: np.ndarray
    y: np.ndarray
    problem: graphconv.Problem


def case(seed=0, batch=2, size=8):
    x, w = integers((batch, 4, size, size), seed), integers((4, 4, 3, 3), seed + 1)
    problem = graphconv.Problem("forward", x.shape, w.shape, padding=1)
    return Case(x, w, reference(problem, x, w).astype(np.float32), problem)


def open_runtime(staged=False, unified=False, **options):
    """With `staged`, host arrays and launches take a discrete GPU's paths, whatever the device.

    With `unified` too, they take an integrated GPU's.
    """
    runtime = graphconv.Runtime(**options)

    def driver(device):
        real = driver_of(device)
        discrete = {"shares_host_memory": False, "counts_buffer_uses": False}
        discrete |= {"costly_events": True, "launches_without_events": True}
        return replace(real, **discrete) if staged else real

    def description(device):
        return replace(describe(device), has_unified_memory=unified) if staged else describe(device)

    with mock.patch.multiple(engine, driver_of=driver, describe=description):
        assert runtime.context is not None
    return runtime


def step(tasks, name, a, b, c, scale=1.0, shift=0, part=()):
    """Add the node c[i + shift] = scale * a[i] + b[i]."""
    value = np.array((scale, shift), STEP)[()]
    arguments = (read(a), b and read(b), write(c, part), value)
    tasks.add(Node(name, "step", ARITHMETIC, "step_by", arguments, (a.size,), (1,)))


def diamond(size=64, data=None):
    """y = 2x + (3x + offsets), through two branches and a constant."""
    tasks, shape = TaskGraph(), (size,)
    x = tasks.tensor("x", shape, FLOAT32, Role.INPUT)
    y = tasks.tensor("y", shape, FLOAT32, Role.OUTPUT)
    data = data or np.arange(size, dtype=FLOAT32).tobytes()
    offsets = tasks.tensor("offsets", shape, FLOAT32, Role.CONSTANT, data)
    left, right = tasks.temporary("left", shape, FLOAT32), tasks.temporary("right", shape, FLOAT32)
    step(tasks, "double", x, None, left, 2)
    step(tasks, "triple", x, offsets, right, 3)
    step(tasks, "sum", left, right, y)
    return tasks


def diamond_result(x):
    return 5 * x + np.arange(x.size, dtype=FLOAT32)


def plan_of(runtime, tasks, result="y"):
    """A plan that takes the graph's inputs and returns its output "y"."""
    operands = {t.name: (t.shape, t.dtype) for t in tasks.tensors.values() if t.role is Role.INPUT}
    return build_plan(runtime._opened(), lambda _: PlanData("test", tasks, operands, result))


class Hold:
    """Keeps every caller of a function inside it until `release`."""

    def __init__(self):
        self.reached = threading.Event()
        self._released = threading.Event()

    def release(self):
        self._released.set()

    def wrap(self, function):
        def held(*args, **kwargs):
            assert threading.current_thread() is not threading.main_thread(), "the loop is blocked"
            self.reached.set()
            assert self._released.wait(PATIENCE_S)
            return function(*args, **kwargs)

        return held


@contextmanager
def holding(owner, name):
    hold = Hold()
    with mock.patch.object(owner, name, hold.wrap(getattr(owner, name))):
        try:
            yield hold
        finally:
            hold.release()


def driver_error():
    record = cl._cl._ErrorRecord(routine="injected", code=cl.status_code.OUT_OF_RESOURCES, msg="")
    return cl.RuntimeError(record)


class FailedEvent:
    """As a driver reports a kernel that faulted. Failing a user event is no way to get one."""

    command_execution_status = cl.status_code.OUT_OF_RESOURCES

    def get_info(self, _):
        return self.command_execution_status


@contextmanager
def faulting_kernels():
    """Kernels that are enqueued inside the block are reported to have failed."""
    enqueue = cl.enqueue_nd_range_kernel

    def faulty(*arguments):
        enqueue(*arguments).wait()
        return FailedEvent()

    with mock.patch.object(cl, "enqueue_nd_range_kernel", faulty):
        yield


class Gate:
    """A user event that holds commands back on the device until `release`."""

    def __init__(self, context):
        self.event = cl.UserEvent(context)
        self.reached = threading.Event()

    def release(self):
        if self.event.command_execution_status > 0:
            self.event.set_status(cl.command_execution_status.COMPLETE)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.release()


@contextmanager
def holding_kernels(runtime):
    """Kernels that are enqueued inside the block cannot end before `release`."""
    enqueue = cl.enqueue_nd_range_kernel

    def gated(queue, kernel, global_size, local_size, offset, waits):
        waits = [*(waits or ()), gate.event]
        event = enqueue(queue, kernel, global_size, local_size, offset, waits)
        gate.reached.set()
        return event

    with Gate(runtime.context) as gate, mock.patch.object(cl, "enqueue_nd_range_kernel", gated):
        yield gate


def run_loop(name, main):
    """Run `main()` under "asyncio", "uvloop" or "trio"."""
    if name == "uvloop":
        return pytest.importorskip("uvloop").run(main())
    return anyio.run(main, backend=name)


async def until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        await anyio.sleep(0.001)


async def drained(runtime):
    """Wait for background runs to end, and check that they left nothing."""
    await until(lambda: runtime.stats().runs_in_flight == 0)
    stats = runtime.stats()
    assert (stats.live_bytes, stats.runs_waiting) == (0, 0)


def run_script(source, **options):
    """Run `source` in a new interpreter, with this module's names at hand."""
    text = "from tests.support.runtimes import *\n" + textwrap.dedent(source)
    root = Path(__file__).parents[2]
    return subprocess.run(
        [sys.executable, "-c", text],
        cwd=root,
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
        check=False,
        **options,
    )
