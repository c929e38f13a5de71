"""Softmax and the norms against float64."""

import numpy as np
import pytest

from graphconv.kernels.common.expression import Operand, apply
from graphconv.kernels.common.target import Target
from graphconv.kernels.reduce.rows import FORMS, emit_rows
from tests.support.devices import H100
from tests.support.markers import long
from tests.support.views import STYLES, Bench, first_by_default, stored, target_of

pytestmark = pytest.mark.parametrize("style", STYLES)
EPS = 1e-5
TOLERANCE = {2: 1e-3, 4: 1.5e-6, 8: 1e-13}


def reference(x, axes, form):
    x = x.astype(np.longdouble)
    with np.errstate(all="ignore"):
        if form.endswith("softmax"):
            x = x - x.max(axes, keepdims=True)
            logarithm = x - np.log(np.exp(x).sum(axes, keepdims=True))
            return np.exp(logarithm) if form == "softmax" else logarithm
        x = x - x.mean(axes, keepdims=True) * (form == "normalize")
        return x / np.sqrt((x * x).mean(axes, keepdims=True) + EPS)


def data(shape, dtype="f4", mean=1e4):
    return (np.random.default_rng(0).standard_normal(shape) + mean).astype(dtype)


def check(target, x, axes, form, **options):
    """Returns the number of nodes."""
    bench = Bench()
    views = [bench.input(x)], bench.output(np.empty_like(x))
    body = Operand(0, x.dtype)
    emit_rows(bench.tasks, "r", x.shape, axes, form, body, *views, target, eps=EPS, **options)
    relative = TOLERANCE[x.itemsize]
    absolute = relative if form != "softmax" else float(np.finfo(x.dtype).smallest_subnormal)
    wanted = reference(x, axes, form).astype(float)
    np.testing.assert_allclose(bench.run().astype(float), wanted, relative, absolute)
    return len(bench.tasks.nodes)


@pytest.mark.parametrize(
    ("form", "shape", "axes"), [("softmax", (9, 49), (1,)), ("normalize", (2, 20, 24), (1,))]
)
def test_rows_with_a_large_mean(style, form, shape, axes):
    assert check(target_of(style), data(shape), axes, form) == 1


def test_masked_and_spoilt_rows(style):
    x = data((9, 49), mean=0)
    x[0], x[1, :40], x[2, 48], x[3, 5] = -np.inf, -np.inf, np.nan, np.inf
    check(target_of(style), x, (1,), "softmax")


@pytest.mark.parametrize(
    ("form", "shape", "dtype"),
    first_by_default(
        1,
        ["softmax", (7, 197), "f2"],
        ["log_softmax", (8, 37), "f2"],
        ["softmax", (137, 50_257), "f2"],
        ["log_softmax", (5, 50_257), "f4"],
        ["softmax", (3, 50_257), "f2"],
        ["softmax", (3, 300_001), "f2"],
    ),
)
def test_unaligned_rows_do_not_see_their_neighbours(style, form, shape, dtype):
    x = data(shape, dtype, 0)
    x[1], x[-1, 0], x[-1, -1] = np.nan, 9, 10
    check(target_of(style), x, (1,), form)


def test_a_tensor_that_ends_within_a_packet_is_still_read_in_packets(style):
    x, bench = data((3, 197), "f2"), Bench()
    views = [bench.input(x)], bench.output(np.empty_like(x))
    target = Target(H100, backend=style and "portable")
    emit_rows(bench.tasks, "r", x.shape, [1], "softmax", Operand(0, x.dtype), *views, target)
    (node,) = bench.tasks.nodes.values()
    assert ("WIDTH", "8") in node.program.defines


@long
def test_each_view_has_its_own_last_packet(style):
    x, y, gain, bench = (
        data((3, 37), "f2", 0),
        data((5, 37), "f2", 1),
        data((3, 37), "f2", 99),
        Bench(),
    )
    operands = [bench.input(array) for array in (x, y[:3], gain)]
    a, b, factor, share = (Operand(i, x.dtype) for i in range(4))
    emit_rows(
        *(bench.tasks, "r", x.shape, [1], "softmax", apply("add", b, a), operands),
        *(bench.output(np.empty(x.shape, "f4")), target_of(style)),
        after=apply("multiply", share, factor),
    )
    wanted = (reference(x + y[:3], (1,), "softmax") * gain).astype(float)
    np.testing.assert_allclose(bench.run(), wanted, 1e-3)


@long
def test_log_softmax_keeps_a_tiny_remainder(style):
    x, bench = np.array([[0, -18, -18], [3, 3, -np.inf]], "f4"), Bench()
    views = [bench.input(x)], bench.output(np.empty_like(x))
    body = Operand(0, x.dtype)
    emit_rows(bench.tasks, "r", x.shape, [1], "log_softmax", body, *views, target_of(style))
    np.testing.assert_allclose(bench.run(), reference(x, (1,), "log_softmax").astype(float), 1e-6)


def test_groups_with_channels_last(style):
    """Pixels of 50 channels are not whole packets, so neither strips nor bands take them."""
    x = stored(data((1, 5, 10, 83, 81)), (0, 3, 4, 1, 2))
    x[0, 1, 0, 0, 0], x[0, 2, 3] = 11_000, 9_990
    assert check(target_of(style), x, (2, 3, 4), "normalize") == 3


@long
def test_a_sum_before_and_a_scale_after(style):
    x, y, scale, bench = data((5, 96), "f2", 0), data((96,), "f2", 3), data((96,), "f2", 1), Bench()
    operands = [bench.input(array, x.shape) for array in (scale, y, x)]
    factor, b, a, normalised = (Operand(i, x.dtype) for i in range(4))
    emit_rows(
        *(bench.tasks, "r", x.shape, [1], "normalize", apply("add", a, b), operands),
        *(bench.output(np.empty(x.shape, "f4")), target_of(style)),
        after=apply("multiply", normalised, factor),
        eps=EPS,
    )
    wanted = (reference(x + y, (1,), "normalize") * scale).astype(float)
    np.testing.assert_allclose(bench.run(), wanted, 1e-3, 1e-6)


@long
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("shape", "axes", "dtype", "split"),
    [
        ((1, 300_001), (1,), "f4", True),
        ((1, 300_001), (1,), "f4", False),
        ((20_000, 8), (0,), "f4", True),
        ((70, 768), (1,), "f2", True),
        ((3, 5, 2, 7), (1, 3), "f8", True),
        ((4, 1), (1,), "f4", True),
    ],
)
def test_long_short_and_scattered_rows(style, form, shape, axes, dtype, split):
    x = data(shape, dtype, 100)
    if form == "softmax" and x.size > 100_000:
        x.reshape(-1)[: x.size // 2] = -np.inf
    check(target_of(style), x, axes, form, split=split)
