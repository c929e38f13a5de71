"""Every kernel under Oclgrind, which checks each access and looks for races within a kernel."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.oclgrind.workloads import WORKLOADS, local_bytes

ROOT = Path(__file__).parents[2]
BUILD = "-Dalways_inline=noinline"
"""Inlining a function that returns a struct leaves an intrinsic that Oclgrind 21.10 lacks."""


def simulate(*arguments, backend="cpu", **variables):
    """Oclgrind exits with 0 whatever it finds, so anything on standard error is a failure."""
    checks = ["--data-races", "--uniform-writes", "--max-errors", "3", "--build-options", BUILD]
    sizes = ["--local-mem-size", str(local_bytes(backend)), "--num-threads", "1"]
    python = [sys.executable, "-W", "ignore:Non-empty compiler output"]
    python += ["-W", "ignore:Overwriting existing generated code"]  # older pyopencl, with no cache
    choices = ("GRAPHCONV_DEVICE", "GRAPHCONV_BACKEND", "PYOPENCL_CTX")
    inherited = {name: value for name, value in os.environ.items() if name not in choices}
    run = subprocess.run(
        ["oclgrind", *checks, *sizes, *python, *arguments],
        cwd=ROOT,
        env=inherited | {"PYOPENCL_NO_CACHE": "1"} | variables,
        capture_output=True,
        text=True,
        timeout=900,
        check=False,
    )
    reports = re.sub(r"(?m)^\d+ warnings? generated\.\n", "", run.stderr)  # the compiler's remarks
    assert (run.returncode, reports) == (0, ""), reports[:6000]


@pytest.mark.parametrize("name", WORKLOADS)
def test_oclgrind_reports_nothing(name):
    simulate("-m", "tests.oclgrind.workloads", name, backend=name.partition("-")[0])


def test_the_workloads_hold_every_kernel_file():
    graphs = [tasks for workload in WORKLOADS.values() for tasks, _ in workload()]
    sources = {node.program.body for tasks in graphs for node in tasks.nodes.values()}
    files = list((ROOT / "kernels").rglob("*.cl"))
    files.remove(ROOT / "kernels/common/expression/functions.cl")  # never included as it stands
    endings = {path: path.read_text().rpartition('.cl"\n')[2][-300:] for path in files}
    missing = [name for name, end in endings.items() if not any(end in s for s in sources)]
    assert files
    assert not missing, "add a graph that uses each to workloads.py"


def test_the_runtime_itself_draws_no_report():
    script = """
        import graphconv
        from tests.support.runtimes import case
        example = case(batch=1, size=3)
        assert "Oclgrind" in graphconv.devices()[0].name
        y = graphconv.sync.forward(example.x, example.w, padding=1, solver="implicit_gemm_nhwc")
        assert (y == example.y).all()
    """
    simulate("-c", textwrap.dedent(script), GRAPHCONV_CHECK="1")


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        ("step(tasks, 'overrun', x, None, y, shift=1)", "Invalid write"),
        ("tasks.add(Node('race', 'step', racy, 'race', (write(y),), (8,), (8,)))", "data race"),
    ],
)
def test_a_planted_fault_fails_the_check(fault, report):
    script = f"""
        from tests.oclgrind.workloads import serial, use_exact_buffers
        from tests.support.runtimes import *
        racy = Program("kernel void race(global float *y) {{ y[0] = 1; }}")
        tasks = TaskGraph()
        x = tasks.tensor("x", (8,), FLOAT32, Role.INPUT)
        y = tasks.tensor("y", (8,), FLOAT32, Role.OUTPUT)
        {fault}
        use_exact_buffers()
        serial.run(tasks, {{"x": np.ones(8)}})
    """
    with pytest.raises(AssertionError, match=report):
        simulate("-c", textwrap.dedent(script))
