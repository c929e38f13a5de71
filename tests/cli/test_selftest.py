import json
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

import graphconv
from graphconv.cli.selftest.bench import Bench
from graphconv.cli.selftest.convolutions import convolution_checks
from graphconv.cli.selftest.operations import operation_checks
from graphconv.cli.selftest.worker import Worker
from graphconv.graph.lowering.lower import lower
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.backends import native_backends
from graphconv.selection.choose import choose
from graphconv.solvers.registry import SOLVERS
from tests.support.devices import A100, AMD_GPU, AVX2_CPU, AVX512_CPU, H100
from tests.support.markers import long


@pytest.mark.parametrize("device", [H100, A100, AMD_GPU, AVX512_CPU], ids=lambda info: info.name)
def test_the_checks_reach_every_solver_and_back_end(device):
    solvers, backends = set(), set()
    for check in convolution_checks(Target(device)).values():
        (line, solver), options = check.args, check.keywords
        (problem,) = graphconv.Problem.from_command(f"graphconv {line}")
        target = Target(device, backend=options.get("backend"))
        choice = choose(problem, target, solver=solver, allow=options.get("allow", ()))
        solvers.add(type(choice.solver))
        backends.update(config.backend for _, config in choice.gemms)
    assert solvers == {
        type(solver) for solver in SOLVERS if solver.name != "direct" or not device.is_gpu
    }
    assert backends == set(native_backends(Target(device)))


class PlannedError(Exception):
    """Ends a check with its first graph."""


class PlanningBench(Bench):
    """For a device that is only described."""

    target = None

    def __init__(self, target):
        self.target = target
        self.restart_numbers()

    def runtime(self, backend=None):
        return replace(self.target, backend=backend)

    async def plan(self, subject, runtime=None, **options):
        if isinstance(subject, graphconv.Graph):
            raise PlannedError(lower(subject._flow(), self.target).tasks)
        raise PlannedError(choose(subject, runtime, **options).tasks)

    def plan_tasks(self, tasks, **operands):
        raise PlannedError(tasks)


@pytest.mark.parametrize("width", [1, 4, 8, 16])
def test_the_forced_configurations_suit_any_cpu(width):
    target = Target(replace(AVX512_CPU, vector_width=width, local_bytes=32 << 10))
    forced = [c.args for c in convolution_checks(target).values() if not isinstance(c.args[1], str)]
    assert forced
    for line, solution in forced:
        (problem,) = graphconv.Problem.from_command(f"graphconv {line}")
        assert choose(problem, target, solver=solution).solver.name == solution.solver


@long
async def test_the_checks_reach_every_kernel_file():
    sources, folder = set(), Path(__file__).parents[2] / "kernels"
    for target in map(Target, (H100, A100, AMD_GPU, AVX512_CPU, AVX2_CPU)):
        for check in (convolution_checks(target) | operation_checks()).values():
            with pytest.raises(PlannedError) as planned:
                await check(PlanningBench(target))
            sources |= {node.program.body for node in planned.value.args[0].nodes.values()}
    ends = {path: path.read_text().rpartition('.cl"\n')[2][-300:] for path in folder.rglob("*.cl")}
    missing = {path.name for path, end in ends.items() if not any(end in s for s in sources)}
    # These are never included as they stand, give no result, and need huge tensors.
    assert missing == {"functions.cl", "delay.cl", "weight_sum.cl"}


async def test_times_that_a_driver_made_up_are_left_out(monkeypatch):
    bench, check = (
        Bench(None, None, list),
        convolution_checks(Target(AMD_GPU))["gemm/portable/int8"],
    )
    for time_ms, is_reported in ((1e-6, False), (0.01, True)):
        monkeypatch.setattr(graphconv.Plan, "time", mock.AsyncMock(return_value=time_ms))
        assert bool(await check(bench, backend=None, is_timed=True)) == is_reported


def test_a_wrong_or_broken_kernel_is_named_and_stops_nothing(tmp_path):
    package = tmp_path / "graphconv"
    shutil.copytree(Path(graphconv.__file__).parent, package)
    for name, fault in {"pad": "return;", "gather": "no such statement;"}.items():
        source = package / f"kernels/map/{name}.cl"
        before, head, after = source.read_text().rpartition(") {\n")
        assert f"KERNEL {name}(" in before.splitlines()[-1]
        source.write_text(before + head + fault + after)

    def run(line):
        command = [sys.executable, "-m", *shlex.split(line)]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    ran = run("graphconv selftest --json --only map/take --only map/pad --only graph/users-kernel")
    broken, wrong, right = json.loads(ran.stdout)["checks"]
    assert ran.returncode == 1
    assert (broken["status"], wrong["status"], right["status"]) == ("error", "wrong", "passed")
    assert "failed to build" in broken["message"]
    again = run(wrong["reproduce"])
    assert again.returncode == 1
    assert "WRONG map/pad\n  y[0, 0, 0, 0] is nan, and should be" in again.stdout
    assert f"Kernel: pad\n  Reproduce: {wrong['reproduce']}\n" in again.stdout


def test_a_crash_costs_one_check():
    worker = Worker(None, None)
    try:
        worker.open()
        worker._process.kill()
        outcomes = [worker.run("graph/users-kernel") for _ in range(2)]
    finally:
        worker.close()
    assert [outcome.status for outcome in outcomes] == ["error", "passed"]


@long
@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [("--only gem", 2, "names no check"), ("--device nothing", 3, "matches no device")],
)
def test_bad_flags_are_named(cli, flags, status, message):
    ran = cli(f"selftest {flags}")
    assert ran.status == status
    assert message in ran.err


@long
def test_this_device_passes(cli):
    ran = cli("selftest")
    assert ran.status == 0, ran.out
