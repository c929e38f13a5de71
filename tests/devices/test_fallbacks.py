"""A driver refuses a kernel, at its build or its launch, and the call still gives its result."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pyopencl as cl
import pytest
from numpy.testing import assert_array_equal

import graphconv
from graphconv.api.planning import build_plan
from graphconv.api.plans import PlanData
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.backends import native_backends
from graphconv.scheduler.device import programs, trial
from graphconv.scheduler.device.choice import open_device
from graphconv.scheduler.device.compiler import BuildError
from graphconv.scheduler.device.limits import (
    KernelLimits,
    RefusedKernelError,
    SpillError,
    limits_of,
)
from graphconv.scheduler.plan.tasks import Node, Program, Role, TaskGraph, read, write
from graphconv.selection.choose import choose
from graphconv.selection.fallbacks import fallback_for, refuse_spills
from tests.devices.reports import DESCRIBED
from tests.devices.workload import layer_lines, layer_nodes
from tests.support import serial
from tests.support.devices import AVX512_CPU, H100
from tests.support.runtimes import FLOAT32, case, driver_error, integers

SIZE = 512
REVERSE = """
kernel void reverse(global const float *x, global float *y) {
    local float cells[CELLS];
    cells[get_local_id(0)] = x[get_global_size(0) - 1 - get_global_id(0)];
    barrier(CLK_LOCAL_MEM_FENCE);
    y[get_global_id(0)] = cells[get_local_id(0)];
}
"""


def reversal(target, cells=None):
    """In work-groups as large as the target allows, as our kernels are."""
    tasks, group = TaskGraph(), min(target.device.max_work_group_size, 128)
    x = tasks.tensor("x", (SIZE,), FLOAT32, Role.INPUT)
    y = tasks.tensor("y", (SIZE,), FLOAT32, Role.OUTPUT)
    program = Program(REVERSE, (("CELLS", str(cells or group)),))
    tasks.add(Node("reverse", "copy", program, "reverse", (read(x), write(y)), (SIZE,), (group,)))
    return PlanData("test", tasks, {"x": ((SIZE,), FLOAT32)}, "y")


@pytest.fixture
def runtime():
    with graphconv.Runtime() as opened:
        yield opened


@pytest.fixture
def state(runtime):
    if not runtime._state.engine.driver.reports_kernel_limits:
        pytest.skip("this driver's figures for a kernel are not its limits")
    return runtime._state


def warnings(caplog):
    return [record.message for record in caplog.records if record.levelname == "WARNING"]


async def test_a_kernels_own_work_group_limit_is_kept(state, caplog):
    with mock.patch.object(state.engine.programs, "_limits", return_value=KernelLimits(96, 0)):
        plans = [build_plan(state, reversal) for _ in range(2)]
    assert [plan.graph.nodes["reverse"]["local_size"] for plan in plans] == [(64,), (64,)]
    assert_array_equal(await plans[0](integers(SIZE)), integers(SIZE)[::-1])
    (warning,) = warnings(caplog)
    assert "work-groups of at most 64: kernel 'reverse'" in warning


async def test_a_kernel_that_takes_more_local_memory_than_planned_gets_less(state, caplog):
    def greedy(target):
        return reversal(target, cells=target.device.local_bytes // 4 + 256)

    if "Portable" not in state.engine.info.driver:
        pytest.skip("other drivers refuse the build")
    assert_array_equal(await build_plan(state, greedy)(integers(SIZE)), integers(SIZE)[::-1])
    (warning,) = warnings(caplog)
    assert "1,024 bytes more local memory" in warning


def test_a_fallback_that_does_not_help_is_not_kept(state, caplog):
    before = state.target
    with (
        mock.patch.object(state.engine.programs, "_limits", return_value=KernelLimits(96, 0)),
        pytest.raises(graphconv.DeviceError, match="groups of 128, but the driver allows 96"),
    ):
        build_plan(state, lambda _: reversal(before))
    assert (state.target, warnings(caplog)) == (before, [])


@pytest.mark.parametrize("on_device", [False, True])
async def test_a_refused_launch_is_planned_again(runtime, caplog, on_device):
    launch, x = cl.enqueue_nd_range_kernel, integers(SIZE)

    def fussy(queue, kernel, global_size, local_size, *rest):
        if local_size[0] > 64:
            raise driver_error()
        return launch(queue, kernel, global_size, local_size, *rest)

    plans = [build_plan(runtime._state, reversal) for _ in range(2)]
    operand = await runtime.to_device(x) if on_device else x
    with mock.patch.object(cl, "enqueue_nd_range_kernel", fussy):
        for plan in plans * 2:
            y = await plan(operand)
            assert_array_equal(y.get() if on_device else y, x[::-1])
    assert len(warnings(caplog)) == 1
    assert runtime._target.device.max_work_group_size == 64


@pytest.mark.parametrize(
    ("info", "dtype", "kernel"),
    [
        (DESCRIBED["rtx3090"], "float16", "portable_gemm"),
        (replace(AVX512_CPU, cpu_features=("avx512_vnni",)), "int8", None),
    ],
)
def test_a_fast_path_that_does_not_build_is_left(info, dtype, kernel):
    problem = graphconv.Problem("forward", (8, 14, 14, 64), (64, 3, 3, 64), dtype, layout="NHWC")

    def gemm(target):
        return next(n for n in choose(problem, target).tasks.nodes.values() if n.kind == "gemm")

    fast = gemm(Target(info))
    fallback = fallback_for(Target(info), RefusedKernelError("the log", fast))
    plain = gemm(fallback.target)
    assert plain.program != fast.program
    assert kernel in (plain.kernel, None)
    assert fallback_for(fallback.target, RefusedKernelError("the log", plain)) is None


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_hopper_plans_as_any_gpu_once_its_tensor_cores_are_refused(dtype):
    def nodes(target):
        for line in layer_lines("resnet50")[:6] + layer_lines("large_depthwise")[::3]:
            yield from layer_nodes(target, [f"{line} -n 128"], dtype, "NHWC")

    target = Target(H100)
    while fast := [node for node in nodes(target) if "mma." in node.program.body]:
        target = fallback_for(target, RefusedKernelError("the log", fast[0])).target
    assert "wgmma" in target.excluded
    assert native_backends(target) == ["mma", "portable"]["mma" in target.excluded :]


def test_a_built_kernels_private_memory_is_read():
    device = serial.queue().device
    if not any(name in device.platform.name for name in ("Intel(R) OpenCL", "rusticl")):
        pytest.skip("this driver is not known to report it")
    source = "kernel void k(global int *x) { volatile int a[999]; a[x[0]] = 1; x[0] = a[x[1]]; }"
    assert limits_of(serial.built(Program(source)), "k", device).private_bytes >= 4 * 999


@pytest.mark.parametrize(
    ("dtype", "private_bytes", "sums"),
    [
        ("float16", {64: 300}, [64]),
        ("float16", {64: 512, 32: 132}, [64, 32]),
        ("float16", {64: 4096, 32: 4096, 16: 4096}, [64, 32, 16]),
        ("float32", {32: 256}, [32, 16]),
    ],
)
def test_tiles_shrink_while_they_spill(dtype, private_bytes, sums):
    problem = graphconv.Problem(
        "forward", (32, 28, 28, 128), (128, 3, 3, 128), dtype, layout="NHWC"
    )
    target, seen = Target(DESCRIBED["gfx906"]), []
    while True:
        nodes = choose(problem, target).tasks.nodes.values()
        seen += [item_sums(node) for node in nodes if node.kind == "gemm"]
        try:
            refuse_spills(target, nodes, lambda node: private_bytes[item_sums(node)])
            break
        except SpillError as error:
            target = fallback_for(target, error).target
    assert seen == sums


def item_sums(node):
    defines = dict(node.program.defines)
    return int(defines["ITEM_ROWS"]) * int(defines["ITEM_COLUMNS"])


async def test_a_tile_that_was_asked_for_runs_though_it_spills(runtime, caplog):
    state, c = runtime._state, case()
    state.target = Target(replace(DESCRIBED["gfx906"], local_bytes=32 << 10), backend="portable")
    config = "backend=portable,columns=64,depth=16,item_columns=4,item_rows=8,resident=4,rows=64"
    solver = graphconv.Solution("implicit_gemm", 0, config, 0, 0.0)
    with mock.patch.object(state.engine.programs, "private_bytes", return_value=4096):
        plan = await graphconv.plan(c.problem, solver=solver)
    assert_array_equal(await plan(c.x, c.w), c.y)
    assert state.target.device.defaults.item_sums == 32
    (warning,) = warnings(caplog)
    assert "smaller tiles: kernel 'portable_gemm'" in warning


def test_a_device_that_computes_wrongly_is_passed_over(runtime, monkeypatch):
    monkeypatch.setattr("graphconv.scheduler.device.choice._proven", set())
    monkeypatch.setattr(trial, "_COUNTS", (100, 10, 0))
    with pytest.raises(graphconv.DeviceError, match="a trial kernel gave 120 in place of 123"):
        open_device([runtime.device])


def test_a_users_kernel_that_fails_costs_no_fast_path(runtime):
    graph, before = graphconv.Graph(), runtime._target
    outputs, scalars = [((1,), "float32")], [np.float32(1)]
    (y,) = graph.kernel(
        "?", "mma_gemm", inputs=[], outputs=outputs, global_size=(1,), scalars=scalars
    )
    graph.output("y", y)
    with (
        mock.patch.object(programs, "compile_program", side_effect=BuildError("the log")) as build,
        pytest.raises(graphconv.DeviceError, match="the log") as caught,
    ):
        graphconv.sync.plan(graph)
    assert build.called
    assert not isinstance(caught.value, RefusedKernelError)
    assert runtime._target is before
