"""The kernels for norms of groups of channels that lie last, against float64."""

from dataclasses import replace

import numpy as np
import pytest

from graphconv.kernels.common.expression import Operand, apply
from graphconv.kernels.gemm.nvidia import warp_group
from graphconv.kernels.reduce.rows import emit_rows
from tests.kernels.test_rows import EPS, TOLERANCE, data, reference
from tests.support import serial
from tests.support.markers import long
from tests.support.views import Bench

KERNELS = ("strips", "bands")
AXES = (1, 3)
"""Of [image, pixel, group, channel]."""


def target_for(kernel):
    """A CPU emulates Hopper's kernel, and there most work-groups find that the others are late."""
    target = serial.target(backend="cpu" if kernel == "strips" else "wgmma")
    if target.device.is_gpu:
        if kernel == "strips" or warp_group.refusal(target, "wgmma"):
            pytest.skip(f"this GPU does not run {kernel}")
        return target
    return replace(
        target, device=replace(target.device, compute_units=1 if kernel == "strips" else 8)
    )


def normalised(kernel, x, form="normalize", change=None):
    bench = Bench()
    views = [bench.input(x)], bench.output(np.empty(x.shape, x.dtype))
    body = Operand(0, x.dtype)
    emit_rows(bench.tasks, "r", x.shape, AXES, form, body, *views, target_for(kernel), eps=EPS)
    *_, node = bench.tasks.nodes.values()
    assert node.kernel == kernel
    bench.tasks.nodes[node.name] = change(node) if change else node
    return bench.run()


def check(kernel, x, form="normalize"):
    wanted, limit = reference(x, AXES, form).astype(float), TOLERANCE[x.itemsize]
    np.testing.assert_allclose(normalised(kernel, x, form).astype(float), wanted, limit, limit)


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_large_mean_outliers_and_a_nan(kernel):
    x = data((17, 701, 8, 6))
    x[0, 0, 1, 0], x[1, :90, 2], x[2, :, 3], x[16, 700, 7, 5] = 11_000, 9_000, 3, np.nan
    check(kernel, x)


@long
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("form", ["normalize", "rms"])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((3, 1001, 32, 10), "f2"),
        ((2, 257, 32, 40), "f2"),
        ((301, 49, 32, 4), "f4"),
        ((1, 4099, 24, 3), "f4"),
    ],
)
def test_sizes_of_groups_and_images(kernel, form, shape, dtype):
    check(kernel, data(shape, dtype, 100), form)


@long
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("shape", [(1, 6007, 16, 1), (9, 601, 256, 1)])
def test_a_group_for_each_channel(kernel, shape):
    check(kernel, data(shape))


@long
def test_a_cpu_takes_float64():
    check("strips", data((2, 99, 8, 6), "f8"))


@long
@pytest.mark.parametrize("kernel", KERNELS)
def test_operands_before_and_after(kernel):
    shape, bench = (5, 900, 16, 10), Bench()
    x, shift, scale, rest = (data(s, "f4", 0) for s in (shape, (5, 1, 16, 10), (16, 10), shape))
    operands = [bench.input(array, shape) for array in (x, shift, scale, rest[:, ::-1])]
    a, b, factor, added, own = (Operand(i, x.dtype) for i in range(5))
    emit_rows(
        *(bench.tasks, "r", shape, AXES, "normalize", apply("add", apply("add", a, b), added)),
        *(operands, bench.output(np.empty(shape, "f2")), target_for(kernel)),
        after=apply("add", apply("multiply", own, factor), added),
        eps=EPS,
    )
    assert list(bench.tasks.nodes.values())[-1].kernel == kernel
    wanted = reference(x + shift + rest[:, ::-1], AXES, "normalize") * scale + rest[:, ::-1]
    np.testing.assert_allclose(bench.run(), wanted.astype(float), 1e-3, 1e-5)


@long
def test_giving_up_the_wait_changes_no_bit():
    def impatient(node):
        body = node.program.body.replace("poll < MOST_POLLS", "poll < (bands == job->bands)")
        assert body != node.program.body
        return replace(node, program=replace(node.program, body=body))

    x = data((9, 1001, 32, 10))
    np.testing.assert_array_equal(normalised("bands", x, change=impatient), normalised("bands", x))
