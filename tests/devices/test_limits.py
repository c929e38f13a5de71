"""Default plans keep within what each described device reports."""

import math
from pathlib import Path

import pytest

from graphconv.kernels.common.target import Target
from graphconv.scheduler.device.limits import limits_of
from tests.devices.reports import DESCRIBED
from tests.devices.workload import STRIDE_3, argument_bytes, layer_lines, layer_nodes, network_nodes
from tests.support import serial
from tests.support.markers import IS_LONG, long

QUICK = ("iris-xe", "gfx906", "mali", "unknown")


def default_nodes(info):
    target = Target(info)
    lines = layer_lines("resnet50", "other_networks", "depthwise_networks", "modern_networks")
    lines = [STRIDE_3, *lines[:: 1 if IS_LONG else 12]]
    for dtype, layout in (("float32", "NCHW"), ("float16", "NHWC")):
        yield from layer_nodes(target, lines, dtype, layout)
        yield from network_nodes(target, dtype)


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=long) for name in DESCRIBED]
)
def test_arguments_and_work_groups_fit(name):
    info = DESCRIBED[name]
    for node in default_nodes(info):
        assert argument_bytes(node) <= info.max_argument_bytes, node.kernel
        assert math.prod(node.local_size or ()) <= info.max_work_group_size, node.kernel
        assert info.compute_capability or not node.program.options


@long
def test_local_memory_fits_the_device_with_the_least():
    """The driver at hand counts it."""
    info, device = DESCRIBED["m1"], serial.queue().device
    for program, kernel in {(node.program, node.kernel) for node in default_nodes(info)}:
        spare = limits_of(serial.built(program), kernel, device).spare_local_bytes
        assert device.local_mem_size - spare <= info.local_bytes, (kernel, program.defines)


def test_only_nvidias_kernels_have_variadic_macros():
    """OpenCL C 1.2 lacks them."""
    files = list((Path(__file__).parents[2] / "kernels").rglob("*.cl"))
    assert files
    assert not [p for p in files if "nvidia" not in p.parts and "__VA_" in p.read_text()]
